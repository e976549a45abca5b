//! The ring of watches, which tells a rank that has closed from one that is lost, though it had no link to us.
//!
//! Each rank keeps a link to the next one that is still in the ring, so every rank is watched by one. Whoever
//! witnesses a loss tells its links, and they pass it on. A rank with a link of its own to the lost one ignores the
//! news and goes by what it sees itself.
//!
//! Closes are not spread, since every job ends with one for each rank. Instead a closing rank leaves the ring only
//! once the next has taken over all the closes that it knows of, its own among them. So a rank whose dial is refused
//! asks the next in the ring after the one that it dialled. If that knows of no close, the rank is lost. Only
//! where a lost rank lies between the two, and may have taken the news with it, is the previous one asked as well.

use std::sync::Arc;

use super::Endpoint;
use crate::action::SinkExt;
use crate::peer::{Exit, Farewell, Standing, Voice};
use crate::watch::{Handover, Side};
use crate::{Failure, Frame, Rank, Sink, Violation};

impl Endpoint {
    /// A closing rank stops looking for one to take over from it. Its close may then be taken for a loss by ranks
    /// that have no link to it.
    pub fn give_up_handover(&mut self, sink: &mut impl Sink) {
        if self.watch.handover == Handover::Begun {
            self.finish_handover(self.after(self.rank), sink);
        }
    }

    /// Frames about other ranks, and about the peer's place in the ring.
    pub(super) fn handle_as_neighbour(
        &mut self,
        peer: Rank,
        frame: Frame,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        match frame {
            Frame::Lost { rank } | Frame::HandedOver { rank } | Frame::HaveClosed { last: rank, .. }
                if rank >= self.size() =>
            {
                return Err(Violation("it named a rank outside the job"));
            }
            Frame::Lost { rank } if rank != self.rank => {
                let standing = &self.peers[rank as usize];
                if matches!(standing, Standing::Untouched | Standing::Gone(Exit::Unreachable(_)))
                    || self.is_dialing(rank)
                {
                    self.handle_exit(rank, Exit::Lost(format!("rank {peer} reported it lost").into()), sink);
                }
            }
            Frame::HaveClosed { first, last } if first <= last => {
                self.watch.note_closed(first..=last);
                for rank in self.watch.unexplained_among(first..=last) {
                    self.conclude(rank, sink);
                }
                self.advance_handover(sink);
            }
            Frame::Inquire if !self.watch.is_handed_over() => {
                self.tell_closes(peer, sink);
                sink.transmit(peer, Frame::Informed);
            }
            Frame::Informed => self.handle_informed(peer, sink),
            Frame::HandedOver { rank } => self.handle_handed_over(peer, rank, sink),
            _ => {}
        }
        Ok(())
    }

    /// Nothing listens where the rank was.
    pub(super) fn handle_refusal(&mut self, rank: Rank, reason: Arc<str>, sink: &mut impl Sink) {
        self.watch.note_unexplained(rank, reason);
        if self.watch.have_closed(rank..=rank) || self.watch.is_handed_over() {
            return self.conclude(rank, sink);
        }
        let mut ranks = self.watch.withdraw_inquiries(rank);
        ranks.push(rank);
        self.advance_watch(sink);
        self.inquire_after(rank, ranks, sink);
    }

    /// Gives its verdict to a rank that is unexplained, from what is known now.
    pub(super) fn conclude(&mut self, rank: Rank, sink: &mut impl Sink) {
        let Some(reason) = self.watch.explain(rank) else { return };
        if self.watch.have_closed(rank..=rank) {
            self.handle_exit(rank, Exit::Closed, sink);
        } else if self.watch.is_handed_over() {
            // Nothing waits for it, and nobody tells us the truth any more.
            self.drop_link(rank, Standing::Untouched, &Failure::Closed, sink);
        } else if self.between(self.rank, self.watch.target).any(|passed| passed == rank) {
            self.handle_exit(rank, Exit::Lost(reason), sink);
        } else {
            self.handle_exit(rank, Exit::Unreachable(reason), sink);
        }
    }

    /// A rank that was asked has left the ring, so the next must answer for it.
    pub(super) fn pass_over(&mut self, rank: Rank, sink: &mut impl Sink) {
        let ranks = self.watch.withdraw_inquiries(rank);
        self.advance_watch(sink);
        if !ranks.is_empty() {
            self.inquire_after(rank, ranks, sink);
        }
    }

    /// A rank cannot be asked, for lack of a connection.
    pub(super) fn do_without_answer(&mut self, rank: Rank, sink: &mut impl Sink) {
        for rank in self.watch.withdraw_inquiries(rank) {
            if rank == self.rank { self.give_up_handover(sink) } else { self.conclude(rank, sink) }
        }
    }

    pub(super) fn advance_watch(&mut self, sink: &mut impl Sink) {
        if self.watch.is_handed_over() {
            return;
        }
        let before = self.watch.target;
        while self.is_out_of_ring(self.watch.target) {
            let passed = self.watch.target;
            self.watch.target = self.after(passed);
            if let Standing::Gone(Exit::Unreachable(reason)) = &self.peers[passed as usize] {
                self.peers[passed as usize] = Standing::Gone(Exit::Lost(reason.clone()));
                self.spread_loss(passed, sink);
            }
        }
        self.connect(self.watch.target, sink);
        if self.watch.target != before {
            // What a lost rank had taken over is lost with it, but we may know as much.
            self.tell_closes(self.watch.target, sink);
        }
    }

    /// Begins the handover once it is due, and ends it early if no rank stays that could ask.
    ///
    /// It is not due while a dial has messages behind it: that rank would hear that we are gone, and turn us away.
    pub(super) fn advance_handover(&mut self, sink: &mut impl Sink) {
        if self.watch.handover == Handover::NotBegun && self.closing && self.unreached.is_empty() {
            self.watch.handover = Handover::Begun;
            self.watch.note_closed(self.rank..=self.rank);
            self.inquire_after(self.rank, vec![self.rank], sink);
        }
        if self.watch.have_closed(0..=self.size() - 1) {
            self.give_up_handover(sink);
        }
    }

    /// Asks the next rank in the ring after this one about some ranks. If that is us, we know all there is to know.
    fn inquire_after(&mut self, rank: Rank, ranks: Vec<Rank>, sink: &mut impl Sink) {
        if self.watch.is_handed_over() {
            return;
        }
        let Some(next) = self.between(rank, self.rank).find(|&next| !self.is_out_of_ring(next)) else {
            return self.handle_answer(self.rank, &ranks, Side::After, true, sink);
        };
        self.inquire(next, ranks, Side::After, sink);
    }

    fn inquire(&mut self, asked: Rank, ranks: Vec<Rank>, side: Side, sink: &mut impl Sink) {
        self.connect(asked, sink);
        self.tell_closes(asked, sink);
        self.say_when_open(asked, Frame::Inquire, sink);
        self.watch.begin_inquiry(asked, ranks, side);
    }

    fn handle_informed(&mut self, peer: Rank, sink: &mut impl Sink) {
        if let Some(inquiry) = self.watch.end_inquiry(peer) {
            self.handle_answer(peer, &inquiry.ranks, inquiry.side, self.watch.is_current(&inquiry), sink);
        }
    }

    /// The rank that watches an unexplained one, if the informant may have missed its close.
    fn second_witness(&self, rank: Rank, informant: Rank) -> Option<Rank> {
        let is_lost = |other: Rank| matches!(self.peers[other as usize], Standing::Gone(Exit::Lost(_)));
        let is_doubtful = |other| is_lost(other) || self.watch.is_unexplained(other);
        let may_have_missed =
            self.watch.is_unexplained(rank) && self.between(rank, informant).any(is_doubtful);
        may_have_missed
            .then(|| self.between(self.rank, rank).filter(|&other| !self.is_out_of_ring(other)).last())?
    }

    fn handle_answer(
        &mut self,
        informant: Rank,
        ranks: &[Rank],
        side: Side,
        knows_all: bool,
        sink: &mut impl Sink,
    ) {
        for &rank in ranks {
            match self.second_witness(rank, informant).filter(|_| side == Side::After) {
                Some(witness) => self.inquire(witness, vec![rank], Side::Before, sink),
                None => self.conclude(rank, sink),
            }
        }
        if self.watch.handover == Handover::Begun && ranks.contains(&self.rank) {
            if knows_all {
                self.finish_handover(informant, sink);
            } else {
                self.inquire_after(self.rank, vec![self.rank], sink);
            }
        }
    }

    fn finish_handover(&mut self, successor: Rank, sink: &mut impl Sink) {
        // Whoever is told takes the ranks on the way for closed, unless it has heard of their loss.
        let is_settled = |rank: Rank| match &self.peers[rank as usize] {
            Standing::Gone(exit) => !matches!(exit, Exit::Unreachable(_)),
            standing => standing.has_reached(Farewell::HandedOver),
        };
        let successor =
            self.between(self.rank, successor).find(|&rank| !is_settled(rank)).unwrap_or(successor);
        self.watch.handover = Handover::Done(successor);
        for rank in self.watch.unexplained_among(0..=Rank::MAX) {
            self.conclude(rank, sink);
        }
        for peer in self.active.iter().copied().collect::<Vec<_>>() {
            if self.peers[peer as usize].is_speaking() {
                sink.transmit(peer, Frame::HandedOver { rank: successor });
                self.advance_farewell(peer, sink);
            }
        }
    }

    fn handle_handed_over(&mut self, peer: Rank, successor: Rank, sink: &mut impl Sink) {
        self.watch.note_closed(peer..=peer);
        let skipped = self.between(peer, successor);
        let unmet = skipped
            .filter(|&rank| rank != self.rank && matches!(self.peers[rank as usize], Standing::Untouched));
        let unmet: Vec<Rank> = unmet.collect();
        // All at once, or the watch would dial each in turn.
        for &rank in &unmet {
            self.watch.note_closed(rank..=rank);
            self.groups.count_exit(rank);
            self.peers[rank as usize] = Standing::Gone(Exit::Closed);
        }
        self.handle_farewell(peer, Farewell::HandedOver, sink);
        self.fail_deserted(sink);
    }

    fn tell_closes(&mut self, peer: Rank, sink: &mut impl Sink) {
        let frames =
            self.watch.closed().map(|ranks| Frame::HaveClosed { first: *ranks.start(), last: *ranks.end() });
        for frame in frames.collect::<Vec<_>>() {
            self.say_when_open(peer, frame, sink);
        }
    }

    /// Sends a frame now, or first thing once the peer's dial has ended.
    pub(super) fn say_when_open(&mut self, peer: Rank, frame: Frame, sink: &mut impl Sink) {
        match self.peers[peer as usize].active() {
            Some(link) if link.voice == Voice::Speaking => sink.transmit(peer, frame),
            Some(link) if link.voice == Voice::Dialing => link.first_words.push(frame),
            _ => {}
        }
    }

    fn is_out_of_ring(&self, rank: Rank) -> bool {
        self.peers[rank as usize].has_reached(Farewell::HandedOver) || self.watch.is_unexplained(rank)
    }

    /// The ranks after one and before another, counting round the ring. That is all others if the two are the same.
    fn between(&self, one: Rank, other: Rank) -> impl Iterator<Item = Rank> + use<> {
        let size = self.size();
        (1..size).map(move |step| (one + step) % size).take_while(move |&rank| rank != other)
    }

    fn after(&self, rank: Rank) -> Rank {
        (rank + 1) % self.size()
    }
}
