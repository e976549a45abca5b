//! Following a bulk lane's bytes until the peer's host has acknowledged them. A chunk counts as sent once the
//! kernel has it, so no operation would report that the lane broke or stalled after that.

use std::time::{Duration, Instant};

use ringway_protocol::{Reach, Stall};
use ringway_transport::Health;

/// A lane that has started no chunk for this long is looked at before it starts another.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct DeliveryWatch {
    reach: Reach,
    acked_bytes: u64,
    last_start: Option<Instant>,
}

/// What has become of a lane's bytes.
pub(super) enum Delivery {
    Complete,
    UnderWay(Option<Stall>),
    /// The lane has ended without some of them.
    Failed,
}

impl DeliveryWatch {
    pub(super) fn handle_start(&mut self, now: Instant) {
        self.last_start = Some(now);
    }

    pub(super) fn handle_probe_answered(&mut self) {
        self.reach.handle_probe_answered();
    }

    /// Whether a free lane has broken while it was idle, or has stopped answering the kernel's keepalives. It can
    /// then be replaced with no harm, because the peer's host has all its bytes.
    pub(super) fn is_stale(&self, health: impl FnOnce() -> Health, now: Instant) -> bool {
        let is_stale =
            |health: Health| health.unacked_bytes == 0 && (health.has_ended || health.unanswered_probes > 0);
        self.last_start.is_none_or(|last_start| now > last_start + PAUSE) && is_stale(health())
    }

    /// Ends a tick. A lane that `is_free` has given all its bytes to the kernel.
    pub(super) fn handle_tick(&mut self, health: Health, is_free: bool) -> Delivery {
        let is_complete = is_free && health.unacked_bytes == 0;
        if std::mem::replace(&mut self.acked_bytes, health.acked_bytes) != health.acked_bytes || is_complete {
            self.reach.handle_progress();
        }
        match (is_complete, health.has_ended) {
            (true, _) => Delivery::Complete,
            (false, true) => Delivery::Failed,
            (false, false) => Delivery::UnderWay(self.reach.handle_tick()),
        }
    }
}
