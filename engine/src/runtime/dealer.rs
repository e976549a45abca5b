//! Which progress threads have a peer's bulk lanes, and when those lanes are dialled.

use std::sync::Arc;

use ringway_protocol::Rank;
use ringway_transport::Socket;

use super::State;
use super::link::Link;
use super::mail::{FIRST_THREAD, Order};

/// A peer that opens more bulk lanes than this is refused them.
const MAX_LANES_PER_PEER: usize = 256;

/// How many bulk lanes a link has been given.
#[derive(Default)]
pub(super) struct BulkLanes {
    dialled: bool,
    senders: usize,
    receivers: usize,
}

impl State {
    /// The endpoint has chunks for this peer: tells the threads that have lanes to it, or asks for lanes.
    pub(super) fn stream(&mut self, peer: Rank) {
        let lanes = &mut self.links.get_mut(&peer).expect("chunks are cleared over an open link").bulk;
        let (dialled, senders) = (std::mem::replace(&mut lanes.dialled, true), lanes.senders);
        if !dialled {
            self.order(FIRST_THREAD, Order::DialBulk(peer));
        }
        for lane in 0..senders.min(self.mail.len()) {
            self.order(self.thread_of(peer, lane), Order::Stream(peer));
        }
    }

    /// Passes a new bulk lane to its thread, unless the link has ended meanwhile.
    pub(super) fn adopt_sender(&mut self, peer: Rank, socket: Arc<dyn Socket>, same_host: bool) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let lane = link.bulk.senders;
        link.bulk.senders += 1;
        self.requests.meter.watch_socket(peer, &socket);
        self.order(self.thread_of(peer, lane), Order::AdoptSender { peer, socket, same_host });
    }

    /// The same for a lane that the peer has opened.
    pub(super) fn adopt_receiver(&mut self, peer: Rank, socket: Arc<dyn Socket>) {
        let has_room = |link: &&mut Link| link.bulk.receivers < MAX_LANES_PER_PEER;
        let Some(link) = self.links.get_mut(&peer).filter(has_room) else { return };
        let lane = link.bulk.receivers;
        link.bulk.receivers += 1;
        self.order(self.thread_of(peer, lane), Order::AdoptReceiver { peer, socket });
    }

    /// The last bulk dial to this peer has failed for lack of some resource. If it has no lane at all, what is
    /// waiting takes the control lane, and the next transfer dials again.
    pub(super) fn do_without_lanes(&mut self, peer: Rank) {
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.bulk.senders == 0) else { return };
        link.bulk.dialled = false;
        self.endpoint.handle_no_bulk_lane(peer);
    }

    /// Both the peers and each peer's lanes are dealt round the threads, so one transfer can use several cores.
    fn thread_of(&self, peer: Rank, lane: usize) -> usize {
        (peer as usize + lane) % self.mail.len()
    }
}
