//! From C's plain arguments to the engine's types.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, slice_from_raw_parts_mut};
use std::time::Duration;

use ringway::{NULL_RANK, Source, Tag};

use crate::error::{Failure, Result};

/// As a source: any rank. Such a receive also hears of lost ranks: each fails one.
pub const RINGWAY_ANY_SOURCE: c_int = -1;

/// As a destination or a source: no neighbour, as MPI_PROC_NULL. A send, receive, probe or claim with it
/// succeeds at once and touches no buffer. Its status has this as the source, a tag of 0 and no bytes.
pub const RINGWAY_NULL_RANK: c_int = -2147483647;

/// In a status or an error: no rank is concerned. It is not valid as a source.
pub const RINGWAY_NO_RANK: c_int = -2;

/// As the tag of a receive or a probe: any tag. Every other value is an ordinary tag.
pub const RINGWAY_ANY_TAG: u64 = u64::MAX;

/// As a timeout: none. So is any other negative value.
pub const RINGWAY_FOREVER: i64 = -1;

pub(crate) fn rank(name: &str, rank: c_int) -> Result<usize> {
    usize::try_from(rank)
        .map_err(|_| Failure::argument(format_args!("{name} = {rank}: it cannot be negative")))
}

fn peer(name: &str, peer: c_int) -> Result<usize> {
    if peer == RINGWAY_NULL_RANK { Ok(NULL_RANK) } else { rank(name, peer) }
}

pub(crate) fn address(dest: c_int, tag: u64) -> Result<(usize, u64)> {
    if tag == RINGWAY_ANY_TAG {
        return Err(Failure::argument("tag = RINGWAY_ANY_TAG: a send needs a tag of its own"));
    }
    Ok((peer("dest", dest)?, tag))
}

pub(crate) fn pattern(source: c_int, tag: u64) -> Result<(Source, Tag)> {
    let source = if source == RINGWAY_ANY_SOURCE { Source::Any } else { peer("source", source)?.into() };
    Ok((source, if tag == RINGWAY_ANY_TAG { Tag::Any } else { tag.into() }))
}

pub(crate) fn timeout(timeout_ns: i64) -> Option<Duration> {
    u64::try_from(timeout_ns).ok().map(Duration::from_nanos)
}

pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Failure::argument(format_args!("{name} is null")))
}

/// Where a call puts the handle or the pointer that it makes. It is null from here on, in case the call
/// fails.
pub(crate) fn output<'a, T>(
    name: &str,
    place: Option<&'a mut MaybeUninit<*mut T>>,
) -> Result<&'a mut *mut T> {
    Ok(required(name, place)?.write(null_mut()))
}

/// # Safety
/// The pointer must be null, or name a terminated string that lives for `'a`.
pub(crate) unsafe fn c_string<'a>(name: &str, text: *const c_char) -> Result<&'a CStr> {
    // SAFETY: the caller vouches for it.
    required(name, (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }))
}

/// # Safety
/// As for [`c_string`].
pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller vouches for it.
    let text = unsafe { c_string(name, text)? };
    text.to_str().map_err(|_| Failure::argument(format_args!("{name} is not UTF-8")))
}

/// C's memory for the engine. It never becomes a reference, so it may be uninitialised, and several requests may
/// name it.
#[inline]
pub(crate) fn buffer(name: &str, data: *const c_void, len_bytes: usize) -> Result<*mut [u8]> {
    Ok(slice_from_raw_parts_mut(data.cast_mut().cast(), extent(name, data.addr(), len_bytes, 1)?))
}

/// Checks that an array is not null unless it is empty, and fits the address space. Gives its size in bytes.
#[inline]
pub(crate) fn extent(name: &str, address: usize, count: usize, element_bytes: usize) -> Result<usize> {
    let fits = |bytes: &usize| address.checked_add(*bytes).is_some_and(|end| end <= isize::MAX as usize);
    match count.checked_mul(element_bytes).filter(fits) {
        Some(1..) if address == 0 => Err(Failure::argument(format_args!("{name} is null, but not empty"))),
        Some(bytes) => Ok(bytes),
        None => Err(Failure::argument(format_args!(
            "{name} cannot have a length of {count}: was a negative number converted?"
        ))),
    }
}

/// # Safety
/// The pointer must be null, or name `count` values that nothing else uses for `'a`.
pub(crate) unsafe fn array<'a, T>(name: &str, first: *mut T, count: usize) -> Result<&'a mut [T]> {
    if extent(name, first.addr(), count, size_of::<T>())? == 0 {
        return Ok(&mut []);
    }
    // SAFETY: it is not null, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts_mut(first, count) })
}

/// # Safety
/// The pointer must be null, or name `count` values that nothing changes for `'a`.
pub(crate) unsafe fn const_array<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    if extent(name, first.addr(), count, size_of::<T>())? == 0 {
        return Ok(&[]);
    }
    // SAFETY: it is not null, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}
