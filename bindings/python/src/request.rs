//! `Request`, `Status`, and waiting for one request or several.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use ringway::Error;

use crate::bell::{Deadline, sleep_until, timed_out, try_sleep_until};
use crate::channel::Channel;
use crate::error::{Failure, invalid};
use crate::export::release_finished;
use crate::flight::{Ended, Flight};
use crate::fork::Birthplace;
use crate::line::Place;
use crate::message::Message;
use crate::operation::{Operation, Yield};

/// A wait begins in the engine, which is quickest but deaf to signals. After this long it moves to a sleep that
/// Ctrl-C interrupts, so it never has to wake up to look for one.
const IN_ENGINE: Duration = Duration::from_millis(10);

/// Describes a message that was sent, received or probed.
#[pyclass(frozen, eq, hash, get_all, module = "ringway")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Status {
    /// The sender's rank in the communicator.
    pub(crate) source: usize,
    /// The message's tag.
    pub(crate) tag: u64,
    /// The message's length, which may be less than the buffer's.
    pub(crate) bytes: u64,
}

/// An operation in flight. It advances whether or not anyone waits for it, and ends exactly once.
///
/// It keeps its buffers alive. Leave them alone until `wait` has returned or `test` is true. `await request`
/// is `wait` for asyncio. If it is garbage collected a send carries on, and an unmatched receive is withdrawn.
/// A message that is in no buffer of the caller's, and that no wait has reported, goes to the next receive.
#[pyclass(frozen, weakref, module = "ringway")]
pub(crate) struct Request {
    /// A request that has a place takes its flight from there when it is first used.
    flight: OnceLock<Arc<Flight>>,
    place: Option<Place>,
    when_dropped: WhenDropped,
    birthplace: Birthplace,
    /// Set when the application is first told of the ending, to `None` if the message had been passed on.
    yielded: OnceLock<Option<Yield>>,
    value: OnceLock<Py<PyAny>>,
}

/// What becomes of an operation whose request is collected before its ending is reported.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WhenDropped {
    /// The engine takes it over.
    Abandon,
    /// It has later steps, which the flight takes by itself.
    CarryOn,
    /// The same, unless a cancel wins.
    Cancel,
    /// It is withdrawn, or the message that it has goes to the next receive.
    PassOn,
}

#[pymethods]
impl Request {
    /// Waits for the end, and returns the `Status` or raises the failure. It can be called again.
    ///
    /// After `timeout` seconds it raises `TimeoutError`. That and `KeyboardInterrupt` leave the request live.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Status> {
        await_all(py, &[self], Deadline::after(timeout)?)?;
        Ok(self.report(py)?.0)
    }

    /// Whether it has ended, in success or failure. `wait` then returns at once, and says which.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        let ended = self.flight()?.poll().is_some();
        release_finished(py);
        Ok(ended)
    }

    /// Tries to end it early. `wait` says who won: it raises `Cancelled`, or returns as usual.
    ///
    /// The cancel wins for an unmatched receive and for a send that has not left, never for a collective.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        let flight = self.flight()?;
        py.detach(|| flight.cancel());
        Ok(())
    }

    /// What `irecv_bytes`, `irecv_object`, `iclaim` or `isplit` gave, and `None` for other requests.
    ///
    /// The request must have ended. If it failed, this raises the failure.
    #[getter]
    fn value(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if let Some(value) = self.value.get() {
            return Ok(value.clone_ref(py));
        }
        let value = match self.report(py)?.1 {
            Yield::Nothing => py.None().into_bound(py),
            Yield::Bytes(memory) => memory.view(py)?.into_any(),
            // It came from the null rank.
            Yield::Pickle(parts) if parts.is_empty() => py.None().into_bound(py),
            Yield::Pickle(parts) => {
                let parts = parts.iter().map(|part| part.view(py)).collect::<PyResult<Vec<_>>>()?;
                py.import("ringway._pickling")?.call_method1("load", (parts,))?
            }
            Yield::Message(claimed) => Bound::new(py, Message::new(claimed.clone()))?.into_any(),
            Yield::Comm(comms) => {
                py.import("ringway._comm")?.call_method1("Comm", (Channel::from(comms.clone()),))?
            }
        };
        Ok(self.value.get_or_init(|| value.unbind()).clone_ref(py))
    }

    /// The wait of a blocking call. If a signal handler raises, the call is cancelled as far as it can be, and
    /// the exception carries the request, so that nothing is lost.
    ///
    /// After a timeout it has taken no message. So one that has begun to fill the caller's buffer is waited for.
    #[pyo3(signature = (timeout = None))]
    fn _finish(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Status> {
        let (py, request) = (this.py(), this.get());
        let waited = Deadline::after(timeout).and_then(|deadline| request.await_or_give_up(py, deadline));
        match waited.and_then(|is_in_time| py.check_signals().map(|()| is_in_time)) {
            Ok(true) => Ok(request.report(py)?.0),
            Ok(false) => {
                release_finished(py);
                let seconds = timeout.unwrap_or_default();
                Err(PyTimeoutError::new_err(format!(
                    "no message came within {seconds} s, and none was taken"
                )))
            }
            Err(interrupt) => {
                request.give_up(py)?;
                // An exception that takes no attributes is still the one to raise.
                let _ = interrupt.value(py).setattr("request", this);
                Err(interrupt)
            }
        }
    }

    /// `wait_any` or a queue is giving it to the caller, whose message it then holds. A failure stays unreported.
    fn _hand_out(&self, py: Python<'_>) -> PyResult<()> {
        if self.flight()?.ended().is_some_and(|ended| ended.ending.is_ok()) {
            drop(self.report(py));
        }
        Ok(())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("ringway._asyncio")?.call_method1("wait", (this,))?.call_method0("__await__")
    }

    fn __repr__(&self) -> &'static str {
        match self.flight().map(|flight| flight.poll().map(|ended| ended.ending.is_ok())) {
            Ok(None) => "<ringway.Request in flight>",
            Ok(Some(true)) => "<ringway.Request done>",
            Ok(Some(false)) | Err(_) => "<ringway.Request failed>",
        }
    }
}

/// Waits for every request, and returns their statuses in the same order.
///
/// Once all have ended it raises the first failure, if any; each request's own `wait` says how that one ended.
/// After `timeout` seconds it raises `TimeoutError`, and the requests stay live.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub(crate) fn wait_all(requests: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Vec<Status>> {
    let (py, held) = (requests.py(), collect(requests)?);
    let requests: Vec<_> = held.iter().map(Bound::get).collect();
    await_all(py, &requests, Deadline::after(timeout)?)?;
    let reports: Vec<_> = requests.iter().map(|request| Ok(request.report(py)?.0)).collect();
    reports.into_iter().collect()
}

/// Waits for one request to end, in success or failure, and returns its index. Its `wait` gives the outcome.
///
/// Remove or replace that request before the next call. The one that ended first is chosen, so none starves.
/// The cost grows with the number of requests: for hundreds, use a `CompletionQueue`.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub(crate) fn wait_any(requests: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<usize> {
    let (py, held) = (requests.py(), collect(requests)?);
    if held.is_empty() {
        return Err(invalid("wait_any was given no requests, so it would never return"));
    }
    let index = sleep_until(py, Deadline::after(timeout)?, |waker| {
        let mut ended = Vec::new();
        for (index, request) in held.iter().enumerate() {
            ended.extend(request.get().flight()?.watch(waker).map(|ended| (ended.number, index)));
        }
        Ok(ended.into_iter().min().map(|(_, index)| index))
    })?;
    held[index].get()._hand_out(py)?;
    Ok(index)
}

impl Request {
    pub(crate) fn new(operation: impl Operation + 'static) -> Request {
        Request::with(operation, WhenDropped::Abandon)
    }

    pub(crate) fn with(operation: impl Operation + 'static, when_dropped: WhenDropped) -> Request {
        Request::of(Flight::new(operation), when_dropped)
    }

    pub(crate) fn of(flight: Arc<Flight>, when_dropped: WhenDropped) -> Request {
        Request::assemble(flight.into(), None, when_dropped)
    }

    pub(crate) fn in_line(place: Place) -> Request {
        Request::assemble(OnceLock::new(), Some(place), WhenDropped::PassOn)
    }

    /// Has it take its later steps with no call from the application.
    pub(crate) fn in_background(self) -> Request {
        self.bound_flight().poll();
        self
    }

    /// The way to the flight, whose locks a forked child must never touch.
    pub(crate) fn flight(&self) -> PyResult<&Arc<Flight>> {
        self.birthplace.check()?;
        Ok(self.bound_flight())
    }

    fn assemble(flight: OnceLock<Arc<Flight>>, place: Option<Place>, when_dropped: WhenDropped) -> Request {
        let birthplace = Birthplace::here();
        Request { flight, place, when_dropped, birthplace, yielded: OnceLock::new(), value: OnceLock::new() }
    }

    fn bound_flight(&self) -> &Arc<Flight> {
        self.flight.get_or_init(|| self.place.as_ref().expect("a request has a flight or a place").bind())
    }

    /// Whether it has ended otherwise than by being given up at the deadline.
    fn await_or_give_up(&self, py: Python<'_>, deadline: Deadline) -> PyResult<bool> {
        if await_in_time(py, &[self], deadline)? {
            return Ok(true);
        }
        self.cancel(py)?;
        if self.when_dropped != WhenDropped::PassOn {
            await_all(py, &[self], Deadline::NEVER)?;
        }
        let flight = self.flight()?;
        let has_outcome = flight.ended().is_some_and(|ended| !ended.is_cancelled());
        if !has_outcome {
            py.detach(|| flight.withdraw());
        }
        Ok(has_outcome)
    }

    /// An exception may keep the request alive for long, so its message is passed on here.
    fn give_up(&self, py: Python<'_>) -> PyResult<()> {
        if self.when_dropped != WhenDropped::PassOn {
            return self.cancel(py);
        }
        let flight = self.flight()?;
        py.detach(|| flight.withdraw());
        Ok(())
    }

    fn report(&self, py: Python<'_>) -> PyResult<(Status, &Yield)> {
        let flight = self.flight()?;
        let Some(Ended { ending, .. }) = flight.poll() else {
            return Err(invalid("the request is still in flight: wait for it first"));
        };
        let yielded = self.yielded.get_or_init(|| flight.acknowledge());
        release_finished(py);
        Ok((ending.clone()?, yielded.as_ref().ok_or(Failure::from(Error::Cancelled))?))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let (flight, place) = (self.flight.take(), self.place.take());
        if self.birthplace.check().is_err() {
            // They are the parent's, and may have been half changed at the fork.
            return std::mem::forget((flight, place));
        }
        let unreported = flight.or_else(|| place.as_ref().map(Place::leave));
        let Some(flight) = unreported.filter(|_| self.yielded.get().is_none()) else { return };
        match (self.when_dropped, place) {
            (WhenDropped::PassOn, Some(place)) => {
                flight.cancel();
                // A failure is handed on too: it may be the only news of a lost rank.
                let has_outcome = flight.ended().is_none_or(|ended| !ended.is_cancelled());
                if has_outcome { place.hand_on(flight) } else { flight }.abandon();
            }
            (WhenDropped::CarryOn, _) if flight.ended().is_none() => drop(flight.poll()),
            (WhenDropped::Cancel, _) if flight.ended().is_none() => flight.cancel(),
            _ => flight.abandon(),
        }
    }
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("Status(source={}, tag={}, bytes={})", self.source, self.tag, self.bytes)
    }

    #[new]
    fn new(source: usize, tag: u64, bytes: u64) -> Status {
        Status { source, tag, bytes }
    }

    fn __getnewargs__(&self) -> (usize, u64, u64) {
        (self.source, self.tag, self.bytes)
    }
}

impl From<ringway::Status> for Status {
    fn from(ringway::Status { source, tag, bytes, .. }: ringway::Status) -> Status {
        Status { source, tag, bytes }
    }
}

fn await_all(py: Python<'_>, requests: &[&Request], deadline: Deadline) -> PyResult<()> {
    if await_in_time(py, requests, deadline)? { Ok(()) } else { Err(timed_out()) }
}

/// Waits for every request. An error is a signal handler's, which may be a `TimeoutError` of its own.
fn await_in_time(py: Python<'_>, requests: &[&Request], deadline: Deadline) -> PyResult<bool> {
    requests.iter().try_for_each(|request| request.flight().map(drop))?;
    let mut pending = requests;
    // The last tends to end last, so going backwards the caller is woken once and not for each.
    let mut trim = |has_ended: &dyn Fn(&Arc<Flight>) -> bool| {
        while let [rest @ .., last] = pending
            && has_ended(last.bound_flight())
        {
            pending = rest;
        }
        pending.is_empty()
    };
    if trim(&|flight| flight.ended().is_some()) {
        return Ok(true);
    }
    let end = Instant::now() + deadline.left_up_to(IN_ENGINE);
    if py.detach(|| trim(&|flight| flight.wait_until(end).is_some())) {
        return Ok(true);
    }
    let ended = try_sleep_until(py, deadline, |waker| {
        // A signal handler may have forked.
        requests[0].birthplace.check()?;
        Ok(trim(&|flight| flight.watch(waker).is_some()).then_some(()))
    })?;
    Ok(ended.is_some())
}

fn collect<'py>(requests: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Request>>> {
    requests.try_iter()?.map(|request| Ok(request?.cast_into()?)).collect()
}
