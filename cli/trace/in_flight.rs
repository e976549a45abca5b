//! The plot of how many messages were on their way to each rank: posted by their sender, and not yet received.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::HumanCount;
use plotters::prelude::*;

use super::job::Job;
use super::life::{Outcome, Send, Span, seconds};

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

struct Curve {
    rank: u32,
    counts: Vec<u64>,
}

pub(super) fn draw(job: &Job, window: Span) -> Result<String> {
    let window = Span { to: window.to.max(window.from + POINTS as i64), ..window };
    let mut curves = curves(job, window);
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

fn curves(job: &Job, window: Span) -> Vec<Curve> {
    let mut times = BTreeMap::<u32, (Vec<i64>, Vec<i64>)>::new();
    for (&rank, life) in &job.ranks {
        for send in &life.sends {
            let flight =
                Span { from: send.request.posted, to: landed(job, rank, send).max(send.request.posted) };
            if let Some(Span { from, to }) = flight.within(window) {
                let (starts, ends) = times.entry(send.peer).or_default();
                starts.push(from);
                ends.push(to);
            }
        }
    }
    times
        .into_iter()
        .map(|(rank, (starts, ends))| Curve { rank, counts: peaks(starts, ends, window) })
        .collect()
}

/// When a message ceased to be in flight. Where the receiver's side is missing, the send's end stands for it.
fn landed(job: &Job, rank: u32, send: &Send) -> i64 {
    match job.fate(rank, send) {
        Some((_, Some(receive))) => receive.request.done,
        Some((arrival, None)) if send.request.outcome == Outcome::Succeeded && !arrival.is_offer => {
            let receiver = &job.ranks[&send.peer];
            if arrival.time >= receiver.whole_since { receiver.end } else { arrival.time }
        }
        _ => send.request.done,
    }
}

/// The most flights at once in each stretch of the window.
fn peaks(mut starts: Vec<i64>, mut ends: Vec<i64>, window: Span) -> Vec<u64> {
    starts.sort();
    ends.sort();
    let (mut started, mut ended) = (0, 0);
    let peak_of = |point: usize| {
        let limit =
            window.from + (i128::from(window.to - window.from) * point as i128 / POINTS as i128) as i64;
        let mut peak = started - ended;
        while let Some(&start) = starts.get(started).filter(|&&start| start <= limit) {
            ended += ends[ended..].iter().take_while(|&&end| end < start).count();
            started += 1;
            peak = peak.max(started - ended);
        }
        ended += ends[ended..].iter().take_while(|&&end| end < limit).count();
        peak as u64
    };
    (1..=POINTS).map(peak_of).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_peak_is_kept_and_flights_in_turn_do_not_add_up() {
        let window = Span { from: 0, to: 100 * POINTS as i64 };
        let counts = peaks(vec![10, 11, 12, 110, 130, 150], vec![13, 13, 13, 120, 140, 350], window);
        assert_eq!(counts[..5], [3, 1, 1, 1, 0]);
    }
}
