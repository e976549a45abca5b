//! Where requests live. Finding, taking and giving back a place need no lock, since a program may do so for each message.

use std::cell::RefCell;
use std::sync::Mutex;

use super::Request;
use crate::errors::Result;
use crate::handles::{Handle, Kind};
use crate::lock;

/// A thread that only completes requests passes on so many places at a time to the threads that make them.
const PLACES_PER_HANDOVER: usize = 4096;

static REQUESTS: boxcar::Vec<Request> = boxcar::Vec::new();
static SHARED: Mutex<Vec<&'static Request>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: Vacant = const { Vacant(RefCell::new(Vec::new())) };
}

/// A thread's free places.
struct Vacant(RefCell<Vec<&'static Request>>);

impl Drop for Vacant {
    fn drop(&mut self) {
        lock(&SHARED).append(self.0.get_mut());
    }
}

#[inline(always)]
pub(super) fn get(index: usize) -> Option<&'static Request> {
    REQUESTS.get(index)
}

pub(super) fn all() -> impl Iterator<Item = &'static Request> {
    REQUESTS.iter().map(|(_, request)| request)
}

/// A place that no request has.
#[inline(always)]
pub(super) fn take() -> Result<&'static Request> {
    match own().and_then(|own| own.borrow_mut().pop()) {
        Some(request) => Ok(request),
        None => take_shared(),
    }
}

#[inline(always)]
pub(super) fn give_back(request: &'static Request) {
    let Some(mut own) = own().map(RefCell::borrow_mut) else { return lock(&SHARED).push(request) };
    own.push(request);
    if own.len() == 2 * PLACES_PER_HANDOVER {
        lock(&SHARED).extend(own.drain(PLACES_PER_HANDOVER..));
    }
}

/// `None` once the thread is ending.
#[inline(always)]
fn own() -> Option<&'static RefCell<Vec<&'static Request>>> {
    // SAFETY: no caller keeps it, it cannot be sent to another thread, and this one does not end during a call.
    OWN.try_with(|own| unsafe { &*std::ptr::from_ref(&own.0) }).ok()
}

#[cold]
fn take_shared() -> Result<&'static Request> {
    let mut shared = lock(&SHARED);
    let Some(request) = shared.pop() else {
        // Only the holder of the lock adds a place.
        let first = Handle::made(Kind::Request, 0, REQUESTS.count())?;
        return Ok(&REQUESTS[REQUESTS.push(Request { latest: first.bits().into(), ..Request::default() })]);
    };
    let rest = shared.len().saturating_sub(PLACES_PER_HANDOVER);
    own().inspect(|own| own.borrow_mut().extend(shared.drain(rest..)));
    Ok(request)
}
