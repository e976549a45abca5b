//! What an endpoint asks of the engine that drives it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::collective::{CallId, Notice};
use crate::{Arrival, ClaimId, Context, Frame, Rank, RequestId};

/// One thing for the engine to do. Actions must be carried out in the order given.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Open the control lane to this peer.
    Connect(Rank),
    /// Queue a frame that has no payload on the peer's control lane.
    Transmit(Rank, Frame),
    /// Queue a send's last frame, with whatever payload it declares taken from the send's buffer.
    /// The send succeeds once the kernel has it, and fails if the lane breaks first.
    TransmitLast(Rank, Frame, RequestId),
    /// `poll_chunk` has work from this send for the peer's bulk lanes.
    Stream(Rank, RequestId),
    /// Start calling `handle_pace_tick`.
    StartPaceTicks,
    /// Both sides have said their last word: end the control lane once it is flushed.
    HangUp(Rank),
    /// Drop every lane of the peer now. What was still on its way fails with this.
    Disconnect(Rank, Failure),
    /// Copy a buffered payload into a receive's buffer. The receive then succeeds.
    Deliver(RequestId, Arrival, Vec<u8>),
    /// Copy a message that this rank sent to itself. Both requests then succeed.
    CopyLocal {
        /// The request to copy from.
        send: RequestId,
        /// The request to copy to.
        receive: RequestId,
        /// The message.
        arrival: Arrival,
    },
    /// A receive has matched this message, whose payload is still to come.
    Matched(RequestId, Arrival),
    /// Once this dropped receive has its message, copy that to another receive, if one is given, which then ends
    /// as the dropped one did. Either way the dropped one's buffer is no longer needed after that.
    PassOn(RequestId, Option<(RequestId, Arrival)>),
    /// A matched probe has taken a message out of matching.
    Claimed(RequestId, Arrival, ClaimId),
    /// A receive or a probe has succeeded.
    Received(RequestId, Arrival),
    /// A send has succeeded.
    Sent(RequestId),
    /// The send has succeeded too, but its receiver discarded the message without asking for the payload.
    Skipped(RequestId),
    /// A send's message was thrown away unmatched, since its receiver has dropped the communicator.
    Discarded(RequestId),
    /// A request from any source is about to fail with bad news that its context is told only once.
    TookNotice(RequestId, Context),
    /// A request has failed.
    Failed(RequestId, Failure),
    /// The peer has news of a collective.
    Notified(Rank, CallId, Notice),
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The peer went away without closing, for this reason.
    PeerLost(Rank, Arc<str>),
    /// The peer closed.
    PeerClosed(Rank),
    /// The send needed a match, and the peer has dropped its communicator.
    Discarded(Rank),
    /// No lane to the peer could be made for lack of some resource. A later request tries again.
    NoLane(Rank, Arc<str>),
    /// The receive takes any source, and every other rank is gone.
    NoPeers,
    /// This message was longer than the receive's buffer.
    Truncated(Arrival),
    /// The engine could not allocate a buffer for this message.
    NoMemory(Arrival),
    /// The request was cancelled.
    Cancelled,
    /// The members of a collective disagree in this way.
    Mismatch(Arc<str>),
    /// This endpoint closed.
    Closed,
}

/// A peer broke the protocol in this way. Its lanes must end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it broke the protocol: {0}")]
pub struct Violation(pub &'static str);

/// The actions that the engine has not taken yet.
#[derive(Debug, Default)]
pub(crate) struct Actions(VecDeque<Action>);

impl Actions {
    pub(crate) fn push(&mut self, action: Action) {
        self.0.push_back(action);
    }

    pub(crate) fn transmit(&mut self, peer: Rank, frame: Frame) {
        self.push(Action::Transmit(peer, frame));
    }

    pub(crate) fn fail(&mut self, request: RequestId, failure: Failure) {
        self.push(Action::Failed(request, failure));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Action> {
        self.0.pop_front()
    }
}
