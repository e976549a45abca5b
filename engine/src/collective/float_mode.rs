//! Runs arithmetic in IEEE 754's default mode, whatever mode the thread is in.
//!
//! A reduction runs on a caller's thread or on a progress thread, whichever is free. A library that was built with
//! fast maths makes a thread flush denormals, and a program may choose another rounding.

/// Calls `compute` with rounding to nearest, and with denormals kept. It must not panic.
#[inline]
pub(super) fn with_default_float_mode(compute: impl FnOnce()) {
    /// The compiler does not know that arithmetic depends on the mode, but it moves none out of a call.
    #[inline(never)]
    fn call(compute: impl FnOnce()) {
        compute();
    }

    let own = control::read();
    if own & !control::STATUS_BITS == control::DEFAULT {
        return call(compute);
    }
    // SAFETY: Rust's code assumes the default mode, and the thread then gets back the one that it came with.
    unsafe {
        control::write(control::DEFAULT);
        call(compute);
        control::write(own);
    }
}

/// MXCSR, which governs SSE and AVX.
#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub(super) const DEFAULT: u32 = 0x1f80;
    pub(super) const STATUS_BITS: u32 = 0x3f;

    pub(super) fn read() -> u32 {
        let mut bits = 0;
        // SAFETY: it writes the four bytes of `bits`, and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// The bits must be the default, or those that this thread had before.
    pub(super) unsafe fn write(bits: u32) {
        // SAFETY: it reads the four bytes of `bits`, for which the caller vouches.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR. The status is in another register.
#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) const DEFAULT: u64 = 0;
    pub(super) const STATUS_BITS: u64 = 0;

    pub(super) fn read() -> u64 {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// The bits must be the default, or those that this thread had before.
    pub(super) unsafe fn write(bits: u64) {
        // SAFETY: the caller vouches for the bits.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// The C library's rounding mode, which is 0 for nearest. POWER, RISC-V and s390x do not flush denormals.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    use std::ffi::c_int;

    pub(super) const DEFAULT: c_int = 0;
    pub(super) const STATUS_BITS: c_int = 0;

    // SAFETY: these are the signatures of C99, and reading the mode has no effect.
    unsafe extern "C" {
        #[link_name = "fegetround"]
        pub(super) safe fn read() -> c_int;
        #[link_name = "fesetround"]
        pub(super) fn write(mode: c_int) -> c_int;
    }
}
