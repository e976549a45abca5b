//! What a lane's opening, closing or end does to the peer table, the budget and the matcher.

use crate::action::SinkExt;
use crate::budget::Budget;
use crate::matcher::Matcher;
use crate::peers::{CloseProgress, Exit, Peers};
use crate::{Action, Arrival, Failure, Frame, Rank, Sink};

/// The rest of the endpoint, borrowed for the length of one event. [`Membership`](super::Membership) decides what has
/// become of a rank, and carries that out through these methods.
pub(crate) struct Links<'a, S> {
    peers: &'a mut Peers,
    matcher: &'a mut Matcher,
    budget: &'a mut Budget,
    sink: &'a mut S,
}

impl<'a, S: Sink> Links<'a, S> {
    pub(crate) fn new(
        peers: &'a mut Peers,
        matcher: &'a mut Matcher,
        budget: &'a mut Budget,
        sink: &'a mut S,
    ) -> Self {
        Links { peers, matcher, budget, sink }
    }

    pub(super) fn peers(&self) -> &Peers {
        self.peers
    }

    pub(super) fn connect(&mut self, rank: Rank) {
        self.peers.connect(rank, self.sink);
    }

    /// Sends a frame now, or once the dial to the rank has succeeded. With no lane, it is dropped.
    pub(super) fn transmit(&mut self, rank: Rank, frame: Frame) {
        if let Some(peer) = self.peers.get_mut(rank) {
            peer.transmit_when_open(frame, self.sink);
        }
    }

    /// A lane has opened. Sends the frames that waited for that.
    pub(super) fn open(&mut self, peer: Rank) {
        self.peers.link(peer).handle_connected(self.sink);
    }

    pub(super) fn grant_first_credit(&mut self, peer: Rank) {
        self.budget.open(peer, self.peers, self.sink);
    }

    /// This rank begins to close. Returns how many dials its handover must wait for.
    pub(super) fn close(&mut self) -> usize {
        let (linked, mut dials) = (self.peers.linked_ranks(), 0);
        self.budget.close_all(self.peers);
        for &peer in &linked {
            self.stop_listening(peer, &Failure::Closed);
            dials += usize::from(self.peers[peer].begin_delaying_handover());
        }
        self.matcher.close(self.peers, self.budget, self.sink);
        linked.into_iter().for_each(|peer| self.say_closing(peer));
        dials
    }

    /// Drops every lane at once.
    pub(super) fn abort(&mut self) {
        self.budget.close_all(self.peers);
        for peer in self.peers.linked_ranks() {
            self.end(peer, None, &Failure::Closed);
        }
    }

    pub(super) fn say_closing(&mut self, peer: Rank) {
        self.peers[peer].say_closing(self.budget, self.sink);
    }

    /// The dial to a rank has ended, either way. Returns whether the handover was waiting for that.
    pub(super) fn end_delaying_handover(&mut self, rank: Rank) -> bool {
        self.peers.get_mut(rank).is_some_and(|peer| peer.end_delaying_handover())
    }

    /// A linked peer has come this far in closing.
    pub(super) fn handle_close_progress(&mut self, peer: Rank, progress: CloseProgress) {
        if self.peers[peer].handle_close_progress(progress, self.sink) {
            self.matcher.sources().count_exit(peer);
            self.matcher.sources().fail_unsatisfiable_from(peer, self.peers, self.sink);
        }
    }

    /// Says `Closed` to a peer, and then hangs up, as soon as each is due.
    pub(super) fn advance_close(&mut self, rank: Rank, has_left_ring: bool) {
        if self.peers.get_mut(rank).is_some_and(|peer| peer.advance_close(has_left_ring, self.sink)) {
            self.stop_listening(rank, &Failure::PeerClosed(rank));
        }
    }

    /// A rank has gone in this way. Its lane ends, if it has one.
    pub(super) fn record_exit(&mut self, rank: Rank, exit: Exit) {
        if !self.peers.has_reached(rank, CloseProgress::Closing) {
            self.matcher.sources().count_exit(rank);
        }
        let failure = exit.failure(rank);
        self.end(rank, Some(exit), &failure);
    }

    /// Drops the lane to a rank, and fails all that involves the rank. With no exit, it may be dialled again.
    pub(super) fn end(&mut self, rank: Rank, exit: Option<Exit>, failure: &Failure) {
        if !self.peers.unlink(rank, exit) {
            return;
        }
        self.stop_listening(rank, failure);
        let gaps: Vec<Arrival> = self.peers[rank].incoming().iter().map(|(_, arrival)| arrival).collect();
        gaps.iter().for_each(|gap| self.matcher.handle_gap(gap, self.peers, self.budget, self.sink));
        self.sink.push(Action::Disconnect(rank, failure.clone()));
        self.peers[rank].fail_transfers(failure, self.sink);
        self.matcher.sources().fail_all_from(rank, failure, self.peers, self.sink);
    }

    /// Tells every open lane, and the receives from any source, that a rank is lost.
    pub(super) fn spread_loss(&mut self, rank: Rank) {
        for peer in self.peers.all_linked().filter(|peer| peer.is_open()) {
            self.sink.transmit(peer.rank(), Frame::Lost { rank });
        }
        self.notify_groups(rank, &self.peers.failure_of(rank));
    }

    /// Gives bad news of a rank to the receives from any source.
    pub(super) fn notify_groups(&mut self, rank: Rank, failure: &Failure) {
        self.matcher.sources().notify_groups(rank, failure, self.peers, self.sink);
    }

    /// Ranks have left, so some receives from any source may have nobody to wait for.
    pub(super) fn review_groups(&mut self) {
        self.matcher.sources().review_groups(self.peers, self.sink);
    }

    fn stop_listening(&mut self, peer: Rank, failure: &Failure) {
        self.budget.close(peer, self.peers, self.sink);
        self.matcher.stop_listening(peer, failure, self.peers, self.budget, self.sink);
    }
}
