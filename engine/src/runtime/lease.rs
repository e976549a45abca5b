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

use ringway_transport::Poller;

/// The longest that the lanes go unwatched, or that the rest of a burst waits.
pub(super) const ALARM: Duration = Duration::from_micros(400);

#[derive(Default)]
pub(super) struct Lease {
    holder: Holder,
    alarm: Option<Instant>,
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

    /// Ends the holder's wait. The lease lingers if it `may` and no other caller needs the lanes watched.
    pub(super) fn leave(&mut self, may_linger: bool, now: Instant, poller: &dyn Poller) {
        self.holder = Holder::Lingering;
        if may_linger && self.dependants == 0 {
            self.ensure_alarm(now, poller);
        } else {
            self.end_lingering(poller);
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

    pub(super) fn ensure_alarm(&mut self, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_none() {
            self.set_alarm(Some(now), poller);
        }
    }

    /// For the holder, while no write is deferred: moves the alarm on once half of its time has gone.
    pub(super) fn postpone_alarm(&mut self, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_none_or(|alarm| alarm < now + ALARM / 2) {
            self.set_alarm(Some(now), poller);
        }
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

    fn set_alarm(&mut self, from: Option<Instant>, poller: &dyn Poller) {
        self.alarm = from.map(|now| now + ALARM);
        poller.set_alarm(from.map(|_| ALARM));
    }
}
