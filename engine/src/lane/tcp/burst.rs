//! Telling a burst of sends from a lone one, and how much of a burst to gather before writing.

use std::time::{Duration, Instant};

/// A send this soon after a write, with no wait between them, is part of a burst.
const GAP: Duration = Duration::from_micros(20);

/// After a write of this many messages, the burst outlasts a wait and a longer gap: a program that sends in
/// windows would otherwise pay a write and an acknowledgement for the first message of each, which cost a stream of
/// 25 B messages 11%. A lone send just after such a burst pays for it: with no further call it leaves by the alarm.
const MANY_SENDS: usize = 8;
const GAP_AFTER_MANY: Duration = Duration::from_micros(100);

/// A batch is full at a quarter of what its burst has written, within these bounds. So a few long messages
/// leave at once, and a stream of them fills its packets.
const MIN_FULL_BYTES: usize = 64 << 10;
const MAX_FULL_BYTES: usize = 1 << 20;

/// What one lane has written lately. `waits` counts the engine's waits.
#[derive(Default)]
pub(super) struct Burst {
    last_write: Option<Instant>,
    last_sends: usize,
    waits: u64,
    written_bytes: usize,
}

impl Burst {
    /// A burst can follow only if sends have been posted without a wait, or many were written.
    pub(super) fn handle_write(
        &mut self,
        len_bytes: usize,
        sends: usize,
        waits: u64,
        may_be_in_burst: bool,
        now: Instant,
    ) {
        let earlier_bytes = if waits == self.waits { self.written_bytes } else { 0 };
        let written_bytes = earlier_bytes.saturating_add(len_bytes);
        let last_write = (may_be_in_burst || sends >= MANY_SENDS).then_some(now);
        *self = Burst { last_write, last_sends: sends, waits, written_bytes };
    }

    /// A send that is posted before this time belongs to the burst.
    pub(super) fn open_until(&self, waits: u64) -> Option<Instant> {
        let gap = match self.last_sends {
            MANY_SENDS.. => GAP_AFTER_MANY,
            _ if waits == self.waits => GAP,
            _ => return None,
        };
        Some(self.last_write? + gap)
    }

    #[inline]
    pub(super) fn is_full(&self, batch_bytes: usize) -> bool {
        batch_bytes >= MIN_FULL_BYTES && batch_bytes >= (self.written_bytes / 4).min(MAX_FULL_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_a_burst_unless_many_messages_have_just_left() {
        let (mut burst, now) = (Burst::default(), Instant::now());
        assert_eq!(burst.open_until(0), None);
        burst.handle_write(50, 1, 0, true, now);
        assert_eq!([burst.open_until(0), burst.open_until(1)], [Some(now + GAP), None]);
        burst.handle_write(3000, 60, 1, true, now);
        assert_eq!(burst.open_until(2), Some(now + GAP_AFTER_MANY));
        burst.handle_write(50, 1, 2, true, now);
        assert_eq!(burst.open_until(3), None);
    }

    #[test]
    fn batches_grow_with_their_burst_and_start_small_after_a_wait() {
        let (mut burst, now) = (Burst::default(), Instant::now());
        assert!(burst.is_full(MIN_FULL_BYTES));
        burst.handle_write(64 << 20, 1, 0, true, now);
        assert!(!burst.is_full(MAX_FULL_BYTES - 1) && burst.is_full(MAX_FULL_BYTES));
        burst.handle_write(50, 1, 1, true, now);
        assert!(burst.is_full(MIN_FULL_BYTES));
    }
}
