//! Work that a change under the lock leaves for later: chores for the thread that unlocks, and orders for progress
//! threads, which alone may touch their backends.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::Signal;
use crate::collective::LocalStep;
use crate::lane;
use crate::requests::LocalCopy;

/// The progress thread that keeps time, opens lanes, and polls them when no caller does.
pub(crate) const FIRST_THREAD: usize = 0;

pub(crate) struct Work {
    chores: Chores,
    /// One for each progress thread.
    mailboxes: Vec<Mailbox>,
}

pub(crate) type Chores = SmallVec<[Chore; 4]>;

/// Something that must not be done under the lock: it is a system call, takes long, or runs the application's code.
pub(crate) enum Chore {
    Hook(Waker),
    Forget(Waker),
    Drop(Box<dyn Send>),
    Call(Box<dyn FnOnce() + Send>),
    WakeCaller(Arc<Signal>),
    WakeThread(usize),
    Copy(Box<LocalCopy>),
    Compute(Box<LocalStep>),
}

pub(crate) enum Order {
    Lane(lane::Order),
    Compute(Box<LocalStep>),
    /// Collectives are running: look for stalls from now on.
    StartAudits,
    Stop,
}

#[derive(Default)]
struct Mailbox {
    orders: Vec<Order>,
    /// The thread will not look here again unless its doorbell rings.
    is_asleep: bool,
}

impl Work {
    pub(crate) fn new(threads: usize) -> Work {
        Work { chores: Chores::new(), mailboxes: (0..threads).map(|_| Mailbox::default()).collect() }
    }

    pub(crate) fn threads(&self) -> usize {
        self.mailboxes.len()
    }

    pub(crate) fn push(&mut self, chore: Chore) {
        self.chores.push(chore);
    }

    /// It comes before the chores that run the application's code, which may be waiting for that caller.
    pub(super) fn wake_caller(&mut self, signal: Arc<Signal>) {
        self.chores.insert(0, Chore::WakeCaller(signal));
    }

    /// A subscriber is the application's code too.
    pub(crate) fn log(&mut self, log: impl FnOnce() + Send + 'static) {
        self.push(Chore::Call(Box::new(log)));
    }

    #[inline]
    pub(crate) fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    /// Whether any chore is more than a wake-up. The others run the application's code, or may lead to that.
    pub(super) fn may_take_long(&self) -> bool {
        let is_short = |chore: &Chore| matches!(chore, Chore::WakeCaller(_) | Chore::WakeThread(_));
        !self.chores.iter().all(is_short)
    }

    #[inline]
    pub(crate) fn take_chores(&mut self) -> Option<Chores> {
        self.has_chores().then(|| std::mem::take(&mut self.chores))
    }

    pub(crate) fn order(&mut self, thread: usize, order: impl Into<Order>) {
        let mailbox = &mut self.mailboxes[thread];
        mailbox.orders.push(order.into());
        if std::mem::take(&mut mailbox.is_asleep) {
            self.chores.push(Chore::WakeThread(thread));
        }
    }

    pub(crate) fn order_all<T: Into<Order>>(&mut self, order: impl Fn() -> T) {
        (0..self.threads()).for_each(|thread| self.order(thread, order()));
    }

    /// Swaps a thread's orders into `orders`, which is empty. If there are none and the thread `may_sleep`, the next
    /// order rings its doorbell.
    pub(crate) fn collect_orders(&mut self, thread: usize, orders: &mut Vec<Order>, may_sleep: bool) {
        let mailbox = &mut self.mailboxes[thread];
        std::mem::swap(&mut mailbox.orders, orders);
        mailbox.is_asleep = may_sleep && orders.is_empty();
    }

    pub(super) fn mark_awake(&mut self, thread: usize) {
        self.mailboxes[thread].is_asleep = false;
    }
}

impl From<lane::Order> for Order {
    fn from(order: lane::Order) -> Order {
        Order::Lane(order)
    }
}
