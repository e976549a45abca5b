//! Buffered sends. Each message is copied to the heap, and the attached buffer only limits how much may be there at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use ringway::Status;
use ringway::raw::{RequestId, Requests, SendMode, Unread};

use crate::abi::{BSEND_OVERHEAD, BUFFER_AUTOMATIC, COMM_NULL};
use crate::arguments::{Address, CountOut, Out};
use crate::comm::Comm;
use crate::datatype::memory::{Buffer, Staging};
use crate::errors::Result;
use crate::handles::{Handle, Ref};
use crate::job::Job;
use crate::lock;
use crate::plan::Destination;
use crate::requests::{Request, orphans};
use crate::status::Ended;

/// A program may know that a message has been received before its send has ended here. So a full buffer gets this long.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);

/// The process's buffer, for the communicators that have none.
static OF_PROCESS: Attached = Attached(Mutex::new(None));

/// A place for a buffer.
#[derive(Default)]
pub(crate) struct Attached(Mutex<Option<Arc<Space>>>);

struct Space {
    address: Address,
    size_bytes: usize,
    used_bytes: AtomicUsize,
    batch: Mutex<Arc<Batch>>,
}

/// The messages since a flush. Each keeps it alive, and so does the batch before it. When it dies, they have all left.
#[derive(Default)]
struct Batch(OnceLock<Flush>);

struct Flush {
    requests: &'static Requests,
    id: RequestId,
    next: Arc<Batch>,
}

/// Room in a buffer, until it is dropped.
struct Claim {
    space: Arc<Space>,
    len_bytes: usize,
    _batch: Arc<Batch>,
}

/// A message's copy and its room, as a hook that lets go of both when the send is done.
struct Parcel {
    _claim: Claim,
    copy: Staging,
}

/// A send that is over for the application, but that it may still cancel. Dropped, it carries on.
pub(crate) struct BufferedSend {
    requests: &'static Requests,
    id: RequestId,
    /// Set by whichever comes first. A cancel puts here the request that stood for the send until then. The report of the end
    /// puts `None`, and no later cancel takes back what was reported as sent.
    replaced: OnceLock<Option<RequestId>>,
}

impl Attached {
    fn attach(&self, address: Address, size_bytes: i64) -> Result<()> {
        let size_bytes = if address == BUFFER_AUTOMATIC { 0 } else { size_bytes };
        ensure!(size_bytes >= 0, ERR_ARG, "a size of {size_bytes} is negative");
        ensure!(size_bytes == 0 || address != Address::NULL, ERR_BUFFER, "the buffer is a null pointer");
        let mut space = lock(&self.0);
        ensure!(space.is_none(), ERR_BUFFER, "a buffer is attached already");
        let (used_bytes, batch) = Default::default();
        *space = Some(Arc::new(Space { address, size_bytes: size_bytes as usize, used_bytes, batch }));
        Ok(())
    }

    fn detach(&self, address: Out<Address>, size: CountOut) -> Result<()> {
        self.flush()?;
        let space = lock(&self.0).take();
        address.set(space.as_ref().map_or(Address::NULL, |space| space.address));
        size.set_exactly(space.map_or(0, |space| space.size_bytes as i64))
    }

    fn flush(&self) -> Result<()> {
        Job::get()?.requests().wait(self.begin_flush(Job::get()?)?)?;
        Ok(())
    }

    fn iflush(&self, comm: Handle, out: Out<Handle>) -> Result<()> {
        let job = Job::get()?;
        Request::plain(comm, out, || self.begin_flush(job))
    }

    /// Gives a request that is done when the messages so far have left.
    fn begin_flush(&self, job: &'static Job) -> ringway::Result<RequestId> {
        // SAFETY: the id is given only to this engine.
        let (id, next) = (unsafe { job.root().begin_custom()? }, Arc::<Batch>::default());
        let last = self.space().map(|space| std::mem::replace(&mut *lock(&space.batch), next.clone()));
        let _ = last.unwrap_or_default().0.set(Flush { requests: job.requests(), id, next });
        Ok(id)
    }

    fn space(&self) -> Option<Arc<Space>> {
        lock(&self.0).clone()
    }
}

impl Space {
    fn claim(self: Arc<Self>, message_bytes: usize, requests: &Requests) -> Result<Claim> {
        let limit_bytes = if self.address == BUFFER_AUTOMATIC { usize::MAX } else { self.size_bytes };
        let (len_bytes, start) = (message_bytes + BSEND_OVERHEAD as usize, Instant::now());
        let with_it = |used_bytes: usize| Some(used_bytes + len_bytes).filter(|&sum| sum <= limit_bytes);
        while let Err(used_bytes) =
            self.used_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, with_it)
        {
            ensure!(
                len_bytes <= limit_bytes && start.elapsed() < WAIT_FOR_ROOM,
                ERR_BUFFER,
                "the message needs {len_bytes} bytes, but the attached buffer has {} of {limit_bytes} free",
                limit_bytes - used_bytes
            );
            requests.hand_over();
            thread::sleep(Duration::from_micros(50));
        }
        let _batch = lock(&self.batch).clone();
        Ok(Claim { space: self, len_bytes, _batch })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.space.used_bytes.fetch_sub(self.len_bytes, Ordering::Relaxed);
    }
}

impl Drop for Batch {
    /// It is a loop, since a long chain of batches would overflow the stack.
    fn drop(&mut self) {
        let mut flush = self.0.take();
        while let Some(Flush { requests, id, next }) = flush {
            let _ = requests.end_custom(id);
            flush = Arc::into_inner(next).and_then(|mut next| next.0.take());
        }
    }
}

impl Wake for Parcel {
    fn wake(self: Arc<Self>) {}
}

impl BufferedSend {
    /// Gives nothing for the null rank.
    pub(crate) fn start(to: &Destination, buffer: &Buffer, comm: &Comm) -> Result<Option<Self>> {
        if to.is_nobody() {
            return Ok(None);
        }
        let (space, requests) =
            (comm.buffer().space().or_else(|| OF_PROCESS.space()), Job::get()?.requests());
        let space =
            space.ok_or_else(|| error!(ERR_BUFFER, "no buffer is attached: call MPI_Buffer_attach first"))?;
        let parcel =
            Arc::new(Parcel { _claim: space.claim(buffer.len_bytes(), requests)?, copy: buffer.packed()? });
        // SAFETY: the request keeps the hook, and so the copy, until it is done. Nothing takes or detaches it sooner.
        let id =
            unsafe { to.comm.isend(to.rank, to.tag, parcel.copy.bytes().pointer(), SendMode::Standard)? };
        requests.add_observer(id, &Waker::from(parcel))?;
        Ok(Some(Self { requests, id, replaced: OnceLock::new() }))
    }

    /// Gives the request to wait for in the place of `current`, since the application must now learn who has won.
    pub(crate) fn cancel(&self, current: RequestId) -> Option<RequestId> {
        self.replaced.set(Some(current)).ok()?;
        let _ = self.requests.cancel(self.id);
        Some(self.id)
    }

    /// `result` is that of the request which the application has waited for.
    pub(crate) fn ended(&self, result: ringway::Result<Status>) -> Ended {
        if self.replaced.get_or_init(|| None).is_none() {
            return Ended::EMPTY;
        }
        // The send has been taken, and its id is stale, unless this thread began to wait before another cancelled.
        let _ = self.requests.wait_until_done(self.id, None);
        self.requests.peek(self.id).ok().flatten().map_or(result, |seen| seen.result).into()
    }
}

impl Drop for BufferedSend {
    /// The application may have taken either request.
    fn drop(&mut self) {
        let _ = orphans::adopt(self.requests, self.id);
        if let Some(&Some(replaced)) = self.replaced.get() {
            let _ = self.requests.detach(replaced, Unread::Stays, None);
        }
    }
}

pub(crate) fn buffer_attach(address: Address, size_bytes: i64) -> Result<()> {
    OF_PROCESS.attach(address, size_bytes)
}

pub(crate) fn buffer_detach(address: Out<Address>, size: CountOut) -> Result<()> {
    OF_PROCESS.detach(address, size)
}

pub(crate) fn buffer_flush() -> Result<()> {
    OF_PROCESS.flush()
}

pub(crate) fn buffer_iflush(out: Out<Handle>) -> Result<()> {
    OF_PROCESS.iflush(COMM_NULL, out)
}

pub(crate) fn comm_attach_buffer(comm: Ref<Comm>, address: Address, size_bytes: i64) -> Result<()> {
    comm.buffer().attach(address, size_bytes)
}

pub(crate) fn comm_detach_buffer(comm: Ref<Comm>, address: Out<Address>, size: CountOut) -> Result<()> {
    comm.buffer().detach(address, size)
}

pub(crate) fn comm_flush_buffer(comm: Ref<Comm>) -> Result<()> {
    comm.buffer().flush()
}

pub(crate) fn comm_iflush_buffer(comm: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    comm.buffer().iflush(comm.handle(), out)
}
