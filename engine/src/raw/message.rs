//! A message that a matched probe has taken out of matching.

use std::fmt;
use std::time::Duration;

use ringway_protocol::ClaimId;

use super::{Comm, RequestId, region};
use crate::core::Posting;
use crate::{Error, Result, Source, Status, Tag};

/// How long `try_claim` waits for a sender to offer a message that it is known to hold.
const FETCH_TIMEOUT: Duration = Duration::from_millis(100);

/// A claimed message, which no other receive can get. Dropping it discards the message, and its send succeeds.
pub struct Message {
    comm: Comm,
    status: Status,
    /// `None` for the null rank's empty message, and once it is being received.
    claim: Option<ClaimId>,
}

impl Comm {
    /// Claims a message if one is there. It never waits for a peer's application, but may take a round trip.
    pub fn try_claim(&self, source: Source, tag: Tag) -> Result<Option<Message>> {
        let Some(status) = self.try_probe(source, tag)? else { return Ok(None) };
        // SAFETY: the id stays here.
        let (requests, id) = (self.requests(), unsafe { self.iclaim(status.source.into(), tag)? });
        if !requests.wait_until_done(id, Some(FETCH_TIMEOUT))? {
            requests.cancel(id)?;
        }
        let mut completion = requests.wait(id)?;
        match completion.result() {
            // Another thread was quicker.
            Err(Error::Cancelled) => Ok(None),
            result => result.map(|_| completion.take_message()),
        }
    }
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The communicator that it came on.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// Starts to receive it.
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn irecv(mut self, memory: *mut [u8]) -> Result<RequestId> {
        let posting = self.posting(memory)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.comm.start_seldom(posting) }
    }

    /// Receives it, and waits.
    ///
    /// # Safety
    /// As for [`Comm::recv`].
    pub unsafe fn recv(mut self, memory: *mut [u8]) -> Result<Status> {
        let posting = self.posting(memory)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.comm.run_seldom(posting) }
    }

    /// Gives it to the next receive that it fits, at its old place in the order, as if it had never been claimed.
    pub fn put_back(mut self) {
        if let (Some(claim), Ok(runtime)) = (self.claim.take(), self.comm.requests().runtime()) {
            runtime.lock().unclaim(claim);
        }
    }

    pub(super) fn new(comm: Comm, status: Status, claim: Option<ClaimId>) -> Message {
        Message { comm, status, claim }
    }

    /// If the engine would refuse a request, the claim stays here, and is discarded with this message.
    fn posting(&mut self, memory: *mut [u8]) -> Result<Posting> {
        drop(self.comm.lock_with_room()?);
        Ok(self.claim.take().map_or(Posting::Null, |claim| Posting::ReceiveClaimed(claim, region(memory))))
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let (Some(claim), Ok(runtime)) = (self.claim.take(), self.comm.requests().runtime()) {
            runtime.lock().discard_claimed(claim);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.status).finish()
    }
}
