//! The kinds of memory that a request can own.

use std::ptr::{from_mut, from_ref, slice_from_raw_parts, slice_from_raw_parts_mut};
use std::sync::Arc;

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};
use ringway_protocol::collective::ElementType;

use crate::PoolBuffer;

/// Memory that a send can own while it is in flight.
///
/// A value may be dropped on a progress thread, if its request was dropped first.
///
/// # Safety
/// The bytes that [`memory`](Self::memory) names must be initialised. They must stay readable and
/// unchanged at that address, even if the value is moved or leaked, until it is dropped or used through `&mut`.
pub unsafe trait SendBuffer: Send + 'static {
    /// The bytes to send.
    fn memory(&self) -> *const [u8];

    /// What the memory holds, for collectives: they count in elements, and check that all ranks use one type.
    fn element_type(&self) -> ElementType {
        ElementType::U8
    }
}

/// Memory that a receive can own while it is in flight.
///
/// A value may be dropped on a progress thread, if its request was dropped first.
///
/// # Safety
/// Any bytes must be valid in the memory that [`memory_mut`](Self::memory_mut) names. It must stay writable
/// at that address, even if the value is moved or leaked, until the value is dropped or used again, and no
/// reference to it may exist meanwhile. Several receives may name the same memory.
pub unsafe trait RecvBuffer: Send + 'static {
    /// The bytes that a message may fill.
    fn memory_mut(&mut self) -> *mut [u8];

    /// Whether the program can reach the memory other than through this value. If it cannot, a receive that is
    /// dropped after its match passes the message on to the next receive, by a copy from this memory.
    fn is_shared(&self) -> bool {
        true
    }

    /// What the memory holds, for collectives: they count in elements, and check that all ranks use one type.
    fn element_type(&self) -> ElementType {
        ElementType::U8
    }
}

/// For types that dereference to a slice on the heap or in static memory.
macro_rules! buffers {
    ($($access:ident $(<$element:ident>)?: $type:ty;)*) => {$(buffers!(@$access [$($element)?] $type);)*};
    (@read [$($element:ident)?] $type:ty) => {
        // SAFETY: the slice is plain data, and does not lie inside the value.
        unsafe impl<$($element: Pod + Send + Sync)?> SendBuffer for $type {
            fn memory(&self) -> *const [u8] {
                slice_from_raw_parts(from_ref(&**self).cast(), size_of_val(&**self))
            }

            $(fn element_type(&self) -> ElementType {
                ElementType::of::<$element>()
            })?
        }
    };
    (@write [$($element:ident)?] $type:ty) => {
        buffers!(@read [$($element)?] $type);
        // SAFETY: the slice is plain data, does not lie inside the value, and belongs to the value alone.
        unsafe impl<$($element: Pod + Send)?> RecvBuffer for $type {
            fn memory_mut(&mut self) -> *mut [u8] {
                let len_bytes = size_of_val(&**self);
                slice_from_raw_parts_mut(from_mut(&mut **self).cast(), len_bytes)
            }

            fn is_shared(&self) -> bool {
                false
            }

            $(fn element_type(&self) -> ElementType {
                ElementType::of::<$element>()
            })?
        }
    };
}

buffers! {
    write<T>: Vec<T>;
    write<T>: Box<[T]>;
    write: BytesMut;
    write<T>: PoolBuffer<T>;
    read<T>: Arc<[T]>;
    read<T>: &'static [T];
    read: Bytes;
}

pub(super) fn bytes_of<T: Pod>(slice: &[T]) -> *const [u8] {
    slice_from_raw_parts(slice.as_ptr().cast(), size_of_val(slice))
}

pub(super) fn bytes_of_mut<T: Pod>(slice: &mut [T]) -> *mut [u8] {
    let len_bytes = size_of_val(slice);
    slice_from_raw_parts_mut(slice.as_mut_ptr().cast(), len_bytes)
}
