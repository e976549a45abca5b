//! One shape for everything that a Python request can stand for, whatever its buffers and however many of the
//! engine's requests it takes.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use ringway::{Completed, Error};

use crate::error::Failure;
use crate::memory::Memory;
use crate::message::Claimed;
use crate::object::Comms;
use crate::request::Status;

/// Work in flight. It holds no Python reference, so any thread may advance or drop it.
pub(crate) trait Operation: Send {
    /// Gives the ending if it has come. It is not called again after that.
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending>;

    fn cancel(&mut self);

    /// The application is being told of the ending. That takes a failure off the engine's books, and makes a
    /// message the application's: until then, dropping the operation passes the message on.
    fn acknowledge(&mut self) -> Yield;
}

pub(crate) type Ending = Result<Status, Failure>;

/// What to do about an operation that has not ended.
#[derive(Clone, Copy)]
pub(crate) enum Pace<'a> {
    /// Wait in the engine, where a caller reads its own messages.
    WaitUntil(Instant),
    /// Return, and wake this once there is news.
    Wake(&'a Waker),
}

/// What becomes a request's `value`.
pub(crate) enum Yield {
    Nothing,
    Bytes(Memory),
    /// A pickle, and then its out-of-band buffers.
    Pickle(Vec<Memory>),
    Message(Arc<Claimed>),
    Comm(Arc<Comms>),
}

/// One of the engine's requests.
pub(crate) struct Step<B>(Option<ringway::Request<B>>);

/// An operation of one step.
pub(crate) struct Single<B> {
    step: Step<B>,
    finish: fn(B) -> Yield,
    report: fn(ringway::Status) -> Status,
    yielded: Yield,
}

impl<B> Step<B> {
    pub(crate) fn new(request: ringway::Request<B>) -> Step<B> {
        Step(Some(request))
    }

    /// A failure stays with the engine until it is acknowledged. So `close` reports a send whose failure nobody
    /// has seen, and a receive that is dropped passes the news of a loss on.
    pub(crate) fn advance(&mut self, pace: Pace<'_>) -> Option<Result<Completed<B>, Error>> {
        let request = self.0.take().expect("a step that has ended is not advanced");
        let (request, ending) = match pace {
            Pace::WaitUntil(end) if request.succeeds_by(end) => {
                return Some(request.wait().map_err(Error::from));
            }
            // The poll that follows every wait finds a failure.
            Pace::WaitUntil(_) => (request, None),
            Pace::Wake(waker) => match request.poll_status(&mut Context::from_waker(waker)) {
                Poll::Ready(Ok(_)) => return Some(request.wait().map_err(Error::from)),
                Poll::Ready(Err(error)) => (request, Some(Err(error))),
                Poll::Pending => (request, None),
            },
        };
        self.0 = Some(request);
        ending
    }

    pub(crate) fn cancel(&self) {
        self.0.iter().for_each(ringway::Request::cancel);
    }

    /// For a step that has ended.
    pub(crate) fn acknowledge(&mut self) {
        drop(self.0.take().map(ringway::Request::wait));
    }
}

impl<B> Single<B> {
    pub(crate) fn new(request: ringway::Request<B>) -> Single<B> {
        Single::yielding(request, |_| Yield::Nothing)
    }

    pub(crate) fn yielding(request: ringway::Request<B>, finish: fn(B) -> Yield) -> Single<B> {
        Single { step: Step::new(request), finish, report: Status::from, yielded: Yield::Nothing }
    }

    pub(crate) fn reporting(
        request: ringway::Request<B>,
        report: fn(ringway::Status) -> Status,
    ) -> Single<B> {
        Single { report, ..Single::new(request) }
    }
}

impl<B: Send> Operation for Single<B> {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        Some(self.step.advance(pace)?.map_err(Failure::from).map(|done| {
            self.yielded = (self.finish)(done.buffer);
            (self.report)(done.status)
        }))
    }

    fn cancel(&mut self) {
        self.step.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.step.acknowledge();
        std::mem::replace(&mut self.yielded, Yield::Nothing)
    }
}
