//! A queue that gives out requests as they end.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::{Outcome, Request, Result, raw};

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
pub struct CompletionQueue<B>(raw::Queue<Request<B>>);

impl<B> CompletionQueue<B> {
    /// An empty queue.
    pub fn new() -> CompletionQueue<B> {
        CompletionQueue(raw::Queue::new())
    }

    /// Adds a request, and returns the key that it will come out with. Keys count up from 0.
    pub fn push(&self, request: Request<B>) -> u64 {
        self.0.push(&request.requests().clone(), request.id(), request)
    }

    /// Waits for a request to end. Returns `None` if the queue is empty.
    pub fn wait(&self) -> Option<(u64, Outcome<B>)> {
        self.pop(None)
    }

    /// Like [`wait`](Self::wait), but also returns `None` once the time is up.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<(u64, Outcome<B>)> {
        self.pop(Some(timeout))
    }

    /// A request that has ended, if there is one.
    pub fn try_pop(&self) -> Option<(u64, Outcome<B>)> {
        self.pop(Some(Duration::ZERO))
    }

    /// Calls [`Request::cancel`] on the request with this key, if it is still here.
    pub fn cancel(&self, key: u64) {
        self.0.cancel(key);
    }

    /// The number of requests that it holds, ended or not.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A descriptor for `poll` or `epoll`, readable while [`try_pop`](Self::try_pop) has something. Do not
    /// read from it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    fn pop(&self, timeout: Option<Duration>) -> Option<(u64, Outcome<B>)> {
        self.0.pop(timeout).ok().map(|(key, request)| (key, request.wait()))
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
