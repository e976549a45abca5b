//! The handle of an operation in flight, which holds its buffer.

mod canceller;
mod erased;

use std::fmt;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

pub use self::canceller::Canceller;
pub use self::erased::AnyBuffer;
use crate::raw::{self, Attachment, Completion, IdError, RequestId, Unread};
use crate::{Error, RecvBuffer, Result, Status};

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
    requests: raw::Requests,
    state: State,
    /// Initialised unless it is spent. The wrapper keeps the compiler from assuming, when the request moves, that nothing
    /// else points into the buffer.
    buffer: MaybeUninit<B>,
    handling: Handling<B>,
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
}

/// A request that failed. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// The buffer. After a lost peer, a receive's may hold part of a message.
    pub buffer: B,
    /// What went wrong.
    pub error: Error,
}

enum State {
    Posted(RequestId),
    Refused(Box<Error>),
    /// It has given its outcome and its buffer.
    Spent,
}

/// What a request does with its kind of buffer.
pub(super) struct Handling<B> {
    /// Boxes the buffer for the engine to keep when the request is dropped. Without it, a scope waits for the request.
    boxed: Option<fn(B) -> Attachment>,
    /// Puts what the request has made into the buffer.
    fill: Option<Fill<B>>,
    unread: Unread,
}

type Fill<B> = fn(&mut B, &mut Completion);

impl<B> Handling<B> {
    pub(super) fn borrowed() -> Handling<B> {
        Handling { boxed: None, fill: None, unread: Unread::Stays }
    }
}

impl<B: Send + 'static> Handling<B> {
    pub(super) fn owned() -> Handling<B> {
        Handling { boxed: Some(|buffer| Box::new(buffer)), ..Handling::borrowed() }
    }

    /// For a request that makes its buffer's contents. The program cannot have seen those before it ends.
    pub(super) fn filled_by(fill: Fill<B>) -> Handling<B> {
        Handling { fill: Some(fill), unread: Unread::PassesOn, ..Handling::owned() }
    }

    #[inline]
    pub(super) fn receiving(buffer: &B) -> Handling<B>
    where
        B: RecvBuffer,
    {
        Handling {
            unread: if buffer.is_shared() { Unread::Stays } else { Unread::PassesOn },
            ..Handling::owned()
        }
    }
}

impl<B> Request<B> {
    /// Has `post` start a request on the buffer.
    ///
    /// # Safety
    /// `post` must give a new request of `comm`'s, whose memory stays valid until it is done. Either that memory lives as
    /// long as the buffer, wherever that moves, and the handling is not a borrow's, or the caller waits for the request.
    #[inline(always)]
    pub(super) unsafe fn post(
        comm: &raw::Comm,
        buffer: B,
        handling: Handling<B>,
        post: impl FnOnce(&mut B) -> Result<RequestId>,
    ) -> Request<B> {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: the buffer was just put there.
        let posted = post(unsafe { buffer.assume_init_mut() });
        let state = posted.map_or_else(|error| State::Refused(Box::new(error)), State::Posted);
        Request { requests: comm.requests().clone(), state, buffer, handling }
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would return at once. If it has not, this polls the lanes once.
    pub fn is_done(&self) -> bool {
        self.requests.wait_until_done(self.id(), Some(Duration::ZERO)) != Ok(false)
    }

    /// Waits for it to end.
    #[inline]
    pub fn wait(mut self) -> Outcome<B> {
        let taken = self.requests.wait(self.id());
        self.conclude(taken)
    }

    /// Waits for it to end, or gives it back, unharmed and still in flight, once the time is up.
    pub fn wait_timeout(mut self, timeout: Duration) -> Result<Outcome<B>, Request<B>> {
        match self.requests.wait_timeout(self.id(), Some(timeout)).transpose() {
            Some(taken) => Ok(self.conclude(taken)),
            None => Err(self),
        }
    }

    /// Tries to end it early, and returns at once. Its outcome says who won: [`Error::Cancelled`] or another.
    ///
    /// The cancel wins for a receive that is unmatched, and for a send that has neither left eagerly nor been
    /// matched. A claim is a match. It never waits for the peer's application.
    pub fn cancel(&self) {
        // One that is not in the engine's table has nothing to cancel.
        let _ = self.requests.cancel(self.id());
    }

    #[inline]
    pub(super) fn requests(&self) -> &raw::Requests {
        &self.requests
    }

    /// It is stale for a request that was refused or is spent.
    #[inline]
    pub(super) fn id(&self) -> RequestId {
        if let State::Posted(id) = self.state { id } else { RequestId::NONE }
    }

    /// Spends it, given what came of taking its id. The engine then has no more use for the buffer: the request is done,
    /// or was never posted, or belongs to another process.
    #[inline]
    fn conclude(&mut self, taken: Result<Completion, IdError>) -> Outcome<B> {
        match (taken, &self.state) {
            (Ok(mut completion), _) => self.complete(&mut completion),
            (Err(_), State::Refused(error)) => self.fail(Error::clone(error)),
            (Err(error @ (IdError::Stale | IdError::Reserved)), State::Posted(_)) => {
                unreachable!("only this handle has the request, but {error}")
            }
            (Err(error), _) => self.fail(error.into()),
        }
    }

    /// Spends it, once its request has been taken. A plain success is written to its place field by field: a copy of the
    /// whole would have to wait for those writes, and took as long as all the rest of a wait.
    #[inline(always)]
    pub(super) fn complete_into(&mut self, completion: &mut Completion, place: &mut MaybeUninit<Outcome<B>>) {
        if let (Some(&Status { source, tag, bytes }), None) = (completion.plain_status(), self.handling.fill)
        {
            place.write(Ok(Completed { buffer: self.spend(), status: Status { source, tag, bytes } }));
        } else {
            self.complete_slowly(completion, place);
        }
    }

    #[inline(never)]
    fn complete_slowly(&mut self, completion: &mut Completion, place: &mut MaybeUninit<Outcome<B>>) {
        place.write(self.complete(completion));
    }

    fn complete(&mut self, completion: &mut Completion) -> Outcome<B> {
        let status = match completion.result() {
            Ok(status) => status,
            Err(error) => return self.fail(error),
        };
        if let (Some(fill), State::Posted(_)) = (self.handling.fill, &self.state) {
            // SAFETY: it is not spent, and the engine has finished with the buffer.
            fill(unsafe { self.buffer.assume_init_mut() }, completion);
        }
        Ok(Completed { buffer: self.spend(), status })
    }

    #[cold]
    fn fail(&mut self, error: Error) -> Outcome<B> {
        Err(Failed { buffer: self.spend(), error })
    }

    #[inline(always)]
    fn spend(&mut self) -> B {
        assert!(!matches!(self.state, State::Spent), "a request was polled after it gave its outcome");
        self.state = State::Spent;
        // SAFETY: it was not spent, and now is.
        unsafe { self.buffer.assume_init_read() }
    }

    /// # Safety
    /// It must not be spent, and must not be used again.
    #[inline(never)]
    unsafe fn abandon(&mut self) {
        match (&self.state, self.handling.boxed) {
            (&State::Posted(id), Some(boxed)) => {
                // SAFETY: it is not spent, and is not used again.
                let buffer = boxed(unsafe { self.buffer.assume_init_read() });
                // In a forked child this fails, and drops the buffer.
                let _ = self.requests.detach(id, self.handling.unread, Some(buffer));
            }
            // A borrow needs no dropping, and its scope will wait.
            (State::Posted(_), None) => {}
            // SAFETY: it is not spent, and the engine never had the buffer.
            _ => unsafe { self.buffer.assume_init_drop() },
        }
    }
}

impl<B> Future for Request<B> {
    type Output = Outcome<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<B>> {
        if self.requests.set_hook(self.id(), context.waker()) == Ok(false) {
            return Poll::Pending;
        }
        let taken = self.requests.wait(self.id());
        Poll::Ready(self.get_mut().conclude(taken))
    }
}

impl<B> Unpin for Request<B> {}

impl<B> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.state, State::Spent) {
            // SAFETY: this is its end.
            unsafe { self.abandon() };
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_done = !matches!(self.requests.peek(self.id()), Ok(None));
        f.debug_struct("Request").field("done", &is_done).finish_non_exhaustive()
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
