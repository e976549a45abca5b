//! Keeps a block's pages from being replaced, by locking them in memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustix::io::Errno;
use rustix::mm::{MlockFlags, MsyncFlags, mlock_with, msync, munlock};

use super::Block;
use crate::Region;

/// One ring's share in the lock on a block. It does not keep the block mapped.
pub(crate) struct BlockLock(Weak<Block>);

/// Who has locked a block. The kernel does not count locks, so this does.
#[derive(Default)]
pub(super) struct LockCount(Mutex<Count>);

#[derive(Default)]
struct Count {
    rings: usize,
    /// The application had locked it before the first ring did, so it stays locked after the last.
    by_application: bool,
}

impl BlockLock {
    /// Fails if the process may lock no more.
    pub(crate) fn take(block: &Arc<Block>) -> Option<BlockLock> {
        let (memory, mut count) = (block.region(), block.lock_count().count());
        // Only the first ring locks it. If a later one locked it again, the first could not detect that the
        // application had unlocked it in between.
        if count.rings == 0 {
            count.by_application = is_locked(memory);
            // SAFETY: the block is mapped, and locking changes none of its bytes.
            unsafe { mlock_with(memory.address().cast(), memory.len(), MlockFlags::ONFAULT) }.ok()?;
        }
        count.rings += 1;
        Some(BlockLock(Arc::downgrade(block)))
    }

    /// Whether the block is still locked: any code in the process may call `munlockall`.
    pub(crate) fn is_intact(&self) -> bool {
        self.0.upgrade().is_some_and(|block| is_locked(block.region()))
    }
}

impl Drop for BlockLock {
    fn drop(&mut self) {
        let Some(block) = self.0.upgrade() else { return };
        let (memory, mut count) = (block.region(), block.lock_count().count());
        count.rings -= 1;
        if count.rings == 0 && !count.by_application {
            // SAFETY: the block is mapped, and unlocking changes none of its bytes.
            let _ = unsafe { munlock(memory.address().cast(), memory.len()) };
        }
    }
}

impl LockCount {
    fn count(&self) -> MutexGuard<'_, Count> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// POSIX has `msync` refuse to invalidate locked memory.
fn is_locked(block: Region) -> bool {
    // SAFETY: on memory that no disk backs, the call does nothing but check.
    unsafe { msync(block.address().cast(), block.len(), MsyncFlags::INVALIDATE) == Err(Errno::BUSY) }
}
