//! Shows the results as they come: as JSON, as a table of one workload, or as the quick set's summary.

use std::io::{self, Write};

use anyhow::Result;
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use super::plan::{Case, Plan};
use super::setup::Setup;
use super::sweep::format_size;
use super::trial::Record;
use super::workloads::{Buffers, Figure, Parameter};
use super::{Args, plot};
use crate::member::PlotFile;
use crate::text::grouped;

const LOOPBACK_NOTE: &str =
    "Within one host the CPUs do the wire's work, so overlap needs a spare core or a real link.";

pub(super) struct Report<'a> {
    layout: Layout,
    /// It moves only between cases: a thread that animated it would disturb them.
    progress: ProgressBar,
    plot: Option<PlotFile<'a>>,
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
        let path = args.plot.as_deref().map(|path| args.member.results_to().unwrap_or(path));
        let plot = path.map(PlotFile::open).transpose()?;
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
        Ok(Self { layout, progress, plot, records: Vec::new() })
    }

    pub(super) fn begin(&self, number: usize, case: &Case) {
        self.progress.set_position(number as u64);
        self.progress.set_message(format!("{} {}", case.workload.name, size_of_case(case)));
    }

    pub(super) fn add(&mut self, record: Record) -> Result<()> {
        let text = match self.layout {
            Layout::Json => json_line(&record),
            Layout::Table => table_row(&record, self.records.is_empty()),
            Layout::Summary => summary_rows(&record),
        };
        self.progress.suspend(|| io::stdout().write_all(text.as_bytes()))?;
        self.records.push(record);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.progress.finish_and_clear();
        // A run's last record may cover its seconds once more.
        let has_totals = self.records.iter().any(|record| record.second.is_none());
        let whole = self.records.iter().filter(|record| record.second.is_none() || !has_totals);
        let setups: Vec<_> = whole.map(|record| &record.setup).collect();
        let description = Setup::describe(&setups);
        if self.layout != Layout::Json {
            writeln!(io::stdout(), "\n{}", description.join("\n"))?;
        }
        if self.layout == Layout::Summary && setups[0].is_one_host() {
            writeln!(io::stdout(), "{LOOPBACK_NOTE}")?;
        }
        let Some(file) = self.plot else { return Ok(()) };
        let options = parameters(&self.records[0])
            .into_iter()
            .filter(|(key, _)| !["bytes", "depth", "second"].contains(key));
        let options: String =
            options.map(|(key, value)| format!(", {} {}", key.replace('_', " "), cell(value))).collect();
        file.write(&plot::draw(&self.records, &options, &description)?)
    }
}

/// What was run. Options that are at their defaults are left out.
fn parameters(record: &Record) -> Vec<(&'static str, Value)> {
    let case = &record.case;
    let ranks = (case.workload.ranks.most > 2 && !case.pairs).then(|| ("ranks", record.busy_ranks.into()));
    let idle_peers = (record.idle_ranks > 0).then(|| ("idle_peers", record.idle_ranks.into()));
    let describe = |parameter: &Parameter| match parameter {
        Parameter::Bytes => Some(("bytes", case.bytes.into())),
        Parameter::Count => Some(("count", record.count.into())),
        Parameter::Depth => Some(("depth", case.depth.into())),
        Parameter::Buffers if case.buffers == Buffers::Reused => None,
        Parameter::Buffers => Some(("buffers", case.buffers.to_possible_value()?.get_name().into())),
        Parameter::BothWays => case.both_ways.then(|| ("both_ways", true.into())),
        Parameter::Pairs => case.pairs.then(|| ("pairs", (record.busy_ranks / 2).into())),
        Parameter::Polling => Some(("polling", case.polling?.to_possible_value()?.get_name().into())),
    };
    let second = case.seconds.map(|_| ("second", record.second.into()));
    let described = case.workload.parameters.iter().filter_map(describe);
    second.into_iter().chain(ranks).chain(described).chain(idle_peers).collect()
}

fn cell(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => "all".to_owned(),
        value => value.to_string(),
    }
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
    let setup = serde_json::to_string(&record.setup).expect("it is plain data");
    format!("{line},{}\n", &setup[1..])
}

fn table_row(record: &Record, with_heading: bool) -> String {
    let parameters = parameters(record).into_iter().map(|(key, value)| match (key, value) {
        ("bytes", _) => ("size".to_owned(), format_size(record.case.bytes)),
        (_, value) => (key.replace('_', " "), cell(value)),
    });
    let figures = figures(record).map(|(figure, value)| {
        let cell = if value.is_finite() { grouped(value, figure.decimals) } else { "-".to_owned() };
        (format!("{} ({})", figure.label, figure.unit), cell)
    });
    let setup = [
        ("retrans".to_owned(), record.setup.retransmits.to_string()),
        ("way".to_owned(), record.setup.way.clone()),
    ];
    let (mut heading, mut row) = (String::new(), String::new());
    for (title, cell) in parameters.chain(figures).chain(setup) {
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
