//! The synchronisation primitives of the runtime, in one place so that a model checker can replace them.

#[cfg(not(test))]
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard as Guard};
#[cfg(not(all(test, feature = "model-check")))]
pub(crate) use std::{sync::atomic, thread_local};

#[cfg(all(test, feature = "model-check"))]
pub(crate) use loom::{
    sync::{Condvar, Mutex, MutexGuard as Guard, atomic},
    thread_local,
};

#[cfg(all(test, not(feature = "model-check")))]
pub(crate) use crate::simulation::sync::{Condvar, Mutex, MutexGuard as Guard};

/// A mutex for state that a panic leaves unusable.
#[derive(Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Lock<T> {
        Lock(Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        // No application code runs under our locks, so poison means that our own invariants are broken.
        // Unwinding would then end borrows that the kernel still uses.
        self.0.lock().unwrap_or_else(|_| std::process::abort())
    }
}

/// Aborts the process if it is dropped by a panic that began after it was made.
///
/// It guards code that panics only by a bug of ours, and whose unwinding would free memory that the kernel
/// still writes to.
pub(crate) struct NoUnwind(bool);

impl NoUnwind {
    #[inline]
    pub(crate) fn new() -> NoUnwind {
        NoUnwind(std::thread::panicking())
    }
}

impl Drop for NoUnwind {
    #[inline]
    fn drop(&mut self) {
        if !self.0 && std::thread::panicking() {
            std::process::abort();
        }
    }
}
