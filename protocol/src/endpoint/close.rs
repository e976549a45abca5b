//! Closing: `Closing` ends matching, `Closed` ends a link once nothing is on its way over it.
//!
//! `Closing` leaves at once, and fails whatever needs more from this rank: the peer's unmatched sends, and its
//! receives that none of our remaining messages fits. So nobody waits for a rank that waits to close.
//! A link is dropped only after both have said `Closed`, so nothing sent is still in a socket by then.

use super::Endpoint;
use crate::action::SinkExt;
use crate::ledger::Ledger;
use crate::peer::{Farewell, Standing, Voice};
use crate::watch::Handover;
use crate::{Action, Failure, Frame, Rank, Sink};

impl Endpoint {
    /// Withdraws every receive, refuses new requests, and lets the sends finish.
    pub fn close(&mut self, sink: &mut impl Sink) {
        if std::mem::replace(&mut self.closing, true) {
            return;
        }
        let peers: Vec<Rank> = self.active.iter().copied().collect();
        self.ledgers.iter_mut().for_each(Ledger::close_all);
        for &peer in &peers {
            self.stop_listening(peer, &Failure::Closed, sink);
            if self.is_dialing(peer)
                && self.peers[peer as usize].active().is_some_and(|link| !link.is_quiet())
            {
                self.unreached.insert(peer);
            }
        }
        for send in self.leave_gaps(self.rank, &Failure::Closed, sink) {
            sink.fail(send, Failure::Closed);
        }
        for spot in self.unexpected.iter().map(|(spot, _)| spot).collect::<Vec<_>>() {
            self.forget(spot, sink);
        }
        self.fail_all_postings(&Failure::Closed, sink);
        for peer in peers {
            self.say_closing(peer, sink);
        }
        self.advance_handover(sink);
    }

    /// Closes without waiting: every request fails, and peers see this rank as lost.
    pub fn abort(&mut self, sink: &mut impl Sink) {
        self.unreached.clear();
        self.watch.handover = Handover::Done(self.rank);
        self.ledgers.iter_mut().for_each(Ledger::close_all);
        for peer in self.active.iter().copied().collect::<Vec<_>>() {
            self.drop_link(peer, Standing::Untouched, &Failure::Closed, sink);
        }
        self.close(sink);
    }

    /// Whether it has begun to close.
    pub fn is_closing(&self) -> bool {
        self.closing
    }

    /// Whether it has closed, and no link is left.
    pub fn is_finished(&self) -> bool {
        self.closing && self.active.is_empty()
    }

    /// The failure for what was on its way over a link that has been dropped.
    pub fn failure_of(&self, peer: Rank) -> Failure {
        match &self.peers[peer as usize] {
            Standing::Gone(exit) => exit.failure(peer),
            _ => Failure::Closed,
        }
    }

    pub(super) fn say_closing(&mut self, peer: Rank, sink: &mut impl Sink) {
        if let Some(link) = self.peers[peer as usize].active().filter(|link| link.voice == Voice::Speaking) {
            link.backlogs.iter_mut().for_each(|backlog| backlog.close(sink));
            sink.transmit(peer, Frame::Closing);
            for (backlog, ledger) in link.backlogs.iter_mut().zip(&mut self.ledgers) {
                backlog.advance(&mut link.outgoing, ledger, sink);
            }
        }
    }

    pub(super) fn handle_farewell(&mut self, peer: Rank, farewell: Farewell, sink: &mut impl Sink) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        let before = link.farewell;
        link.farewell = before.max(farewell);
        if before == Farewell::None {
            link.fail_unmatched_sends(&Failure::PeerClosed(peer), sink);
            self.seeks.iter_mut().for_each(|seeks| seeks.handle_closing(peer));
            self.groups.count_exit(peer);
            self.fail_hopeless(peer, sink);
        }
        if farewell >= Farewell::HandedOver {
            self.pass_over(peer, sink);
        }
    }

    /// A dial has ended, either way.
    pub(super) fn handle_dial_ended(&mut self, peer: Rank, sink: &mut impl Sink) {
        if self.unreached.remove(&peer) {
            self.advance_handover(sink);
        }
    }

    /// Says `Closed`, and then hangs up, as soon as each is due. A closing rank keeps its links until it is out of
    /// the ring, since it may need any of them for that.
    pub(super) fn advance_farewell(&mut self, peer: Rank, sink: &mut impl Sink) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        let heard_closed = link.farewell == Farewell::Closed;
        let says_closed =
            link.voice == Voice::Speaking && (self.watch.is_handed_over() || heard_closed) && link.is_quiet();
        if says_closed {
            link.voice = Voice::SaidClosed;
            sink.transmit(peer, Frame::Closed);
        }
        if link.voice == Voice::SaidClosed && heard_closed {
            link.voice = Voice::HungUp;
            sink.push(Action::HangUp(peer));
        }
        if says_closed {
            self.stop_listening(peer, &Failure::PeerClosed(peer), sink);
        }
    }
}
