//! What the parameters of a C call become. The types that hold a pointer can be made only from such a parameter, for which
//! the application vouches, and are not kept beyond the call. So the rest of the library can use them safely.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use crate::abi::UNDEFINED;
use crate::errors::Result;
use crate::handles::Handle;

/// Lower addresses are null and MPI's constants, and are never mapped.
pub(crate) const LOWEST_ADDRESS: usize = 4096;

/// An argument that is made from parameters of type `C`.
pub(crate) trait FromC<C>: Sized {
    /// # Safety
    /// The parameters must be what MPI requires of the call, except that a pointer may be null and a handle may be any bits.
    unsafe fn from_c(parameters: C) -> Result<Self>;
}

/// A place for a result. Two of them may be the same place.
pub(crate) type Out<T> = &'static Cell<T>;

/// A place for a count, of either width.
#[derive(Clone, Copy)]
pub(crate) enum CountOut {
    Small(Out<i32>),
    Large(Out<i64>),
}

/// A pointer that is only passed on, compared or added to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Address(usize);

/// An array whose length another argument gives.
#[derive(Clone, Copy)]
pub(crate) struct List<T>(*const T);

/// The same for one that takes results.
#[derive(Clone, Copy)]
pub(crate) struct ListOut<T>(*mut T);

/// An array of counts or displacements, of either width.
#[derive(Clone, Copy)]
pub(crate) enum Counts {
    Small(List<i32>),
    Large(List<i64>),
}

pub(crate) type Text = &'static CStr;

/// A buffer for text, whose size the call implies.
pub(crate) type TextOut = ListOut<c_char>;

impl Address {
    pub(crate) const NULL: Address = Address(0);

    pub(crate) const fn new(bits: usize) -> Address {
        Address(bits)
    }

    pub(crate) fn of<T>(pointer: *const T) -> Address {
        Address(pointer.expose_provenance())
    }

    pub(crate) fn bits(self) -> usize {
        self.0
    }

    #[inline]
    pub(crate) fn plus(self, offset_bytes: i64) -> Address {
        Address(self.0.wrapping_add_signed(offset_bytes as isize))
    }

    #[inline]
    pub(crate) fn pointer<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

impl CountOut {
    pub(crate) fn get(self) -> i64 {
        match self {
            CountOut::Small(out) => out.get().into(),
            CountOut::Large(out) => out.get(),
        }
    }

    /// A count that does not fit becomes `MPI_UNDEFINED`.
    pub(crate) fn set(self, count: i64) {
        match self {
            CountOut::Small(out) => out.set(count.try_into().unwrap_or(UNDEFINED)),
            CountOut::Large(out) => out.set(count),
        }
    }

    /// The same, for a call that must fail then.
    pub(crate) fn set_exactly(self, count: i64) -> Result<()> {
        self.set(count);
        ensure!(
            self.get() == count,
            ERR_VALUE_TOO_LARGE,
            "{count} does not fit an int: use the call's _c form"
        );
        Ok(())
    }
}

impl<T: Copy + 'static> List<T> {
    pub(crate) fn address(self) -> Address {
        Address::of(self.0)
    }

    pub(crate) fn first(self, len: usize) -> Result<&'static [T]> {
        // SAFETY: the application has given so many.
        Ok(unsafe { slice::from_raw_parts(array(self.0.cast_mut(), len)?, len) })
    }
}

impl<T: Copy + 'static> ListOut<T> {
    pub(crate) fn address(self) -> Address {
        Address::of(self.0)
    }

    #[inline]
    pub(crate) fn first(self, len: usize) -> Result<&'static [Cell<T>]> {
        // SAFETY: the application has room for so many, and a cell is laid out as its value.
        Ok(unsafe { slice::from_raw_parts(array(self.0, len)?.cast(), len) })
    }

    pub(crate) fn fill(self, values: &[T]) -> Result<()> {
        self.first(values.len())?.iter().zip(values).for_each(|(place, &value)| place.set(value));
        Ok(())
    }

    /// The same, for as many as there is room for.
    pub(crate) fn fill_up_to(self, room: i32, values: &[T]) -> Result<()> {
        self.fill(&values[..values.len().min(length(room)?)])
    }
}

impl TextOut {
    /// Writes as much as fits in `room_bytes` with its terminator, and gives that length.
    pub(crate) fn write(self, text: &[u8], room_bytes: i32) -> Result<i32> {
        let Some(most_bytes) = length(room_bytes)?.checked_sub(1) else { return Ok(0) };
        let bytes: Vec<_> = text.iter().take(most_bytes).chain(&[0]).map(|&byte| byte as c_char).collect();
        self.fill(&bytes).map(|()| bytes.len() as i32 - 1)
    }
}

impl Counts {
    pub(crate) fn first(self, len: usize) -> Result<Vec<i64>> {
        match self {
            Counts::Small(list) => Ok(list.first(len)?.iter().map(|&count| count.into()).collect()),
            Counts::Large(list) => Ok(list.first(len)?.to_vec()),
        }
    }
}

/// An argument that gives the length of an array.
#[inline]
pub(crate) fn length(len: i32) -> Result<usize> {
    len.try_into().map_err(|_| error!(ERR_ARG, "a length of {len} is negative"))
}

/// An argument that counts elements or requests.
#[inline]
pub(crate) fn count(count: impl Into<i64>) -> Result<usize> {
    let count = count.into();
    count.try_into().map_err(|_| error!(ERR_COUNT, "a count of {count} is negative"))
}

#[inline]
fn array<T>(pointer: *mut T, len: usize) -> Result<*mut T> {
    ensure!(len <= isize::MAX as usize / size_of::<T>(), ERR_COUNT, "no array can have {len} elements");
    if len == 0 { Ok(ptr::dangling_mut()) } else { checked(pointer) }
}

#[inline(always)]
fn checked<T>(pointer: *mut T) -> Result<*mut T> {
    ensure!(
        pointer.addr() >= LOWEST_ADDRESS && pointer.is_aligned(),
        ERR_ARG,
        "an argument is the invalid pointer {pointer:p}"
    );
    Ok(pointer)
}

macro_rules! conversions {
    ($($(@$generic:ident)? $c:ty => $rust:ty: |$value:pat_param| $result:expr;)*) => {$(
        impl$(<$generic: Copy + 'static>)? FromC<$c> for $rust {
            #[inline(always)]
            unsafe fn from_c($value: $c) -> Result<Self> {
                Ok($result)
            }
        }
    )*};
}

conversions! {
    i32 => i32: |value| value;
    i32 => i64: |value| value.into();
    i32 => bool: |value| value != 0;
    i64 => i64: |value| value;
    Handle => Handle: |handle| handle;
    *const c_void => Address: |pointer| Address::of(pointer);
    *mut c_void => Address: |pointer| Address::of(pointer);
    *const c_void => ListOut<u8>: |pointer| ListOut(pointer.cast_mut().cast());
    *mut c_void => List<[i32; 3]>: |pointer| List(pointer.cast());
    *mut c_void => ListOut<u8>: |pointer| ListOut(pointer.cast());
    *mut c_void => Out<Address>: |pointer| out(pointer.cast())?;
    *mut c_void => Out<crate::abi::Status>: |pointer| out(pointer.cast())?;
    *const crate::abi::Status => Out<crate::abi::Status>: |pointer| out(pointer.cast_mut())?;
    *mut i32 => CountOut: |pointer| CountOut::Small(out(pointer)?);
    *mut i64 => CountOut: |pointer| CountOut::Large(out(pointer)?);
    *const i32 => Counts: |pointer| Counts::Small(List(pointer));
    *const i64 => Counts: |pointer| Counts::Large(List(pointer));
    *mut i32 => Counts: |pointer| Counts::Small(List(pointer));
    *mut i64 => Counts: |pointer| Counts::Large(List(pointer));
    *const c_char => Text: |pointer| text(pointer)?;
    @T *const T => List<T>: |pointer| List(pointer);
    @T *mut T => List<T>: |pointer| List(pointer);
    @T *mut T => ListOut<T>: |pointer| ListOut(pointer);
    @T *mut T => Out<T>: |pointer| out(pointer)?;
    // The hints of a persistent collective are not used.
    (Handle, *mut Handle) => Out<Handle>: |(_, pointer)| out(pointer)?;
}

/// For a pointer that the call does not use, and that may be null.
pub(crate) struct Unused;

impl<C> FromC<C> for Unused {
    unsafe fn from_c(_: C) -> Result<Unused> {
        Ok(Unused)
    }
}

#[inline(always)]
fn out<T>(pointer: *mut T) -> Result<Out<T>> {
    // SAFETY: only `from_c` calls this, whose caller vouches for the place.
    Ok(unsafe { &*checked(pointer)?.cast() })
}

fn text(pointer: *const c_char) -> Result<Text> {
    // SAFETY: only `from_c` calls this, whose caller vouches for the terminator.
    Ok(unsafe { CStr::from_ptr(checked(pointer.cast_mut())?) })
}
