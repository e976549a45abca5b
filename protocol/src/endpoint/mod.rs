//! One rank's protocol state, as the engine sees it. Each method passes one event to the part that it concerns.

#[cfg(test)]
mod tests;

use crate::action::SinkExt;
use crate::budget::Budget;
use crate::collective::{CallId, Notice};
use crate::matcher::{Matcher, PostingId};
use crate::membership::{Links, Membership};
use crate::peers::{CloseProgress, Peer, Peers, PendingSend};
use crate::{
    Action, Admission, Arrival, Chunk, ClaimId, Class, Contact, Context, Depth, DialFailure, Envelope,
    Failure, Frame, Intent, Pattern, Rank, RequestId, Sink, Stall, Turn, Violation,
};

/// One rank's protocol state. The engine feeds it requests, frames and ticks, and it writes what must be done to a
/// [`Sink`].
pub struct Endpoint {
    peers: Peers,
    matcher: Matcher,
    budget: Budget,
    membership: Membership,
}

/// Finds a request again, to cancel it. It may outlive the request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket(Place);

#[derive(Clone, Copy, Debug, Default)]
enum Place {
    #[default]
    Nowhere,
    Posted(PostingId),
    /// `held` is its index in the backlog, if it could not depart at once.
    Send {
        peer: Rank,
        class: Class,
        held: Option<u32>,
    },
}

/// Where the payload that follows a frame belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// In this receive's buffer, which has room. The receive succeeds once the payload is there, and fails
    /// if the lane breaks first.
    Request(RequestId, Arrival),
    /// In a new buffer, for [`Endpoint::handle_buffered`]. The budget covers it.
    Buffer(Arrival),
    /// Nowhere: skip it.
    Discard,
}

/// How far a send has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendProgress {
    /// It has not left, for lack of credit or of a lane.
    Held,
    /// It is announced, and the receiver has not matched it.
    Unmatched,
    /// Nothing is left but to move its bytes.
    Moving,
}

/// # Requests
impl Endpoint {
    /// The endpoint of `rank` in a job of `size`. The budget bounds its unexpected messages, over all peers.
    pub fn new(rank: Rank, size: u32, memory_budget_bytes: u64) -> Endpoint {
        assert!(rank < size, "rank {rank} is outside a job of {size}");
        Endpoint {
            peers: Peers::new(rank, size),
            matcher: Matcher::new(size),
            budget: Budget::new(memory_budget_bytes, size),
            membership: Membership::new(rank, size),
        }
    }

    /// Posts a send. A `synchronous` one succeeds only once it is matched.
    ///
    /// `copy` gives the payload, and is called only to buffer a message to this rank itself.
    #[inline(always)]
    pub fn send(
        &mut self,
        request: RequestId,
        peer: Rank,
        envelope: Envelope,
        synchronous: bool,
        copy: impl FnOnce() -> Vec<u8>,
        sink: &mut impl Sink,
    ) -> Ticket {
        let send = PendingSend { request, envelope, synchronous };
        let mut held = None;
        if self.membership.is_closing() {
            sink.fail(request, Failure::Closed);
        } else if peer == self.rank() {
            self.matcher.send_local(send, copy, &mut self.peers, &mut self.budget, sink);
        } else {
            match self.peers.destination(peer, sink) {
                Ok(peer) => held = peer.send(send, &mut self.budget, sink),
                Err(failure) => sink.fail(request, failure),
            }
        }
        Ticket(Place::Send { peer, class: envelope.context.class(), held })
    }

    /// Posts a receive or a probe.
    #[inline(always)]
    pub fn receive(
        &mut self,
        request: RequestId,
        pattern: Pattern,
        intent: Intent,
        sink: &mut impl Sink,
    ) -> Ticket {
        let posted = self.matcher.receive(request, pattern, intent, &mut self.peers, &mut self.budget, sink);
        Ticket(posted.map_or(Place::Nowhere, Place::Posted))
    }

    /// The message that a receive with this pattern would take now, if one is known.
    pub fn try_probe(&mut self, pattern: Pattern, sink: &mut impl Sink) -> Result<Option<Arrival>, Failure> {
        self.matcher.try_probe(pattern, &mut self.peers, &mut self.budget, sink)
    }

    /// Receives a claimed message into a request's buffer of so many bytes, or else discards it.
    pub fn receive_claimed(&mut self, claim: ClaimId, into: Option<(RequestId, u64)>, sink: &mut impl Sink) {
        self.matcher.receive_claimed(claim, into, &mut self.peers, &mut self.budget, sink);
    }

    /// The receive that has the payload of a claimed message, if one does.
    pub fn keeper(&self, claim: &ClaimId) -> Option<RequestId> {
        self.matcher.keeper(claim)
    }

    /// Gives a claimed message to the next request that it fits, as if it had never been claimed.
    pub fn unclaim(&mut self, claim: ClaimId, sink: &mut impl Sink) {
        self.matcher.unclaim(claim, &mut self.peers, &mut self.budget, sink);
    }

    /// The same for the message of a receive that was dropped, and that has not failed. One
    /// [`Action::PassOn`] follows, now or later, and until then the receive's buffer must stay.
    pub fn pass_on(&mut self, dropped: RequestId, arrival: Arrival, sink: &mut impl Sink) {
        self.matcher.pass_on(dropped, arrival, &mut self.peers, &mut self.budget, sink);
    }

    /// Cancels a receive or probe that is still unmatched. Sends are left alone.
    pub fn withdraw(&mut self, request: RequestId, ticket: Ticket, sink: &mut impl Sink) {
        if let Place::Posted(id) = ticket.0 {
            self.matcher.withdraw(request, id, &mut self.peers, sink);
        }
    }

    /// Tries to end a request early. Its outcome comes as an action, now or later, and says whether that worked.
    pub fn cancel(&mut self, request: RequestId, ticket: Ticket, sink: &mut impl Sink) {
        let Place::Send { peer, class, held } = ticket.0 else { return self.withdraw(request, ticket, sink) };
        if peer == self.rank() {
            self.matcher.revoke(peer, request, &mut self.peers, &mut self.budget, sink);
        } else if let Some(linked) = self.peers.linked_mut(peer) {
            linked.cancel_send(request, class, held, &mut self.budget, sink);
            self.advance_close(peer, sink);
        }
    }
}

/// # Frames and chunks
impl Endpoint {
    /// Handles a frame from the peer's lane. After a violation, call `handle_broken`.
    #[inline(always)]
    pub fn handle_frame(
        &mut self,
        peer: Rank,
        frame: Frame,
        sink: &mut impl Sink,
    ) -> Result<Landing, Violation> {
        match frame {
            Frame::Eager { envelope } => {
                if !self.heeds(peer)? || self.membership.is_closing() {
                    return Ok(Landing::Discard);
                }
                self.matcher.handle_eager(peer, envelope, &mut self.peers, &mut self.budget, sink)
            }
            // The call gets a copy. If it took the address of the frame itself, that could not stay in registers.
            _ => Ok(match self.handle_other_frame(peer, &{ frame }, sink)? {
                Some((request, arrival)) => Landing::Request(request, arrival),
                None => Landing::Discard,
            }),
        }
    }

    /// Takes the whole payload of a [`Landing::Buffer`], before the next frame of its lane.
    pub fn handle_buffered(&mut self, arrival: Arrival, payload: Vec<u8>, sink: &mut impl Sink) {
        self.matcher.handle_buffered(arrival, payload, &mut self.peers, &mut self.budget, sink);
    }

    /// A message that had been matched will never be whole. Forgets those that its sender sent after it in that
    /// context, so that no receive gets one of them in its place.
    pub fn handle_gap(&mut self, gap: &Arrival, sink: &mut impl Sink) {
        self.matcher.handle_gap(gap, &mut self.peers, &mut self.budget, sink);
    }

    /// The longest chunk that [`poll_chunk`](Self::poll_chunk) could give next. It is marked as lent if it may be.
    pub fn next_chunk(&self, peer: Rank) -> Option<Chunk> {
        self.peers.linked(peer)?.sender().outgoing().next_chunk()
    }

    /// The next chunk to send to `peer`. If its pages may be lent, `lend` says whether they will be.
    pub fn poll_chunk(
        &mut self,
        peer: Rank,
        max_bytes: u32,
        lend: impl FnOnce(&Chunk) -> bool,
    ) -> Option<Chunk> {
        self.peers.linked_mut(peer)?.sender_mut().outgoing_mut().poll_chunk(max_bytes, lend)
    }

    /// Whether `poll_chunk` has anything for the peer.
    pub fn has_chunks(&self, peer: Rank) -> bool {
        self.peers.linked(peer).is_some_and(|peer| peer.sender().outgoing().has_chunks())
    }

    /// Chunks cannot be sent to the peer, so each transfer that has not begun follows a `Data` frame instead.
    pub fn send_inline(&mut self, peer: Rank, sink: &mut impl Sink) {
        if let Some(linked) = self.peers.linked_mut(peer) {
            linked.sender_mut().outgoing_mut().send_inline(sink);
            self.advance_close(peer, sink);
        }
    }

    /// The whole of a chunk has been sent.
    pub fn handle_chunk_sent(&mut self, peer: Rank, chunk: &Chunk, sink: &mut impl Sink) {
        if let Some(linked) = self.peers.linked_mut(peer) {
            linked.sender_mut().outgoing_mut().handle_chunk_sent(chunk, sink);
            self.advance_close(peer, sink);
        }
    }

    /// Checks the header of a chunk from the peer, and returns the receive in whose buffer it belongs.
    pub fn handle_chunk_header(&mut self, peer: Rank, chunk: &Chunk) -> Result<RequestId, Violation> {
        let linked = self.peers.linked_mut(peer).ok_or(Violation("a chunk after it had gone"))?;
        linked.incoming_mut().handle_chunk_header(chunk)
    }

    /// The whole of a chunk is in its receive's buffer.
    pub fn handle_chunk_received(&mut self, peer: Rank, chunk: &Chunk, sink: &mut impl Sink) {
        if let Some(linked) = self.peers.linked_mut(peer) {
            linked.incoming_mut().handle_chunk_received(chunk, sink);
            self.advance_close(peer, sink);
        }
    }

    /// This rest of a lent chunk, whose header has come, will not be read. The peer is asked to copy it.
    pub fn hand_back(&mut self, peer: Rank, rest: &Chunk, sink: &mut impl Sink) {
        if let Some(linked) = self.peers.linked_mut(peer) {
            linked.incoming_mut().hand_back(rest, sink);
        }
    }

    /// The lengths together of the peer's matched messages whose payloads have been asked for.
    pub fn arriving_bytes(&self, peer: Rank) -> u64 {
        self.peers.linked(peer).map_or(0, |peer| peer.incoming().total_bytes())
    }

    /// Whether the peer may be waiting for chunks that we have sent. It says `Closed` only once it has them all.
    pub fn may_await_chunks(&self, peer: Rank) -> bool {
        self.peers.linked(peer).is_some_and(|peer| peer.close_progress() != CloseProgress::Closed)
    }

    /// Passes a word to the peer's end of the lane, if frames may still be sent there.
    pub fn tell_lane(&mut self, peer: Rank, word: u8, sink: &mut impl Sink) {
        if self.peers.is_open(peer) {
            sink.transmit(peer, Frame::Lane { word });
        }
    }

    /// Answers [`Action::AwaitTurn`]: the peer may send so many bytes. Returns whether the turn was used. If it was
    /// not, no [`Action::TurnEnded`] need follow.
    pub fn give_turn(&mut self, turn: Turn, len_bytes: u64, sink: &mut impl Sink) -> bool {
        let Some(linked) = self.peers.linked_mut(turn.peer()) else { return false };
        match turn {
            Turn::Eager(peer, class) => {
                linked.incoming_mut().take_deferred_want(class)
                    && self.budget.pool(class).handle_want(peer, len_bytes, &mut self.peers, sink)
            }
            Turn::Transfer(_, id) => linked.incoming_mut().clear(id, len_bytes, sink),
        }
    }

    /// Whether the peer's frames are acted on. Once we have said `Closed`, only its own `Closed` is.
    #[inline(always)]
    fn heeds(&self, peer: Rank) -> Result<bool, Violation> {
        match self.peers.get(peer) {
            Some(peer) if peer.close_progress() == CloseProgress::Closed => {
                Err(Violation("a frame after its last"))
            }
            peer => Ok(peer.is_some_and(Peer::is_open)),
        }
    }

    /// Handles any frame but `Eager`. For `Data`, returns the receive that its payload belongs to.
    #[inline(never)]
    fn handle_other_frame(
        &mut self,
        rank: Rank,
        &frame: &Frame,
        sink: &mut impl Sink,
    ) -> Result<Option<(RequestId, Arrival)>, Violation> {
        let is_heartbeat = matches!(frame, Frame::Ping | Frame::Pong | Frame::Nudge | Frame::Pad);
        if !(is_heartbeat || self.heeds(rank)? || frame == Frame::Closed) {
            return Ok(None);
        }
        let size = self.peers.size();
        let Some(peer) = self.peers.linked_mut(rank) else { return Ok(None) };
        let mut receive = None;
        match frame {
            Frame::Eager { .. } => unreachable!("the caller handles it"),
            Frame::Ping => peer.send_heartbeat(Frame::Pong, sink),
            Frame::Pong | Frame::Nudge | Frame::Pad => {}
            Frame::Lane { word } => sink.push(Action::LaneWord(rank, word)),
            Frame::Data { id, len_bytes } => {
                receive = Some(peer.incoming_mut().handle_data(id, len_bytes, sink)?)
            }
            Frame::Confirm { id } => peer.incoming_mut().handle_confirm(id, sink)?,
            Frame::Notice { notice: Notice::Abandoned(fault), .. } if fault.highest_rank() >= size => {
                return Err(Violation("it named a rank outside the job"));
            }
            Frame::Notice { call, notice } => sink.push(Action::Notified(rank, call, notice)),
            Frame::Clear { .. }
            | Frame::Skip { .. }
            | Frame::Discard { .. }
            | Frame::Read { .. }
            | Frame::Resend { .. }
            | Frame::Revoked { .. }
            | Frame::Grant { .. }
            | Frame::Supply { .. }
            | Frame::Recall { .. }
            | Frame::Dropped { .. }
            | Frame::Seek { .. }
            | Frame::Forget { .. }
            | Frame::ForgetAll { .. }
            | Frame::Answer { .. } => peer.handle_frame_as_sender(frame, &mut self.budget, sink)?,
            Frame::Closing
            | Frame::Closed
            | Frame::HandedOver { .. }
            | Frame::Lost { .. }
            | Frame::HaveClosed { .. }
            | Frame::Inquire
            | Frame::Informed => {
                self.with_membership(sink, |membership, links| membership.handle_frame(rank, frame, links))?
            }
            // Our `Closing` is on its way, and answers all of the following.
            _ if self.membership.is_closing() => {}
            Frame::Want { class, payload_bytes } => {
                if !peer.incoming_mut().defer_want(class, payload_bytes, sink)? {
                    self.budget.pool(class).handle_want(rank, payload_bytes, &mut self.peers, sink);
                }
            }
            Frame::Return { class, credit_bytes } => {
                self.budget.pool(class).handle_return(rank, credit_bytes, &mut self.peers, sink)?
            }
            Frame::Announce { .. }
            | Frame::Offer { .. }
            | Frame::Revoke { .. }
            | Frame::Held { .. }
            | Frame::Drained { .. }
            | Frame::NoneLeft { .. }
            | Frame::HeldIn { .. }
            | Frame::Discarded => {
                self.matcher.handle_frame(rank, frame, &mut self.peers, &mut self.budget, sink)?
            }
        }
        if !is_heartbeat {
            self.advance_close(rank, sink);
        }
        Ok(receive)
    }
}

/// # Communicators and collectives
impl Endpoint {
    /// Names the members of a context, this rank among them, for its receives from any source.
    pub fn add_group(&mut self, context: Context, members: &[Rank]) {
        self.matcher.add_group(context, members, self.membership.lost(), &self.peers);
    }

    /// No request in this context is waiting, and none will be posted. Its messages are thrown away from now on.
    pub fn drop_context(&mut self, context: Context, sink: &mut impl Sink) {
        self.matcher.drop_context(context, &mut self.peers, &mut self.budget, sink);
    }

    /// Whether [`drop_context`](Self::drop_context) has been called for it.
    pub fn is_dropped(&self, context: Context) -> bool {
        self.matcher.is_dropped(context)
    }

    /// Fails one receive from any source in a context with this news of a member: the oldest, or else the next.
    /// A request that is dropped with such news unseen gives it back here.
    pub fn notify_group(&mut self, context: Context, failure: Failure, sink: &mut impl Sink) {
        self.matcher.sources().notify_group(context, failure, &mut self.peers, sink);
    }

    /// Sends news of a collective, unless the peer is gone. Only news of a failure opens a lane, or waits for one.
    pub fn notify(&mut self, peer: Rank, call: CallId, notice: Notice, sink: &mut impl Sink) {
        let must_arrive = matches!(notice, Notice::Abandoned(_));
        if must_arrive && !self.is_closing() {
            self.peers.connect(peer, sink);
        }
        if let Some(peer) = self.peers.linked_mut(peer).filter(|peer| must_arrive || peer.is_open()) {
            peer.transmit_when_open(Frame::Notice { call, notice }, sink);
        }
    }

    /// A collective has ended in this context, and may have left a stale message there.
    #[inline]
    pub fn note_collective_activity(&mut self, context: Context) {
        self.matcher.note_collective_activity(context);
    }

    /// In each context that has seen such activity, or an unexpected message of a collective, frees the oldest
    /// messages for as long as their calls are over.
    pub fn discard_stale(&mut self, is_over: impl Fn(CallId) -> bool, sink: &mut impl Sink) {
        self.matcher.discard_stale(is_over, &mut self.peers, &mut self.budget, sink);
    }
}

/// # Lanes, liveness and closing
impl Endpoint {
    /// Connects to the two neighbours.
    pub fn start(&mut self, sink: &mut impl Sink) {
        for neighbour in self.membership.neighbours() {
            self.peers.connect(neighbour, sink);
        }
    }

    /// Gives the words that say where a rank runs, which then end the reason for its loss.
    pub fn set_whereabouts(&mut self, whereabouts: impl Fn(Rank) -> String + Send + 'static) {
        self.peers.set_whereabouts(Box::new(whereabouts));
    }

    /// Whether both neighbours have been reached or given up on. Until then this rank must not close.
    pub fn is_introduced(&self) -> bool {
        self.membership.neighbours().iter().all(|&neighbour| !self.is_dialing(neighbour))
    }

    /// Whether a lane to the peer is wanted and not yet open.
    pub fn is_dialing(&self, peer: Rank) -> bool {
        self.peers.is_dialing(peer)
    }

    /// Decides on a lane from a peer. Of two dials that cross, the lower rank's wins.
    pub fn admit(&self, peer: Rank) -> Admission {
        self.membership.admit(peer, &self.peers)
    }

    /// The lane is open: either admitted, or dialled while [`is_dialing`](Self::is_dialing).
    pub fn handle_connected(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.with_membership(sink, |membership, links| membership.handle_connected(peer, links));
    }

    /// A dial has failed, or a peer's dial could not be taken.
    pub fn handle_dial_failed(&mut self, peer: Rank, failure: DialFailure, sink: &mut impl Sink) {
        self.with_membership(sink, |membership, links| membership.handle_dial_failed(peer, failure, links));
    }

    /// The lane has ended, or must. That is a proper close if the peer had said `Closed` and all its payloads have
    /// come, and otherwise a loss.
    pub fn handle_broken(&mut self, peer: Rank, reason: &str, sink: &mut impl Sink) {
        self.with_membership(sink, |membership, links| membership.handle_broken(peer, reason, links));
    }

    /// Bytes have come from the peer, in frames or in chunks.
    #[inline]
    pub fn handle_heard(&mut self, peer: Rank) {
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.reach_mut().handle_progress();
        }
    }

    /// The peer has answered a probe on the network of its lane.
    pub fn handle_probe_answered(&mut self, peer: Rank) {
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.reach_mut().handle_probe_answered();
        }
    }

    /// Sends the heartbeats, and returns the lanes and dials that have stalled. The caller ends those for which
    /// that is fatal, since it knows more of the cause.
    pub fn handle_tick(&mut self, sink: &mut impl Sink) -> Vec<(Rank, Stall)> {
        let mut stalls = Vec::new();
        self.peers
            .for_each_linked(|peer| stalls.extend(peer.handle_tick(sink).map(|stall| (peer.rank(), stall))));
        self.with_membership(sink, Membership::handle_tick);
        stalls
    }

    /// Withdraws every receive, refuses new requests, and lets the sends finish.
    pub fn close(&mut self, sink: &mut impl Sink) {
        self.with_membership(sink, Membership::close);
    }

    /// Closes without waiting: every request fails, and peers see this rank as lost.
    pub fn abort(&mut self, sink: &mut impl Sink) {
        self.with_membership(sink, Membership::abort);
    }

    /// A closing rank stops looking for one to take over from it. Its close may then be taken for a loss by ranks
    /// that have no lane to it.
    pub fn give_up_handover(&mut self, sink: &mut impl Sink) {
        self.with_membership(sink, Membership::give_up_handover);
    }

    /// Whether it has begun to close.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.membership.is_closing()
    }

    /// Whether it has closed, and no lane is left.
    pub fn is_finished(&self) -> bool {
        self.membership.is_finished(&self.peers)
    }

    /// The failure for what was on its way over a lane that has been dropped.
    pub fn failure_of(&self, peer: Rank) -> Failure {
        self.peers.failure_of(peer)
    }

    fn advance_close(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.with_membership(sink, |membership, links| membership.advance_close(peer, links));
    }

    fn with_membership<S: Sink, T>(
        &mut self,
        sink: &mut S,
        handle: impl FnOnce(&mut Membership, &mut Links<'_, S>) -> T,
    ) -> T {
        handle(
            &mut self.membership,
            &mut Links::new(&mut self.peers, &mut self.matcher, &mut self.budget, sink),
        )
    }
}

/// # What statistics and traces see
impl Endpoint {
    /// This endpoint's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.peers.own_rank()
    }

    /// How this rank stands with `peer`.
    pub fn contact(&self, peer: Rank) -> Contact {
        self.peers.contact(peer)
    }

    /// Whether sends to `peer` wait for credit on an open lane.
    #[inline]
    pub fn lacks_credit(&self, peer: Rank) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.sender().has_backlog() && !peer.is_dialing())
    }

    /// How many of the application's sends to `peer` have not left.
    pub fn held_for(&self, peer: Rank) -> usize {
        self.peers.get(peer).map_or(0, |peer| peer.sender().backlog_len(Class::User))
    }

    /// How many subjects `peer` has named that it wants held messages for.
    pub fn sought_by(&self, peer: Rank) -> usize {
        self.peers.get(peer).map_or(0, |peer| peer.sender().sought_count())
    }

    /// How far a send that has not ended has come.
    pub fn send_progress(&self, request: RequestId, ticket: Ticket) -> SendProgress {
        let Place::Send { peer, class, held } = ticket.0 else { return SendProgress::Moving };
        match self.peers.get(peer) {
            Some(own) if peer == self.rank() && own.messages().has_announced(request) => {
                SendProgress::Unmatched
            }
            Some(peer) => peer.sender().progress(request, class, held),
            None => SendProgress::Moving,
        }
    }

    /// The receives and probes that no message has matched.
    pub fn unmatched(&self) -> impl Iterator<Item = (RequestId, Pattern)> {
        self.matcher.unmatched()
    }

    /// The matched receives whose payloads have been asked for.
    pub fn arriving(&self) -> impl Iterator<Item = (RequestId, Arrival)> {
        self.peers.all_linked().flat_map(|peer| peer.incoming().iter())
    }

    /// The messages that no receive has matched.
    pub fn unexpected(&self) -> impl Iterator<Item = Arrival> {
        self.matcher.unexpected()
    }

    /// Those of them that one rank's application sent.
    pub fn unexpected_from(&self, peer: Rank) -> Depth {
        self.peers.get(peer).map_or_else(Depth::default, |peer| peer.messages().depth())
    }

    /// What they all take from the memory budget.
    pub fn budget_use(&self) -> Depth {
        self.matcher.budget_use()
    }

    /// How many messages have been thrown away because their context was dropped.
    pub fn discarded_messages(&self) -> u64 {
        self.matcher.discarded_messages()
    }
}
