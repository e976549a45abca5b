//! A queue from other threads to one that sleeps on descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use ringway_transport::{Doorbell, EventDoorbell};

/// Readable while it may hold something.
pub(super) struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    doorbell: EventDoorbell,
}

impl<T> Mailbox<T> {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { items: Mutex::default(), doorbell: EventDoorbell::new()? }))
    }

    pub(super) fn post(&self, item: T) {
        self.items.lock().unwrap_or_else(PoisonError::into_inner).push(item);
        self.doorbell.ring();
    }

    pub(super) fn take(&self) -> Vec<T> {
        self.doorbell.silence();
        std::mem::take(&mut self.items.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
