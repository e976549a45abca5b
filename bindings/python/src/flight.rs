//! An operation that threads, queues and event loops may all watch at once. The engine keeps one waker for a
//! request; that waker is the flight, which advances the operation and tells every watcher of the end.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Wake, Waker};
use std::time::Instant;

use ringway::Error;

use crate::bell::Wakers;
use crate::error::Failure;
use crate::operation::{Ending, Operation, Pace, Yield};

static ENDINGS: AtomicU64 = AtomicU64::new(0);

/// No thread that holds one of its locks ever waits for the GIL.
pub(crate) struct Flight {
    /// Kept until its ending has been acknowledged, or it is abandoned.
    operation: Mutex<Option<Box<dyn Operation>>>,
    /// There is news that the holder of `operation`, if any, must look at before it leaves.
    nudged: AtomicBool,
    ended: OnceLock<Ended>,
    watchers: Mutex<Wakers>,
}

pub(crate) struct Ended {
    /// Its place in the order in which flights were seen to end.
    pub(crate) number: u64,
    pub(crate) ending: Ending,
}

impl Flight {
    pub(crate) fn new(operation: impl Operation + 'static) -> Arc<Flight> {
        Arc::new(Flight {
            operation: Mutex::new(Some(Box::new(operation))),
            nudged: AtomicBool::new(false),
            ended: OnceLock::new(),
            watchers: Mutex::default(),
        })
    }

    pub(crate) fn ended(&self) -> Option<&Ended> {
        self.ended.get()
    }

    /// Looks for news without blocking. From then on the flight advances by itself.
    pub(crate) fn poll(self: &Arc<Self>) -> Option<&Ended> {
        if self.ended().is_none() {
            self.nudged.store(true, Ordering::Relaxed);
            self.answer_nudges();
        }
        self.ended()
    }

    /// Like `poll`, and wakes `waker` at the end if that has not come yet.
    pub(crate) fn watch(self: &Arc<Self>, waker: &Waker) -> Option<&Ended> {
        self.poll().or_else(|| {
            let mut watchers = lock(&self.watchers);
            self.ended().or_else(|| {
                watchers.add(waker);
                None
            })
        })
    }

    pub(crate) fn unwatch(&self, waker: &Waker) {
        lock(&self.watchers).remove(waker);
    }

    /// Waits in the engine, unless another thread does. Call it without the GIL.
    pub(crate) fn wait_until(self: &Arc<Self>, end: Instant) -> Option<&Ended> {
        if let Ok(operation) = self.operation.try_lock() {
            self.advance(operation, Pace::WaitUntil(end));
        }
        // The wait has displaced this flight as the engine's waker.
        self.poll()
    }

    /// It may have to wait for another thread's `wait_until`, so call it without the GIL.
    pub(crate) fn cancel(self: &Arc<Self>) {
        let mut operation = lock(&self.operation);
        operation.iter_mut().for_each(|operation| operation.cancel());
        // Under the same hold of the lock, so that a receive's cancel has won or lost when this returns.
        self.advance(operation, Pace::Wake(&self.clone().into()));
        self.answer_nudges();
    }

    /// For a flight that has ended: the application is being told how. `None` if it was abandoned.
    pub(crate) fn acknowledge(&self) -> Option<Yield> {
        let operation = lock(&self.operation).take();
        operation.map(|mut operation| operation.acknowledge())
    }

    /// Drops the operation, and with it the engine's reference to this flight.
    pub(crate) fn abandon(&self) {
        let operation = lock(&self.operation).take();
        drop(operation);
    }

    /// Abandons it while its request lives on, which then ends as cancelled.
    pub(crate) fn withdraw(&self) {
        self.abandon();
        self.end(lock(&self.operation), Err(Error::Cancelled.into()));
    }

    fn answer_nudges(self: &Arc<Self>) {
        loop {
            // Either a thread that nudges finds the lock free, or the one that frees it finds the nudge.
            fence(Ordering::SeqCst);
            if !self.nudged.load(Ordering::Relaxed) {
                return;
            }
            let Ok(operation) = self.operation.try_lock() else { return };
            self.nudged.store(false, Ordering::SeqCst);
            self.advance(operation, Pace::Wake(&self.clone().into()));
        }
    }

    fn advance(&self, mut operation: MutexGuard<'_, Option<Box<dyn Operation>>>, pace: Pace<'_>) {
        let live = operation.as_mut().filter(|_| self.ended().is_none());
        if let Some(ending) = live.and_then(|operation| operation.advance(pace)) {
            self.end(operation, ending);
        }
    }

    fn end(&self, operation: MutexGuard<'_, Option<Box<dyn Operation>>>, ending: Ending) {
        self.ended.get_or_init(|| Ended { number: ENDINGS.fetch_add(1, Ordering::Relaxed), ending });
        drop(operation);
        let watchers = std::mem::take(&mut *lock(&self.watchers));
        watchers.wake();
    }
}

impl Ended {
    pub(crate) fn is_cancelled(&self) -> bool {
        matches!(self.ending, Err(Failure::Engine(Error::Cancelled)))
    }
}

impl Wake for Flight {
    fn wake(self: Arc<Self>) {
        self.poll();
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
