//! One collective on this rank: its schedule, its memory, and what it makes of each message.

use std::collections::TryReserveError;
use std::sync::Arc;

use ringway_protocol::collective::{
    self as schedule, Call, CallId, Cursor, ElementType, Fault, Op, Schedule, Signature, Span, Step, StepId,
};
use ringway_protocol::{Arrival, Context, Envelope, Failure, Map, Rank, RequestId};
use ringway_transport::Region;

use super::LocalStep;
use crate::runtime::state::LOCKED_COPY_BYTES;

pub(crate) struct Task {
    pub(super) context: Context,
    pub(super) signature: Signature,
    pub(super) cursor: Cursor,
    /// The sends and receives that are posted.
    pub(super) transfers: Map<RequestId, StepId>,
    /// Once there is one, no more steps start.
    pub(super) failure: Option<Failure>,
    /// The first of its sends to have failed.
    pub(super) failed_send: Option<Step>,
    /// Whether a step has just finished, and how many audits there had been when one last did.
    pub(super) has_moved: bool,
    pub(super) moved_at_audit: u64,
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
            context,
            signature: call.signature(),
            transfers: Map::default(),
            failure: None,
            failed_send: None,
            has_moved: true,
            moved_at_audit: 0,
            members,
            reduction: call.pattern.op().and_then(|op| Some((op, call.element.reduced_as(op)?))),
            input,
            output,
            scratch: Region::new(allocation.as_mut_ptr(), schedule.scratch_bytes()),
            _allocation: allocation,
            cursor: Cursor::new(schedule),
        }))
    }

    pub(in crate::runtime) fn longest_buffer(&self) -> Region {
        std::cmp::max_by_key(self.input, self.output, |memory| memory.len())
    }

    /// Whether freeing it may take a system call.
    pub(super) fn has_large_scratch(&self) -> bool {
        self.scratch.len() as u64 > LOCKED_COPY_BYTES
    }

    pub(super) fn job_rank(&self, member: usize) -> Rank {
        self.members.as_ref().map_or(member as Rank, |members| members[member])
    }

    /// The job's rank at the other end of a send or a receive.
    pub(super) fn peer_of(&self, id: StepId) -> Rank {
        self.job_rank(self.cursor.step(id).peer().expect("it is a transfer"))
    }

    pub(super) fn memory(&self, span: Span) -> Region {
        let whole = match span.region {
            schedule::Region::Input => self.input,
            schedule::Region::Output => self.output,
            schedule::Region::Scratch => self.scratch,
        };
        whole.after(span.start).first(span.len)
    }

    pub(super) fn local_step(&self, call: CallId, id: StepId, step: Step) -> LocalStep {
        let (source, target, reduction) = match step {
            Step::Copy { source, target } => (source, target, None),
            Step::Combine { source, target } => (source, target, self.reduction),
            _ => unreachable!("{step:?} is not local"),
        };
        LocalStep { call, id, source: self.memory(source), target: self.memory(target), reduction }
    }

    pub(super) fn take_transfer(&mut self, transfer: RequestId) -> StepId {
        self.transfers.remove(&transfer).expect("the task posted it")
    }

    pub(super) fn finish(&mut self, id: StepId) {
        self.has_moved = true;
        self.cursor.handle_finished(id);
    }

    /// If a transfer did not go as planned, gives what to tell other ranks and the caller.
    pub(super) fn find_fault(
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

    pub(super) fn failure_from(&self, fault: Fault) -> Failure {
        let place = |rank| self.members.as_ref()?.iter().position(|&member| member == rank);
        fault.failure(|rank| place(rank).unwrap_or(rank as usize))
    }

    /// The receiver and the envelope of a message that a failed task has not delivered, if there is one.
    pub(super) fn unsent(&self, call: CallId) -> Option<(Rank, Envelope)> {
        self.failed_send.iter().chain(self.cursor.unstarted()).find_map(|step| {
            let Step::Send { to, span } = *step else { return None };
            Some((self.job_rank(to), Envelope::new(call.context, call.number, span.len as u64)))
        })
    }

    /// The outcome of a task that has succeeded: its output, as if this rank had sent that to itself.
    pub(super) fn summary(&self, call: CallId, own_rank: Rank) -> Arrival {
        let envelope = Envelope::new(call.context, call.number, self.output.len() as u64);
        Arrival::unnumbered(own_rank, envelope)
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
            let id = task.take_transfer(transfer);
            task.finish(id);
        }
        assert!(task.cursor.is_idle() && task.cursor.poll_step().is_none());
    }
}
