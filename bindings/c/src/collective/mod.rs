//! Collectives: from pointers and counts to the engine's buffers.

mod blocking;
mod elements;
mod requests;

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ringway::{Comm, ElementType, Request};

use self::elements::{element_type, ringway_type};
use crate::arguments::{extent, output};
use crate::comm::{find, ringway_comm};
use crate::error::{Result, guard, ringway_code};
use crate::memory::Foreign;
use crate::request::{post, ringway_request};

/// Runs the checks that come before a collective. If they fail, the call still takes its place in the
/// communicator's order, as one that the engine refuses does, so that the other ranks fail instead of
/// waiting.
pub(crate) fn take_turn<T>(comm: &Comm, check: impl FnOnce() -> Result<T>) -> Result<T> {
    let no_rank = comm.size();
    check().inspect_err(|_| drop(comm.ibroadcast(no_rank, Foreign::EMPTY)))
}

/// What the arguments of one collective are measured by.
struct Call<'a> {
    comm: &'a Comm,
    element: ElementType,
}

impl Call<'_> {
    fn is(&self, rank: usize) -> bool {
        self.comm.rank() == rank
    }

    /// An overflow gives a count that `buffer` refuses.
    fn for_all(&self, count: usize) -> usize {
        count.saturating_mul(self.comm.size())
    }

    /// # Safety
    /// As for [`Foreign::new`], with `count` elements.
    unsafe fn buffer(&self, name: &str, data: *const c_void, count: usize) -> Result<Foreign> {
        let len_bytes = extent(name, data.addr(), count, self.element.size_bytes())?;
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { Foreign::new(name, data, len_bytes)? }.holding(self.element))
    }

    /// # Safety
    /// Unless it is null, the array must have a count for each rank, and outlive this call.
    unsafe fn counts(&self, name: &str, counts: *const usize) -> Result<&[usize]> {
        extent(name, counts.addr(), self.comm.size(), size_of::<usize>())?;
        // SAFETY: it is not null, since there is a rank, and the caller vouches for the rest.
        Ok(unsafe { std::slice::from_raw_parts(counts, self.comm.size()) })
    }
}

/// An overflow gives a count that `Call::buffer` refuses.
fn sum(counts: &[usize]) -> usize {
    counts.iter().copied().fold(0, usize::saturating_add)
}

fn start<B: Send + 'static>(
    comm: *mut ringway_comm,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
    begin: impl FnOnce(&Call<'_>) -> Result<Request<B>>,
) -> ringway_code {
    guard(|| {
        let (request, comm) = (output("request", request), find(comm)?);
        let (request, begun) = take_turn(&comm, || {
            let element = element_type(element)?;
            Ok((request?, begin(&Call { comm: &comm, element })?))
        })?;
        post(begun.erase(), None, request)
    })
}
