//! The sends to one peer, in one class, that have not departed. They go in order as credit allows.
//!
//! If the receiver has no room, they are *held*. The receiver is told so, and may then seek them out of order: it names
//! the subjects that it wants, and is offered the earliest messages that fit.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use super::outgoing::Outgoing;
use super::sender::PendingSend;
use crate::action::SinkExt;
use crate::chains::{Chains, Keyed};
use crate::{
    Action, Class, Context, Envelope, Failure, Frame, Map, Rank, RequestId, Set, Sink, Subject, Violation,
};

/// A receiver may seek this many subjects at once. Each stands for a receive that it has posted, and takes
/// memory here that no budget covers.
pub(crate) const MAX_SOUGHT: usize = if cfg!(test) { 1 << 12 } else { 1 << 22 };

/// Offers come in runs of up to this many, which grow as they are accepted. With one offer out at a time, a stream of
/// messages behind held ones was nine times slower.
const MAX_RUN: usize = 256;

pub(super) struct Backlog {
    peer: Rank,
    class: Class,
    held: Chains<Held, 3>,
    next_number: u64,
    /// The receiver has been told that messages are held.
    holding: bool,
    /// The contexts that it has been told they are in, in case it has dropped one.
    named: Set<Context>,
    /// Once this rank is closing: the sought subjects that no message fits, until the receiver is told so.
    exhausted: Option<Vec<Subject>>,
    /// The offers that have had no answer, oldest first.
    offers: VecDeque<Offer>,
    /// How many offers the next run may have. It grows with each one accepted, and halves after a run with a refusal.
    run_limit: usize,
    /// An offer of the latest run was declined.
    refused: bool,
    /// The receiver's subjects, each with the number of the earliest held message that fits it.
    sought: Map<Subject, Option<u64>>,
    /// The subjects that have such a message, earliest first.
    hits: BTreeSet<(u64, Subject)>,
    /// How many `Seek` frames have come.
    epoch: u64,
}

struct Held {
    send: PendingSend,
    number: u64,
}

impl Keyed<3> for Held {
    /// `None` is the queue of all held messages.
    type Key = Option<Subject>;
    fn keys(&self) -> [Option<Subject>; 3] {
        let [tagged, any_tag] = self.send.envelope.subjects();
        [None, Some(tagged), Some(any_tag)]
    }
    fn position(key: &Option<Subject>) -> usize {
        key.map_or(0, |subject| if subject.tag.is_some() { 1 } else { 2 })
    }
}

struct Offer {
    index: u32,
    if_declined: Disposal,
}

/// What becomes of a held send.
#[derive(Clone, Copy, PartialEq)]
enum Disposal {
    Kept,
    Cancelled,
    Discarded,
}

impl Backlog {
    pub(super) fn new(peer: Rank, class: Class) -> Backlog {
        Backlog {
            peer,
            class,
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

    /// Adds a send at the back, and returns its index.
    #[inline(never)]
    pub(super) fn push(&mut self, send: PendingSend, sink: &mut impl Sink) -> u32 {
        self.next_number += 1;
        let index = self.held.push(Held { send, number: self.next_number });
        self.refresh_hits(&send.envelope);
        if self.holding {
            self.name(send.envelope.context, sink);
        }
        index
    }

    /// The oldest send, with its index.
    pub(super) fn first(&self) -> Option<(u32, PendingSend)> {
        self.held.first(&None).map(|(index, held)| (index, held.send))
    }

    pub(super) fn has_offers_out(&self) -> bool {
        !self.offers.is_empty()
    }

    /// The last send has left. Tells the receiver, if it knew of held ones.
    pub(super) fn report_drained(&mut self, sink: &mut impl Sink) {
        if std::mem::take(&mut self.holding) {
            sink.transmit(self.peer, Frame::Drained { class: self.class });
        }
    }

    /// While closing, tells the receiver of the subjects that it has come to seek in vain.
    pub(super) fn report_exhausted(&mut self, sink: &mut impl Sink) {
        for subject in self.exhausted.iter_mut().flat_map(std::mem::take).filter(|_| self.holding) {
            sink.transmit(self.peer, Frame::NoneLeft { subject });
        }
    }

    /// Comes before our `Closing`. No more sends will be added, so from now on the receiver is told which of its
    /// subjects no message fits. If it has not had `Held` by the `Closing`, it assumes that no message is left at all.
    pub(super) fn close(&mut self, sink: &mut impl Sink) {
        if !self.is_empty() {
            self.begin_holding(sink);
        }
        let unmet = self.sought.iter().filter(|(_, hit)| hit.is_none());
        self.exhausted = Some(unmet.map(|(&subject, _)| subject).collect());
    }

    /// The receiver has dropped a context: ends the sends in it.
    pub(super) fn handle_dropped(&mut self, context: Context, sink: &mut impl Sink) {
        self.named.remove(&context);
        let key = Some(Subject { context, tag: None });
        let queue = std::iter::successors(self.held.first(&key), |&(index, _)| self.held.after(&key, index));
        for index in queue.map(|(index, _)| index).collect::<Vec<_>>() {
            self.end(index, Disposal::Discarded, sink);
        }
    }

    /// Cancels a send, and returns false if it is no longer here.
    pub(super) fn cancel(&mut self, index: u32, request: RequestId, sink: &mut impl Sink) -> bool {
        if !self.contains(index, request) {
            return false;
        }
        self.end(index, Disposal::Cancelled, sink);
        true
    }

    pub(super) fn handle_seek(&mut self, subject: Subject) -> Result<(), Violation> {
        if self.sought.len() >= MAX_SOUGHT {
            return Err(Violation("it waits for more than 4,194,304 different tags of held messages"));
        }
        self.epoch += 1;
        self.sought.entry(subject).or_default();
        self.refresh_hit(subject);
        Ok(())
    }

    pub(super) fn handle_forget(&mut self, subject: Subject) {
        if let Some(Some(number)) = self.sought.remove(&subject) {
            self.hits.remove(&(number, subject));
        }
    }

    pub(super) fn handle_forget_all(&mut self) {
        self.sought = Map::default();
        self.hits.clear();
    }

    pub(super) fn handle_answer(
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
            if if_declined == Disposal::Cancelled {
                outgoing.revoke(send.request, sink);
            }
        } else {
            self.end(index, if_declined, sink);
        }
        Ok(())
    }

    /// Fails everything here, and starts afresh.
    pub(super) fn fail(&mut self, failure: &Failure, sink: &mut impl Sink) {
        for (_, held) in self.held.iter() {
            sink.fail(held.send.request, failure.clone());
        }
        *self = Backlog::new(self.peer, self.class);
    }

    pub(super) fn contains(&self, index: u32, request: RequestId) -> bool {
        self.held.get(index).is_some_and(|held| held.send.request == request)
    }

    pub(super) fn sought_count(&self) -> usize {
        self.sought.len()
    }

    pub(super) fn len(&self) -> usize {
        self.held.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// The receiver has no room for the oldest send. Says that we hold messages, and offers those that it seeks.
    pub(super) fn hold(&mut self, sink: &mut impl Sink) {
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

    /// Tells the receiver that messages are held in this context, unless it knows or cannot drop it.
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
        let entry = |subject, (index, held): (u32, &Held)| Reverse((held.number, index, subject));
        let first_of = |subject| self.held.first(&Some(subject)).expect("a hit names a held message");
        // A message is under two subjects at most, so later hits cannot reach into the run.
        let hits = self.hits.iter().take(2 * self.run_limit);
        let mut next: BinaryHeap<_> = hits.map(|&(_, subject)| entry(subject, first_of(subject))).collect();
        while self.offers.len() < self.run_limit
            && let Some(Reverse((_, index, subject))) = next.pop()
        {
            next.extend(self.held.after(&Some(subject), index).map(|found| entry(subject, found)));
            if self.offers.back().is_none_or(|last| last.index != index) {
                let PendingSend { request: id, envelope, .. } =
                    self.held.get(index).expect("it is queued").send;
                let follows = !self.offers.is_empty();
                sink.transmit(self.peer, Frame::Offer { id, envelope, epoch: self.epoch, follows });
                self.offers.push_back(Offer { index, if_declined: Disposal::Kept });
            }
        }
    }

    /// Ends a held send in this way, now or once its offer has been declined.
    fn end(&mut self, index: u32, disposal: Disposal, sink: &mut impl Sink) {
        match (self.offers.iter_mut().find(|offer| offer.index == index), disposal) {
            (Some(offer), _) => offer.if_declined = disposal,
            (None, Disposal::Kept) => {}
            (None, Disposal::Discarded) => {
                sink.push(Action::Discarded(self.remove(index).request));
                sink.transmit(self.peer, Frame::Discarded);
            }
            (None, Disposal::Cancelled) => {
                sink.fail(self.remove(index).request, Failure::Cancelled);
                if self.holding {
                    // A probe may have seen the message in an offer. Another `Held` makes the receiver forget those.
                    sink.transmit(self.peer, Frame::Held { class: self.class });
                }
            }
        }
    }

    pub(super) fn remove(&mut self, index: u32) -> PendingSend {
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
