//! A stretch of memory named by its address, for the kernel to read or write.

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
    #[inline]
    pub fn first(self, len: usize) -> Region {
        assert!(len <= self.len, "{len} bytes of a region of {}", self.len);
        Region { len, ..self }
    }

    /// All but its first `len` bytes, which it must have.
    #[inline]
    pub fn after(self, len: usize) -> Region {
        Region { address: self.address.wrapping_add(len), len: self.len - self.first(len).len }
    }

    /// Copies `source` to the start of this region, which must be long enough. The two may overlap.
    ///
    /// # Safety
    /// This region must be writable, and `source` readable.
    #[inline]
    pub unsafe fn copy_from(self, source: Region) {
        // SAFETY: the caller vouches for both, and `first` checks the length.
        unsafe { std::ptr::copy(source.address, self.first(source.len).address, source.len) }
    }

    /// Copies `source` to the start of this region, and keeps the bytes out of the cache where the processor allows it.
    /// That spares reading the memory that is overwritten, and is faster for more bytes than the cache holds.
    ///
    /// # Safety
    /// This region must be writable, `source` readable, and the two apart.
    pub unsafe fn copy_past_cache(self, source: Region) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller vouches for both, `first` checks the length, and the wide stores are aligned.
        unsafe {
            use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
            const LINE_BYTES: usize = 64;
            let (len, target) = (source.len, self.first(source.len));
            let start = target.address.align_offset(LINE_BYTES).min(len);
            let end = len - (len - start) % LINE_BYTES;
            target.copy_from(source.first(start));
            for at in (start..end).step_by(LINE_BYTES) {
                let line = source.address.add(at).cast::<[__m128i; 4]>().read_unaligned();
                for (index, quarter) in line.into_iter().enumerate() {
                    _mm_stream_si128(target.address.add(at).cast::<__m128i>().add(index), quarter);
                }
            }
            // Unlike others, these stores may be overtaken by the one that says that they are done.
            _mm_sfence();
            target.after(end).copy_from(source.after(end));
        }
        #[cfg(not(target_arch = "x86_64"))]
        // SAFETY: the caller vouches for both.
        unsafe {
            self.copy_from(source)
        }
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
