//! Closing: `Closing` ends matching, `Closed` ends a link once nothing is on its way over it.
//!
//! `Closing` fails the peer's unmatched sends, so two ranks that close at once never wait for each other.
//! A link is dropped only after both have said `Closed`, so nothing sent is still in a socket by then.

use super::Endpoint;
use crate::peer::{Farewell, Standing, Voice};
use crate::{Action, Failure, Frame, Rank};

impl Endpoint {
    /// Withdraws every receive, refuses new requests, and lets the sends finish.
    pub fn close(&mut self) {
        if std::mem::replace(&mut self.closing, true) {
            return;
        }
        let peers: Vec<Rank> = self.active.iter().copied().collect();
        for &peer in &peers {
            self.stop_listening(peer, &Failure::Closed);
            if self.is_dialing(peer)
                && self.peers[peer as usize].active().is_some_and(|link| !link.is_quiet())
            {
                self.unreached.insert(peer);
            }
        }
        for send in self.leave_gaps(self.rank, &Failure::Closed) {
            self.actions.fail(send, Failure::Closed);
        }
        for spot in self.unexpected.iter().map(|(spot, _)| spot).collect::<Vec<_>>() {
            self.forget(spot);
        }
        self.fail_postings(|_| true, &Failure::Closed);
        for peer in peers {
            if self.peers[peer as usize].is_speaking() {
                self.actions.transmit(peer, Frame::Closing);
                self.advance_farewell(peer);
            }
        }
    }

    /// Closes without waiting: every request fails, and peers see this rank as lost.
    pub fn abort(&mut self) {
        self.unreached.clear();
        for peer in self.active.iter().copied().collect::<Vec<_>>() {
            self.drop_link(peer, Standing::Untouched, &Failure::Closed);
        }
        self.close();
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

    pub(super) fn handle_farewell(&mut self, peer: Rank, farewell: Farewell) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.farewell = farewell;
            link.fail_unmatched_sends(&Failure::PeerClosed(peer), &mut self.actions);
        }
    }

    /// A dial has ended, either way. No link may say `Closed` before the last such: its peer would pass on that
    /// we are gone, and the rank that we were dialling would turn us and our messages away.
    pub(super) fn handle_dial_ended(&mut self, peer: Rank) {
        if self.unreached.remove(&peer) && self.unreached.is_empty() {
            for peer in self.active.iter().copied().collect::<Vec<_>>() {
                self.advance_farewell(peer);
            }
        }
    }

    /// Says `Closed`, and then hangs up, as soon as each is due.
    pub(super) fn advance_farewell(&mut self, peer: Rank) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        let heard_closed = link.farewell == Farewell::Closed;
        let says_closed = link.voice == Voice::Speaking
            && (self.closing || heard_closed)
            && link.is_quiet()
            && self.unreached.is_empty();
        if says_closed {
            link.voice = Voice::SaidClosed;
            self.actions.transmit(peer, Frame::Closed);
        }
        if link.voice == Voice::SaidClosed && heard_closed {
            link.voice = Voice::HungUp;
            self.actions.push(Action::HangUp(peer));
        }
        if says_closed {
            self.stop_listening(peer, &Failure::PeerClosed(peer));
        }
    }
}
