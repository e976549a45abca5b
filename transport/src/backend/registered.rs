//! One ring's table of registered buffers. A block of the pool is registered when it is first sent from.
//!
//! The ring sends the pages that a block had when it was registered, so a block is registered only while it is
//! locked: the kernel then refuses any `madvise` that would give it other pages.

use std::sync::{Arc, Weak};

use io_uring::Submitter;

use crate::pool::{Block, BlockLock};
use crate::{Pool, Region};

const SLOTS: usize = 256;

pub(super) struct Registered {
    pool: Pool,
    slots: Vec<Option<Slot>>,
}

struct Slot {
    block: Weak<Block>,
    /// `None` if the kernel refused the block, which is then not offered again until the table is cleared.
    lock: Option<BlockLock>,
}

impl Registered {
    /// Makes an empty table in the kernel, and says whether it could.
    pub(super) fn prepare(ring: &Submitter) -> bool {
        ring.register_buffers_sparse(SLOTS as u32).is_ok()
    }

    pub(super) fn new(pool: Pool) -> Registered {
        Registered { pool, slots: Vec::new() }
    }

    pub(super) fn index(&mut self, ring: &Submitter, region: Region) -> Option<u16> {
        let block = self.pool.block_of(region)?;
        let is_for_block = |slot: &Option<Slot>| {
            slot.as_ref().is_some_and(|slot| slot.block.as_ptr() == Arc::as_ptr(&block))
        };
        let index = match self.slots.iter().position(is_for_block) {
            Some(index) => index,
            None => self.register(ring, &block)?,
        };
        self.slots[index].as_ref()?.lock.as_ref()?.is_intact().then_some(index as u16)
    }

    /// Unpins the pages of blocks that have been unmapped.
    pub(super) fn sweep(&mut self, ring: &Submitter) {
        self.remove(ring, |slot| slot.block.strong_count() == 0);
    }

    pub(super) fn clear(&mut self, ring: &Submitter) {
        self.remove(ring, |_| true);
        self.slots.clear();
    }

    fn remove(&mut self, ring: &Submitter, is_unwanted: impl Fn(&Slot) -> bool) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if slot.take_if(|slot| is_unwanted(slot)).is_some() {
                update(ring, index, libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 });
            }
        }
    }

    fn register(&mut self, ring: &Submitter, block: &Arc<Block>) -> Option<usize> {
        let index = self.slots.iter().position(Option::is_none).or_else(|| {
            (self.slots.len() < SLOTS).then(|| self.slots.push(None))?;
            Some(self.slots.len() - 1)
        })?;
        let memory = libc::iovec { iov_base: block.region().address().cast(), iov_len: block.region().len() };
        let lock = BlockLock::take(block).filter(|_| update(ring, index, memory));
        self.slots[index] = Some(Slot { block: Arc::downgrade(block), lock });
        Some(index)
    }
}

fn update(ring: &Submitter, index: usize, memory: libc::iovec) -> bool {
    // SAFETY: the kernel pins the pages for itself, and only sends, which name a live block, use the slot.
    unsafe { ring.register_buffers_update(index as u32, &[memory], None) }.is_ok()
}
