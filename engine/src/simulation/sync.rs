//! The runtime's locks in unit tests: the standard ones, which on a simulated thread go through its scheduler.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LockResult, PoisonError, TryLockError};
use std::time::Duration;

use super::threads::{self, Channel};

#[derive(Default)]
pub(crate) struct Mutex<T> {
    inner: std::sync::Mutex<T>,
    is_wanted: AtomicBool,
}

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// Taken when it unlocks.
    inner: Option<std::sync::MutexGuard<'a, T>>,
}

#[derive(Default)]
pub(crate) struct Condvar(std::sync::Condvar);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Mutex<T> {
        Mutex { inner: std::sync::Mutex::new(value), is_wanted: AtomicBool::new(false) }
    }

    pub(crate) fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        if !threads::is_simulated() {
            return self.guard(self.inner.lock());
        }
        if !std::thread::panicking() {
            threads::preempt();
        }
        loop {
            match self.inner.try_lock() {
                Ok(inner) => {
                    threads::handle_locked();
                    return self.guard(Ok(inner));
                }
                // The seed has been named, and a failed test says more than an abort.
                Err(TryLockError::Poisoned(poison)) => return self.guard(Ok(poison.into_inner())),
                Err(TryLockError::WouldBlock) => {
                    self.is_wanted.store(true, Ordering::Relaxed);
                    threads::park(channel(self), None);
                }
            }
        }
    }

    fn guard<'a>(
        &'a self,
        locked: LockResult<std::sync::MutexGuard<'a, T>>,
    ) -> LockResult<MutexGuard<'a, T>> {
        let guard = |inner| MutexGuard { mutex: self, inner: Some(inner) };
        locked.map(guard).map_err(|poison| PoisonError::new(guard(poison.into_inner())))
    }
}

impl<T> MutexGuard<'_, T> {
    fn unlock(&mut self) {
        self.inner = None;
        if self.mutex.is_wanted.swap(false, Ordering::Relaxed) {
            threads::wake(channel(self.mutex));
        }
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        if self.inner.is_some() && threads::is_simulated() && !std::thread::panicking() {
            self.unlock();
            threads::preempt();
        }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        self.inner.as_ref().expect("it is locked")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.inner.as_mut().expect("it is locked")
    }
}

impl Condvar {
    pub(crate) fn new() -> Condvar {
        Condvar::default()
    }

    pub(crate) fn notify_one(&self) {
        if threads::is_simulated() { threads::wake(channel(self)) } else { self.0.notify_one() }
    }

    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> LockResult<MutexGuard<'a, T>> {
        self.wait_timeout(guard, Duration::MAX)
    }

    /// Unlike the standard one, it does not say whether the time ran out.
    pub(crate) fn wait_timeout<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> LockResult<MutexGuard<'a, T>> {
        if threads::is_simulated() {
            guard.unlock();
            threads::park(channel(self), threads::now().checked_add(timeout));
            return guard.mutex.lock();
        }
        let waited = self.0.wait_timeout(guard.inner.take().expect("it is locked"), timeout);
        guard.mutex.guard(Ok(waited.unwrap_or_else(PoisonError::into_inner).0))
    }
}

fn channel<T>(primitive: &T) -> Channel {
    Channel::Address(std::ptr::from_ref(primitive).addr())
}
