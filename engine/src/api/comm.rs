//! A communicator, and its sends and receives.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use ringway_protocol::RequestId;

use super::buffer::{region, region_of, region_of_mut};
use super::group::Group;
use super::request::Custody;
use crate::runtime::{Core, Ended, Gain, Manner, NoUnwind, Posting, Unseen};
use crate::{Completed, Error, RecvBuffer, Request, Result, SendBuffer, Source, Status, Tag};

/// A group of ranks, and a space of tags of its own. Clones are cheap, and many threads may use one at once.
///
/// Messages from one sender match in the order sent, and receives in the order posted, as in MPI.
///
/// Once its last clone and its requests are gone, the messages that were sent to this rank on it are thrown away,
/// those that come later too.
#[derive(Clone)]
pub struct Comm {
    pub(crate) group: Arc<Group>,
}

impl Comm {
    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.size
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
    pub fn isend<B: SendBuffer>(&self, dest: usize, tag: u64, buffer: B) -> Request<B> {
        self.start_send(dest, tag, false, buffer)
    }

    /// Starts a synchronous send, which succeeds only once a receive has matched it.
    pub fn issend<B: SendBuffer>(&self, dest: usize, tag: u64, buffer: B) -> Request<B> {
        self.start_send(dest, tag, true, buffer)
    }

    /// [`issend`](Self::issend) for a message that others follow. The flag says whether the receiver discarded it
    /// unread, and so will never ask for those.
    #[doc(hidden)]
    pub fn issend_noting_discard(&self, dest: usize, tag: u64, message: Vec<u8>) -> Request<(Vec<u8>, bool)> {
        let describe =
            |(message, _): &mut (Vec<u8>, bool)| self.group.send(dest, tag, true, region_of(message));
        let custody = Custody {
            absorb: Some(|sent: &mut (Vec<u8>, bool), gain, _, _: &_| sent.1 = matches!(gain, Gain::Skipped)),
            ..Custody::owned()
        };
        // SAFETY: a vector's memory lives as long as it does.
        unsafe { Request::post(&self.group, (message, false), custody, describe) }
    }

    /// Starts a receive. It fills the buffer up to its length, never its capacity, and leaves the length as it
    /// was. A longer message fails it with [`Error::Truncated`].
    pub fn irecv<B: RecvBuffer>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
        buffer: B,
    ) -> Request<B> {
        let (source, tag) = (source.into(), tag.into());
        let describe = |buffer: &mut B| self.group.receive(source, tag, region(buffer.memory_mut()));
        let custody = Custody::receiving(&buffer);
        // SAFETY: a `RecvBuffer`'s memory lives as long as it does.
        unsafe { Request::post(&self.group, buffer, custody, describe) }
    }

    /// Starts a receive that allocates to fit the message. A last element that it only partly fills is padded
    /// with zeroes.
    pub fn irecv_vec<T: Pod + Send>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<Vec<T>> {
        const { assert!(size_of::<T>() > 0, "elements of size zero cannot hold a message") };
        let posting = self.group.pattern(source.into(), tag.into());
        let posting = posting.map(|pattern| Some(Posting::ReceiveToFit(pattern?, Layout::new::<T>())));
        let absorb = |buffer: &mut Vec<T>, gain, _, _: &_| {
            if let Gain::Array(array) = gain {
                *buffer = array.into_vec();
            }
        };
        // SAFETY: the posting names no memory.
        unsafe {
            Request::post(
                &self.group,
                Vec::new(),
                Custody { absorb: Some(absorb), unseen: Unseen::PassesOn, ..Custody::owned() },
                |_| posting,
            )
        }
    }

    /// Sends, and returns once the kernel has the bytes. That may or may not wait for the receiver.
    pub fn send<T: Pod>(&self, dest: usize, tag: u64, data: &[T]) -> Result<Status> {
        // SAFETY: the slice is borrowed for the call.
        unsafe { self.run(self.group.send(dest, tag, false, region_of(data))?) }
    }

    /// Sends, and returns once a receive has matched the message and the kernel has the bytes.
    pub fn ssend<T: Pod>(&self, dest: usize, tag: u64, data: &[T]) -> Result<Status> {
        // SAFETY: the slice is borrowed for the call.
        unsafe { self.run(self.group.send(dest, tag, true, region_of(data))?) }
    }

    /// Waits for a message, and puts it at the start of `data`.
    pub fn recv<T: Pod>(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
        data: &mut [T],
    ) -> Result<Status> {
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.run(self.group.receive(source.into(), tag.into(), region_of_mut(data))?) }
    }

    /// [`send`](Self::send) for memory that cannot be borrowed as a slice, such as another language's.
    #[doc(hidden)]
    pub fn send_from(&self, dest: usize, tag: u64, buffer: &impl SendBuffer) -> Result<Status> {
        // SAFETY: the buffer is borrowed for the call.
        unsafe { self.run(self.group.send(dest, tag, false, region(buffer.memory()))?) }
    }

    /// [`recv`](Self::recv) for memory that cannot be borrowed as a slice, such as another language's.
    #[doc(hidden)]
    pub fn recv_into(
        &self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
        buffer: &mut impl RecvBuffer,
    ) -> Result<Status> {
        // SAFETY: the buffer is borrowed mutably for the call.
        unsafe { self.run(self.group.receive(source.into(), tag.into(), region(buffer.memory_mut()))?) }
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
        self.group.send(dest, send_tag, false, region_of(outgoing))?;
        self.group.pattern(source, recv_tag)?;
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

    /// Posts a request and waits for it. With none, it succeeds as with the null rank.
    ///
    /// # Safety
    /// The posting's memory must be valid during the call.
    #[inline(always)]
    pub(super) unsafe fn run(&self, posting: impl Into<Option<Posting>>) -> Result<Status> {
        let core = self.group.core()?;
        let Some(posting) = posting.into() else { return Ok(Status::NULL) };
        let _guard = NoUnwind::new();
        // SAFETY: the request is done before this returns, and this does not unwind.
        self.finish(core, unsafe { core.post(posting, Manner::Waits) })
    }

    fn finish(&self, core: &Core, id: RequestId) -> Result<Status> {
        let Ended { outcome, capacity_bytes, .. } = core.wait(id, None).expect("there is no deadline");
        outcome
            .map(|arrival| self.group.status(arrival))
            .map_err(|failure| self.group.error(*failure, capacity_bytes))
    }

    fn start_send<B: SendBuffer>(&self, dest: usize, tag: u64, synchronous: bool, buffer: B) -> Request<B> {
        let describe = |buffer: &mut B| self.group.send(dest, tag, synchronous, region(buffer.memory()));
        // SAFETY: a `SendBuffer`'s memory lives as long as it does.
        unsafe { Request::post(&self.group, buffer, Custody::owned(), describe) }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
