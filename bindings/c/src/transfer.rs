//! Sends and receives.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ringway::NULL_RANK;
use ringway::raw::SendMode;

use crate::arguments::{address, buffer, output, pattern};
use crate::comm::{COMMS, ringway_comm};
use crate::error::ringway_code::RINGWAY_ERROR_SYSTEM;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::request::{Destination, blocking, guard_with_status, report, ringway_request, ringway_status};

/// The element of the memory that a receive allocates. Its alignment is that of `malloc`.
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
    // SAFETY: the caller vouches for the memory.
    unsafe { send(SendMode::Standard, comm, dest, tag, data, bytes) }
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
    unsafe { start_send(SendMode::Standard, comm, dest, tag, data, bytes, request) }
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
    unsafe { send(SendMode::Synchronous, comm, dest, tag, data, bytes) }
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
    unsafe { start_send(SendMode::Synchronous, comm, dest, tag, data, bytes, request) }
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
    guard_with_status(status, |status| {
        let (comm, (source, tag)) = (COMMS.get(comm)?, pattern(source, tag)?);
        // SAFETY: the caller vouches for the memory.
        report(unsafe { comm.raw.recv(source, tag, buffer("data", data, bytes)?) }, status)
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
            (output("request", request)?, COMMS.get(comm)?, pattern(source, tag)?);
        // SAFETY: the caller vouches for the memory.
        *request = comm.issuer.handle(unsafe { comm.raw.irecv(source, tag, buffer("data", data, bytes)?)? });
        Ok(())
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
        let (request, data) = (output("request", request), unsafe { Destination::new("data", data) });
        let (request, data, comm, (source, tag)) = (request?, data?, COMMS.get(comm)?, pattern(source, tag)?);
        // SAFETY: the receive uses none of C's memory.
        *request =
            data.attach(&comm, unsafe { comm.raw.irecv_to_fit(source, tag, Layout::new::<Unit>())? })?;
        Ok(())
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
    guard_with_status(status, |status| {
        let (comm, (dest, send_tag)) = (COMMS.get(comm)?, address(dest, send_tag)?);
        let (source, recv_tag) = pattern(source, recv_tag)?;
        let outgoing = buffer("outgoing", outgoing, outgoing_bytes)?;
        let incoming = buffer("incoming", incoming, incoming_bytes)?;
        let (comm, requests) = (&comm.raw, comm.raw.requests());
        // SAFETY: the caller vouches for `outgoing`, and its copy outlives the send.
        let send = |memory| unsafe { comm.send(dest, send_tag, memory, SendMode::Standard) };
        // The engine must refuse a wrong `dest` before the receive can take a message.
        if dest >= comm.size() && dest != NULL_RANK {
            return report(send(outgoing.cast_const()), status);
        }
        // SAFETY: the caller vouches for `outgoing`.
        let copy = unsafe { copy_if_overlapping(outgoing, incoming)? };
        // SAFETY: the caller vouches for `incoming`, and the receive ends before this returns.
        let receive = unsafe { comm.irecv(source, recv_tag, incoming)? };
        let sent = send(copy.as_deref().map_or(outgoing, |copy| std::ptr::from_ref(copy) as *const [u8]));
        if sent.is_err() {
            requests.cancel(receive)?;
        }
        report(sent.and(requests.wait(receive)?.result()), status)
    })
}

/// # Safety
/// The memory must be readable during the call.
#[inline]
unsafe fn send(
    mode: SendMode,
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
) -> ringway_code {
    guard(|| {
        let (comm, (dest, tag)) = (COMMS.get(comm)?, address(dest, tag)?);
        // SAFETY: the caller vouches for the memory.
        unsafe { comm.raw.send(dest, tag, buffer("data", data, bytes)?, mode)? };
        Ok(())
    })
}

/// # Safety
/// The memory must be readable until the request has ended.
#[inline]
unsafe fn start_send(
    mode: SendMode,
    comm: *mut ringway_comm,
    dest: c_int,
    tag: u64,
    data: *const c_void,
    bytes: usize,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        let (request, comm, (dest, tag)) =
            (output("request", request)?, COMMS.get(comm)?, address(dest, tag)?);
        // SAFETY: the caller vouches for the memory.
        *request =
            comm.issuer.handle(unsafe { comm.raw.isend(dest, tag, buffer("data", data, bytes)?, mode)? });
        Ok(())
    })
}

/// A copy of `outgoing`, if a write to `incoming` could change it.
///
/// # Safety
/// `outgoing` must be readable.
unsafe fn copy_if_overlapping(
    outgoing: *const [u8],
    incoming: *const [u8],
) -> Result<Option<Vec<MaybeUninit<u8>>>> {
    let [one, other] = [outgoing, incoming].map(|memory| memory.addr()..memory.addr() + memory.len());
    if one.start.max(other.start) >= one.end.min(other.end) {
        return Ok(None);
    }
    let mut copy = Vec::new();
    copy.try_reserve_exact(outgoing.len()).map_err(|_| {
        let message =
            format!("cannot allocate {} bytes to copy a buffer that overlaps another", outgoing.len());
        Failure::new(RINGWAY_ERROR_SYSTEM, message)
    })?;
    // SAFETY: the caller vouches for the memory, and any bytes are valid as `MaybeUninit`.
    copy.extend_from_slice(unsafe { std::slice::from_raw_parts(outgoing.cast(), outgoing.len()) });
    Ok(Some(copy))
}
