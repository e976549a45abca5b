//! A message that a matched probe has taken out of matching.

use std::fmt;
use std::time::Duration;

use ringway_protocol::ClaimId;

use super::{Comm, RequestId, region};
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
        // SAFETY: the caller vouches for the memory.
        self.comm.start(|posting| unsafe { posting.receive_claimed(self.claim.take(), region(memory)) })
    }

    /// Receives it, and waits.
    ///
    /// # Safety
    /// As for [`Comm::recv`].
    pub unsafe fn recv(mut self, memory: *mut [u8]) -> Result<Status> {
        // SAFETY: the caller vouches for the memory, and the request is done before this returns.
        self.comm.run(|posting| unsafe { posting.receive_claimed(self.claim.take(), region(memory)) })
    }

    /// Discards it, as a drop does. If its sender has tried to cancel it, or a receive has [passed it on](super::Requests::pass_on),
    /// the send has succeeded as if the message had been read. `if_kept` is then given the message once all of it has
    /// arrived, and runs as a [hook](super::Requests::add_hook) does.
    pub fn discard(mut self, if_kept: impl FnOnce(Status, &[u8]) + Send + 'static) {
        if let (Some(claim), Ok(runtime)) = (self.claim.take(), self.comm.requests().runtime()) {
            let mut core = runtime.lock();
            let hook = core.discard_hook(self.comm.key(), if_kept);
            core.discard_claimed(claim, Some(hook));
        }
    }

    pub(super) fn new(comm: Comm, status: Status, claim: Option<ClaimId>) -> Message {
        Message { comm, status, claim }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let (Some(claim), Ok(runtime)) = (self.claim.take(), self.comm.requests().runtime()) {
            runtime.lock().discard_claimed(claim, None);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.status).finish()
    }
}
