//! Runs a blocking call on a thread of its own, so that Python can wait for it and still answer Ctrl-C.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::lock;
use crate::wait::{Deadline, wait_for};

/// The call carries on if a wait is interrupted, and can be waited for again.
pub(crate) struct BackgroundCall<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// Is set to `None` if the call panicked.
    result: OnceLock<Option<T>>,
    waiters: Mutex<Vec<Waker>>,
}

impl<T: Send + Sync + 'static> BackgroundCall<T> {
    pub(crate) fn spawn(name: &str, call: impl FnOnce() -> T + Send + 'static) -> std::io::Result<Self> {
        let shared = Arc::new(Shared { result: OnceLock::new(), waiters: Mutex::default() });
        let handle = BackgroundCall(shared.clone());
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _ = shared.result.set(catch_unwind(AssertUnwindSafe(call)).ok());
            // The lock is released first, since a task that is woken calls `watch`.
            let waiters = std::mem::take(&mut *lock(&shared.waiters));
            waiters.into_iter().for_each(Waker::wake);
        })?;
        Ok(handle)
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
        if !has_ended && !waiters.iter().any(|known| known.will_wake(waker)) {
            waiters.push(waker.clone());
        }
        has_ended
    }

    pub(crate) fn wait(&self, py: Python<'_>) -> PyResult<&T> {
        wait_for(py, Deadline::NEVER, |_| Ok(self.0.result.get()), |waker| self.watch(waker))?;
        self.result()
            .ok_or_else(|| PyRuntimeError::new_err("ringway panicked; standard error has the details"))
    }
}
