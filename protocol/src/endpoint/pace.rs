//! Turning the pacer's decisions into frames: a turn is a late `Supply`, or a `Clear` for one more piece.

use super::Endpoint;
use crate::pacer::{Claimant, PACED_BYTES};
use crate::{Action, Class, Frame, Rank, RequestId, Violation};

impl Endpoint {
    /// Packets of long messages to this peer have been lost.
    pub fn handle_packet_loss(&mut self, peer: Rank) {
        if self.peers[peer as usize].is_speaking() {
            self.actions.transmit(peer, Frame::Congested);
        }
    }

    /// Follows [`Action::StartPaceTicks`] once in every [`PACE_TICK`](crate::PACE_TICK), until it returns false.
    pub fn handle_pace_tick(&mut self) -> bool {
        let goes_on = self.pacer.handle_tick();
        self.deal_turns();
        goes_on
    }

    pub(super) fn handle_congested(&mut self, peer: Rank) {
        self.pacer.handle_loss(peer);
        self.deal_turns();
    }

    pub(super) fn handle_want(
        &mut self,
        peer: Rank,
        class: Class,
        payload_bytes: u64,
    ) -> Result<(), Violation> {
        if self.pacer.is_on() && payload_bytes >= PACED_BYTES {
            if self.pacer.is_queued(Claimant::Eager(peer, class)) {
                return Err(Violation("it asked for a turn twice"));
            }
            self.claim_turn(Claimant::Eager(peer, class), payload_bytes);
        } else {
            self.ledgers[class as usize].handle_want(peer, payload_bytes, &mut self.actions);
        }
        Ok(())
    }

    /// Clears the rest of a transfer that has nothing on its way, at once or in turn.
    pub(super) fn clear_more(&mut self, peer: Rank, id: RequestId, left_bytes: u64) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        if self.pacer.is_on() && left_bytes >= PACED_BYTES {
            // The sender must know that it is matched, in case we close before its turn.
            link.incoming.clear(id, 0, &mut self.actions);
            self.claim_turn(Claimant::Transfer(peer, id), left_bytes);
        } else {
            link.incoming.clear(id, left_bytes, &mut self.actions);
            self.end_turn(Claimant::Transfer(peer, id));
        }
    }

    #[inline]
    pub(super) fn end_turn(&mut self, claimant: Claimant) {
        if self.pacer.is_on() && self.pacer.end_turn(claimant) {
            self.deal_turns();
        }
    }

    fn claim_turn(&mut self, claimant: Claimant, len_bytes: u64) {
        if self.pacer.claim(claimant, len_bytes) {
            self.actions.push(Action::StartPaceTicks);
        }
        self.deal_turns();
    }

    fn deal_turns(&mut self) {
        if std::mem::replace(&mut self.paces_peers, self.pacer.is_on()) != self.pacer.is_on() {
            for &peer in self.active.iter().filter(|&&peer| self.peers[peer as usize].is_speaking()) {
                self.actions.transmit(peer, Frame::Pace { on: self.paces_peers });
            }
        }
        while let Some((claimant, len_bytes)) = self.pacer.poll_turn() {
            let used = match (claimant, self.peers[claimant.peer() as usize].active()) {
                (_, None) => false,
                (Claimant::Eager(peer, class), _) => {
                    self.ledgers[class as usize].handle_want(peer, len_bytes, &mut self.actions)
                }
                (Claimant::Transfer(_, id), Some(link)) => {
                    link.incoming.clear(id, len_bytes, &mut self.actions)
                }
            };
            if !used {
                self.pacer.end_turn(claimant);
            }
        }
    }
}
