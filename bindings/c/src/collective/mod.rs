//! Collectives: from pointers and counts to the engine's buffers.

mod blocking;
mod elements;
mod requests;

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ringway::ElementType;
use ringway::raw::{Collective, Comm, Operand, Pattern};

use self::elements::{element_type, ringway_type};
use crate::arguments::{buffer, const_array, extent, output};
use crate::comm::{COMMS, ringway_comm};
use crate::error::{Result, guard, ringway_code};
use crate::request::ringway_request;

/// The communicator and the element type of one collective, by which its counts become lengths.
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

    fn buffer(&self, name: &str, data: *const c_void, count: usize) -> Result<Operand> {
        let len_bytes = extent(name, data.addr(), count, self.element.size_bytes())?;
        Ok(Operand::new(buffer(name, data, len_bytes)?, self.element))
    }

    /// A collective that has a single buffer.
    fn in_place<'a>(&self, pattern: Pattern<'a>, data: Operand) -> Collective<'a> {
        Collective::new(pattern, Operand::empty(self.element), data)
    }

    /// # Safety
    /// Unless it is null, the array must have a count for each rank, and live for `'a`.
    unsafe fn counts<'a>(&self, name: &str, counts: *const usize) -> Result<&'a [usize]> {
        // SAFETY: the caller vouches for the array.
        unsafe { const_array(name, counts, self.comm.size()) }
    }
}

/// An overflow gives a count that `Call::buffer` refuses.
fn sum(counts: &[usize]) -> usize {
    counts.iter().copied().fold(0, usize::saturating_add)
}

/// Starts the collective that `describe` makes of C's arguments.
///
/// # Safety
/// The buffers that it names must be valid until the request has ended.
unsafe fn start<'a>(
    comm: *mut ringway_comm,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
    describe: impl FnOnce(&Call<'_>) -> Result<Collective<'a>>,
) -> ringway_code {
    guard(|| {
        let (request, comm) = (output("request", request), COMMS.get(comm)?);
        let checked = element_type(element)
            .and_then(|element| Ok((request?, describe(&Call { comm: &comm.raw, element })?)));
        let (request, collective) = checked.inspect_err(|_| comm.raw.refuse_collective())?;
        // SAFETY: the caller vouches for the buffers.
        *request = comm.issuer.handle(unsafe { comm.raw.icollective(&collective)? });
        Ok(())
    })
}
