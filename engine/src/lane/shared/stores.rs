//! Whether long payloads go into a ring through the cache, or past it.
//!
//! If the reader's core shares the last-level cache, writing through that was nearly twice as fast. If it does not, writing
//! past it was up to three times as fast. Ranks move, and a virtual machine does not say where they are. So each lane times
//! both ways now and then.

use std::time::Instant;

use ringway_transport::Region;

/// A shorter piece is always written through the cache.
const SHORTEST_BYTES: usize = 8 << 10;

/// A trial writes this much in each way, and the next comes after so much more. That costs about 1% of the bandwidth.
const TRIAL_BYTES: usize = 128 << 10;
const PERIOD_BYTES: usize = 12 << 20;

/// By then the ring has been written all over.
const FIRST_TRIAL_BYTES: usize = 1 << 20;

/// Writing past the cache slows the reader, so it must be this much faster for the writer.
const LEAST_GAIN: f32 = 1.75;

#[derive(Clone, Copy, Default)]
pub(super) struct Stores {
    bypasses_cache: bool,
    /// How much of this period has been written.
    written_bytes: usize,
    /// The best speeds in its trial, through the cache and past it. The best are the least disturbed by page faults.
    bytes_per_s: [f32; 2],
}

impl Stores {
    /// # Safety
    /// The room must be writable, the piece readable, and the two apart.
    pub(super) unsafe fn write(&mut self, room: Region, piece: Region) {
        let trial = self.trial().filter(|_| piece.len() >= SHORTEST_BYTES).map(|way| (way, Instant::now()));
        let bypasses_cache =
            trial.map_or(self.bypasses_cache && piece.len() >= SHORTEST_BYTES, |(way, _)| way);
        // SAFETY: the caller vouches for both.
        unsafe { if bypasses_cache { room.copy_past_cache(piece) } else { room.copy_forward(piece) } }
        if piece.len() >= SHORTEST_BYTES {
            self.count(piece.len(), trial.map(|(_, start)| start.elapsed().as_secs_f32()));
        }
    }

    /// During a trial: whether the next piece is to bypass the cache.
    fn trial(&self) -> Option<bool> {
        match (self.written_bytes / TRIAL_BYTES).checked_sub(FIRST_TRIAL_BYTES / TRIAL_BYTES)? {
            0 => Some(self.bypasses_cache),
            1 => Some(!self.bypasses_cache),
            _ => None,
        }
    }

    fn count(&mut self, len_bytes: usize, took_s: Option<f32>) {
        let trial = self.trial().zip(took_s);
        self.written_bytes = (self.written_bytes + len_bytes) % PERIOD_BYTES;
        let Some((way, took_s)) = trial else { return };
        let best = &mut self.bytes_per_s[usize::from(way)];
        *best = best.max(len_bytes as f32 / took_s);
        if self.trial().is_none() {
            let [through, past] = std::mem::take(&mut self.bytes_per_s);
            self.bypasses_cache = past > LEAST_GAIN * through;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_follows_the_speeds_and_few_pieces_take_the_other() {
        let mut stores = Stores::default();
        for (speeds, is_past_better) in [([6e9, 16e9], true), ([27e9, 15e9], false), ([10e9, 11e9], false)] {
            let mut ways = Vec::new();
            for _ in 0..2 * PERIOD_BYTES / SHORTEST_BYTES {
                let trial = stores.trial();
                ways.push(trial.unwrap_or(stores.bypasses_cache));
                stores
                    .count(SHORTEST_BYTES, trial.map(|way| SHORTEST_BYTES as f32 / speeds[usize::from(way)]));
            }
            let others = ways[ways.len() / 2..].iter().filter(|&&way| way != is_past_better);
            assert_eq!(others.count(), TRIAL_BYTES / SHORTEST_BYTES, "{speeds:?}");
        }
    }
}
