//! Copies and hints for memory that another core has just used, or is about to.

use super::Region;

const LINE_BYTES: usize = 64;

/// The C library is as fast for a shorter copy.
const LONG_COPY_BYTES: usize = 1024;

impl Region {
    /// Copies `source` to the start of this region, one cache line after another. For bytes that another core has
    /// written, that was up to twice as fast as the C library's string instructions.
    ///
    /// # Safety
    /// This region must be writable, `source` readable, and the two apart.
    #[inline(always)]
    pub unsafe fn copy_forward(self, source: Region) {
        // SAFETY: the caller vouches for both.
        unsafe {
            if source.len < LONG_COPY_BYTES {
                self.copy_from(source)
            } else {
                self.copy_lines::<false>(source)
            }
        }
    }

    /// The same, but it keeps the bytes out of the cache where the processor allows it. That spares reading the memory
    /// that is overwritten, and is faster for more bytes than the cache holds.
    ///
    /// # Safety
    /// As for [`copy_forward`](Self::copy_forward).
    pub unsafe fn copy_past_cache(self, source: Region) {
        // SAFETY: the caller vouches for both.
        unsafe { self.copy_lines::<true>(source) }
    }

    /// Starts to fetch the cache line at this offset, which may lie anywhere.
    #[inline(always)]
    pub fn prefetch_to_read(self, offset: usize) {
        let _line = self.address.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect that a program can see, whatever its address.
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
        }
    }

    /// The same, and takes the line away from other cores.
    #[inline(always)]
    pub fn prefetch_to_write(self, offset: usize) {
        let _line = self.address.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as for reading.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(never)]
    unsafe fn copy_lines<const PAST_CACHE: bool>(self, source: Region) {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
        let (len, target) = (source.len, self.first(source.len));
        let start = target.address.align_offset(LINE_BYTES).min(len);
        let end = len - (len - start) % LINE_BYTES;
        // SAFETY: the caller vouches for both, `first` has checked the length, and the wide stores are aligned.
        unsafe {
            target.copy_from(source.first(start));
            for at in (start..end).step_by(LINE_BYTES) {
                let line = source.address.add(at).cast::<[__m128i; 4]>().read_unaligned();
                for (index, quarter) in line.into_iter().enumerate() {
                    let place = target.address.add(at).cast::<__m128i>().add(index);
                    // A volatile write keeps the compiler from making this a call of `memcpy` again.
                    if PAST_CACHE { _mm_stream_si128(place, quarter) } else { place.write_volatile(quarter) }
                }
            }
            if PAST_CACHE {
                // Unlike others, these stores may be overtaken by the one that says that they are done.
                _mm_sfence();
            }
            target.after(end).copy_from(source.after(end));
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    unsafe fn copy_lines<const PAST_CACHE: bool>(self, source: Region) {
        // SAFETY: the caller vouches for both.
        unsafe { self.copy_from(source) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_and_alignment_changes_exactly_its_bytes() {
        let source = Vec::from_iter((0..2 * LONG_COPY_BYTES).map(|index| (index % 251) as u8 + 1));
        let lengths = (0..2 * LINE_BYTES).chain(LONG_COPY_BYTES - 1..LONG_COPY_BYTES + 2 * LINE_BYTES);
        for (len, start) in lengths.flat_map(|len| (0..LINE_BYTES).map(move |start| (len, start))) {
            for copy in [Region::copy_forward, Region::copy_past_cache] {
                let (mut target, bytes) = (vec![0; source.len()], &source[start % 7..][..len]);
                let mut expected = target.clone();
                expected[start..][..len].copy_from_slice(bytes);
                // SAFETY: both are borrowed for the call.
                unsafe { copy(Region::writing(&mut target[start..]), Region::reading(bytes)) };
                assert!(target == expected, "{len} bytes at {start}");
            }
        }
    }
}
