//! Probes, plain and matched.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, PoisonError};

use ringway::raw::Message;

use crate::arguments::{buffer, output, pattern, required};
use crate::comm::{COMMS, ringway_comm};
use crate::error::{Result, guard, ringway_code};
use crate::handles::{Kind, Table};
use crate::request::{Destination, blocking, guard_with_status, report, ringway_request, ringway_status};
use crate::request_handles::Issuer;

static MESSAGES: Table<ringway_message, Claimed> = Table::new(Kind::Message);

/// A message that a claim has taken out of matching, so that no other thread can receive it.
pub struct ringway_message;

/// Waits for a message that a receive with these arguments would take, and leaves it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_probe(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    blocking(status, |request| ringway_iprobe(comm, source, tag, request))
}

/// Starts a ringway_probe(), as a request. The counterpart of MPI_Iprobe is ringway_try_probe().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_iprobe(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        let (request, comm, (source, tag)) =
            (output("request", request)?, COMMS.get(comm)?, pattern(source, tag)?);
        // SAFETY: a probe uses none of C's memory.
        *request = comm.issuer.handle(unsafe { comm.raw.iprobe(source, tag)? });
        Ok(())
    })
}

/// Probes without waiting, and polls the connections once if no such message is known. If one has been sent,
/// repeated calls will find it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_try_probe(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    found: Option<&mut MaybeUninit<bool>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    guard_with_status(status, |status| {
        let found = required("found", found)?.write(false);
        let (comm, (source, tag)) = (COMMS.get(comm)?, pattern(source, tag)?);
        let Some(seen) = comm.raw.try_probe(source, tag)? else { return Ok(()) };
        *found = true;
        report(Ok(seen), status)
    })
}

/// A matched probe: waits for a message, and reserves it for the caller.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_claim(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    message: Option<&mut MaybeUninit<*mut ringway_message>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    let message = message.map_or(std::ptr::null_mut(), |message| message.as_mut_ptr());
    // SAFETY: `message` outlives the wait.
    blocking(status, |request| unsafe { ringway_iclaim(comm, source, tag, message, request) })
}

/// Starts a ringway_claim(). The call that ends the request writes `*message`, which must live until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_iclaim(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    message: *mut *mut ringway_message,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (request, message) =
            (output("request", request), unsafe { Destination::new("message", message) });
        let (request, message, comm, (source, tag)) =
            (request?, message?, COMMS.get(comm)?, pattern(source, tag)?);
        // SAFETY: a claim uses none of C's memory.
        *request = message.attach(&comm, unsafe { comm.raw.iclaim(source, tag)? })?;
        Ok(())
    })
}

/// Claims a message if one is there, and otherwise succeeds with a null `*message`. It never waits for a
/// peer's application, but may take a round trip.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_try_claim(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    message: Option<&mut MaybeUninit<*mut ringway_message>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    guard_with_status(status, |status| {
        let (message, comm, (source, tag)) =
            (output("message", message)?, COMMS.get(comm)?, pattern(source, tag)?);
        let Some(claimed) = comm.raw.try_claim(source, tag)? else { return Ok(()) };
        let seen = claimed.status();
        *message = give_message(claimed, &comm.issuer)?;
        report(Ok(seen), status)
    })
}

/// Receives a claimed message, and releases its handle unless an argument is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_message_recv(
    message: *mut ringway_message,
    data: *mut c_void,
    bytes: usize,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(status, |request| unsafe { ringway_message_irecv(message, data, bytes, request) })
}

/// Starts a ringway_message_recv().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_message_irecv(
    message: *mut ringway_message,
    data: *mut c_void,
    bytes: usize,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        let (request, data) = (output("request", request)?, buffer("data", data, bytes)?);
        let claimed = MESSAGES.remove(message)?;
        let message = claimed.message.lock().unwrap_or_else(PoisonError::into_inner).take();
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { message.expect("a handle is removed only once").irecv(data)? };
        *request = claimed.issuer.handle(id);
        Ok(())
    })
}

/// Discards a claimed message. Its send succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_message_free(message: *mut ringway_message) -> ringway_code {
    guard(|| MESSAGES.remove(message).map(drop))
}

/// What a message's handle stands for.
struct Claimed {
    /// Receiving takes it out.
    message: Mutex<Option<Message>>,
    issuer: Arc<Issuer>,
}

pub(crate) fn give_message(message: Message, issuer: &Arc<Issuer>) -> Result<*mut ringway_message> {
    MESSAGES.insert(Claimed { message: Mutex::new(Some(message)), issuer: issuer.clone() })
}
