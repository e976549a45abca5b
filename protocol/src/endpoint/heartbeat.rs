//! Telling a silent peer from a lost one.

use super::{DialFailure, Endpoint};
use crate::peer::{Farewell, Voice};
use crate::{Frame, Rank};

/// How many calls of [`Endpoint::handle_tick`] make one `peer_timeout`.
pub const TICKS_PER_TIMEOUT: u32 = 16;

impl Endpoint {
    /// Bytes have come from the peer, on any lane.
    #[inline]
    pub fn handle_heard(&mut self, peer: Rank) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.silent_ticks = 0;
        }
    }

    /// Pings quiet peers and gives up on silent ones. Counting ticks rather than time means that a rank which
    /// was itself suspended does not blame its peers on waking.
    pub fn handle_tick(&mut self) {
        for peer in self.active.iter().copied().collect::<Vec<_>>() {
            let Some(link) = self.peers[peer as usize].active() else { continue };
            link.silent_ticks += 1;
            let is_overdue = link.silent_ticks >= TICKS_PER_TIMEOUT - 1;
            if is_overdue && link.voice == Voice::Dialing {
                // This witnesses no more than a refusal does: a rank that has closed may have a route that is mute.
                let reason = "it cannot be reached: it did not answer within peer_timeout";
                self.handle_dial_failed(peer, DialFailure::Refused(reason.into()));
            } else if is_overdue {
                self.handle_broken(peer, "it did not answer within peer_timeout");
            } else if link.voice == Voice::Speaking && link.farewell == Farewell::Closed {
                // It cannot ask any more, and waits while we drain its bulk lanes.
                self.actions.transmit(peer, Frame::Pong);
            } else if link.voice == Voice::Speaking && (link.silent_ticks > 1 || link.cannot_ask) {
                self.actions.transmit(peer, Frame::Ping);
            }
        }
        self.advance_watch();
    }
}
