//! Probes, plain and matched.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::arguments::{output, pattern, required};
use crate::comm::{find, ringway_comm};
use crate::error::{guard, ringway_code};
use crate::handles::{Kind, Object, issue, revoke};
use crate::memory::Foreign;
use crate::request::{Landing, blank, blocking, post, report, ringway_request, ringway_status};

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
            (output("request", request)?, find(comm)?, pattern(source, tag)?);
        post(comm.iprobe(source, tag).erase(), None, request)
    })
}

/// Probes without waiting. If a message has been sent, repeated calls will find it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_try_probe(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    found: Option<&mut MaybeUninit<bool>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    blank(status, |status| {
        let found = required("found", found)?.write(false);
        let (comm, (source, tag)) = (find(comm)?, pattern(source, tag)?);
        let Some(seen) = comm.try_probe(source, tag)? else { return Ok(()) };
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
        let (request, landing) = (output("request", request), unsafe { Landing::new("message", message) });
        let (request, landing, comm, (source, tag)) =
            (request?, landing?, find(comm)?, pattern(source, tag)?);
        post(comm.iclaim(source, tag).erase(), Some(landing), request)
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
    blank(status, |status| {
        let (message, comm, (source, tag)) =
            (output("message", message)?, find(comm)?, pattern(source, tag)?);
        let Some(claimed) = comm.try_claim(source, tag)? else { return Ok(()) };
        let seen = claimed.status();
        *message = issue(Object::Message(Box::new(claimed)))?;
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
        // SAFETY: the caller vouches for the memory.
        let (request, data) = (output("request", request)?, unsafe { Foreign::new("data", data, bytes)? });
        let Object::Message(message) = revoke(message)? else { unreachable!("the kind was checked") };
        post(message.irecv(data), None, request)
    })
}

/// Discards a claimed message. Its send succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_message_free(message: *mut ringway_message) -> ringway_code {
    guard(|| revoke(message).map(drop))
}

impl Kind for ringway_message {
    const NAME: &'static str = "message";
    type Contents<'a> = ();

    fn open(object: &mut Object) -> Option<()> {
        matches!(object, Object::Message(_)).then_some(())
    }
}
