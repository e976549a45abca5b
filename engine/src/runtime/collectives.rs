//! Lets the executor of collectives post through the state.

use ringway_protocol::collective::{CallId, Notice};
use ringway_protocol::{Arrival, Context, Envelope, Failure, Pattern, Rank, RequestId};
use ringway_transport::Region;

use super::mail::{FIRST_THREAD, Order};
use super::requests::Role;
use super::{Chore, Core, Posting, State};
use crate::collective::{Collectives, Host, LocalStep, Performer};

impl State {
    pub(crate) fn with_collectives<T>(
        &mut self,
        change: impl FnOnce(&mut Collectives, &mut State) -> T,
    ) -> T {
        let mut collectives = self.collectives.take().expect("the host does not call back");
        let result = change(&mut collectives, self);
        self.collectives = Some(collectives);
        result
    }

    pub(super) fn handle_transfer_done(&mut self, call: CallId, transfer: RequestId) {
        let outcome = self.requests.take(transfer).expect("it is done").outcome.map_err(|failure| *failure);
        self.with_collectives(|all, host| all.handle_transfer_done(call, transfer, outcome, host));
    }

    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn submit_step(&mut self, call: CallId, posting: Posting) -> RequestId {
        // SAFETY: the caller vouches for the memory.
        let transfer = unsafe { self.submit(posting) };
        self.requests.report_to_collective(transfer, call);
        transfer
    }
}

impl Core {
    pub(super) fn compute(&self, mut step: Box<LocalStep>) {
        step.perform();
        self.with(|state| state.with_collectives(|all, host| all.handle_local_step_done(step, host)));
    }
}

impl Host for State {
    fn rank(&self) -> Rank {
        self.endpoint.rank()
    }

    fn is_closing(&self) -> bool {
        self.endpoint.is_closing()
    }

    fn is_dropped(&self, context: Context) -> bool {
        self.endpoint.is_dropped(context)
    }

    unsafe fn send(&mut self, call: CallId, peer: Rank, envelope: Envelope, memory: Region) -> RequestId {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.submit_step(call, Posting::Send { peer, envelope, synchronous: false, memory }) }
    }

    unsafe fn receive(&mut self, call: CallId, pattern: Pattern, memory: Region) -> RequestId {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.submit_step(call, Posting::Receive(pattern, memory)) }
    }

    fn cancel(&mut self, transfer: RequestId) {
        State::cancel(self, transfer);
    }

    fn notify(&mut self, peer: Rank, call: CallId, notice: Notice) {
        self.endpoint.notify(peer, call, notice);
    }

    fn finish(
        &mut self,
        request: RequestId,
        outcome: Result<Arrival, Failure>,
        unsent: Option<(Rank, Envelope)>,
    ) {
        if let Some((dest, envelope)) = unsent {
            let slot = self.requests.slot(request);
            (slot.role, slot.message.envelope) = (Role::Unsent(dest), envelope);
        }
        self.requests.conclude(request, outcome, &mut self.chores);
    }

    fn perform_unlocked(&mut self, step: Box<LocalStep>, by: Performer) {
        match by {
            // The first thread has the most else to do.
            Performer::ProgressThread => self.order(self.mail.len() - 1, Order::Compute(step)),
            _ => self.chores.push(Chore::Compute(step)),
        }
    }

    fn drop_unlocked(&mut self, value: Box<dyn Send>) {
        self.chores.push(Chore::Drop(value));
    }

    fn start_audits(&mut self) {
        self.order(FIRST_THREAD, Order::StartAudits);
    }

    fn drop_context(&mut self, context: Context) {
        self.endpoint.drop_context(context);
    }

    fn note_activity(&mut self, context: Context) {
        self.endpoint.note_collective_activity(context);
    }

    fn discard_stale(&mut self, is_over: impl Fn(CallId) -> bool) {
        self.endpoint.discard_stale(is_over);
    }
}
