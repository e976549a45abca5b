//! The engine's requests under one type. Plain sends and receives stay as they are for as long as they can,
//! since erasing a request's type costs an allocation.

use std::time::Duration;

use ringway::{AnyBuffer, Canceller, Error, Outcome, Request, Status};

use crate::memory::Foreign;

pub(crate) enum Flight {
    Plain(Request<Foreign>),
    Erased(Request<AnyBuffer>),
}

/// How a request ended, with its buffer if that may hold something for C.
pub(crate) type Ending = Result<(Status, Option<AnyBuffer>), Error>;

impl Flight {
    #[inline]
    pub(crate) fn refusal(&self) -> Option<&Error> {
        match self {
            Flight::Plain(request) => request.refusal(),
            Flight::Erased(request) => request.refusal(),
        }
    }

    #[inline]
    pub(crate) fn canceller(&self) -> Canceller {
        match self {
            Flight::Plain(request) => request.canceller(),
            Flight::Erased(request) => request.canceller(),
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        match self {
            Flight::Plain(request) => request.is_done(),
            Flight::Erased(request) => request.is_done(),
        }
    }

    #[inline]
    pub(crate) fn wait(self) -> Ending {
        match self {
            Flight::Plain(request) => Ok((request.wait()?.status, None)),
            Flight::Erased(request) => ending(request.wait()),
        }
    }

    pub(crate) fn wait_all(flights: Vec<Flight>) -> Vec<Ending> {
        if flights.iter().any(|flight| matches!(flight, Flight::Erased(_))) {
            return ringway::wait_all(flights.into_iter().map(Flight::erase))
                .into_iter()
                .map(ending)
                .collect();
        }
        let plain = flights.into_iter().filter_map(|flight| match flight {
            Flight::Plain(request) => Some(request),
            Flight::Erased(_) => None,
        });
        ringway::wait_all(plain).into_iter().map(|outcome| Ok((outcome?.status, None))).collect()
    }

    pub(crate) fn wait_timeout(self, timeout: Duration) -> Result<Ending, Flight> {
        match self {
            Flight::Plain(request) => request
                .wait_timeout(timeout)
                .map(|outcome| Ok((outcome?.status, None)))
                .map_err(Flight::Plain),
            Flight::Erased(request) => request.wait_timeout(timeout).map(ending).map_err(Flight::Erased),
        }
    }

    pub(crate) fn erase(self) -> Request<AnyBuffer> {
        match self {
            Flight::Plain(request) => request.erase(),
            Flight::Erased(request) => request,
        }
    }
}

impl From<Request<Foreign>> for Flight {
    fn from(request: Request<Foreign>) -> Flight {
        Flight::Plain(request)
    }
}

impl From<Request<AnyBuffer>> for Flight {
    fn from(request: Request<AnyBuffer>) -> Flight {
        Flight::Erased(request)
    }
}

pub(crate) fn ending(outcome: Outcome<AnyBuffer>) -> Ending {
    let done = outcome?;
    Ok((done.status, Some(done.buffer)))
}
