//! How a waiting caller sleeps and is woken. Waking one that is not asleep makes no system call.

use std::sync::{Arc, PoisonError};
use std::task::Wake;
use std::time::Duration;

use crate::lane::Interrupter;
use crate::sync::atomic::{AtomicU8, Ordering};
use crate::sync::{Condvar, Lock};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RAISED: u8 = 2;

crate::sync::thread_local! {
    static OWN: Arc<Signal> = Arc::new(Signal::for_follower());
}

/// A flag that one thread, its owner, waits for and any thread raises.
pub(crate) struct Signal {
    state: AtomicU8,
    sleeper: Sleeper,
}

enum Sleeper {
    /// It sleeps on the lanes, and so hears them too.
    Leader(Interrupter),
    Follower(Lock<()>, Condvar),
}

impl Signal {
    pub(crate) fn for_leader(interrupter: Interrupter) -> Signal {
        Signal { state: AtomicU8::new(AWAKE), sleeper: Sleeper::Leader(interrupter) }
    }

    pub(crate) fn for_follower() -> Signal {
        Signal { state: AtomicU8::new(AWAKE), sleeper: Sleeper::Follower(Lock::new(()), Condvar::new()) }
    }

    /// The calling thread's signal. That may be gone during the thread's exit, and simulated threads would share it.
    pub(super) fn of_this_thread() -> Arc<Signal> {
        let kept = OWN.try_with(Arc::clone).ok();
        #[cfg(test)]
        let kept = kept.filter(|_| !crate::simulation::threads::is_simulated());
        kept.unwrap_or_else(|| Arc::new(Signal::for_follower()))
    }

    /// Lowers the flag. The owner must look at what it waits for after this, and before it sleeps.
    #[inline]
    pub(crate) fn lower(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        self.state.load(Ordering::Acquire) == RAISED
    }

    /// Raises the flag. If this returns true the owner is asleep, and [`end_sleep_of_owner`] must follow.
    ///
    /// [`end_sleep_of_owner`]: Self::end_sleep_of_owner
    #[inline]
    #[must_use]
    pub(super) fn raise(&self) -> bool {
        self.state.swap(RAISED, Ordering::AcqRel) == ASLEEP
    }

    pub(crate) fn end_sleep_of_owner(&self) {
        match &self.sleeper {
            Sleeper::Leader(interrupter) => interrupter.interrupt(),
            Sleeper::Follower(lock, condvar) => {
                drop(lock.lock());
                condvar.notify_one();
            }
        }
    }

    /// For a follower: sleeps until the flag is raised or the time is up, or less.
    pub(crate) fn sleep(&self, timeout: Option<Duration>) {
        let Sleeper::Follower(lock, condvar) = &self.sleeper else {
            unreachable!("a leader sleeps on the lanes")
        };
        let guard = lock.lock();
        self.unless_raised(|| match timeout {
            Some(timeout) => {
                drop(condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner))
            }
            None => drop(condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)),
        });
    }

    /// Calls `sleep` unless the flag is raised. Raising it meanwhile must end that sleep.
    pub(crate) fn unless_raised(&self, sleep: impl FnOnce()) {
        let change =
            |from, to| self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok();
        if change(AWAKE, ASLEEP) {
            sleep();
            change(ASLEEP, AWAKE);
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        if self.raise() {
            self.end_sleep_of_owner();
        }
    }
}
