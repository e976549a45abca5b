//! The executor of collectives.
//!
//! A collective is one request to its caller, and posts a send or a receive of its own for each message. Whichever
//! thread finishes a step starts those that waited for it, so no thread has to wake on its account.

mod audit;
mod cache;
mod float_mode;
mod host;
mod kernel;
mod local;
mod memory;
mod reducer;
mod task;

use ringway_protocol::collective::{Call, CallId, Fault, Notice, Register, StepId};
use ringway_protocol::{Arrival, Context, Failure, Rank, RecentMap, RequestId};

pub(crate) use self::audit::AUDIT_PERIOD;
use self::audit::{AUDIT_EFFORT, Audits, EFFORT_PER_FINDING};
use self::cache::TaskCache;
pub(crate) use self::host::{Host, Performer};
pub(crate) use self::local::LocalStep;
pub use self::local::combine;
pub(crate) use self::memory::input_offset;
pub use self::reducer::Reducer;
pub(crate) use self::task::{Binding, PlanError, Task};

/// This rank's collectives, on all its communicators.
#[derive(Default)]
pub(crate) struct Collectives {
    register: Register,
    running: RecentMap<CallId, Running>,
    idle: TaskCache,
    audits: Audits,
}

/// A task, and the request that stands for it.
struct Running {
    request: RequestId,
    task: Box<Task>,
}

impl Collectives {
    /// Starts the next collective of the task's communicator. The request keeps the task's buffers.
    pub(crate) fn start(&mut self, request: RequestId, mut task: Box<Task>, host: &mut impl Host) {
        let call = self.begin_call(task.context(), host);
        task.begin(call, self.audits.count());
        if host.is_closing() {
            task.abort();
        } else if let Some(fault) = self.register.fault(call) {
            task.fail(fault, &mut self.register, host);
        }
        task.advance(host);
        if task.is_over() {
            self.end(request, task, host);
        } else {
            self.running.get_or_insert_with(call, || Running { request, task });
        }
    }

    #[inline]
    pub(crate) fn take_idle_task(&mut self, call: &Call<'_>) -> Option<Box<Task>> {
        self.idle.take(call)
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Counts a call whose arguments were refused. This rank stays in step, and those that wait for it are told.
    pub(crate) fn refuse(&mut self, context: Context, host: &mut impl Host) {
        let call = self.begin_call(context, host);
        self.register.record(call, Fault::Refused { rank: host.rank() });
        self.end_call(context, host);
    }

    /// No more collectives will start in this context.
    pub(crate) fn retire(&mut self, context: Context, host: &mut impl Host) {
        if self.register.retire(context) {
            host.drop_context(context);
        }
    }

    /// Comes before the endpoint closes, and treats collectives as that treats messages: one that has only
    /// sends left posts them all, and one that still has to receive is withdrawn.
    pub(crate) fn close(&mut self, host: &mut impl Host) {
        for call in self.running_calls() {
            self.update(call, host, Task::close);
        }
    }

    /// Comes before the progress threads stop. No step starts after this.
    pub(crate) fn abort(&mut self, host: &mut impl Host) {
        for call in self.running_calls() {
            self.update(call, host, |task, _, _| task.abort());
        }
    }

    /// One of a collective's sends or receives is done.
    pub(crate) fn handle_transfer_done(
        &mut self,
        call: CallId,
        step: StepId,
        outcome: Result<Arrival, Failure>,
        host: &mut impl Host,
    ) {
        let now = self.audits.count();
        self.update(call, host, |task, register, host| {
            task.note_progress(now);
            task.handle_transfer_done(step, outcome, register, host);
        });
    }

    /// A step that was given to [`Host::perform_unlocked`] has been performed.
    pub(crate) fn handle_local_step_done(&mut self, step: Box<LocalStep>, host: &mut impl Host) {
        let now = self.audits.count();
        self.update(step.call(), host, |task, register, host| {
            task.note_progress(now);
            task.handle_local_step_done(*step, register, host);
        });
    }

    pub(crate) fn handle_notice(&mut self, peer: Rank, call: CallId, notice: Notice, host: &mut impl Host) {
        if !matches!(notice, Notice::Stalled(_)) && self.running.get(call).is_some() {
            self.ask_about_stalled(EFFORT_PER_FINDING, host);
        }
        match notice {
            Notice::Stalled(theirs) => {
                self.update(call, host, |task, register, host| task.compare(peer, theirs, register, host));
                if let Some(fault) = self.register.fault(call) {
                    host.notify(peer, call, Notice::Abandoned(fault));
                } else if (self.register.has_begun(call) || host.is_dropped(call.context))
                    && self.running.get(call).is_none()
                {
                    host.notify(peer, call, Notice::Finished);
                }
            }
            // If the calls agree, every message between the two is matched by now, and cannot be cancelled.
            Notice::Finished => {
                self.update(call, host, |task, _, host| task.cancel_transfers_with(peer, host))
            }
            Notice::Abandoned(_) if host.is_dropped(call.context) => {}
            Notice::Abandoned(fault) => {
                self.register.record(call, fault);
                self.update(call, host, |task, register, host| task.fail(fault, register, host));
            }
        }
    }

    /// Has stalled collectives ask those they await whether they agree, and frees the messages that failed ones
    /// have left. Returns whether to do so again after [`AUDIT_PERIOD`].
    pub(crate) fn audit(&mut self, host: &mut impl Host) -> bool {
        self.audits.begin(self.running.keys());
        self.ask_about_stalled(AUDIT_EFFORT, host);
        host.discard_stale(|call| self.register.has_begun(call) && self.running.get(call).is_none());
        self.audits.end(!self.running.is_empty())
    }

    fn ask_about_stalled(&mut self, mut effort: usize, host: &mut impl Host) {
        while effort > 0
            && let Some(call) = self.audits.next_call()
        {
            let now = self.audits.count();
            self.update(call, host, |task, register, host| {
                effort = effort.saturating_sub(1 + task.ask_if_stalled(now, register, host));
            });
        }
    }

    /// Changes a task if it is running, and then lets it advance.
    fn update<H: Host>(
        &mut self,
        call: CallId,
        host: &mut H,
        change: impl FnOnce(&mut Task, &mut Register, &mut H),
    ) {
        let Some(Running { task, .. }) = self.running.get_mut(call) else { return };
        change(task, &mut self.register, host);
        task.advance(host);
        if task.is_over() {
            let Running { request, task } = self.running.remove(call).expect("it was running");
            self.end(request, task, host);
        }
    }

    fn running_calls(&self) -> Vec<CallId> {
        self.running.keys().collect()
    }

    fn end(&mut self, request: RequestId, mut task: Box<Task>, host: &mut impl Host) {
        self.end_call(task.context(), host);
        let outcome = task.take_outcome(host.rank());
        let unsent = if outcome.is_ok() { None } else { task.unsent() };
        host.finish(request, outcome, unsent);
        task.unbind(host);
        if let Some(unwanted) = self.idle.keep(task) {
            host.drop_unlocked(unwanted);
        }
    }

    fn begin_call(&mut self, context: Context, host: &mut impl Host) -> CallId {
        if self.audits.renew() {
            host.start_audits();
        }
        self.register.begin(context)
    }

    fn end_call(&mut self, context: Context, host: &mut impl Host) {
        if self.register.end(context) {
            host.drop_context(context);
        } else {
            host.note_activity(context);
        }
    }
}
