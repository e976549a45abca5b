//! How a waiting caller sleeps and is woken. Waking one that is not asleep makes no system call.

use std::sync::{Arc, PoisonError};
use std::task::Wake;
use std::time::Duration;

use ringway_transport::Network;

use super::sync::atomic::{AtomicU8, Ordering};
use super::sync::{Condvar, Lock};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RAISED: u8 = 2;

/// A flag that one thread waits for and any thread raises.
pub(super) struct Signal {
    state: AtomicU8,
    bed: Bed,
}

enum Bed {
    /// The waiter sleeps in this network's poller, and so hears its sockets too.
    Poller(Arc<dyn Network>),
    Condvar(Lock<()>, Condvar),
}

impl Signal {
    pub(super) fn for_poller(network: Arc<dyn Network>) -> Signal {
        Signal { state: AtomicU8::new(AWAKE), bed: Bed::Poller(network) }
    }

    pub(super) fn for_thread() -> Signal {
        Signal { state: AtomicU8::new(AWAKE), bed: Bed::Condvar(Lock::new(()), Condvar::new()) }
    }

    /// Lowers the flag. The waiter must look at what it waits for after this, and before it sleeps.
    pub(super) fn lower(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    pub(super) fn is_raised(&self) -> bool {
        self.state.load(Ordering::Acquire) == RAISED
    }

    pub(super) fn raise(&self) {
        if self.state.swap(RAISED, Ordering::AcqRel) != ASLEEP {
            return;
        }
        match &self.bed {
            Bed::Poller(network) => network.poller().interrupt(),
            Bed::Condvar(lock, condvar) => {
                drop(lock.lock());
                condvar.notify_one();
            }
        }
    }

    /// Sleeps until the flag is raised or the time is up, or less. A poller's signal also ends on the sockets
    /// that it appends to `ready`.
    pub(super) fn sleep(&self, timeout: Option<Duration>, ready: &mut Vec<ringway_transport::Ready>) {
        let change =
            |from, to| self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok();
        match &self.bed {
            Bed::Poller(network) if change(AWAKE, ASLEEP) => {
                network.poller().poll(timeout, ready);
                // An interrupt can come late, even for an earlier sleep, so this goes by the symptom.
                if ready.is_empty() {
                    network.poller().clear_interrupt();
                }
            }
            Bed::Poller(_) => return,
            Bed::Condvar(lock, condvar) => {
                let guard = lock.lock();
                match timeout {
                    _ if !change(AWAKE, ASLEEP) => return,
                    Some(timeout) => {
                        drop(condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner))
                    }
                    None => drop(condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)),
                }
            }
        }
        change(ASLEEP, AWAKE);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}
