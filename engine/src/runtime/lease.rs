//! Who watches the control lanes: the first progress thread, or one waiting caller.
//!
//! A caller that takes the lease shuts the poller's gate, so arrivals no longer wake the progress thread. The
//! lease lingers after the wait, so that a ping-pong keeps it, and an alarm ends it if the caller stays away.
//! An active caller pushes the alarm ahead of itself, so the progress thread does not wake at all. The same
//! alarm flushes the rest of a burst.
//!
//! Only liveness rests on this: the reader has a lock of its own. The invariant is that the gate is open, or a
//! caller is waiting, or the alarm is set. Gate and alarm change under the state's lock, to keep their order.

use std::time::{Duration, Instant};

use ringway_transport::{Network, Poller};

/// The longest that the lanes go unwatched while a request is pending, or that the rest of a burst waits.
pub(super) const ALARM: Duration = Duration::from_micros(400);

/// With nothing pending, each push doubles the alarm's distance, this many times at most. Setting a near timer
/// takes microseconds, and doing so in one round trip of twenty would show in a ping-pong's tail.
const MAX_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(super) struct Lease {
    holder: Holder,
    alarm: Option<Instant>,
    /// The alarm was set `ALARM` ahead, doubled so many times.
    doublings: u32,
    /// A request has been left pending since the alarm was last pushed, so another soon will be.
    leaves_requests: bool,
    /// Callers that sleep until someone else reads their messages.
    pub(super) dependants: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Holder {
    #[default]
    Ring,
    Caller,
    /// A caller had it, and may soon be back.
    Lingering,
}

impl Lease {
    /// Takes the lease unless another caller has it.
    pub(super) fn take(&mut self, poller: &dyn Poller) -> bool {
        let previous = std::mem::replace(&mut self.holder, Holder::Caller);
        if previous == Holder::Ring {
            poller.set_gate(false);
        }
        previous != Holder::Caller
    }

    /// Ends the holder's wait, and lets the lease linger unless another caller needs the lanes watched.
    pub(super) fn leave(&mut self, network: &dyn Network) {
        self.holder = Holder::Lingering;
        if self.dependants > 0 {
            self.end_lingering(network.poller());
        } else if self.alarm.is_none() {
            self.ensure_alarm(network.now(), network.poller());
        }
    }

    /// Ends the holder's wait, and gives the lease back to the progress thread.
    pub(super) fn give_back(&mut self, poller: &dyn Poller) {
        self.holder = Holder::Lingering;
        self.end_lingering(poller);
    }

    /// A request is left pending, so a distant alarm will no longer do.
    #[inline]
    pub(super) fn note_pending(&mut self, network: &dyn Network) {
        self.leaves_requests = true;
        if self.doublings > 0 {
            self.ensure_alarm(network.now(), network.poller());
        }
    }

    /// Gives a lingering lease back to the progress thread.
    pub(super) fn end_lingering(&mut self, poller: &dyn Poller) {
        if self.holder == Holder::Lingering {
            self.holder = Holder::Ring;
            poller.set_gate(true);
        }
    }

    pub(super) fn is_with_ring(&self) -> bool {
        self.holder == Holder::Ring
    }

    pub(super) fn is_with_caller(&self) -> bool {
        self.holder == Holder::Caller
    }

    /// Sees to it that the alarm goes off within `ALARM`.
    pub(super) fn ensure_alarm(&mut self, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_none() || self.doublings > 0 {
            self.set_alarm(Some((now, 0)), poller);
        }
    }

    /// For the holder, while no write is deferred: moves the alarm on once half of its time has gone. It moves
    /// further each time if the holder's request is `alone`.
    pub(super) fn postpone_alarm(&mut self, alone: bool, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_some_and(|alarm| alarm >= now + ALARM * (1 << self.doublings) / 2) {
            return;
        }
        let backs_off = !std::mem::take(&mut self.leaves_requests) && alone && self.alarm.is_some();
        let doublings = if backs_off { MAX_DOUBLINGS.min(self.doublings + 1) } else { 0 };
        self.set_alarm(Some((now, doublings)), poller);
    }

    /// For the holder, while no write is deferred: spares the progress thread a wake-up during a long sleep.
    pub(super) fn cancel_alarm(&mut self, poller: &dyn Poller) {
        if self.alarm.is_some() {
            self.set_alarm(None, poller);
        }
    }

    /// For the progress thread: ends a lingering lease if the alarm has gone off, and says whether it has.
    pub(super) fn handle_wake(&mut self, now: Instant, poller: &dyn Poller) -> bool {
        let gone_off = self.alarm.is_some_and(|alarm| alarm <= now);
        if gone_off {
            self.set_alarm(None, poller);
            self.end_lingering(poller);
        }
        gone_off
    }

    fn set_alarm(&mut self, from: Option<(Instant, u32)>, poller: &dyn Poller) {
        self.doublings = from.map_or(0, |(_, doublings)| doublings);
        let after = ALARM * (1 << self.doublings);
        self.alarm = from.map(|(now, _)| now + after);
        poller.set_alarm(from.map(|_| after));
    }
}
