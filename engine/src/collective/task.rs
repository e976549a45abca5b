//! One collective on this rank: its schedule, its memory, and what it makes of each message.

use std::collections::TryReserveError;
use std::sync::Arc;

use ringway_protocol::collective::{
    self as schedule, Call, CallId, Cursor, ElementType, Fault, Notice, Op, Register, Schedule, Signature,
    Span, Step, StepId,
};
use ringway_protocol::{Arrival, Context, Envelope, Failure, Map, Pattern, Rank, RequestId, Subject};
use ringway_transport::Region;

use super::{Host, LocalStep, Performer};

/// A longer local step runs with the engine's lock free.
const LOCKED_STEP_BYTES: usize = 16 << 10;

/// A longer local step goes to a progress thread, so that starting a collective never takes long. For a
/// shorter one, waking that thread would cost as much as the step.
const THIS_THREAD_STEP_BYTES: usize = 128 << 10;

pub(crate) struct Task {
    /// Its number is given when the task begins.
    call: CallId,
    signature: Signature,
    cursor: Cursor,
    /// The sends and receives that are posted.
    transfers: Map<RequestId, StepId>,
    /// Once there is one, no more steps start.
    failure: Option<Failure>,
    /// The first of its sends to have failed.
    failed_send: Option<Step>,
    /// How many audits there had been when a step last finished.
    progressed_at_audit: u64,
    /// Each member's rank in the job, unless that is its rank here.
    members: Option<Arc<[Rank]>>,
    reduction: Option<(Op, ElementType)>,
    input: Region,
    output: Region,
    scratch: Region,
    /// Owns `scratch`, as spare capacity: zeroing it would cost a pass over memory for nothing.
    _allocation: Vec<u8>,
}

impl Task {
    /// `schedule` is the plan of `call`, whose buffers are the last two. They must not overlap.
    pub(crate) fn new(
        call: &Call<'_>,
        schedule: Schedule,
        context: Context,
        members: Option<Arc<[Rank]>>,
        [input, output]: [Region; 2],
    ) -> Result<Box<Task>, TryReserveError> {
        let mut allocation = Vec::new();
        allocation.try_reserve_exact(schedule.scratch_bytes())?;
        Ok(Box::new(Task {
            call: CallId { context, number: 0 },
            signature: call.signature(),
            transfers: Map::default(),
            failure: None,
            failed_send: None,
            progressed_at_audit: 0,
            members,
            reduction: call.pattern.op().and_then(|op| Some((op, call.element.reduced_as(op)?))),
            input,
            output,
            scratch: Region::new(allocation.as_mut_ptr(), schedule.scratch_bytes()),
            _allocation: allocation,
            cursor: Cursor::new(schedule),
        }))
    }

    pub(crate) fn longest_buffer(&self) -> Region {
        std::cmp::max_by_key(self.input, self.output, |memory| memory.len())
    }

    /// Whether freeing it may take a system call.
    pub(super) fn has_large_scratch(&self) -> bool {
        self.scratch.len() > LOCKED_STEP_BYTES
    }

    pub(super) fn context(&self) -> Context {
        self.call.context
    }

    pub(super) fn begin(&mut self, call: CallId, audit_count: u64) {
        self.call = call;
        self.note_progress(audit_count);
    }

    pub(super) fn note_progress(&mut self, audit_count: u64) {
        self.progressed_at_audit = audit_count;
    }

    /// Starts every step that may start.
    pub(super) fn advance(&mut self, host: &mut impl Host) {
        while self.failure.is_none()
            && let Some((id, step)) = self.cursor.poll_step()
        {
            let CallId { context, number: tag } = self.call;
            let transfer = match step {
                Step::Send { to, span } => {
                    let envelope =
                        Envelope { context, tag, len_bytes: span.len as u64, signature: self.signature };
                    // SAFETY: the task's request keeps its memory, and is not done before this send. The cursor lets no
                    // other step write what this one reads.
                    unsafe { host.send(self.call, self.job_rank(to), envelope, self.memory(span)) }
                }
                Step::Receive { from, span } => {
                    let subject = Subject { context, tag: Some(tag) };
                    let pattern = Pattern { source: Some(self.job_rank(from)), subject };
                    // SAFETY: as for a send. The cursor lets no other step use what this one writes.
                    unsafe { host.receive(self.call, pattern, self.memory(span)) }
                }
                _ => {
                    self.start_local_step(self.local_step(id, step), host);
                    continue;
                }
            };
            self.transfers.insert(transfer, id);
        }
    }

    /// Holds after [`advance`](Self::advance). Even after a failure, the buffers are in use until every step that has
    /// started is over.
    pub(super) fn is_over(&self) -> bool {
        self.cursor.is_idle()
    }

    pub(super) fn handle_transfer_done(
        &mut self,
        transfer: RequestId,
        outcome: Result<Arrival, Failure>,
        register: &mut Register,
        host: &mut impl Host,
    ) {
        let id = self.transfers.remove(&transfer).expect("the task posted it");
        if let (Err(_), send @ Step::Send { .. }) = (&outcome, self.cursor.step(id)) {
            self.failed_send.get_or_insert(send);
        }
        if let Some((fault, failure)) = self.find_fault(id, outcome, host.rank()) {
            self.fail_with(fault, failure, register, host);
        }
        self.cursor.handle_finished(id);
    }

    pub(super) fn handle_local_step_done(&mut self, step: &LocalStep) {
        self.cursor.handle_finished(step.id);
    }

    /// If no step has finished for a whole period, sends the signature to the ranks that the task awaits. Returns
    /// how many it asked.
    pub(super) fn ask_if_stalled(&self, audit_count: u64, host: &mut impl Host) -> usize {
        if self.failure.is_some() || audit_count <= self.progressed_at_audit + 1 {
            return 0;
        }
        let peers = self.cursor.awaited_peers();
        peers
            .iter()
            .for_each(|&peer| host.notify(self.job_rank(peer), self.call, Notice::Stalled(self.signature)));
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
        let with_peer = self.transfers.iter().filter(|&(_, &step)| self.peer_of(step) == peer);
        with_peer.for_each(|(&transfer, _)| host.cancel(transfer));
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
        self.failure.get_or_insert(Failure::Closed);
    }

    pub(super) fn fail(&mut self, fault: Fault, register: &mut Register, host: &mut impl Host) {
        self.fail_with(fault, self.failure_from(fault), register, host);
    }

    /// Tells every rank that the task has yet to send to or receive from, and cancels what it can. None of that
    /// waits for a peer's application. Only a task's first failure counts.
    fn fail_with(&mut self, fault: Fault, failure: Failure, register: &mut Register, host: &mut impl Host) {
        if self.failure.is_some() {
            return;
        }
        self.failure = Some(failure);
        register.record(self.call, fault);
        for peer in self.cursor.remaining_peers() {
            host.notify(self.job_rank(peer), self.call, Notice::Abandoned(fault));
        }
        self.transfers.keys().for_each(|&transfer| host.cancel(transfer));
    }

    fn start_local_step(&mut self, mut step: LocalStep, host: &mut impl Host) {
        if step.len_bytes() <= LOCKED_STEP_BYTES {
            step.perform();
            self.cursor.handle_finished(step.id);
        } else if step.len_bytes() <= THIS_THREAD_STEP_BYTES {
            host.perform_unlocked(Box::new(step), Performer::ThisThread);
        } else {
            host.perform_unlocked(Box::new(step), Performer::ProgressThread);
        }
    }

    fn job_rank(&self, member: usize) -> Rank {
        self.members.as_ref().map_or(member as Rank, |members| members[member])
    }

    /// The job's rank at the other end of a send or a receive.
    fn peer_of(&self, id: StepId) -> Rank {
        self.job_rank(self.cursor.step(id).peer().expect("it is a transfer"))
    }

    fn memory(&self, span: Span) -> Region {
        let whole = match span.region {
            schedule::Region::Input => self.input,
            schedule::Region::Output => self.output,
            schedule::Region::Scratch => self.scratch,
        };
        whole.after(span.start).first(span.len)
    }

    fn local_step(&self, id: StepId, step: Step) -> LocalStep {
        let (source, target, reduction) = match step {
            Step::Copy { source, target } => (source, target, None),
            Step::Combine { source, target } => (source, target, self.reduction),
            _ => unreachable!("{step:?} is not local"),
        };
        LocalStep { call: self.call, id, source: self.memory(source), target: self.memory(target), reduction }
    }

    /// If a transfer did not go as planned, gives what to tell other ranks and the caller.
    fn find_fault(
        &self,
        id: StepId,
        outcome: Result<Arrival, Failure>,
        own_rank: Rank,
    ) -> Option<(Fault, Failure)> {
        let fault = match (outcome, self.cursor.step(id)) {
            (Ok(arrival) | Err(Failure::Truncated(arrival)), Step::Receive { span, .. }) => {
                let Arrival { source: sender, envelope: Envelope { signature, len_bytes, .. }, .. } = arrival;
                if signature != self.signature {
                    Fault::Differ { ranks: [own_rank, sender], calls: [self.signature, signature] }
                } else if len_bytes != span.len as u64 {
                    Fault::Length {
                        sender,
                        sent_bytes: len_bytes,
                        receiver: own_rank,
                        expected_bytes: span.len as u64,
                    }
                } else {
                    return None;
                }
            }
            (Ok(_), _) => return None,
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
                return Some((fault, failure));
            }
        };
        Some((fault, self.failure_from(fault)))
    }

    fn failure_from(&self, fault: Fault) -> Failure {
        let place = |rank| self.members.as_ref()?.iter().position(|&member| member == rank);
        fault.failure(|rank| place(rank).unwrap_or(rank as usize))
    }

    /// The receiver and the envelope of a message that a failed task has not delivered, if there is one.
    pub(super) fn unsent(&self) -> Option<(Rank, Envelope)> {
        self.failed_send.iter().chain(self.cursor.unstarted()).find_map(|step| {
            let Step::Send { to, span } = *step else { return None };
            Some((self.job_rank(to), Envelope::new(self.call.context, self.call.number, span.len as u64)))
        })
    }

    /// A task that has succeeded reports its output, as if this rank had sent that to itself.
    pub(super) fn take_outcome(&mut self, own_rank: Rank) -> Result<Arrival, Failure> {
        let envelope = Envelope::new(self.call.context, self.call.number, self.output.len() as u64);
        self.failure.take().map_or(Ok(Arrival::unnumbered(own_rank, envelope)), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ringway_protocol::collective::{Pattern, Tuning};

    use super::*;

    /// This takes about a second. If a step's cost grew with the number in flight, it would take an hour.
    #[test]
    fn a_widened_broadcast_of_very_many_segments_ends() {
        const SEGMENTS: usize = 300_000;
        let (pattern, element) = (Pattern::Broadcast { root: 0 }, ElementType::U8);
        let call = Call { pattern, rank: 0, size: 3, element, input_bytes: 0, output_bytes: SEGMENTS };
        let schedule = call.plan(&Tuning { segment_bytes: 1, ..Tuning::default() }).unwrap();
        let mut task = Task::new(&call, schedule, Context::WORLD, None, [Region::EMPTY; 2]).unwrap();
        let start = Instant::now();
        let transfers = (0..SEGMENTS as u64).map(RequestId);
        let transfers = transfers.inspect(|_| assert!(start.elapsed() < Duration::from_secs(60), "it hangs"));
        task.cursor.widen();
        for transfer in transfers.clone() {
            let (id, _) = task.cursor.poll_step().expect("no send waits for another");
            task.transfers.insert(transfer, id);
        }
        for transfer in transfers.rev() {
            task.cursor.handle_finished(task.transfers.remove(&transfer).unwrap());
        }
        assert!(task.cursor.is_idle() && task.cursor.poll_step().is_none());
    }
}
