//! The rule for when a peer is lost: only if its process has died, or it has been out of reach for `peer_timeout`.
//!
//! A death shows at once, as the end of the lane or as a refused dial. Bad bytes count as one, and so does a broken
//! connection that had chunks on their way, since nothing is ever sent twice. All other trouble is a stall, which a
//! [`Reach`] judges: a silent lane, a dial that gets no answer, or chunks that do not arrive.
//!
//! A stall does not prove that the peer is out of reach. A connection doubles its pause after each lost packet, so
//! when an outage is over, it can stay idle for as long again. A stalled lane therefore has the peer probed over
//! fresh connections, which share no such pause. Once they get through again, the lane is given time to follow.

/// How many ticks make one `peer_timeout`. Counting ticks rather than time means that a rank which was itself
/// suspended does not blame its peers on waking.
pub const TICKS_PER_TIMEOUT: u32 = 16;

/// Heartbeats come once a tick, so one late heartbeat starts no probe.
const TICKS_BEFORE_PROBING: u32 = 3;

/// After an outage, a lane gets as long again as it has stalled, and this much for its first retransmission.
const SPARE_TICKS: u32 = TICKS_PER_TIMEOUT / 2;

/// A network that keeps failing and coming back cannot prolong a stall beyond this.
const MAX_STALLED_TICKS: u32 = 3 * TICKS_PER_TIMEOUT;

/// Judges one lane, or one dial. The counts include the tick that is running.
#[derive(Default)]
pub struct Reach {
    /// The best sign since the last tick.
    sign: Sign,
    /// Ticks since the lane last moved.
    stalled_ticks: u32,
    /// Ticks since any sign of the peer.
    unreached_ticks: u32,
    /// Ticks that the lane still has for recovering from an outage.
    grace_ticks: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    #[default]
    None,
    ProbeAnswered,
    Progress,
}

/// What a stall calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// Probe the peer, on the lane's own network.
    Doubtful,
    /// The peer is lost.
    Fatal(Timeout),
}

/// How a stall came to be fatal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    /// Nothing has come from the peer for `peer_timeout`.
    OutOfReach,
    /// The peer answers probes, but the lane has not moved in all the time that it could need to recover.
    Stuck,
}

impl Reach {
    /// The lane has moved.
    #[inline]
    pub fn handle_progress(&mut self) {
        self.sign = Sign::Progress;
    }

    /// The peer has answered a probe.
    pub fn handle_probe_answered(&mut self) {
        self.sign = self.sign.max(Sign::ProbeAnswered);
    }

    /// Whether the lane has not moved since the last tick.
    pub fn is_quiet(&self) -> bool {
        self.sign != Sign::Progress
    }

    /// Ends a tick.
    pub fn handle_tick(&mut self) -> Option<Stall> {
        match std::mem::take(&mut self.sign) {
            Sign::None => {}
            Sign::ProbeAnswered => {
                let follows_outage = std::mem::take(&mut self.unreached_ticks) > TICKS_BEFORE_PROBING;
                if follows_outage {
                    self.grace_ticks = self.stalled_ticks + SPARE_TICKS;
                }
            }
            Sign::Progress => *self = Reach::default(),
        }
        self.stalled_ticks += 1;
        self.unreached_ticks += 1;
        self.grace_ticks = self.grace_ticks.saturating_sub(1);
        let limit_ticks = if self.grace_ticks > 0 { MAX_STALLED_TICKS } else { TICKS_PER_TIMEOUT };
        if self.stalled_ticks <= limit_ticks && self.unreached_ticks <= TICKS_PER_TIMEOUT {
            return (self.stalled_ticks >= TICKS_BEFORE_PROBING).then_some(Stall::Doubtful);
        }
        let answers = self.unreached_ticks <= TICKS_BEFORE_PROBING;
        Some(Stall::Fatal(if answers { Timeout::Stuck } else { Timeout::OutOfReach }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tick at which a lane that never moves is given up, if probes are answered at these ticks.
    fn end_of_stall(is_answered: impl Fn(u32) -> bool) -> (u32, Timeout) {
        let mut reach = Reach::default();
        let mut tick = 0;
        loop {
            tick += 1;
            match reach.handle_tick() {
                Some(Stall::Fatal(timeout)) => return (tick, timeout),
                Some(Stall::Doubtful) if is_answered(tick) => reach.handle_probe_answered(),
                _ => {}
            }
        }
    }

    #[test]
    fn a_silent_peer_and_a_stuck_lane_both_get_one_whole_timeout() {
        assert_eq!(end_of_stall(|_| false), (TICKS_PER_TIMEOUT + 1, Timeout::OutOfReach));
        assert_eq!(end_of_stall(|_| true), (TICKS_PER_TIMEOUT + 1, Timeout::Stuck));
    }

    #[test]
    fn after_an_outage_a_lane_gets_as_long_again() {
        for outage_ticks in 1..=TICKS_PER_TIMEOUT {
            let (tick, timeout) = end_of_stall(|tick| tick >= outage_ticks);
            assert!(tick > 2 * outage_ticks && timeout == Timeout::Stuck, "{outage_ticks}: {tick}");
        }
    }

    #[test]
    fn a_network_that_keeps_failing_prolongs_no_stall_for_ever() {
        assert_eq!(end_of_stall(|tick| tick % 8 == 0).0, MAX_STALLED_TICKS + 1);
    }
}
