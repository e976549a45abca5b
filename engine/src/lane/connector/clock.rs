//! A clock that stands still while this rank is suspended, so that no deadline passes meanwhile.

use std::time::{Duration, Instant};

/// No longer gap between two readings counts in full. So whoever waits for a time must read it this often.
pub(super) const MAX_STEP: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct RunningClock {
    last_reading: Option<Instant>,
    running: Duration,
}

impl RunningClock {
    /// The time on this clock, given the real one.
    pub(super) fn read(&mut self, now: Instant) -> Duration {
        let last_reading = self.last_reading.get_or_insert(now);
        self.running += now.saturating_duration_since(*last_reading).min(MAX_STEP);
        *last_reading = now.max(*last_reading);
        self.running
    }
}
