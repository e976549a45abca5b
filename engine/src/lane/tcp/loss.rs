//! Noticing that a lane's long messages lose packets, for the receiver's pacing. Only the sender can: when a
//! switch drops a whole burst, the receiver sees no gap.

use std::time::{Duration, Instant};

use ringway_transport::Socket;

use super::pacer::PACED_BYTES;

/// The kernel is asked no more often than this.
const INTERVAL: Duration = Duration::from_millis(4);

#[derive(Default)]
pub(super) struct LossWatch {
    next_look: Option<Instant>,
    lost_segments: u64,
}

impl LossWatch {
    /// Follows a write, and returns whether packets have been lost since it last did so.
    pub(super) fn handle_sent(&mut self, socket: &dyn Socket, len_bytes: usize, now: Instant) -> bool {
        if (len_bytes as u64) < PACED_BYTES || self.next_look.is_some_and(|next_look| now < next_look) {
            return false;
        }
        self.next_look = Some(now + INTERVAL);
        let lost_segments = socket.health().lost_segments();
        std::mem::replace(&mut self.lost_segments, lost_segments) < lost_segments
    }
}
