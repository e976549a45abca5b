//! Requests. An active one stands for one of the engine's, and most are no more than that.

pub(crate) mod completion;
pub(crate) mod generalized;
pub(crate) mod orphans;
mod table;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use ringway::raw::RequestId;

use self::generalized::Generalized;
use crate::abi::REQUEST_NULL;
use crate::arguments::{ListOut, Out, count};
use crate::comm::Comm;
use crate::errors::Result;
use crate::handles::{Handle, Held};
use crate::job::Job;
use crate::lock;
use crate::plan::{Plan, Started, Work};
use crate::status::Ended;

/// A place in the table. The application orders its own uses of one request, so its fields need no ordering.
#[derive(Default)]
pub(crate) struct Request {
    /// 0 while the place is free.
    handle: AtomicU32,
    /// The handle that it has or last had.
    latest: AtomicU32,
    /// 0 unless it is active.
    id: AtomicU64,
    /// Whose error handler it has.
    comm: AtomicU32,
    has_details: AtomicBool,
    details: Mutex<Details>,
}

#[derive(Clone, Default)]
struct Details {
    persistent: Option<Arc<Plan>>,
    work: Option<Work>,
    generalized: Option<Arc<Generalized>>,
    /// Its communicator, if the application may have freed that.
    kept_comm: Option<Held<Comm>>,
}

impl Request {
    /// Gives the application a request, unless `fill` fails.
    #[inline(always)]
    pub(crate) fn make(
        comm: Handle,
        out: Out<Handle>,
        fill: impl FnOnce(&Request) -> Result<()>,
    ) -> Result<()> {
        let request = table::take()?;
        if let Err(error) = fill(request) {
            table::give_back(request);
            return Err(error);
        }
        let handle = Handle::new(request.latest.load(Relaxed)).successor();
        request.latest.store(handle.bits(), Relaxed);
        request.comm.store(comm.bits(), Relaxed);
        request.handle.store(handle.bits(), Relaxed);
        out.set(handle);
        Ok(())
    }

    /// The same, for what `post` gives to the engine.
    #[inline(always)]
    pub(crate) fn plain(
        comm: Handle,
        out: Out<Handle>,
        post: impl FnOnce() -> ringway::Result<RequestId>,
    ) -> Result<()> {
        Request::make(
            comm,
            out,
            #[inline(always)]
            |request| {
                request.id.store(post()?.to_bits(), Release);
                Ok(())
            },
        )
    }

    #[inline(always)]
    pub(crate) fn activate(&self, Started { id, work }: Started) {
        self.id.store(id.to_bits(), Release);
        if work.is_some() {
            self.change_details(|details| details.work = work);
        }
    }

    pub(crate) fn make_persistent(&self, plan: Arc<Plan>) {
        self.change_details(|details| details.persistent = Some(plan));
    }

    /// Has its errors reach this communicator's handler, even if the application frees that.
    pub(crate) fn keep_comm(&self, comm: Held<Comm>) {
        // The one before is dropped with the lock free.
        let mut kept = Some(comm);
        self.change_details(|details| std::mem::swap(&mut details.kept_comm, &mut kept));
    }

    #[inline(always)]
    pub(crate) fn get(handle: Handle) -> Result<&'static Request> {
        let found =
            table::get(handle.index()).filter(|request| request.handle() == handle && handle.bits() != 0);
        found.ok_or_else(|| match handle {
            REQUEST_NULL => error!(ERR_REQUEST, "the request is the null handle"),
            _ => error!(ERR_REQUEST, "{handle} is no request, or one that has been completed or freed"),
        })
    }

    /// `None` for the null handle, and for a persistent request that is inactive.
    #[inline(always)]
    fn active(handle: Handle) -> Result<Option<(&'static Request, RequestId)>> {
        if handle == REQUEST_NULL {
            return Ok(None);
        }
        Request::get(handle).map(|request| Some((request, request.id()?)))
    }

    #[inline(always)]
    fn handle(&self) -> Handle {
        Handle::new(self.handle.load(Relaxed))
    }

    fn comm(&self) -> Handle {
        Handle::new(self.comm.load(Relaxed))
    }

    #[inline(always)]
    fn id(&self) -> Option<RequestId> {
        let bits = self.id.load(Acquire);
        // SAFETY: the library has posted it through the raw interface.
        (bits != 0).then(|| unsafe { RequestId::from_bits(bits) })
    }

    fn details(&self) -> Details {
        if self.has_details.load(Relaxed) { lock(&self.details).clone() } else { Details::default() }
    }

    fn change_details(&self, change: impl FnOnce(&mut Details)) {
        self.has_details.store(true, Relaxed);
        change(&mut lock(&self.details));
    }

    /// How it has ended, given how the engine's request has.
    fn ended(&self, result: ringway::Result<ringway::Status>) -> Ended {
        let details = self.details();
        let Ended { outcome, error } = match &details {
            Details { work: Some(work), .. } => work.ended(result),
            Details { generalized: Some(generalized), .. } => generalized.query(),
            _ => result.into(),
        };
        Ended { outcome, error: error.map(|error| error.on(self.comm()).keeping(details.kept_comm)) }
    }

    /// The same once the engine's request has been taken. It then becomes inactive, or is freed.
    #[inline(always)]
    fn conclude(&'static self, handle: Out<Handle>, result: ringway::Result<ringway::Status>) -> Ended {
        match result {
            Ok(status) if !self.has_details.load(Relaxed) => {
                self.vacate();
                handle.set(REQUEST_NULL);
                Ended { outcome: status.into(), error: None }
            }
            result => self.conclude_slowly(handle, result),
        }
    }

    #[inline(never)]
    fn conclude_slowly(
        &'static self,
        handle: Out<Handle>,
        result: ringway::Result<ringway::Status>,
    ) -> Ended {
        let mut ended = self.ended(result);
        if lock(&self.details).persistent.is_some() {
            self.id.store(0, Relaxed);
            let work = lock(&self.details).work.take();
            drop(work);
        } else {
            ended.error = ended.error.or(self.release().err());
            handle.set(REQUEST_NULL);
        }
        ended
    }

    /// Frees it, which calls a generalized request's function for that.
    fn release(&'static self) -> Result<()> {
        let details = std::mem::take(&mut *lock(&self.details));
        self.has_details.store(false, Relaxed);
        self.vacate();
        details.generalized.map_or(Ok(()), |generalized| generalized.free())
    }

    #[inline(always)]
    fn vacate(&'static self) {
        self.id.store(0, Relaxed);
        self.handle.store(0, Relaxed);
        table::give_back(self);
    }
}

/// Has the requests of a communicator that is being freed keep it, so that their errors still reach its handler.
pub(crate) fn keep_for_errors(comm: &Held<Comm>) {
    for request in
        table::all().filter(|request| request.comm() == comm.handle() && request.handle().bits() != 0)
    {
        request.keep_comm(comm.clone());
    }
}

pub(crate) fn start(handle: Out<Handle>) -> Result<()> {
    let request = Request::get(handle.get())?;
    let plan = lock(&request.details).persistent.clone();
    let started = match (plan, request.id()) {
        (Some(plan), None) => Started::new(plan),
        (Some(_), Some(_)) => Err(error!(ERR_REQUEST, "the request is active already")),
        (None, _) => Err(error!(ERR_REQUEST, "the request is not persistent")),
    };
    started.map(|started| request.activate(started)).map_err(|error| error.on(request.comm()))
}

pub(crate) fn startall(len: i32, handles: ListOut<Handle>) -> Result<()> {
    handles.first(count(len)?)?.iter().try_for_each(start)
}

pub(crate) fn cancel(handle: Out<Handle>) -> Result<()> {
    let handle = handle.get();
    let request = Request::get(handle)?;
    match (request.details(), request.id()) {
        // Another thread has completed it meanwhile, and the place may be another request's.
        _ if request.handle() != handle => {}
        (Details { generalized: Some(generalized), .. }, _) => return generalized.cancel(),
        (Details { work: Some(work), .. }, Some(id)) => {
            if let Some(next) = work.cancel(id) {
                // This fails if another thread has completed it by now.
                let _ = request.id.compare_exchange(id.to_bits(), next.to_bits(), Release, Relaxed);
            }
        }
        (_, Some(id)) => _ = Job::get()?.requests().cancel(id),
        (_, None) => {}
    }
    Ok(())
}

pub(crate) fn request_free(handle: Out<Handle>) -> Result<()> {
    let request = Request::get(handle.get())?;
    if let Some(id) = request.id() {
        orphans::adopt(Job::get()?.requests(), id)?;
    }
    handle.set(REQUEST_NULL);
    // The application still needs the handle of a generalized request, to complete it.
    if request.details().generalized.is_none_or(|generalized| generalized.let_go()) {
        request.release()
    } else {
        Ok(())
    }
}
