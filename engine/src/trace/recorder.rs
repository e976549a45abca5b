//! Turning what happens to requests and frames into records.
//!
//! Nothing is added to the wire. Both ends of a lane count the envelopes on it, and that number is what
//! joins a send in one file to its receive in another.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ringway_protocol::{Envelope, Failure, Frame, Matching, Pattern, Rank, RequestId};
use ringway_transport::Network;

use super::blocks::{Block, Blocks};
use super::format::{ANY_SOURCE, ANY_TAG, Kind, Manner, Outcome, PROBE};

/// A message up to this long ends in a post, a read or a write, each of which has just read the clock.
const BATCHED_BYTES: u64 = 16 << 10;

pub(crate) struct Recorder {
    rank: Rank,
    network: Arc<dyn Network>,
    origin: Instant,
    /// The last reading of the clock, which the events of one batch share.
    now_ns: u64,
    blocks: Blocks,
    /// By rank.
    lanes: Vec<Counts>,
    /// The source and number of each unexpected message, by its index in the endpoint.
    kept: Vec<(Rank, u64)>,
}

/// The frames so far on one lane.
#[derive(Clone, Copy, Default)]
struct Counts {
    envelopes_sent: u64,
    envelopes_heard: u64,
    beacons_sent: u64,
    beacons_heard: u64,
}

impl Recorder {
    pub(super) fn new(
        rank: Rank,
        size: u32,
        network: Arc<dyn Network>,
        origin: Instant,
        blocks: Blocks,
    ) -> Recorder {
        let lanes = vec![Counts::default(); size as usize];
        Recorder { rank, network, origin, now_ns: 0, blocks, lanes, kept: Vec::new() }
    }

    pub(crate) fn dropped_records(&self) -> u64 {
        self.blocks.dropped_records.load(Ordering::Relaxed)
    }

    /// Begins a batch of events.
    pub(crate) fn read_clock(&mut self) {
        self.now_ns = self.now_ns.max((self.network.now() - self.origin).as_nanos() as u64);
    }

    pub(crate) fn send_posted(&mut self, id: RequestId, peer: Rank, envelope: Envelope) {
        self.read_clock();
        self.record(
            Kind::Send,
            [name(id), peer.into(), envelope.context.0, envelope.tag, envelope.len_bytes],
        );
        if peer == self.rank {
            self.departed(peer, id, Manner::Announced);
            self.arrived(peer, &envelope, Manner::Announced);
        }
    }

    pub(crate) fn receive_posted(
        &mut self,
        id: RequestId,
        Pattern { source, subject }: Pattern,
        probes: bool,
    ) {
        self.read_clock();
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags =
            flag(source.is_none(), ANY_SOURCE) | flag(subject.tag.is_none(), ANY_TAG) | flag(probes, PROBE);
        let (source, tag) = (source.unwrap_or(0).into(), subject.tag.unwrap_or(0));
        self.record(Kind::Receive, [name(id), source, subject.context.0, tag, flags]);
    }

    /// `send` is the request whose last frame this is.
    pub(crate) fn frame_sent(&mut self, peer: Rank, frame: &Frame, send: Option<RequestId>) {
        match (frame, send) {
            (Frame::Eager { .. }, Some(id)) => self.departed(peer, id, Manner::Eager),
            (Frame::Announce { id, .. }, _) => self.departed(peer, *id, Manner::Announced),
            (Frame::Offer { id, .. }, _) => self.departed(peer, *id, Manner::Offered),
            _ if is_beacon(frame) => {
                self.read_clock();
                let number = count(&mut self.lanes[peer as usize].beacons_sent);
                self.record(Kind::BeaconSent, [peer.into(), number]);
            }
            _ => {}
        }
    }

    pub(crate) fn frame_heard(&mut self, peer: Rank, frame: &Frame) {
        match frame {
            Frame::Eager { envelope, .. } => self.arrived(peer, envelope, Manner::Eager),
            Frame::Announce { envelope, .. } => self.arrived(peer, envelope, Manner::Announced),
            Frame::Offer { envelope, .. } => self.arrived(peer, envelope, Manner::Offered),
            _ if is_beacon(frame) => {
                let number = count(&mut self.lanes[peer as usize].beacons_heard);
                self.record(Kind::BeaconHeard, [peer.into(), number]);
            }
            _ => {}
        }
    }

    pub(crate) fn matching(&mut self, step: Matching) {
        let latest = |source: Rank| (source, self.lanes[source as usize].envelopes_heard);
        let (id, (source, number)) = match step {
            Matching::Direct(source, id) => (id, latest(source)),
            Matching::Taken(index, id) => (id, self.kept[index]),
            Matching::Kept(source, index) => {
                let message = latest(source);
                self.kept.resize(self.kept.len().max(index + 1), message);
                return self.kept[index] = message;
            }
        };
        self.record(Kind::Matched, [name(id), source.into(), number]);
    }

    pub(crate) fn awaited(&mut self, id: RequestId) {
        self.read_clock();
        self.record(Kind::Awaited, [name(id)]);
    }

    /// A success comes with its message's length.
    pub(crate) fn done(&mut self, id: RequestId, outcome: Result<u64, &Failure>) {
        if !outcome.is_ok_and(|len_bytes| len_bytes <= BATCHED_BYTES) {
            self.read_clock();
        }
        let outcome = match outcome {
            Ok(_) => Outcome::Succeeded,
            Err(Failure::Cancelled) => Outcome::Cancelled,
            Err(Failure::Closed) => Outcome::Closed,
            Err(Failure::PeerClosed(_)) => Outcome::PeerClosed,
            Err(Failure::PeerLost(..)) => Outcome::PeerLost,
            Err(Failure::Truncated(_)) => Outcome::Truncated,
            Err(_) => Outcome::Failed,
        };
        self.record(Kind::Done, [name(id), outcome as u64]);
    }

    pub(crate) fn link_opened(&mut self, peer: Rank, kind: crate::LaneKind) {
        self.read_clock();
        self.record(Kind::LinkOpened, [peer.into(), u64::from(kind == crate::LaneKind::SharedMemory)]);
    }

    pub(super) fn retransmitted(&mut self, peer: Rank, segments: u64) {
        self.read_clock();
        self.record(Kind::Retransmits, [peer.into(), segments]);
    }

    /// Passes on what has been recorded, and the time, so that a killed rank's file shows how long it waited.
    /// With nothing recorded, it does so only if `anyway`.
    pub(super) fn flush(&mut self, anyway: bool) {
        if anyway || !self.blocks.is_empty() {
            self.read_clock();
            self.record(Kind::Alive, []);
            self.blocks.flush();
        }
    }

    /// The last block.
    pub(super) fn finish(mut self) -> Block {
        self.read_clock();
        self.record(Kind::Closed, []);
        self.blocks.seal()
    }

    fn departed(&mut self, peer: Rank, id: RequestId, manner: Manner) {
        let number = count(&mut self.lanes[peer as usize].envelopes_sent);
        self.record(Kind::Departed, [name(id), number, manner as u64]);
    }

    fn arrived(&mut self, peer: Rank, envelope: &Envelope, manner: Manner) {
        let number = count(&mut self.lanes[peer as usize].envelopes_heard);
        let Envelope { context, tag, len_bytes, .. } = *envelope;
        self.record(Kind::Arrived, [peer.into(), number, context.0, tag, len_bytes, manner as u64]);
    }

    #[inline]
    fn record<const N: usize>(&mut self, kind: Kind, fields: [u64; N]) {
        self.blocks.push(kind as u8, self.now_ns, fields);
    }
}

/// The frames that are timed at both ends, so that clocks can be compared even if messages flow only one way.
fn is_beacon(frame: &Frame) -> bool {
    matches!(frame, Frame::Grant { .. } | Frame::Clear { .. } | Frame::Ping | Frame::Pong | Frame::Closing)
}

/// The request's place in the table, which is short and is not reused before the request is done.
fn name(id: RequestId) -> u64 {
    id.0 & u64::from(u32::MAX)
}

fn count(counter: &mut u64) -> u64 {
    *counter += 1;
    *counter
}
