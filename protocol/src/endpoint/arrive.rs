//! A message's way through the receiver: to a posted request or onto a shelf, and from there to a buffer.

use super::{ClaimId, Endpoint, Matching, Shelf};
use crate::matching::{Body, Message};
use crate::{Action, Arrival, Class, Credit, Failure, Frame, Intent, Rank, RequestId};

impl Endpoint {
    /// Gives a message to the oldest receive that it fits, or keeps it.
    pub(super) fn arrive(&mut self, message: Message) {
        let arrival = message.arrival;
        self.seeks[arrival.envelope.context.class() as usize].drop_sightings(&arrival);
        if let Some((index, _)) = self.receives.find(&arrival) {
            let posting = self.take_receive(index);
            self.journal.note(Matching::Direct(arrival.source, posting.request));
            return self.pair(posting.request, posting.intent, message);
        }
        while let Some((index, _)) = self.probes.find(&arrival) {
            let request = self.take_probe(index).request;
            self.actions.push(Action::Received(request, arrival));
        }
        let send = message.send();
        let index = self.unexpected.push(message);
        self.journal.note(Matching::Kept(arrival.source, index));
        self.shelve(arrival.source, send, Shelf::Unexpected(index));
    }

    /// Matches an offered message if the sender knew enough when it chose it. Probes only look at it.
    pub(super) fn consider_offer(&mut self, id: RequestId, arrival: Arrival, epoch: u64, follows: bool) {
        let (peer, class) = (arrival.source, arrival.envelope.context.class());
        if !self.seeks[class as usize].open_offer(peer, follows) {
            return self.actions.transmit(peer, Frame::Answer { class, accepted: false });
        }
        let receive = self.receives.find(&arrival).map(|(index, posting)| (index, posting.pattern.subject));
        match receive {
            Some((index, subject)) if self.seeks[class as usize].knew(peer, &subject, epoch) => {
                self.seeks[class as usize].accept_offer(&arrival);
                let posting = self.take_receive(index);
                self.journal.note(Matching::Direct(peer, posting.request));
                self.actions.transmit(peer, Frame::Answer { class, accepted: true });
                let message = Message { arrival, body: Body::AtSender(id), cost: Credit::ZERO };
                return self.pair(posting.request, posting.intent, message);
            }
            Some(_) => {}
            None => self.show_to_probes(arrival, class, epoch),
        }
        self.actions.transmit(peer, Frame::Answer { class, accepted: false });
    }

    /// Completes a match. The message is on no shelf.
    pub(super) fn pair(&mut self, request: RequestId, intent: Intent, mut message: Message) {
        let arrival = message.arrival;
        self.release(&mut message);
        let Intent::Receive(capacity_bytes) = intent else {
            let send = message.send();
            let index = self.claimed.insert(Ok(message));
            self.shelve(arrival.source, send, Shelf::Claimed(index));
            return self.actions.push(Action::Claimed(request, arrival, ClaimId(index)));
        };
        if arrival.envelope.len_bytes > capacity_bytes {
            self.discard(&message);
            return self.actions.fail(request, Failure::Truncated(arrival));
        }
        match (message.body, self.peers[arrival.source as usize].active()) {
            (Body::Buffered(payload), _) => self.actions.push(Action::Deliver(request, arrival, payload)),
            (Body::AtSender(id), Some(link)) => {
                link.incoming.start(id, request, arrival);
                self.clear_more(arrival.source, id, arrival.envelope.len_bytes);
            }
            // A peer's announcements go when it does, so this one is our own.
            (Body::AtSender(send), None) => {
                self.actions.push(Action::CopyLocal { send, receive: request, arrival })
            }
        }
    }

    /// Lets the sender of a matched message finish without sending its payload.
    pub(super) fn discard(&mut self, message: &Message) {
        match message.send() {
            Some(send) if message.arrival.source == self.rank => self.actions.push(Action::Skipped(send)),
            Some(id) => self.actions.transmit(message.arrival.source, Frame::Skip { id }),
            None => {}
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

    /// Forgets a message whose payload will not come, and returns whether it was still without a buffer.
    pub(super) fn unshelve(&mut self, peer: Rank, send: RequestId, failure: &Failure) -> bool {
        let shelf = self.shelved.get_mut(&peer).and_then(|shelved| shelved.remove(&send));
        shelf.map(|shelf| self.clear_shelf(shelf, failure)).is_some()
    }

    /// Forgets all such messages of one sender, and returns their sends.
    pub(super) fn unshelve_all(&mut self, peer: Rank, failure: &Failure) -> Vec<RequestId> {
        let shelved = self.shelved.remove(&peer).unwrap_or_default();
        shelved.values().for_each(|&shelf| self.clear_shelf(shelf, failure));
        shelved.into_keys().collect()
    }

    fn clear_shelf(&mut self, shelf: Shelf, failure: &Failure) {
        match shelf {
            Shelf::Unexpected(index) => {
                let mut message = self.unexpected.remove(index);
                self.release(&mut message);
            }
            Shelf::Claimed(index) => self.claimed[index] = Err(failure.clone()),
        }
    }

    fn shelve(&mut self, peer: Rank, send: Option<RequestId>, shelf: Shelf) {
        if let Some(send) = send {
            self.shelved.entry(peer).or_default().insert(send, shelf);
        }
    }

    pub(super) fn release(&mut self, message: &mut Message) {
        let ledger = &mut self.ledgers[message.arrival.envelope.context.class() as usize];
        match (message.arrival.source, std::mem::take(&mut message.cost)) {
            (source, cost) if source == self.rank => ledger.release_local(cost),
            (peer, cost) => ledger.release(peer, cost, &mut self.actions),
        }
    }

    /// Every probe that made the sender offer this message is answered and taken back, so that it is not
    /// offered for ever.
    fn show_to_probes(&mut self, arrival: Arrival, class: Class, epoch: u64) {
        let seeks = &self.seeks[class as usize];
        let known =
            arrival.patterns().map(|pattern| (pattern, seeks.knew(arrival.source, &pattern.subject, epoch)));
        for (pattern, _) in known.into_iter().filter(|&(_, known)| known) {
            while let Some(index) = self.probes.first(&pattern) {
                let request = self.take_probe(index).request;
                self.actions.push(Action::Received(request, arrival));
            }
            self.seeks[class as usize].record_sighting(&arrival, pattern.subject);
            self.seeks[class as usize].dismiss_scout(&pattern);
            self.stop_seeking(pattern);
        }
    }
}
