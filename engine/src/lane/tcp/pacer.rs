//! Pacing against incast: when many senders converge on a switch port, their bursts overflow it together.
//!
//! Once several peers report lost packets, the receiver makes senders of all but short messages take turns,
//! and bounds the bytes on their way to it. The bound doubles while it is what limits throughput, and halves on
//! more loss. Pacing ends when the bound has outgrown any switch, or when senders no longer meet.

use std::collections::VecDeque;
use std::time::Duration;

use ringway_protocol::{Map, Rank, Set, Turn};

/// How often [`Pacer::handle_tick`] is called, for as long as it asks for that.
pub(crate) const PACE_TICK: Duration = Duration::from_millis(20);

/// A shorter payload needs no turn, and its loss says nothing of incast.
pub(crate) const PACED_BYTES: u64 = 4 << 10;

/// Half of the smallest queue that a switch port is likely to have.
const MIN_BOUND_BYTES: u64 = 64 << 10;
const MAX_BOUND_BYTES: u64 = 16 << 20;

/// Loss at fewer senders is not incast.
const MIN_WITNESSES: usize = 3;

/// Pacing ends after so many turns in a row for which nobody had to wait.
const MAX_LONE_TURNS: u32 = 256;

/// Bursts that never keep the queue full for a tick may still want more: try after so many ticks without loss.
const PROBE_TICKS: u32 = 500;

#[derive(Default)]
pub(crate) struct Pacer {
    /// `None` while pacing is off.
    bound_bytes: Option<u64>,
    witnesses: Set<Rank>,
    queue: VecDeque<(Turn, u64)>,
    turns: Map<Turn, RunningTurn>,
    in_flight_bytes: u64,
    lone_turns: u32,
    /// `None` while the engine is not ticking.
    period: Option<Period>,
    calm_ticks: u32,
}

struct RunningTurn {
    len_bytes: u64,
    /// It began before the last tick.
    old: bool,
}

/// What has happened since the last tick.
#[derive(Default)]
struct Period {
    queue_emptied: bool,
    loss: bool,
}

impl Pacer {
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.bound_bytes.is_some()
    }

    pub(crate) fn handle_loss(&mut self, peer: Rank) {
        self.calm_ticks = 0;
        self.witnesses.insert(peer);
        // One overflow hits many senders, so the bound is halved once in a period.
        let repeated = self.period.as_mut().is_some_and(|period| std::mem::replace(&mut period.loss, true));
        match &mut self.bound_bytes {
            Some(bound_bytes) if !repeated => *bound_bytes = (*bound_bytes / 2).max(MIN_BOUND_BYTES),
            None if self.witnesses.len() >= MIN_WITNESSES => self.bound_bytes = Some(MIN_BOUND_BYTES),
            _ => {}
        }
    }

    /// Queues a claim for so many bytes, and returns whether the engine must start ticking.
    pub(crate) fn claim(&mut self, claimant: Turn, len_bytes: u64) -> bool {
        self.end_turn(claimant);
        let alone = self.queue.is_empty() && self.turns.keys().all(|other| other.peer() == claimant.peer());
        self.lone_turns = if alone { self.lone_turns + 1 } else { 0 };
        if self.lone_turns > MAX_LONE_TURNS {
            self.stop();
        }
        self.queue.push_back((claimant, len_bytes));
        let starts = self.period.is_none();
        self.period.get_or_insert(Period { queue_emptied: true, loss: false });
        starts
    }

    /// The next claimant that may send, and how much. An eager message is never split.
    pub(crate) fn poll_turn(&mut self) -> Option<(Turn, u64)> {
        let &(claimant, wanted_bytes) = self.queue.front()?;
        let mut len_bytes = wanted_bytes;
        if let Some(bound_bytes) = self.bound_bytes {
            if let Turn::Transfer(..) = claimant {
                len_bytes = wanted_bytes.min(bound_bytes / 2);
            }
            let charged_bytes = len_bytes.min(bound_bytes);
            if self.in_flight_bytes + charged_bytes > bound_bytes {
                return None;
            }
            self.end_turn(claimant);
            self.in_flight_bytes += charged_bytes;
            self.turns.insert(claimant, RunningTurn { len_bytes: charged_bytes, old: false });
        }
        self.queue.pop_front();
        if let (true, Some(period)) = (self.queue.is_empty(), &mut self.period) {
            period.queue_emptied = true;
        }
        Some((claimant, len_bytes))
    }

    /// Returns whether the claimant had a turn.
    pub(crate) fn end_turn(&mut self, claimant: Turn) -> bool {
        self.turns.remove(&claimant).map(|turn| self.in_flight_bytes -= turn.len_bytes).is_some()
    }

    /// Adjusts the bound, and returns whether ticks are still needed. A turn lapses after a whole period, so
    /// that a sender which has stopped, or cancelled its message, does not hold up the others.
    pub(crate) fn handle_tick(&mut self) -> bool {
        self.turns.retain(|_, turn| !std::mem::replace(&mut turn.old, true));
        self.in_flight_bytes = self.turns.values().map(|turn| turn.len_bytes).sum();
        let period = self.period.take().unwrap_or_default();
        self.calm_ticks += 1;
        if let Some(bound_bytes) = &mut self.bound_bytes
            && !period.loss
            && (!period.queue_emptied || self.calm_ticks >= PROBE_TICKS)
        {
            (*bound_bytes, self.calm_ticks) = (*bound_bytes * 2, 0);
            if *bound_bytes > MAX_BOUND_BYTES {
                self.stop();
            }
        }
        let busy = !(self.queue.is_empty() && self.turns.is_empty());
        self.period = busy.then_some(Period { queue_emptied: self.queue.is_empty(), loss: false });
        busy
    }

    fn stop(&mut self) {
        let Pacer { queue, period, .. } = std::mem::take(self);
        *self = Pacer { queue, period, ..Pacer::default() };
    }
}

#[cfg(test)]
mod tests {
    use ringway_protocol::Class;

    use super::*;

    const MESSAGE_BYTES: u64 = 16 << 10;

    fn eager(peer: Rank) -> Turn {
        Turn::Eager(peer, Class::User)
    }

    /// A pacer that is on, with a claim from each of twenty senders.
    fn crowded() -> Pacer {
        let mut pacer = Pacer::default();
        (0..3).for_each(|peer| pacer.handle_loss(peer));
        (0..20).for_each(|peer| _ = pacer.claim(eager(peer), MESSAGE_BYTES));
        pacer
    }

    fn turns(pacer: &mut Pacer) -> Vec<Rank> {
        std::iter::from_fn(|| pacer.poll_turn()).map(|(claimant, _)| claimant.peer()).collect()
    }

    #[test]
    fn loss_at_one_sender_starts_no_pacing() {
        let mut pacer = Pacer::default();
        (0..10).for_each(|_| pacer.handle_loss(7));
        assert!(!pacer.is_on());
    }

    #[test]
    fn senders_take_turns_in_order_within_the_bound() {
        let mut pacer = crowded();
        assert_eq!(turns(&mut pacer), [0, 1, 2, 3]);
        pacer.end_turn(eager(2));
        assert_eq!(turns(&mut pacer), [4]);
    }

    #[test]
    fn unused_turns_lapse_and_a_standing_queue_widens_the_bound() {
        let mut pacer = crowded();
        turns(&mut pacer);
        assert!(pacer.handle_tick());
        assert!(turns(&mut pacer).is_empty());
        assert!(pacer.handle_tick());
        assert_eq!(turns(&mut pacer), Vec::from_iter(4..12));
    }

    #[test]
    fn pacing_ends_when_senders_no_longer_meet() {
        let mut pacer = Pacer::default();
        (0..3).for_each(|peer| pacer.handle_loss(peer));
        for _ in 0..=MAX_LONE_TURNS {
            assert!(pacer.is_on());
            pacer.claim(eager(1), MESSAGE_BYTES);
            assert_eq!(turns(&mut pacer), [1]);
        }
        assert!(!pacer.is_on());
    }
}
