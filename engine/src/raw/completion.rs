//! How a request ended.

use std::fmt;

use super::{Array, Attachment, Comm, Message, Requests};
use crate::core::{Ended, Remainder};
use crate::requests::Product;
use crate::{Error, Result, Status};

/// A request that has been taken, with whatever it has made. What is not taken out is dropped with it.
pub struct Completion {
    status: Status,
    /// A plain success has none, which keeps it small and free of allocation.
    extras: Option<Box<Extras>>,
}

#[derive(Default)]
struct Extras {
    error: Option<Error>,
    attachment: Option<Attachment>,
    array: Option<Array>,
    message: Option<Message>,
    comm: Option<Comm>,
}

/// A request that is done and has not been taken, as [`Requests::peek`] shows it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Preview {
    /// As [`Completion::result`].
    pub result: Result<Status>,
    /// Whether it is a send that has succeeded, but whose receiver is known to have thrown the message away unread.
    pub was_discarded: bool,
    /// The memory that it was posted with, or that it allocated. The latter lives until it is taken or detached.
    pub memory: *const [u8],
}

impl Completion {
    /// The message's status, or why the request failed.
    #[inline]
    pub fn result(&self) -> Result<Status> {
        match self.extras.as_ref().and_then(|extras| extras.error.as_ref()) {
            Some(error) => Err(error.clone()),
            None => Ok(self.status),
        }
    }

    /// What was [attached](Requests::attach) to it, however it ended.
    #[inline]
    pub fn take_attachment(&mut self) -> Option<Attachment> {
        self.extras.as_mut()?.attachment.take()
    }

    /// The message of a successful [`Comm::irecv_to_fit`]. There is none from the null rank.
    pub fn take_array(&mut self) -> Option<Array> {
        self.extras.as_mut()?.array.take()
    }

    /// The message of a successful [`Comm::iclaim`].
    pub fn take_message(&mut self) -> Option<Message> {
        self.extras.as_mut()?.message.take()
    }

    /// The communicator of a successful [`Comm::isplit`].
    pub fn take_comm(&mut self) -> Option<Comm> {
        self.extras.as_mut()?.comm.take()
    }

    /// Its status, if it has succeeded and made nothing.
    #[inline(always)]
    pub(crate) fn plain_status(&self) -> Option<&Status> {
        if self.extras.is_none() { Some(&self.status) } else { None }
    }

    #[inline]
    pub(super) fn plain(status: Status) -> Completion {
        Completion { status, extras: None }
    }

    /// The engine's lock must be free.
    #[inline]
    pub(super) fn new(requests: &Requests, Ended { status, remainder }: Ended) -> Completion {
        Completion { status, extras: remainder.map(|remainder| Extras::new(requests, status, *remainder)) }
    }
}

impl Extras {
    #[inline(never)]
    fn new(requests: &Requests, status: Status, remainder: Remainder) -> Box<Extras> {
        let Remainder { failure, capacity_bytes, product, attachment, group, key } = remainder;
        let error = failure.map(|failure| requests.error(&group, failure, capacity_bytes));
        let comm = key.map(|key| Comm::adopt(requests.clone(), key, group));
        let mut extras = Box::new(Extras { error, attachment, ..Extras::default() });
        match (product, comm) {
            _ if extras.error.is_some() => {}
            (Product::Array(array), _) => extras.array = Some(array),
            (Product::Claim(claim), Some(comm)) => extras.message = Some(Message::new(comm, status, claim)),
            (Product::Split(table), Some(parent)) => match parent.conclude_split(&table, status.tag) {
                Ok(comm) => extras.comm = Some(comm),
                Err(error) => extras.error = Some(error),
            },
            _ => {}
        }
        extras
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Completion").field(&self.result()).finish()
    }
}
