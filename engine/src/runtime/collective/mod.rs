//! The executor of collectives.
//!
//! A collective is one request to its caller, and posts a request of its own for each message. Whichever
//! thread finishes a step starts those that waited for it, so no thread has to wake on its account.

mod faults;
mod float_mode;
mod kernel;
mod local;
mod task;

use ringway_protocol::collective::{CallId, Fault, Register, Step, StepId};
use ringway_protocol::{Context, Envelope, Failure, Map, Pattern, RequestId, Subject};

pub(super) use self::faults::AUDIT_PERIOD;
use self::faults::Audits;
pub(super) use self::local::LocalStep;
pub(crate) use self::task::Task;
use super::link::Urgency;
use super::mail::Order;
use super::requests::Role;
use super::state::LOCKED_COPY_BYTES;
use super::{Chore, Posting, State};

/// A longer local step goes to a progress thread, so that starting a collective never takes long. For a
/// shorter one, waking that thread would cost as much as the step.
const CALLERS_STEP_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Collectives {
    register: Register,
    running: Map<CallId, Running>,
    audits: Audits,
    audit_count: u64,
    /// The calls that audits have yet to look at in this round. Some may have ended.
    unaudited: Vec<CallId>,
}

/// A task, and the request that stands for it.
struct Running {
    request: RequestId,
    task: Box<Task>,
}

impl State {
    /// Starts the next collective of the task's communicator. The request keeps the task's buffers.
    pub(super) fn start_collective(&mut self, request: RequestId, task: Box<Task>) {
        let call = self.collectives.register.begin(task.context);
        let mut running = Running { request, task };
        if self.endpoint.is_closing() {
            running.task.failure = Some(Failure::Closed);
        } else if let Some(fault) = self.collectives.register.fault(call) {
            self.fail_by_fault(call, &mut running.task, fault);
        }
        self.keep_auditing();
        self.advance(call, running);
    }

    /// Counts a call whose arguments were refused. This rank stays in step, and those that wait for it are told.
    pub(crate) fn refuse_collective(&mut self, context: Context) {
        let call = self.collectives.register.begin(context);
        self.collectives.register.record(call, Fault::Refused { rank: self.endpoint.rank() });
        self.end_call(call);
        self.keep_auditing();
    }

    /// No more collectives will start in this context.
    pub(crate) fn retire_collectives(&mut self, context: Context) {
        if self.collectives.register.retire(context) {
            self.endpoint.drop_context(context);
        }
    }

    /// Comes before the endpoint closes, and treats collectives as that treats messages: one that has only
    /// sends left posts them all, and one that still has to receive is withdrawn.
    pub(crate) fn close_collectives(&mut self) {
        self.for_each_collective(|state, call, task| {
            if task.cursor.has_receives_left() {
                state.fail(call, task, Fault::Closed { rank: state.endpoint.rank() }, Failure::Closed);
            } else {
                task.cursor.widen();
            }
        });
    }

    /// Comes before the progress threads stop, since they take no more local steps after that.
    pub(super) fn abort_collectives(&mut self) {
        self.for_each_collective(|_, _, task| {
            task.failure.get_or_insert(Failure::Closed);
        });
    }

    /// One of a collective's sends or receives is done.
    pub(super) fn handle_transfer_done(&mut self, call: CallId, transfer: RequestId) {
        let outcome = self.requests.take(transfer).expect("it is done").outcome.map_err(|failure| *failure);
        self.with_collective(call, |state, task| {
            let step = task.take_transfer(transfer);
            if let (Err(_), send @ Step::Send { .. }) = (&outcome, task.cursor.step(step)) {
                task.failed_send.get_or_insert(send);
            }
            if let Some((fault, failure)) = task.find_fault(step, outcome, state.endpoint.rank()) {
                state.fail(call, task, fault, failure);
            }
            task.finish(step);
        });
    }

    pub(super) fn handle_local_step_done(&mut self, step: &LocalStep) {
        self.with_collective(step.call, |_, task| task.finish(step.id));
    }

    /// Changes a task if it is running, and then lets it advance.
    fn with_collective(&mut self, call: CallId, change: impl FnOnce(&mut State, &mut Task)) {
        if let Some(mut running) = self.collectives.running.remove(&call) {
            change(self, &mut running.task);
            self.advance(call, running);
        }
    }

    fn for_each_collective(&mut self, mut change: impl FnMut(&mut State, CallId, &mut Task)) {
        for call in self.collectives.running.keys().copied().collect::<Vec<_>>() {
            self.with_collective(call, |state, task| change(state, call, task));
        }
    }

    /// Starts every step that may start. Then the task either ends or joins the running ones.
    fn advance(&mut self, call: CallId, Running { request, mut task }: Running) {
        while task.failure.is_none()
            && let Some((id, step)) = task.cursor.poll_step()
        {
            match step {
                Step::Send { .. } | Step::Receive { .. } => self.start_transfer(call, &mut task, id, step),
                _ => self.start_local_step(task.local_step(call, id, step), &mut task),
            }
        }
        // Even after a failure, the buffers are in use until every step that has started is over.
        if !task.cursor.is_idle() {
            if std::mem::take(&mut task.has_moved) {
                task.moved_at_audit = self.collectives.audit_count;
            }
            self.collectives.running.insert(call, Running { request, task });
            return;
        }
        self.end_call(call);
        if let Some((dest, envelope)) = task.unsent(call) {
            let slot = self.requests.slot(request);
            (slot.role, slot.message.envelope) = (Role::Unsent(dest), envelope);
        }
        let outcome = task.failure.take().map_or_else(|| Ok(task.summary(call, self.endpoint.rank())), Err);
        self.requests.conclude(request, outcome, &mut self.chores);
        if task.has_large_scratch() {
            self.chores.push(Chore::Drop(task));
        }
    }

    fn end_call(&mut self, CallId { context, .. }: CallId) {
        if self.collectives.register.end(context) {
            self.endpoint.drop_context(context);
        } else {
            self.endpoint.note_collective_activity(context);
        }
    }

    fn start_transfer(&mut self, call: CallId, task: &mut Task, id: StepId, step: Step) {
        let CallId { context, number: tag } = call;
        let posting = match step {
            Step::Send { to, span } => {
                let envelope =
                    Envelope { context, tag, len_bytes: span.len as u64, signature: task.signature };
                Posting::Send {
                    peer: task.job_rank(to),
                    envelope,
                    synchronous: false,
                    memory: task.memory(span),
                }
            }
            Step::Receive { from, span } => {
                let subject = Subject { context, tag: Some(tag) };
                Posting::Receive(Pattern { source: Some(task.job_rank(from)), subject }, task.memory(span))
            }
            _ => unreachable!("{step:?} is no transfer"),
        };
        // A send leaves at once, since steps on other ranks wait for it.
        // SAFETY: the task's request keeps its memory, and is not done before this one. The cursor lets no
        // other step write what this one uses.
        let transfer = unsafe { self.submit(posting, Urgency::Now) };
        self.requests.report_to_collective(transfer, call);
        task.transfers.insert(transfer, id);
    }

    fn start_local_step(&mut self, step: LocalStep, task: &mut Task) {
        if step.len_bytes() as u64 <= LOCKED_COPY_BYTES {
            step.perform();
            task.finish(step.id);
        } else if step.len_bytes() <= CALLERS_STEP_BYTES {
            self.chores.push(Chore::Compute(Box::new(step)));
        } else {
            // The first thread has the most else to do.
            self.order(self.mail.len() - 1, Order::Compute(Box::new(step)));
        }
    }
}
