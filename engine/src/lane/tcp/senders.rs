//! What the sending halves of all TCP lanes share.

use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::{Frame, LaneLimits, Rank};
use ringway_transport::{Network, Socket, WayPolicy};

use super::Lane;
use super::pacer::PACED_BYTES;
use super::pacing::{self, Pacing};
use super::recovery::Recovery;
use super::writer::{Write, WriteQueue, Writer};
use crate::core::{Parts, Port};
use crate::lane::{self, Urgency};
use crate::peers::Peers;
use crate::progress::Work;
use crate::requests::Pin;
use crate::tuning::Tuning;

/// A cleared payload up to this length stays on the control connection, where no other thread has to wake for it.
const INLINE_BYTES: u64 = 16 << 10;

/// So does a longer one that is alone, while a caller leads. Through the progress threads a ping-pong of 512 KiB took
/// 135 µs instead of 76. The price is a copy, and that a short message from another thread can wait behind it.
const LONE_INLINE_BYTES: u64 = 2 << 20;

pub(crate) struct Senders {
    network: Arc<dyn Network>,
    eager_limit_bytes: u64,
    /// `zero_copy = "always"` forbids the copy that [`LONE_INLINE_BYTES`] costs.
    may_copy_long_payloads: bool,
    bulk_lanes: usize,
    writes: WriteQueue,
    recovery: Recovery,
    pacing: Pacing,
    /// Peers that have chunks to send and no bulk lane to be had.
    without_bulk_lane: Vec<Rank>,
}

impl Senders {
    pub(crate) fn new(tuning: &Tuning, network: Arc<dyn Network>) -> Senders {
        Senders {
            network,
            eager_limit_bytes: tuning.eager_limit_bytes,
            may_copy_long_payloads: tuning.way_policy != WayPolicy::Always,
            bulk_lanes: tuning.bulk_lanes,
            writes: WriteQueue::default(),
            recovery: Recovery::default(),
            pacing: Pacing::default(),
            without_bulk_lane: Vec::new(),
        }
    }

    /// Makes a socket the peer's control connection. Its first bytes are `greeting`.
    pub(super) fn open(port: &mut Port<'_>, peer: Rank, socket: Arc<dyn Socket>, greeting: &[u8]) {
        port.parts().senders.handle_tcp_opened();
        let senders = port.parts().senders.tcp();
        let lane = Lane::new(Writer::new(peer, socket, greeting, &mut senders.writes), senders.bulk_lanes);
        port.handle_connected(peer, lane::Lane::Tcp(Box::new(lane)));
        pacing::handle_connected(port, peer);
    }

    pub(in crate::lane) fn pacing(&mut self) -> &mut Pacing {
        &mut self.pacing
    }

    #[inline(always)]
    pub(crate) fn is_pacing(&self) -> bool {
        self.pacing.is_on()
    }

    pub(super) fn handle_writable(&mut self, lane: &mut Lane) {
        lane.writer().handle_writable(&mut self.writes, &*self.network);
    }

    /// The payloads that wait for a bulk lane to this peer are to take the control connection.
    pub(crate) fn do_without_bulk_lane(&mut self, peer: Rank) {
        self.without_bulk_lane.push(peer);
    }

    #[inline(always)]
    pub(crate) fn limits(&self, lane: Option<&Lane>, caller_leads: bool) -> LaneLimits {
        let paced_bytes = |is_paced| if is_paced { PACED_BYTES } else { u64::MAX };
        let copies_long_payloads = self.may_copy_long_payloads && caller_leads;
        LaneLimits {
            eager_bytes: self.eager_limit_bytes,
            inline_bytes: INLINE_BYTES,
            lone_inline_bytes: if copies_long_payloads { LONE_INLINE_BYTES } else { INLINE_BYTES },
            paced_send_bytes: paced_bytes(lane.is_some_and(Lane::is_paced)),
            paced_receive_bytes: paced_bytes(self.pacing.is_on()),
            confirms_loans: false,
        }
    }

    /// Queues a frame. If that begins to defer this lane's frames, it gives the time now.
    #[inline(always)]
    pub(crate) fn transmit(
        &mut self,
        lane: &mut Lane,
        frame: &Frame,
        send: Option<Pin>,
        urgency: Urgency,
    ) -> Option<Instant> {
        lane.writer().transmit(frame, send, urgency, &mut self.writes, &*self.network)
    }

    pub(crate) fn send_chunks(&mut self, lane: &mut Lane, work: &mut Work) {
        if !lane.bulk().request_lanes(work) {
            self.do_without_bulk_lane(lane.peer());
        }
    }

    pub(crate) fn hang_up(&mut self, lane: &mut Lane) {
        lane.writer().hang_up(&mut self.writes);
    }

    #[inline(always)]
    pub(crate) fn has_follow_up(&self) -> bool {
        self.pacing.has_changed() || !self.without_bulk_lane.is_empty()
    }

    #[cold]
    pub(crate) fn follow_up(port: &mut Port<'_>) {
        let Some(peer) = port.parts().senders.tcp().without_bulk_lane.pop() else {
            return pacing::give_turns(port);
        };
        port.send_inline(peer);
        if port.endpoint().has_chunks(peer) {
            super::stall::sever(
                port,
                peer,
                "its bulk connection ended in mid-transfer, and no other could be made".into(),
            );
        }
    }

    #[inline(always)]
    pub(crate) fn has_writes(&self) -> bool {
        self.writes.has_due()
    }

    #[inline]
    pub(crate) fn begin_write(&mut self, peers: &mut Peers) -> Option<Write> {
        self.writes.begin_write(peers)
    }

    /// Gives the time at which that connection is to be looked at, if any.
    pub(crate) fn end_write(port: &mut Port<'_>, mut write: Write, now: Instant) -> Option<Instant> {
        let Parts { senders, peers, requests, .. } = port.parts();
        let (senders, peer, sends) = (senders.tcp(), write.peer(), write.finish_sends(requests));
        let Some(writer) = peers.tcp_lane(peer).map(Lane::writer) else {
            write.into_pins().for_each(|pin| port.fail(peer, pin));
            return None;
        };
        let has_lost_packets = writer.end_write(write, sends, now, &mut senders.writes, &*senders.network);
        let next_look = writer.next_look().inspect(|&due| senders.recovery.list(peer, due));
        if has_lost_packets {
            pacing::report_loss(port, peer);
        }
        next_look
    }

    /// Follows a read from a lossy lane, as [`Lane::handle_read`] does, and gives the time of its next look.
    pub(crate) fn handle_read(&mut self, lane: &mut Lane, now: Option<Instant>) -> Option<Instant> {
        lane.handle_read(now);
        lane.next_look().inspect(|&due| self.recovery.list(lane.peer(), due))
    }

    /// No connection is due for a look before this.
    #[inline]
    pub(crate) fn next_look(&self) -> Option<Instant> {
        self.recovery.earliest()
    }

    /// Nudges the connections that are due for it.
    #[inline]
    pub(crate) fn nudge_stalled(&mut self, now: Instant, peers: &mut Peers) {
        if self.next_look().is_some_and(|due| due <= now) {
            self.recovery.look(now, peers, &mut self.writes);
        }
    }

    /// The same as `next_look`, but it first drops the connections that will need no look.
    pub(crate) fn next_needed_look(&mut self, peers: &mut Peers) -> Option<Instant> {
        self.recovery.glance(peers);
        self.next_look()
    }

    #[inline]
    pub(crate) fn gathering_burst(&self) -> Option<u64> {
        self.writes.gathering_burst()
    }

    #[inline]
    pub(crate) fn end_burst(&mut self, peers: &mut Peers) {
        self.writes.end_burst(peers);
    }
}
