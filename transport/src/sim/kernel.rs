//! The table of open objects, their readiness, and the queue of future events.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Conditions;
use super::backend::{Queue, Release};
use super::sharing::{Shareable, SharedMemory};
use super::tcp::End;
use crate::{Handle, Ready, Region};

/// Counts of what a simulation has reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Connections made.
    pub connections: u64,
    /// Dials that began or failed, and packets that arrived. It makes two tallies differ if anything moved
    /// between them.
    pub(super) packets: u64,
    /// Bytes sent by lending pages.
    pub lent_bytes: u64,
    /// Bytes sent from the sender's own pages.
    pub zero_copy_bytes: u64,
    /// Bytes that one host has read from another's own memory.
    pub pulled_bytes: u64,
    /// Zero-copy sends refused for lack of locked memory.
    pub memory_refusals: u64,
}

pub(super) struct Kernel {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) conditions: Conditions,
    pub(super) tally: Tally,
    pub(super) changed: u64,
    /// By host: how it died.
    pub(super) deaths: Vec<Option<super::FaultSign>>,
    /// By host: when its last outage ends.
    pub(super) isolated_until: Vec<Instant>,
    /// By handle. Handles are never used twice, so a stale one is caught.
    pub(super) entries: Vec<Entry>,
    /// The memory of zero-copy sends whose release has not been collected.
    pub(super) pinned: Vec<(Release, Region)>,
    pub(super) shared: SharedMemory,
    events: BinaryHeap<Reverse<(Instant, NetworkEvent)>>,
}

pub(super) struct Entry {
    pub(super) host: usize,
    pub(super) is_open: bool,
    pub(super) object: Object,
}

pub(super) enum Object {
    Doorbell { rung: bool },
    Poller(PollSet),
    Listener(VecDeque<usize>),
    Socket(End),
    Queue(Queue),
    Shareable(Shareable),
}

#[derive(Default)]
pub(super) struct PollSet {
    pub(super) watches: Vec<Watch>,
    pub(super) interrupted: bool,
    pub(super) gate_shut: bool,
    pub(super) alarm: Option<Instant>,
}

pub(super) struct Watch {
    pub(super) socket: usize,
    pub(super) key: u32,
    pub(super) writes: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NetworkEvent {
    /// This socket's dial reaches that host.
    Dial(usize, usize),
    /// This socket's oldest packets may have reached its peer.
    Arrival(usize),
    /// This socket's dial has gone unanswered for too long.
    Deadline(usize),
    /// This socket sends a keepalive to an end that has been reset.
    Keepalive(usize),
    Release(Release),
    /// This poller's alarm may have gone off.
    Alarm(usize),
}

impl Kernel {
    pub(super) fn new(seed: u64, hosts: usize, conditions: Conditions) -> Kernel {
        assert!(hosts <= 64, "each host has a bit");
        let now = Instant::now();
        Kernel {
            now,
            rng: Rng::with_seed(seed),
            conditions,
            tally: Tally::default(),
            changed: 0,
            deaths: vec![None; hosts],
            isolated_until: vec![now; hosts],
            entries: Vec::new(),
            pinned: Vec::new(),
            shared: SharedMemory::default(),
            events: BinaryHeap::new(),
        }
    }

    pub(super) fn open(&mut self, host: usize, object: Object) -> usize {
        self.entries.push(Entry { host, is_open: true, object });
        self.entries.len() - 1
    }

    pub(super) fn close(&mut self, handle: usize) {
        match &mut self.entries[handle].object {
            Object::Listener(backlog) => std::mem::take(backlog).into_iter().for_each(|socket| {
                self.reset(socket);
                self.entries[socket].is_open = false;
            }),
            Object::Socket(_) => self.close_socket(handle),
            Object::Queue(queue) => assert!(
                std::thread::panicking()
                    || queue.is_idle() && self.pinned.iter().all(|(release, _)| release.queue != handle),
                "a backend was dropped before its last completion"
            ),
            Object::Shareable(shareable) => *shareable = Shareable::Pool,
            Object::Doorbell { .. } | Object::Poller(_) => {}
        }
        self.entries[handle].is_open = false;
    }

    pub(super) fn mark_changed(&mut self, handle: usize) {
        self.changed |= 1 << self.entries[handle].host;
    }

    pub(super) fn schedule(&mut self, at: Instant, event: NetworkEvent) {
        self.events.push(Reverse((at, event)));
    }

    pub(super) fn next_event(&self) -> Option<Instant> {
        self.events.peek().map(|Reverse((at, _))| *at)
    }

    pub(super) fn advance_to(&mut self, time: Instant) {
        self.now = self.now.max(time);
        while self.next_event().is_some_and(|at| at <= self.now) {
            match self.events.pop().expect("it was just seen").0.1 {
                NetworkEvent::Dial(socket, host) => self.answer(socket, host),
                NetworkEvent::Arrival(socket) => self.deliver(socket),
                NetworkEvent::Deadline(socket) => self.fail_dial(socket, libc::ETIMEDOUT),
                NetworkEvent::Keepalive(socket) => self.fail(socket, libc::ECONNRESET),
                NetworkEvent::Release(release) => self.release(release),
                NetworkEvent::Alarm(poller) => self.mark_changed(poller),
            }
        }
    }

    pub(super) fn chance(&mut self, percent: u8) -> bool {
        percent > 0 && self.rng.u8(..100) < percent
    }

    pub(super) fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(..=longest.as_nanos() as u64))
    }

    /// Draws how many of `len_bytes` a read or a write of this socket moves.
    pub(super) fn shorten(&mut self, socket: usize, len_bytes: usize) -> usize {
        if len_bytes == 0 || self.end(socket).is_local || !self.chance(self.conditions.short_percent) {
            return len_bytes;
        }
        // Half of the cuts fall inside the first frame or header.
        let longest = if self.rng.bool() { len_bytes } else { len_bytes.min(32) };
        self.rng.usize(1..=longest)
    }

    /// The object behind a handle that the engine has passed in.
    pub(super) fn object(&self, handle: Handle) -> &Object {
        let entry = &self.entries[handle.0 as usize];
        assert!(entry.is_open, "{handle:?} of host {} is in use after its close", entry.host);
        &entry.object
    }

    pub(super) fn is_readable(&self, handle: Handle) -> bool {
        match self.object(handle) {
            Object::Doorbell { rung } => *rung,
            Object::Listener(backlog) => !backlog.is_empty(),
            Object::Socket(end) => end.is_readable(),
            Object::Poller(set) => {
                set.alarm.is_some_and(|alarm| alarm <= self.now)
                    || !set.gate_shut && (set.interrupted || self.ready(set).next().is_some())
            }
            Object::Queue(_) | Object::Shareable(_) => unreachable!("{handle:?} cannot be waited for"),
        }
    }

    /// As in epoll, a closed socket leaves the set.
    pub(super) fn ready(&self, set: &PollSet) -> impl Iterator<Item = Ready> {
        set.watches.iter().filter_map(|&Watch { socket, key, writes }| {
            let (readable, writable) = (self.end(socket).is_readable(), writes && self.is_writable(socket));
            (self.entries[socket].is_open && (readable || writable)).then_some(Ready {
                key,
                readable,
                writable,
            })
        })
    }

    pub(super) fn uses(&self, memory: Region) -> bool {
        let overlaps = |other: Region| {
            let [start, other_start] = [memory, other].map(|region| region.address().addr());
            start.max(other_start) < (start + memory.len()).min(other_start + other.len())
        };
        let in_operation =
            |entry: &Entry| matches!(&entry.object, Object::Queue(queue) if queue.regions().any(overlaps));
        self.pinned.iter().any(|&(_, region)| overlaps(region)) || self.entries.iter().any(in_operation)
    }

    pub(super) fn leaks(&self) -> Vec<String> {
        let describe = |entry: &Entry| {
            let kind = match entry.object {
                Object::Doorbell { .. } => "doorbell",
                Object::Poller(_) => "poller",
                Object::Listener(_) => "listener",
                Object::Socket(_) => "socket",
                Object::Queue(_) => "backend",
                Object::Shareable(_) => "descriptor for sharing",
            };
            format!("a {kind} of host {}", entry.host)
        };
        let mappings = self.shared.mappings.iter().map(|(host, _)| format!("a mapping of host {host}"));
        self.entries.iter().filter(|entry| entry.is_open).map(describe).chain(mappings).collect()
    }
}
