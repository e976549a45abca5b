//! Ending requests: waiting, testing, cancelling and letting go.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use ringway::raw::{self, IdError, RequestId, Requests};

use crate::arguments::{RINGWAY_FOREVER, array, required, timeout};
use crate::error::ringway_code::RINGWAY_ERROR_EMPTY;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::request::{conclude, guard_with_status, ringway_request, ringway_status};
use crate::request_handles::{Engines, unread};

/// Waits for a request to end, and returns how it ended. A request that has ended is released, and `*request`
/// is made null, here and in the other waits. A wait sleeps, and signals do not interrupt it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_wait(
    request: Option<&mut *mut ringway_request>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    ringway_wait_timeout(request, RINGWAY_FOREVER, status)
}

/// Like ringway_wait(), but gives RINGWAY_ERROR_TIMEOUT once the time is up. The request is then still in
/// flight.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_wait_timeout(
    request: Option<&mut *mut ringway_request>,
    timeout_ns: i64,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    guard_with_status(status, |status| {
        let handle = required("request", request)?;
        let completion =
            with_request(*handle, |requests, id| requests.wait_timeout(id, timeout(timeout_ns)))?;
        conclude(handle, completion.ok_or_else(Failure::timeout)?, status)
    })
}

/// If the request has ended, sets `*done` and does what ringway_wait() does. Otherwise it clears `*done` and
/// succeeds. It polls the connections once, so a loop on it sees a message about as soon as a wait does. No
/// request needs this call in order to advance.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_test(
    request: Option<&mut *mut ringway_request>,
    done: Option<&mut MaybeUninit<bool>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    guard_with_status(status, |status| {
        let (done, handle) = (required("done", done)?.write(false), required("request", request)?);
        let Some(completion) = with_request(*handle, Requests::test)? else { return Ok(()) };
        *done = true;
        conclude(handle, completion, status)
    })
}

/// Waits for every request, skipping null entries, and returns the first failure in the array. One failure
/// does not affect the rest. `statuses` is null, or has `count` entries.
///
/// If a handle is wrong, nothing is waited for and no status is written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_wait_all(
    count: usize,
    requests: *mut *mut ringway_request,
    statuses: *mut MaybeUninit<ringway_status>,
) -> ringway_code {
    guard(|| {
        let wanted = if statuses.is_null() { 0 } else { count };
        // SAFETY: the caller vouches for both arrays.
        let (handles, statuses) =
            unsafe { (array("requests", requests, count)?, array("statuses", statuses, wanted)?) };
        let completions = raw::wait_all(&find_all(&Engines::now(), handles)?)?;
        let (mut completions, mut result) = (completions.into_iter(), Ok(()));
        for (index, handle) in handles.iter_mut().enumerate() {
            let mut status = ringway_status::BLANK;
            if !handle.is_null() {
                let completion = completions.next().expect("each request has a completion");
                result = result.and(conclude(handle, completion, &mut status));
            }
            if let Some(place) = statuses.get_mut(index) {
                place.write(status);
            }
        }
        result
    })
}

/// Waits for one request, skipping null entries, and returns how it ended. It takes the one that ended first,
/// so none is starved. `*index` is its place, or SIZE_MAX if none ended: RINGWAY_ERROR_TIMEOUT, or
/// RINGWAY_ERROR_EMPTY if all are null. The cost grows with `count`: for hundreds, use a queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_wait_any(
    count: usize,
    requests: *mut *mut ringway_request,
    timeout_ns: i64,
    index: Option<&mut MaybeUninit<usize>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    guard_with_status(status, |status| {
        let index = required("index", index)?.write(usize::MAX);
        // SAFETY: the caller vouches for the array.
        let handles = unsafe { array("requests", requests, count)? };
        let engines = Engines::now();
        let requests = find_all(&engines, handles)?;
        if requests.is_empty() {
            return Err(Failure::new(RINGWAY_ERROR_EMPTY, "every entry of the array is null"));
        }
        let first = raw::take_any(&requests, timeout(timeout_ns))?;
        let (place, completion) = first.ok_or_else(Failure::timeout)?;
        let mut indices = (0..count).filter(|&index| !handles[index].is_null());
        *index = indices.nth(place).expect("each request has a handle");
        conclude(&mut handles[*index], completion, status)
    })
}

/// Tries to end a request early, even while a queue holds it or another thread waits for it. The request is
/// still to be waited for, and ends with RINGWAY_ERROR_CANCELLED if the cancel won.
///
/// It wins for a receive that is unmatched, and for a send that has not left. It never wins for a collective.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_cancel(request: *mut ringway_request) -> ringway_code {
    guard(|| with_request(request, Requests::cancel))
}

/// Releases a request without waiting, and makes `*request` null. An unmatched receive is withdrawn. Anything
/// else carries on, so its buffer must live until a peer's reply shows that it has ended, or until
/// ringway_close().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_free(request: Option<&mut *mut ringway_request>) -> ringway_code {
    guard(|| {
        let handle = required("request", request)?;
        with_request(*handle, |requests, id| requests.detach(id, unread(*handle), None))?;
        *handle = null_mut();
        Ok(())
    })
}

/// Makes a call on the request that a handle names.
#[inline]
pub(crate) fn with_request<T>(
    handle: *mut ringway_request,
    call: impl FnOnce(&Requests, RequestId) -> Result<T, IdError>,
) -> Result<T> {
    let engines = Engines::now();
    let (requests, id) = engines.find(handle)?;
    Ok(call(requests, id)?)
}

/// The requests of the handles that are not null.
#[inline]
fn find_all<'a>(
    engines: &'a Engines,
    handles: &[*mut ringway_request],
) -> Result<Vec<(&'a Requests, RequestId)>> {
    let mut requests = Vec::with_capacity(handles.len());
    for &handle in handles.iter().filter(|handle| !handle.is_null()) {
        requests.push(engines.find(handle)?);
    }
    Ok(requests)
}
