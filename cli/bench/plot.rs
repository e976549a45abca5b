//! Draws a sweep as SVG: what was measured and where, and then one panel for each figure.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::prelude::*;

use super::sweep::format_size;
use super::trial::Record;
use super::workloads::Figure;
use crate::text::grouped;

const PANEL_PIXELS: (u32, u32) = (820, 290);
const INK: RGBColor = RGBColor(0x1f, 0x63, 0xc6);
const MOST_LABELS: usize = 10;

const TITLE_PIXELS: u32 = 44;
const LINE_PIXELS: u32 = 19;

/// What the records of a plot differ in.
#[derive(Clone, Copy, PartialEq)]
enum Variable {
    Size,
    Depth,
    Second,
}

/// The records are of one workload. `options` is the end of the title, and the `description` goes below it.
pub(super) fn draw(records: &[Record], options: &str, description: &[String]) -> Result<String> {
    let first = &records[0].case;
    let variable = match first.seconds {
        Some(2..) => Variable::Second,
        _ if records.iter().any(|record| record.case.depth != first.depth) => Variable::Depth,
        _ => Variable::Size,
    };
    let x_of = |record: &Record| match variable {
        Variable::Size => Some(record.case.bytes as f64),
        Variable::Depth => Some(record.case.depth as f64),
        Variable::Second => record.second.map(f64::from),
    };
    let mut records: Vec<_> = records.iter().filter_map(|record| Some((x_of(record)?, record))).collect();
    records.sort_by(|a, b| a.0.total_cmp(&b.0));

    let figures: Vec<_> =
        first.workload.figures.iter().enumerate().filter(|(_, figure)| figure.unit != "rank").collect();
    let (mut svg, head_pixels) = (String::new(), TITLE_PIXELS + LINE_PIXELS * description.len() as u32);
    let pixels = (PANEL_PIXELS.0, head_pixels + PANEL_PIXELS.1 * figures.len() as u32);
    let canvas = SVGBackend::with_string(&mut svg, pixels).into_drawing_area();
    canvas.fill(&WHITE)?;
    let size =
        if variable == Variable::Size { String::new() } else { format!(", {}", format_size(first.bytes)) };
    let title = format!("ringway bench {}{size}{options}", first.workload.name);
    canvas.draw_text(&title, &("sans-serif", 24).into(), (16, 12))?;
    for (line, top) in description.iter().zip((TITLE_PIXELS as i32..).step_by(LINE_PIXELS as usize)) {
        canvas.draw_text(line, &("sans-serif", 15).into(), (16, top))?;
    }
    let areas = canvas.margin(head_pixels, 0, 0, 0).split_evenly((figures.len(), 1));
    for ((index, figure), area) in figures.into_iter().zip(areas) {
        let points: Vec<_> = records.iter().map(|(x, record)| (*x, record.values[index])).collect();
        panel(&area, figure, &points, variable)?;
    }
    canvas.present()?;
    drop(canvas);
    Ok(svg)
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    figure: &Figure,
    points: &[(f64, f64)],
    variable: Variable,
) -> Result<()> {
    let x_axis = Axis::through(points.iter().map(|point| point.0).collect(), variable != Variable::Second);
    let y_axis = Axis::around(points.iter().map(|point| point.1));
    let y_decimals = y_axis.decimals();
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{} ({})", figure.label, figure.unit), ("sans-serif", 20))
        .margin(12)
        .margin_right(36)
        .x_label_area_size(42)
        .y_label_area_size(84)
        .build_cartesian_2d(x_axis, y_axis)?;
    chart
        .configure_mesh()
        .bold_line_style(BLACK.mix(0.1))
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc(["message size", "queue depth", "second"][variable as usize])
        .x_label_formatter(&|&x| {
            if variable == Variable::Size { format_size(x as usize) } else { grouped(x, 0) }
        })
        .y_label_formatter(&|&y| grouped(y, if y.fract() == 0.0 { 0 } else { y_decimals }))
        .draw()?;
    chart.draw_series(
        LineSeries::new(
            points.iter().copied().filter(|point| point.1.is_finite()),
            INK.filled().stroke_width(2),
        )
        .point_size(3),
    )?;
    Ok(())
}

/// An axis whose labels are chosen here, since sizes read best at powers of two and rates at powers of ten.
struct Axis {
    /// Ascending. The axis starts at the first.
    labels: Vec<f64>,
    end: f64,
    is_logarithmic: bool,
}

impl Axis {
    /// An axis with labels at some of these ascending values.
    fn through(values: Vec<f64>, is_logarithmic: bool) -> Self {
        let end = values[values.len() - 1].max(values[0] * 2.0);
        let every = values.len().div_ceil(MOST_LABELS);
        Self { labels: values.into_iter().step_by(every).collect(), end, is_logarithmic }
    }

    /// An axis from zero, unless the values span so much that the small ones would vanish on it.
    fn around(values: impl Iterator<Item = f64> + Clone) -> Self {
        let values = values.filter(|value| value.is_finite());
        let (least, most) = (values.clone().fold(f64::MAX, f64::min), values.fold(1e-3, f64::max));
        let is_logarithmic = least > 0.0 && most / least > 50.0;
        let labels: Vec<_> = if is_logarithmic {
            (least.log10().floor() as i32..=most.log10().ceil() as i32)
                .map(|power| 10f64.powi(power))
                .collect()
        } else {
            let power = 10f64.powf(most.log10().floor() - 1.0);
            let steps = [2.0, 5.0, 10.0].map(|digit| digit * power);
            let step = steps.into_iter().find(|step| most / step <= 6.0).unwrap_or(20.0 * power);
            (0..=(most / step).ceil() as u32).map(|index| f64::from(index) * step).collect()
        };
        Self { end: labels[labels.len() - 1], labels, is_logarithmic }
    }

    /// Enough for the smallest label above zero.
    fn decimals(&self) -> usize {
        self.labels.iter().find(|&&label| label > 0.0).map_or(0, |label| (-label.log10()).ceil() as usize)
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let [start, value, end] =
            [self.labels[0], *value, self.end].map(|x| if self.is_logarithmic { x.ln() } else { x });
        from + (f64::from(to - from) * (value - start) / (end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.labels.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.labels[0]..self.end
    }
}
