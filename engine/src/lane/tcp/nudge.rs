//! Deciding when a connection needs a nudge: a byte that means nothing, sent so that something follows a lost packet.
//!
//! TCP waits 200 ms for a lost packet only if nothing follows it. When a later one arrives, the peer's kernel reports the
//! gap at once, and ours sends the packet again. But bytes that are not acknowledged need not be lost. They may be queued
//! here or on the way, or the peer's kernel may hold the acknowledgement back in the hope of an answer to carry it. So a
//! write gets at most one nudge unless the kernel has seen a gap, and the peer acknowledges a nudge at once.

use std::time::{Duration, Instant};

use ringway_transport::{Health, Socket};

/// The bounds on how long after a write a connection is first looked at.
const MIN_PATIENCE: Duration = Duration::from_micros(500);
const MAX_PATIENCE: Duration = Duration::from_millis(3);

/// A gap that a nudge reveals may take a second one to be filled. If the report also covers an older packet, whose
/// acknowledgement was being delayed, the kernel takes that for the round trip and waits two ticks.
const SECOND_LOOK: Duration = Duration::from_micros(250);

/// Each write that needs no look takes one part in so many off the patience. So a connection whose answers always come
/// a little late is nudged once in several hundred writes.
const FORGETTING: u32 = 1024;

/// After a loss, so many late writes are taken for losses too, and do not raise the patience.
const DISTRUST: u32 = 12;

/// By then the kernel's own timer has taken over.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

/// Follows one connection's writes until they are acknowledged.
pub(super) struct NudgeTimer {
    patience: Duration,
    flight: Option<Flight>,
    last_write: Option<Instant>,
    /// The last write has had a look.
    was_late: bool,
    lost_segments: u64,
    /// For how many more late writes it counts as losing packets.
    distrust: u32,
}

/// The bytes that are not known to be acknowledged.
struct Flight {
    due: Instant,
    /// When the last of them was written, or some were last seen to be acknowledged.
    moved: Instant,
    /// As of the last look.
    acked_bytes: Option<u64>,
    is_urgent: bool,
    nudges: u32,
    /// The link is slower than they were written.
    was_queued: bool,
    needs_glance: bool,
}

impl NudgeTimer {
    pub(super) fn new() -> NudgeTimer {
        NudgeTimer {
            patience: MIN_PATIENCE,
            flight: None,
            last_write: None,
            was_late: false,
            lost_segments: 0,
            distrust: 0,
        }
    }

    /// When to call [`look`](Self::look).
    #[inline]
    pub(super) fn due(&self) -> Option<Instant> {
        self.flight.as_ref().map(|flight| flight.due)
    }

    /// Bytes have been written. Unless they are `urgent`, it is unlikely that anybody waits for them yet.
    #[inline]
    pub(super) fn handle_write(&mut self, now: Instant, is_urgent: bool) {
        let gap = self.last_write.replace(now).map_or(Duration::MAX, |last_write| now - last_write);
        if std::mem::take(&mut self.was_late) {
            // A longer patience would have spared that look.
            if gap < MAX_PATIENCE && self.distrust == 0 {
                self.patience = (3 * gap).clamp(self.patience, MAX_PATIENCE);
            }
        } else if self.patience > MIN_PATIENCE {
            self.patience -= self.patience / FORGETTING;
        }
        let due = now + if is_urgent { self.patience } else { MAX_PATIENCE };
        self.flight = Some(Flight {
            due,
            moved: now,
            acked_bytes: None,
            is_urgent,
            nudges: 0,
            was_queued: false,
            // Where writes follow each other closely, the timer is simply moved on.
            needs_glance: gap > self.patience,
        });
    }

    /// Ends the watch early if all is acknowledged, and says whether it has. It asks the kernel at most once for each
    /// write.
    pub(super) fn glance(&mut self, socket: &dyn Socket) -> bool {
        self.flight
            .take_if(|flight| std::mem::take(&mut flight.needs_glance) && socket.unacked_bytes() == 0)
            .is_some()
    }

    /// Puts off the look at a write that is not urgent, if `is_busy` says that more writes will follow it. Returns whether it has.
    pub(super) fn postpone(&mut self, now: Instant, is_busy: impl FnOnce() -> bool) -> bool {
        let flight =
            self.flight.as_mut().filter(|flight| !flight.is_urgent && now < flight.moved + LONGEST_WAIT);
        flight.filter(|_| is_busy()).map(|flight| flight.due = now + 2 * MAX_PATIENCE).is_some()
    }

    /// Returns whether to send a nudge now.
    pub(super) fn look(&mut self, socket: &dyn Socket, now: Instant) -> bool {
        self.judge(&socket.health(), || socket.has_queued_packets(), now)
    }

    fn judge(&mut self, health: &Health, is_queued_here: impl FnOnce() -> bool, now: Instant) -> bool {
        let Some(flight) = &mut self.flight else { return false };
        if !std::mem::replace(&mut self.was_late, true) {
            self.distrust = self.distrust.saturating_sub(1);
            if std::mem::replace(&mut self.lost_segments, health.lost_segments()) < self.lost_segments {
                (self.patience, self.distrust) = (MIN_PATIENCE, DISTRUST);
            }
        }
        let earlier_bytes = flight.acked_bytes.replace(health.acked_bytes);
        if earlier_bytes.is_some_and(|earlier_bytes| earlier_bytes != health.acked_bytes) {
            flight.moved = now;
        }
        let quiet = now - flight.moved;
        // The smoothed round trip includes queues, but also the peer's delays, which is why a short flight cannot go by it.
        let is_short = health.unacked_bytes <= 3 * u64::from(health.mtu_bytes) && !flight.was_queued;
        let enough = MIN_PATIENCE.max(2 * if is_short { health.min_rtt } else { health.rtt });
        let wait = if health.unacked_bytes == 0 || health.has_ended || quiet > LONGEST_WAIT {
            None
        } else if health.unsent_bytes > 0 || is_queued_here() {
            // A nudge would only wait behind the bytes that have not left this host.
            flight.was_queued = true;
            Some(quiet.max(health.rtt).max(MIN_PATIENCE))
        } else if !health.has_gap && quiet < enough {
            Some(enough - quiet)
        } else if health.has_gap || flight.nudges == 0 {
            flight.due = now + (SECOND_LOOK + 2 * health.min_rtt) * (1 << flight.nudges.min(10));
            flight.nudges += 1;
            return true;
        } else {
            // With two packets on their way, the kernel's own probe follows within milliseconds.
            None
        };
        match wait {
            Some(wait) => flight.due = now + wait,
            None => self.flight = None,
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONE_PACKET: Health = Health { unacked_bytes: 100, mtu_bytes: 1500, ..Health::NONE };

    /// The times after a write, in microseconds, of the nudges to a connection whose counters are as `health` says then.
    fn nudges_us(timer: &mut NudgeTimer, start: Instant, health: impl Fn(u128) -> Health) -> Vec<u128> {
        timer.handle_write(start, true);
        let mut times = Vec::new();
        while let Some(due) = timer.due() {
            let time = (due - start).as_micros();
            times.extend(timer.judge(&health(time), || false, due).then_some(time));
        }
        times
    }

    fn first_nudges_us(health: impl Fn(u128) -> Health) -> Vec<u128> {
        nudges_us(&mut NudgeTimer::new(), Instant::now(), health)
    }

    #[test]
    fn a_write_gets_one_nudge_and_more_only_while_the_kernel_sees_a_gap() {
        assert_eq!(first_nudges_us(|_| Health::NONE), []);
        assert_eq!(first_nudges_us(|_| LONE_PACKET), [500]);
        assert_eq!(
            first_nudges_us(|time| Health { has_gap: time < 4000, ..LONE_PACKET }),
            [500, 750, 1250, 2250]
        );
    }

    #[test]
    fn bytes_that_have_not_left_or_are_still_being_acknowledged_get_none() {
        assert_eq!(first_nudges_us(|_| Health { unsent_bytes: 1, ..LONE_PACKET }), []);
        let draining = |time: u128| Health {
            acked_bytes: time.min(10_000) as u64,
            unacked_bytes: 60_000,
            rtt: Duration::from_millis(1),
            ..LONE_PACKET
        };
        assert_eq!(first_nudges_us(draining), [12_000]);
    }

    #[test]
    fn a_long_path_gets_two_round_trips() {
        assert_eq!(first_nudges_us(|_| Health { min_rtt: Duration::from_millis(3), ..LONE_PACKET }), [6000]);
    }

    #[test]
    fn answers_that_always_come_a_little_late_cause_under_one_look_in_two_hundred_writes() {
        let (mut timer, mut now, mut looks) = (NudgeTimer::new(), Instant::now(), 0);
        for _ in 0..10_000 {
            timer.handle_write(now, true);
            let due = timer.due().unwrap();
            now += Duration::from_micros(900);
            looks += u32::from(due < now && timer.judge(&LONE_PACKET, || false, due));
        }
        assert!((1..50).contains(&looks), "{looks}");
    }

    #[test]
    fn a_connection_that_loses_packets_is_nudged_soonest() {
        let (mut timer, start) = (NudgeTimer::new(), Instant::now());
        let mut write = |number: u32, retransmits| {
            let start = start + Duration::from_micros(1600) * number;
            nudges_us(&mut timer, start, |_| Health { retransmits, ..LONE_PACKET })
        };
        assert_eq!([write(0, 0), write(1, 1), write(2, 2)], [[500], [3000], [500]]);
    }
}
