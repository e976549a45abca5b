//! A queue that tells which requests have ended.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ringway_protocol::Map;
use ringway_transport::{Doorbell, EventDoorbell, ForkGeneration, ForkSafeMutex};

use super::engines::{Engines, StepWatch};
use super::{RequestId, Requests};
use crate::progress::Interest;
use crate::runtime::Runtime;
use crate::{Error, Result};

/// Holds a value for each of any number of requests, and gives the values out in the order in which their requests
/// end. Each call costs the same however many it holds. Many threads may use one queue, and many engines.
///
/// It only watches the requests: taking them is left to its user. In a forked child, every value comes out at once.
pub struct Queue<T> {
    entries: ForkSafeMutex<Entries<T>>,
    ready: Arc<Ready>,
}

/// Why [`Queue::pop`] gave nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotPopped {
    /// The queue holds nothing.
    Empty,
    /// None of its requests ended in time.
    TimedOut,
}

struct Entries<T> {
    by_key: Map<u64, Entry<T>>,
    next_key: u64,
    engines: Engines,
}

struct Entry<T> {
    value: T,
    requests: Requests,
    id: RequestId,
    hook: Arc<Hook>,
}

/// The part that hooks reach.
struct Ready {
    /// A forked child never takes this. It may be taken under an engine's lock.
    ended: Mutex<Ended>,
    /// Rung while `ended` has hooks.
    doorbell: OnceLock<EventDoorbell>,
    /// How often waiting callers have been told to look at the engines again.
    nudges: AtomicU64,
    generation: ForkGeneration,
}

#[derive(Default)]
struct Ended {
    /// Those of the requests that have ended. Some may have been removed since, but never the first.
    hooks: VecDeque<Arc<Hook>>,
    /// How many entries have been neither popped nor removed.
    count: usize,
    waiters: Vec<Waker>,
}

struct Hook {
    ready: std::sync::Weak<Ready>,
    key: u64,
    /// Its entry has been popped or removed. It changes only under the lock of `Ready`.
    is_out: AtomicBool,
}

/// Each wait has its own, so that it can stop watching while others go on.
struct Nudge(Arc<Ready>);

impl<T> Queue<T> {
    /// An empty queue.
    pub fn new() -> Queue<T> {
        let ready = Ready {
            ended: Mutex::default(),
            doorbell: OnceLock::new(),
            nudges: AtomicU64::new(0),
            generation: ForkGeneration::current(),
        };
        let entries = Entries { by_key: Map::default(), next_key: 0, engines: Engines::default() };
        Queue { entries: ForkSafeMutex::new(entries), ready: Arc::new(ready) }
    }

    /// Adds a value, and returns the key that it will come out with. Keys count up from 0.
    ///
    /// A stale id counts as done. A request that is detached later never ends here, so [`remove`](Self::remove) it.
    pub fn push(&self, requests: &Requests, id: RequestId, value: T) -> u64 {
        let mut entries = self.entries.lock();
        let key = entries.next_key;
        entries.next_key += 1;
        let hook = Arc::new(Hook { ready: Arc::downgrade(&self.ready), key, is_out: AtomicBool::new(false) });
        entries.by_key.insert(key, Entry { value, requests: requests.clone(), id, hook: hook.clone() });
        let replaced = entries.engines.add(requests);
        self.ready.lock().into_iter().for_each(|mut ended| ended.count += 1);
        drop(entries);
        if replaced.is_some() {
            self.ready.nudge();
        }
        let hook = Waker::from(hook);
        if requests.add_hook(id, &hook) != Ok(false) {
            hook.wake();
        }
        key
    }

    /// Waits for one of its requests to end, and gives that request's key and value.
    pub fn pop(&self, timeout: Option<Duration>) -> Result<(u64, T), NotPopped> {
        loop {
            let key = self.await_key(timeout)?;
            // Another thread may have removed it since.
            let entry = self.entries.lock().remove(key);
            if let Some(entry) = entry {
                return Ok((key, entry.value));
            }
        }
    }

    /// Takes a value out, whether its request has ended or not.
    pub fn remove(&self, key: u64) -> Option<T> {
        let entry = self.entries.lock().remove(key)?;
        Some(self.forget(entry))
    }

    /// Takes all values out, in no particular order.
    pub fn drain(&self) -> Vec<T> {
        let entries = self.entries.lock().remove_all();
        entries.into_values().map(|entry| self.forget(entry)).collect()
    }

    /// Calls [`Requests::cancel`] on the request with this key, if it is still here.
    pub fn cancel(&self, key: u64) {
        let found = self.entries.lock().by_key.get(&key).map(|entry| (entry.requests.clone(), entry.id));
        if let Some((requests, id)) = found {
            let _ = requests.cancel(id);
        }
    }

    /// The number of values that it holds.
    pub fn len(&self) -> usize {
        self.entries.lock().by_key.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A descriptor for `poll` or `epoll`, readable while [`pop`](Self::pop) has a value to give at once. Do not read
    /// from it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let ended = self.ready.lock().ok_or(Error::Forked)?;
        if let Some(doorbell) = self.ready.doorbell.get() {
            return Ok(doorbell.as_fd());
        }
        let doorbell =
            EventDoorbell::new().map_err(|error| Error::system("open an event descriptor", error))?;
        if !ended.hooks.is_empty() {
            doorbell.ring();
        }
        Ok(self.ready.doorbell.get_or_init(|| doorbell).as_fd())
    }

    /// Has `waker` woken once [`pop`](Self::pop) would not time out, for a caller that sleeps elsewhere. If that is so
    /// already, this returns true and wakes nothing. It may be woken sooner, and a caller that goes on waiting must
    /// then call this again.
    pub fn wake_when_ready(&self, waker: &Waker) -> bool {
        let waker = waker.clone();
        let Some(mut ended) = self.ready.lock() else { return true };
        let is_ready = ended.count == 0 || !ended.hooks.is_empty();
        if !is_ready && !ended.waiters.iter().any(|known| known.will_wake(&waker)) {
            ended.waiters.push(waker);
        }
        is_ready
    }

    /// Calls [`Requests::hand_over`] on the engine whose lanes [`pop`](Self::pop) polls.
    pub fn hand_over(&self) {
        let polled = self.entries.lock().engines.polled().cloned();
        polled.iter().for_each(Requests::hand_over);
    }

    fn await_key(&self, timeout: Option<Duration>) -> Result<u64, NotPopped> {
        let found = self.ready.pop();
        if found != Err(NotPopped::TimedOut) {
            return found;
        }
        // A test reads no clock.
        let deadline = timeout.filter(|it| !it.is_zero()).and_then(|it| Instant::now().checked_add(it));
        loop {
            let nudges = self.ready.nudges();
            let entries = self.entries.lock();
            let polled = entries.engines.polled().cloned();
            let runtime = polled.as_ref().and_then(|requests| requests.runtime().ok());
            let Some(runtime) = runtime.filter(|_| !self.ready.generation.is_forked()) else {
                // This is a forked child, where every request has failed and no hook will be woken.
                return entries.by_key.keys().next().copied().ok_or(NotPopped::Empty);
            };
            let others = entries.engines.others();
            drop(entries);
            let _watch =
                others.map(|others| StepWatch::begin(others, Arc::new(Nudge(self.ready.clone())).into()));
            let left =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())).or(timeout);
            let found = self.poll(runtime, left, nudges);
            if found != Err(NotPopped::TimedOut)
                || left == Some(Duration::ZERO)
                || self.ready.nudges() == nudges
            {
                return found;
            }
        }
    }

    /// Polls one engine's lanes. It times out early if the count of `nudges` changes.
    fn poll(&self, runtime: &Runtime, timeout: Option<Duration>, nudges: u64) -> Result<u64, NotPopped> {
        let (mut core, mut found) = (runtime.lock(), Err(NotPopped::TimedOut));
        core.poll(timeout, |_, interest: &mut Interest<'_>| {
            loop {
                found = self.ready.pop();
                let is_found = found != Err(NotPopped::TimedOut);
                if is_found || !interest.waker().is_some_and(|waker| self.wake_when_ready(&waker)) {
                    // Any nudge that this does not see comes after the waker was left, and wakes it.
                    return is_found || self.ready.nudges() != nudges;
                }
            }
        });
        // A caller that has asked for the descriptor is probably about to sleep on it.
        if found == Err(NotPopped::TimedOut) && self.ready.doorbell.get().is_some() {
            core.hand_over();
        }
        found
    }

    fn forget(&self, entry: Entry<T>) -> T {
        if let Some(ended) = self.ready.lock() {
            self.ready.take_out(ended, &entry.hook);
        }
        let _ = entry.requests.remove_hook(entry.id, &entry.hook.into());
        entry.value
    }
}

impl<T> Entries<T> {
    fn remove(&mut self, key: u64) -> Option<Entry<T>> {
        self.by_key.remove(&key).inspect(|entry| self.engines.remove(&entry.requests))
    }

    fn remove_all(&mut self) -> Map<u64, Entry<T>> {
        self.by_key.values().for_each(|entry| self.engines.remove(&entry.requests));
        std::mem::take(&mut self.by_key)
    }
}

impl Ready {
    fn lock(&self) -> Option<MutexGuard<'_, Ended>> {
        (!self.generation.is_forked()).then(|| self.ended.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn nudges(&self) -> u64 {
        self.nudges.load(Ordering::Acquire)
    }

    fn nudge(&self) {
        self.nudges.fetch_add(1, Ordering::Release);
        self.lock().into_iter().for_each(wake_all);
    }

    fn pop(&self) -> Result<u64, NotPopped> {
        let ended = self.lock().ok_or(NotPopped::TimedOut)?;
        match ended.hooks.front().cloned() {
            Some(hook) => {
                self.take_out(ended, &hook);
                Ok(hook.key)
            }
            None if ended.count == 0 => Err(NotPopped::Empty),
            None => Err(NotPopped::TimedOut),
        }
    }

    fn take_out(&self, mut ended: MutexGuard<'_, Ended>, hook: &Hook) {
        if hook.is_out.swap(true, Ordering::Relaxed) {
            return;
        }
        ended.count -= 1;
        while ended.hooks.front().is_some_and(|first| first.is_out.load(Ordering::Relaxed)) {
            ended.hooks.pop_front();
            if let (true, Some(doorbell)) = (ended.hooks.is_empty(), self.doorbell.get()) {
                doorbell.silence();
            }
        }
        // A wait on a queue that has been emptied by removals must end.
        if ended.count == 0 {
            wake_all(ended);
        }
    }
}

impl Wake for Hook {
    fn wake(self: Arc<Self>) {
        let Some(ready) = self.ready.upgrade() else { return };
        let Some(mut ended) = ready.lock().filter(|_| !self.is_out.load(Ordering::Relaxed)) else { return };
        if let (true, Some(doorbell)) = (ended.hooks.is_empty(), ready.doorbell.get()) {
            doorbell.ring();
        }
        ended.hooks.push_back(self);
        wake_all(ended);
    }
}

impl Wake for Nudge {
    fn wake(self: Arc<Self>) {
        self.0.nudge();
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        if self.ready.generation.is_forked() {
            // A thread of the parent may have been changing it at the fork.
            std::mem::forget(self.ready.clone());
        }
        self.drain();
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Queue<T> {
        Queue::new()
    }
}

impl<T> fmt::Debug for Queue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("len", &self.len()).finish()
    }
}

fn wake_all(mut ended: MutexGuard<'_, Ended>) {
    let waiters = std::mem::take(&mut ended.waiters);
    drop(ended);
    waiters.into_iter().for_each(Waker::wake);
}
