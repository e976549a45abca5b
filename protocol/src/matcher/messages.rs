//! The messages that have arrived and have no buffer yet: unexpected ones, and those that a matched probe has claimed.
//!
//! # The prefix rule
//!
//! A receive never gets a message in the place of an earlier one that was lost with its sender.
//!
//! A lost rank may leave gaps: messages that it had announced, or begun to send, among later ones that came whole.
//! A gap keeps its place in the order. When a request reaches it, the gap and everything that the rank sent after
//! it on that communicator are forgotten, so that this request and all later ones find that rank gone.

use slab::Slab;

use super::key::Key;
use super::message::{Body, Message};
use super::unexpected::{Depth, Position, Unexpected};
use crate::action::SinkExt;
use crate::budget::Budget;
use crate::peers::Peers;
use crate::{Arrival, Class, Context, Failure, Frame, Map, Rank, RequestId, Sink};

/// Names a message that a matched probe has taken. It must be passed to `receive_claimed` or `unclaim`, once.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimId(usize);

#[derive(Default)]
pub(super) struct Messages {
    unexpected: Unexpected,
    claimed: Slab<Claim>,
    /// For each context of a lost rank in which a gap has been forgotten, the arrival number of the earliest such gap.
    past_gaps: Map<Key, u64>,
}

/// One sender's part of the [`Messages`], which is kept in the peer table.
#[derive(Default)]
pub(crate) struct PeerMessages {
    /// Its application's unexpected messages.
    depth: Depth,
    /// Its messages whose payloads it still has, by its send. They must be found when it revokes one, or goes away.
    announced: Map<RequestId, Location>,
}

#[derive(Clone, Copy)]
enum Location {
    Unexpected(Position),
    Claimed(usize),
}

struct Claim {
    message: Message,
    /// Why its sender can no longer supply the payload.
    failure: Option<Failure>,
}

impl PeerMessages {
    pub(crate) fn depth(&self) -> Depth {
        self.depth
    }

    /// Whether the message of this send waits here, with its payload still at the sender.
    pub(crate) fn has_announced(&self, send: RequestId) -> bool {
        self.announced.contains_key(&send)
    }

    /// Enters an unexpected message in the statistics, or takes it out.
    #[inline(always)]
    fn count(&mut self, arrival: &Arrival, change: impl FnOnce(&mut Depth, u64)) {
        if arrival.envelope.context.class() == Class::User {
            change(&mut self.depth, arrival.envelope.len_bytes);
        }
    }

    #[inline(always)]
    fn list(&mut self, send: Option<RequestId>, location: Location) {
        if let Some(send) = send {
            self.announced.insert(send, location);
        }
    }

    #[inline(always)]
    fn unlist(&mut self, send: Option<RequestId>) {
        if let Some(send) = send {
            self.announced.remove(&send);
        }
    }
}

impl Messages {
    #[inline(always)]
    pub(super) fn unexpected(&self) -> &Unexpected {
        &self.unexpected
    }

    /// Keeps a new message as unexpected, and returns the index that traces know it by.
    #[inline(always)]
    pub(super) fn push(&mut self, message: Message, peers: &mut Peers) -> u32 {
        let (sender, send) = (peers[message.arrival.source].messages_mut(), message.send());
        sender.count(&message.arrival, Depth::add);
        let index = self.unexpected.push(message);
        sender.list(send, Location::Unexpected(Position::Queued(index)));
        index
    }

    /// Keeps a message as unexpected again, at the place that it had when it arrived.
    pub(super) fn put_back(&mut self, message: Message, peers: &mut Peers) {
        let (sender, send) = (peers[message.arrival.source].messages_mut(), message.send());
        sender.count(&message.arrival, Depth::add);
        sender.list(send, Location::Unexpected(self.unexpected.put_back(message)));
    }

    /// Removes an unexpected message. It still takes its share of the budget.
    #[inline(always)]
    pub(super) fn take(&mut self, position: Position, peers: &mut Peers) -> Message {
        let message = self.unexpected.remove(position);
        let sender = peers[message.arrival.source].messages_mut();
        sender.count(&message.arrival, Depth::remove);
        sender.unlist(message.send());
        message
    }

    /// The unexpected message that a request with this key is due.
    #[inline(never)]
    pub(super) fn next_for(
        &mut self,
        key: Key,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Option<Position> {
        loop {
            match self.unexpected.first(key)? {
                (_, &Message { arrival, body: Body::Missing, .. }) => {
                    self.handle_gap(&arrival, peers, budget, sink)
                }
                (position, _) => return Some(position),
            }
        }
    }

    /// Removes an unexpected message that no receive will get. The caller sees to its send, if it has one.
    pub(super) fn forget(
        &mut self,
        position: Position,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        let mut message = self.take(position, peers);
        message.release(peers, budget, sink);
        if message.send().is_none() {
            message.skip_payload(peers.own_rank(), sink);
        }
    }

    pub(super) fn forget_all(&mut self, peers: &mut Peers, budget: &mut Budget, sink: &mut impl Sink) {
        for position in self.unexpected.iter().map(|(position, _)| position).collect::<Vec<_>>() {
            self.forget(position, peers, budget, sink);
        }
    }

    /// Frees the oldest messages of a context for as long as they are stale. Returns false if it had to stop at a
    /// stale one that was only announced. That is left for its sender to revoke, so that it learns of the failure.
    pub(super) fn forget_stale(
        &mut self,
        context: Context,
        is_stale: impl Fn(&Arrival) -> bool,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> bool {
        while let Some((position, message)) = self.unexpected.first(Key::any_in(context))
            && is_stale(&message.arrival)
        {
            if message.send().is_some() {
                return false;
            }
            self.forget(position, peers, budget, sink);
        }
        true
    }

    /// Keeps a message for the matched probe that has taken it.
    pub(super) fn claim(&mut self, message: Message, peers: &mut Peers) -> ClaimId {
        let (sender, send) = (peers[message.arrival.source].messages_mut(), message.send());
        let index = self.claimed.insert(Claim { message, failure: None });
        sender.list(send, Location::Claimed(index));
        ClaimId(index)
    }

    pub(super) fn keeper(&self, claim: &ClaimId) -> Option<RequestId> {
        if let Body::AtReceive(keeper) = self.claimed[claim.0].message.body { Some(keeper) } else { None }
    }

    pub(super) fn take_claim(&mut self, claim: ClaimId, peers: &mut Peers) -> Result<Message, Failure> {
        let Claim { message, failure } = self.claimed.remove(claim.0);
        failure.map_or(Ok(()), Err)?;
        peers[message.arrival.source].messages_mut().unlist(message.send());
        Ok(message)
    }

    /// A sender wants to cancel a message whose payload it still has. It may unless the message is matched, and a
    /// claim counts as a match. Either way the send then ends with no call from this rank's application, which may be
    /// waiting for that sender.
    pub(super) fn revoke(
        &mut self,
        sender: Rank,
        send: RequestId,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        match peers[sender].messages().announced.get(&send) {
            Some(&Location::Unexpected(position)) => {
                self.forget(position, peers, budget, sink);
                if sender == peers.own_rank() {
                    sink.fail(send, Failure::Cancelled);
                } else {
                    sink.transmit(sender, Frame::Revoked { id: send });
                }
            }
            Some(&Location::Claimed(index)) => {
                let claimed = &mut self.claimed[index].message;
                let Some(keeper) = sink.make_keeper(&claimed.arrival) else { return };
                let kept = Message { body: Body::AtReceive(keeper), ..*claimed };
                peers[sender].messages_mut().unlist(Some(send));
                std::mem::replace(claimed, kept).deliver(keeper, peers, sink);
            }
            None => {}
        }
    }

    /// A message will never be whole. Forgets it, and those that its sender sent after it in that context.
    #[cold]
    pub(super) fn handle_gap(
        &mut self,
        gap: &Arrival,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        let earliest = self.past_gaps.entry(Key::stream_of(gap)).or_insert(gap.number);
        *earliest = gap.number.min(*earliest);
        while let Some((position, message)) = self.unexpected.last(Key::stream_of(gap))
            && message.arrival.number >= gap.number
        {
            self.forget(position, peers, budget, sink);
        }
    }

    /// Whether a message that is put back came after a gap that has been forgotten. No request may get it.
    pub(super) fn is_behind_gap(&self, arrival: &Arrival) -> bool {
        self.past_gaps.get(&Key::stream_of(arrival)).is_some_and(|&gap| gap < arrival.number)
    }

    /// No payload that is still at this sender will come, so those messages become gaps. Returns their sends.
    pub(super) fn leave_gaps(
        &mut self,
        sender: Rank,
        failure: &Failure,
        peers: &mut Peers,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Vec<RequestId> {
        let announced = std::mem::take(&mut peers[sender].messages_mut().announced);
        let (mut gaps, mut claimed) = (Vec::new(), Vec::new());
        for &location in announced.values() {
            match location {
                Location::Unexpected(position) => gaps.push(self.unexpected.mark_missing(position)),
                Location::Claimed(index) => {
                    self.claimed[index].failure = Some(failure.clone());
                    claimed.push(self.claimed[index].message.arrival);
                }
            }
        }
        claimed.iter().for_each(|gap| self.handle_gap(gap, peers, budget, sink));
        // A gap with no message after it has nothing to guard, and would take from the budget for good.
        for gap in gaps {
            while let Some((_, &Message { arrival, body: Body::Missing, .. })) =
                self.unexpected.last(Key::stream_of(&gap))
            {
                self.handle_gap(&arrival, peers, budget, sink);
            }
        }
        announced.into_keys().collect()
    }
}
