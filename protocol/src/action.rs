//! What an endpoint asks of the engine that drives it.

use std::sync::Arc;

use crate::collective::{CallId, Notice};
use crate::{Arrival, ClaimId, Class, Context, Frame, Rank, RequestId};

/// Where an endpoint writes its actions, and learns what each lane allows.
pub trait Sink {
    /// Carries out an action, at once and in order. It cannot call the endpoint.
    fn push(&mut self, action: Action);

    /// Carries out an [`Action::TransmitLast`]. Every message causes one, and a sink that has this method of its own
    /// is spared the copies of the frame into the action and out of it.
    #[inline]
    fn transmit_last(&mut self, peer: Rank, frame: &Frame, send: RequestId) {
        self.push(Action::TransmitLast(peer, *frame, send));
    }

    /// What the lane to this peer allows just now. It is also asked for this rank itself, and while the lane is
    /// being opened.
    fn limits(&self, peer: Rank) -> LaneLimits;

    /// Whether those limits make the peer wait for its turns. Every eager message asks, so a sink may have a quicker answer.
    #[inline]
    fn paces_receives(&self, peer: Rank) -> bool {
        self.limits(peer).paced_receive_bytes != u64::MAX
    }

    /// Makes a receive of the engine's own, with room for this message, unless there is no memory. It keeps the
    /// payload until its [`Action::PassOn`], as a dropped receive does.
    fn make_keeper(&mut self, _message: &Arrival) -> Option<RequestId> {
        None
    }
}

/// Collects the actions. Every lane sends up to 64 KiB eagerly and up to 16 KiB inline, and none is paced.
impl Sink for Vec<Action> {
    #[inline]
    fn push(&mut self, action: Action) {
        Vec::push(self, action);
    }

    #[inline]
    fn limits(&self, _: Rank) -> LaneLimits {
        LaneLimits {
            eager_bytes: 64 << 10,
            inline_bytes: 16 << 10,
            lone_inline_bytes: 16 << 10,
            paced_send_bytes: u64::MAX,
            paced_receive_bytes: u64::MAX,
            confirms_loans: false,
        }
    }
}

/// The lengths at which a lane changes how a message travels. They may differ from one call to the next.
#[derive(Clone, Copy, Debug)]
pub struct LaneLimits {
    /// The longest message that is sent before it is matched. A message is judged when it departs.
    pub eager_bytes: u64,
    /// A cleared payload up to this length follows a `Data` frame, instead of going in chunks.
    pub inline_bytes: u64,
    /// The same, when it is the only transfer to that peer.
    pub lone_inline_bytes: u64,
    /// An eager message at least this long first asks for a turn, with `Want`. `u64::MAX` means never.
    pub paced_send_bytes: u64,
    /// A `Want`, or the rest of a transfer, at least this long waits for the lane to give it a turn. `u64::MAX`
    /// means never.
    pub paced_receive_bytes: u64,
    /// The lane itself shows a receiver that lent pages were read before their send ended, so no `Confirm` is sent.
    pub confirms_loans: bool,
}

/// What a paced lane lets a peer send next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Turn {
    /// The peer's next eager message of this class.
    Eager(Rank, Class),
    /// The next piece of a matched transfer, which is named by the peer's send.
    Transfer(Rank, RequestId),
}

impl Turn {
    /// The rank that would send.
    pub fn peer(self) -> Rank {
        let (Turn::Eager(peer, _) | Turn::Transfer(peer, _)) = self;
        peer
    }
}

/// A step of matching, for traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    /// The latest envelope from this rank went to this request.
    Direct(Rank, RequestId),
    /// The latest envelope from this rank became the unexpected message of this index.
    Kept(Rank, usize),
    /// The unexpected message of this index went to this request.
    Taken(usize, RequestId),
}

/// One thing for the engine to do. Actions must be carried out in the order given.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Open the lane to this peer.
    Connect(Rank),
    /// Queue a frame that has no payload on the peer's lane.
    Transmit(Rank, Frame),
    /// Queue a send's last frame, with whatever payload it declares taken from the send's buffer.
    /// The send succeeds once the lane has taken all of it, and fails if the lane breaks first.
    TransmitLast(Rank, Frame, RequestId),
    /// `poll_chunk` has chunks of this send for the peer.
    Stream(Rank, RequestId),
    /// The peer wants to send this many bytes. Call `give_turn` once it may send some or all of them.
    AwaitTurn(Turn, u64),
    /// The bytes of this turn have come, if it was ever given.
    TurnEnded(Turn),
    /// The peer's end of the lane has passed this word to `tell_lane`.
    LaneWord(Rank, u8),
    /// A step of matching. It comes before the actions that the match causes.
    Matching(Matching),
    /// Both sides have said `Closed`: end the lane once it is flushed.
    HangUp(Rank),
    /// Drop the peer's lane now. The frames and chunks that were still on their way fail with this.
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
    /// A request from any source is about to fail with bad news of a member. Only one request in a context gets each
    /// piece of news, so if nobody sees this failure, give it back with `notify_group`.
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
    /// The reducer that this member gave to a collective panicked.
    ReducerPanicked(Rank),
    /// This endpoint closed.
    Closed,
}

/// A peer broke the protocol in this way. Its lane must end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it broke the protocol: {0}")]
pub struct Violation(pub &'static str);

/// Shorthand for two actions that many places push. They are not inlined, so that the engine's code for them is
/// compiled once.
pub(crate) trait SinkExt: Sink {
    #[inline(never)]
    fn transmit(&mut self, peer: Rank, frame: Frame) {
        self.push(Action::Transmit(peer, frame));
    }

    #[inline(never)]
    fn fail(&mut self, request: RequestId, failure: Failure) {
        self.push(Action::Failed(request, failure));
    }
}

impl<S: Sink> SinkExt for S {}
