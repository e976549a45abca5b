//! How a Python thread sleeps: without the GIL, and in a system call that a signal interrupts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::error::invalid;

/// Ctrl-C ends a sleep at once. This bounds the delay for a signal that lands just before the sleep, or on
/// another thread.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

thread_local! {
    static BELL: Arc<Bell> = Arc::default();
}

/// When a wait gives up.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

/// Counts its rings, so that a signal handler may wait too without hiding one from the wait it interrupts.
#[derive(Default)]
struct Bell(AtomicU32);

/// Sleeps until `check` gives something. When it has nothing, it must see to it that the waker is woken once
/// it may have. Fails with `TimeoutError`, or with what a signal handler raises.
pub(crate) fn sleep_until<T>(
    py: Python<'_>,
    deadline: Deadline,
    check: impl FnMut(&Waker) -> PyResult<Option<T>>,
) -> PyResult<T> {
    try_sleep_until(py, deadline, check)?.ok_or_else(timed_out)
}

pub(crate) fn timed_out() -> PyErr {
    PyTimeoutError::new_err("the time is up; the wait can be repeated")
}

/// Raises what a wait with this timeout would raise at once.
#[pyfunction]
pub(crate) fn check_timeout(timeout: Option<f64>) -> PyResult<()> {
    Deadline::after(timeout).map(drop)
}

/// Like [`sleep_until`], but gives `None` at the deadline.
pub(crate) fn try_sleep_until<T>(
    py: Python<'_>,
    deadline: Deadline,
    mut check: impl FnMut(&Waker) -> PyResult<Option<T>>,
) -> PyResult<Option<T>> {
    let bell = BELL.try_with(Arc::clone).unwrap_or_default();
    let waker = Waker::from(bell.clone());
    loop {
        let rings = bell.0.load(Ordering::Acquire);
        if let Some(found) = check(&waker)? {
            return Ok(Some(found));
        }
        py.check_signals()?;
        let left = deadline.left_up_to(LONGEST_SLEEP);
        if left.is_zero() {
            return Ok(None);
        }
        let timeout = Timespec::try_from(left).expect("the sleep is short");
        // Every way in which it can end calls for another look.
        let _ = py.detach(|| futex::wait(&bell.0, Flags::PRIVATE, rings, Some(&timeout)));
    }
}

/// Wakers, each held once however often it is added.
#[derive(Default)]
pub(crate) struct Wakers(Vec<Waker>);

impl Wakers {
    pub(crate) fn add(&mut self, waker: &Waker) {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub(crate) fn remove(&mut self, waker: &Waker) {
        self.0.retain(|known| !known.will_wake(waker));
    }

    pub(crate) fn wake(self) {
        self.0.into_iter().for_each(Waker::wake);
    }
}

impl Deadline {
    pub(crate) const NEVER: Deadline = Deadline(None);

    /// A timeout that is negative has passed, as in `deadline - time.monotonic()`.
    pub(crate) fn after(timeout_seconds: Option<f64>) -> PyResult<Deadline> {
        let Some(seconds) = timeout_seconds else { return Ok(Deadline::NEVER) };
        if seconds.is_nan() {
            return Err(invalid("timeout = nan: expected seconds, or None to wait without limit"));
        }
        let timeout = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
        Ok(Deadline(timeout.and_then(|timeout| Instant::now().checked_add(timeout))))
    }

    pub(crate) fn left_up_to(self, most: Duration) -> Duration {
        self.0.map_or(most, |end| end.saturating_duration_since(Instant::now()).min(most))
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Release);
        let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
    }
}
