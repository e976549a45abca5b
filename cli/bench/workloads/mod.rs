//! The workloads. To add one, give it a file with a [`Workload`] in it, and list that in [`ALL`].

mod collectives;
mod depth;
mod flood;
mod idle;
mod latency;
mod overlap;
mod stream;
mod tails;
mod ticker;

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::trial::Trial;
pub(super) use idle::IDLE;
pub(super) use latency::{LATENCY, Polling};
pub(super) use overlap::OVERLAP;
pub(super) use stream::{Buffers, STREAM, STREAM_PAIRS};

const ALL: &[&Workload] = &[
    &LATENCY,
    &STREAM,
    &OVERLAP,
    &IDLE,
    &flood::FLOOD,
    &depth::DEPTH,
    &tails::GATHER,
    &tails::RENDER,
    &collectives::ALLREDUCE,
    &collectives::BROADCAST,
    &collectives::ALLGATHER,
    &collectives::ALLTOALL,
    &collectives::REDUCE_SCATTER,
    &overlap::BROADCAST_OVERLAP,
];

const DATA: u64 = 1;
const REPLY: u64 = 2;

pub(super) struct Workload {
    pub(super) name: &'static str,
    /// One line for `--help`, which says what `--count` counts.
    pub(super) about: &'static str,
    pub(super) ranks: Ranks,
    /// What describes a run, in the order that results show it.
    pub(super) parameters: &'static [Parameter],
    pub(super) default_bytes: usize,
    pub(super) default_count: Count,
    pub(super) figures: &'static [Figure],
    /// Every busy rank calls this. Only what rank 0 returns is reported.
    pub(super) run: fn(&Trial) -> Result<Measured>,
}

/// How many ranks a workload can keep busy.
#[derive(Clone, Copy)]
pub(super) struct Ranks {
    pub(super) fewest: usize,
    pub(super) default: usize,
    pub(super) most: usize,
}

const PAIR: Ranks = Ranks { fewest: 2, default: 2, most: 2 };
const GROUP: Ranks = Ranks { most: usize::MAX, ..PAIR };

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parameter {
    Bytes,
    Count,
    Depth,
    Buffers,
    BothWays,
    Pairs,
    Polling,
}

#[derive(Clone, Copy)]
pub(super) enum Count {
    Fixed(u32),
    /// As many as take about half a second, going by [`Measured::timed_s`] of a short run.
    Timed,
    /// The same. But given a time, it needs no count: it runs without a break, and records each second itself.
    TimedOrOpen,
}

/// One kind of number that a workload gives.
pub(super) struct Figure {
    /// Its name in JSON.
    pub(super) key: &'static str,
    pub(super) label: &'static str,
    pub(super) unit: &'static str,
    pub(super) decimals: usize,
}

pub(super) struct Measured {
    /// One for each of the workload's figures.
    pub(super) values: Vec<f64>,
    /// How long the counted rounds took.
    pub(super) timed_s: f64,
}

impl Workload {
    pub(super) fn takes(&self, parameter: Parameter) -> bool {
        self.parameters.contains(&parameter)
    }
}

pub(super) fn parser() -> impl TypedValueParser<Value = &'static Workload> {
    PossibleValuesParser::new(
        ALL.iter().map(|workload| PossibleValue::new(workload.name).help(workload.about)),
    )
    .map(|name| *ALL.iter().find(|workload| workload.name == name).expect("only these names get here"))
}
