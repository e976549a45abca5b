//! The sends to one peer, in one class, that have not left: they go in order as credit allows, or out of
//! order when the receiver seeks them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use crate::action::{Sink, SinkExt};
use crate::chains::{Chains, Keyed};
use crate::credit::{Departure, Purse};
use crate::ledger::Ledger;
use crate::outgoing::Outgoing;
use crate::{
    Action, Class, Context, Envelope, Failure, Frame, Map, Rank, RequestId, Set, Subject, Violation,
};

/// A receiver may seek this many subjects at once. Each stands for a receive that it has posted, and takes
/// memory here that no budget covers.
pub(crate) const MAX_SOUGHT: usize = if cfg!(test) { 1 << 12 } else { 1 << 22 };

/// The most offers that are out at once.
const MAX_RUN: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Send {
    pub(crate) request: RequestId,
    pub(crate) envelope: Envelope,
    /// It succeeds only once it is matched.
    pub(crate) synchronous: bool,
}

pub(crate) struct Backlog {
    peer: Rank,
    class: Class,
    pub(crate) purse: Purse,
    held: Chains<Held, 3>,
    next_number: u64,
    /// The receiver has been told that messages are held.
    holding: bool,
    /// The contexts that it has been told they are in, in case it has dropped one.
    named: Set<Context>,
    /// Once this rank is closing: the sought subjects that no message fits, until the receiver is told so.
    exhausted: Option<Vec<Subject>>,
    /// Nothing leaves until these are answered, since it might overtake an offered message.
    offers: VecDeque<Offer>,
    /// How many offers the next run may have. It grows with each one accepted, and halves after a refusal.
    run_limit: usize,
    refused: bool,
    /// The receiver's subjects, each with the number of the earliest held message that fits it.
    sought: Map<Subject, Option<u64>>,
    /// The subjects that have such a message, earliest first.
    hits: BTreeSet<(u64, Subject)>,
    /// How many `Seek` frames have come.
    epoch: u64,
}

struct Held {
    send: Send,
    number: u64,
}

impl Keyed<3> for Held {
    /// `None` is the queue of all held messages.
    type Key = Option<Subject>;
    fn keys(&self) -> [Option<Subject>; 3] {
        let [tagged, any_tag] = self.send.envelope.subjects();
        [None, Some(tagged), Some(any_tag)]
    }
}

struct Offer {
    index: usize,
    if_declined: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Kept,
    Cancelled,
    Discarded,
}

impl Backlog {
    pub(crate) fn new(peer: Rank, class: Class) -> Backlog {
        Backlog {
            peer,
            class,
            purse: Purse::default(),
            held: Chains::default(),
            next_number: 0,
            holding: false,
            named: Set::default(),
            exhausted: None,
            offers: VecDeque::new(),
            run_limit: 2,
            refused: false,
            sought: Map::default(),
            hits: BTreeSet::new(),
            epoch: 0,
        }
    }

    /// Sends a message, or keeps it under the returned index.
    pub(crate) fn push(
        &mut self,
        send: Send,
        outgoing: &mut Outgoing,
        ledger: &mut Ledger,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        if self.held.is_empty() {
            self.purse.forget_refusal();
            if let Departure::Eager | Departure::Announce = self.depart(send, outgoing, ledger, sink) {
                return None;
            }
        }
        self.next_number += 1;
        let index = self.held.push(Held { send, number: self.next_number });
        self.refresh_hits(&send.envelope);
        if self.holding {
            self.name(send.envelope.context, sink);
        }
        self.advance(outgoing, ledger, sink);
        Some(index)
    }

    /// Must follow every change.
    pub(crate) fn advance(&mut self, outgoing: &mut Outgoing, ledger: &mut Ledger, sink: &mut impl Sink) {
        self.send_due(outgoing, ledger, sink);
        for subject in self.exhausted.iter_mut().flat_map(std::mem::take).filter(|_| self.holding) {
            sink.transmit(self.peer, Frame::NoneLeft { subject });
        }
    }

    /// Comes before `Closing`. No more messages are pushed, so the receiver is told which of its requests wait in
    /// vain. Without `Held`, it takes that for true of all.
    pub(crate) fn close(&mut self, sink: &mut impl Sink) {
        if !self.is_empty() {
            self.begin_holding(sink);
        }
        let unmet = self.sought.iter().filter(|(_, hit)| hit.is_none());
        self.exhausted = Some(unmet.map(|(&subject, _)| subject).collect());
    }

    /// The receiver has dropped a context: ends the sends in it.
    pub(crate) fn handle_dropped(&mut self, context: Context, sink: &mut impl Sink) {
        self.named.remove(&context);
        let key = Some(Subject { context, tag: None });
        let queue = std::iter::successors(self.held.first(&key), |&(index, _)| self.held.after(&key, index));
        for index in queue.map(|(index, _)| index).collect::<Vec<_>>() {
            self.end(index, Fate::Discarded, sink);
        }
    }

    /// Sends what credit allows, and then offers what the receiver seeks.
    fn send_due(&mut self, outgoing: &mut Outgoing, ledger: &mut Ledger, sink: &mut impl Sink) {
        if !self.offers.is_empty() {
            return;
        }
        while let Some((index, &Held { send, .. })) = self.held.first(&None) {
            match self.depart(send, outgoing, ledger, sink) {
                Departure::Eager | Departure::Announce => self.remove(index),
                Departure::Ask(_) | Departure::Wait => return,
                Departure::Hold => return self.hold(sink),
            };
        }
        if let credit_bytes @ 1.. = self.purse.surrender_earmarked() {
            sink.transmit(self.peer, Frame::Return { class: self.class, credit_bytes });
        }
        if std::mem::take(&mut self.holding) {
            sink.transmit(self.peer, Frame::Drained { class: self.class });
        }
    }

    /// Cancels a send, and returns false if it is no longer here.
    pub(crate) fn cancel(&mut self, index: usize, request: RequestId, sink: &mut impl Sink) -> bool {
        if !self.holds(index, request) {
            return false;
        }
        self.end(index, Fate::Cancelled, sink);
        true
    }

    pub(crate) fn handle_seek(&mut self, subject: Subject) -> Result<(), Violation> {
        if self.sought.len() >= MAX_SOUGHT {
            return Err(Violation("it waits for more than 4,194,304 different tags of held messages"));
        }
        self.epoch += 1;
        self.sought.entry(subject).or_default();
        self.refresh_hit(subject);
        Ok(())
    }

    pub(crate) fn handle_forget(&mut self, subject: Subject) {
        if let Some(Some(number)) = self.sought.remove(&subject) {
            self.hits.remove(&(number, subject));
        }
    }

    pub(crate) fn handle_forget_all(&mut self) {
        self.sought = Map::default();
        self.hits.clear();
    }

    pub(crate) fn handle_answer(
        &mut self,
        accepted: bool,
        outgoing: &mut Outgoing,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let Offer { index, if_declined } =
            self.offers.pop_front().ok_or(Violation("an answer to no offer"))?;
        self.refused |= !accepted;
        if accepted {
            self.run_limit = MAX_RUN.min(self.run_limit + 1);
            let send = self.remove(index);
            outgoing.insert(send.request, send.envelope.len_bytes);
            if if_declined == Fate::Cancelled {
                outgoing.revoke(send.request, sink);
            }
        } else {
            self.end(index, if_declined, sink);
        }
        Ok(())
    }

    /// Fails everything here, and starts afresh.
    pub(crate) fn fail(&mut self, failure: &Failure, sink: &mut impl Sink) {
        for (_, held) in self.held.iter() {
            sink.fail(held.send.request, failure.clone());
        }
        *self = Backlog::new(self.peer, self.class);
    }

    pub(crate) fn holds(&self, index: usize, request: RequestId) -> bool {
        self.held.get(index).is_some_and(|held| held.send.request == request)
    }

    pub(crate) fn sought_count(&self) -> usize {
        self.sought.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.held.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    fn depart(
        &mut self,
        send: Send,
        outgoing: &mut Outgoing,
        ledger: &mut Ledger,
        sink: &mut impl Sink,
    ) -> Departure {
        let Send { request, envelope, synchronous } = send;
        let limits = sink.limits(self.peer);
        let eager = !synchronous && envelope.len_bytes <= limits.eager_bytes;
        let is_paced = eager && envelope.len_bytes >= limits.paced_send_bytes;
        let departure = self.purse.spend(eager.then_some(envelope.len_bytes), is_paced);
        match departure {
            Departure::Eager => {
                ledger.handle_sending(self.peer, sink);
                sink.push(Action::TransmitLast(self.peer, Frame::Eager { envelope }, request))
            }
            Departure::Announce => {
                outgoing.insert(request, envelope.len_bytes);
                sink.transmit(self.peer, Frame::Announce { id: request, envelope });
            }
            Departure::Ask(payload_bytes) => {
                sink.transmit(self.peer, Frame::Want { class: self.class, payload_bytes });
            }
            Departure::Wait | Departure::Hold => {}
        }
        departure
    }

    fn hold(&mut self, sink: &mut impl Sink) {
        self.begin_holding(sink);
        if !self.hits.is_empty() {
            self.offer_run(sink);
        }
    }

    fn begin_holding(&mut self, sink: &mut impl Sink) {
        if !std::mem::replace(&mut self.holding, true) {
            sink.transmit(self.peer, Frame::Held { class: self.class });
            let queue =
                std::iter::successors(self.held.first(&None), |&(index, _)| self.held.after(&None, index));
            for context in queue.map(|(_, held)| held.send.envelope.context).collect::<Vec<_>>() {
                self.name(context, sink);
            }
        }
    }

    fn name(&mut self, context: Context, sink: &mut impl Sink) {
        if context.is_derived() && self.named.insert(context) {
            sink.transmit(self.peer, Frame::HeldIn { context });
        }
    }

    /// Offers the earliest held messages that fit any sought subject, in order and with none left out.
    fn offer_run(&mut self, sink: &mut impl Sink) {
        if std::mem::take(&mut self.refused) {
            self.run_limit = (self.run_limit / 2).max(1);
        }
        let entry = |subject, (index, held): (usize, &Held)| Reverse((held.number, index, subject));
        let first_of = |subject| self.held.first(&Some(subject)).expect("a hit names a held message");
        // A message is under two subjects at most, so later hits cannot reach into the run.
        let hits = self.hits.iter().take(2 * self.run_limit);
        let mut next: BinaryHeap<_> = hits.map(|&(_, subject)| entry(subject, first_of(subject))).collect();
        while self.offers.len() < self.run_limit
            && let Some(Reverse((_, index, subject))) = next.pop()
        {
            next.extend(self.held.after(&Some(subject), index).map(|found| entry(subject, found)));
            if self.offers.back().is_none_or(|last| last.index != index) {
                let Send { request: id, envelope, .. } = self.held.get(index).expect("it is queued").send;
                let follows = !self.offers.is_empty();
                sink.transmit(self.peer, Frame::Offer { id, envelope, epoch: self.epoch, follows });
                self.offers.push_back(Offer { index, if_declined: Fate::Kept });
            }
        }
    }

    /// Ends a held send in this way, now or once its offer has been declined.
    fn end(&mut self, index: usize, fate: Fate, sink: &mut impl Sink) {
        match (self.offers.iter_mut().find(|offer| offer.index == index), fate) {
            (Some(offer), _) => offer.if_declined = fate,
            (None, Fate::Kept) => {}
            (None, Fate::Discarded) => {
                sink.push(Action::Discarded(self.remove(index).request));
                sink.transmit(self.peer, Frame::Discarded);
            }
            (None, Fate::Cancelled) => {
                sink.fail(self.remove(index).request, Failure::Cancelled);
                if self.holding {
                    // A probe may have seen the message in an offer.
                    sink.transmit(self.peer, Frame::Held { class: self.class });
                }
            }
        }
    }

    fn remove(&mut self, index: usize) -> Send {
        let send = self.held.remove(index).send;
        self.refresh_hits(&send.envelope);
        let context = send.envelope.context;
        if !self.named.is_empty() && self.held.first(&Some(Subject { context, tag: None })).is_none() {
            self.named.remove(&context);
        }
        send
    }

    fn refresh_hits(&mut self, envelope: &Envelope) {
        for subject in envelope.subjects() {
            self.refresh_hit(subject);
        }
    }

    fn refresh_hit(&mut self, subject: Subject) {
        let Some(hit) = self.sought.get_mut(&subject) else { return };
        let earliest = self.held.first(&Some(subject)).map(|(_, held)| held.number);
        if let Some(number) = std::mem::replace(hit, earliest) {
            self.hits.remove(&(number, subject));
        }
        match earliest {
            Some(number) => _ = self.hits.insert((number, subject)),
            None => self.exhausted.iter_mut().for_each(|exhausted| exhausted.push(subject)),
        }
    }
}
