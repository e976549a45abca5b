//! Requests that the application completes itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::Request;
use crate::abi::{COMM_NULL, Status};
use crate::arguments::{Address, Out};
use crate::callbacks::RequestCallbacks;
use crate::errors::Result;
use crate::handles::Handle;
use crate::job::Job;
use crate::plan::Started;
use crate::status::{Ended, Outcome};

const COMPLETE: u8 = 1;
const FREED: u8 = 2;

pub(super) struct Generalized {
    callbacks: RequestCallbacks,
    /// Which of those two have happened. Whoever sets the second releases the request.
    events: AtomicU8,
}

impl Generalized {
    pub(super) fn query(&self) -> Ended {
        let mut status = std::cell::Cell::new(Status::default());
        Outcome::EMPTY.write(&status);
        let error = self.callbacks.query(status.get_mut()).err();
        Ended { outcome: status.get().into(), error }
    }

    pub(super) fn free(&self) -> Result<()> {
        self.callbacks.free()
    }

    pub(super) fn cancel(&self) -> Result<()> {
        self.callbacks.cancel(self.events.load(Ordering::Acquire) & COMPLETE != 0)
    }

    /// The application has freed it. Gives whether it is complete.
    pub(super) fn let_go(&self) -> bool {
        self.events.fetch_or(FREED, Ordering::AcqRel) == COMPLETE
    }

    fn of(request: &Request) -> Result<Arc<Generalized>> {
        request.details().generalized.ok_or_else(|| error!(ERR_REQUEST, "it is not a generalized request"))
    }
}

pub(crate) fn grequest_start(
    query: Address,
    free: Address,
    cancel: Address,
    state: Address,
    out: Out<Handle>,
) -> Result<()> {
    let generalized =
        Generalized { callbacks: RequestCallbacks::new([query, free, cancel], state), events: 0.into() };
    Request::make(COMM_NULL, out, |request| {
        // SAFETY: the id is given only to this engine.
        request.activate(Started { id: unsafe { Job::get()?.root().begin_custom()? }, work: None });
        request.change_details(|details| details.generalized = Some(Arc::new(generalized)));
        Ok(())
    })
}

pub(crate) fn grequest_complete(handle: Handle) -> Result<()> {
    let request = Request::get(handle)?;
    let (generalized, id) = (Generalized::of(request)?, request.id());
    let earlier = generalized.events.fetch_or(COMPLETE, Ordering::AcqRel);
    ensure!(earlier & COMPLETE == 0, ERR_REQUEST, "the request is complete already");
    Job::get()?.requests().end_custom(id.expect("it is active until it is complete"))?;
    if earlier == FREED { request.release() } else { Ok(()) }
}

#[cfg(mpich)]
pub(crate) fn mpii_grequest_set_lang_f77(handle: Handle) -> Result<()> {
    Generalized::of(Request::get(handle)?).map(|generalized| generalized.callbacks.mark_fortran())
}
