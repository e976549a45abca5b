//! Orders for progress threads, which alone may touch their backends.

use std::sync::Arc;

use ringway_protocol::Rank;
use ringway_transport::Socket;

use super::{Chore, LocalStep, State};

/// The progress thread that dials, accepts, keeps time and watches the control lanes.
pub(super) const FIRST_THREAD: usize = 0;

pub(super) enum Order {
    DialControl(Rank),
    DialBulk(Rank),
    /// The last bulk dial to this peer has failed for lack of this resource.
    DoWithout(Rank, Arc<str>),
    /// The endpoint has chunks for this peer.
    Stream(Rank),
    AdoptSender {
        peer: Rank,
        socket: Arc<dyn Socket>,
        same_host: bool,
    },
    AdoptReceiver {
        peer: Rank,
        socket: Arc<dyn Socket>,
    },
    StartPaceTicks,
    Disconnect(Rank),
    /// A tick has passed.
    CheckLanes,
    Compute(Box<LocalStep>),
    /// Collectives are running: look for stalls from now on.
    StartAudits,
    Stop,
}

#[derive(Default)]
pub(super) struct Mailbox {
    orders: Vec<Order>,
    /// The thread will not look here again unless its bell rings.
    asleep: bool,
}

impl Mailbox {
    /// Swaps the orders into `orders`, which is empty. If there are none and the thread `may_sleep`, the next
    /// order rings its bell.
    pub(super) fn collect(&mut self, orders: &mut Vec<Order>, may_sleep: bool) {
        std::mem::swap(&mut self.orders, orders);
        self.asleep = may_sleep && orders.is_empty();
    }

    pub(super) fn mark_awake(&mut self) {
        self.asleep = false;
    }
}

impl State {
    pub(super) fn order(&mut self, thread: usize, order: Order) {
        let mailbox = &mut self.mail[thread];
        mailbox.orders.push(order);
        if std::mem::take(&mut mailbox.asleep) {
            self.chores.push(Chore::Ring(thread));
        }
    }

    /// Passes a new bulk lane to its thread, unless the link has ended meanwhile.
    pub(super) fn adopt(&mut self, peer: Rank, adoption: Order) {
        if self.links.contains_key(&peer) {
            if let Order::AdoptSender { socket, .. } = &adoption {
                self.requests.meter.watch_socket(peer, socket);
            }
            self.order(self.thread_of(peer), adoption);
        }
    }

    /// The thread that has a peer's bulk lanes.
    pub(super) fn thread_of(&self, peer: Rank) -> usize {
        peer as usize % self.mail.len()
    }

    /// Drops every link that is left, and ends the progress threads.
    pub(crate) fn stop(&mut self) {
        self.abort_collectives();
        self.endpoint.abort();
        self.apply_actions();
        (0..self.mail.len()).for_each(|thread| self.order(thread, Order::Stop));
    }
}
