//! Draws a sweep as SVG: one panel for each figure.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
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

/// Refuses a name that promises another format. One with no extension, such as `/dev/stdout`, promises none.
pub(super) fn path_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match name.rsplit_once('.') {
            Some((stem, extension)) if !extension.eq_ignore_ascii_case("svg") => {
                Err(format!("plots are drawn only as SVG; name the file {stem}.svg"))
            }
            _ => Ok(path),
        }
    })
}

/// The records are of one workload, and differ either in size or in depth.
pub(super) fn draw(records: &[Record]) -> Result<String> {
    let first = &records[0].case;
    let by_depth = records.iter().any(|record| record.case.depth != first.depth);
    let x_of = |record: &Record| if by_depth { record.case.depth } else { record.case.bytes } as f64;
    let mut records: Vec<_> = records.iter().collect();
    records.sort_by(|a, b| x_of(a).total_cmp(&x_of(b)));

    let figures = first.workload.figures;
    let mut svg = String::new();
    let pixels = (PANEL_PIXELS.0, PANEL_PIXELS.1 * figures.len() as u32);
    let canvas = SVGBackend::with_string(&mut svg, pixels).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (index, (figure, area)) in figures.iter().zip(canvas.split_evenly((figures.len(), 1))).enumerate() {
        let points: Vec<_> = records.iter().map(|record| (x_of(record), record.values[index])).collect();
        panel(&area, figure, &points, by_depth)?;
    }
    canvas.present()?;
    drop(canvas);
    Ok(svg)
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    figure: &Figure,
    points: &[(f64, f64)],
    by_depth: bool,
) -> Result<()> {
    let x_axis = Axis::through(points.iter().map(|point| point.0).collect());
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
        .x_desc(if by_depth { "queue depth" } else { "message size" })
        .x_label_formatter(&|&x| if by_depth { grouped(x, 0) } else { format_size(x as usize) })
        .y_label_formatter(&|&y| grouped(y, if y.fract() == 0.0 { 0 } else { y_decimals }))
        .draw()?;
    chart.draw_series(LineSeries::new(points.iter().copied(), INK.filled().stroke_width(2)).point_size(3))?;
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
    /// A logarithmic axis with labels at some of these ascending values.
    fn through(values: Vec<f64>) -> Self {
        let end = values[values.len() - 1].max(values[0] * 2.0);
        let every = values.len().div_ceil(MOST_LABELS);
        Self { labels: values.into_iter().step_by(every).collect(), end, is_logarithmic: true }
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
