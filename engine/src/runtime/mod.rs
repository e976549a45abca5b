//! Joins the protocol to the transport.
//!
//! One lock guards the [`State`]. Callers and progress threads alike take it, feed the endpoint, and then
//! [settle](Core::settle): transfers, wake-ups and drops that the change made due happen with the lock free.

mod array;
mod burst;
mod collectives;
mod connector;
mod dealer;
mod delivery;
mod driver;
mod dropped;
mod lanes;
mod lease;
mod link;
mod loss;
mod mail;
mod meter;
mod outbox;
#[path = "../lane/tcp/pacer.rs"]
mod pacer;
mod post;
mod progress;
mod reader;
mod requests;
mod signal;
mod snapshot;
mod stall;
mod state;
mod sync;
#[cfg(test)]
mod tests;
mod undelivered;
mod wait;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ringway_protocol::{Arrival, Rank, TICKS_PER_TIMEOUT};
use ringway_transport::{Bell, Lineage, Network, Region, WayPolicy, is_shielded, shielded};

pub(crate) use self::connector::Doorway;
pub(crate) use self::driver::Limits;
pub(crate) use self::dropped::Unseen;
pub(crate) use self::post::{Manner, Posting};
pub(crate) use self::progress::Progress;
use self::reader::Reader;
use self::requests::Pin;
pub(crate) use self::requests::{Ended, Gain};
use self::signal::Signal;
pub(crate) use self::state::{State, ThreadReport};
use self::sync::{Guard, Lock};
use crate::collective::LocalStep;
pub(crate) use crate::collective::Task;
use crate::startup::Membership;

/// The settings of a running engine.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    pub(crate) limits: Limits,
    pub(crate) spin: Duration,
    /// This host has more ranks than CPUs, so a caller that spins may be keeping its peer from running.
    pub(crate) crowded: bool,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) progress_threads: usize,
    pub(crate) bulk_lanes: usize,
    pub(crate) chunk_bytes: u32,
    pub(crate) way_policy: WayPolicy,
    pub(crate) thresholds: ringway_protocol::collective::Tuning,
}

impl Tuning {
    /// The time between heartbeats, unless there are none.
    fn tick(&self) -> Option<Duration> {
        self.peer_timeout.map(|timeout| timeout / TICKS_PER_TIMEOUT)
    }
}

/// What the threads of one engine share.
pub(crate) struct Core {
    pub(crate) tuning: Tuning,
    pub(crate) lineage: Lineage,
    pub(crate) membership: Membership,
    pub(crate) network: Arc<dyn Network>,
    /// Taken before `state` by whoever takes both.
    reader: Lock<Reader>,
    state: Lock<State>,
    /// One for each progress thread.
    bells: Vec<Box<dyn Bell>>,
    /// Wakes the caller that holds the lease, whichever thread that is.
    holder: (Arc<Signal>, Waker),
}

/// Work that must not be done under the lock.
enum Chore {
    Wake(Waker),
    Forget(Waker),
    Drop(Box<dyn Send>),
    /// A subscriber is the application's code too.
    Log(Box<dyn FnOnce() + Send>),
    Ring(usize),
    Copy(Box<LongCopy>),
    Compute(Box<LocalStep>),
}

/// A copy into a receive's buffer that would hold the lock too long.
struct LongCopy {
    from: CopySource,
    to: Pin,
    arrival: Arrival,
}

enum CopySource {
    Buffered(Vec<u8>),
    Send(Pin),
    /// The message of a dropped receive, and what keeps that memory.
    Dropped(Region, Box<dyn Send>),
}

impl Core {
    pub(crate) fn new(tuning: Tuning, network: Arc<dyn Network>) -> std::io::Result<Core> {
        let endpoint = driver::Driver::new(tuning.rank, tuning.size, tuning.limits);
        let signal = Arc::new(Signal::for_poller(network.clone()));
        Ok(Core {
            lineage: Lineage::current(),
            membership: Membership::default(),
            reader: Lock::new(Reader::default()),
            state: Lock::new(State::new(endpoint, network.clone(), &tuning)),
            bells: (0..tuning.progress_threads).map(|_| network.bell()).collect::<Result<_, _>>()?,
            holder: (signal.clone(), signal.into()),
            network,
            tuning,
        })
    }

    /// Changes the state, and does all that the change makes due.
    #[inline(always)]
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.apply_actions();
        self.release(state);
        result
    }

    /// Gives up the lock, once the endpoint's actions have been applied.
    #[inline(always)]
    fn release<'a>(&'a self, state: Guard<'a, State>) {
        if !(state.due.is_empty() && state.chores.is_empty()) {
            self.settle(state);
        }
    }

    /// Looks at the state, and runs no chores.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.lock())
    }

    /// Carries out the endpoint's actions, writes the lanes that are due, unlocks, and does the chores.
    fn settle<'a>(&'a self, mut state: Guard<'a, State>) {
        state.apply_actions();
        while let Some(mut write) = state.begin_write() {
            drop(state);
            let result = write.perform();
            state = self.state.lock();
            state.end_write(write, result);
            state.apply_actions();
        }
        if state.chores.is_empty() {
            return;
        }
        let chores = std::mem::take(&mut state.chores);
        drop(state);
        for chore in chores {
            match chore {
                Chore::Wake(waker) => shielded(|| waker.wake()),
                Chore::Forget(waker) => shielded(|| drop(waker)),
                Chore::Drop(buffer) => shielded(|| drop(buffer)),
                Chore::Log(log) => shielded(log),
                Chore::Ring(thread) => self.bells[thread].ring(),
                Chore::Compute(step) => self.compute(step),
                Chore::Copy(copy) => {
                    copy.perform();
                    self.with(|state| state.end_copy(*copy));
                }
            }
        }
    }
}

impl LongCopy {
    fn perform(&self) {
        let from = match &self.from {
            CopySource::Buffered(payload) => Region::reading(payload),
            CopySource::Send(pin) => pin.memory(),
            &CopySource::Dropped(memory, _) => memory,
        };
        // SAFETY: pins or the source itself keep both buffers, and `to` belongs to a receive.
        unsafe { self.to.memory().copy_from(from) };
    }
}

/// Whether an engine has called the code that this thread is running. Such code must not wait for the engine: the
/// thread may be the one that reads its lanes.
pub(crate) fn is_in_callback() -> bool {
    // Simulated threads share one set of thread-locals.
    !cfg!(test) && is_shielded()
}

/// Aborts the process if it is dropped by a panic that began after it was made.
///
/// It guards code that panics only by a bug of ours, and whose unwinding would free memory that the kernel
/// still writes to.
pub(crate) struct NoUnwind(bool);

impl NoUnwind {
    #[inline]
    pub(crate) fn new() -> NoUnwind {
        NoUnwind(std::thread::panicking())
    }
}

impl Drop for NoUnwind {
    #[inline]
    fn drop(&mut self) {
        if !self.0 && std::thread::panicking() {
            std::process::abort();
        }
    }
}
