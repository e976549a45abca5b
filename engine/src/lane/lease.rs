//! Who watches the control connections: the first progress thread, or the caller that leads.
//!
//! A caller that takes the lease shuts the poller's gate, so arrivals no longer wake the progress thread. There is one
//! lease for all connections, so that receives from any source and collectives are as fast as a named receive.
//!
//! The lease lingers after the wait, so that a ping-pong keeps it, and an alarm ends it if the caller stays away. The same
//! alarm flushes the rest of a burst. An active caller pushes the alarm ahead of itself, because a periodic timer would
//! keep waking the progress thread on the caller's core.
//!
//! Only liveness rests on this: the reader has a lock of its own. Once there is a connection, the invariant is that the
//! gate is open, or a caller leads, or the alarm is set. Gate and alarm change under the engine's lock, to keep their order.
//!
//! Shared lanes have doorbells of their own, so with only those the lease makes no system call. They use its alarm when they
//! would otherwise wake the progress thread for a caller that is about to come back.

use std::time::{Duration, Instant};

use ringway_transport::{Network, Poller};

use crate::lane::Outlook;

/// The longest that the connections go unwatched while a request is pending, or that the rest of a burst waits.
const ALARM: Duration = Duration::from_micros(400);

/// With nothing pending, each push doubles the alarm's distance, this many times at most. Setting a near timer takes
/// microseconds in a virtual machine, and doing so in one round trip of twenty would show in a ping-pong's tail.
const MAX_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(super) struct Lease {
    watcher: Watcher,
    has_connections: bool,
    is_gate_shut: bool,
    alarm: Option<Instant>,
    /// The alarm was set `ALARM` ahead, doubled so many times.
    doublings: u32,
    /// A request has been left pending since the alarm was last pushed, so another soon will be.
    leaves_requests: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Watcher {
    #[default]
    ProgressThread,
    Caller,
    /// A caller had it, and may soon be back.
    Lingering,
}

impl Lease {
    /// Takes or keeps the lease for the leader, while no write is deferred.
    #[inline]
    pub(super) fn take(&mut self, now: Instant, outlook: Outlook, poller: &dyn Poller) {
        self.watcher = Watcher::Caller;
        self.set_gate(poller);
        if outlook.is_brief && (self.has_connections || self.alarm.is_some()) {
            self.postpone_alarm(outlook.pending_count == 0, now, poller);
        } else if self.alarm.is_some() {
            // This spares the progress thread a wake-up during a long sleep.
            self.set_alarm(None, poller);
        }
    }

    /// Ends the leader's wait, and lets the lease linger if it is expected back soon.
    #[inline]
    pub(super) fn leave(&mut self, outlook: Outlook, network: &dyn Network) {
        self.watcher = Watcher::Lingering;
        if !outlook.is_brief {
            return self.end_lingering(network.poller());
        }
        if self.alarm.is_none() && self.has_connections {
            self.ensure_alarm(network.now(), network.poller());
        }
        if outlook.pending_count > 0 {
            self.note_pending(network);
        }
    }

    /// A request is left pending, so a distant alarm will no longer do.
    #[inline]
    pub(super) fn note_pending(&mut self, network: &dyn Network) {
        self.leaves_requests |= self.has_connections;
        if self.doublings > 0 {
            self.ensure_alarm(network.now(), network.poller());
        }
    }

    /// If the lease lingers, sees to it that it ends within `ALARM`, and returns true.
    pub(super) fn bound_lingering(&mut self, network: &dyn Network) -> bool {
        let is_lingering = self.watcher == Watcher::Lingering;
        self.leaves_requests |= is_lingering;
        if is_lingering && (self.alarm.is_none() || self.doublings > 0) {
            self.ensure_alarm(network.now(), network.poller());
        }
        is_lingering
    }

    /// Until the first, the lease may have lingered with no alarm.
    pub(super) fn add_connection(&mut self, poller: &dyn Poller) {
        if !std::mem::replace(&mut self.has_connections, true) {
            self.end_lingering(poller);
            self.set_gate(poller);
        }
    }

    /// Gives a lingering lease back to the progress thread.
    pub(super) fn end_lingering(&mut self, poller: &dyn Poller) {
        if self.watcher == Watcher::Lingering {
            self.watcher = Watcher::ProgressThread;
            self.set_gate(poller);
        }
    }

    pub(super) fn is_with_thread(&self) -> bool {
        self.watcher == Watcher::ProgressThread
    }

    #[inline]
    pub(super) fn is_with_caller(&self) -> bool {
        self.watcher == Watcher::Caller
    }

    /// Sees to it that the alarm goes off within `ALARM`.
    pub(super) fn ensure_alarm(&mut self, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_none() || self.doublings > 0 {
            self.set_alarm(Some((now, 0)), poller);
        }
    }

    /// For the progress thread: ends a lingering lease if the alarm has gone off, and says whether it has.
    pub(super) fn handle_wake(&mut self, now: Instant, poller: &dyn Poller) -> bool {
        let has_gone_off = self.alarm.is_some_and(|alarm| alarm <= now);
        if has_gone_off {
            self.set_alarm(None, poller);
            self.end_lingering(poller);
        }
        has_gone_off
    }

    /// Moves the alarm on once half of its time has gone. It moves further each time if the leader's request is the only
    /// one.
    fn postpone_alarm(&mut self, is_alone: bool, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_some_and(|alarm| alarm >= now + ALARM * (1 << self.doublings) / 2) {
            return;
        }
        if !self.has_connections && !self.leaves_requests {
            return self.set_alarm(None, poller);
        }
        let backs_off = !std::mem::take(&mut self.leaves_requests) && is_alone && self.alarm.is_some();
        let doublings = if backs_off { MAX_DOUBLINGS.min(self.doublings + 1) } else { 0 };
        self.set_alarm(Some((now, doublings)), poller);
    }

    #[inline]
    fn set_gate(&mut self, poller: &dyn Poller) {
        let is_shut = self.watcher != Watcher::ProgressThread || !self.has_connections;
        if std::mem::replace(&mut self.is_gate_shut, is_shut) != is_shut {
            poller.set_gate(!is_shut);
        }
    }

    fn set_alarm(&mut self, from: Option<(Instant, u32)>, poller: &dyn Poller) {
        self.doublings = from.map_or(0, |(_, doublings)| doublings);
        let after = ALARM * (1 << self.doublings);
        self.alarm = from.map(|(now, _)| now + after);
        poller.set_alarm(from.map(|_| after));
    }
}
