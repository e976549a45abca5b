//! Looking at a message before receiving it.

use std::fmt;
use std::time::Duration;

use bytemuck::Pod;
use ringway_protocol::{Arrival, ClaimId, Envelope};
use ringway_transport::Region;

use super::buffer::{region, region_of_mut};
use super::request::Custody;
use crate::runtime::{Gain, Posting};
use crate::{Comm, Completed, Error, Outcome, RecvBuffer, Request, Result, Source, Status, Tag};

/// How long `try_claim` waits for a sender to hand over a message that it is known to hold.
const HANDOVER: Duration = Duration::from_millis(100);

/// A message that a matched probe has taken out of matching, so that no other thread can receive it.
///
/// Dropping it discards the message, and its send succeeds.
pub struct Message {
    comm: Comm,
    status: Status,
    /// `None` for the null rank's empty message, and once it is being received.
    claim: Option<ClaimId>,
}

impl Comm {
    /// Waits for a message that a receive with these arguments would take, and leaves it.
    pub fn probe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        Ok(self.iprobe(source, tag).wait()?.status)
    }

    /// Starts a [`probe`](Self::probe), as a request that can be awaited, timed or cancelled.
    pub fn iprobe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Request<()> {
        let posting =
            self.group.pattern(source.into(), tag.into()).map(|pattern| pattern.map(Posting::Probe));
        // SAFETY: the posting names no memory.
        unsafe { Request::post(&self.group, (), Custody::owned(), |_| posting) }
    }

    /// Probes without waiting. If a message has been sent, repeated calls will find it.
    pub fn try_probe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Status>> {
        let core = self.group.core()?;
        let Some(pattern) = self.group.pattern(source.into(), tag.into())? else {
            return Ok(Some(Status::NULL));
        };
        match core.try_probe(pattern) {
            Ok(found) => Ok(found.map(|arrival| self.group.status(arrival))),
            Err(failure) => Err(self.group.error(failure, 0)),
        }
    }

    /// A matched probe: waits for a message, and reserves it for the caller.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// world.send(0, 7, b"hello")?;
    /// let message = world.claim(ringway::Source::Any, ringway::Tag::Any)?;
    /// let mut text = vec![0u8; message.status().bytes as usize];
    /// message.recv(&mut text)?;
    /// assert_eq!(text, b"hello");
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn claim(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Message> {
        Ok(self.iclaim(source, tag).wait()?.buffer.expect("a claim that succeeds has a message"))
    }

    /// Starts a [`claim`](Self::claim). On success the request's buffer holds the message.
    pub fn iclaim(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Request<Option<Message>> {
        let posting =
            self.group.pattern(source.into(), tag.into()).map(|pattern| pattern.map(Posting::Claim));
        let empty = matches!(posting, Ok(None)).then(|| Message {
            comm: self.clone(),
            status: Status::NULL,
            claim: None,
        });
        let absorb = |buffer: &mut Option<Message>, gain, status, group: &std::sync::Arc<_>| {
            if let Gain::Claim(claim) = gain {
                *buffer = Some(Message {
                    comm: Comm { group: std::sync::Arc::clone(group) },
                    status,
                    claim: Some(claim),
                });
            }
        };
        // SAFETY: the posting names no memory.
        unsafe {
            Request::post(&self.group, empty, Custody { absorb: Some(absorb), ..Custody::owned() }, |_| {
                posting
            })
        }
    }

    /// Gives the message of an [`irecv_vec`](Self::irecv_vec) on this communicator to the next receive, at its old
    /// place in the order, as dropping the request would have done.
    #[doc(hidden)]
    pub fn put_back(&self, Completed { buffer, status, arrival_number }: Completed<Vec<u8>>) {
        // The null rank's message has no number.
        if let (Ok(core), Ok(source), 1..) =
            (self.group.core(), self.group.job_rank("source", status.source), arrival_number)
        {
            let envelope = Envelope::new(self.group.context, status.tag, buffer.len() as u64);
            core.with(|state| state.put_back(Arrival { source, number: arrival_number, envelope }, buffer));
        }
    }

    /// Claims a message if one is there. It never waits for a peer's application, but may take a round trip.
    pub fn try_claim(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Message>> {
        let tag = tag.into();
        let Some(status) = self.try_probe(source, tag)? else { return Ok(None) };
        let give_up = |request: Request<Option<Message>>| -> Outcome<_> {
            request.cancel();
            request.wait()
        };
        match self.iclaim(status.source, tag).wait_timeout(HANDOVER).unwrap_or_else(give_up) {
            Ok(done) => Ok(done.buffer),
            // Another thread was quicker.
            Err(failed) if failed.error == Error::Cancelled => Ok(None),
            Err(failed) => Err(failed.error),
        }
    }
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Starts to receive it.
    pub fn irecv<B: RecvBuffer>(mut self, buffer: B) -> Request<B> {
        let (group, custody) = (self.comm.group.clone(), Custody::receiving(&buffer));
        // SAFETY: a `RecvBuffer`'s memory lives as long as it does.
        unsafe {
            Request::post(&group, buffer, custody, |buffer| Ok(self.posting(region(buffer.memory_mut()))))
        }
    }

    /// Receives it into the start of `data`.
    pub fn recv<T: Pod>(mut self, data: &mut [T]) -> Result<Status> {
        let posting = self.posting(region_of_mut(data));
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.comm.run(posting) }
    }

    /// Gives it to the next receive, at its old place in the order, as dropping its request would have done.
    #[doc(hidden)]
    pub fn put_back(mut self) {
        if let (Some(claim), Ok(core)) = (self.claim.take(), self.comm.group.core()) {
            core.with(|state| state.endpoint.unclaim(claim));
        }
    }

    fn posting(&mut self, memory: Region) -> Option<Posting> {
        Some(Posting::ReceiveClaimed(self.claim.take()?, memory))
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let (Some(claim), Ok(core)) = (self.claim.take(), self.comm.group.core()) {
            core.with(|state| state.endpoint.receive_claimed(claim, None));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.status).finish()
    }
}
