//! The settings, conditions and faults of one simulated job.

use std::time::Duration;

use fastrand::Rng;
use ringway_transport::WayPolicy;
use ringway_transport::sim::{Conditions, FaultSign};

use super::{chance, pick};
use crate::lane::Sizes;
use crate::tuning::Tuning;

/// The first four have room for 0, 0, 1 and 3 of a peer's messages at most.
const BUDGETS_BYTES: [u64; 8] = [0, 600, 1200, 3000, 8200, 32 << 10, 256 << 10, 16 << 20];

pub(super) const PEER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(super) struct Setup {
    /// Everybody's, once the rank and the hosts are filled in.
    pub(super) tuning: Tuning,
    pub(super) conditions: Conditions,
    pub(super) has_zero_copy: bool,
    pub(super) same_host: bool,
    /// By rank: those with the same number share memory.
    pub(super) hosts: Vec<usize>,
    pub(super) shared_sizes: Sizes,
    /// Each rank's first route leads nowhere.
    pub(super) has_dead_route: bool,
    /// They strike from last to first, when the script [tempts fate](super::cluster::Cluster::tempt_fate).
    pub(super) faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// A rank stops for a while, well within the timeout.
    Stall,
    /// A rank is cut off from the network, for up to four fifths of the timeout.
    Outage,
    /// Every rank stops, for longer than the timeout.
    Suspension,
    Kill(FaultSign),
    /// One connection breaks.
    Cut(FaultSign),
}

impl Setup {
    /// A job of this many ranks, whose faults do no lasting harm.
    pub(super) fn draw(rng: &mut Rng, size: usize) -> Setup {
        let micros = |rng: &mut Rng, choices: &[u64]| Duration::from_micros(pick(rng, choices));
        let tuning = Tuning {
            rank: 0,
            hosts: None,
            size: size as u32,
            memory_budget_bytes: pick(rng, &BUDGETS_BYTES),
            eager_limit_bytes: pick(rng, &[0, 64, 1000, 20_000, 70_000]),
            spin: micros(rng, &[0, 0, 5, 50]),
            peer_timeout: rng.bool().then_some(PEER_TIMEOUT),
            // It would yield the real processor.
            crowded: false,
            thresholds: Default::default(),
            progress_threads: pick(rng, &[1, 1, 2, 3]),
            bulk_lanes: pick(rng, &[1, 1, 2, 3]),
            callers_help: chance(rng, 70),
            chunk_bytes: pick(rng, &[1500, 9000, 40_000, 1 << 16, 1 << 16, 1 << 20]),
            way_policy: pick(rng, &[WayPolicy::Auto, WayPolicy::Auto, WayPolicy::Always, WayPolicy::Never]),
        };
        let conditions = Conditions {
            latency: micros(rng, &[2, 30, 300, 3000]),
            window_bytes: pick(rng, &[1000, 16 << 10, 128 << 10, 1 << 20]),
            short_percent: pick(rng, &[0, 5, 40]),
            loss_percent: pick(rng, &[0, 50]),
            stall_percent: pick(rng, &[0, 0, 0, 1]),
            lost_reset_percent: pick(rng, &[0, 30]),
            failed_dial_percent: pick(rng, &[0, 0, 0, 30]),
            refusal_percent: pick(rng, &[0, 8, 40]),
            release_delay: micros(rng, &[0, 100, 20_000]),
        };
        // A stall that followed an outage could keep a rank out of reach for the whole timeout.
        let faults = match rng.u8(..20) {
            0..4 => vec![Fault::Outage],
            4 => vec![Fault::Suspension],
            _ => vec![Fault::Stall; pick(rng, &[0, 0, 0, 1, 2])],
        };
        Setup {
            tuning,
            conditions,
            has_zero_copy: chance(rng, 70),
            same_host: rng.bool(),
            hosts: draw_hosts(rng, size),
            shared_sizes: Sizes {
                shortest_ring_bytes: 1 << 10,
                longest_ring_bytes: pick(rng, &[1 << 10, 4160, 48 << 10, 128 << 10]),
                chunk_bytes: pick(rng, &[1500, 9000, 40_000]),
            },
            has_dead_route: chance(rng, 10),
            faults,
        }
    }

    /// Adds a death or a broken connection, or two.
    pub(super) fn add_harm(&mut self, rng: &mut Rng) {
        for _ in 0..pick(rng, &[1, 1, 1, 2]) {
            // Only a timeout can reveal silence.
            let sign = if self.tuning.peer_timeout.is_some() && rng.bool() {
                FaultSign::Silent
            } else {
                FaultSign::Reset
            };
            self.faults.push(pick(rng, &[Fault::Kill(sign), Fault::Cut(sign)]));
        }
    }

    pub(super) fn size(&self) -> usize {
        self.tuning.size as usize
    }

    /// The ranks that share memory with this one, itself included, unless it is alone.
    pub(super) fn neighbours(&self, rank: usize) -> Option<Vec<u32>> {
        let ranks = Vec::from_iter(
            (0..).zip(&self.hosts).filter(|&(_, &host)| host == self.hosts[rank]).map(|(rank, _)| rank),
        );
        (ranks.len() > 1).then_some(ranks)
    }

    /// A message's length. Most are short, and many lie next to a limit.
    pub(super) fn draw_len(&self, rng: &mut Rng) -> usize {
        let near = |limit: usize, rng: &mut Rng| (limit + rng.usize(..3)).saturating_sub(1);
        let len_bytes = match rng.u8(..20) {
            0..2 => 0,
            2..10 => rng.usize(..100),
            10..13 => rng.usize(..3000),
            13 => near(self.tuning.eager_limit_bytes as usize, rng),
            14 => near(16 << 10, rng),
            15..18 => rng.usize(16 << 10..40_000),
            _ => rng.usize(64 << 10..200_000),
        };
        len_bytes.min(self.longest_bytes())
    }

    /// Longer messages would only take more trips through the same code.
    pub(super) fn longest_bytes(&self) -> usize {
        (18 * self.conditions.window_bytes.min(self.tuning.chunk_bytes as usize)).min(200_000)
    }
}

/// A third of the jobs have a host for each rank, a third have one host, and the rest are mixed.
fn draw_hosts(rng: &mut Rng, size: usize) -> Vec<usize> {
    match rng.u8(..6) {
        0..2 => (0..size).collect(),
        2..4 => vec![0; size],
        4 => (0..size).map(|rank| rank / 2).collect(),
        _ => (0..size).map(|_| rng.usize(..3)).collect(),
    }
}
