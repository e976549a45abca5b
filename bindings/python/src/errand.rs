//! Runs a blocking call on a thread of its own, so that Python can wait for it and still answer Ctrl-C.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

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
    pub(crate) fn spawn(name: &str, call: impl FnOnce() -> T + Send + 'static) -> PyResult<Errand<T>> {
        let shared = Arc::new(Shared { result: OnceLock::new(), waiters: Mutex::default() });
        let errand = Errand(shared.clone());
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _ = shared.result.set(catch_unwind(AssertUnwindSafe(call)).ok());
            std::mem::take(&mut *lock(&shared.waiters)).wake();
        })?;
        Ok(errand)
    }

    pub(crate) fn result(&self) -> Option<&T> {
        self.0.result.get()?.as_ref()
    }

    pub(crate) fn wait(&self, py: Python<'_>) -> PyResult<&T> {
        let result = sleep_until(py, Deadline::NEVER, |waker| {
            lock(&self.0.waiters).add(waker);
            Ok(self.0.result.get())
        })?;
        result
            .as_ref()
            .ok_or_else(|| PyRuntimeError::new_err("ringway panicked; standard error has the details"))
    }
}
