//! Runs a blocking call on a thread of its own, so that Python can wait for it and still answer Ctrl-C.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::bell::{Deadline, Wakers, sleep_until};
use crate::flight::lock;

/// The call carries on if a wait is interrupted, and can be waited for again.
pub(crate) struct Errand<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// Holds `None` if the call panicked.
    result: OnceLock<Option<T>>,
    waiters: Mutex<Wakers>,
}

impl<T: Send + Sync + 'static> Errand<T> {
    pub(crate) fn spawn(name: &str, call: impl FnOnce() -> T + Send + 'static) -> std::io::Result<Errand<T>> {
        let shared = Arc::new(Shared { result: OnceLock::new(), waiters: Mutex::default() });
        let errand = Errand(shared.clone());
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _ = shared.result.set(catch_unwind(AssertUnwindSafe(call)).ok());
            // The lock is let go of first, since a waker may look at the errand.
            let waiters = std::mem::take(&mut *lock(&shared.waiters));
            waiters.wake();
        })?;
        Ok(errand)
    }

    pub(crate) fn result(&self) -> Option<&T> {
        self.0.result.get()?.as_ref()
    }

    /// Waits where there is no Python. Gives `None` if the call panicked.
    pub(crate) fn join(&self) -> Option<&T> {
        self.0.result.wait().as_ref()
    }

    /// Whether it has ended. If not, `waker` is woken when it does.
    pub(crate) fn watch(&self, waker: &Waker) -> bool {
        let mut waiters = lock(&self.0.waiters);
        let has_ended = self.0.result.get().is_some();
        if !has_ended {
            waiters.add(waker);
        }
        has_ended
    }

    pub(crate) fn wait(&self, py: Python<'_>) -> PyResult<&T> {
        sleep_until(py, Deadline::NEVER, |waker| Ok(self.watch(waker).then_some(())))?;
        self.result()
            .ok_or_else(|| PyRuntimeError::new_err("ringway panicked; standard error has the details"))
    }
}
