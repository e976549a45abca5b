//! `Request`, and waiting for one request or several.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::Duration;

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use ringway::Error;
use ringway::raw::{self, RequestId, Requests};

use crate::channel::Channel;
use crate::error::{exception, invalid};
use crate::export::release_finished;
use crate::line::Place;
use crate::lock;
use crate::operation::{Operation, Outcome, Value, WhenDropped};
use crate::status::Status;
use crate::wait::{Deadline, IN_ENGINE, timed_out, wait_for};

/// How many requests have been seen to end.
static ENDED_COUNT: AtomicU64 = AtomicU64::new(0);

/// An operation in flight. It advances whether or not anyone waits for it, and ends exactly once.
///
/// It keeps its buffers alive. Leave them alone until `wait` has returned or `test` is true. `await request`
/// is `wait` for asyncio. If it is garbage collected a send carries on, and an unmatched receive is withdrawn.
/// A message that is in no buffer of the caller's, and that no wait has reported, goes to the next receive.
#[pyclass(frozen, weakref, module = "ringway")]
pub(crate) struct Request {
    requests: Requests,
    /// Empty once there is an outcome. It is also empty while the operation is still in the line of `place`.
    ///
    /// It is locked only under the GIL, and no Python code runs meanwhile.
    operation: Mutex<Option<Operation>>,
    place: Option<Place>,
    /// Its position in the order in which requests were seen to end. The engine's own order covers only the
    /// requests that have not been taken.
    ended_number: OnceLock<u64>,
    outcome: OnceLock<Outcome>,
    value: OnceLock<Py<PyAny>>,
}

#[pymethods]
impl Request {
    /// Waits for the end, and returns the `Status` or raises the failure. It can be called again.
    ///
    /// After `timeout` seconds it raises `TimeoutError`. That and `KeyboardInterrupt` leave the request live.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Status> {
        await_all(py, &[self.target()?], Deadline::after(timeout)?)?.ok_or_else(timed_out)?;
        Ok(self.report(py)?.0)
    }

    /// Whether it has ended, in success or failure. `wait` then returns at once, and says which.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = is_done_within(self.target()?, Duration::ZERO);
        if is_done {
            // This frees the buffers. A failure, or a message that could be passed on, is left for a wait.
            self.finish_if(|it| {
                it.when_dropped() != WhenDropped::PassOn && (it.has_succeeded() || it.is_cancelled())
            })?;
        }
        release_finished(py);
        Ok(is_done)
    }

    /// Tries to end it early. `wait` says who won: it raises `Cancelled`, or returns as usual.
    ///
    /// The cancel wins for an unmatched receive and for a send that has not left, never for a collective.
    fn cancel(&self) -> PyResult<()> {
        self.operation()?.iter().for_each(Operation::cancel);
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
        if !self.is(Operation::is_done)?.unwrap_or(true) {
            return Err(invalid("the request is still in flight: wait for it first"));
        }
        let value = match &self.report(py)?.1 {
            Value::Nothing => py.None().into_bound(py),
            Value::Bytes(memory) => memory.view(py)?.into_any(),
            // It came from the null rank.
            Value::Pickle(parts) if parts.is_empty() => py.None().into_bound(py),
            Value::Pickle(parts) => {
                let parts = parts.iter().map(|part| part.view(py)).collect::<PyResult<Vec<_>>>()?;
                py.import("ringway._pickling")?.call_method1("load", (parts,))?
            }
            Value::Message(message) => Bound::new(py, message.clone())?.into_any(),
            Value::Comm(comms) => {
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
        let waited = Deadline::after(timeout).and_then(|deadline| request.await_or_cancel(py, deadline));
        match waited.and_then(|has_outcome| py.check_signals().map(|()| has_outcome)) {
            Ok(true) => Ok(request.report(py)?.0),
            Ok(false) => {
                request.withdraw(py)?;
                let seconds = timeout.unwrap_or_default();
                Err(PyTimeoutError::new_err(format!(
                    "no message came within {seconds} s, and none was taken"
                )))
            }
            Err(interrupt) => {
                // The exception may keep the request alive for long, so its message is passed on now.
                if request.passes_on()? { request.withdraw(py) } else { request.cancel() }?;
                // An exception that takes no attributes is still the one to raise.
                let _ = interrupt.value(py).setattr("request", this);
                Err(interrupt)
            }
        }
    }

    /// Waits for the end and leaves all the work to the progress threads, for a thread that has no core of its own.
    fn _sleep(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let target = self.target()?;
        let poll = |_| Ok(has_ended(target).then_some(()));
        wait_for(py, Deadline::after(Some(timeout))?, poll, |waker| watch(&[target], waker))?
            .ok_or_else(timed_out)
    }

    /// `wait_any` or a queue is giving it to the caller, so its message counts as received. A failure does not count
    /// as reported.
    fn _hand_out(&self, py: Python<'_>) -> PyResult<()> {
        self.finish_if(Operation::has_succeeded)?;
        release_finished(py);
        Ok(())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("ringway._asyncio")?.call_method1("wait", (this,))?.call_method0("__await__")
    }

    fn __repr__(&self) -> &'static str {
        let Ok(operation) = self.operation() else { return "<ringway.Request failed>" };
        match (&*operation, self.outcome.get()) {
            (Some(operation), _) if !operation.is_done() => "<ringway.Request in flight>",
            (Some(operation), _) if operation.has_succeeded() => "<ringway.Request done>",
            (_, Some(Ok(_))) => "<ringway.Request done>",
            _ => "<ringway.Request failed>",
        }
    }
}

/// What to ask the engine about. The id is stale, and counts as done, once any thread has taken the outcome.
pub(crate) type Target<'a> = (&'a Requests, RequestId);

/// Waits for every request, and returns their statuses in the same order.
///
/// Once all have ended it raises the first failure, if any; each request's own `wait` says how that one ended.
/// After `timeout` seconds it raises `TimeoutError`, and the requests stay live.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub(crate) fn wait_all(requests: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Vec<Status>> {
    let (py, requests) = (requests.py(), collect(requests)?);
    let targets = requests.iter().map(|request| request.get().target()).collect::<PyResult<Vec<_>>>()?;
    await_all(py, &targets, Deadline::after(timeout)?)?.ok_or_else(timed_out)?;
    let reports: Vec<_> = requests.iter().map(|request| Ok(request.get().report(py)?.0)).collect();
    reports.into_iter().collect()
}

/// Waits for one request to end, in success or failure, and returns its index. Its `wait` gives the outcome.
///
/// Remove or replace that request before the next call. The one that ended first is chosen, so none starves.
/// The cost grows with the number of requests: for hundreds, use a `CompletionQueue`.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub(crate) fn wait_any(requests: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<usize> {
    let (py, owners) = (requests.py(), collect(requests)?);
    if owners.is_empty() {
        return Err(invalid("wait_any was given no requests, so it would never return"));
    }
    let requests: Vec<_> = owners.iter().map(Bound::get).collect();
    let targets = requests.iter().map(|request| request.target()).collect::<PyResult<Vec<_>>>()?;
    let poll = |timeout| {
        // Even if some are known to have ended, look for one more among the others. It is numbered now, and so comes out
        // before any request that ends later.
        let unseen: Vec<_> = requests.iter().filter(|request| request.ended_number.get().is_none()).collect();
        let targets = unseen.iter().map(|request| request.target()).collect::<PyResult<Vec<_>>>()?;
        let timeout = if unseen.len() < requests.len() { Duration::ZERO } else { timeout };
        // An id is refused if another thread has taken its request meanwhile, and that thread has numbered it.
        if let Ok(Some(index)) = py.detach(|| raw::wait_any(&targets, Some(timeout))) {
            unseen[index].note_ended();
        }
        let numbered =
            requests.iter().zip(0..).filter_map(|(it, index)| Some((it.ended_number.get()?, index)));
        Ok(numbered.min().map(|(_, index)| index))
    };
    let index: usize = wait_for(py, Deadline::after(timeout)?, poll, |waker| watch(&targets, waker))?
        .ok_or_else(timed_out)?;
    requests[index]._hand_out(py)?;
    Ok(index)
}

impl From<Operation> for Request {
    fn from(operation: Operation) -> Request {
        Request::new(operation.requests().clone(), Some(operation), None)
    }
}

impl Request {
    /// A receive that gets its operation from this place when it is first used.
    pub(crate) fn in_line(requests: &Requests, place: Place) -> Request {
        Request::new(requests.clone(), None, Some(place))
    }

    pub(crate) fn target(&self) -> PyResult<Target<'_>> {
        Ok((&self.requests, self.operation()?.as_ref().map_or(RequestId::NONE, Operation::id)))
    }

    fn new(requests: Requests, operation: Option<Operation>, place: Option<Place>) -> Request {
        let (ended_number, outcome, value) = Default::default();
        Request { requests, operation: Mutex::new(operation), place, ended_number, outcome, value }
    }

    /// The only way to the operation, which a forked child must not touch.
    fn operation(&self) -> PyResult<MutexGuard<'_, Option<Operation>>> {
        if self.requests.is_forked() {
            return Err(exception(Error::Forked));
        }
        let mut operation = lock(&self.operation);
        if operation.is_none() && self.outcome.get().is_none() {
            *operation = self.place.as_ref().map(Place::bind);
        }
        Ok(operation)
    }

    /// Asks something of the operation. Gives `None` if its outcome has been taken.
    fn is(&self, question: impl FnOnce(&Operation) -> bool) -> PyResult<Option<bool>> {
        Ok(self.operation()?.as_ref().map(question))
    }

    fn passes_on(&self) -> PyResult<bool> {
        Ok(self.is(|operation| operation.when_dropped() == WhenDropped::PassOn)? == Some(true))
    }

    fn note_ended(&self) {
        self.ended_number.get_or_init(|| ENDED_COUNT.fetch_add(1, Ordering::Relaxed));
    }

    /// For a request that has ended: takes the outcome from the engine if `is_due` says so.
    fn finish_if(&self, is_due: impl FnOnce(&Operation) -> bool) -> PyResult<()> {
        self.note_ended();
        if let Some(operation) = self.operation()?.take_if(|operation| is_due(operation)) {
            let _ = self.outcome.set(operation.finish());
        }
        Ok(())
    }

    /// Tells the application the outcome of a request that has ended.
    fn report(&self, py: Python<'_>) -> PyResult<&(Status, Value)> {
        self.finish_if(|_| true)?;
        release_finished(py);
        Ok(self.outcome.get().expect("it is finished").as_ref().map_err(Clone::clone)?)
    }

    /// Waits, and cancels at the deadline. Says whether it has ended otherwise than by that cancel.
    fn await_or_cancel(&self, py: Python<'_>, deadline: Deadline) -> PyResult<bool> {
        let target = [self.target()?];
        if await_all(py, &target, deadline)?.is_some() {
            return Ok(true);
        }
        self.cancel()?;
        if !self.passes_on()? {
            await_all(py, &target, Deadline::NEVER)?;
        }
        Ok(self.is(|operation| operation.is_done() && !operation.is_cancelled())?.unwrap_or(true))
    }

    /// Abandons the operation while the request lives on, and makes the request end as cancelled.
    fn withdraw(&self, py: Python<'_>) -> PyResult<()> {
        let Some(operation) = self.operation()?.take() else { return Ok(()) };
        let _ = self.outcome.set(Err(Error::Cancelled.into()));
        self.note_ended();
        // Passing a message on may copy it.
        py.detach(|| operation.abandon());
        release_finished(py);
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let (operation, place) = (lock(&self.operation).take(), self.place.take());
        if self.requests.is_forked() {
            // A thread of the parent may have had one of their locks at the fork.
            return std::mem::forget((operation, place));
        }
        let may_have_buffers = operation.is_some();
        match place {
            Some(place) if self.outcome.get().is_none() => place.leave(operation),
            _ => operation.into_iter().for_each(Operation::abandon),
        }
        if may_have_buffers {
            Python::try_attach(|py| {
                // An exception may be on its way up.
                let raised = PyErr::take(py);
                release_finished(py);
                raised.into_iter().for_each(|error| error.restore(py));
            });
        }
    }
}

/// Waits for all of these, and gives `None` at the deadline. An error is a signal handler's.
fn await_all(py: Python<'_>, targets: &[Target<'_>], deadline: Deadline) -> PyResult<Option<()>> {
    // The last tends to end last, so by going backwards the caller is woken once and not for each.
    let last_pending = targets.iter().rposition(|&it| !has_ended(it));
    let Some(last) = last_pending.map(Cell::new) else { return Ok(Some(())) };
    let poll = |timeout| -> PyResult<_> {
        let (rest, end) = (&targets[..=last.get()], Deadline::within(timeout));
        let pending = py.detach(|| rest.iter().rposition(|&it| !is_done_within(it, end.left_up_to(timeout))));
        Ok(pending.map(|index| last.set(index)).is_none().then_some(()))
    };
    // Outside the engine each message has to wake a progress thread, so the wait stays there while requests keep ending.
    let mut first = 0;
    while first < last.get() && !deadline.left_up_to(IN_ENGINE).is_zero() {
        let before = (first, last.get());
        if poll(deadline.left_up_to(IN_ENGINE))?.is_some() {
            return Ok(Some(()));
        }
        py.check_signals()?;
        first += targets[first..last.get()].iter().take_while(|&&it| has_ended(it)).count();
        if (first, last.get()) == before {
            break;
        }
    }
    wait_for(py, deadline, poll, |waker| watch(&[targets[last.get()]], waker))
}

/// It polls no lane.
fn has_ended((requests, id): Target<'_>) -> bool {
    !matches!(requests.peek(id), Ok(None))
}

/// Polls the lanes at least once, unless the request is done already.
fn is_done_within((requests, id): Target<'_>, timeout: Duration) -> bool {
    requests.wait_until_done(id, Some(timeout)) != Ok(false)
}

/// Says whether one of these is done. If none is, `waker` is woken when one is, and the caller may sleep.
fn watch(targets: &[Target<'_>], waker: &Waker) -> bool {
    let is_any_done = targets.iter().any(|(requests, id)| requests.add_hook(*id, waker) != Ok(false));
    if !is_any_done {
        targets
            .chunk_by(|one, next| one.0 == next.0)
            .for_each(|of_one_engine| of_one_engine[0].0.hand_over());
    }
    is_any_done
}

fn collect<'py>(requests: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Request>>> {
    requests.try_iter()?.map(|request| Ok(request?.cast_into()?)).collect()
}
