//! Sends and receives.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ringway::{Comm, Error, NULL_RANK, Request};

use crate::arguments::{address, output, pattern};
use crate::comm::{find, ringway_comm};
use crate::error::{guard, ringway_code};
use crate::memory::Foreign;
use crate::request::{Landing, blank, blocking, post, report, ringway_request, ringway_status};

/// What a receive that allocates is made of. Its alignment is that of `malloc`.
pub(crate) type Unit = u128;

/// Sends, and returns once the kernel has the bytes. That may or may not wait for the receiver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_send(
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
) -> ringway_code {
    guard(|| {
        let (comm, (dest, tag)) = (find(comm)?, address(dest, tag)?);
        // SAFETY: the caller vouches for the memory.
        comm.send_from(dest, tag, &unsafe { Foreign::new("data", data, bytes)? })?;
        Ok(())
    })
}

/// Starts a ringway_send(). Starting a request never blocks, and the request advances with no further call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_isend(
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe { start_send(Comm::isend, comm, dest, tag, data, bytes, request) }
}

/// Sends, and returns once a receive has matched the message and the kernel has the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_ssend(
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_issend(comm, dest, tag, data, bytes, request) })
}

/// Starts a ringway_ssend().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_issend(
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe { start_send(Comm::issend, comm, dest, tag, data, bytes, request) }
}

/// Waits for a message of at most `bytes`, and puts it at the start of `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_recv(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    data: *mut c_void,
    bytes: usize,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    blank(status, |status| {
        let (comm, (source, tag)) = (find(comm)?, pattern(source, tag)?);
        // SAFETY: the caller vouches for the memory.
        report(comm.recv_into(source, tag, &mut unsafe { Foreign::new("data", data, bytes)? }), status)
    })
}

/// Starts a ringway_recv(). Several receives may name the same memory, whose bytes then come from any of
/// them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_irecv(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    data: *mut c_void,
    bytes: usize,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        let (request, comm, (source, tag)) =
            (output("request", request)?, find(comm)?, pattern(source, tag)?);
        // SAFETY: the caller vouches for the memory.
        post(comm.irecv(source, tag, unsafe { Foreign::new("data", data, bytes)? }), None, request)
    })
}

/// Waits for a message, and allocates to fit it. `*data` is aligned to 16 bytes, or null if the message is
/// empty. Release it with ringway_free().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_recv_alloc(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    data: Option<&mut MaybeUninit<*mut c_void>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    let data = data.map_or(std::ptr::null_mut(), |data| data.as_mut_ptr());
    // SAFETY: `data` outlives the wait.
    blocking(status, |request| unsafe { ringway_irecv_alloc(comm, source, tag, data, request) })
}

/// Starts a ringway_recv_alloc(). The call that ends the request writes `*data`, which must live until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_irecv_alloc(
    comm: *mut ringway_comm,
    source: c_int,
    tag: u64,
    data: *mut *mut c_void,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (request, landing) = (output("request", request), unsafe { Landing::new("data", data) });
        let (request, landing, comm, (source, tag)) =
            (request?, landing?, find(comm)?, pattern(source, tag)?);
        post(comm.irecv_vec::<Unit>(source, tag).erase(), Some(landing), request)
    })
}

/// Sends and receives at once, so that a ring of such calls cannot deadlock. The status is that of the
/// message received. If the send fails, a receive that is still unmatched is withdrawn.
///
/// The buffers may overlap, as in MPI_Sendrecv_replace. The outgoing one is then copied first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_sendrecv(
    comm: *mut ringway_comm,
    dest: c_int,
    send_tag: u64,
    outgoing: *const c_void,
    outgoing_bytes: usize,
    source: c_int,
    recv_tag: u64,
    incoming: *mut c_void,
    incoming_bytes: usize,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    blank(status, |status| {
        let (comm, (dest, send_tag)) = (find(comm)?, address(dest, send_tag)?);
        let (source, recv_tag) = pattern(source, recv_tag)?;
        // SAFETY: the caller vouches for both buffers, and both requests end before this returns.
        let (outgoing, incoming) = unsafe {
            (
                Foreign::new("outgoing", outgoing, outgoing_bytes)?,
                Foreign::new("incoming", incoming, incoming_bytes)?,
            )
        };
        // A wrong `dest` must be found before the receive can take a message.
        if dest >= comm.size() && dest != NULL_RANK {
            return report(comm.send_from(dest, send_tag, &outgoing), status);
        }
        let copy = outgoing.copy_if_overlapping(&incoming)?;
        let outgoing = match &copy {
            // SAFETY: the copy outlives the send.
            Some(copy) => unsafe { Foreign::new("outgoing", copy.as_ptr().cast(), copy.len())? },
            None => outgoing,
        };
        let receive = comm.irecv(source, recv_tag, incoming);
        if let Some(refusal) = receive.refusal() {
            return Err(refusal.clone().into());
        }
        let sent = comm.send_from(dest, send_tag, &outgoing).inspect_err(|_| receive.cancel());
        let received = receive.wait().map(|done| done.status).map_err(Error::from);
        report(sent.and(received), status)
    })
}

/// # Safety
/// As for [`Foreign::new`].
#[inline]
unsafe fn start_send(
    start: impl FnOnce(&Comm, usize, u64, Foreign) -> Request<Foreign>,
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        let (request, comm, (dest, tag)) = (output("request", request)?, find(comm)?, address(dest, tag)?);
        // SAFETY: the caller vouches for the memory.
        post(start(&comm, dest, tag, unsafe { Foreign::new("data", data, bytes)? }), None, request)
    })
}
