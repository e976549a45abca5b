//! Looking at a message before receiving it.

use std::fmt;

use bytemuck::Pod;

use super::buffer::bytes_of_mut;
use super::request::Handling;
use crate::{Comm, RecvBuffer, Request, Result, Source, Status, Tag, raw};

/// A message that a matched probe has taken out of matching, so that no other thread can receive it.
///
/// Dropping it discards the message, and its send succeeds.
pub struct Message(raw::Message);

impl Comm {
    /// Waits for a message that a receive with these arguments would take, and leaves it.
    pub fn probe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        Ok(self.iprobe(source, tag).wait()?.status)
    }

    /// Starts a [`probe`](Self::probe), as a request that can be awaited, timed or cancelled.
    pub fn iprobe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Request<()> {
        // SAFETY: the request names no memory.
        unsafe {
            Request::post(&self.raw, (), Handling::owned(), |_| self.raw.iprobe(source.into(), tag.into()))
        }
    }

    /// Probes without waiting. If a message has been sent, repeated calls will find it.
    pub fn try_probe(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Status>> {
        self.raw.try_probe(source.into(), tag.into())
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
        let handling = Handling::filled_by(|buffer, done| *buffer = done.take_message().map(Message));
        // SAFETY: the request names no memory.
        unsafe { Request::post(&self.raw, None, handling, |_| self.raw.iclaim(source.into(), tag.into())) }
    }

    /// Claims a message if one is there. It never waits for a peer's application, but may take a round trip.
    pub fn try_claim(&self, source: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Message>> {
        Ok(self.raw.try_claim(source.into(), tag.into())?.map(Message))
    }
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.0.status()
    }

    /// Starts to receive it.
    pub fn irecv<B: RecvBuffer>(self, buffer: B) -> Request<B> {
        let (comm, handling) = (self.0.comm().clone(), Handling::receiving(&buffer));
        // SAFETY: a `RecvBuffer`'s memory lives as long as it does.
        unsafe { Request::post(&comm, buffer, handling, |buffer| self.0.irecv(buffer.memory_mut())) }
    }

    /// Receives it into the start of `data`.
    pub fn recv<T: Pod>(self, data: &mut [T]) -> Result<Status> {
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.0.recv(bytes_of_mut(data)) }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
