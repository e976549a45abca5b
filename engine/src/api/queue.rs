//! A queue that gives out requests as they end.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ringway_protocol::Map;
use ringway_transport::{Bell, EventBell, ForkSafeMutex, Lineage};

use super::group::Group;
use crate::{Error, Outcome, Request, Result};

/// Holds any number of requests, and gives them out in the order in which they end. Each call costs the same
/// however many it holds, and many threads may use one queue. Dropping it drops its requests.
///
/// ```
/// # let engine = ringway::Engine::start(ringway::Config::default())?;
/// # let world = engine.world();
/// let queue = ringway::CompletionQueue::new();
/// let keys: Vec<u64> = (0..3).map(|tag| queue.push(world.irecv(0, tag, vec![0u8; 1]))).collect();
/// world.send(0, 2, &[9u8])?;
/// let (key, outcome) = queue.wait().expect("the queue is not empty");
/// assert_eq!((key, outcome?.buffer), (keys[2], vec![9]));
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct CompletionQueue<B> {
    held: ForkSafeMutex<Held<B>>,
    ready: Arc<Ready>,
}

struct Held<B> {
    requests: Map<u64, Request<B>>,
    next_key: u64,
    /// Of the latest request. A caller that waits helps its engine.
    group: Option<Arc<Group>>,
}

/// The part that wakers reach.
struct Ready {
    /// A forked child never takes this.
    ended: Mutex<Ended>,
    /// Rung while `ended` has keys.
    bell: OnceLock<EventBell>,
    lineage: Lineage,
}

#[derive(Default)]
struct Ended {
    keys: VecDeque<u64>,
    waiters: Vec<Waker>,
}

struct Entry {
    ready: Arc<Ready>,
    key: u64,
}

impl<B> CompletionQueue<B> {
    /// An empty queue.
    pub fn new() -> CompletionQueue<B> {
        let ready = Ready { ended: Mutex::default(), bell: OnceLock::new(), lineage: Lineage::current() };
        let held = Held { requests: Map::default(), next_key: 0, group: None };
        CompletionQueue { held: ForkSafeMutex::new(held), ready: Arc::new(ready) }
    }

    /// Adds a request, and returns the key that it will come out with. Keys count up from 0.
    pub fn push(&self, request: Request<B>) -> u64 {
        let mut held = self.held.lock();
        let key = held.next_key;
        held.next_key += 1;
        let waker = Waker::from(Arc::new(Entry { ready: self.ready.clone(), key }));
        let (group, id) = (request.group.clone(), request.live().map(|(_, id)| id));
        let previous = held.group.replace(group.clone());
        held.requests.insert(key, request);
        drop((held, previous));
        // Only the wake-up lets the request out, so it is still in the table.
        match (id, group.core()) {
            (Some(id), Ok(core)) if core.with(|state| state.watch(id, Some(waker.clone()))).is_none() => {}
            _ => waker.wake(),
        }
        key
    }

    /// Waits for a request to end. Returns `None` if the queue is empty.
    pub fn wait(&self) -> Option<(u64, Outcome<B>)> {
        self.wait_until(None)
    }

    /// Like [`wait`](Self::wait), but also returns `None` once the time is up.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<(u64, Outcome<B>)> {
        self.wait_until(super::deadline_after(timeout))
    }

    /// A request that has ended, if there is one.
    pub fn try_pop(&self) -> Option<(u64, Outcome<B>)> {
        let found = self.pop(None).flatten();
        if found.is_none() {
            let group = self.held.lock().group.clone()?;
            group.core().ok()?.with(|state| state.hand_over());
        }
        found
    }

    /// Calls [`Request::cancel`] on the request with this key, if it is still here.
    pub fn cancel(&self, key: u64) {
        let find = |request: &Request<B>| Some((request.group.clone(), request.live()?.1));
        let Some((group, id)) = self.held.lock().requests.get(&key).and_then(find) else { return };
        if let Ok(core) = group.core() {
            core.with(|state| state.requests.contains(id).then(|| state.cancel(id)));
        }
    }

    /// The number of requests that it holds, ended or not.
    pub fn len(&self) -> usize {
        self.held.lock().requests.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A descriptor for `poll` or `epoll`, readable while [`try_pop`](Self::try_pop) has something. Do not
    /// read from it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        if self.ready.lineage.is_forked() {
            return Err(Error::Forked);
        }
        let ended = lock(&self.ready.ended);
        if let Some(bell) = self.ready.bell.get() {
            return Ok(bell.as_fd());
        }
        let bell = EventBell::new().map_err(|error| Error::system("open an event descriptor", error))?;
        if !ended.keys.is_empty() {
            bell.ring();
        }
        Ok(self.ready.bell.get_or_init(|| bell).as_fd())
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Option<(u64, Outcome<B>)> {
        let group = self.held.lock().group.clone()?;
        match group.core() {
            Ok(core) => core.block_on(deadline, |waker| self.pop(waker))?,
            Err(_) => self.pop(None)?,
        }
    }

    /// `Some(None)` if the queue is empty. With `None`, `waker` is woken when that may have changed.
    fn pop(&self, waker: Option<&Waker>) -> Option<Option<(u64, Outcome<B>)>> {
        let mut held = self.held.lock();
        if held.requests.is_empty() {
            return Some(None);
        }
        // In a forked child every request has failed, and none will be woken.
        let key = if self.ready.lineage.is_forked() {
            *held.requests.keys().next()?
        } else {
            self.ready.pop(waker)?
        };
        let request = held.requests.remove(&key).expect("a key ends once");
        drop(held);
        Some(Some((key, request.wait())))
    }
}

impl Ready {
    fn pop(&self, waker: Option<&Waker>) -> Option<u64> {
        let mut ended = lock(&self.ended);
        let Some(key) = ended.keys.pop_front() else {
            let is_new = |waker: &&Waker| !ended.waiters.iter().any(|known| known.will_wake(waker));
            let new = waker.filter(is_new).cloned();
            ended.waiters.extend(new);
            return None;
        };
        if let (true, Some(bell)) = (ended.keys.is_empty(), self.bell.get()) {
            bell.silence();
        }
        Some(key)
    }
}

impl Wake for Entry {
    fn wake(self: Arc<Self>) {
        if self.ready.lineage.is_forked() {
            return;
        }
        let mut ended = lock(&self.ready.ended);
        if let (true, Some(bell)) = (ended.keys.is_empty(), self.ready.bell.get()) {
            bell.ring();
        }
        ended.keys.push_back(self.key);
        // These are only ever the engine's own signals, which take no other lock of the queue's.
        ended.waiters.drain(..).for_each(Waker::wake);
    }
}

impl<B> Default for CompletionQueue<B> {
    fn default() -> CompletionQueue<B> {
        CompletionQueue::new()
    }
}

impl<B> fmt::Debug for CompletionQueue<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("len", &self.len()).finish()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
