//! Shows the results as they come: as JSON, as a table of one workload, or as the quick set's summary.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use super::plan::{Case, Plan};
use super::sweep::format_size;
use super::trial::Record;
use super::workloads::{Buffers, Figure, Parameter};
use super::{Args, plot};
use crate::text::grouped;

const LOOPBACK_NOTE: &str =
    "Within one host the CPUs do the wire's work, so overlap needs a spare core or a real link.";

pub(super) struct Report<'a> {
    layout: Layout,
    /// It moves only between cases: a thread that animated it would disturb them.
    progress: ProgressBar,
    plot: Option<&'a Path>,
    records: Vec<Record>,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Json,
    Table,
    Summary,
}

impl<'a> Report<'a> {
    pub(super) fn new(plan: &Plan, args: &'a Args) -> Result<Self> {
        if let Some(path) = &args.plot {
            // Better to fail now than after a long sweep. An earlier plot stays until there is a new one.
            OpenOptions::new().create(true).append(true).open(path).with_context(|| cannot_write(path))?;
        }
        let layout = match (args.json, args.workload) {
            (true, _) => Layout::Json,
            (false, Some(_)) => Layout::Table,
            (false, None) => Layout::Summary,
        };
        if cfg!(debug_assertions) {
            writeln!(io::stderr(), "ringway: this is a debug build; measure with --release")?;
        }
        let progress = match layout {
            Layout::Json => ProgressBar::hidden(),
            _ => ProgressBar::new(plan.cases().len() as u64),
        };
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
        let progress = progress.with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { layout, progress, plot: args.plot.as_deref(), records: Vec::new() })
    }

    pub(super) fn begin(&self, case: &Case) {
        self.progress.set_message(format!("{} {}", case.workload.name, size_of_case(case)));
    }

    pub(super) fn add(&mut self, record: Record) -> Result<()> {
        let text = match self.layout {
            Layout::Json => json_line(&record),
            Layout::Table => table_row(&record, self.records.is_empty()),
            Layout::Summary => summary_rows(&record),
        };
        self.progress.suspend(|| io::stdout().write_all(text.as_bytes()))?;
        self.progress.inc(1);
        self.records.push(record);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.progress.finish_and_clear();
        let on_one_host = std::env::var("RINGWAY_ROOT").is_ok_and(|root| root.starts_with("127."));
        if self.layout == Layout::Summary && on_one_host {
            writeln!(io::stdout(), "\n{LOOPBACK_NOTE}")?;
        }
        match self.plot {
            Some(path) => fs::write(path, plot::draw(&self.records)?).with_context(|| cannot_write(path)),
            None => Ok(()),
        }
    }
}

/// What was run. Options that are at their defaults are left out.
fn parameters(record: &Record) -> Vec<(&'static str, Value)> {
    let case = &record.case;
    let ranks = (case.workload.ranks.most > 2).then(|| ("ranks", record.busy_ranks.into()));
    let idle_peers = (record.idle_ranks > 0).then(|| ("idle_peers", record.idle_ranks.into()));
    let describe = |parameter: &Parameter| match parameter {
        Parameter::Bytes => Some(("bytes", case.bytes.into())),
        Parameter::Count => Some(("count", record.count.into())),
        Parameter::Depth => Some(("depth", case.depth.into())),
        Parameter::Buffers if case.buffers == Buffers::Reused => None,
        Parameter::Buffers => Some(("buffers", case.buffers.to_possible_value()?.get_name().into())),
        Parameter::BothWays => case.both_ways.then(|| ("both_ways", true.into())),
        Parameter::Polling => Some(("polling", case.polling?.to_possible_value()?.get_name().into())),
    };
    ranks.into_iter().chain(case.workload.parameters.iter().filter_map(describe)).chain(idle_peers).collect()
}

fn figures(record: &Record) -> impl Iterator<Item = (&'static Figure, f64)> {
    record.case.workload.figures.iter().zip(record.values.iter().copied())
}

fn json_line(record: &Record) -> String {
    let mut line = format!("{{\"workload\":{}", Value::from(record.case.workload.name));
    for (key, value) in parameters(record) {
        line += &format!(",\"{key}\":{value}");
    }
    for (Figure { key, decimals, .. }, value) in figures(record) {
        let number = if value.is_finite() { format!("{value:.decimals$}") } else { "null".to_owned() };
        line += &format!(",\"{key}\":{number}");
    }
    line + "}\n"
}

fn table_row(record: &Record, with_heading: bool) -> String {
    let parameters = parameters(record).into_iter().map(|(key, value)| match (key, value) {
        ("bytes", _) => ("size".to_owned(), format_size(record.case.bytes)),
        (_, Value::String(text)) => (key.to_owned(), text),
        (_, value) => (key.replace('_', " "), value.to_string()),
    });
    let figures = figures(record).map(|(figure, value)| {
        (format!("{} ({})", figure.label, figure.unit), grouped(value, figure.decimals))
    });
    let (mut heading, mut row) = (String::new(), String::new());
    for (title, cell) in parameters.chain(figures) {
        let width = title.chars().count().max(8) + 2;
        heading += &format!("{title:>width$}");
        row += &format!(" {cell:>0$}", width - 1);
    }
    if with_heading { format!("{heading}\n{row}\n") } else { format!("{row}\n") }
}

fn summary_rows(record: &Record) -> String {
    let is_small = record.case.bytes < 1024;
    let matters = |figure: &Figure| match figure.key {
        "msgs_per_s" => is_small,
        "mb_per_s" | "cpu_s_per_gb" => !is_small,
        key => !key.ends_with("_ms"),
    };
    let size = size_of_case(&record.case);
    let row = |(Figure { label, unit, decimals, .. }, value): (&Figure, f64)| {
        format!("{label:<14}{size:>6}{:>14} {unit}\n", grouped(value, *decimals))
    };
    figures(record).filter(|(figure, _)| matters(figure)).map(row).collect()
}

fn size_of_case(case: &Case) -> String {
    if case.workload.takes(Parameter::Bytes) { format_size(case.bytes) } else { String::new() }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the plot to {path:?}")
}
