//! The mappings that a pool gives out.

use std::io;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::file::{Extent, PoolFile};
use super::lock::LockCount;
use crate::placement::Affinity;
use crate::{PoolPlace, Region};

/// One mapping, of a part of the pool's file or else of private memory.
pub(crate) struct Block {
    memory: Region,
    extent: Option<Arc<Extent>>,
    lock_count: LockCount,
}

impl Block {
    pub(super) fn map(len: usize, affinity: &Affinity, file: Option<&PoolFile>) -> io::Result<Block> {
        // The kernel refuses a private mapping that could never fit in memory, but no mapping of a file.
        let memory = map_private(len)?;
        // SAFETY: the mapping is this block's alone, and nothing is in it. After an error it is not touched again.
        let extent = file.map_or(Ok(None), |file| unsafe { file.map_over(memory) })?;
        // SAFETY: the advice, which is only a hint, is for that mapping.
        let _ = unsafe { madvise(memory.address().cast(), len, Advice::LinuxHugepage) };
        affinity.bind_memory(memory.address(), len);
        Ok(Block { memory, extent, lock_count: LockCount::default() })
    }

    pub(crate) fn region(&self) -> Region {
        self.memory
    }

    /// Where a part of it lies in the pool's file.
    pub(crate) fn locate(&self, part: Region) -> Option<PoolPlace> {
        Some(self.extent.as_ref()?.locate(part))
    }

    /// Says whether a buffer has it, or whether it is spare.
    pub(super) fn set_in_use(&self, is_in_use: bool) {
        self.extent.iter().for_each(|extent| extent.set_in_use(is_in_use));
    }

    pub(super) fn lock_count(&self) -> &LockCount {
        &self.lock_count
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the mapping is this block's alone, and every buffer holds its block.
        let unmap = || unsafe { unmap(self.memory) };
        match &self.extent {
            Some(extent) => extent.release(unmap),
            None => unmap(),
        }
    }
}

pub(super) fn map_private(len: usize) -> io::Result<Region> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping disturbs nothing.
    let address = unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
    Ok(Region::new(address.cast(), len))
}

/// # Safety
/// Nothing may use the memory afterwards.
pub(super) unsafe fn unmap(memory: Region) {
    // SAFETY: the caller vouches for it.
    let _ = unsafe { munmap(memory.address().cast(), memory.len()) };
}
