//! The synchronisation primitives of the runtime, in one place so that a model checker can replace them.

#[cfg(not(test))]
pub(super) use std::sync::{Condvar, Mutex, MutexGuard as Guard};
#[cfg(not(all(test, feature = "model-check")))]
pub(super) use std::{sync::atomic, thread_local};

#[cfg(all(test, feature = "model-check"))]
pub(super) use loom::{
    sync::{Condvar, Mutex, MutexGuard as Guard, atomic},
    thread_local,
};

#[cfg(all(test, not(feature = "model-check")))]
pub(super) use crate::simulation::sync::{Condvar, Mutex, MutexGuard as Guard};

/// A mutex for state that a panic leaves unusable.
#[derive(Default)]
pub(super) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Lock<T> {
        Lock(Mutex::new(value))
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        // No application code runs under our locks, so poison means that our own invariants are broken.
        // Unwinding would then end borrows that the kernel still uses.
        self.0.lock().unwrap_or_else(|_| std::process::abort())
    }
}
