//! A message's way through the receiver: to a posted request or onto a shelf, and from there to a buffer.

use super::{Claim, ClaimId, Endpoint, Shelf};
use crate::Matching;
use crate::action::SinkExt;
use crate::matching::{Body, Message};
use crate::unexpected::Spot;
use crate::{Action, Arrival, Class, Failure, Frame, Intent, Rank, RequestId, Sink};

impl Endpoint {
    /// Gives a message to the oldest receive that it fits, or keeps it.
    pub(super) fn arrive(&mut self, message: Message, sink: &mut impl Sink) {
        let arrival = message.arrival;
        self.seeks[arrival.envelope.context.class() as usize].drop_sightings(&arrival);
        if let Some((index, _)) = self.receives.find(&arrival) {
            let posting = self.take_receive(index, sink);
            sink.push(Action::Matching(Matching::Direct(arrival.source, posting.request)));
            return self.pair(posting.request, posting.intent, message, sink);
        }
        if self.groups.is_dropped(arrival.envelope.context) {
            return self.throw_away(message, sink);
        }
        self.note_collective_activity(arrival.envelope.context);
        self.answer_probes(arrival, sink);
        let send = message.send();
        let index = self.unexpected.push(message);
        sink.push(Action::Matching(Matching::Kept(arrival.source, index)));
        self.shelve(arrival.source, send, Shelf::Unexpected(Spot::Queued(index)));
    }

    /// The same for a message that had been matched, and whose request was dropped before anybody saw it.
    pub(super) fn arrive_again(&mut self, message: Message, sink: &mut impl Sink) {
        let arrival = message.arrival;
        if self.closing || self.is_behind_gap(&arrival) {
            return self.discard(&message, sink);
        }
        if let Some((index, _)) = self.receives.find(&arrival) {
            let posting = self.take_receive(index, sink);
            return self.pair(posting.request, posting.intent, message, sink);
        }
        self.answer_probes(arrival, sink);
        let send = message.send();
        let spot = self.unexpected.put_back(message);
        self.shelve(arrival.source, send, Shelf::Unexpected(spot));
    }

    /// Matches an offered message if the sender knew enough when it chose it. Probes only look at it.
    pub(super) fn consider_offer(
        &mut self,
        id: RequestId,
        arrival: Arrival,
        epoch: u64,
        follows: bool,
        sink: &mut impl Sink,
    ) {
        let (peer, class) = (arrival.source, arrival.envelope.context.class());
        if !self.seeks[class as usize].open_offer(peer, follows) {
            return sink.transmit(peer, Frame::Answer { class, accepted: false });
        }
        let receive = self.receives.find(&arrival).map(|(index, posting)| (index, posting.pattern.subject));
        match receive {
            Some((index, subject)) if self.seeks[class as usize].knew(peer, &subject, epoch) => {
                self.seeks[class as usize].accept_offer(&arrival);
                let posting = self.take_receive(index, sink);
                sink.push(Action::Matching(Matching::Direct(peer, posting.request)));
                sink.transmit(peer, Frame::Answer { class, accepted: true });
                let message = Message { arrival, body: Body::AtSender(id), cost_bytes: 0 };
                return self.pair(posting.request, posting.intent, message, sink);
            }
            Some(_) => {}
            None => self.show_to_probes(arrival, class, epoch, sink),
        }
        sink.transmit(peer, Frame::Answer { class, accepted: false });
    }

    /// Completes a match. The message is on no shelf.
    pub(super) fn pair(
        &mut self,
        request: RequestId,
        intent: Intent,
        mut message: Message,
        sink: &mut impl Sink,
    ) {
        let arrival = message.arrival;
        self.release(&mut message, sink);
        let Intent::Receive(capacity_bytes) = intent else {
            let send = message.send();
            let index = self.claimed.insert(Claim { message, failure: None, is_revoked: false });
            self.shelve(arrival.source, send, Shelf::Claimed(index));
            return sink.push(Action::Claimed(request, arrival, ClaimId(index)));
        };
        if arrival.envelope.len_bytes > capacity_bytes {
            self.discard(&message, sink);
            return sink.fail(request, Failure::Truncated(arrival));
        }
        match (message.body, self.peers[arrival.source as usize].active()) {
            (Body::Buffered(payload), _) => sink.push(Action::Deliver(request, arrival, payload)),
            (Body::AtSender(id), Some(link)) => {
                link.incoming.start(id, request, arrival);
                sink.push(Action::Matched(request, arrival));
                self.clear_more(arrival.source, id, arrival.envelope.len_bytes, sink);
            }
            (Body::AtReceive(dropped), _) => sink.push(Action::PassOn(dropped, Some((request, arrival)))),
            (Body::Missing, _) => unreachable!("no request matches a missing message"),
            // A peer's announcements go when it does, so this one is our own.
            (Body::AtSender(send), None) => sink.push(Action::CopyLocal { send, receive: request, arrival }),
        }
    }

    /// Lets go of a message's payload, wherever it is. A send that still has it succeeds.
    pub(super) fn discard(&mut self, message: &Message, sink: &mut impl Sink) {
        match message.body {
            Body::AtSender(send) if message.arrival.source == self.rank => sink.push(Action::Skipped(send)),
            Body::AtSender(id) => sink.transmit(message.arrival.source, Frame::Skip { id }),
            Body::AtReceive(dropped) => sink.push(Action::PassOn(dropped, None)),
            Body::Buffered(_) | Body::Missing => {}
        }
    }

    /// Removes an unexpected message that no receive will get. The caller sees to its send, if it has one.
    pub(super) fn forget(&mut self, spot: Spot, sink: &mut impl Sink) {
        let mut message = self.unexpected.remove(spot);
        self.release(&mut message, sink);
        match message.body {
            Body::AtSender(_) => self.strike_off(&message),
            _ => self.discard(&message, sink),
        }
    }

    /// Notes that a message has left its shelf.
    pub(super) fn strike_off(&mut self, message: &Message) {
        if let Some(send) = message.send()
            && let Some(shelved) = self.shelved.get_mut(&message.arrival.source)
        {
            shelved.remove(&send);
        }
    }

    /// A sender wants a message back whose payload it still has. It gets it unless the message is matched, and a
    /// claim is a match.
    pub(super) fn revoke(&mut self, sender: Rank, send: RequestId, sink: &mut impl Sink) {
        match self.shelved.get(&sender).and_then(|shelved| shelved.get(&send)) {
            Some(&Shelf::Unexpected(spot)) => {
                self.forget(spot, sink);
                self.confirm_revoked(sender, send, sink);
            }
            Some(&Shelf::Claimed(index)) => self.claimed[index].is_revoked = true,
            None => {}
        }
    }

    pub(super) fn confirm_revoked(&mut self, sender: Rank, id: RequestId, sink: &mut impl Sink) {
        if sender == self.rank {
            sink.fail(id, Failure::Cancelled);
        } else {
            sink.transmit(sender, Frame::Revoked { id });
        }
    }

    fn answer_probes(&mut self, arrival: Arrival, sink: &mut impl Sink) {
        while let Some((index, _)) = self.probes.find(&arrival) {
            let request = self.take_probe(index, sink).request;
            sink.push(Action::Received(request, arrival));
        }
    }

    fn shelve(&mut self, peer: Rank, send: Option<RequestId>, shelf: Shelf) {
        if let Some(send) = send {
            self.shelved.entry(peer).or_default().insert(send, shelf);
        }
    }

    pub(super) fn release(&mut self, message: &mut Message, sink: &mut impl Sink) {
        let ledger = &mut self.ledgers[message.arrival.envelope.context.class() as usize];
        match (message.arrival.source, std::mem::take(&mut message.cost_bytes)) {
            (_, 0) => {}
            (source, cost_bytes) if source == self.rank => ledger.release_local(cost_bytes, sink),
            (peer, cost_bytes) => ledger.release(peer, cost_bytes, sink),
        }
    }

    /// Every probe that made the sender offer this message is answered and taken back, so that it is not
    /// offered for ever.
    fn show_to_probes(&mut self, arrival: Arrival, class: Class, epoch: u64, sink: &mut impl Sink) {
        let seeks = &self.seeks[class as usize];
        let known =
            arrival.patterns().map(|pattern| (pattern, seeks.knew(arrival.source, &pattern.subject, epoch)));
        for (pattern, _) in known.into_iter().filter(|&(_, known)| known) {
            while let Some(index) = self.probes.first(&pattern) {
                let request = self.take_probe(index, sink).request;
                sink.push(Action::Received(request, arrival));
            }
            self.seeks[class as usize].record_sighting(&arrival, pattern.subject);
            self.seeks[class as usize].dismiss_scout(&pattern);
            self.stop_seeking(pattern, sink);
        }
    }
}
