//! A communicator, and the posting of its sends, receives and probes.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::{Envelope, Intent, Rank};

use super::{Completion, RequestId, Requests, region};
use crate::core::{Ended, Manner, Posting};
use crate::groups::{Group, GroupKey};
use crate::runtime::Locked;
use crate::sync::NoUnwind;
use crate::{Error, NULL_RANK, Result, Source, Status, Tag};

/// A communicator, as [`Comm::as_raw`](crate::Comm::as_raw) gives it. Clones are cheap.
///
/// Each call does what the typed call of the same name does. One that returns an error has posted nothing.
#[derive(Clone)]
pub struct Comm(Arc<Handle>);

/// Counts as one user of the group, however many clones share it.
struct Handle {
    requests: Requests,
    key: GroupKey,
    group: Arc<Group>,
}

/// When a send succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendMode {
    /// Once its memory may be reused.
    Standard,
    /// Only once a receive has matched it, too.
    Synchronous,
}

impl Comm {
    /// This process's rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.group.rank()
    }

    /// The number of ranks that it addresses.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.group.size()
    }

    /// The rank in the whole job of one that it addresses.
    pub fn job_rank(&self, rank: usize) -> Result<usize> {
        Ok(self.0.group.job_rank("rank", rank)? as usize)
    }

    /// The requests of its engine.
    #[inline]
    pub fn requests(&self) -> &Requests {
        &self.0.requests
    }

    /// Starts a send.
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn isend(
        &self,
        dest: usize,
        tag: u64,
        memory: *const [u8],
        mode: SendMode,
    ) -> Result<RequestId> {
        let (peer, envelope) = self.address(dest, tag, memory.len())?;
        // SAFETY: the caller vouches for the memory.
        self.start(|posting| unsafe {
            posting.send(peer, envelope, mode == SendMode::Synchronous, region(memory))
        })
    }

    /// Starts a receive.
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn irecv(&self, source: Source, tag: Tag, memory: *mut [u8]) -> Result<RequestId> {
        let pattern = self.0.group.pattern(source, tag)?;
        // SAFETY: the caller vouches for the memory.
        self.start(|posting| unsafe { posting.receive(pattern, region(memory)) })
    }

    /// Starts a receive that allocates the fewest of these elements that hold its message, for
    /// [`Completion::take_array`].
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn irecv_to_fit(&self, source: Source, tag: Tag, element: Layout) -> Result<RequestId> {
        if element.size() == 0 {
            return Err(Error::InvalidArgument("elements of size zero cannot hold a message".into()));
        }
        let pattern = self.0.group.pattern(source, tag)?;
        self.start(|posting| posting.receive_to_fit(pattern, element))
    }

    /// Starts a probe.
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn iprobe(&self, source: Source, tag: Tag) -> Result<RequestId> {
        let pattern = self.0.group.pattern(source, tag)?;
        self.start(|posting| posting.probe(pattern, Intent::Probe))
    }

    /// Starts a matched probe, for [`Completion::take_message`].
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn iclaim(&self, source: Source, tag: Tag) -> Result<RequestId> {
        let pattern = self.0.group.pattern(source, tag)?;
        self.start(|posting| posting.probe(pattern, Intent::Claim))
    }

    /// Starts a request that does nothing, and is done when [`Requests::end_custom`] says so. It stands for work of
    /// several steps, so that this can be waited for and queued like any other request. Its status is the null rank's.
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn begin_custom(&self) -> Result<RequestId> {
        self.start(|posting| posting.custom())
    }

    /// Sends, and waits. This is cheaper than [`isend`](Self::isend) and a wait.
    ///
    /// # Safety
    /// The memory must be initialised, and nothing may write to it during the call.
    pub unsafe fn send(&self, dest: usize, tag: u64, memory: *const [u8], mode: SendMode) -> Result<Status> {
        let (peer, envelope) = self.address(dest, tag, memory.len())?;
        // SAFETY: the caller vouches for the memory, and the request is done before this returns.
        self.run(|posting| unsafe {
            posting.send(peer, envelope, mode == SendMode::Synchronous, region(memory))
        })
    }

    /// Receives, and waits. This is cheaper than [`irecv`](Self::irecv) and a wait.
    ///
    /// # Safety
    /// The memory must be writable, and no Rust reference to it may be used during the call.
    pub unsafe fn recv(&self, source: Source, tag: Tag, memory: *mut [u8]) -> Result<Status> {
        let pattern = self.0.group.pattern(source, tag)?;
        // SAFETY: the caller vouches for the memory, and the request is done before this returns.
        self.run(|posting| unsafe { posting.receive(pattern, region(memory)) })
    }

    /// Probes without waiting. If no such message is known, it polls the lanes once.
    pub fn try_probe(&self, source: Source, tag: Tag) -> Result<Option<Status>> {
        let (runtime, group) = (self.0.requests.runtime()?, &self.0.group);
        let Some(pattern) = group.pattern(source, tag)? else { return Ok(Some(Status::NULL)) };
        let mut found = Ok(None);
        runtime.lock().poll(Some(Duration::ZERO), |core, _| {
            found = core.try_probe(pattern);
            !matches!(found, Ok(None))
        });
        match found {
            Ok(found) => Ok(found.map(|arrival| group.status(&arrival))),
            Err(failure) => Err(self.0.requests.error(group, failure, 0)),
        }
    }

    /// Takes over one use of the group that is counted under this key.
    pub(crate) fn adopt(requests: Requests, key: GroupKey, group: Arc<Group>) -> Comm {
        Comm(Arc::new(Handle { requests, key, group }))
    }

    pub(super) fn key(&self) -> GroupKey {
        self.0.key
    }

    pub(crate) fn group(&self) -> &Group {
        &self.0.group
    }

    /// Has `post` make a request, unless the engine refuses one.
    #[inline(always)]
    pub(super) fn start(
        &self,
        post: impl FnOnce(&mut Posting<'_>) -> ringway_protocol::RequestId,
    ) -> Result<RequestId> {
        self.start_with(|_| Ok(()), |(), posting| post(posting))
    }

    /// The same, with something that must first be prepared under the lock.
    #[inline(always)]
    pub(super) fn start_with<T>(
        &self,
        prepare: impl FnOnce(&mut Locked<'_>) -> Result<T>,
        post: impl FnOnce(T, &mut Posting<'_>) -> ringway_protocol::RequestId,
    ) -> Result<RequestId> {
        let mut core = self.0.requests.runtime()?.lock();
        core.requests().check_room()?;
        let prepared = prepare(&mut core)?;
        let id = core.post(self.0.key, Manner::Leaves, |posting| post(prepared, posting));
        core.unlock();
        // Its drop would do nothing more, but is not inlined.
        std::mem::forget(core);
        Ok(RequestId(id))
    }

    /// Has `post` make a request, and waits for it. It never returns or unwinds while the request is pending.
    #[inline(always)]
    pub(super) fn run(
        &self,
        post: impl FnOnce(&mut Posting<'_>) -> ringway_protocol::RequestId,
    ) -> Result<Status> {
        self.run_with(|_| Ok(()), |(), posting| post(posting))
    }

    #[inline(always)]
    pub(super) fn run_with<T>(
        &self,
        prepare: impl FnOnce(&mut Locked<'_>) -> Result<T>,
        post: impl FnOnce(T, &mut Posting<'_>) -> ringway_protocol::RequestId,
    ) -> Result<Status> {
        let mut core = self.0.requests.runtime()?.lock();
        core.requests().check_room()?;
        let prepared = prepare(&mut core)?;
        let _guard = NoUnwind::new();
        let id = core.post(self.0.key, Manner::Waits, |posting| post(prepared, posting));
        core.poll(None, |core, interest| core.watch(id, interest).is_some());
        // Fields stay in registers. A copy of the whole would have to wait until they had been written.
        let Ended { status: Status { source, tag, bytes }, remainder } = core.take(id);
        core.unlock();
        std::mem::forget(core);
        match remainder {
            None => Ok(Status { source, tag, bytes }),
            remainder => {
                Completion::new(&self.0.requests, Ended { status: Status { source, tag, bytes }, remainder })
                    .result()
            }
        }
    }

    /// A send's peer in the job, which is `None` for the null rank, and its envelope.
    #[inline(always)]
    fn address(&self, dest: usize, tag: u64, len_bytes: usize) -> Result<(Option<Rank>, Envelope)> {
        let peer = (dest != NULL_RANK).then(|| self.0.group.job_rank("dest", dest)).transpose()?;
        if peer == Some(self.0.group.own_job_rank()) {
            self.catch_up()?;
        }
        Ok((peer, Envelope::new(self.0.group.context(), tag, len_bytes as u64)))
    }

    /// Whether a send to this rank itself is buffered depends on the budget. Messages that lie unread in a ring still count
    /// against that, even those that will be thrown away.
    #[cold]
    fn catch_up(&self) -> Result<()> {
        let runtime = self.0.requests.runtime()?;
        if runtime.neighbourhood().is_some() {
            let read_rings = || runtime.receivers().catch_up(&mut runtime.lock());
            #[cfg(test)]
            let read_rings = || crate::simulation::threads::before_effect(read_rings);
            read_rings();
        }
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Ok(runtime) = self.requests.runtime() {
            runtime.lock().release_group(self.key);
        }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
