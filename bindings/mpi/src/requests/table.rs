//! Where requests live. Finding, taking and giving back a place need no lock, since a program may do so for each message.

use std::cell::RefCell;
use std::sync::Mutex;

use super::Request;
use crate::lock;

/// A thread that only completes requests passes on so many places at a time to the threads that make them.
const PLACES_PER_HANDOVER: usize = 4096;

static REQUESTS: boxcar::Vec<Request> = boxcar::Vec::new();
static SHARED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: Vacant = const { Vacant(RefCell::new(Vec::new())) };
}

/// A thread's free places.
struct Vacant(RefCell<Vec<usize>>);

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
pub(super) fn take() -> (usize, &'static Request) {
    let index = OWN.try_with(|own| own.0.borrow_mut().pop()).ok().flatten().unwrap_or_else(take_shared);
    (index, &REQUESTS[index])
}

#[inline(always)]
pub(super) fn give_back(index: usize) {
    let kept = OWN.try_with(|own| {
        let mut own = own.0.borrow_mut();
        own.push(index);
        if own.len() == 2 * PLACES_PER_HANDOVER {
            lock(&SHARED).extend(own.drain(PLACES_PER_HANDOVER..));
        }
    });
    // The thread is ending.
    if kept.is_err() {
        lock(&SHARED).push(index);
    }
}

#[cold]
fn take_shared() -> usize {
    let mut shared = lock(&SHARED);
    let Some(index) = shared.pop() else { return REQUESTS.push(Request::default()) };
    let rest = shared.len().saturating_sub(PLACES_PER_HANDOVER);
    let _ = OWN.try_with(|own| own.0.borrow_mut().extend(shared.drain(rest..)));
    index
}
