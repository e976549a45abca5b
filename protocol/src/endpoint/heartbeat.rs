//! Heartbeats, which keep a control lane from being silent while its peer runs.
//!
//! Each tick sends one on every link, unasked, because a question could wait for any time behind our own data.
//! To a quiet peer it is a `Ping`, in case that peer's ticks are slower than ours, or off.

use super::Endpoint;
use crate::action::SinkExt;
use crate::peer::{Farewell, Standing, Voice};
use crate::{Frame, Rank, Sink, Stall};

impl Endpoint {
    /// Bytes have come from the peer, on any lane.
    #[inline]
    pub fn handle_heard(&mut self, peer: Rank) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.reach.handle_progress();
        }
    }

    /// The peer has answered a probe on the network of its control lane.
    pub fn handle_probe_answered(&mut self, peer: Rank) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.reach.handle_probe_answered();
        }
    }

    /// Sends the heartbeats, and returns the links and dials that have stalled. The caller ends those for which
    /// that is fatal, since it knows more of the cause.
    pub fn handle_tick(&mut self, sink: &mut impl Sink) -> Vec<(Rank, Stall)> {
        let mut stalls = Vec::new();
        for &peer in &self.active {
            let Some(link) = self.peers[peer as usize].active() else { continue };
            if carries_heartbeats(link.voice) {
                sink.transmit(peer, if link.reach.is_quiet() { Frame::Ping } else { Frame::Pong });
            }
            stalls.extend(link.reach.handle_tick().map(|stall| (peer, stall)));
        }
        self.advance_watch(sink);
        stalls
    }

    /// Whether the peer may be waiting for bytes that a bulk lane has taken. It says `Closed` only once it has all.
    pub fn may_await_chunks(&self, peer: Rank) -> bool {
        matches!(&self.peers[peer as usize], Standing::Active(link) if link.farewell != Farewell::Closed)
    }

    pub(super) fn handle_heartbeat(&mut self, peer: Rank, frame: Frame, sink: &mut impl Sink) {
        let can_answer =
            self.peers[peer as usize].active().is_some_and(|link| carries_heartbeats(link.voice));
        if frame == Frame::Ping && can_answer {
            sink.transmit(peer, Frame::Pong);
        }
    }
}

/// They go on after our `Closed`, since the peer may still have much to send.
fn carries_heartbeats(voice: Voice) -> bool {
    matches!(voice, Voice::Speaking | Voice::SaidClosed)
}
