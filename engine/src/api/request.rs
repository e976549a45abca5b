//! The handle of an operation in flight, which holds its buffer.

mod canceller;
mod erased;

use std::fmt;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ringway_protocol::RequestId;

pub use self::canceller::Canceller;
pub use self::erased::AnyBuffer;
use super::group::Group;
use crate::runtime::{Core, Ended, Gain, Manner, Posting, Unseen};
use crate::{Error, RecvBuffer, Result, Status};

/// Bounds how long `wait_all` holds the lock: a few microseconds.
const COLLECTED_PER_LOCK: usize = 256;

/// An operation in flight. It advances whether or not anyone waits for it, and ends exactly once.
///
/// Dropping it never blocks: a send carries on, and a receive that is still unmatched is withdrawn. A receive
/// or a claim that has its message passes that on to the next receive, in order, unless its buffer
/// [is shared](RecvBuffer::is_shared).
///
/// It is also a [`Future`] that any executor can run. Its waker, and the destructor of a dropped request's buffer,
/// run on whichever thread finishes it, so they may post requests but must not wait for any.
#[must_use = "a dropped receive is withdrawn, and a dropped send's outcome is seen only at close"]
pub struct Request<B> {
    pub(super) group: Arc<Group>,
    stage: Stage,
    /// Initialised unless the stage is `Spent`. The wrapper keeps the compiler from assuming, when the request
    /// moves, that nothing else points into the buffer.
    buffer: MaybeUninit<B>,
    custody: Custody<B>,
}

/// How a request ended. Either way the buffer is the caller's again.
pub type Outcome<B> = Result<Completed<B>, Failed<B>>;

/// A request that succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed<B> {
    /// The buffer, at the length that it had.
    pub buffer: B,
    /// The message.
    pub status: Status,
    /// For [`Comm::put_back`](crate::Comm::put_back), if the request allocated its buffer.
    pub(super) arrival_number: u64,
}

/// A request that failed. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// The buffer. After a lost peer, a receive's may hold part of a message.
    pub buffer: B,
    /// What went wrong.
    pub error: Error,
}

enum Stage {
    Posted(RequestId),
    /// Taken out of the table by `collect_successes`, or never in it because its peer is the null rank.
    Succeeded(Status),
    Refused(Box<Error>),
    Spent,
}

/// What a request does with its kind of buffer.
pub(crate) struct Custody<B> {
    /// Gives the buffer to the engine when the request is dropped. Without it, a scope waits for the request.
    pub(crate) bequeath: Option<fn(B) -> Box<dyn Send>>,
    /// Puts what the request yielded into the buffer.
    pub(crate) absorb: Option<Absorb<B>>,
    pub(crate) unseen: Unseen,
}

pub(crate) type Absorb<B> = fn(&mut B, Gain, Status, &Arc<Group>);

impl<B> Custody<B> {
    pub(crate) fn borrowed() -> Custody<B> {
        Custody { bequeath: None, absorb: None, unseen: Unseen::Stays }
    }

    pub(crate) fn owned() -> Custody<B>
    where
        B: Send + 'static,
    {
        Custody { bequeath: Some(|buffer| Box::new(buffer)), ..Custody::borrowed() }
    }

    #[inline]
    pub(crate) fn receiving(buffer: &B) -> Custody<B>
    where
        B: RecvBuffer,
    {
        Custody {
            unseen: if buffer.is_shared() { Unseen::Stays } else { Unseen::PassesOn },
            ..Custody::owned()
        }
    }
}

impl<B> Request<B> {
    /// Posts what `describe` makes of the buffer. If that is nothing, it succeeds as with the null rank.
    ///
    /// # Safety
    /// The posting's memory must stay valid until the request is done. Either it lives as long as the buffer,
    /// wherever that moves, and the custody bequeaths the buffer, or the caller waits for the request.
    #[inline(always)]
    pub(crate) unsafe fn post<P: Into<Option<Posting>>>(
        group: &Arc<Group>,
        buffer: B,
        custody: Custody<B>,
        describe: impl FnOnce(&mut B) -> Result<P>,
    ) -> Request<B> {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: the buffer was just put there, and the caller vouches for the posting's memory.
        let stage = unsafe {
            match group.core().and_then(|core| Ok((core, describe(buffer.assume_init_mut())?.into()))) {
                Ok((core, Some(posting))) => Stage::Posted(core.post(posting, Manner::Leaves)),
                Ok((_, None)) => Stage::Succeeded(Status::NULL),
                Err(error) => Stage::Refused(Box::new(error)),
            }
        };
        Request { group: group.clone(), stage, buffer, custody }
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.watch_in_background(None)
    }

    /// Why it was never posted, if so: a wrong argument, say. Its outcome is that same error.
    #[doc(hidden)]
    pub fn refusal(&self) -> Option<&Error> {
        match &self.stage {
            Stage::Refused(error) => Some(error),
            _ => None,
        }
    }

    /// Polls it as its [`Future`] does, but leaves the outcome in place: a send that has failed still counts as
    /// not waited for.
    #[doc(hidden)]
    pub fn poll_status(&self, context: &mut Context<'_>) -> Poll<Result<Status>> {
        if !self.watch_in_background(Some(context.waker().clone())) {
            return Poll::Pending;
        }
        Poll::Ready(match (self.live(), &self.stage) {
            (Some((core, id)), _) => match core.with(|state| state.requests.peek(id)) {
                (Ok(arrival), _) => Ok(self.group.status(arrival)),
                (Err(failure), capacity_bytes) => Err(self.group.error(failure, capacity_bytes)),
            },
            (None, Stage::Succeeded(status)) => Ok(*status),
            (None, Stage::Refused(error)) => Err((**error).clone()),
            (None, Stage::Posted(_)) => Err(Error::Forked),
            (None, Stage::Spent) => panic!("a request was polled after it gave its outcome"),
        })
    }

    /// Waits until it ends or the time is up, and leaves the outcome in place as `poll_status` does.
    #[doc(hidden)]
    pub fn succeeds_by(&self, deadline: Instant) -> bool {
        let Some((core, id)) = self.live() else { return matches!(self.stage, Stage::Succeeded(_)) };
        let check = |waker: Option<&Waker>| {
            core.with(|state| state.watch(id, waker.cloned()).map(|_| state.requests.peek(id).0.is_ok()))
        };
        core.block_on(Some(deadline), check) == Some(true)
    }

    /// Waits for it to end.
    #[inline]
    pub fn wait(mut self) -> Outcome<B> {
        if let Stage::Succeeded(status) = self.stage {
            // SAFETY: the request is out of the table.
            return Ok(Completed { buffer: unsafe { self.spend().1 }, status, arrival_number: 0 });
        }
        self.wait_until(None).expect("a wait with no deadline ends the request")
    }

    /// Waits for it to end, or gives it back, unharmed and still in flight, once the time is up.
    pub fn wait_timeout(mut self, timeout: Duration) -> Result<Outcome<B>, Request<B>> {
        self.wait_until(super::deadline_after(timeout)).ok_or(self)
    }

    /// Tries to end it early, and returns at once. Its outcome says who won: [`Error::Cancelled`] or another.
    ///
    /// The cancel wins for a receive that is unmatched, and for a send that has neither left eagerly nor been
    /// matched. A claim is a match. It never waits for the peer's application.
    pub fn cancel(&self) {
        if let Some((core, id)) = self.live() {
            core.with(|state| state.cancel(id));
        }
    }

    /// The core and the id of a request that is in the table.
    #[inline(always)]
    pub(super) fn live(&self) -> Option<(&Core, RequestId)> {
        match self.stage {
            Stage::Posted(id) => Some((self.group.core().ok()?, id)),
            _ => None,
        }
    }

    /// Its place in its engine's order of completion. If it has none yet, `waker` is woken when it does.
    pub(super) fn watch(&self, waker: Option<&Waker>) -> Option<u64> {
        let waker = waker.cloned();
        self.live().map_or(Some(0), |(core, id)| core.with(|state| state.watch(id, waker)))
    }

    /// Whether it is done, for a caller that will not wait in the engine if it is not.
    fn watch_in_background(&self, waker: Option<Waker>) -> bool {
        let Some((core, id)) = self.live() else { return true };
        core.with(|state| {
            let done = state.watch(id, waker).is_some();
            if !done {
                state.hand_over();
            }
            done
        })
    }

    /// Takes those that have succeeded out of the table, many to one hold of the lock. They must be waited for next.
    pub(super) fn collect_successes(requests: &mut [Request<B>]) {
        for requests in requests.chunks_mut(COLLECTED_PER_LOCK) {
            let group = requests[0].group.clone();
            let Ok(core) = group.core() else { continue };
            core.with(|state| {
                state.end_burst();
                for request in requests.iter_mut().filter(|request| request.custody.absorb.is_none()) {
                    if let Some((_, id)) = request.live().filter(|&(own, _)| std::ptr::eq(own, core))
                        && let Some(arrival) = state.requests.take_success(id)
                    {
                        request.stage = Stage::Succeeded(request.group.status(arrival));
                    }
                }
            });
        }
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<Outcome<B>> {
        let ended = match self.live() {
            Some((core, id)) => Some(core.wait(id, deadline)?),
            None => None,
        };
        // SAFETY: the engine is done with the buffer, or never had it, or runs in another process.
        let (stage, mut buffer) = unsafe { self.spend() };
        Some(match (ended, stage) {
            (Some(Ended { outcome: Ok(arrival), gain, .. }), _) => {
                let status = self.group.status(arrival);
                self.custody.absorb.inspect(|absorb| absorb(&mut buffer, gain, status, &self.group));
                Ok(Completed { buffer, status, arrival_number: arrival.number })
            }
            (Some(Ended { outcome: Err(failure), capacity_bytes, .. }), _) => {
                Err(Failed { buffer, error: self.group.error(*failure, capacity_bytes) })
            }
            (None, Stage::Succeeded(status)) => Ok(Completed { buffer, status, arrival_number: 0 }),
            (None, Stage::Refused(error)) => Err(Failed { buffer, error: *error }),
            (None, _) => Err(Failed { buffer, error: Error::Forked }),
        })
    }

    /// Gives the stage that it was in, and its buffer.
    ///
    /// # Safety
    /// No engine may be using the buffer.
    #[inline]
    unsafe fn spend(&mut self) -> (Stage, B) {
        let stage = std::mem::replace(&mut self.stage, Stage::Spent);
        assert!(!matches!(stage, Stage::Spent), "a request was polled after it gave its outcome");
        // SAFETY: it was not spent, and now is.
        (stage, unsafe { self.buffer.assume_init_read() })
    }

    /// # Safety
    /// It must not be spent, and must not be used again.
    #[inline(never)]
    unsafe fn abandon(&mut self) {
        match (self.live(), self.custody.bequeath) {
            (Some((core, id)), Some(bequeath)) => {
                // SAFETY: it is not spent, and is not used again.
                let buffer = bequeath(unsafe { self.buffer.assume_init_read() });
                core.with(|state| state.abandon(id, buffer, self.custody.unseen));
            }
            // A borrow needs no dropping, and its scope will wait.
            (Some(_), None) => {}
            // SAFETY: it is not spent, and no engine in this process has it.
            (None, _) => unsafe { self.buffer.assume_init_drop() },
        }
    }
}

impl<B> Future for Request<B> {
    type Output = Outcome<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        if !self.watch_in_background(Some(context.waker().clone())) {
            return Poll::Pending;
        }
        self.get_mut().wait_until(None).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B> Unpin for Request<B> {}

impl<B> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Spent) {
            // SAFETY: this is its end.
            unsafe { self.abandon() };
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &self.watch(None).is_some()).finish_non_exhaustive()
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Error {
        failed.error
    }
}

/// Gives the error's message, and leaves out the buffer, which may be gigabytes.
impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}
