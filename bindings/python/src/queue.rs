//! The engine's queue, with waits that Ctrl-C ends. `CompletionQueue` and `await` are built on it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pyo3::prelude::*;
use ringway::raw::{self, ForkGeneration, NotPopped};

use crate::error::{check_not_forked, exception};
use crate::request::Request;
use crate::wait::{Deadline, timed_out, wait_for};

/// Gives out the keys of requests in the order in which those end. Its user keeps the requests alive.
#[pyclass(frozen, module = "ringway._ringway")]
pub(crate) struct Queue {
    keys: raw::Queue<u64>,
    has_descriptor: AtomicBool,
    generation: ForkGeneration,
}

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Queue {
        Queue {
            keys: raw::Queue::new(),
            has_descriptor: AtomicBool::new(false),
            generation: ForkGeneration::current(),
        }
    }

    /// Returns the number of the entry, for `remove`.
    fn push(&self, request: &Request, key: u64) -> PyResult<u64> {
        let (requests, id) = request.target()?;
        let entry = self.keys()?.push(requests, id, key);
        // A caller that has asked for the descriptor is probably about to sleep on it.
        if self.has_descriptor.load(Ordering::Relaxed) {
            self.keys.hand_over();
        }
        Ok(entry)
    }

    fn remove(&self, entry: u64) -> PyResult<()> {
        self.keys()?.remove(entry);
        Ok(())
    }

    fn try_pop(&self) -> PyResult<Option<u64>> {
        Ok(self.keys()?.pop(Some(Duration::ZERO)).ok().map(|(_, key)| key))
    }

    /// Gives `None` if the queue is empty.
    fn pop(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<u64>> {
        let poll = |timeout| {
            let keys = self.keys()?;
            let popped = py.detach(|| keys.pop(Some(timeout)));
            Ok((popped != Err(NotPopped::TimedOut)).then(|| popped.ok().map(|(_, key)| key)))
        };
        let watch = |waker: &_| {
            self.keys.hand_over();
            self.keys.wake_when_ready(waker)
        };
        wait_for(py, Deadline::after(timeout)?, poll, watch)?.ok_or_else(timed_out)
    }

    fn fileno(&self) -> PyResult<RawFd> {
        let descriptor = self.keys()?.descriptor().map_err(exception)?;
        self.has_descriptor.store(true, Ordering::Relaxed);
        Ok(descriptor.as_raw_fd())
    }
}

impl Queue {
    fn keys(&self) -> PyResult<&raw::Queue<u64>> {
        check_not_forked(self.generation).map(|()| &self.keys)
    }
}
