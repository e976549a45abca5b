//! Ending requests: waiting, testing, cancelling and letting go.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use crate::arguments::{RINGWAY_FOREVER, array, required, timeout};
use crate::error::ringway_code::RINGWAY_ERROR_EMPTY;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::flight::{Ending, Flight, ending};
use crate::handles::table;
use crate::request::{blank, ringway_request, ringway_status};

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
    blank(status, |status| {
        let handle = required("request", request)?;
        let request = table().lend(*handle)?;
        let waited = match timeout(timeout_ns) {
            Some(timeout) => request.wait_timeout(timeout),
            None => Ok(request.wait()),
        };
        match waited {
            Ok(outcome) => end(handle, outcome, status),
            Err(request) => {
                table().give_back(*handle, request);
                Err(Failure::timeout())
            }
        }
    })
}

/// If the request has ended, sets `*done` and does what ringway_wait() does. Otherwise it clears `*done` and
/// succeeds. No request needs this call in order to advance.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_test(
    request: Option<&mut *mut ringway_request>,
    done: Option<&mut MaybeUninit<bool>>,
    status: Option<&mut MaybeUninit<ringway_status>>,
) -> ringway_code {
    blank(status, |status| {
        let (done, handle) = (required("done", done)?.write(false), required("request", request)?);
        let request = table().lend(*handle)?;
        *done = request.is_done();
        if *done {
            return end(handle, request.wait(), status);
        }
        table().give_back(*handle, request);
        Ok(())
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
        let outcomes = Flight::wait_all(lend_all(handles)?);
        let mut retired = Vec::with_capacity(outcomes.len());
        {
            let mut table = table();
            retired.extend(live(handles).map(|handle| table.retire(handle)));
        }
        let (mut ended, mut result) = (retired.into_iter().zip(outcomes), Ok(()));
        for (index, handle) in handles.iter_mut().enumerate() {
            let mut status = ringway_status::BLANK;
            if !std::mem::replace(handle, null_mut()).is_null() {
                let (pending, outcome) = ended.next().expect("each live handle has an outcome");
                result = result.and(pending.conclude(outcome, &mut status));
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
    blank(status, |status| {
        let index = required("index", index)?.write(usize::MAX);
        // SAFETY: the caller vouches for the array.
        let handles = unsafe { array("requests", requests, count)? };
        let mut requests: Vec<_> = lend_all(handles)?.into_iter().map(Flight::erase).collect();
        if requests.is_empty() {
            return Err(Failure::new(RINGWAY_ERROR_EMPTY, "every entry of the array is null"));
        }
        let first = match timeout(timeout_ns) {
            Some(timeout) => ringway::wait_any_timeout(&mut requests, timeout),
            None => ringway::wait_any(&mut requests),
        };
        let ended = first.map(|(place, outcome)| {
            let mut indices = (0..count).filter(|&index| !handles[index].is_null());
            *index = indices.nth(place).expect("each request has a handle");
            end(&mut handles[*index], ending(outcome), status)
        });
        let mut table = table();
        live(handles).zip(requests).for_each(|(handle, request)| table.give_back(handle, request.into()));
        ended.unwrap_or_else(|| Err(Failure::timeout()))
    })
}

/// Tries to end a request early, even while a queue holds it or another thread waits for it. The request is
/// still to be waited for, and ends with RINGWAY_ERROR_CANCELLED if the cancel won.
///
/// It wins for a receive that is unmatched, and for a send that has not left. It never wins for a collective.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_cancel(request: *mut ringway_request) -> ringway_code {
    guard(|| {
        let canceller = table().get(request)?.canceller();
        canceller.cancel();
        Ok(())
    })
}

/// Releases a request without waiting, and makes `*request` null. An unmatched receive is withdrawn. Anything
/// else carries on, so its buffer must live until a peer's reply shows that it has ended, or until
/// ringway_close().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_free(request: Option<&mut *mut ringway_request>) -> ringway_code {
    guard(|| {
        let handle = required("request", request)?;
        let _request = table().lend(*handle)?;
        let _pending = table().retire(std::mem::replace(handle, null_mut()));
        Ok(())
    })
}

#[inline]
pub(crate) fn end(
    handle: &mut *mut ringway_request,
    outcome: Ending,
    status: &mut ringway_status,
) -> Result<()> {
    let pending = table().retire(std::mem::replace(handle, null_mut()));
    pending.conclude(outcome, status)
}

fn live(handles: &[*mut ringway_request]) -> impl Iterator<Item = *mut ringway_request> {
    handles.iter().copied().filter(|handle| !handle.is_null())
}

/// Takes out every request, or none.
fn lend_all(handles: &[*mut ringway_request]) -> Result<Vec<Flight>> {
    let mut requests = Vec::with_capacity(live(handles).count());
    let mut table = table();
    for handle in live(handles) {
        match table.lend(handle) {
            Ok(request) => requests.push(request),
            Err(failure) => {
                live(handles).zip(requests).for_each(|(handle, request)| table.give_back(handle, request));
                return Err(failure);
            }
        }
    }
    Ok(requests)
}
