//! The ring of watches, which tells a rank that has closed from one that is lost, though it had no lane to us.
//!
//! Each rank keeps a lane to the next one that is still in the ring, so every rank is watched by one. Whoever
//! sees a loss tells all its peers, and they pass it on. A rank with a lane of its own to the lost one ignores the
//! news and goes by what it sees itself.
//!
//! Closes are not spread, since every job ends with one for each rank. Instead a closing rank leaves the ring only
//! once the next has taken over all the closes that it knows of, its own among them. This is its *handover*. So a rank
//! whose dial is refused asks the next in the ring after the one that it dialled. If that knows of no close, the
//! dialled rank is lost. Only where a lost rank lies between the two, and may have taken the news with it, is the
//! previous one asked as well.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Links;
use super::closes::{Closes, Side};
use crate::peers::{CloseProgress, Exit, Peers};
use crate::{Failure, Frame, Rank, Sink};

pub(super) struct Ring {
    rank: Rank,
    size: u32,
    /// The next rank that is not known to be out of the ring, or this rank if there is none.
    watched: Rank,
    handover: Handover,
    lost: Vec<Rank>,
    closes: Closes,
}

/// How far this rank has come in leaving the ring.
#[derive(Clone, Copy, PartialEq)]
enum Handover {
    NotClosing,
    /// So many ranks that we have messages for are still being dialled. If the handover began now, such a rank could
    /// hear that we are gone, and refuse the lane.
    AwaitingDials(usize),
    /// The next rank has been told our closes, and has not answered.
    Begun,
    /// This rank has taken over. All ranks between ours and that one are out of the ring too.
    Done(Rank),
}

impl Ring {
    pub(super) fn new(rank: Rank, size: u32) -> Ring {
        let watched = (rank + 1) % size;
        Ring {
            rank,
            size,
            watched,
            handover: Handover::NotClosing,
            lost: Vec::new(),
            closes: Closes::default(),
        }
    }

    pub(super) fn neighbours(&self) -> [Rank; 2] {
        [self.rank.checked_sub(1).unwrap_or(self.size - 1), self.after(self.rank)]
    }

    pub(super) fn lost(&self) -> &[Rank] {
        &self.lost
    }

    /// Whether this rank is out of the ring.
    pub(super) fn has_left(&self) -> bool {
        matches!(self.handover, Handover::Done(_))
    }

    /// Whether a rank has refused a dial, and it is not yet known whether it has closed or is lost.
    pub(super) fn is_unexplained(&self, rank: Rank) -> bool {
        self.closes.is_unexplained(rank)
    }

    /// Tells a new peer of every loss so far.
    pub(super) fn handle_connected(&mut self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        self.closes.explain(peer);
        self.lost.iter().for_each(|&rank| links.transmit(peer, Frame::Lost { rank }));
    }

    /// Follows our `Closing` on a new lane.
    pub(super) fn handle_connected_while_closing(&mut self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        if let Handover::Done(rank) = self.handover {
            links.transmit(peer, Frame::HandedOver { rank });
        }
        self.handle_dial_ended(peer, links);
    }

    /// Nothing listens where the rank was.
    pub(super) fn handle_refusal(&mut self, rank: Rank, reason: Arc<str>, links: &mut Links<'_, impl Sink>) {
        self.closes.note_unexplained(rank, reason);
        if self.closes.contains(rank..=rank) || self.has_left() {
            return self.conclude(rank, links);
        }
        let mut ranks = self.closes.withdraw_inquiries(rank);
        ranks.push(rank);
        self.advance_watch(links);
        self.inquire_after(rank, ranks, links);
    }

    /// A dial has had no answer. Nobody is asked why: the next rank may be on the same dead host, so each further
    /// question could take as long again.
    pub(super) fn handle_timeout(&mut self, rank: Rank, reason: Arc<str>, links: &mut Links<'_, impl Sink>) {
        self.do_without_answer(rank, links);
        self.closes.note_unexplained(rank, reason);
        self.conclude(rank, links);
    }

    /// Fails all that waits for a dial, without counting the rank as gone.
    pub(super) fn abandon_dial(&mut self, rank: Rank, failure: &Failure, links: &mut Links<'_, impl Sink>) {
        links.end(rank, None, failure);
        self.handle_dial_ended(rank, links);
    }

    /// A rank cannot be asked, for lack of a lane. Decides what it was asked about from what is known now.
    pub(super) fn do_without_answer(&mut self, asked: Rank, links: &mut Links<'_, impl Sink>) {
        for rank in self.closes.withdraw_inquiries(asked) {
            if rank == self.rank { self.give_up_handover(links) } else { self.conclude(rank, links) }
        }
    }

    /// A rank has gone in this way.
    pub(super) fn handle_exit(&mut self, rank: Rank, mut exit: Exit, links: &mut Links<'_, impl Sink>) {
        links.peers().add_whereabouts(rank, &mut exit);
        self.closes.explain(rank);
        if matches!(exit, Exit::Closed) {
            self.closes.insert(rank..=rank);
        }
        self.record_exit(rank, exit, links);
        self.pass_over(rank, links);
        links.review_groups();
        self.handle_dial_ended(rank, links);
    }

    /// A peer reports that a rank is lost.
    pub(super) fn handle_lost(&mut self, peer: Rank, rank: Rank, links: &mut Links<'_, impl Sink>) {
        let peers = links.peers();
        let is_news = peers.is_idle(rank)
            || peers.is_dialing(rank)
            || matches!(peers.exit(rank), Some(Exit::Unreachable(_)));
        if rank != self.rank && is_news {
            self.handle_exit(rank, Exit::Lost(format!("rank {peer} reported it lost").into()), links);
        }
    }

    pub(super) fn handle_have_closed(
        &mut self,
        ranks: RangeInclusive<Rank>,
        links: &mut Links<'_, impl Sink>,
    ) {
        if ranks.is_empty() {
            return;
        }
        self.closes.insert(ranks.clone());
        for rank in self.closes.unexplained_among(ranks) {
            self.conclude(rank, links);
        }
        self.advance_handover(links);
    }

    /// A rank that has left the ring does not answer. Its `HandedOver` makes the peer ask the next one.
    pub(super) fn handle_inquire(&self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        if !self.has_left() {
            self.tell_closes(peer, links);
            links.transmit(peer, Frame::Informed);
        }
    }

    pub(super) fn handle_informed(&mut self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        if let Some((ranks, side, knows_all)) = self.closes.end_inquiry(peer) {
            self.handle_answer(peer, &ranks, side, knows_all, links);
        }
    }

    /// A peer has left the ring to a successor, so the ranks between those two have closed.
    pub(super) fn handle_handed_over(
        &mut self,
        peer: Rank,
        successor: Rank,
        links: &mut Links<'_, impl Sink>,
    ) {
        self.closes.insert(peer..=peer);
        // They are all recorded before the watch moves on, or it would dial each of them.
        for rank in self.between(peer, successor) {
            if rank != self.rank && links.peers().is_idle(rank) {
                self.closes.insert(rank..=rank);
                links.record_exit(rank, Exit::Closed);
            }
        }
        links.handle_close_progress(peer, CloseProgress::HandedOver);
        self.pass_over(peer, links);
        links.review_groups();
    }

    /// A rank has left the ring. The watch moves on, and whatever that rank was asked goes to the next.
    pub(super) fn pass_over(&mut self, rank: Rank, links: &mut Links<'_, impl Sink>) {
        let ranks = self.closes.withdraw_inquiries(rank);
        self.advance_watch(links);
        if !ranks.is_empty() {
            self.inquire_after(rank, ranks, links);
        }
    }

    /// Moves the watch to the next rank that is still in the ring, and makes sure of a lane to it.
    pub(super) fn advance_watch(&mut self, links: &mut Links<'_, impl Sink>) {
        if self.has_left() {
            return;
        }
        let before = self.watched;
        while self.is_out_of_ring(self.watched, links.peers()) {
            let passed = self.watched;
            self.watched = self.after(passed);
            // It is now our job to watch that rank, so nobody else would report it.
            if let Some(Exit::Unreachable(reason)) = links.peers().exit(passed) {
                self.record_exit(passed, Exit::Lost(reason.clone()), links);
            }
        }
        links.connect(self.watched);
        if self.watched != before {
            // The closes that a lost rank had taken over are lost with it, but we may know of them too.
            self.tell_closes(self.watched, links);
        }
    }

    /// This rank is closing. Its handover begins once so many dials have ended.
    pub(super) fn leave(&mut self, dials: usize, links: &mut Links<'_, impl Sink>) {
        if self.handover == Handover::NotClosing {
            self.handover = Handover::AwaitingDials(dials);
        }
        self.advance_handover(links);
    }

    /// Leaves the ring with no handover.
    pub(super) fn abort(&mut self) {
        self.handover = Handover::Done(self.rank);
    }

    /// Stops waiting for a rank to take over.
    pub(super) fn give_up_handover(&mut self, links: &mut Links<'_, impl Sink>) {
        if self.handover == Handover::Begun {
            self.finish_handover(self.after(self.rank), links);
        }
    }

    fn record_exit(&mut self, rank: Rank, exit: Exit, links: &mut Links<'_, impl Sink>) {
        let is_lost = matches!(exit, Exit::Lost(_));
        links.record_exit(rank, exit);
        if is_lost {
            self.lost.push(rank);
            links.spread_loss(rank);
        }
    }

    /// Decides what has become of an unexplained rank, from what is known now.
    fn conclude(&mut self, rank: Rank, links: &mut Links<'_, impl Sink>) {
        let Some(reason) = self.closes.explain(rank) else { return };
        if self.closes.contains(rank..=rank) {
            self.handle_exit(rank, Exit::Closed, links);
        } else if self.has_left() {
            // No request waits for that rank, and we are no longer told of closes, so it is not called lost.
            self.abandon_dial(rank, &Failure::Closed, links);
        } else if self.between(self.rank, self.watched).any(|passed| passed == rank) {
            self.handle_exit(rank, Exit::Lost(reason), links);
        } else {
            self.handle_exit(rank, Exit::Unreachable(reason), links);
        }
    }

    fn handle_dial_ended(&mut self, rank: Rank, links: &mut Links<'_, impl Sink>) {
        if links.end_delaying_handover(rank)
            && let Handover::AwaitingDials(dials) = &mut self.handover
        {
            *dials -= 1;
            self.advance_handover(links);
        }
    }

    /// Begins the handover once it is due. Ends it early if every rank has closed, since none is left to ask about us.
    fn advance_handover(&mut self, links: &mut Links<'_, impl Sink>) {
        if self.handover == Handover::AwaitingDials(0) {
            self.handover = Handover::Begun;
            self.closes.insert(self.rank..=self.rank);
            self.inquire_after(self.rank, vec![self.rank], links);
        }
        if self.closes.contains(0..=self.size - 1) {
            self.give_up_handover(links);
        }
    }

    /// Asks the next rank in the ring after this one about some ranks. If that is us, we know all there is to know.
    fn inquire_after(&mut self, rank: Rank, ranks: Vec<Rank>, links: &mut Links<'_, impl Sink>) {
        if self.has_left() {
            return;
        }
        match self.between(rank, self.rank).find(|&next| !self.is_out_of_ring(next, links.peers())) {
            Some(next) => self.inquire(next, ranks, Side::After, links),
            None => self.handle_answer(self.rank, &ranks, Side::After, true, links),
        }
    }

    fn inquire(&mut self, asked: Rank, ranks: Vec<Rank>, side: Side, links: &mut Links<'_, impl Sink>) {
        links.connect(asked);
        self.tell_closes(asked, links);
        links.transmit(asked, Frame::Inquire);
        self.closes.begin_inquiry(asked, ranks, side);
    }

    /// The informant has told us all the closes that it knows of. With `knows_all`, it knows all of ours too.
    fn handle_answer(
        &mut self,
        informant: Rank,
        ranks: &[Rank],
        side: Side,
        knows_all: bool,
        links: &mut Links<'_, impl Sink>,
    ) {
        for &rank in ranks {
            match self.second_witness(rank, informant, links.peers()).filter(|_| side == Side::After) {
                Some(witness) => self.inquire(witness, vec![rank], Side::Before, links),
                None => self.conclude(rank, links),
            }
        }
        if self.handover == Handover::Begun && ranks.contains(&self.rank) {
            if knows_all {
                self.finish_handover(informant, links);
            } else {
                self.inquire_after(self.rank, vec![self.rank], links);
            }
        }
    }

    /// The rank that watches an unexplained one, if the informant may have missed its close.
    fn second_witness(&self, rank: Rank, informant: Rank, peers: &Peers) -> Option<Rank> {
        let may_be_lost =
            |other| matches!(peers.exit(other), Some(Exit::Lost(_))) || self.is_unexplained(other);
        if !(self.is_unexplained(rank) && self.between(rank, informant).any(may_be_lost)) {
            return None;
        }
        self.between(self.rank, rank).filter(|&other| !self.is_out_of_ring(other, peers)).last()
    }

    fn finish_handover(&mut self, successor: Rank, links: &mut Links<'_, impl Sink>) {
        // A peer takes the ranks before the successor that we name for closed, unless it has heard of their loss.
        // So we name no rank beyond one whose end is in doubt.
        let is_settled = |rank: Rank| match links.peers().exit(rank) {
            Some(exit) => !matches!(exit, Exit::Unreachable(_)),
            None => links.peers().has_reached(rank, CloseProgress::HandedOver),
        };
        let successor =
            self.between(self.rank, successor).find(|&rank| !is_settled(rank)).unwrap_or(successor);
        self.handover = Handover::Done(successor);
        for rank in self.closes.unexplained_among(0..=Rank::MAX) {
            self.conclude(rank, links);
        }
        for peer in links.peers().linked_ranks() {
            if links.peers().is_open(peer) {
                links.transmit(peer, Frame::HandedOver { rank: successor });
                links.advance_close(peer, true);
            }
        }
    }

    fn tell_closes(&self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        for ranks in self.closes.ranges() {
            links.transmit(peer, Frame::HaveClosed { first: *ranks.start(), last: *ranks.end() });
        }
    }

    fn is_out_of_ring(&self, rank: Rank, peers: &Peers) -> bool {
        peers.has_reached(rank, CloseProgress::HandedOver) || self.is_unexplained(rank)
    }

    /// The ranks after one and before another, counting round the ring. That is all others if the two are the same.
    fn between(&self, one: Rank, other: Rank) -> impl Iterator<Item = Rank> + use<> {
        let size = self.size;
        (1..size).map(move |step| (one + step) % size).take_while(move |&rank| rank != other)
    }

    fn after(&self, rank: Rank) -> Rank {
        (rank + 1) % self.size
    }
}
