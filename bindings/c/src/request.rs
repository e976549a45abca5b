//! Requests behind handles, and their statuses.
//!
//! A wait or a queue takes the engine's request out of the table. The handle stays, and can still cancel it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use ringway::{AnyBuffer, Canceller, Error, Message, NULL_RANK, Split, Status};

use crate::arguments::{RINGWAY_NO_RANK, RINGWAY_NULL_RANK, output};
use crate::comm::ringway_comm;
use crate::error::ringway_code::{RINGWAY_ERROR_HANDLE, RINGWAY_OK};
use crate::error::{Failure, Result, guard, ringway_code};
use crate::flight::{Ending, Flight};
use crate::handles::{Kind, Object, Table, issue};
use crate::memory::give;
use crate::probe::ringway_message;
use crate::transfer::Unit;
use crate::wait::ringway_wait;

/// An operation in flight. It advances whether or not anyone waits for it, and ends exactly once.
pub struct ringway_request;

/// How a request ended. A call that takes one always fills it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringway_status {
    /// The sender's rank. After an error, the peer that the error names, or RINGWAY_NO_RANK.
    pub source: c_int,
    /// RINGWAY_OK, or why it failed.
    pub error: ringway_code,
    /// The message's tag. It is 0 after any error but RINGWAY_ERROR_TRUNCATED.
    pub tag: u64,
    /// The message's length. It is 0 after any error but RINGWAY_ERROR_TRUNCATED.
    pub bytes: usize,
}

impl ringway_status {
    pub(crate) const BLANK: Self = Self { source: RINGWAY_NO_RANK, error: RINGWAY_OK, tag: 0, bytes: 0 };
}

impl Kind for ringway_request {
    const NAME: &'static str = "request";
    type Contents<'a> = &'a mut Pending;

    fn open(object: &mut Object) -> Option<&mut Pending> {
        if let Object::Request(pending) = object { Some(pending) } else { None }
    }
}

/// What a request's handle stands for.
pub(crate) struct Pending {
    whereabouts: Whereabouts,
    landing: Option<Landing>,
}

enum Whereabouts {
    Here(Flight),
    Lent(Canceller),
}

/// Where C wants the memory, the message or the communicator that a request yields.
pub(crate) struct Landing(NonNull<*mut c_void>);

// SAFETY: C's memory belongs to no thread.
unsafe impl Send for Landing {}

impl Landing {
    /// Makes the place null for now.
    ///
    /// # Safety
    /// Unless it is null, the place must be writable until its request has ended or been released.
    pub(crate) unsafe fn new<T>(name: &str, place: *mut *mut T) -> Result<Landing> {
        // SAFETY: the caller vouches for the place.
        output(name, unsafe { place.cast::<MaybeUninit<*mut T>>().as_mut() })?;
        Ok(Landing(NonNull::new(place.cast()).expect("it was checked")))
    }

    fn deliver(self, buffer: AnyBuffer) -> Result<()> {
        let yielded = match buffer.downcast::<Vec<Unit>>().map_err(AnyBuffer::downcast::<Split>) {
            Ok(data) => give(data),
            Err(Ok(split)) => {
                let comm = split.into_comm().expect("a split that succeeds makes a communicator");
                issue::<ringway_comm>(Object::Comm(comm, None))?.cast()
            }
            Err(Err(claim)) => {
                let message = claim.downcast::<Option<Message>>().ok().flatten();
                let message = message.expect("nothing else has a landing");
                issue::<ringway_message>(Object::Message(Box::new(message)))?.cast()
            }
        };
        // SAFETY: the caller of `new` vouches for the place until now.
        unsafe { self.0.write(yielded) };
        Ok(())
    }
}

impl Table {
    /// Takes a request out for a wait. It must be given back, or its handle retired.
    #[inline]
    pub(crate) fn lend(&mut self, handle: *mut ringway_request) -> Result<Flight> {
        let whereabouts = &mut self.get(handle)?.whereabouts;
        let Whereabouts::Here(request) = whereabouts else {
            return Err(Failure::new(RINGWAY_ERROR_HANDLE, "the request is held by a queue or another wait"));
        };
        let lent = Whereabouts::Lent(request.canceller());
        match std::mem::replace(whereabouts, lent) {
            Whereabouts::Here(request) => Ok(request),
            Whereabouts::Lent(_) => unreachable!("it was here"),
        }
    }

    pub(crate) fn give_back(&mut self, handle: *mut ringway_request, request: Flight) {
        // The canceller that this drops is not the last owner of anything, since the request lives.
        self.get(handle).ok().expect("a lent request keeps its handle").whereabouts =
            Whereabouts::Here(request);
    }

    /// Makes a lent request's handle stale.
    #[inline]
    pub(crate) fn retire(&mut self, handle: *mut ringway_request) -> Pending {
        match self.remove(handle) {
            Ok(Object::Request(pending)) => pending,
            _ => unreachable!("a lent request keeps its handle"),
        }
    }
}

impl Pending {
    pub(crate) fn canceller(&self) -> Canceller {
        match &self.whereabouts {
            Whereabouts::Here(request) => request.canceller(),
            Whereabouts::Lent(canceller) => canceller.clone(),
        }
    }

    /// Hands an outcome to C.
    #[inline]
    pub(crate) fn conclude(self, ending: Ending, status: &mut ringway_status) -> Result<()> {
        match (ending, self.landing) {
            (Ok((arrived, Some(buffer))), Some(landing)) => {
                landing.deliver(buffer)?;
                report(Ok(arrived), status)
            }
            (ending, _) => report(ending.map(|(arrived, _)| arrived), status),
        }
    }
}

/// Gives a new request a handle, unless the engine refused it.
#[inline]
pub(crate) fn post(
    request: impl Into<Flight>,
    landing: Option<Landing>,
    handle: &mut *mut ringway_request,
) -> Result<()> {
    let request = request.into();
    if let Some(refusal) = request.refusal() {
        return Err(refusal.clone().into());
    }
    *handle = issue(Object::Request(Pending { whereabouts: Whereabouts::Here(request), landing }))?;
    Ok(())
}

/// The blocking form of the exported function that `start` calls.
pub(crate) fn blocking(
    status: Option<&mut MaybeUninit<ringway_status>>,
    start: impl FnOnce(Option<&mut MaybeUninit<*mut ringway_request>>) -> ringway_code,
) -> ringway_code {
    let mut request = MaybeUninit::new(null_mut());
    let error = start(Some(&mut request));
    if error == RINGWAY_OK {
        // SAFETY: it was initialised above, and is only ever given handles.
        return ringway_wait(Some(unsafe { request.assume_init_mut() }), status);
    }
    if let Some(status) = status {
        status.write(ringway_status { error, ..ringway_status::BLANK });
    }
    error
}

/// [`guard`] for a function with a status. `body` gets a blank one, and any failure is noted in it.
#[inline]
pub(crate) fn blank(
    status: Option<&mut MaybeUninit<ringway_status>>,
    body: impl FnOnce(&mut ringway_status) -> Result<()>,
) -> ringway_code {
    let mut unwanted = MaybeUninit::uninit();
    let status = status.unwrap_or(&mut unwanted).write(ringway_status::BLANK);
    status.error = guard(|| body(status).inspect_err(|failure| status.source = failure.rank));
    status.error
}

/// Describes a result in a status that is blank.
#[inline]
pub(crate) fn report(result: Result<Status, Error>, status: &mut ringway_status) -> Result<()> {
    match result {
        Ok(Status { source, tag, bytes, .. }) => {
            let source = if source == NULL_RANK { RINGWAY_NULL_RANK } else { source as c_int };
            (status.source, status.tag, status.bytes) = (source, tag, bytes as usize);
            Ok(())
        }
        Err(error) => {
            if let Error::Truncated { tag, length, .. } = error {
                (status.tag, status.bytes) = (tag, length as usize);
            }
            let failure = Failure::from(error);
            (status.source, status.error) = (failure.rank, failure.code);
            Err(failure)
        }
    }
}
