//! A communicator, and its sends and receives.

use std::alloc::Layout;
use std::fmt;

use bytemuck::Pod;

use super::buffer::{bytes_of, bytes_of_mut};
use super::request::Handling;
use crate::raw::{self, SendMode};
use crate::{
    Completed, Error, NULL_RANK, RecvBuffer, Request, Result, SendBuffer, Source, Stats, Status, Tag,
};

/// A group of ranks, and a space of tags of its own. Clones are cheap, and many threads may use one at once.
///
/// Messages from one sender match in the order sent, and receives in the order posted, as in MPI.
///
/// Once its last clone and its requests are gone, the messages that were sent to this rank on it are thrown away,
/// those that come later too.
#[derive(Clone)]
pub struct Comm {
    pub(super) raw: raw::Comm,
}

impl Comm {
    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.raw.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.raw.size()
    }

    /// The same communicator, for untyped requests.
    pub fn as_raw(&self) -> &raw::Comm {
        &self.raw
    }

    /// What this communicator's engine has done so far, on all communicators. Empty in a forked child.
    ///
    /// It holds up the engine for a time that grows with the number of pending requests.
    pub fn stats(&self) -> Stats {
        self.raw.requests().runtime().map(crate::stats::collect).unwrap_or_default()
    }

    /// Starts a send, which succeeds once the kernel has its bytes. Posting never blocks.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let outgoing = world.isend(0, 7, vec![1.5f32, 2.5]);
    /// let incoming = world.irecv(ringway::Source::Any, 7, vec![0f32; 8]);
    /// let done = incoming.wait()?;
    /// assert_eq!((done.status.bytes, &done.buffer[..2]), (8, &[1.5, 2.5][..]));
    /// assert_eq!(outgoing.wait()?.buffer, [1.5, 2.5]);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[inline]
    pub fn isend<B: SendBuffer>(&self, dest: usize, tag: u64, buffer: B) -> Request<B> {
        self.start_send(dest, tag, SendMode::Standard, buffer)
    }

    /// Starts a synchronous send, which succeeds only once a receive has matched it.
    pub fn issend<B: SendBuffer>(&self, dest: usize, tag: u64, buffer: B) -> Request<B> {
        self.start_send(dest, tag, SendMode::Synchronous, buffer)
    }

    /// Starts a receive. It fills the buffer up to its length, never its capacity, and leaves the length as it
    /// was. A longer message fails it with [`Error::Truncated`].
    #[inline]
    pub fn irecv<B: RecvBuffer>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
        buffer: B,
    ) -> Request<B> {
        let (source, tag, handling) = (source.into(), tag.into(), Handling::receiving(&buffer));
        // SAFETY: a `RecvBuffer`'s memory lives as long as it does.
        unsafe {
            Request::post(&self.raw, buffer, handling, |buffer| {
                self.raw.irecv(source, tag, buffer.memory_mut())
            })
        }
    }

    /// Starts a receive that allocates to fit the message. A last element that it only partly fills is padded
    /// with zeroes.
    pub fn irecv_vec<T: Pod + Send>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<Vec<T>> {
        const { assert!(size_of::<T>() > 0, "elements of size zero cannot hold a message") };
        let (source, tag) = (source.into(), tag.into());
        let handling = Handling::filled_by(|buffer, done| {
            *buffer = done.take_array().map_or(Vec::new(), raw::Array::into_vec)
        });
        // SAFETY: the request names no memory.
        unsafe {
            Request::post(&self.raw, Vec::new(), handling, |_| {
                self.raw.irecv_to_fit(source, tag, Layout::new::<T>())
            })
        }
    }

    /// Sends, and returns once the kernel has the bytes. That may or may not wait for the receiver.
    pub fn send<T: Pod>(&self, dest: usize, tag: u64, data: &[T]) -> Result<Status> {
        // SAFETY: the slice is borrowed for the call.
        unsafe { self.raw.send(dest, tag, bytes_of(data), SendMode::Standard) }
    }

    /// Sends, and returns once a receive has matched the message and the kernel has the bytes.
    pub fn ssend<T: Pod>(&self, dest: usize, tag: u64, data: &[T]) -> Result<Status> {
        // SAFETY: the slice is borrowed for the call.
        unsafe { self.raw.send(dest, tag, bytes_of(data), SendMode::Synchronous) }
    }

    /// Waits for a message, and puts it at the start of `data`.
    pub fn recv<T: Pod>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
        data: &mut [T],
    ) -> Result<Status> {
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.raw.recv(source.into(), tag.into(), bytes_of_mut(data)) }
    }

    /// Waits for a message, and allocates to fit it, as [`irecv_vec`](Self::irecv_vec) does.
    pub fn recv_vec<T: Pod + Send>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Completed<Vec<T>>> {
        Ok(self.irecv_vec(source, tag).wait()?)
    }

    /// Sends and receives at once, so that a ring of such calls cannot deadlock. Returns the status of the
    /// message received. If the send fails, a receive that is still unmatched is withdrawn.
    pub fn sendrecv<T: Pod, U: Pod>(
        &self,
        dest: usize,
        send_tag: u64,
        outgoing: &[T],
        source: impl Into<Source>,
        recv_tag: impl Into<Tag>,
        incoming: &mut [U],
    ) -> Result<Status> {
        let (source, recv_tag) = (source.into(), recv_tag.into());
        // Both peers are checked before either half can take effect.
        if dest != NULL_RANK {
            self.raw.group().job_rank("dest", dest)?;
        }
        self.raw.group().pattern(source, recv_tag)?;
        self.scope(|scope| {
            let receive = scope.irecv(source, recv_tag, incoming);
            let sent = scope.isend(dest, send_tag, outgoing).wait();
            if sent.is_err() {
                receive.cancel();
            }
            let received = receive.wait();
            sent?;
            Ok::<_, Error>(received?.status)
        })?
    }

    #[inline(always)]
    fn start_send<B: SendBuffer>(&self, dest: usize, tag: u64, mode: SendMode, buffer: B) -> Request<B> {
        // SAFETY: a `SendBuffer`'s memory lives as long as it does.
        unsafe {
            Request::post(&self.raw, buffer, Handling::owned(), |buffer| {
                self.raw.isend(dest, tag, buffer.memory(), mode)
            })
        }
    }
}

impl From<raw::Comm> for Comm {
    fn from(raw: raw::Comm) -> Comm {
        Comm { raw }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
