//! What the sending halves of all TCP lanes share, and TCP's side of [`Sending`].

use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::{Frame, LaneLimits, Rank, Turn};
use ringway_transport::{Network, Socket, WayPolicy};

use super::lease::Lease;
use super::pacer::PACED_BYTES;
use super::pacing::{self, Pacing};
use super::writer::{Write, WriteQueue, Writer};
use super::{Lane, Order};
use crate::core::{Parts, Port};
use crate::lane::{Outlook, Sending, Urgency};
use crate::peers::Peers;
use crate::progress::{FIRST_THREAD, Work};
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
    lease: Lease,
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
            lease: Lease::default(),
            pacing: Pacing::default(),
            without_bulk_lane: Vec::new(),
        }
    }

    /// Makes a socket the peer's control connection. Its first bytes are `greeting`.
    pub(crate) fn open(port: &mut Port<'_>, peer: Rank, socket: Arc<dyn Socket>, greeting: &[u8]) {
        let senders = port.parts().senders;
        let lane = Lane::new(Writer::new(peer, socket, greeting, &mut senders.writes), senders.bulk_lanes);
        port.handle_connected(peer, lane);
        pacing::handle_connected(port, peer);
    }

    pub(super) fn pacing(&mut self) -> &mut Pacing {
        &mut self.pacing
    }

    pub(super) fn handle_writable(&mut self, lane: &mut Lane) {
        lane.writer().handle_writable(&mut self.writes, &*self.network);
    }

    /// For the first progress thread: does what the lease's alarm is for if that has gone off, and says whether it has.
    pub(super) fn handle_wake(&mut self, peers: &mut Peers) -> bool {
        let has_gone_off = self.lease.handle_wake(self.network.now(), self.network.poller());
        if has_gone_off {
            self.end_burst(peers);
        }
        has_gone_off
    }

    /// The payloads that wait for a bulk lane to this peer are to take the control connection.
    pub(super) fn do_without_bulk_lane(&mut self, peer: Rank) {
        self.without_bulk_lane.push(peer);
    }
}

impl Sending for Senders {
    #[inline(always)]
    fn limits(&self, lane: Option<&Lane>) -> LaneLimits {
        let paced_bytes = |is_paced| if is_paced { PACED_BYTES } else { u64::MAX };
        let copies_long_payloads = self.may_copy_long_payloads && self.lease.is_with_caller();
        LaneLimits {
            eager_bytes: self.eager_limit_bytes,
            inline_bytes: INLINE_BYTES,
            lone_inline_bytes: if copies_long_payloads { LONE_INLINE_BYTES } else { INLINE_BYTES },
            paced_send_bytes: paced_bytes(lane.is_some_and(Lane::is_paced)),
            paced_receive_bytes: paced_bytes(self.pacing.is_on()),
        }
    }

    fn connect(&mut self, peer: Rank, work: &mut Work) {
        work.order(FIRST_THREAD, Order::DialControl(peer));
    }

    #[inline(always)]
    fn transmit(&mut self, lane: &mut Lane, frame: &Frame, send: Option<Pin>, urgency: Urgency) {
        if let Some(now) = lane.writer().transmit(frame, send, urgency, &mut self.writes, &*self.network) {
            self.lease.ensure_alarm(now, self.network.poller());
        }
    }

    fn send_chunks(&mut self, lane: &mut Lane, work: &mut Work) {
        if !lane.bulk().request_lanes(work) {
            self.do_without_bulk_lane(lane.peer());
        }
    }

    fn hang_up(&mut self, lane: &mut Lane) {
        lane.writer().hang_up(&mut self.writes);
    }

    fn disconnect(&mut self, peer: Rank, lane: Option<Lane>, fail: impl FnMut(Pin), work: &mut Work) {
        lane.into_iter().flat_map(|lane| lane.into_writer().close()).for_each(fail);
        work.order_all(|| Order::Disconnect(peer));
    }

    fn await_turn(&mut self, turn: Turn, len_bytes: u64, work: &mut Work) {
        self.pacing.await_turn(turn, len_bytes, work);
    }

    fn end_turn(&mut self, turn: Turn) {
        self.pacing.end_turn(turn);
    }

    fn handle_word(&mut self, lane: &mut Lane, word: u8) {
        self.pacing.handle_word(lane, word);
    }

    #[inline(always)]
    fn has_follow_up(&self) -> bool {
        self.pacing.has_changed() || !self.without_bulk_lane.is_empty()
    }

    #[cold]
    fn follow_up(port: &mut Port<'_>) {
        let Some(peer) = port.parts().senders.without_bulk_lane.pop() else {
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
    fn has_writes(&self) -> bool {
        self.writes.has_due()
    }

    #[inline]
    fn begin_write(&mut self, peers: &mut Peers) -> Option<Write> {
        self.writes.begin_write(peers)
    }

    fn end_write(port: &mut Port<'_>, mut write: Write) {
        let Parts { senders, peers, requests, .. } = port.parts();
        let (peer, sends) = (write.peer(), write.finish_sends(requests));
        let Some(lane) = peers.lane_mut(peer) else {
            return write.into_pins().for_each(|pin| port.fail(peer, pin));
        };
        if lane.writer().end_write(write, sends, &mut senders.writes, &*senders.network) {
            pacing::report_loss(port, peer);
        }
    }

    #[inline]
    fn gathering_burst(&self) -> Option<u64> {
        self.writes.gathering_burst()
    }

    #[inline]
    fn end_burst(&mut self, peers: &mut Peers) {
        self.writes.end_burst(peers);
    }

    #[inline]
    fn lead(&mut self, now: Instant, outlook: Outlook) {
        self.lease.take(now, outlook, self.network.poller());
    }

    #[inline]
    fn stop_leading(&mut self, outlook: Outlook) {
        self.lease.leave(outlook, &*self.network);
    }

    fn hand_over(&mut self) {
        self.lease.end_lingering(self.network.poller());
    }

    fn is_handed_over(&self) -> bool {
        self.lease.is_with_thread()
    }

    #[inline]
    fn handle_left_pending(&mut self, len_bytes: usize) {
        self.lease.note_pending(&*self.network);
        // A large transfer starts with frames that must not wait for the alarm.
        if len_bytes as u64 > self.eager_limit_bytes {
            self.hand_over();
        }
    }
}
