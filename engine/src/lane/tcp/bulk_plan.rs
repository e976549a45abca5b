//! Which progress threads have one peer's bulk lanes, when those lanes are dialled, and what happens without any.

use std::sync::{Arc, Weak};

use ringway_protocol::{DialFailure, Rank};
use ringway_transport::Socket;

use super::ReceivingLane;
use crate::lane::Order;
use crate::progress::{FIRST_THREAD, Work};

/// A peer that has this many bulk lanes open to us is refused more.
const MAX_LANES_PER_PEER: usize = 256;

pub(in crate::lane) struct BulkPlan {
    peer: Rank,
    senders: Vec<SenderState>,
    receiver_count: usize,
    /// The chunks whose headers have come, and not all of their bytes.
    arriving_count: usize,
    /// No lane could be made through the network, so transfers do not wait for the next try.
    is_blocked: bool,
}

#[derive(Clone)]
enum SenderState {
    /// The next transfer dials it.
    Closed,
    Dialing,
    /// Its thread owns the socket. The number counts the nudges since its last chunk.
    Open(Weak<dyn Socket>, u64),
    /// It is not dialled again while another is open.
    Failed,
}

impl BulkPlan {
    pub(in crate::lane) fn new(peer: Rank, count: usize) -> BulkPlan {
        BulkPlan {
            peer,
            senders: vec![SenderState::Closed; count],
            receiver_count: 0,
            arriving_count: 0,
            is_blocked: false,
        }
    }

    /// There are chunks for the peer: tells the threads that have lanes to it, and has the other lanes dialled. Returns
    /// whether the chunks should wait for that.
    pub(in crate::lane) fn request_lanes(&mut self, work: &mut Work) -> bool {
        let peer = self.peer;
        for (lane, sender) in self.senders.iter_mut().enumerate() {
            match sender {
                SenderState::Closed => {
                    *sender = SenderState::Dialing;
                    work.order(FIRST_THREAD, Order::DialBulk { peer, lane });
                }
                SenderState::Open(..) => work.order(thread_of(peer, lane, work), Order::SendChunks(peer)),
                SenderState::Dialing | SenderState::Failed => {}
            }
        }
        !self.is_blocked
    }

    /// Passes a lane that we have opened to its thread.
    pub(in crate::lane) fn adopt_sender(
        &mut self,
        lane: usize,
        socket: Arc<dyn Socket>,
        same_host: bool,
        work: &mut Work,
    ) {
        let peer = self.peer;
        (self.senders[lane], self.is_blocked) = (SenderState::Open(Arc::downgrade(&socket), 0), false);
        work.order(thread_of(peer, lane, work), Order::AdoptSender { peer, lane, socket, same_host });
    }

    /// The same for one that the peer has opened.
    pub(in crate::lane) fn adopt_receiver(&mut self, socket: Arc<dyn Socket>, work: &mut Work) {
        let peer = self.peer;
        if self.receiver_count < MAX_LANES_PER_PEER {
            let thread = thread_of(peer, self.receiver_count, work);
            work.order(thread, Order::AdoptReceiver(ReceivingLane::new(peer, thread, socket)));
            self.receiver_count += 1;
        }
    }

    /// An idle lane to the peer has ended, with all its bytes delivered. It is dialled again when it is needed.
    pub(in crate::lane) fn handle_sender_ended(&mut self, lane: usize) {
        self.senders[lane] = SenderState::Closed;
    }

    /// A lane from the peer has ended between two chunks.
    pub(in crate::lane) fn handle_receiver_ended(&mut self) {
        self.receiver_count -= 1;
    }

    /// Returns whether some lane is still open or being dialled. If not, the next transfer dials them all again. Whether
    /// the peer is lost is for its control connection to show.
    pub(in crate::lane) fn handle_dial_failed(
        &mut self,
        lane: usize,
        failure: &DialFailure,
        work: &mut Work,
    ) -> bool {
        self.senders[lane] = SenderState::Failed;
        if self.senders.iter().any(|sender| matches!(sender, SenderState::Open(..) | SenderState::Dialing)) {
            return true;
        }
        self.senders.fill(SenderState::Closed);
        if let DialFailure::Refused(reason) = failure
            && !std::mem::replace(&mut self.is_blocked, true)
        {
            let (peer, reason) = (self.peer, reason.clone());
            work.log(move || {
                tracing::info!(peer, "large messages take the control connection, since {reason}")
            });
        }
        false
    }

    pub(in crate::lane) fn count_arriving(&mut self, has_begun: bool, has_ended: bool) {
        self.arriving_count = self.arriving_count + usize::from(has_begun) - usize::from(has_ended);
    }

    /// A lane is about to write a nudge, or else a chunk.
    pub(in crate::lane) fn note_write(&mut self, lane: usize, is_nudge: bool) {
        if let SenderState::Open(_, nudges) = &mut self.senders[lane] {
            *nudges = if is_nudge { *nudges + 1 } else { 0 };
        }
    }

    /// Whether the peer's host has yet to acknowledge some chunk.
    pub(in crate::lane) fn has_unacked_chunks(&self) -> bool {
        self.senders.iter().any(|sender| match sender {
            SenderState::Open(socket, nudges) => {
                socket.upgrade().is_some_and(|socket| socket.unacked_bytes() > *nudges)
            }
            _ => false,
        })
    }

    /// Whether a chunk is on its way, in either direction.
    pub(in crate::lane) fn is_moving_chunks(&self) -> bool {
        self.arriving_count > 0 || self.has_unacked_chunks()
    }

    pub(in crate::lane) fn sockets(&self) -> impl Iterator<Item = Arc<dyn Socket>> {
        self.senders.iter().filter_map(|sender| match sender {
            SenderState::Open(socket, _) => socket.upgrade(),
            _ => None,
        })
    }
}

/// Both the peers and each peer's lanes are spread over the threads, so one transfer can use several cores.
fn thread_of(peer: Rank, lane: usize, work: &Work) -> usize {
    (peer as usize + lane) % work.threads()
}
