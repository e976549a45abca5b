//! What can be done with a request once it is posted.

use std::fmt;
use std::ptr::slice_from_raw_parts;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ringway_protocol::Failure;

use super::{Attachment, Completion, IdError, Preview, Unread};
use crate::core::{Core, Ended};
use crate::groups::Group;
use crate::requests::{INDEX_BITS, SERIAL_BITS};
use crate::runtime::{Locked, Runtime};
use crate::{Error, Status};

/// Reserving or taking many requests gives up the lock after so many, which is some microseconds.
const REQUESTS_PER_LOCK: usize = 1024;

/// Names a request to its engine. A stale id is recognised as such, except that it names a new request by chance
/// once in about a billion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(super) ringway_protocol::RequestId);

/// The requests of one engine. Clones are cheap, and equal.
///
/// A caller that tests or waits polls the lanes itself, so its messages pass through no other thread. A timeout of
/// `None` never ends, and one of zero polls once.
#[derive(Clone)]
pub struct Requests(Arc<Runtime>);

impl RequestId {
    /// An id that is always stale.
    pub const NONE: RequestId = RequestId(ringway_protocol::RequestId(u64::MAX));

    /// How many of the low bits [`to_bits`](Self::to_bits) uses. A binding's handles can use the others.
    pub const BITS: u32 = INDEX_BITS + SERIAL_BITS;

    /// The id as a number. It is never 0 for a request that was posted.
    #[inline]
    pub fn to_bits(self) -> u64 {
        let (serial, index) = (self.0.0 >> 32, self.0.0 & low_bits(INDEX_BITS));
        (serial << INDEX_BITS | index) & low_bits(Self::BITS)
    }

    /// The id with these low [`BITS`](Self::BITS). Any number is harmless if it names no request.
    ///
    /// # Safety
    /// The id must not be used on a request that the typed interface has posted.
    #[inline]
    pub unsafe fn from_bits(bits: u64) -> RequestId {
        let serial = bits >> INDEX_BITS & low_bits(SERIAL_BITS);
        RequestId(ringway_protocol::RequestId(serial << 32 | bits & low_bits(INDEX_BITS)))
    }
}

impl Requests {
    /// Takes a request if it is done, after polling once if it was not.
    #[inline]
    pub fn test(&self, id: RequestId) -> Result<Option<Completion>, IdError> {
        self.wait_timeout(id, Some(Duration::ZERO))
    }

    /// Waits for a request, and takes it.
    #[inline]
    pub fn wait(&self, id: RequestId) -> Result<Completion, IdError> {
        Ok(self.wait_timeout(id, None)?.expect("a wait with no timeout ends its request"))
    }

    /// The same, but gives `None` once the time is up. The request is [reserved](Self::reserve) meanwhile.
    pub fn wait_timeout(
        &self,
        RequestId(id): RequestId,
        timeout: Option<Duration>,
    ) -> Result<Option<Completion>, IdError> {
        self.take_within(&mut self.runtime()?.lock(), id, timeout)
    }

    /// Waits for a request that the caller has [reserved](Self::reserve), and takes it. Unlike a
    /// [`release`](Self::release) and a wait, this gives no other thread the chance to take it first.
    pub fn wait_reserved(&self, RequestId(id): RequestId) -> Result<Completion, IdError> {
        let mut core = self.runtime()?.lock();
        core.set_reserved(id, false)?;
        Ok(self.take_within(&mut core, id, None)?.expect("a wait with no timeout ends its request"))
    }

    /// Waits for all these requests, and takes them. If an id is stale, reserved or given twice, it does neither.
    pub fn wait_all(&self, ids: &[RequestId]) -> Result<Vec<Completion>, IdError> {
        let (mut completions, mut remainders) = (Vec::with_capacity(ids.len()), Vec::new());
        let mut core = self.runtime()?.lock();
        // The sends that were being gathered leave first, so that the peer does not wait for the bookkeeping below.
        core.end_burst();
        core.do_work();
        core.relock();
        let pending_count = reserve_all(&mut core, ids)?;
        await_each(&mut core, &ids[..pending_count]);
        for some in ids.chunks(REQUESTS_PER_LOCK) {
            core.relock();
            let locked: &mut Core = &mut core;
            for id in some {
                let Ended { status, remainder } = locked.take(id.0);
                if let Some(remainder) = remainder {
                    remainders.push((completions.len(), Ended { status, remainder: Some(remainder) }));
                }
                completions.push(Completion::plain(status));
            }
            core.unlock();
        }
        remainders.into_iter().for_each(|(index, ended)| completions[index] = Completion::new(self, ended));
        Ok(completions)
    }

    /// Waits for one of these requests, and takes the one that ended first. Gives its index too, or `None` if the time
    /// is up or `ids` is empty. They are all reserved meanwhile, and are refused as by [`wait_all`](Self::wait_all).
    pub fn take_any(
        &self,
        ids: &[RequestId],
        timeout: Option<Duration>,
    ) -> Result<Option<(usize, Completion)>, IdError> {
        let mut core = self.runtime()?.lock();
        reserve_all(&mut core, ids)?;
        let first = await_some(&mut core, ids, timeout).into_iter().min();
        ids.iter().for_each(|id| core.release(id.0));
        let taken = first.map(|(_, index)| (index, core.take(ids[index].0)));
        core.unlock();
        Ok(taken.map(|(index, ended)| (index, Completion::new(self, ended))))
    }

    /// Waits until at least one of these requests is done, and takes none. Gives the indices of all that are done, in
    /// the order in which they ended. There are none if the time is up, or if `ids` is empty.
    ///
    /// Its cost grows with the number of requests: for hundreds, use a [`Queue`](super::Queue).
    pub fn wait_some(&self, ids: &[RequestId], timeout: Option<Duration>) -> Result<Vec<usize>, IdError> {
        let mut core = self.runtime()?.lock();
        ids.iter().try_for_each(|id| core.requests().check_unreserved(id.0))?;
        let mut done = await_some(&mut core, ids, timeout);
        core.unlock();
        done.sort_unstable();
        Ok(done.into_iter().map(|(_, index)| index).collect())
    }

    /// Waits until a request is done, and says whether it is. Any number of threads may do so at once. One that
    /// another thread takes or detaches meanwhile counts as done.
    pub fn wait_until_done(
        &self,
        RequestId(id): RequestId,
        timeout: Option<Duration>,
    ) -> Result<bool, IdError> {
        let mut core = self.runtime()?.lock();
        core.requests().check(id)?;
        Ok(core.poll(timeout, |core, interest| core.watch(id, interest).is_some()))
    }

    /// Shows how a request has ended, if it is done. It neither polls nor takes it.
    pub fn peek(&self, RequestId(id): RequestId) -> Result<Option<Preview>, IdError> {
        let Some(seen) = self.runtime()?.lock().peek(id)? else { return Ok(None) };
        let result = seen.outcome.map_err(|(failure, group)| self.error(&group, failure, seen.memory.len()));
        let memory = slice_from_raw_parts(seen.memory.address().cast_const(), seen.memory.len());
        Ok(Some(Preview { result, was_discarded: seen.was_discarded, memory }))
    }

    /// Removes the stale ids from a list.
    pub fn retain_live(&self, ids: &mut Vec<RequestId>) -> Result<(), IdError> {
        self.runtime()?.inspect(|core| ids.retain(|id| core.requests().check(id.0).is_ok()));
        Ok(())
    }

    /// Whether the engine holds no request at all, pending or done.
    pub fn is_empty(&self) -> Result<bool, IdError> {
        Ok(self.runtime()?.inspect(|core| core.requests().iter().next().is_none()))
    }

    /// Tries to end a request early, as [`Request::cancel`](crate::Request::cancel) does. It is still to be taken.
    pub fn cancel(&self, RequestId(id): RequestId) -> Result<(), IdError> {
        self.runtime()?.lock().cancel(id)
    }

    /// Has a request own something, such as the staging memory that it was posted with. That comes back with its
    /// [`Completion`]. If the request is detached, it is dropped once the request is done, on any thread, with the
    /// engine's lock free. Gives what the request owned before.
    pub fn attach(
        &self,
        RequestId(id): RequestId,
        attachment: Attachment,
    ) -> Result<Option<Attachment>, IdError> {
        let mut core = self.runtime()?.lock();
        core.requests().check(id)?;
        Ok(core.attach(id, attachment))
    }

    /// Lets go of a request without waiting. A receive or probe that is still unmatched is withdrawn, and anything
    /// else carries on. `keep` is dropped as an [attachment](Self::attach) is, or at once if this fails. Its hooks are
    /// dropped without being woken.
    pub fn detach(
        &self,
        RequestId(id): RequestId,
        unread: Unread,
        keep: Option<Attachment>,
    ) -> Result<(), IdError> {
        let mut core = self.runtime()?.lock();
        core.requests().check_unreserved(id)?;
        core.detach(id, unread, keep);
        Ok(())
    }

    /// [Detaches](Self::detach) a receive, and [passes its message on](Unread::PassesOn) if it has matched one. If that is then
    /// thrown away unread, as by a receive that is too short for it, `if_discarded` is given the message once all of it has
    /// arrived. It runs as a [hook](Self::add_hook) does.
    pub fn pass_on(
        &self,
        RequestId(id): RequestId,
        if_discarded: impl FnOnce(Status, &[u8]) + Send + 'static,
    ) -> Result<(), IdError> {
        let mut core = self.runtime()?.lock();
        core.requests().check_unreserved(id)?;
        core.pass_on(id, if_discarded);
        Ok(())
    }

    /// Has `hook` woken once a request is done, and returns false. If it is done already, this returns true and wakes
    /// nothing. A hook that the request has already is not added twice.
    ///
    /// A hook runs on whichever thread finishes the request, with the engine's lock free. It may post, test, take and
    /// detach requests, but must not wait for one that is pending. Its panic is caught.
    pub fn add_hook(&self, RequestId(id): RequestId, hook: &Waker) -> Result<bool, IdError> {
        self.hook(id, hook, true)
    }

    /// The same, for a hook that nobody waits on. Traces count a request as waited for from its first
    /// [`add_hook`](Self::add_hook), but not from this.
    pub fn add_observer(&self, RequestId(id): RequestId, hook: &Waker) -> Result<bool, IdError> {
        self.hook(id, hook, false)
    }

    /// Undoes [`add_hook`](Self::add_hook). A hook that another thread is about to wake is still woken.
    pub fn remove_hook(&self, RequestId(id): RequestId, hook: &Waker) -> Result<(), IdError> {
        self.runtime()?.lock().remove_hooks(id, |own| own.will_wake(hook))
    }

    /// What polling a future does: makes `hook` the request's only one, as [`add_hook`](Self::add_hook) would add it,
    /// and [hands over](Self::hand_over) if the request is pending.
    pub fn set_hook(&self, RequestId(id): RequestId, hook: &Waker) -> Result<bool, IdError> {
        let own = hook.clone();
        let mut core = self.runtime()?.lock();
        core.remove_hooks(id, |other| !other.will_wake(hook))?;
        let is_done = core.add_hook(id, own, true);
        if !is_done {
            core.hand_over();
        }
        Ok(is_done)
    }

    /// For a caller that is about to wait elsewhere, for a hook: writes the sends that were being gathered, and has the
    /// progress thread poll the lanes. Without this call, both happen within 0.4 ms.
    pub fn hand_over(&self) {
        self.runtime().into_iter().for_each(|runtime| runtime.lock().hand_over());
    }

    /// Until [`release`](Self::release), calls that would take or detach this request give [`IdError::Reserved`], and so
    /// does [`wait_some`](Self::wait_some). A binding can so refuse a wait for a request that is in a queue.
    pub fn reserve(&self, RequestId(id): RequestId) -> Result<(), IdError> {
        self.runtime()?.lock().set_reserved(id, true)
    }

    /// Undoes [`reserve`](Self::reserve).
    pub fn release(&self, RequestId(id): RequestId) -> Result<(), IdError> {
        self.runtime()?.lock().set_reserved(id, false)
    }

    /// Makes a [custom](super::Comm::begin_custom) request done. It does nothing to any other, or a second time.
    pub fn end_custom(&self, RequestId(id): RequestId) -> Result<(), IdError> {
        self.runtime()?.lock().end_custom(id)
    }

    /// For a caller whose test has failed, and that is likely to test again at once: lets another process run if this host has
    /// more ranks than CPUs.
    #[inline]
    pub fn yield_if_crowded(&self) {
        if self.0.tuning().crowded {
            std::thread::yield_now();
        }
    }

    /// Asks the launcher to end the whole job with this exit status. The caller must then exit with it.
    pub fn abort_job(&self, status: u8) {
        self.0.membership().abort_job(status);
    }

    /// Whether the caller is in a child that was forked after the engine started.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.0.generation().is_forked()
    }

    pub(crate) fn new(runtime: Arc<Runtime>) -> Requests {
        Requests(runtime)
    }

    /// The only way to the runtime, whose locks a forked child must never touch.
    #[inline]
    pub(crate) fn runtime(&self) -> Result<&Runtime, IdError> {
        if self.is_forked() { Err(IdError::Forked) } else { Ok(&self.0) }
    }

    /// The error that the application is about to see. `capacity_bytes` is the length of the request's memory.
    #[cold]
    pub(crate) fn error(&self, group: &Group, failure: Failure, capacity_bytes: usize) -> Error {
        // The launcher then knows that an exit of this rank may only be a consequence.
        match failure {
            Failure::PeerLost(peer, _) | Failure::PeerClosed(peer) => {
                self.0.membership().note_peer_left(Some(peer))
            }
            Failure::NoPeers => self.0.membership().note_peer_left(None),
            _ => {}
        }
        group.error(failure, capacity_bytes)
    }

    fn hook(&self, id: ringway_protocol::RequestId, hook: &Waker, is_wait: bool) -> Result<bool, IdError> {
        let hook = hook.clone();
        let mut core = self.runtime()?.lock();
        core.requests().check(id)?;
        Ok(core.add_hook(id, hook, is_wait))
    }

    #[inline(always)]
    fn take_within(
        &self,
        core: &mut Locked<'_>,
        id: ringway_protocol::RequestId,
        timeout: Option<Duration>,
    ) -> Result<Option<Completion>, IdError> {
        core.reserve(id)?;
        if !core.poll(timeout, |core, interest| core.watch(id, interest).is_some()) {
            core.release(id);
            return Ok(None);
        }
        let ended = core.take(id);
        core.unlock();
        Ok(Some(Completion::new(self, ended)))
    }
}

impl PartialEq for Requests {
    #[inline]
    fn eq(&self, other: &Requests) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Requests {}

impl fmt::Debug for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Requests").finish_non_exhaustive()
    }
}

/// Reserves all these requests for a wait, or none. Gives how many there are up to the last that is not done.
fn reserve_all(core: &mut Locked<'_>, ids: &[RequestId]) -> Result<usize, IdError> {
    let (mut reserved_count, mut pending_count) = (0, 0);
    for some in ids.chunks(REQUESTS_PER_LOCK) {
        if reserved_count > 0 {
            core.unlock();
            core.relock();
        }
        let core: &mut Core = core;
        for id in some {
            let is_done = core
                .reserve(id.0)
                .inspect_err(|_| ids[..reserved_count].iter().for_each(|id| core.release(id.0)))?;
            reserved_count += 1;
            pending_count = if is_done { pending_count } else { reserved_count };
        }
    }
    Ok(pending_count)
}

/// Waits until all these requests are done. Later ones tend to end later, so by waiting backwards the caller is woken once
/// and not for each.
fn await_each(core: &mut Locked<'_>, ids: &[RequestId]) {
    for mut pending in ids.chunks(REQUESTS_PER_LOCK).rev() {
        core.poll(None, |core, interest| {
            while let [earlier @ .., last] = pending
                && core.requests().pending_count() > 0
                && core.watch(last.0, interest).is_some()
            {
                pending = earlier;
            }
            pending.is_empty() || core.requests().pending_count() == 0
        });
    }
}

/// Waits until at least one of these requests is done. Gives each that is as its place in the order of completion, and
/// its index.
fn await_some(core: &mut Locked<'_>, ids: &[RequestId], timeout: Option<Duration>) -> Vec<(u64, usize)> {
    let mut done = Vec::new();
    core.poll(timeout, |core, interest| {
        let places = ids.iter().enumerate();
        done.extend(places.filter_map(|(index, id)| Some((core.watch(id.0, interest)?, index))));
        !done.is_empty() || ids.is_empty()
    });
    done
}

const fn low_bits(count: u32) -> u64 {
    (1 << count) - 1
}
