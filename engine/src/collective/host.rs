//! All that collectives need from the engine that runs them.

use ringway_protocol::collective::{CallId, Notice, StepId};
use ringway_protocol::{Arrival, Context, Envelope, Failure, Pattern, Rank, RequestId};
use ringway_transport::Region;

use super::LocalStep;

/// The engine, under its lock. No method may call back into [`Collectives`](super::Collectives).
pub(crate) trait Host {
    /// This rank's number in the job.
    fn rank(&self) -> Rank;

    fn is_closing(&self) -> bool;

    /// Whether [`drop_context`](Self::drop_context) has been called for this context.
    fn is_dropped(&self, context: Context) -> bool;

    /// Why this peer is lost, if it is.
    fn loss_of(&self, peer: Rank) -> Option<Failure>;

    /// Posts a send, which should leave at once since steps on other ranks wait for it. Gives `None` if it has succeeded
    /// already. Otherwise its end comes back through `handle_transfer_done`, never during this call.
    ///
    /// # Safety
    /// The memory must stay readable, and unchanged, until then.
    unsafe fn send(
        &mut self,
        step: (CallId, StepId),
        peer: Rank,
        envelope: Envelope,
        memory: Region,
    ) -> Option<RequestId>;

    /// Posts a receive. Its end comes back through `handle_transfer_done`, never during this call.
    ///
    /// # Safety
    /// The memory must stay writable, and otherwise unused, until then.
    unsafe fn receive(&mut self, step: (CallId, StepId), pattern: Pattern, memory: Region) -> RequestId;

    /// Tries to take back a send or a receive. Its end is reported either way.
    fn cancel(&mut self, transfer: RequestId);

    fn notify(&mut self, peer: Rank, call: CallId, notice: Notice);

    /// Ends the request that stands for a whole collective. `unsent` is a message that a failed one has not delivered.
    fn finish(
        &mut self,
        request: RequestId,
        outcome: Result<Arrival, Failure>,
        unsent: Option<(Rank, Envelope)>,
    );

    /// Has `step.perform()` called with the lock free, and then `handle_local_step_done`. The latter must happen even if the
    /// engine stops, though the step of a collective that has been aborted need not be performed.
    fn perform_unlocked(&mut self, step: Box<LocalStep>, by: Performer);

    fn drop_unlocked(&mut self, value: Box<dyn Send>);

    /// Has `audit` called after each [`AUDIT_PERIOD`](super::AUDIT_PERIOD), until it returns false.
    fn start_audits(&mut self);

    /// No collective runs in this context, and no more will begin.
    fn drop_context(&mut self, context: Context);

    /// A collective has ended in this context, and may have left messages that nothing will receive.
    fn note_activity(&mut self, context: Context);

    /// Frees the unexpected messages of the calls that are over on this rank.
    fn discard_stale(&mut self, is_over: impl Fn(CallId) -> bool);
}

/// The thread that is to perform a local step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Performer {
    /// The one that holds the lock now, once it has released it.
    ThisThread,
    ProgressThread,
    /// Any application thread that waits or tests. It is for a reducer that the caller supplied.
    Caller,
}
