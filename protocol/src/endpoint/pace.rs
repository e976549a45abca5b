//! Turns on a paced lane: a turn is a late `Supply`, or a `Clear` for one more piece.

use super::Endpoint;
use crate::action::SinkExt;
use crate::{Action, Class, Frame, Rank, RequestId, Sink, Turn, Violation};

impl Endpoint {
    /// Passes a word to the peer's end of the lane, if frames may still be sent there.
    pub fn tell_lane(&mut self, peer: Rank, word: u8, sink: &mut impl Sink) {
        if self.peers[peer as usize].is_speaking() {
            sink.transmit(peer, Frame::Lane { word });
        }
    }

    /// Answers [`Action::AwaitTurn`]: the peer may send so many bytes. Returns whether the turn was used. If it was
    /// not, no [`Action::TurnEnded`] need follow.
    pub fn give_turn(&mut self, turn: Turn, len_bytes: u64, sink: &mut impl Sink) -> bool {
        let Some(link) = self.peers[turn.peer() as usize].active() else { return false };
        match turn {
            Turn::Eager(peer, class) => {
                std::mem::take(&mut link.awaits_turn[class as usize])
                    && self.ledgers[class as usize].handle_want(peer, len_bytes, sink)
            }
            Turn::Transfer(_, id) => link.incoming.clear(id, len_bytes, sink),
        }
    }

    pub(super) fn handle_want(
        &mut self,
        peer: Rank,
        class: Class,
        payload_bytes: u64,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(()) };
        if link.awaits_turn[class as usize] {
            return Err(Violation("it asked for a turn twice"));
        }
        if needs_turn(peer, payload_bytes, sink) {
            link.awaits_turn[class as usize] = true;
            sink.push(Action::AwaitTurn(Turn::Eager(peer, class), payload_bytes));
        } else {
            self.ledgers[class as usize].handle_want(peer, payload_bytes, sink);
        }
        Ok(())
    }

    /// Clears the rest of a transfer that has nothing on its way, at once or in turn.
    pub(super) fn clear_more(&mut self, peer: Rank, id: RequestId, left_bytes: u64, sink: &mut impl Sink) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        if needs_turn(peer, left_bytes, sink) {
            // The sender must know that it is matched, in case we close before its turn.
            link.incoming.clear(id, 0, sink);
            sink.push(Action::AwaitTurn(Turn::Transfer(peer, id), left_bytes));
        } else {
            link.incoming.clear(id, left_bytes, sink);
            self.end_turn(Turn::Transfer(peer, id), sink);
        }
    }

    #[inline]
    pub(super) fn end_turn(&self, turn: Turn, sink: &mut impl Sink) {
        if sink.limits(turn.peer()).paced_receive_bytes != u64::MAX {
            sink.push(Action::TurnEnded(turn));
        }
    }
}

fn needs_turn(peer: Rank, len_bytes: u64, sink: &impl Sink) -> bool {
    let paced_bytes = sink.limits(peer).paced_receive_bytes;
    paced_bytes != u64::MAX && len_bytes >= paced_bytes
}
