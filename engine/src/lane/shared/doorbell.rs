//! How a rank learns that a ring has news, and when that takes a system call.
//!
//! Both sides write, fence, and then read what the other writes, so that at least one of them sees the other. A sender
//! publishes a record and then reads the receiver's doorbell. A receiver that stops polling arms its doorbell and then
//! looks for records.
//!
//! There are two doorbells. The one for urgent records changes with every wait. The one for eager messages changes only
//! when the rank sleeps on them, so its cache line stays with the senders.

use crate::sync::atomic::{AtomicU64, Ordering, fence};

/// An armed doorbell holds a count of the times that it was armed above these two bits. So a sender can ring once for each.
const ARMED: u64 = 2;
/// No caller waits, so the progress thread polls or is the one to wake.
const FOR_THREAD: u64 = 1;

/// How much a record needs its receiver to be awake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// Nothing waits for it.
    Quiet,
    /// It may end a receive, which matters only to a rank that listens.
    Eager,
    /// The sender, or a transfer, cannot go on until it is read.
    Urgent,
}

/// The thread that a doorbell wakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sleeper {
    Leader,
    ProgressThread,
}

/// One rank's words.
#[derive(Clone, Copy)]
pub(super) struct Doorbells<'a> {
    /// Only that rank can write these two.
    pub(super) for_eager: &'a AtomicU64,
    pub(super) for_urgent: &'a AtomicU64,
    /// Any neighbour can write these, so they are hints. The first is set after an urgent record.
    pub(super) urgent_news: &'a AtomicU64,
    /// A bit for each seat whose ring is worth polling. It stays set while the ring is busy, so nobody writes here then.
    pub(super) active_seats: &'a [AtomicU64],
}

/// The sender's side.
impl Doorbells<'_> {
    /// Follows the publication of a record by the rank in this seat, and says whom to wake. `last_rung` is the sender's.
    #[inline(always)]
    pub(super) fn notify(self, seat: usize, priority: Priority, last_rung: &AtomicU64) -> Option<Sleeper> {
        fence(Ordering::SeqCst);
        if !self.is_active(seat) {
            self.mark_active(seat);
        }
        let doorbell = match priority {
            Priority::Quiet => return None,
            Priority::Eager => self.for_eager,
            Priority::Urgent => {
                self.mark_urgent();
                fence(Ordering::SeqCst);
                self.for_urgent
            }
        };
        let state = doorbell.load(Ordering::Relaxed);
        let sleeper = if state & FOR_THREAD == 0 { Sleeper::Leader } else { Sleeper::ProgressThread };
        (state & ARMED != 0 && last_rung.swap(state, Ordering::Relaxed) != state).then_some(sleeper)
    }

    /// Whether a caller of that rank waits just now, and so has nothing better to do than copy.
    pub(super) fn has_waiting_caller(self) -> bool {
        self.for_urgent.load(Ordering::Relaxed) & FOR_THREAD == 0
    }

    #[inline(always)]
    pub(super) fn is_active(self, seat: usize) -> bool {
        self.active_seats[seat / 64].load(Ordering::Relaxed) & bit(seat) != 0
    }

    pub(super) fn mark_active(self, seat: usize) {
        self.active_seats[seat / 64].fetch_or(bit(seat), Ordering::Release);
    }

    pub(super) fn mark_urgent(self) {
        self.urgent_news.swap(1, Ordering::Release);
    }
}

/// The owner's side.
impl Doorbells<'_> {
    /// Says that this thread polls, so that nobody rings.
    #[inline]
    pub(super) fn disarm(self, poller: Sleeper) {
        self.set(state_for(poller), 0);
    }

    /// Has urgent records wake this thread, and eager ones too if it `listens`. `count` must differ each time. The caller
    /// must then look for records that it has missed.
    #[inline]
    pub(super) fn arm(self, sleeper: Sleeper, listens: bool, count: u64) {
        let state = count << 2 | ARMED | state_for(sleeper);
        self.set(state, if listens { state } else { 0 });
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub(super) fn has_urgent_news(self) -> bool {
        self.urgent_news.load(Ordering::Relaxed) != 0
    }

    /// After this, the caller must read every active ring as far as it is written.
    pub(super) fn take_urgent_news(self) {
        self.urgent_news.swap(0, Ordering::AcqRel);
    }

    /// Stops a seat from being polled. The caller must then look for a record that it has missed.
    pub(super) fn mark_idle(self, seat: usize) {
        self.active_seats[seat / 64].fetch_and(!bit(seat), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// The first active seat from `start` on that `is_wanted`.
    #[inline(always)]
    pub(super) fn find_active(self, start: usize, mut is_wanted: impl FnMut(usize) -> bool) -> Option<usize> {
        let mut mask = !(bit(start) - 1);
        for (index, word) in self.active_seats.iter().enumerate().skip(start / 64) {
            let mut bits = word.load(Ordering::Acquire) & std::mem::replace(&mut mask, u64::MAX);
            while bits != 0 {
                let seat = index * 64 + bits.trailing_zeros() as usize;
                if is_wanted(seat) {
                    return Some(seat);
                }
                bits &= bits - 1;
            }
        }
        None
    }

    #[inline(always)]
    fn set(self, for_urgent: u64, for_eager: u64) {
        self.for_urgent.store(for_urgent, Ordering::Relaxed);
        // Even a store of the same value would take the cache line from the senders.
        if self.for_eager.load(Ordering::Relaxed) != for_eager {
            self.for_eager.store(for_eager, Ordering::Relaxed);
        }
    }
}

/// How the writer of a full ring learns that it has room again, by the same rule.
#[derive(Clone, Copy)]
pub(super) struct Room<'a> {
    /// The reader's position, as far as it has told it.
    pub(super) freed: &'a AtomicU64,
    /// The position that the writer last waited for it to reach.
    pub(super) awaited: &'a AtomicU64,
}

impl Room<'_> {
    #[inline]
    pub(super) fn freed(self) -> u64 {
        self.freed.load(Ordering::Acquire)
    }

    /// For the writer, which must then read [`freed`](Self::freed) again.
    pub(super) fn wait_for(self, position: u64) {
        self.awaited.store(position, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// For the reader. Returns whether the writer must be notified.
    pub(super) fn free(self, from: u64, to: u64) -> bool {
        self.freed.store(to, Ordering::Release);
        fence(Ordering::SeqCst);
        (from + 1..=to).contains(&self.awaited.load(Ordering::Relaxed))
    }
}

#[inline(always)]
fn bit(seat: usize) -> u64 {
    1 << (seat % 64)
}

#[inline(always)]
fn state_for(thread: Sleeper) -> u64 {
    if thread == Sleeper::Leader { 0 } else { FOR_THREAD }
}

#[cfg(all(test, feature = "model-check"))]
mod models;
