//! MPI's matching rule: a message goes to the oldest receive that it fits, and a receive gets the oldest message that
//! fits it. Neither costs more for the unrelated requests and messages that wait.

mod groups;
mod key;
mod message;
mod messages;
mod posted;
mod requests;
mod seek;
mod sources;
mod unexpected;

use self::groups::Groups;
use self::key::Key;
use self::message::{Body, Message};
pub use self::messages::ClaimId;
use self::messages::Messages;
pub(crate) use self::messages::PeerMessages;
pub use self::posted::Intent;
pub(crate) use self::requests::PostingId;
use self::requests::Requests;
pub(crate) use self::seek::SeekState;
use self::sources::Sources;
pub use self::unexpected::Depth;
use self::unexpected::Position;
use crate::action::SinkExt;
use crate::budget::Budget;
use crate::collective::CallId;
use crate::peers::{CloseProgress, Peers, PendingSend, end_turn, price};
use crate::{
    Action, Arrival, Class, Context, Envelope, Failure, Frame, Landing, Matching, Pattern, Rank, RecentMap,
    RequestId, Sink, Turn, Violation,
};

pub(crate) struct Matcher {
    requests: Requests,
    messages: Messages,
    groups: Groups,
    /// How many messages have arrived.
    arrivals: u64,
    /// How many were thrown away because their communicator had been dropped.
    discarded_messages: u64,
    /// The contexts of collectives that may have gained stale messages since the last look.
    unswept: RecentMap<Context, ()>,
    /// This rank is closing, and matches nothing more.
    is_closed: bool,
}

/// Requests.
impl Matcher {
    pub(crate) fn new(size: u32) -> Matcher {
        Matcher {
            requests: Requests::new(),
            messages: Messages::default(),
            groups: Groups::new(size),
            arrivals: 0,
            discarded_messages: 0,
            unswept: RecentMap::default(),
            is_closed: false,
        }
    }

    /// Matches a receive or a probe, or fails it, or else posts it and returns where it waits.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        request: RequestId,
        pattern: Pattern,
        intent: Intent,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Option<PostingId> {
        match self.search(&pattern, peers, budget, sink) {
            Ok(None) => return Some(self.requests.post(request, Key::new(pattern), intent, peers, sink)),
            Ok(Some(position)) => self.match_unexpected(request, intent, position, peers, budget, sink),
            Err(failure) => {
                if pattern.source.is_none() && matches!(failure, Failure::PeerLost(..) | Failure::NoLane(..))
                {
                    sink.push(Action::TookNotice(request, pattern.subject.context));
                }
                sink.fail(request, failure);
            }
        }
        None
    }

    pub(crate) fn try_probe(
        &mut self,
        pattern: Pattern,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Result<Option<Arrival>, Failure> {
        Ok(match self.search(&pattern, peers, budget, sink)? {
            Some(position) => Some(self.messages.unexpected().get(position).arrival),
            None => self.requests.probe_held(pattern, peers, sink),
        })
    }

    pub(crate) fn withdraw(
        &mut self,
        request: RequestId,
        id: PostingId,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        if self.requests.contains(id, request) {
            self.requests.fail(id, Failure::Cancelled, peers, sink);
        }
    }

    pub(crate) fn receive_claimed(
        &mut self,
        claim: ClaimId,
        into: Option<(RequestId, u64)>,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        match (self.messages.take_claim(claim, peers), into) {
            (Err(failure), Some((request, _))) => sink.fail(request, failure),
            (Err(_), None) => {}
            (Ok(message), Some((request, capacity_bytes))) => {
                self.pair(request, Intent::Receive(capacity_bytes), message, peers, budget, sink)
            }
            (Ok(message), None) => message.skip_payload(peers.own_rank(), sink),
        }
    }

    pub(crate) fn keeper(&self, claim: &ClaimId) -> Option<RequestId> {
        self.messages.keeper(claim)
    }

    pub(crate) fn unclaim(
        &mut self,
        claim: ClaimId,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        if let Ok(message) = self.messages.take_claim(claim, peers) {
            self.arrive_again(message, peers, budget, sink);
        }
    }

    pub(crate) fn pass_on(
        &mut self,
        dropped: RequestId,
        arrival: Arrival,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.arrive_again(
            Message { arrival, body: Body::AtReceive(dropped), cost_bytes: 0 },
            peers,
            budget,
            sink,
        );
    }

    /// The receives and probes that no message has matched.
    pub(crate) fn unmatched(&self) -> impl Iterator<Item = (RequestId, Pattern)> {
        self.requests.iter().map(|(_, posting)| (posting.request, posting.key.pattern()))
    }

    /// The oldest unexpected message that fits, or why none will come. If one may come, its sender gets a lane.
    #[inline(always)]
    fn search(
        &mut self,
        pattern: &Pattern,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Result<Option<Position>, Failure> {
        if self.is_closed {
            return Err(Failure::Closed);
        }
        if pattern.source.is_none()
            && self.groups.has_notices()
            && let Some(notice) = self.take_notice(*pattern, peers, budget, sink)
        {
            return Err(notice);
        }
        if !self.messages.unexpected().is_empty()
            && let Some(position) = self.messages.next_for(Key::new(*pattern), peers, budget, sink)
        {
            return Ok(Some(position));
        }
        match pattern.source.and_then(|source| peers.get(source)) {
            Some(peer) if peer.is_staying() => Ok(None),
            _ => self.sources().reach(*pattern, peers, sink).map(|()| None),
        }
    }

    #[inline(never)]
    fn match_unexpected(
        &mut self,
        request: RequestId,
        intent: Intent,
        position: Position,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        if intent == Intent::Probe {
            return sink.push(Action::Received(request, self.messages.unexpected().get(position).arrival));
        }
        let message = self.messages.take(position, peers);
        if let Position::Queued(index) = position {
            sink.push(Action::Matching(Matching::Taken(index as usize, request)));
        }
        self.pair(request, intent, message, peers, budget, sink);
    }

    /// Completes a match between a request and a message, neither of which is in a queue any more.
    #[inline(always)]
    fn pair(
        &mut self,
        request: RequestId,
        intent: Intent,
        mut message: Message,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        let arrival = message.arrival;
        message.release(peers, budget, sink);
        let Intent::Receive(capacity_bytes) = intent else {
            return sink.push(Action::Claimed(request, arrival, self.messages.claim(message, peers)));
        };
        if arrival.envelope.len_bytes > capacity_bytes {
            message.skip_payload(peers.own_rank(), sink);
            return sink.fail(request, Failure::Truncated(arrival));
        }
        message.deliver(request, peers, sink);
    }
}

/// Messages.
impl Matcher {
    /// Says where the payload of an eager message belongs.
    #[inline(always)]
    pub(crate) fn handle_eager(
        &mut self,
        source: Rank,
        envelope: Envelope,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Result<Landing, Violation> {
        let (class, cost_bytes) = (envelope.context.class(), price(envelope.len_bytes));
        end_turn(Turn::Eager(source, class), sink);
        let arrival = Arrival::unnumbered(source, envelope);
        let Some((id, _)) =
            self.requests.find_receive(&arrival).filter(|(_, posting)| posting.takes(&envelope))
        else {
            peers[source].account_mut(class).check(cost_bytes)?;
            return Ok(Landing::Buffer(arrival));
        };
        budget.pool(class).charge_and_release(source, cost_bytes, peers, sink)?;
        peers[source].seek_state_mut(class).forget_offered(envelope);
        let request = self.requests.take(id, peers, sink).request;
        sink.push(Action::Matching(Matching::Direct(source, request)));
        Ok(Landing::Request(request, self.number(source, envelope)))
    }

    #[inline(always)]
    pub(crate) fn handle_buffered(
        &mut self,
        arrival: Arrival,
        payload: Vec<u8>,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        let Arrival { source, envelope, .. } = arrival;
        let (arrival, cost_bytes) = (self.number(source, envelope), price(envelope.len_bytes));
        // The credit was checked with the frame, so this fails only if either side has closed since.
        if budget.pool(envelope.context.class()).charge(source, cost_bytes, peers).is_ok() {
            self.arrive(Message { arrival, body: Body::Buffered(payload), cost_bytes }, peers, budget, sink);
        }
    }

    /// Takes a message that this rank sends to itself. It is buffered if it may be eager, no receive has room for it,
    /// and the budget allows. Otherwise it costs nothing, and the send waits for its match.
    #[inline(never)]
    pub(crate) fn send_local(
        &mut self,
        send: PendingSend,
        copy: impl FnOnce() -> Vec<u8>,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        let PendingSend { request, envelope, .. } = send;
        let (arrival, cost_bytes) = (self.number(peers.own_rank(), envelope), price(envelope.len_bytes));
        let is_buffered = send.may_be_eager(sink.limits(arrival.source).eager_bytes)
            && !self.requests.find_receive(&arrival).is_some_and(|(_, posting)| posting.takes(&envelope))
            && budget.pool(envelope.context.class()).charge_local(cost_bytes, peers);
        let (body, cost_bytes) =
            if is_buffered { (Body::Buffered(copy()), cost_bytes) } else { (Body::AtSender(request), 0) };
        self.arrive(Message { arrival, body, cost_bytes }, peers, budget, sink);
        if is_buffered {
            sink.push(Action::Sent(request));
        }
    }

    /// Handles a frame about messages that the peer has announced, or holds.
    pub(crate) fn handle_frame(
        &mut self,
        peer: Rank,
        frame: Frame,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        match frame {
            Frame::Announce { id, .. } | Frame::Offer { id, .. }
                if peers[peer].incoming().contains(id) || peers[peer].messages().has_announced(id) =>
            {
                return Err(Violation("it used one name for two messages"));
            }
            Frame::Announce { id, envelope } => {
                let cost_bytes = price(0);
                budget.pool(envelope.context.class()).charge(peer, cost_bytes, peers)?;
                let arrival = self.number(peer, envelope);
                self.arrive(Message { arrival, body: Body::AtSender(id), cost_bytes }, peers, budget, sink);
            }
            Frame::Offer { id, envelope, epoch, follows } => {
                let message =
                    Message { arrival: self.number(peer, envelope), body: Body::AtSender(id), cost_bytes: 0 };
                self.handle_offer(message, epoch, follows, peers, budget, sink);
            }
            Frame::Revoke { id } => self.revoke(peer, id, peers, budget, sink),
            Frame::Held { class } => self.requests.handle_held(peer, class, peers, sink),
            Frame::Drained { class } => {
                self.requests.handle_drained(peer, class, peers);
                if peers.has_reached(peer, CloseProgress::Closing) {
                    self.sources().fail_unsatisfiable_from(peer, peers, sink);
                }
            }
            Frame::NoneLeft { subject } => {
                peers[peer].seek_state_mut(subject.context.class()).handle_none_left(subject);
                for source in [Some(peer), None] {
                    self.sources().fail_if_unsatisfiable(&Pattern { source, subject }, peers, sink);
                }
            }
            Frame::HeldIn { context } => {
                if self.groups.is_dropped(context) {
                    sink.transmit(peer, Frame::Dropped { context });
                }
            }
            Frame::Discarded => self.discarded_messages += 1,
            _ => unreachable!("{frame:?} is not for the matcher"),
        }
        Ok(())
    }

    /// A sender, which may be this rank, wants to cancel a message whose payload it still has.
    pub(crate) fn revoke(
        &mut self,
        sender: Rank,
        send: RequestId,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.messages.revoke(sender, send, peers, budget, sink);
    }

    pub(crate) fn handle_gap(
        &mut self,
        gap: &Arrival,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.messages.handle_gap(gap, peers, budget, sink);
    }

    /// The messages that no receive has matched.
    pub(crate) fn unexpected(&self) -> impl Iterator<Item = Arrival> {
        let messages = self.messages.unexpected().iter().map(|(_, message)| message);
        messages.filter(|message| !matches!(message.body, Body::Missing)).map(|message| message.arrival)
    }

    /// What they take from the memory budget.
    pub(crate) fn budget_use(&self) -> Depth {
        self.messages.unexpected().charge()
    }

    /// Gives a message its place in the order of arrival.
    #[inline(always)]
    fn number(&mut self, source: Rank, envelope: Envelope) -> Arrival {
        self.arrivals += 1;
        Arrival { source, number: self.arrivals, envelope }
    }

    /// Gives a message to the oldest receive that it fits, or keeps it as unexpected.
    #[inline(always)]
    fn arrive(&mut self, message: Message, peers: &mut Peers, budget: &mut Budget, sink: &mut impl Sink) {
        let Arrival { source, envelope, .. } = message.arrival;
        peers[source].seek_state_mut(envelope.context.class()).forget_offered(envelope);
        if let Some((id, _)) = self.requests.find_receive(&message.arrival) {
            let posting = self.requests.take(id, peers, sink);
            sink.push(Action::Matching(Matching::Direct(source, posting.request)));
            return self.pair(posting.request, posting.intent, message, peers, budget, sink);
        }
        if self.groups.is_dropped(envelope.context) {
            return self.discard(message, peers, budget, sink);
        }
        self.note_collective_activity(envelope.context);
        self.requests.answer_probes(&message.arrival, peers, sink);
        let index = self.messages.push(message, peers);
        sink.push(Action::Matching(Matching::Kept(source, index as usize)));
    }

    /// The same for a message that had been matched, and whose request was dropped before anybody saw it.
    fn arrive_again(
        &mut self,
        message: Message,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        if self.is_closed || self.messages.is_behind_gap(&message.arrival) {
            return message.skip_payload(peers.own_rank(), sink);
        }
        if let Some((id, _)) = self.requests.find_receive(&message.arrival) {
            let posting = self.requests.take(id, peers, sink);
            return self.pair(posting.request, posting.intent, message, peers, budget, sink);
        }
        self.requests.answer_probes(&message.arrival, peers, sink);
        self.messages.put_back(message, peers);
    }

    /// Accepts an offered message if its sender knew of the receive that is due it. Probes only look at it.
    fn handle_offer(
        &mut self,
        message: Message,
        epoch: u64,
        follows: bool,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        let Arrival { source, envelope, .. } = message.arrival;
        let class = envelope.context.class();
        let state = peers[source].seek_state_mut(class);
        if state.begin_offer(follows) {
            match self.requests.find_receive(&message.arrival) {
                Some((id, posting)) if state.knew(&posting.key.pattern().subject, epoch) => {
                    state.accept_offer(envelope);
                    let posting = self.requests.take(id, peers, sink);
                    sink.push(Action::Matching(Matching::Direct(source, posting.request)));
                    sink.transmit(source, Frame::Answer { class, accepted: true });
                    return self.pair(posting.request, posting.intent, message, peers, budget, sink);
                }
                Some(_) => {}
                None => self.requests.show_offer_to_probes(message.arrival, epoch, peers, sink),
            }
        }
        sink.transmit(source, Frame::Answer { class, accepted: false });
    }
}

/// Communicators. A message for one that has been dropped is thrown away and counted, wherever it is and whenever it
/// comes, so that it takes no budget and its send ends.
impl Matcher {
    /// `lost` are the ranks that have been lost so far, which its receives from any source must hear of too.
    pub(crate) fn add_group(&mut self, context: Context, members: &[Rank], lost: &[Rank], peers: &Peers) {
        self.groups.insert(context, members, peers);
        for &rank in lost {
            self.groups.push_notice(context, rank, peers.failure_of(rank));
        }
    }

    pub(crate) fn drop_context(
        &mut self,
        context: Context,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.groups.remove(context);
        while let Some((position, _)) = self.messages.unexpected().first(Key::any_in(context)) {
            let message = self.messages.take(position, peers);
            self.discard(message, peers, budget, sink);
        }
        for peer in self.requests.blocked_senders(context.class(), peers) {
            sink.transmit(peer, Frame::Dropped { context });
        }
    }

    pub(crate) fn is_dropped(&self, context: Context) -> bool {
        self.groups.is_dropped(context)
    }

    pub(crate) fn discarded_messages(&self) -> u64 {
        self.discarded_messages
    }

    #[inline]
    pub(crate) fn note_collective_activity(&mut self, context: Context) {
        if context.class() == Class::Collective {
            self.unswept.get_or_insert_with(context, || ());
        }
    }

    pub(crate) fn discard_stale(
        &mut self,
        is_over: impl Fn(CallId) -> bool,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        for context in Vec::from_iter(self.unswept.keys()) {
            let is_stale = |arrival: &Arrival| is_over(CallId { context, number: arrival.envelope.tag });
            if self.messages.forget_stale(context, is_stale, peers, budget, sink) {
                self.unswept.remove(context);
            }
        }
    }

    #[cold]
    fn discard(
        &mut self,
        mut message: Message,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.discarded_messages += u64::from(!matches!(message.body, Body::Missing));
        message.release(peers, budget, sink);
        match message.send() {
            Some(send) if message.arrival.source == peers.own_rank() => sink.push(Action::Discarded(send)),
            Some(id) => sink.transmit(message.arrival.source, Frame::Discard { id }),
            None => message.skip_payload(peers.own_rank(), sink),
        }
    }
}

/// Ranks that leave.
impl Matcher {
    #[inline]
    pub(crate) fn sources(&mut self) -> Sources<'_> {
        Sources::new(&mut self.requests, &mut self.groups)
    }

    /// This rank is closing: fails every request and every send to itself, and forgets every unexpected message.
    pub(crate) fn close(&mut self, peers: &mut Peers, budget: &mut Budget, sink: &mut impl Sink) {
        self.is_closed = true;
        self.groups.end_watches();
        for send in self.messages.leave_gaps(peers.own_rank(), &Failure::Closed, peers, budget, sink) {
            sink.fail(send, Failure::Closed);
        }
        self.messages.forget_all(peers, budget, sink);
        for id in self.requests.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.requests.fail(id, Failure::Closed, peers, sink);
        }
    }

    /// Expects no more messages from the peer. Those that it has delivered whole are kept, as far as the
    /// [prefix rule](messages) allows.
    pub(crate) fn stop_listening(
        &mut self,
        peer: Rank,
        failure: &Failure,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.requests.forget_sender(peer, peers);
        self.messages.leave_gaps(peer, failure, peers, budget, sink);
    }

    /// The oldest bad news for a request from any source. News of a rank waits while a message of that rank fits the
    /// request, so that a worker's last result comes before the news of its death.
    #[cold]
    fn take_notice(
        &mut self,
        pattern: Pattern,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Option<Failure> {
        self.groups.take_notice(pattern.subject.context, |rank| {
            self.messages
                .next_for(Key::new(Pattern { source: Some(rank), ..pattern }), peers, budget, sink)
                .is_none()
        })
    }
}
