//! The keys of requests, in the order in which they end: the working part of `CompletionQueue`.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::bell::{Deadline, Wakers, sleep_until};
use crate::flight::{Flight, lock};
use crate::fork::Birthplace;
use crate::request::Request;

#[pyclass(frozen, module = "ringway._ringway")]
pub(crate) struct Mailbox {
    contents: Arc<Mutex<Contents>>,
    birthplace: Birthplace,
}

#[derive(Default)]
struct Contents {
    held: HashMap<u64, (Weak<Flight>, Waker)>,
    /// The first is always held. Later ones may have been removed.
    ended: VecDeque<u64>,
    /// Readable while `ended` has keys.
    descriptor: Option<OwnedFd>,
    waiters: Wakers,
}

struct Entry {
    contents: Weak<Mutex<Contents>>,
    key: u64,
}

#[pymethods]
impl Mailbox {
    #[new]
    fn new() -> Mailbox {
        Mailbox { contents: Arc::default(), birthplace: Birthplace::here() }
    }

    /// The caller keeps the request alive, and never uses a key twice.
    fn add(&self, key: u64, request: &Request) -> PyResult<()> {
        let flight = request.flight()?;
        let waker = Waker::from(Arc::new(Entry { contents: Arc::downgrade(&self.contents), key }));
        self.contents()?.held.insert(key, (Arc::downgrade(flight), waker.clone()));
        if flight.watch(&waker).is_some() {
            waker.wake();
        }
        Ok(())
    }

    fn remove(&self, key: u64) -> PyResult<()> {
        let removed = self.contents()?.remove(key);
        if let Some((flight, waker)) = removed {
            flight.upgrade().inspect(|flight| flight.unwatch(&waker));
        }
        Ok(())
    }

    fn try_pop(&self) -> PyResult<Option<u64>> {
        Ok(self.contents()?.pop())
    }

    /// Gives `None` if no requests are held.
    fn pop(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<u64>> {
        sleep_until(py, Deadline::after(timeout)?, |waker| {
            let mut contents = self.contents()?;
            if contents.ended.is_empty() && !contents.held.is_empty() {
                contents.waiters.add(waker);
                return Ok(None);
            }
            Ok(Some(contents.pop()))
        })
    }

    fn fileno(&self) -> PyResult<RawFd> {
        let mut contents = self.contents()?;
        if let Some(descriptor) = &contents.descriptor {
            return Ok(descriptor.as_raw_fd());
        }
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let descriptor = eventfd((!contents.ended.is_empty()).into(), flags).map_err(std::io::Error::from)?;
        Ok(contents.descriptor.insert(descriptor).as_raw_fd())
    }
}

impl Mailbox {
    fn contents(&self) -> PyResult<MutexGuard<'_, Contents>> {
        self.birthplace.check()?;
        Ok(lock(&self.contents))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.birthplace.check().is_err() {
            // It is the parent's, and may have been half changed at the fork.
            std::mem::forget(self.contents.clone());
        }
    }
}

impl Contents {
    fn pop(&mut self) -> Option<u64> {
        let key = *self.ended.front()?;
        self.remove(key);
        Some(key)
    }

    fn remove(&mut self, key: u64) -> Option<(Weak<Flight>, Waker)> {
        let removed = self.held.remove(&key);
        while self.ended.front().is_some_and(|key| !self.held.contains_key(key)) {
            self.ended.pop_front();
            if let (true, Some(descriptor)) = (self.ended.is_empty(), &self.descriptor) {
                let _ = rustix::io::read(descriptor, &mut [0u8; 8]);
            }
        }
        if self.held.is_empty() {
            std::mem::take(&mut self.waiters).wake();
        }
        removed
    }
}

impl Wake for Entry {
    fn wake(self: Arc<Self>) {
        let Some(contents) = self.contents.upgrade() else { return };
        let mut contents = lock(&contents);
        if !contents.held.contains_key(&self.key) {
            return;
        }
        if let (true, Some(descriptor)) = (contents.ended.is_empty(), &contents.descriptor) {
            let _ = rustix::io::write(descriptor, &1u64.to_ne_bytes());
        }
        contents.ended.push_back(self.key);
        let waiters = std::mem::take(&mut contents.waiters);
        drop(contents);
        waiters.wake();
    }
}
