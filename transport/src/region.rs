//! A stretch of memory named by its address, for the kernel to read or write.

mod lines;

/// An address and a length, laid out as an `iovec`.
///
/// It owns and borrows nothing, so it is never turned into a reference: two receives may name the same
/// memory. Whoever hands one to an `unsafe` function keeps the memory alive for as long as that function says.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Region {
    address: *mut u8,
    len: usize,
}

// SAFETY: a region is only two numbers. Every access through it is an `unsafe` call with a contract of its own.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// No bytes.
    pub const EMPTY: Region = Region { address: std::ptr::dangling_mut(), len: 0 };

    /// `len` bytes from `address`.
    #[inline]
    pub fn new(address: *mut u8, len: usize) -> Region {
        if len == 0 { Region::EMPTY } else { Region { address, len } }
    }

    /// The same, but it keeps the address even if it has no bytes.
    #[inline]
    pub fn at(address: *mut u8, len: usize) -> Region {
        Region { address, len }
    }

    /// Bytes that will only be read.
    #[inline]
    pub fn reading(bytes: &[u8]) -> Region {
        Region::new(bytes.as_ptr().cast_mut(), bytes.len())
    }

    /// Bytes that may be written.
    #[inline]
    pub fn writing(bytes: &mut [u8]) -> Region {
        Region::new(bytes.as_mut_ptr(), bytes.len())
    }

    /// The first byte's address.
    #[inline]
    pub fn address(self) -> *mut u8 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Its first `len` bytes, which it must have.
    #[inline(always)]
    pub fn first(self, len: usize) -> Region {
        assert!(len <= self.len, "more bytes than the region has");
        Region { len, ..self }
    }

    /// All but its first `len` bytes, which it must have.
    #[inline(always)]
    pub fn after(self, len: usize) -> Region {
        Region { address: self.address.wrapping_add(len), len: self.len - self.first(len).len }
    }

    /// Copies `source` to the start of this region, which must be long enough. The two may overlap.
    ///
    /// # Safety
    /// This region must be writable, and `source` readable.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Region) {
        // SAFETY: the caller vouches for both, and `first` checks the length.
        unsafe { std::ptr::copy(source.address, self.first(source.len).address, source.len) }
    }

    /// Appends this region's bytes.
    ///
    /// # Safety
    /// It must be readable.
    #[inline]
    pub unsafe fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the caller vouches for the source, and the reserved bytes are written before they count.
        unsafe {
            std::ptr::copy_nonoverlapping(self.address, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }
}
