//! Decides whether a lane that lends pages should copy every other chunk instead, which is called blending.
//!
//! Lending leaves all the copying to the receiver's core, from cold pages. On some processors that is the
//! bottleneck, and a stream runs a sixth faster if the sender's idle core copies half the chunks. On others it runs
//! slower, and on a slow link it only costs CPU. So a busy lane measures both modes, in trials of 64 MiB. It uses
//! the faster mode, and tries the other again at growing intervals.

use std::time::{Duration, Instant};

/// One measurement spans many socket buffers.
const TRIAL_BYTES: u64 = 64 << 20;

/// A longer pause between chunks is not measured: it shows that the application, not the lane, limits the rate.
const MAX_GAP: Duration = Duration::from_millis(20);

/// Below this many bytes a second, copying is not the bottleneck on any processor.
const MIN_RATE: f64 = 1.5e9;

/// A blend lends one chunk in so many. Copying more of them is no faster.
const LEND_ONE_IN: u64 = 2;

/// How much faster a blend must be, to be worth its CPU.
const MIN_SPEEDUP: f64 = 1.05;

/// The interval between two tries of the slower mode, in trials, grows fourfold each time up to this.
const MAX_RETRY_INTERVAL: u32 = 64;

/// The first interval after a change of mode. It is shorter after a change back to lending alone, because that
/// result is the more likely to be noise in the measurement.
const FIRST_INTERVAL_WHEN_BLENDING: u32 = 7;
const FIRST_INTERVAL_WHEN_LENDING: u32 = 1;

#[derive(Default)]
pub(super) struct Blend {
    /// Whether blending was the faster mode at the last comparison.
    blends: bool,
    /// The latest rate of that mode, in bytes a second.
    rate: f64,
    /// The trials since the last comparison.
    trials: u32,
    /// How many trials the faster mode runs, beyond its first two, before the other is tried again.
    retry_interval: u32,
    chunks: u64,
    last_start: Option<Instant>,
    trial_bytes: u64,
    trial_time: Duration,
}

impl Blend {
    pub(super) fn lends_next(&self) -> bool {
        self.blends == self.is_trying_other_mode() || self.chunks.is_multiple_of(LEND_ONE_IN)
    }

    pub(super) fn handle_start(&mut self, len_bytes: usize, now: Instant) {
        self.chunks += 1;
        let Some(gap) = self.last_start.replace(now).map(|last| now - last).filter(|&gap| gap <= MAX_GAP)
        else {
            return;
        };
        self.trial_bytes += len_bytes as u64;
        self.trial_time += gap;
        if self.trial_bytes < TRIAL_BYTES {
            return;
        }
        let rate =
            std::mem::take(&mut self.trial_bytes) as f64 / std::mem::take(&mut self.trial_time).as_secs_f64();
        if !self.is_trying_other_mode() {
            (self.rate, self.trials) = (rate, self.trials + u32::from(self.blends || rate >= MIN_RATE));
            return;
        }
        self.trials += 1;
        if self.trials < 4 + self.retry_interval {
            return;
        }
        let (blended, lent) = if self.blends { (self.rate, rate) } else { (rate, self.rate) };
        let blends = blended > lent * MIN_SPEEDUP;
        self.retry_interval = if blends == self.blends {
            (self.retry_interval * 4 + 3).min(MAX_RETRY_INTERVAL)
        } else if blends {
            FIRST_INTERVAL_WHEN_BLENDING
        } else {
            FIRST_INTERVAL_WHEN_LENDING
        };
        (self.blends, self.trials) = (blends, 0);
    }

    /// Whether the current trial is of the mode that was slower. Each mode runs at least two trials in a row, since
    /// the first includes what the other mode left in the socket buffers.
    fn is_trying_other_mode(&self) -> bool {
        self.trials >= 2 + self.retry_interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 8,192 chunks that is lent, if a lent chunk takes the first time and a copied one the second.
    fn lent_share(lent: Duration, copied: Duration) -> f64 {
        let (mut blend, mut now, mut lent_count) = (Blend::default(), Instant::now(), 0);
        for _ in 0..8192 {
            let lends = blend.lends_next();
            blend.handle_start(1 << 20, now);
            now += if lends { lent } else { copied };
            lent_count += u32::from(lends);
        }
        f64::from(lent_count) / 8192.0
    }

    #[test]
    fn a_lane_blends_only_where_copying_is_clearly_faster() {
        let us = Duration::from_micros;
        assert!(lent_share(us(220), us(150)) < 0.6);
        assert!(lent_share(us(180), us(290)) > 0.85);
        assert!(lent_share(us(500), us(495)) > 0.85);
    }

    #[test]
    fn a_slow_lane_always_lends() {
        assert_eq!(lent_share(Duration::from_millis(9), Duration::from_millis(6)), 1.0);
    }
}
