//! The settings of a running engine.

use std::time::Duration;

use ringway_protocol::collective::Hosts;
use ringway_protocol::{Rank, TICKS_PER_TIMEOUT};
use ringway_transport::WayPolicy;

use crate::config::Settings;
use crate::parallelism::Parallelism;

/// Small enough that transfers share a lane within milliseconds, and that a few fit a locked-memory limit. Chunks of
/// 256 KiB cost 5% of the bandwidth. Those of 4 MiB gain 3%, and make other transfers wait four times as long.
const CHUNK_BYTES: u32 = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    /// Which ranks share a host, if any do.
    pub(crate) hosts: Option<Hosts>,
    pub(crate) memory_budget_bytes: u64,
    pub(crate) eager_limit_bytes: u64,
    pub(crate) spin: Duration,
    /// This host has more ranks than CPUs, so a caller that spins may be keeping its peer from running.
    pub(crate) crowded: bool,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) progress_threads: usize,
    pub(crate) bulk_lanes: usize,
    pub(crate) callers_help: bool,
    pub(crate) chunk_bytes: u32,
    pub(crate) way_policy: WayPolicy,
    pub(crate) thresholds: ringway_protocol::collective::Tuning,
}

impl Tuning {
    pub(crate) fn new(
        settings: &Settings,
        parallelism: &Parallelism,
        rank: Rank,
        size: u32,
        hosts: Option<Hosts>,
        crowded: bool,
    ) -> Tuning {
        Tuning {
            rank,
            size,
            hosts,
            memory_budget_bytes: settings.memory_budget,
            eager_limit_bytes: settings.eager_limit,
            spin: settings.spin,
            crowded,
            peer_timeout: settings.peer_timeout,
            progress_threads: parallelism.progress_threads,
            bulk_lanes: parallelism.bulk_lanes,
            callers_help: parallelism.callers_help,
            chunk_bytes: CHUNK_BYTES,
            thresholds: Default::default(),
            way_policy: settings.way_policy(),
        }
    }

    /// The time between heartbeats, unless there are none.
    pub(crate) fn tick(&self) -> Option<Duration> {
        self.peer_timeout.map(|timeout| timeout / TICKS_PER_TIMEOUT)
    }
}
