//! Tries the kernel's features, for reports. Distributions backport them, so a version says little.

use std::io;

use io_uring::{IoUring, Probe, opcode};
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, vmsplice};

/// The optional features that a ring has.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingFeatures {
    /// Completions are processed only when the thread asks for them.
    pub deferred_task_work: bool,
    /// The zero-copy send.
    pub zero_copy_send: bool,
    /// Buffers can be registered one at a time.
    pub registered_buffers: bool,
    /// Sleeping in the ring does not count as waiting for I/O.
    pub no_iowait: bool,
}

/// Makes a ring and closes it again. The error says why there can be none.
pub fn ring() -> io::Result<RingFeatures> {
    const ENTRIES: u32 = 64;
    let ring: IoUring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .build(ENTRIES)
        .or_else(|_| IoUring::new(ENTRIES))?;
    if !ring.params().is_feature_ext_arg() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "this kernel's io_uring is older than 5.11"));
    }
    let mut operations = Probe::new();
    ring.submitter().register_probe(&mut operations)?;
    Ok(RingFeatures {
        deferred_task_work: ring.params().is_setup_single_issuer(),
        zero_copy_send: operations.is_supported(opcode::SendZc::CODE),
        registered_buffers: ring.submitter().register_buffers_sparse(1).is_ok(),
        no_iowait: ring.params().is_feature_no_iowait(),
    })
}

/// Lends one byte to a pipe that is large enough to be worth lending through.
pub fn lending() -> io::Result<()> {
    let (_output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    fcntl_setpipe_size(&input, 256 << 10)?;
    // SAFETY: the write end of a pipe only reads the byte, which is static.
    unsafe { vmsplice(&input, &[IoSliceRaw::from_slice(b"x")], SpliceFlags::NONBLOCK) }?;
    Ok(())
}
