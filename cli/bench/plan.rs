//! Turns the command line into the list of measurements to make, or says why it makes no sense.

use anyhow::{Result, ensure};

use super::Args;
use super::sweep::Sweep;
use super::workloads::{self, Buffers, Count, Parameter, Polling, Ranks, Workload};

const DEFAULT_DEPTHS: [usize; 4] = [100, 1_000, 10_000, 100_000];

/// One measurement.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) workload: &'static Workload,
    pub(super) bytes: usize,
    /// None leaves it to the workload.
    pub(super) count: Option<u32>,
    pub(super) seconds: Option<u32>,
    pub(super) depth: usize,
    pub(super) buffers: Buffers,
    pub(super) both_ways: bool,
    pub(super) pairs: bool,
    pub(super) polling: Option<Polling>,
}

/// At least one case. All need the same ranks.
pub(super) struct Plan(Vec<Case>);

impl Plan {
    pub(super) fn new(args: &Args) -> Result<Self> {
        let Some(workload) = args.workload else { return Ok(Self::quick()) };
        let accept = |option: &str, given: bool, parameter| {
            ensure!(!given || workload.takes(parameter), "{option} does not apply to {}", workload.name);
            Ok(())
        };
        accept("--bytes", args.bytes.is_some(), Parameter::Bytes)?;
        accept("--depth", args.depth.is_some(), Parameter::Depth)?;
        accept("--buffers", args.buffers != Buffers::Reused, Parameter::Buffers)?;
        accept("--both-ways", args.both_ways, Parameter::BothWays)?;
        accept("--polling", args.polling.is_some(), Parameter::Polling)?;
        accept("--pairs", args.pairs, Parameter::Pairs)?;
        let has_fixed_count = matches!(workload.default_count, Count::Fixed(_));
        ensure!(args.seconds.is_none() || !has_fixed_count, "--seconds does not apply to {}", workload.name);
        let workload = if args.pairs { &workloads::STREAM_PAIRS } else { workload };

        let base = Case {
            count: args.count,
            seconds: args.seconds,
            pairs: args.pairs,
            buffers: args.buffers,
            both_ways: args.both_ways,
            polling: args.polling,
            ..Case::new(workload)
        };
        let default_depths = if workload.takes(Parameter::Depth) { &DEFAULT_DEPTHS[..] } else { &[0] };
        let depths = args.depth.as_ref().map_or(default_depths, Sweep::values);
        let sizes = args.bytes.as_ref().map_or(std::slice::from_ref(&base.bytes), Sweep::values);
        if args.plot.is_some() {
            ensure!(
                [sizes.len(), depths.len(), args.seconds.unwrap_or(1) as usize]
                    .iter()
                    .filter(|&&it| it > 1)
                    .count()
                    == 1,
                "--plot needs one thing to vary, as in: ringway bench stream --bytes 1..64MiB --plot stream.svg"
            );
        }
        let at_each_depth = |&bytes| depths.iter().map(move |&depth| Case { bytes, depth, ..base });
        Ok(Self(sizes.iter().flat_map(at_each_depth).collect()))
    }

    fn quick() -> Self {
        Self(vec![
            Case::new(&workloads::LATENCY),
            Case { bytes: 25, ..Case::new(&workloads::STREAM) },
            Case { bytes: 8 << 20, ..Case::new(&workloads::STREAM) },
            Case::new(&workloads::OVERLAP),
            Case::new(&workloads::IDLE),
        ])
    }

    pub(super) fn cases(&self) -> &[Case] {
        &self.0
    }

    pub(super) fn ranks(&self) -> Ranks {
        self.0[0].workload.ranks
    }

    /// How many of a job's ranks do the work.
    pub(super) fn busy_ranks(&self, ranks: usize) -> Result<usize> {
        let Workload { name, ranks: Ranks { fewest, most, .. }, .. } = *self.0[0].workload;
        ensure!(ranks >= fewest, "{name} needs at least {fewest} ranks, not {ranks}");
        Ok(if self.0[0].pairs { ranks - ranks % 2 } else { ranks.min(most) })
    }
}

impl Case {
    fn new(workload: &'static Workload) -> Self {
        let bytes = workload.default_bytes;
        Self {
            workload,
            bytes,
            count: None,
            seconds: None,
            pairs: false,
            depth: 0,
            buffers: Buffers::Reused,
            both_ways: false,
            polling: None,
        }
    }
}
