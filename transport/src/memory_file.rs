//! Files that exist only in memory. They have no name to clash or be left behind, and `/dev/shm` does not limit them.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat};
use rustix::process::{Resource, getrlimit};

use crate::Unshared;

/// On older kernels any signal undoes an allocation, so a long one is made in steps.
const ALLOCATION_STEP_BYTES: u64 = 2 << 20;

/// An empty file that can never shrink. The label shows in `/proc`.
pub(crate) fn create(label: &CStr) -> io::Result<Unshared<File>> {
    let file = Unshared::open(|| {
        rustix::fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).map(File::from)
    })?;
    fcntl_add_seals(&*file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Makes the file so long, without giving it memory.
pub(crate) fn extend(file: &File, len_bytes: u64) -> io::Result<()> {
    check_limit(len_bytes)?;
    Ok(rustix::fs::ftruncate(file, len_bytes)?)
}

/// Gives a part of the file its memory, so that a lack of it is an error now, and no SIGBUS later.
pub(crate) fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
    check_limit(range.end)?;
    range.clone().step_by(ALLOCATION_STEP_BYTES as usize).try_for_each(|start| {
        let len_bytes = ALLOCATION_STEP_BYTES.min(range.end - start);
        Ok(rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), start, len_bytes))?)
    })
}

/// Takes the memory of a part away, in every process that has it mapped.
pub(crate) fn free(file: &File, range: Range<u64>) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // If this fails, the memory goes with the file.
    let _ = fallocate(file, flags, range.start, range.end - range.start);
}

/// Fails unless the file is so long, and will stay so.
pub(crate) fn check_holds(file: BorrowedFd, len_bytes: u64) -> io::Result<()> {
    if fcntl_get_seals(file)?.contains(SealFlags::SHRINK) && fstat(file)?.st_size as u64 >= len_bytes {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::InvalidData, "the file is too short, or may shrink"))
}

/// The kernel would answer with SIGXFSZ.
fn check_limit(len_bytes: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit_bytes) if limit_bytes < len_bytes => Err(io::Error::new(
            ErrorKind::FileTooLarge,
            format!("`ulimit -f` allows files of {limit_bytes} bytes, and it needs one of {len_bytes}"),
        )),
        _ => Ok(()),
    }
}
