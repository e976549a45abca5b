//! What a lane may tell the core, and ask of it.

use ringway_protocol::{
    Arrival, Chunk, DialFailure, ENTRY_BYTES, Endpoint, Frame, Landing, Rank, RequestId, Stall, Turn,
    Violation,
};
use ringway_transport::Region;

use super::Core;
use super::effects::{Effects, Event};
use crate::lane::{Lane, Senders, Urgency};
use crate::peers::Peers;
use crate::progress::Work;
use crate::requests::{Pin, Requests};
use crate::stats::Meter;

/// A lane's view of the core.
pub(crate) struct Port<'a>(&'a mut Core);

/// The parts of the core that a lane changes by itself.
pub(crate) struct Parts<'a> {
    pub(crate) senders: &'a mut Senders,
    pub(crate) peers: &'a mut Peers,
    /// For giving back pins.
    pub(crate) requests: &'a mut Requests,
    pub(crate) meter: &'a mut Meter,
    pub(crate) work: &'a mut Work,
}

impl<'a> Port<'a> {
    #[inline(always)]
    pub(super) fn new(core: &'a mut Core) -> Port<'a> {
        Port(core)
    }

    #[inline(always)]
    pub(crate) fn parts(&mut self) -> Parts<'_> {
        let Effects { senders, peers, requests, meter, work, .. } = &mut self.0.effects;
        Parts { senders, peers, requests, meter, work }
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// The lane to a peer is open: either admitted, or dialled while the endpoint was dialling.
    pub(crate) fn handle_connected(&mut self, peer: Rank, lane: Lane) {
        self.0.effects.meter.handle_lane_opened(
            peer,
            lane.kind(),
            self.0.effects.peers.traffic_mut(peer),
            &mut self.0.effects.work,
        );
        self.0.effects.peers.replace_lane(peer, Some(lane));
        self.0.drive(|endpoint, effects| endpoint.handle_connected(peer, effects));
        self.0.effects.events.push_back(Event::LaneChanged);
    }

    pub(crate) fn handle_dial_failed(&mut self, peer: Rank, failure: DialFailure) {
        self.0.drive(|endpoint, effects| endpoint.handle_dial_failed(peer, failure, effects));
    }

    /// The lane has ended, or must.
    pub(crate) fn handle_broken(&mut self, peer: Rank, reason: &str) {
        self.0.drive(|endpoint, effects| endpoint.handle_broken(peer, reason, effects));
    }

    /// Sends the heartbeats, and returns the lanes and dials that have stalled.
    pub(crate) fn handle_tick(&mut self) -> Vec<(Rank, Stall)> {
        self.0.drive(|endpoint, effects| endpoint.handle_tick(effects))
    }

    pub(crate) fn handle_probe_answered(&mut self, peer: Rank) {
        self.0.endpoint.handle_probe_answered(peer);
    }

    /// Bytes have come from the peer.
    #[inline]
    pub(crate) fn handle_heard(&mut self, peer: Rank) {
        self.0.endpoint.handle_heard(peer);
    }

    /// Comes before the frames of one read.
    #[inline]
    pub(crate) fn begin_frames(&mut self, peer: Rank) {
        self.handle_heard(peer);
        self.0.effects.meter.trace(|trace| trace.read_clock());
    }

    /// Says where the frame's payload goes. [`Payload`](crate::lane::Payload) takes it there.
    #[inline(always)]
    pub(crate) fn handle_frame(&mut self, peer: Rank, frame: Frame) -> Result<Landing, Violation> {
        self.0.effects.meter.trace(move |trace| trace.frame_heard(peer, &{ frame }));
        let (_, endpoint, effects) = self.0.split(Urgency::Answer);
        endpoint.handle_frame(peer, frame, effects)
    }

    /// The whole payload of a message that a receive has matched.
    ///
    /// # Safety
    /// It must be readable.
    #[inline(always)]
    pub(crate) unsafe fn handle_matched(&mut self, receive: RequestId, message: Arrival, payload: Region) {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.effects.deliver(receive, message, payload) }
    }

    /// Follows each frame and its payload, so that a collective has posted its next receive before the next frame. Other
    /// requests that have finished are made done together, when the lock is given up.
    #[inline(always)]
    pub(crate) fn end_frame(&mut self) {
        if !self.0.collectives.is_idle() || !self.0.effects.events.is_empty() {
            self.0.follow_up();
        }
    }

    /// Follows the frames of one read.
    #[inline]
    pub(crate) fn end_frames(&mut self, peer: Rank) {
        self.0
            .effects
            .meter
            .note_credit(self.0.effects.peers.traffic_mut(peer), self.0.endpoint.lacks_credit(peer));
    }

    /// The whole payload of a message that no receive had matched.
    pub(crate) fn handle_buffered(&mut self, message: Arrival, payload: Vec<u8>) {
        self.0.drive(|endpoint, effects| endpoint.handle_buffered(message, payload, effects));
    }

    /// The lane has ended in the middle of this receive's payload.
    pub(crate) fn handle_cut_short(&mut self, peer: Rank, receive: Pin) {
        let message = *self.0.effects.requests.slot(receive.id()).message();
        self.0.drive(|endpoint, effects| endpoint.handle_gap(&message, effects));
        self.fail(peer, receive);
    }

    /// Fails a request whose bytes were on a lane that has ended.
    pub(crate) fn fail(&mut self, peer: Rank, pin: Pin) {
        let failure = self.0.endpoint.failure_of(peer);
        self.0.effects.requests.fail_pinned(pin, failure);
    }

    /// The most frames that a peer which follows the protocol can call for without reading any.
    pub(crate) fn answers_owed(&self, peer: Rank, memory_budget_bytes: u64) -> u64 {
        memory_budget_bytes / ENTRY_BYTES
            + (4 * self.0.effects.requests.capacity() + self.0.endpoint.sought_by(peer)) as u64
    }

    /// The next chunk for the peer, with a pin on its send. `lends` says whether the lane will lend its pages.
    pub(crate) fn poll_chunk(
        &mut self,
        peer: Rank,
        max_bytes: u32,
        lends: impl FnOnce(&Chunk) -> bool,
    ) -> Option<(Chunk, Pin)> {
        let chunk = self.0.endpoint.poll_chunk(peer, max_bytes, lends)?;
        Some((chunk, self.0.effects.requests.pin(chunk.id)))
    }

    pub(crate) fn handle_chunk_sent(&mut self, peer: Rank, chunk: &Chunk) {
        self.0.drive(|endpoint, effects| endpoint.handle_chunk_sent(peer, chunk, effects));
    }

    /// Checks the header of a chunk that is coming, and pins its receive.
    pub(crate) fn handle_chunk_header(&mut self, peer: Rank, chunk: &Chunk) -> Result<Pin, Violation> {
        let receive = self.0.endpoint.handle_chunk_header(peer, chunk)?;
        Ok(self.0.effects.requests.pin(receive))
    }

    /// Only progress threads can move this receive's chunks.
    pub(crate) fn mark_chunked(&mut self, receive: &Pin, peer: Rank) {
        self.0.drive(|_, effects| effects.mark_chunked(receive.id(), peer));
    }

    /// Asks the peer to copy this rest of a lent chunk.
    pub(crate) fn hand_back(&mut self, peer: Rank, rest: &Chunk) {
        let (_, endpoint, effects) = self.0.split(Urgency::Answer);
        endpoint.hand_back(peer, rest, effects);
    }

    pub(crate) fn handle_chunk_received(&mut self, peer: Rank, chunk: &Chunk) {
        self.0.drive(|endpoint, effects| endpoint.handle_chunk_received(peer, chunk, effects));
    }

    /// The lane cannot carry chunks, so the payloads that have not begun follow frames instead.
    pub(crate) fn send_inline(&mut self, peer: Rank) {
        self.0.drive(|endpoint, effects| endpoint.send_inline(peer, effects));
    }

    /// Lets a paced sender go on with so many bytes, and returns whether it had any use for that.
    pub(crate) fn give_turn(&mut self, turn: Turn, len_bytes: u64) -> bool {
        self.0.drive(|endpoint, effects| endpoint.give_turn(turn, len_bytes, effects))
    }

    /// Sends a word to the other end of the lane, unless the last frame has been sent.
    pub(crate) fn tell_lane(&mut self, peer: Rank, word: u8) {
        self.0.drive(|endpoint, effects| endpoint.tell_lane(peer, word, effects));
    }
}
