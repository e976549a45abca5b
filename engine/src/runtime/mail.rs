//! Orders for progress threads, which alone may touch their backends.

use std::net::IpAddr;
use std::sync::Arc;

use ringway_protocol::Rank;
use ringway_transport::Socket;

use super::{Chore, LocalStep, State};

/// The progress thread that dials, accepts, keeps time and watches the control lanes.
pub(super) const FIRST_THREAD: usize = 0;

pub(super) enum Order {
    DialControl(Rank),
    DialBulk {
        peer: Rank,
        lane: usize,
    },
    /// A bulk lane to the peer at this address has stalled.
    Probe(Rank, IpAddr),
    ProbeAnswered(Rank, IpAddr),
    /// The endpoint has chunks for this peer.
    Stream(Rank),
    AdoptSender {
        peer: Rank,
        lane: usize,
        socket: Arc<dyn Socket>,
        same_host: bool,
    },
    AdoptReceiver {
        peer: Rank,
        socket: Arc<dyn Socket>,
    },
    StartPaceTicks,
    Disconnect(Rank),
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

    pub(super) fn order_all(&mut self, order: impl Fn() -> Order) {
        (0..self.mail.len()).for_each(|thread| self.order(thread, order()));
    }

    /// Drops every link that is left, and ends the progress threads.
    pub(crate) fn stop(&mut self) {
        self.with_collectives(|all, host| all.abort(host));
        self.endpoint.abort();
        self.apply_actions();
        self.order_all(|| Order::Stop);
    }
}
