//! Who watches the control connections: the first progress thread, or the caller that leads.
//!
//! A caller that takes the lease shuts the poller's gate, so arrivals no longer wake the progress thread. There is one
//! lease for all connections, so that receives from any source and collectives are as fast as a named receive.
//!
//! The lease lingers after the wait, so that a ping-pong keeps it, and an alarm ends it if the caller stays away. The same
//! alarm flushes the rest of a burst, and has connections nudged. An active caller pushes the alarm ahead of itself, because a periodic timer would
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

/// With nothing pending, each push doubles the alarm's distance, up to this. Setting a near timer takes microseconds in a
/// virtual machine, and doing so in more than one round trip of a hundred would show in a ping-pong's tail.
const DISTANT_ALARM: Duration = Duration::from_micros(1600);

/// How late a look at a connection may be while the leader sleeps, and otherwise.
const SLACK_IN_SLEEP: Duration = Duration::from_micros(500);
const SLACK: Duration = Duration::from_micros(1200);

#[derive(Default)]
pub(super) struct Lease {
    watcher: Watcher,
    has_connections: bool,
    is_gate_shut: bool,
    alarm: Option<Instant>,
    /// The alarm is no further off than this.
    distance: Duration,
    /// That of the last leader.
    outlook: Outlook,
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
    pub(super) fn take(&mut self, outlook: Outlook, poller: &dyn Poller) {
        (self.watcher, self.outlook) = (Watcher::Caller, outlook);
        self.set_gate(poller);
    }

    /// The leader, which has just taken the lease, is about to poll. It makes the looks that fall due meanwhile itself.
    #[inline]
    pub(super) fn poll(&mut self, next_look: Option<Instant>, now: Instant, poller: &dyn Poller) {
        if self.outlook.is_brief && (self.has_connections || self.alarm.is_some()) {
            self.postpone_alarm(self.outlook.pending_count == 0, now, poller);
        } else if self.alarm.is_some() && next_look.is_none() {
            // This spares the progress thread a wake-up during a long wait.
            self.set_alarm(None, poller);
        }
    }

    /// The same for a leader that is about to sleep. The alarm then serves for the next look.
    pub(super) fn sleep(&mut self, next_look: Option<Instant>, now: Instant, poller: &dyn Poller) {
        match (next_look, self.alarm) {
            (None, _) => self.poll(None, now, poller),
            // The next write is likely to come within half the time, and to move the look on.
            (Some(due), Some(alarm)) if alarm < due - due.saturating_duration_since(now) / 2 => {
                self.set_alarm_at(due + SLACK_IN_SLEEP, now, poller)
            }
            (Some(due), Some(alarm)) if alarm <= due + SLACK_IN_SLEEP => {}
            (Some(due), _) => self.set_alarm_at(due, now, poller),
        }
    }

    /// Ends the leader's wait, and lets the lease linger if it is expected back soon.
    #[inline]
    pub(super) fn leave(&mut self, outlook: Outlook, network: &dyn Network) {
        self.watcher = Watcher::Lingering;
        if !outlook.is_brief {
            return self.end_lingering(network.poller());
        }
        if self.has_connections && (self.alarm.is_none() || self.distance > DISTANT_ALARM) {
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
        if self.distance > ALARM && self.watcher == Watcher::Lingering {
            self.ensure_alarm(network.now(), network.poller());
        }
    }

    /// If the lease lingers, sees to it that it ends within `ALARM`, and returns true.
    pub(super) fn bound_lingering(&mut self, network: &dyn Network) -> bool {
        let is_lingering = self.watcher == Watcher::Lingering;
        self.leaves_requests |= is_lingering;
        if is_lingering && (self.alarm.is_none() || self.distance > ALARM) {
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
        if self.alarm.is_none_or(|alarm| alarm > now + ALARM) {
            self.set_alarm(Some((now, ALARM)), poller);
        }
        self.distance = self.distance.min(ALARM);
    }

    /// Sees to it that the alarm goes off no later than shortly after this time.
    #[inline]
    pub(super) fn ensure_alarm_near(&mut self, due: Instant, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_none_or(|alarm| alarm > due + SLACK) {
            self.set_alarm_at(due, now, poller);
        }
    }

    /// For the progress thread: ends a lingering lease if the alarm has gone off, and says whether it has. If so,
    /// [`rearm`](Self::rearm) must follow.
    pub(super) fn handle_wake(&mut self, now: Instant, poller: &dyn Poller) -> bool {
        let has_gone_off = self.alarm.is_some_and(|alarm| alarm <= now);
        if has_gone_off {
            self.end_lingering(poller);
        }
        has_gone_off
    }

    pub(super) fn rearm(&mut self, next_look: Option<Instant>, now: Instant, poller: &dyn Poller) {
        self.set_alarm(next_look.map(|due| (now, due.saturating_duration_since(now))), poller);
    }

    /// Moves the alarm on once it is near. It moves further each time if the leader's request is the only
    /// one.
    fn postpone_alarm(&mut self, is_alone: bool, now: Instant, poller: &dyn Poller) {
        if self.alarm.is_some_and(|alarm| alarm >= now + ALARM / 2) {
            return;
        }
        if !self.has_connections && !self.leaves_requests {
            return self.set_alarm(None, poller);
        }
        let backs_off = !std::mem::take(&mut self.leaves_requests) && is_alone && self.alarm.is_some();
        let distance = if backs_off { (2 * self.distance).clamp(ALARM, DISTANT_ALARM) } else { ALARM };
        self.set_alarm(Some((now, distance)), poller);
    }

    #[inline]
    fn set_gate(&mut self, poller: &dyn Poller) {
        let is_shut = self.watcher != Watcher::ProgressThread || !self.has_connections;
        if std::mem::replace(&mut self.is_gate_shut, is_shut) != is_shut {
            poller.set_gate(!is_shut);
        }
    }

    fn set_alarm_at(&mut self, time: Instant, now: Instant, poller: &dyn Poller) {
        self.set_alarm(Some((now, time.saturating_duration_since(now))), poller);
    }

    /// Sets it from the time now and its distance, or clears it.
    fn set_alarm(&mut self, alarm: Option<(Instant, Duration)>, poller: &dyn Poller) {
        self.distance = alarm.map_or(Duration::ZERO, |(_, distance)| distance);
        self.alarm = alarm.map(|(now, distance)| now + distance);
        poller.set_alarm(alarm.map(|(_, distance)| distance));
    }
}
