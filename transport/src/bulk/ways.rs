//! A lane's choice between the three ways to send, and what it learns from the kernel's refusals.

use std::io;
use std::time::{Duration, Instant};

use crate::shielded;

/// Below this, pinning pages costs more than copying them.
const MIN_ZERO_COPY_BYTES: usize = 32 << 10;

/// Below this, the two extra frames that end a lent transfer cost more than the copy.
const MIN_LEND_BYTES: usize = 64 << 10;

/// How long a lane avoids a way of sending after the kernel has lacked the resources for it.
const PAUSE: Duration = Duration::from_millis(50);

/// Once locked memory has run out, a lane may have one more chunk in flight after each so many.
const CHUNKS_PER_STEP: usize = 32;

/// And each of its zero-copy sends is at most this long. Linux 6.1 charges all that is left of a send again whenever it has had
/// to wait for room in the socket, so a long one can use up the limit alone.
const FRUGAL_SEND_BYTES: usize = 128 << 10;

/// How bytes get from the sender's buffer to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The ring's zero-copy send.
    ZeroCopy,
    /// The same, from a registered buffer.
    Registered,
    /// Lent pages.
    Lent,
    /// A copying send.
    Copied,
}

/// Which ways a lane may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WayPolicy {
    /// The ring's zero-copy send where it spares a copy, else lent pages.
    Auto,
    /// The ring's zero-copy send even where the kernel copies.
    Always,
    /// Copying alone.
    Never,
}

impl WayPolicy {
    /// The way that a new lane starts with.
    pub fn first_way(self, has_zero_copy: bool, same_host: bool) -> Way {
        match self {
            WayPolicy::Never => Way::Copied,
            WayPolicy::Always if has_zero_copy => Way::ZeroCopy,
            WayPolicy::Auto if has_zero_copy && !same_host => Way::ZeroCopy,
            _ => Way::Lent,
        }
    }
}

/// Chooses the way for each of one lane's chunks.
pub(super) struct Ways {
    policy: WayPolicy,
    zero_copy: Availability,
    lending: Availability,
    /// The limit on chunks in flight, times [`CHUNKS_PER_STEP`].
    allowance: usize,
    /// Only the first refusal is logged.
    was_refused: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Availability {
    Always,
    From(Instant),
    Never,
}

impl Ways {
    /// It never chooses a faster way than `first`.
    pub(super) fn new(policy: WayPolicy, first: Way) -> Ways {
        let (zero_copy, lending) = match first {
            Way::ZeroCopy | Way::Registered => (Availability::Always, Availability::Always),
            Way::Lent => (Availability::Never, Availability::Always),
            Way::Copied => (Availability::Never, Availability::Never),
        };
        Ways { policy, zero_copy, lending, allowance: usize::MAX, was_refused: false }
    }

    pub(super) fn choose(&self, len_bytes: usize, now: Instant) -> Way {
        if self.zero_copy.is_usable_at(now)
            && (len_bytes >= MIN_ZERO_COPY_BYTES || self.policy == WayPolicy::Always)
        {
            Way::ZeroCopy
        } else if self.lending.is_usable_at(now) && len_bytes >= MIN_LEND_BYTES {
            Way::Lent
        } else {
            Way::Copied
        }
    }

    pub(super) fn handle_start(&mut self) {
        self.allowance = self.allowance.saturating_add(1);
    }

    /// How many chunks may await their release, the one that is being sent included.
    pub(super) fn most_chunks_in_flight(&self) -> usize {
        self.allowance / CHUNKS_PER_STEP
    }

    pub(super) fn most_bytes_per_send(&self) -> usize {
        if self.allowance < usize::MAX { FRUGAL_SEND_BYTES } else { usize::MAX }
    }

    /// All the user's lanes share one limit on locked memory. One that took whatever it freed would keep the others from
    /// ever getting any, so it halves its own share.
    pub(super) fn handle_lack_of_memory(&mut self, chunks_in_flight: usize) {
        self.allowance = (chunks_in_flight / 2).max(2) * CHUNKS_PER_STEP;
    }

    /// The kernel copied a zero-copy send, as it will every other on this route.
    pub(super) fn handle_copy_by_kernel(&mut self) {
        if self.policy == WayPolicy::Auto {
            self.zero_copy = Availability::Never;
        }
    }

    /// The kernel refused to send a chunk in this `way`. `started` is when the chunk was begun.
    pub(super) fn handle_refusal(&mut self, way: Way, error: &io::Error, started: Instant) {
        if !std::mem::replace(&mut self.was_refused, true) {
            shielded(|| tracing::info!(?way, %error, "a lane copies the chunks that a faster way refuses"));
        }
        match (way, error.raw_os_error()) {
            // These pages cannot be pinned, as a device's cannot. That says nothing of the next chunk's.
            (_, Some(libc::EFAULT)) => {}
            (Way::Lent, _) => self.lending = Availability::From(started + PAUSE),
            (_, Some(libc::EINVAL | libc::EOPNOTSUPP)) => self.zero_copy = Availability::Never,
            _ if self.policy == WayPolicy::Always || self.zero_copy == Availability::Never => {}
            _ => self.zero_copy = Availability::From(started + PAUSE),
        }
    }
}

impl Availability {
    fn is_usable_at(self, now: Instant) -> bool {
        match self {
            Availability::Always => true,
            Availability::From(time) => time <= now,
            Availability::Never => false,
        }
    }
}
