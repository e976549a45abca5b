//! The counters that are always on, and the points at which the core feeds them and the trace.
//!
//! A message costs a few additions. Whatever can wait until somebody asks is left to the snapshot.

use std::sync::Arc;

use ringway_protocol::{Failure, Rank};
use ringway_transport::Network;

use super::{LaneKind, RequestKind, Stats, Traffic, Ways};
use crate::Backend;
use crate::lane::Lane;
use crate::peers::Peers;
use crate::progress::Work;
use crate::requests::{Role, Slot};
use crate::startup::Directory;
use crate::trace::Recorder;

const POLLED_LATELY_NS: u64 = 50_000_000;

pub(crate) struct Meter {
    network: Arc<dyn Network>,
    job_name: [u8; 4],
    /// A simulated engine has none.
    directory: Option<Arc<Directory>>,
    started_ns: u64,
    /// The burst of sends for which the clock was last read, and that reading.
    burst_clock: (Option<u64>, u64),
    /// The program has asked for a pending request's outcome since the last snapshot.
    is_polled: bool,
    /// When a snapshot last found that.
    polled_at_ns: Option<u64>,
    threads: Vec<ThreadReport>,
    shared_memory_refusal: Option<String>,
    ways: Ways,
    refused_connections: u64,
    recorder: Option<Box<Recorder>>,
}

/// What a progress thread has found when it starts.
#[derive(Clone, Debug)]
pub(crate) struct ThreadReport {
    pub(crate) backend: Backend,
    /// Why it is not the ring, when that was wanted.
    pub(crate) fallback_reason: Option<String>,
    pub(crate) cpu: Option<usize>,
}

/// What a request keeps for the meter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Note {
    /// When its caller left it pending, or went to sleep on it. Until then no clock is read for it.
    since_ns: Option<u64>,
    /// The program has waited for it, or tested it.
    is_awaited: bool,
    /// Its message comes from a detached receive, which has counted it.
    is_counted: bool,
    /// It is a send that was not done as soon as it was posted.
    is_queued: bool,
}

impl Meter {
    pub(crate) fn new(network: Arc<dyn Network>) -> Meter {
        Meter {
            job_name: [0; 4],
            directory: None,
            started_ns: network.rough_time_ns(),
            burst_clock: (None, 0),
            is_polled: false,
            polled_at_ns: None,
            threads: Vec::new(),
            shared_memory_refusal: None,
            ways: Ways::default(),
            refused_connections: 0,
            recorder: None,
            network,
        }
    }

    pub(crate) fn describe_job(&mut self, name: [u8; 4], directory: Arc<Directory>) {
        (self.job_name, self.directory) = (name, Some(directory));
    }

    pub(super) fn directory(&self) -> Option<Arc<Directory>> {
        self.directory.clone()
    }

    pub(crate) fn add_thread(&mut self, report: ThreadReport) {
        self.threads.push(report);
    }

    pub(crate) fn note_shared_memory_refusal(&mut self, reason: Option<String>) {
        self.shared_memory_refusal = reason;
    }

    /// Starts or ends the trace, and returns the recorder that had it.
    pub(crate) fn replace_recorder(&mut self, recorder: Option<Box<Recorder>>) -> Option<Box<Recorder>> {
        std::mem::replace(&mut self.recorder, recorder)
    }

    #[inline(always)]
    pub(crate) fn is_tracing(&self) -> bool {
        self.recorder.is_some()
    }

    /// Calls `record` if there is a trace.
    #[inline(always)]
    pub(crate) fn trace(&mut self, record: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = &mut self.recorder {
            record(recorder);
        }
    }

    pub(crate) fn count_refused_connections(&mut self, count: u64) {
        self.refused_connections += count;
    }

    #[inline(always)]
    pub(crate) fn ways(&mut self) -> &mut Ways {
        &mut self.ways
    }

    /// The request may stay pending for long enough to show in the statistics.
    #[inline]
    pub(crate) fn start_age(&self, slot: &mut Slot) {
        slot.note_mut().since_ns.get_or_insert_with(|| self.network.rough_time_ns());
    }

    /// The same for a request that has just been posted. A burst is over within a millisecond, so its requests share
    /// one reading of the clock.
    #[inline]
    pub(crate) fn start_age_in_burst(&mut self, slot: &mut Slot, burst: Option<u64>) {
        if burst.is_none() || burst != self.burst_clock.0 {
            self.burst_clock = (burst, self.network.rough_time_ns());
        }
        slot.note_mut().since_ns = Some(self.burst_clock.1);
    }

    /// The program waits for this pending request, or tests it.
    #[inline]
    pub(crate) fn handle_awaited(&mut self, slot: &mut Slot) {
        self.is_polled = true;
        if !std::mem::replace(&mut slot.note_mut().is_awaited, true)
            && let Some(recorder) = &mut self.recorder
            && kind_of(slot).is_some()
        {
            recorder.awaited(slot.id());
        }
    }

    #[inline(always)]
    pub(crate) fn handle_done(&mut self, slot: &Slot, peers: &mut Peers) {
        match (slot.peer().filter(|_| slot.is_send()), slot.failure()) {
            (Some(dest), None) => self.handle_sent(slot, peers.traffic_mut(dest)),
            (None, None) if slot.role() == Role::Receive && !slot.note().is_counted => {
                self.handle_received(slot, peers.traffic_mut(slot.message().source))
            }
            (Some(dest), Some(_)) => {
                peers.traffic_mut(dest).handle_send_done(
                    &slot.message().envelope,
                    slot.note().is_queued,
                    false,
                );
                self.trace(|trace| record_done(trace, slot));
            }
            _ => self.trace(|trace| record_done(trace, slot)),
        }
    }

    /// The same for a send that has succeeded.
    #[inline(always)]
    pub(crate) fn handle_sent(&mut self, slot: &Slot, traffic: &mut Traffic) {
        traffic.handle_send_done(&slot.message().envelope, slot.note().is_queued, true);
        self.trace(|trace| record_done(trace, slot));
    }

    /// The same for a receive that has, with a message that has not been counted.
    #[inline(always)]
    pub(crate) fn handle_received(&mut self, slot: &Slot, traffic: &mut Traffic) {
        traffic.handle_received(&slot.message().envelope);
        self.trace(|trace| record_done(trace, slot));
    }

    /// Sends to a peer may have begun or ceased to wait for credit.
    #[inline]
    pub(crate) fn note_credit(&self, traffic: &mut Traffic, is_stalled: bool) {
        if is_stalled != traffic.is_stalled() {
            traffic.set_stalled(is_stalled, self.network.rough_time_ns());
        }
    }

    pub(crate) fn handle_lane_opened(
        &mut self,
        peer: Rank,
        kind: LaneKind,
        traffic: &mut Traffic,
        work: &mut Work,
    ) {
        work.log(move || tracing::debug!(peer, %kind, "link open"));
        traffic.set_lane(kind);
        self.trace(|trace| trace.link_opened(peer, kind));
    }

    /// `lane` is `None` if it never opened.
    pub(crate) fn handle_lane_ended(
        &self,
        peer: Rank,
        failure: &Failure,
        lane: Option<&Lane>,
        traffic: &mut Traffic,
        work: &mut Work,
    ) {
        let failure = failure.clone();
        work.log(move || match failure {
            Failure::PeerLost(_, reason) => tracing::warn!(peer, "peer lost: {reason}"),
            _ => tracing::debug!(peer, ?failure, "link ended"),
        });
        self.note_credit(traffic, false);
        traffic.add_past_retransmits(lane.map_or(0, |lane| lane.gauge().read().retransmits));
    }

    /// Whether the program has tested a pending request since the last call, or since one just before that.
    pub(crate) fn was_polled_lately(&mut self) -> bool {
        let now_ns = self.now_ns();
        if std::mem::take(&mut self.is_polled) {
            self.polled_at_ns = Some(now_ns);
        }
        self.polled_at_ns.is_some_and(|at_ns| now_ns - at_ns < POLLED_LATELY_NS)
    }

    pub(super) fn now_ns(&self) -> u64 {
        self.network.rough_time_ns()
    }

    /// Its share of the statistics.
    pub(super) fn report(&self, now_ns: u64) -> Stats {
        let is_on_ring = self.threads.iter().all(|thread| thread.backend == Backend::Uring);
        Stats {
            job: hex::encode(self.job_name),
            uptime_us: (now_ns - self.started_ns) / 1000,
            backend: if is_on_ring { "uring" } else { "epoll" }.to_owned(),
            fallback_reason: self.threads.iter().find_map(|thread| thread.fallback_reason.clone()),
            pinned_cpus: self.threads.iter().filter_map(|thread| thread.cpu).collect(),
            shared_memory_refusal: self.shared_memory_refusal.clone(),
            refused_connections: self.refused_connections,
            trace_dropped_records: self.recorder.as_ref().map(|recorder| recorder.dropped_records()),
            ..self.ways.report()
        }
    }
}

impl Note {
    #[inline]
    pub(crate) fn mark_queued(&mut self) {
        self.is_queued = true;
    }

    pub(crate) fn mark_counted(&mut self) {
        self.is_counted = true;
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(super) fn age_ns(&self, now_ns: u64) -> u64 {
        self.since_ns.map_or(0, |since_ns| now_ns - since_ns)
    }
}

#[inline(never)]
fn record_done(trace: &mut Recorder, slot: &Slot) {
    if kind_of(slot).is_some() {
        trace.done(slot.id(), slot.failure().map_or(Ok(slot.message().envelope.len_bytes), Err));
    }
}

/// How a request shows in statistics and traces. A whole collective does not: its messages stand for it.
#[inline]
pub(super) fn kind_of(slot: &Slot) -> Option<RequestKind> {
    match slot.role() {
        Role::Send | Role::MatchedSend => Some(RequestKind::Send),
        Role::Receive => Some(RequestKind::Receive),
        Role::Probe => Some(RequestKind::Probe),
        Role::Collective | Role::Unsent | Role::Null | Role::Custom => None,
    }
}
