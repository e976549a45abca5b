//! Ending a collective that cannot finish: on this rank, and on those that depend on it.

use std::cmp::Reverse;
use std::time::Duration;

use ringway_protocol::collective::{CallId, Fault, Notice};
use ringway_protocol::{Failure, Rank};

use super::{Collectives, Running, Task};
use crate::runtime::State;
use crate::runtime::mail::{FIRST_THREAD, Order};

/// A collective in which no step has finished between two audits has stalled.
pub(in crate::runtime) const AUDIT_PERIOD: Duration = Duration::from_millis(500);

/// An audit stops once it has looked at so many collectives and peers, and the next goes on from there. So a rank
/// that waits sends a few kilobytes a second, however many collectives it waits for.
const AUDIT_EFFORT: usize = 128;

/// Where one collective was found to have failed, others may have. So each such answer pays for more questions.
const EFFORT_PER_FINDING: usize = 8;

/// Audits stop while no collective is about, so that an idle engine sleeps.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Audits {
    #[default]
    Stopped,
    /// A collective has begun since the last.
    Wanted,
    Coasting,
}

impl State {
    /// Has stalled collectives ask those they await whether they agree, and frees the messages that failed ones
    /// have left. Returns whether to do so again after [`AUDIT_PERIOD`].
    pub(in crate::runtime) fn audit_collectives(&mut self) -> bool {
        self.collectives.audit_count += 1;
        if self.collectives.unaudited.is_empty() {
            self.collectives.unaudited = self.collectives.running.keys().copied().collect();
            // The oldest are asked about first, since the others may only be waiting behind them.
            self.collectives.unaudited.sort_unstable_by_key(|call| Reverse(call.number));
        }
        self.ask_about_stalled(AUDIT_EFFORT);
        let Collectives { register, running, audits, .. } = &mut self.collectives;
        self.endpoint.discard_stale(|call| register.has_begun(call) && !running.contains_key(&call));
        let goes_on = *audits == Audits::Wanted || !running.is_empty();
        *audits = if goes_on { Audits::Coasting } else { Audits::Stopped };
        goes_on
    }

    pub(in crate::runtime) fn handle_notice(&mut self, peer: Rank, call: CallId, notice: Notice) {
        if !matches!(notice, Notice::Stalled(_)) && self.collectives.running.contains_key(&call) {
            self.ask_about_stalled(EFFORT_PER_FINDING);
        }
        match notice {
            Notice::Stalled(theirs) => {
                self.with_collective(call, |state, task| {
                    if theirs != task.signature {
                        let ranks = [state.endpoint.rank(), peer];
                        state.fail_by_fault(
                            call,
                            task,
                            Fault::Differ { ranks, calls: [task.signature, theirs] },
                        );
                    }
                });
                let Collectives { register, running, .. } = &self.collectives;
                if let Some(fault) = register.fault(call) {
                    self.endpoint.notify(peer, call, Notice::Abandoned(fault));
                } else if (register.has_begun(call) || self.endpoint.is_dropped(call.context))
                    && !running.contains_key(&call)
                {
                    self.endpoint.notify(peer, call, Notice::Finished);
                }
            }
            // If the calls agree, every message between the two is matched by now, and cannot be cancelled.
            Notice::Finished => self.with_collective(call, |state, task| {
                let with_peer = task.transfers.iter().filter(|&(_, &step)| task.peer_of(step) == peer);
                with_peer.for_each(|(&transfer, _)| state.cancel(transfer));
            }),
            Notice::Abandoned(_) if self.endpoint.is_dropped(call.context) => {}
            Notice::Abandoned(fault) => {
                self.collectives.register.record(call, fault);
                self.with_collective(call, |state, task| state.fail_by_fault(call, task, fault));
            }
        }
    }

    fn ask_about_stalled(&mut self, mut effort: usize) {
        while effort > 0
            && let Some(call) = self.collectives.unaudited.pop()
        {
            let Some(Running { task, .. }) = self.collectives.running.get_mut(&call) else { continue };
            effort -= 1;
            if task.failure.is_none() && task.moved_at_audit + 1 < self.collectives.audit_count {
                for peer in task.cursor.awaited_peers() {
                    self.endpoint.notify(task.job_rank(peer), call, Notice::Stalled(task.signature));
                    effort = effort.saturating_sub(1);
                }
            }
        }
    }

    pub(super) fn keep_auditing(&mut self) {
        if std::mem::replace(&mut self.collectives.audits, Audits::Wanted) == Audits::Stopped {
            self.order(FIRST_THREAD, Order::StartAudits);
        }
    }

    pub(super) fn fail_by_fault(&mut self, call: CallId, task: &mut Task, fault: Fault) {
        let failure = task.failure_from(fault);
        self.fail(call, task, fault, failure);
    }

    /// Tells every rank that the task still had business with, and takes back what it can. None of that
    /// waits for a peer's application. Only a task's first failure counts.
    pub(super) fn fail(&mut self, call: CallId, task: &mut Task, fault: Fault, failure: Failure) {
        if task.failure.is_some() {
            return;
        }
        task.failure = Some(failure);
        self.collectives.register.record(call, fault);
        for peer in task.cursor.remaining_peers() {
            self.endpoint.notify(task.job_rank(peer), call, Notice::Abandoned(fault));
        }
        task.transfers.keys().for_each(|&transfer| self.cancel(transfer));
    }
}
