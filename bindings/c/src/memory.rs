//! C's memory in the engine's hands, and ours in C's.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, slice_from_raw_parts_mut};

use ringway::{ElementType, RecvBuffer, SendBuffer};

use crate::arguments::{extent, output};
use crate::comm::ringway_comm;
use crate::error::ringway_code::RINGWAY_ERROR_SYSTEM;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::handles::table;
use crate::job::Job;

/// Allocates page-aligned memory that is cheaper to send from than other memory: it lies in huge pages where
/// it can, and is registered with the ring. It holds zeroes, or what an earlier such buffer held.
/// Release it with ringway_free(), before or after ringway_close().
///
/// While it is registered, which ends a tenth of a second after the last large send, it is locked in memory,
/// and an madvise() that would discard its pages fails. Do not get round that, by MADV_DONTNEED_LOCKED or by
/// unlocking or remapping a part of it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_alloc(
    world: *mut ringway_comm,
    bytes: usize,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> ringway_code {
    guard(|| {
        let data = output("data", data)?;
        *data = give(Job::of(world)?.buffer(bytes)?);
        Ok(())
    })
}

/// Releases memory or text that this library gave out. No request may be using it. Null is allowed. Any other
/// address that is not the start of such memory gives RINGWAY_ERROR_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_free(data: *mut c_void) -> ringway_code {
    guard(|| {
        let owner = table().allocations.remove(&data.addr());
        if owner.is_none() && !data.is_null() {
            return Err(Failure::argument(format_args!(
                "{data:p} is not Ringway's memory, or was freed before"
            )));
        }
        Ok(())
    })
}

/// Memory that C owns. It never becomes a reference, so it may be uninitialised, and named many times.
pub(crate) struct Foreign {
    bytes: *mut [u8],
    element: ElementType,
}

impl Foreign {
    pub(crate) const EMPTY: Foreign =
        Foreign { bytes: slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0), element: ElementType::U8 };

    /// # Safety
    /// Unless it is null, the memory must be readable until the request that gets this has ended, and
    /// writable if the request writes.
    #[inline]
    pub(crate) unsafe fn new(name: &str, data: *const c_void, len_bytes: usize) -> Result<Foreign> {
        extent(name, data.addr(), len_bytes, 1)?;
        let bytes = slice_from_raw_parts_mut(data.cast_mut().cast(), len_bytes);
        Ok(Foreign { bytes, element: ElementType::U8 })
    }

    pub(crate) fn holding(self, element: ElementType) -> Foreign {
        Foreign { element, ..self }
    }

    /// A copy of this memory, if a write to `other` could change it.
    pub(crate) fn copy_if_overlapping(&self, other: &Foreign) -> Result<Option<Vec<MaybeUninit<u8>>>> {
        let [own, other] = [self.bytes, other.bytes].map(|bytes| bytes.addr()..bytes.addr() + bytes.len());
        if own.start.max(other.start) >= own.end.min(other.end) {
            return Ok(None);
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(own.len()).map_err(|_| {
            let message =
                format!("cannot allocate {} bytes to copy a buffer that overlaps another", own.len());
            Failure::new(RINGWAY_ERROR_SYSTEM, message)
        })?;
        // SAFETY: the caller of `new` vouches for the memory, and any bytes are valid as `MaybeUninit`.
        copy.extend_from_slice(unsafe { std::slice::from_raw_parts(self.bytes.cast(), own.len()) });
        Ok(Some(copy))
    }
}

// SAFETY: C's memory belongs to no thread.
unsafe impl Send for Foreign {}

// SAFETY: the caller of `new` vouches for the memory, which the engine only ever copies as raw bytes.
unsafe impl SendBuffer for Foreign {
    fn memory(&self) -> *const [u8] {
        self.bytes
    }

    fn element_type(&self) -> ElementType {
        self.element
    }
}

// SAFETY: the caller of `new` vouches for the memory.
unsafe impl RecvBuffer for Foreign {
    fn memory_mut(&mut self) -> *mut [u8] {
        self.bytes
    }

    fn element_type(&self) -> ElementType {
        self.element
    }
}

/// Keeps a buffer until `ringway_free`, and gives its address. An empty one has none.
pub(crate) fn give(mut buffer: impl RecvBuffer) -> *mut c_void {
    let memory = buffer.memory_mut();
    if memory.is_empty() {
        return null_mut();
    }
    let owner = Box::new(buffer);
    table().allocations.insert(memory.addr(), owner);
    memory.cast()
}

pub(crate) fn give_text(text: String) -> *mut c_char {
    give((text + "\0").into_bytes()).cast()
}
