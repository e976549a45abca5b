//! When to look for collectives that have stalled, and which to look at next.

use std::cmp::Reverse;
use std::time::Duration;

use ringway_protocol::collective::CallId;

/// A collective in which no step has finished between two audits has stalled.
pub(crate) const AUDIT_PERIOD: Duration = Duration::from_millis(500);

/// An audit stops once it has looked at so many collectives and peers, and the next goes on from there. So a rank
/// that waits sends a few kilobytes a second, however many collectives it waits for.
pub(super) const AUDIT_EFFORT: usize = 128;

/// Where one collective was found to have failed, others may have. So each such answer lets this rank look at
/// this many more collectives and peers at once.
pub(super) const EFFORT_PER_FINDING: usize = 8;

#[derive(Default)]
pub(super) struct Audits {
    timer: Timer,
    count: u64,
    /// The calls that have yet to be looked at in this round, the oldest last. Some may have ended.
    queue: Vec<CallId>,
}

/// Audits stop while no collective runs, so that an idle engine sleeps.
#[derive(Clone, Copy, Default, PartialEq)]
enum Timer {
    #[default]
    Stopped,
    /// A collective has begun since the last audit, so the next audit will not be the last.
    Renewed,
    Running,
}

impl Audits {
    /// How many there have been. It serves collectives as a coarse clock.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// Notes that a collective has begun. Returns whether the timer must be started.
    pub(super) fn renew(&mut self) -> bool {
        std::mem::replace(&mut self.timer, Timer::Renewed) == Timer::Stopped
    }

    /// Begins an audit, and a new round through the running calls if the last round is over.
    pub(super) fn begin(&mut self, running: impl Iterator<Item = CallId>) {
        self.count += 1;
        if self.queue.is_empty() {
            self.queue.extend(running);
            // The oldest are asked about first, since the others may only be waiting behind them.
            self.queue.sort_unstable_by_key(|call| Reverse(call.number));
        }
    }

    pub(super) fn next_call(&mut self) -> Option<CallId> {
        self.queue.pop()
    }

    /// Ends an audit. Returns whether there should be another.
    pub(super) fn end(&mut self, any_running: bool) -> bool {
        let goes_on = self.timer == Timer::Renewed || any_running;
        self.timer = if goes_on { Timer::Running } else { Timer::Stopped };
        goes_on
    }
}
