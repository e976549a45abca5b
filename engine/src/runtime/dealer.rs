//! Which progress threads have a peer's bulk lanes, when those lanes are dialled, and what happens without any.

use std::sync::Arc;

use ringway_protocol::{DialFailure, Rank};
use ringway_transport::Socket;

use super::link::Link;
use super::mail::{FIRST_THREAD, Order};
use super::{Chore, State};

/// A peer that has this many bulk lanes open to us is refused more.
const MAX_LANES_PER_PEER: usize = 256;

/// The bulk lanes of one link.
pub(super) struct BulkLanes {
    senders: Vec<SenderState>,
    receivers: usize,
    /// No lane could be made through the network, so transfers do not wait for the next try.
    is_blocked: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum SenderState {
    /// The next transfer dials it.
    Closed,
    Dialing,
    Open,
    /// It is not dialled again while another is open.
    Failed,
}

impl BulkLanes {
    pub(super) fn new(count: usize) -> BulkLanes {
        BulkLanes { senders: vec![SenderState::Closed; count], receivers: 0, is_blocked: false }
    }
}

impl State {
    /// The endpoint has chunks for this peer: tells the threads that have lanes to it, and asks for the rest.
    pub(super) fn stream(&mut self, peer: Rank) {
        for lane in 0..self.bulk_lanes {
            let bulk = &mut self.links.get_mut(&peer).expect("chunks are cleared over an open link").bulk;
            match bulk.senders[lane] {
                SenderState::Closed => {
                    bulk.senders[lane] = SenderState::Dialing;
                    self.order(FIRST_THREAD, Order::DialBulk { peer, lane });
                }
                SenderState::Open => self.order(self.thread_of(peer, lane), Order::Stream(peer)),
                SenderState::Dialing | SenderState::Failed => {}
            }
        }
        if self.links[&peer].bulk.is_blocked {
            self.use_control_lane(peer);
        }
    }

    /// Passes a new bulk lane to its thread, unless the link has ended meanwhile.
    pub(super) fn adopt_sender(&mut self, peer: Rank, lane: usize, socket: Arc<dyn Socket>, same_host: bool) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        (link.bulk.senders[lane], link.bulk.is_blocked) = (SenderState::Open, false);
        self.requests.meter.watch_socket(peer, &socket);
        self.order(self.thread_of(peer, lane), Order::AdoptSender { peer, lane, socket, same_host });
    }

    /// The same for a lane that the peer has opened.
    pub(super) fn adopt_receiver(&mut self, peer: Rank, socket: Arc<dyn Socket>) {
        let has_room = |link: &&mut Link| link.bulk.receivers < MAX_LANES_PER_PEER;
        let Some(link) = self.links.get_mut(&peer).filter(has_room) else { return };
        let lane = link.bulk.receivers;
        link.bulk.receivers += 1;
        self.order(self.thread_of(peer, lane), Order::AdoptReceiver { peer, socket });
    }

    /// An idle lane to the peer has ended, with all its bytes delivered. It is dialled again when it is needed.
    pub(super) fn handle_sender_ended(&mut self, peer: Rank, lane: usize) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        link.bulk.senders[lane] = SenderState::Closed;
        if self.endpoint.has_chunks(peer) {
            self.stream(peer);
        }
    }

    /// A lane from the peer has ended between two chunks.
    pub(super) fn handle_receiver_ended(&mut self, peer: Rank) {
        if let Some(link) = self.links.get_mut(&peer) {
            link.bulk.receivers -= 1;
        }
    }

    /// If that leaves the peer with no lane at all, what is waiting takes the control lane, and the next transfer
    /// dials again. Whether the peer is lost is for its control lane to show.
    pub(super) fn handle_bulk_dial_failed(&mut self, peer: Rank, lane: usize, failure: &DialFailure) {
        let Some(Link { bulk, .. }) = self.links.get_mut(&peer) else { return };
        bulk.senders[lane] = SenderState::Failed;
        if bulk.senders.iter().any(|&sender| matches!(sender, SenderState::Open | SenderState::Dialing)) {
            return;
        }
        bulk.senders.fill(SenderState::Closed);
        if let DialFailure::Refused(reason) = failure
            && !std::mem::replace(&mut bulk.is_blocked, true)
        {
            let reason = reason.clone();
            let log = move || tracing::info!(peer, "large messages take the control lane, since {reason}");
            self.chores.push(Chore::Log(Box::new(log)));
        }
        self.use_control_lane(peer);
    }

    fn use_control_lane(&mut self, peer: Rank) {
        self.endpoint.send_inline(peer);
        if self.endpoint.has_chunks(peer) {
            self.sever(peer, "its bulk connection ended in mid-transfer, and no other could be made".into());
        }
    }

    /// Both the peers and each peer's lanes are dealt round the threads, so one transfer can use several cores.
    fn thread_of(&self, peer: Rank, lane: usize) -> usize {
        (peer as usize + lane) % self.mail.len()
    }
}
