//! The application's buffers, memory to stage them in, and the copies between the two.
//!
//! The application vouches for a [`Buffer`] for as long as its call or request lasts. [`Bytes`] borrow from a buffer or from
//! [`Staging`], which whoever holds them also keeps.

use std::ops::ControlFlow;
use std::ptr;

use super::Datatype;
use super::layout::{Layout, Runs, multiply};
use crate::abi::IN_PLACE;
use crate::arguments::{Address, FromC, LOWEST_ADDRESS, count};
use crate::errors::Result;
use crate::handles::{Handle, Ref};

/// Some copies of a datatype, in the application's memory.
#[derive(Clone)]
pub(crate) struct Buffer {
    address: Address,
    count: usize,
    len_bytes: usize,
    datatype: Ref<Datatype>,
}

/// Memory in one piece.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    address: Address,
    len: usize,
}

/// Memory of the library's. It is not initialised, and does not move with its owner.
pub(crate) struct Staging {
    bytes: Bytes,
    _allocation: Vec<u128>,
}

impl Buffer {
    #[inline(always)]
    pub(crate) fn new(address: Address, copies: i64, datatype: Ref<Datatype>) -> Result<Buffer> {
        let (count, len_bytes) = (count(copies)?, multiply(copies, datatype.layout.size_bytes())? as usize);
        // With `MPI_BOTTOM` the datatype has the address.
        let start = address.plus(datatype.layout.true_bounds()[0]);
        if (start.bits() as isize) < LOWEST_ADDRESS as isize && len_bytes > 0 {
            ensure!(address != IN_PLACE, ERR_BUFFER, "MPI_IN_PLACE is not allowed for this buffer");
            return Err(error!(ERR_BUFFER, "a buffer of {len_bytes} bytes is a null pointer"));
        }
        Ok(Buffer { address, count, len_bytes, datatype })
    }

    /// So many of its copies, from this one on.
    pub(crate) fn part(&self, first: usize, count: usize) -> Buffer {
        assert!(first + count <= self.count);
        let address = self.address.plus((first as i64).wrapping_mul(self.layout().extent_bytes()));
        let len_bytes = count * self.layout().size_bytes() as usize;
        Buffer { address, count, len_bytes, datatype: self.datatype.clone() }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The length of its data.
    #[inline]
    pub(crate) fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.datatype.layout
    }

    /// Its data, if that needs no packing.
    #[inline(always)]
    pub(crate) fn as_bytes(&self) -> Option<Bytes> {
        match self.len_bytes {
            0 => Some(Bytes::EMPTY),
            len => (self.layout().is_contiguous(self.count))
                .then(|| Bytes { address: self.address.plus(self.layout().true_bounds()[0]), len }),
        }
    }

    /// Copies as much of its data as fits.
    pub(crate) fn pack(&self, packed: Bytes) {
        self.copy::<true>(packed);
    }

    /// Fills it from its start, as far as `packed` reaches.
    pub(crate) fn unpack(&self, packed: Bytes) {
        self.copy::<false>(packed);
    }

    pub(crate) fn packed(&self) -> Result<Staging> {
        Staging::new(self.len_bytes).inspect(|staging| self.pack(staging.bytes))
    }

    fn copy<const PACKS: bool>(&self, mut packed: Bytes) {
        if packed.len == 0 || self.len_bytes == 0 {
            return;
        }
        let _ = self.layout().walk(0, self.count as i64, self.layout().extent_bytes(), &mut |runs| {
            let Runs { offset_bytes, len_bytes, stride_bytes, .. } = runs;
            let start = self.address.plus(offset_bytes);
            let count =
                if runs.count * len_bytes <= packed.len { runs.count } else { packed.len / len_bytes };
            // With a constant length, a short copy is a move and not a call.
            match len_bytes {
                4 => copy_runs::<PACKS>(start, 4, count, stride_bytes, &mut packed),
                8 => copy_runs::<PACKS>(start, 8, count, stride_bytes, &mut packed),
                16 => copy_runs::<PACKS>(start, 16, count, stride_bytes, &mut packed),
                _ => copy_runs::<PACKS>(start, len_bytes, count, stride_bytes, &mut packed),
            }
            if count < runs.count {
                let last = start.plus(stride_bytes.wrapping_mul(count as i64));
                copy_runs::<PACKS>(last, packed.len, 1, 0, &mut packed);
            }
            if packed.len == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    }
}

impl<P, N> FromC<(P, N, Handle)> for Buffer
where
    Address: FromC<P>,
    N: Into<i64>,
{
    #[inline(always)]
    unsafe fn from_c((pointer, count, datatype): (P, N, Handle)) -> Result<Buffer> {
        // SAFETY: the caller vouches for it.
        Buffer::new(unsafe { Address::from_c(pointer)? }, count.into(), Datatype::committed(datatype)?)
    }
}

impl Bytes {
    pub(crate) const EMPTY: Bytes = Bytes { address: Address::new(1), len: 0 };

    pub(crate) fn of(slice: *const [u8]) -> Bytes {
        Bytes { address: Address::of(slice.cast::<u8>()), len: slice.len() }
    }

    /// The least memory that holds them all, and how far into it each begins.
    pub(crate) fn around(pieces: &[Bytes]) -> (Bytes, Vec<usize>) {
        let filled = pieces.iter().filter(|piece| piece.len > 0);
        let start = filled.clone().map(|piece| piece.address.bits()).min().unwrap_or(1);
        let end = filled.map(|piece| piece.address.bits() + piece.len).max().unwrap_or(1);
        let offsets = pieces.iter().map(|piece| piece.address.bits().saturating_sub(start)).collect();
        (Bytes { address: Address::new(start), len: end - start }, offsets)
    }

    pub(crate) fn address(self) -> Address {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn overlaps(self, other: Bytes) -> bool {
        let [one, other] = [self, other].map(|bytes| bytes.address.bits()..bytes.address.bits() + bytes.len);
        one.start.max(other.start) < one.end.min(other.end)
    }

    #[inline]
    pub(crate) fn part(self, start: usize, len: usize) -> Bytes {
        assert!(start <= self.len && len <= self.len - start);
        Bytes { address: self.address.plus(start as i64), len }
    }

    #[inline(always)]
    pub(crate) fn pointer(self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.address.pointer(), self.len)
    }
}

impl Default for Bytes {
    fn default() -> Bytes {
        Bytes::EMPTY
    }
}

impl Staging {
    pub(crate) fn new(len: usize) -> Result<Staging> {
        let mut allocation = Vec::<u128>::new();
        let reserved = allocation.try_reserve_exact(len.div_ceil(size_of::<u128>()));
        ensure!(reserved.is_ok(), ERR_NO_MEM, "cannot allocate {len} bytes to pack a buffer in");
        Ok(Staging {
            bytes: Bytes { address: Address::of(allocation.as_mut_ptr()), len },
            _allocation: allocation,
        })
    }

    pub(crate) fn bytes(&self) -> Bytes {
        self.bytes
    }
}

/// Copies `count` runs to or from the start of `packed`, which it then moves on.
#[inline(always)]
fn copy_runs<const PACKS: bool>(
    mut run: Address,
    len: usize,
    count: usize,
    stride_bytes: i64,
    packed: &mut Bytes,
) {
    let mut place = packed.address;
    *packed = packed.part(count * len, packed.len - count * len);
    for _ in 0..count {
        let (from, to) = if PACKS { (run, place) } else { (place, run) };
        // SAFETY: the run is part of the application's buffer, and `part` has checked the other side.
        unsafe { ptr::copy(from.pointer::<u8>(), to.pointer(), len) };
        (run, place) = (run.plus(stride_bytes), place.plus(len as i64));
    }
}
