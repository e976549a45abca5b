//! The plot of how many messages were on their way to each rank: posted by their sender, and not yet received.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::HumanCount;
use plotters::prelude::*;

use super::job::Job;
use super::merge::OpenTimes;
use super::message::{Message, Outcome, Send, Span, seconds};
use super::steps::Steps;

const PIXELS: (u32, u32) = (1000, 460);
const LEGEND_PIXELS: u32 = 210;

/// Each point is the highest count in its stretch of time, so that no peak is lost.
const POINTS: usize = 700;

/// For the receivers with the most in flight, and told apart with any colour vision. The others are grey.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
];
const GREY: RGBColor = RGBColor(0xb8, 0xb8, 0xb8);

pub(super) struct InFlight<'a> {
    job: &'a Job,
    window: Span,
    /// The window's start, and then the end of each point's stretch.
    limits: Vec<i64>,
    by_receiver: BTreeMap<u32, Steps>,
}

struct Curve {
    rank: u32,
    counts: Vec<u64>,
}

impl<'a> InFlight<'a> {
    pub(super) fn new(job: &'a Job, window: Span) -> InFlight<'a> {
        let window = Span { to: window.to.max(window.from + POINTS as i64), ..window };
        let limit = |point| {
            window.from + (i128::from(window.to - window.from) * point as i128 / POINTS as i128) as i64
        };
        InFlight { job, window, limits: (0..=POINTS).map(limit).collect(), by_receiver: BTreeMap::new() }
    }

    /// No earlier than the end of the window that it was given.
    pub(super) fn end(&self) -> i64 {
        self.window.to
    }

    pub(super) fn add(&mut self, message: &Message) {
        let Some(send) = &message.send else { return };
        let flight =
            Span { from: send.request.posted, to: landed(self.job, message, send).max(send.request.posted) };
        if let Some(flight) = flight.within(self.window) {
            self.by_receiver.entry(send.peer).or_default().add(flight);
        }
    }

    pub(super) fn summarise(&mut self, open: &OpenTimes) {
        for (&rank, flights) in &mut self.by_receiver {
            flights.summarise([open.of(rank), &self.limits]);
        }
    }

    /// As SVG.
    pub(super) fn draw(self) -> Result<String> {
        let curve = |(rank, flights): (u32, Steps)| Curve { rank, counts: flights.peaks(&self.limits[1..]) };
        draw(self.by_receiver.into_iter().map(curve).collect(), self.window)
    }
}

fn draw(mut curves: Vec<Curve>, window: Span) -> Result<String> {
    curves.sort_by_cached_key(|curve| Reverse(curve.counts.iter().sum::<u64>()));
    let top = curves.iter().map(Curve::peak).max().unwrap_or(0);
    let (from, to) = (seconds(window.from), seconds(window.to));
    let decimals = (1.0 - (to - from).log10()).ceil().max(0.0) as usize;

    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, PIXELS).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (plot, legend) = canvas.split_horizontally(PIXELS.0 - LEGEND_PIXELS);
    let mut chart = ChartBuilder::on(&plot)
        .caption("Messages in flight, by receiver", ("sans-serif", 22))
        .margin(14)
        .margin_right(24)
        .x_label_area_size(44)
        .y_label_area_size(80)
        .build_cartesian_2d(from..to, 0..top + top / 20 + 1)?;
    chart
        .configure_mesh()
        .bold_line_style(BLACK.mix(0.1))
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc("seconds since the job started")
        .y_desc("sent, and not yet received")
        .x_label_formatter(&|time| format!("{time:.decimals$}"))
        .y_label_formatter(&|&count| HumanCount(count).to_string())
        .draw()?;
    let style =
        |place: usize| COLOURS.get(place).map_or(GREY.stroke_width(1), |colour| colour.stroke_width(2));
    for (place, curve) in curves.iter().enumerate().rev() {
        chart.draw_series(LineSeries::new(curve.steps(from, to), style(place)))?;
    }

    let named = curves.iter().take(COLOURS.len());
    let mut labels: Vec<_> =
        named.map(|curve| format!("rank {}, peak {}", curve.rank, HumanCount(curve.peak()))).collect();
    labels
        .extend(curves.get(COLOURS.len()).map(|_| format!("other ranks ({})", curves.len() - COLOURS.len())));
    for (place, label) in labels.into_iter().enumerate() {
        let y = 60 + 24 * place as i32;
        legend.draw(&PathElement::new([(0, y), (20, y)], style(place)))?;
        legend.draw(&Text::new(label, (28, y - 6), ("sans-serif", 16)))?;
    }
    canvas.present()?;
    drop((chart, plot, legend, canvas));
    Ok(svg)
}

/// When a message ceased to be in flight. Where the receiver's side is missing, the send's end stands for it.
fn landed(job: &Job, message: &Message, send: &Send) -> i64 {
    match (message.arrival, message.receive) {
        (_, Some(receive)) => receive.request.done,
        (Some(arrival), None) if send.request.outcome == Outcome::Succeeded && !arrival.is_offer => {
            if job.is_whole(send.peer, arrival.time) { job.ranks[&send.peer].end } else { arrival.time }
        }
        _ => send.request.done,
    }
}

impl Curve {
    fn peak(&self) -> u64 {
        self.counts.iter().copied().max().unwrap_or(0)
    }

    /// The corners of its outline.
    fn steps(&self, from: f64, to: f64) -> Vec<(f64, u64)> {
        let (mut corners, mut point) = (Vec::new(), 0);
        for run in self.counts.chunk_by(|a, b| a == b) {
            let ends = [point, point + run.len()];
            corners.extend(ends.map(|point| (from + (to - from) * point as f64 / POINTS as f64, run[0])));
            point += run.len();
        }
        corners
    }
}
