//! How a Python thread waits: without the GIL, and so that Ctrl-C ends the wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::error::invalid;

/// A wait begins in the engine, which is quickest but does not notice signals. After this long it moves to a sleep
/// that a signal interrupts, so it never has to wake up to look for one.
pub(crate) const IN_ENGINE: Duration = Duration::from_millis(10);

/// Ctrl-C ends a sleep at once. This bounds the delay for a signal that lands just before the sleep, or on
/// another thread.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

thread_local! {
    static DOORBELL: Arc<Doorbell> = Arc::default();
}

/// When a wait gives up.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

/// What a thread sleeps on. It is a counter and not a flag, so that a wait in a signal handler cannot hide a wake-up
/// from the wait that the signal interrupted.
#[derive(Default)]
struct Doorbell(AtomicU32);

/// Waits until `poll` gives something, or gives `None` at the deadline. An error may be a signal handler's.
///
/// `poll` waits in the engine for at most the time that it is given. `watch` says whether `poll` may have something
/// now, and if not, sees to it that the waker is woken once it may.
pub(crate) fn wait_for<T>(
    py: Python<'_>,
    deadline: Deadline,
    mut poll: impl FnMut(Duration) -> PyResult<Option<T>>,
    mut watch: impl FnMut(&Waker) -> bool,
) -> PyResult<Option<T>> {
    let found = poll(deadline.left_up_to(IN_ENGINE))?;
    if found.is_some() || deadline.left_up_to(IN_ENGINE).is_zero() {
        return Ok(found);
    }
    let doorbell = DOORBELL.try_with(Arc::clone).unwrap_or_default();
    let waker = Waker::from(doorbell.clone());
    loop {
        let rings = doorbell.0.load(Ordering::Acquire);
        while watch(&waker) {
            if let Some(found) = poll(Duration::ZERO)? {
                return Ok(Some(found));
            }
        }
        py.check_signals()?;
        let left = deadline.left_up_to(LONGEST_SLEEP);
        if left.is_zero() {
            return Ok(None);
        }
        let timeout = Timespec::try_from(left).expect("the sleep is short");
        // However the sleep ends, the next thing to do is to look again.
        let _ = py.detach(|| futex::wait(&doorbell.0, Flags::PRIVATE, rings, Some(&timeout)));
    }
}

pub(crate) fn timed_out() -> PyErr {
    PyTimeoutError::new_err("the time is up; the wait can be repeated")
}

/// Raises what a wait with this timeout would raise at once.
#[pyfunction]
pub(crate) fn check_timeout(timeout: Option<f64>) -> PyResult<()> {
    Deadline::after(timeout).map(drop)
}

impl Deadline {
    pub(crate) const NEVER: Deadline = Deadline(None);

    /// A timeout that is negative has passed, as in `deadline - time.monotonic()`.
    pub(crate) fn after(timeout_seconds: Option<f64>) -> PyResult<Deadline> {
        let Some(seconds) = timeout_seconds else { return Ok(Deadline::NEVER) };
        if seconds.is_nan() {
            return Err(invalid("timeout = nan: expected seconds, or None to wait without limit"));
        }
        Ok(Duration::try_from_secs_f64(seconds.max(0.0)).map_or(Deadline::NEVER, Deadline::within))
    }

    pub(crate) fn within(timeout: Duration) -> Deadline {
        Deadline(Instant::now().checked_add(timeout))
    }

    pub(crate) fn left_up_to(self, most: Duration) -> Duration {
        self.0.map_or(most, |end| end.saturating_duration_since(Instant::now()).min(most))
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Release);
        let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
    }
}
