//! Deciding when the receiver of a long payload should nudge its sender.
//!
//! A sender whose window is full cannot send a nudge, or anything else. If the acknowledgement that would have opened the
//! window is lost, it waits 40 to 200 ms. Any packet from the receiver repeats that acknowledgement. Only a window that
//! earlier losses have made small depends on a single one, so lanes are watched once their peer has reported a loss.

use std::time::{Duration, Instant};

use ringway_transport::Socket;

const MIN_PATIENCE: Duration = Duration::from_millis(2);
const MAX_PATIENCE: Duration = Duration::from_millis(32);

/// Silences that come oftener than once in the first of these are the gaps of a slow link, and double the patience. After
/// the second with none, it starts again.
const FREQUENT_BYTES: u64 = 256 << 10;
const RARE_BYTES: u64 = 8 << 20;

pub(super) struct SilenceTimer {
    patience: Duration,
    due: Option<Instant>,
    /// What the connection had received at the last look of this wait, and at its last nudge.
    seen_bytes: Option<u64>,
    nudged_at_bytes: Option<u64>,
}

impl SilenceTimer {
    pub(super) fn new() -> SilenceTimer {
        SilenceTimer { patience: MIN_PATIENCE, due: None, seen_bytes: None, nudged_at_bytes: None }
    }

    /// When to call [`look`](Self::look).
    #[inline]
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Follows a read. It is given the time if the rest of a payload is still to come.
    pub(super) fn handle_read(&mut self, now: Option<Instant>) {
        (self.due, self.seen_bytes) = (now.map(|now| now + self.patience / 2), None);
    }

    /// Returns whether to send a nudge now. A silence gets only one.
    pub(super) fn look(&mut self, socket: &dyn Socket, now: Instant) -> bool {
        self.judge(socket.health().received_bytes, now)
    }

    fn judge(&mut self, received_bytes: u64, now: Instant) -> bool {
        if self.seen_bytes.replace(received_bytes) != Some(received_bytes) {
            self.due = Some(now + self.patience);
            return false;
        }
        match self
            .nudged_at_bytes
            .replace(received_bytes)
            .map(|earlier| received_bytes.saturating_sub(earlier))
        {
            Some(..FREQUENT_BYTES) => self.patience = MAX_PATIENCE.min(2 * self.patience),
            Some(RARE_BYTES..) => self.patience = MIN_PATIENCE,
            _ => {}
        }
        self.due = None;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nudges while a hundred packets of 64 KiB come, with these gaps after them.
    fn nudges(gap: impl Fn(u64) -> Duration) -> usize {
        let (mut timer, mut now, mut nudges) = (SilenceTimer::new(), Instant::now(), 0);
        for packet in 1..=100 {
            timer.handle_read(Some(now));
            now += gap(packet);
            while let Some(due) = timer.due().filter(|&due| due < now) {
                nudges += usize::from(timer.judge(packet << 16, due));
            }
        }
        nudges
    }

    #[test]
    fn each_rare_silence_gets_one_nudge_and_a_slow_link_soon_gets_none() {
        let ms = Duration::from_millis;
        assert_eq!(nudges(|packet| if packet % 20 == 0 { ms(200) } else { ms(1) }), 5);
        assert_eq!(nudges(|_| ms(5)), 2);
    }
}
