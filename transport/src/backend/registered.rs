//! One ring's table of registered buffers. A block of the pool is registered when it is first sent from.

use std::sync::{Arc, Weak};

use io_uring::Submitter;

use crate::pool::Block;
use crate::{Pool, Region};

const SLOTS: usize = 256;

pub(super) struct Registered {
    pool: Pool,
    slots: Vec<Slot>,
}

enum Slot {
    Free,
    Holds(Weak<Block>),
    /// The kernel refused this block, so it is not asked again.
    Refused(Weak<Block>),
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
        let is_for_block = |slot: &Slot| match slot {
            Slot::Holds(known) | Slot::Refused(known) => known.as_ptr() == Arc::as_ptr(&block),
            Slot::Free => false,
        };
        let index = match self.slots.iter().position(is_for_block) {
            Some(index) => index,
            None => self.register(ring, &block)?,
        };
        matches!(self.slots[index], Slot::Holds(_)).then_some(index as u16)
    }

    /// Unpins the pages of blocks that have been unmapped.
    pub(super) fn sweep(&mut self, ring: &Submitter) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if matches!(slot, Slot::Holds(block) | Slot::Refused(block) if block.strong_count() == 0) {
                update(ring, index, libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 });
                *slot = Slot::Free;
            }
        }
    }

    fn register(&mut self, ring: &Submitter, block: &Arc<Block>) -> Option<usize> {
        let index = self.slots.iter().position(|slot| matches!(slot, Slot::Free)).or_else(|| {
            (self.slots.len() < SLOTS).then(|| self.slots.push(Slot::Free))?;
            Some(self.slots.len() - 1)
        })?;
        let memory = libc::iovec { iov_base: block.region().address().cast(), iov_len: block.region().len() };
        let slot = if update(ring, index, memory) { Slot::Holds } else { Slot::Refused };
        self.slots[index] = slot(Arc::downgrade(block));
        Some(index)
    }
}

fn update(ring: &Submitter, index: usize, memory: libc::iovec) -> bool {
    // SAFETY: the kernel pins the pages for itself, and only sends, which name a live block, use the slot.
    unsafe { ring.register_buffers_update(index as u32, &[memory], None) }.is_ok()
}
