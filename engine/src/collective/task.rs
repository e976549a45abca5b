//! One collective on this rank: its schedule, its memory, and what it makes of each message.

use std::collections::TryReserveError;
use std::sync::Arc;

use ringway_protocol::collective::{
    Call, CallError, CallId, Cursor, Fault, Notice, Register, SavedCall, Signature, Span, Step, StepId,
    Tuning,
};
use ringway_protocol::{Arrival, Context, Envelope, Failure, Pattern, Rank, RequestId, Subject};
use ringway_transport::Region;

use super::local::Operation;
use super::memory::Memory;
use super::{Host, LocalStep, Reducer};

/// How many steps of a stalled task are searched for a lost rank.
const STEPS_AHEAD: usize = 256;

/// A schedule, and the state of one run through it. When the run ends, a later call that is equal may use it again.
pub(crate) struct Task {
    planned_for: SavedCall,
    signature: Signature,
    cursor: Cursor,
    memory: Memory,
    /// By step: its send or receive, while that is posted.
    transfers: Vec<Option<RequestId>>,
    heap_bytes: usize,
    run: Run,
}

/// What a task needs besides its call.
pub(crate) struct Binding {
    pub(crate) context: Context,
    /// Each member's rank in the job, unless that is its rank in the communicator.
    pub(crate) members: Option<Arc<[Rank]>>,
    /// The input and the output, as the call describes them.
    pub(crate) buffers: [Region; 2],
    pub(crate) reducer: Option<Reducer>,
}

#[derive(Debug)]
pub(crate) enum PlanError {
    Arguments(CallError),
    Scratch(TryReserveError),
}

/// The part of a task that begins anew with each call.
struct Run {
    /// Its number is given when the task begins.
    call: CallId,
    members: Option<Arc<[Rank]>>,
    output_bytes: usize,
    /// What a combining step does.
    reduction: Option<Operation>,
    /// Once there is one, no more steps start. It is taken when the task ends.
    failure: Option<Failure>,
    /// The first of its sends to have failed.
    failed_send: Option<Step>,
    /// How many audits there had been when a step last finished.
    progressed_at_audit: u64,
}

impl Run {
    const IDLE: Run = Run {
        call: CallId { context: Context::WORLD, number: 0 },
        members: None,
        output_bytes: 0,
        reduction: None,
        failure: None,
        failed_send: None,
        progressed_at_audit: 0,
    };
}

impl Task {
    pub(crate) fn longest_buffer(&self) -> Region {
        self.memory.longest_buffer()
    }

    pub(crate) fn plan(call: &Call<'_>, tuning: &Tuning) -> Result<Box<Task>, PlanError> {
        let schedule = call.plan(tuning).map_err(PlanError::Arguments)?;
        let (signature, planned_for) = (schedule.signature(), SavedCall::new(call));
        let memory = Memory::new(schedule.scratch_bytes()).map_err(PlanError::Scratch)?;
        let cursor = Cursor::new(schedule);
        let transfers = vec![None; cursor.step_count()];
        let heap_bytes = memory.scratch_bytes()
            + cursor.heap_bytes()
            + planned_for.heap_bytes()
            + size_of_val(&*transfers);
        Ok(Box::new(Task { planned_for, signature, cursor, memory, transfers, heap_bytes, run: Run::IDLE }))
    }

    pub(super) fn planned_for(&self) -> &SavedCall {
        &self.planned_for
    }

    /// Readies the task to run `call`, for which it was planned.
    #[inline(always)]
    pub(crate) fn bind(&mut self, call: &Call<'_>, binding: Binding) {
        let Binding { context, members, buffers, reducer } = binding;
        let built_in =
            || call.pattern.op().and_then(|op| Some(Operation::BuiltIn(op, call.element.reduced_as(op)?)));
        self.cursor.rewind();
        self.memory.bind(buffers);
        let run = &mut self.run;
        (run.call.context, run.members, run.output_bytes) = (context, members, call.output_bytes);
        run.reduction = reducer.map(Operation::Supplied).or_else(built_in);
        run.failed_send = None;
    }

    /// Lets go of the caller's reducer, once the task has ended.
    pub(super) fn unbind(&mut self, host: &mut impl Host) {
        self.run.members = None;
        if let Some(Operation::Supplied(reducer)) = self.run.reduction.take() {
            host.drop_unlocked(Box::new(reducer));
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }

    pub(super) fn context(&self) -> Context {
        self.run.call.context
    }

    pub(super) fn begin(&mut self, call: CallId, audit_count: u64) {
        self.run.call = call;
        self.note_progress(audit_count);
    }

    pub(super) fn note_progress(&mut self, audit_count: u64) {
        self.run.progressed_at_audit = audit_count;
    }

    /// Starts every step that may start.
    pub(super) fn advance(&mut self, host: &mut impl Host) {
        while self.run.failure.is_none()
            && let Some((id, step)) = self.cursor.poll_step()
        {
            let CallId { context, number: tag } = self.run.call;
            let is_over = match *step {
                Step::Send { to, span } => {
                    let envelope =
                        Envelope { context, tag, len_bytes: span.len as u64, signature: self.signature };
                    // SAFETY: the task's request keeps its memory, and is not done before this send. The cursor lets no
                    // other step write what this one reads.
                    let send = unsafe {
                        host.send((self.run.call, id), self.job_rank(to), envelope, self.memory.at(span))
                    };
                    self.transfers[id.index()] = send;
                    send.is_none()
                }
                Step::Receive { from, span } => {
                    let subject = Subject { context, tag: Some(tag) };
                    let pattern = Pattern { source: Some(self.job_rank(from)), subject };
                    // SAFETY: as for a send. The cursor lets no other step use what this one writes.
                    let receive = unsafe { host.receive((self.run.call, id), pattern, self.memory.at(span)) };
                    self.transfers[id.index()] = Some(receive);
                    false
                }
                Step::Copy { source, target } => {
                    self.start_local_step(id, source, target, &Operation::Copy, host)
                }
                Step::Combine { source, target } => {
                    let reduction = self.run.reduction.as_ref().expect("only a reduction combines");
                    self.start_local_step(id, source, target, reduction, host)
                }
                Step::AwaitReceives => unreachable!("the cursor gives none"),
            };
            if is_over {
                self.cursor.handle_finished(id);
            }
        }
    }

    /// Holds after [`advance`](Self::advance). Even after a failure, the buffers are in use until every step that has
    /// started is over.
    pub(super) fn is_over(&self) -> bool {
        self.cursor.is_idle()
    }

    pub(super) fn handle_transfer_done(
        &mut self,
        id: StepId,
        outcome: Result<Arrival, Failure>,
        register: &mut Register,
        host: &mut impl Host,
    ) {
        self.transfers[id.index()].take().expect("the task posted it");
        let is_as_planned = match (&outcome, self.cursor.step(id)) {
            (Ok(Arrival { envelope, .. }), Step::Receive { span, .. }) => {
                envelope.signature == self.signature && envelope.len_bytes == span.len as u64
            }
            (outcome, _) => outcome.is_ok(),
        };
        if !is_as_planned {
            if let send @ Step::Send { .. } = *self.cursor.step(id) {
                self.run.failed_send.get_or_insert(send);
            }
            let (fault, failure) = self.find_fault(id, outcome, host.rank());
            self.fail_with(fault, failure, register, host);
        }
        self.cursor.handle_finished(id);
    }

    pub(super) fn handle_local_step_done(
        &mut self,
        step: LocalStep,
        register: &mut Register,
        host: &mut impl Host,
    ) {
        let (id, has_panicked) = step.finish();
        if has_panicked {
            self.fail(Fault::Panicked { rank: host.rank() }, register, host);
        }
        self.cursor.handle_finished(id);
    }

    /// If no step has finished for a whole period, sends the signature to the ranks that the task awaits. Returns
    /// how many it asked. A task that has yet to send to a lost rank fails instead, since it need not wait for a late one.
    pub(super) fn ask_if_stalled(
        &mut self,
        audit_count: u64,
        register: &mut Register,
        host: &mut impl Host,
    ) -> usize {
        if self.run.failure.is_some() || audit_count <= self.run.progressed_at_audit + 1 {
            return 0;
        }
        let mut receivers = (self.cursor.unstarted().iter().take(STEPS_AHEAD)).filter_map(|step| {
            if let &Step::Send { to, .. } = step { Some(self.job_rank(to)) } else { None }
        });
        if let Some((rank, loss)) = receivers.find_map(|rank| Some((rank, host.loss_of(rank)?))) {
            self.fail_with(Fault::Lost { rank }, loss, register, host);
            return 0;
        }
        let peers = self.cursor.awaited_peers();
        peers.iter().for_each(|&peer| {
            host.notify(self.job_rank(peer), self.run.call, Notice::Stalled(self.signature))
        });
        peers.len()
    }

    /// Fails if `peer` has made a different call.
    pub(super) fn compare(
        &mut self,
        peer: Rank,
        theirs: Signature,
        register: &mut Register,
        host: &mut impl Host,
    ) {
        if theirs != self.signature {
            self.fail(
                Fault::Differ { ranks: [host.rank(), peer], calls: [self.signature, theirs] },
                register,
                host,
            );
        }
    }

    pub(super) fn cancel_transfers_with(&self, peer: Rank, host: &mut impl Host) {
        self.posted()
            .filter(|&(step, _)| self.peer_of(step) == peer)
            .for_each(|(_, transfer)| host.cancel(transfer));
    }

    /// Lets all sends start at once if only sends are left, and fails otherwise.
    pub(super) fn close(&mut self, register: &mut Register, host: &mut impl Host) {
        if self.cursor.has_receives_left() {
            self.fail_with(Fault::Closed { rank: host.rank() }, Failure::Closed, register, host);
        } else {
            self.cursor.widen();
        }
    }

    /// Fails without telling other ranks, which learn that this one has closed.
    pub(super) fn abort(&mut self) {
        self.run.failure.get_or_insert(Failure::Closed);
    }

    pub(super) fn fail(&mut self, fault: Fault, register: &mut Register, host: &mut impl Host) {
        self.fail_with(fault, self.failure_from(fault), register, host);
    }

    /// Tells every rank that the task has yet to send to or receive from, and cancels what it can. None of that
    /// waits for a peer's application. Only a task's first failure counts.
    fn fail_with(&mut self, fault: Fault, failure: Failure, register: &mut Register, host: &mut impl Host) {
        if self.run.failure.is_some() {
            return;
        }
        self.run.failure = Some(failure);
        register.record(self.run.call, fault);
        for peer in self.cursor.remaining_peers() {
            host.notify(self.job_rank(peer), self.run.call, Notice::Abandoned(fault));
        }
        self.posted().for_each(|(_, transfer)| host.cancel(transfer));
    }

    fn posted(&self) -> impl Iterator<Item = (StepId, RequestId)> {
        self.cursor.running_ids().filter_map(|step| Some((step, self.transfers[step.index()]?)))
    }

    /// Returns whether it is over already.
    #[inline(always)]
    fn start_local_step(
        &self,
        id: StepId,
        source: Span,
        target: Span,
        operation: &Operation,
        host: &mut impl Host,
    ) -> bool {
        let (source, target) = (self.memory.at(source), self.memory.at(target));
        let performer = operation.performer(source.len());
        // SAFETY: the task's request keeps its memory until every step is over, and the cursor keeps other steps away
        // from it. A schedule reads scratch memory or an output only where it has written, or the caller has.
        unsafe {
            match performer {
                Some(by) => host.perform_unlocked(
                    Box::new(LocalStep::new(self.run.call, id, [source, target], operation.clone())),
                    by,
                ),
                None => _ = operation.apply(source, target),
            }
        }
        performer.is_none()
    }

    fn job_rank(&self, member: usize) -> Rank {
        self.run.members.as_ref().map_or(member as Rank, |members| members[member])
    }

    /// The job's rank at the other end of a send or a receive.
    fn peer_of(&self, id: StepId) -> Rank {
        self.job_rank(self.cursor.step(id).peer().expect("it is a transfer"))
    }

    /// For a transfer that did not go as planned: what to tell other ranks, and the caller.
    #[cold]
    fn find_fault(&self, id: StepId, outcome: Result<Arrival, Failure>, own_rank: Rank) -> (Fault, Failure) {
        let fault = match (outcome, *self.cursor.step(id)) {
            (Ok(arrival) | Err(Failure::Truncated(arrival)), Step::Receive { span, .. }) => {
                let Arrival { source: sender, envelope: Envelope { signature, len_bytes, .. }, .. } = arrival;
                if signature != self.signature {
                    Fault::Differ { ranks: [own_rank, sender], calls: [self.signature, signature] }
                } else {
                    Fault::Length {
                        sender,
                        sent_bytes: len_bytes,
                        receiver: own_rank,
                        expected_bytes: span.len as u64,
                    }
                }
            }
            (Ok(_), _) => unreachable!("a send that succeeds has gone as planned"),
            // A task that has not failed cancels only on hearing that the peer has finished.
            (Err(Failure::Cancelled | Failure::Discarded(_)), _) => {
                Fault::Unanswered { finished: self.peer_of(id), waiting: own_rank, call: self.signature }
            }
            (Err(failure), _) => {
                let fault = match failure {
                    Failure::PeerLost(rank, _) => Fault::Lost { rank },
                    Failure::PeerClosed(rank) => Fault::Closed { rank },
                    Failure::Closed => Fault::Closed { rank: own_rank },
                    _ => Fault::Lost { rank: own_rank },
                };
                return (fault, failure);
            }
        };
        (fault, self.failure_from(fault))
    }

    fn failure_from(&self, fault: Fault) -> Failure {
        let place = |rank| self.run.members.as_ref()?.iter().position(|&member| member == rank);
        fault.failure(|rank| place(rank).unwrap_or(rank as usize))
    }

    /// The receiver and the envelope of a message that a failed task has not delivered, if there is one.
    pub(super) fn unsent(&self) -> Option<(Rank, Envelope)> {
        self.run.failed_send.iter().chain(self.cursor.unstarted()).find_map(|step| {
            let Step::Send { to, span } = *step else { return None };
            Some((
                self.job_rank(to),
                Envelope::new(self.run.call.context, self.run.call.number, span.len as u64),
            ))
        })
    }

    /// A task that has succeeded reports its output, as if this rank had sent that to itself.
    pub(super) fn take_outcome(&mut self, own_rank: Rank) -> Result<Arrival, Failure> {
        let envelope =
            Envelope::new(self.run.call.context, self.run.call.number, self.run.output_bytes as u64);
        self.run.failure.take().map_or(Ok(Arrival::unnumbered(own_rank, envelope)), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ringway_protocol::collective::{ElementType, Pattern};

    use super::*;

    /// This takes about a second. If a step's cost grew with the number in flight, it would take an hour.
    #[test]
    fn a_widened_broadcast_of_very_many_segments_ends() {
        const SEGMENTS: usize = 300_000;
        let (pattern, element) = (Pattern::Broadcast { root: 0 }, ElementType::U8);
        let call = Call::new(pattern, 0, 3, element, [0, SEGMENTS]);
        let mut task = Task::plan(&call, &Tuning { segment_bytes: 1, ..Tuning::default() }).unwrap();
        let start = Instant::now();
        let check_time = || assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        task.cursor.widen();
        let start_send = |_| task.cursor.poll_step().expect("no send waits for another").0;
        let sends = Vec::from_iter((0..SEGMENTS).inspect(|_| check_time()).map(start_send));
        for send in sends.into_iter().rev() {
            check_time();
            task.cursor.handle_finished(send);
        }
        assert!(task.cursor.is_idle() && task.cursor.poll_step().is_none());
    }
}
