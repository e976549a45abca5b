//! Where the elements of a strided buffer lie, and copying them to and from index order.

use std::ops::{ControlFlow, Range};
use std::ptr::copy_nonoverlapping;

/// A buffer as runs of adjacent bytes, one for each index of its axes.
pub(crate) struct Layout {
    start: *mut u8,
    /// The outermost comes first. Inner axes whose elements are adjacent have become part of the run.
    axes: Vec<Axis>,
    run_bytes: usize,
}

/// One dimension, as the buffer protocol describes it.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub(crate) len: isize,
    pub(crate) stride_bytes: isize,
    /// If there is one, each step leads to a pointer, to which this is added.
    pub(crate) suboffset_bytes: Option<isize>,
}

impl Layout {
    pub(crate) fn new(start: *mut u8, mut axes: Vec<Axis>, item_bytes: usize) -> Layout {
        let mut run_bytes = item_bytes;
        while let Some(axis) = axes.pop_if(|axis| {
            axis.suboffset_bytes.is_none() && (axis.len == 1 || axis.stride_bytes == run_bytes as isize)
        }) {
            run_bytes *= axis.len as usize;
        }
        Layout { start, axes, run_bytes }
    }

    /// Addresses between which all of its elements lie.
    pub(crate) fn extent(&self) -> Range<usize> {
        if self.axes.iter().any(|axis| axis.suboffset_bytes.is_some()) {
            return 0..usize::MAX;
        }
        let reaches = self.axes.iter().map(|axis| (axis.len - 1).wrapping_mul(axis.stride_bytes));
        reaches.fold(self.start.addr()..self.start.addr() + self.run_bytes, |extent, reach| {
            extent.start.saturating_add_signed(reach.min(0))..extent.end.saturating_add_signed(reach.max(0))
        })
    }

    /// Copies its first `len_bytes`, in index order, to `packed`.
    ///
    /// # Safety
    /// The elements must be readable, and `packed` must be other memory with room for `len_bytes`.
    pub(crate) unsafe fn pack(&self, packed: *mut u8, len_bytes: usize) {
        // SAFETY: the caller vouches for both sides.
        unsafe { self.copy(len_bytes, |run, offset, len| copy_nonoverlapping(run, packed.add(offset), len)) }
    }

    /// The reverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// The elements must be writable, and `packed` must be other memory that holds `len_bytes`.
    pub(crate) unsafe fn unpack(&self, packed: *const u8, len_bytes: usize) {
        // SAFETY: the caller vouches for both sides.
        unsafe { self.copy(len_bytes, |run, offset, len| copy_nonoverlapping(packed.add(offset), run, len)) }
    }

    /// Gives `copy` each run's address, its offset in index order and its length, up to `len_bytes` in all.
    ///
    /// # Safety
    /// The buffer must be alive.
    unsafe fn copy(&self, len_bytes: usize, copy: impl Fn(*mut u8, usize, usize)) {
        let mut offset = 0;
        let mut visit = |run| {
            let len = self.run_bytes.min(len_bytes - offset);
            // With a constant length the copy of one number is a move, and not a call.
            match len {
                0 => return ControlFlow::Break(()),
                1 => copy(run, offset, 1),
                2 => copy(run, offset, 2),
                4 => copy(run, offset, 4),
                8 => copy(run, offset, 8),
                _ => copy(run, offset, len),
            }
            offset += len;
            ControlFlow::Continue(())
        };
        // SAFETY: the caller vouches for the buffer.
        let _ = unsafe { visit_runs(self.start, &self.axes, &mut visit) };
    }
}

/// # Safety
/// `start` and `axes` must describe a buffer that is alive.
unsafe fn visit_runs(
    start: *mut u8,
    axes: &[Axis],
    visit: &mut impl FnMut(*mut u8) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let Some((axis, inner)) = axes.split_first() else { return visit(start) };
    for index in 0..axis.len {
        let mut place = start.wrapping_offset(index * axis.stride_bytes);
        if let Some(suboffset) = axis.suboffset_bytes {
            // SAFETY: on an axis with a suboffset the buffer holds pointers.
            place = unsafe { place.cast::<*mut u8>().read_unaligned() }.wrapping_offset(suboffset);
        }
        // SAFETY: `place` and the inner axes describe a part of the same buffer.
        if inner.is_empty() { visit(place) } else { unsafe { visit_runs(place, inner, visit) } }?;
    }
    ControlFlow::Continue(())
}
