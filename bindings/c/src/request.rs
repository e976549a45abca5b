//! Statuses, and how a request's outcome reaches C.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use ringway::raw::{Completion, RequestId};
use ringway::{Error, NULL_RANK, Status};

use crate::arguments::{RINGWAY_NO_RANK, RINGWAY_NULL_RANK, output};
use crate::comm::{COMMS, Communicator};
use crate::error::ringway_code::RINGWAY_OK;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::memory::give;
use crate::probe::give_message;
use crate::request_handles::Issuer;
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

/// C's variable for the memory, the message or the communicator that a request makes.
pub(crate) struct Destination(NonNull<*mut c_void>);

// SAFETY: C's memory belongs to no thread.
unsafe impl Send for Destination {}

/// What is attached to a request that makes something for C.
struct Delivery {
    destination: Destination,
    /// A new message or communicator needs this, even if all others of its engine have been released by then.
    issuer: Arc<Issuer>,
}

impl Destination {
    /// Makes the variable null for now.
    ///
    /// # Safety
    /// Unless the pointer is null, the variable must be writable until its request has ended or been released.
    pub(crate) unsafe fn new<T>(name: &str, variable: *mut *mut T) -> Result<Destination> {
        // SAFETY: the caller vouches for the variable.
        output(name, unsafe { variable.cast::<MaybeUninit<*mut T>>().as_mut() })?;
        Ok(Destination(NonNull::new(variable.cast()).expect("it was checked")))
    }

    /// Attaches this to a request that has just been posted, and gives the request's handle.
    pub(crate) fn attach(self, comm: &Communicator, id: RequestId) -> Result<*mut ringway_request> {
        let delivery = Box::new(Delivery { destination: self, issuer: comm.issuer.clone() });
        comm.raw.requests().attach(id, delivery)?;
        Ok(comm.issuer.handle_with_product(id))
    }
}

impl Delivery {
    /// Gives C what the request has made. One that has failed has made nothing, and leaves the variable null.
    fn write(&self, completion: &mut Completion) -> Result<()> {
        let product = if let Some(array) = completion.take_array() {
            give(array.into_vec::<Unit>())
        } else if let Some(message) = completion.take_message() {
            give_message(message, &self.issuer)?.cast()
        } else if let Some(comm) = completion.take_comm() {
            COMMS.insert(Communicator::derived(comm, &self.issuer))?.cast()
        } else {
            return Ok(());
        };
        // SAFETY: the caller of `Destination::new` vouches for the variable until now.
        unsafe { self.destination.0.write(product) };
        Ok(())
    }
}

/// Gives C the outcome of a request that has been taken from its engine, and makes its handle null.
#[inline]
pub(crate) fn conclude(
    handle: &mut *mut ringway_request,
    mut completion: Completion,
    status: &mut ringway_status,
) -> Result<()> {
    *handle = null_mut();
    if let Some(attachment) = completion.take_attachment() {
        attachment.downcast::<Delivery>().expect("nothing else is attached").write(&mut completion)?;
    }
    report(completion.result(), status)
}

/// Starts a request by the exported function that `start` calls, and waits for it.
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
pub(crate) fn guard_with_status(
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
