//! Buffers that are cheap to send from: whole mappings, in huge pages where the kernel offers them, which a
//! ring registers instead of pinning them for every send.

mod lock;

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

pub(crate) use self::lock::BlockLock;
use self::lock::LockCount;
use crate::placement::Affinity;
use crate::{ForkGeneration, Region};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Returned buffers are kept for reuse up to this total.
const MAX_SPARE_BYTES: usize = 128 << 20;

/// A source of [`PoolBuffer`]s.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    affinity: Affinity,
    generation: ForkGeneration,
    blocks: Mutex<Blocks>,
}

#[derive(Default)]
struct Blocks {
    /// By address.
    in_use: BTreeMap<usize, Arc<Block>>,
    /// By length.
    spare: BTreeMap<usize, Vec<Arc<Block>>>,
    spare_bytes: usize,
}

/// One anonymous mapping.
pub(crate) struct Block {
    memory: Region,
    lock_count: LockCount,
}

/// Bytes from a [`Pool`], aligned to a page. They return to it when dropped.
pub struct PoolBuffer {
    block: Arc<Block>,
    len: usize,
    pool: Pool,
}

impl Pool {
    /// A pool whose memory is on the NUMA node of this affinity.
    pub fn new(affinity: Affinity) -> Pool {
        Pool(Arc::new(Shared { affinity, generation: ForkGeneration::current(), blocks: Mutex::default() }))
    }

    /// A buffer of `len` bytes: zeroes, or whatever an earlier buffer of this pool held.
    pub fn take(&self, len: usize) -> io::Result<PoolBuffer> {
        let unit = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { rustix::param::page_size() };
        let block_bytes = len.max(1).checked_next_multiple_of(unit).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut blocks = self.blocks();
        let block = match blocks.spare.get_mut(&block_bytes).and_then(Vec::pop) {
            Some(block) => {
                blocks.spare_bytes -= block_bytes;
                block
            }
            None => Arc::new(Block::map(block_bytes, &self.0.affinity)?),
        };
        blocks.in_use.insert(block.memory.address().addr(), block.clone());
        Ok(PoolBuffer { block, len, pool: self.clone() })
    }

    /// The block that holds all of a region.
    pub(crate) fn block_of(&self, region: Region) -> Option<Arc<Block>> {
        let start = region.address().addr();
        let blocks = self.blocks();
        let (&base, block) = blocks.in_use.range(..=start).next_back()?;
        (start + region.len() <= base + block.memory.len()).then(|| block.clone())
    }

    fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.0.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Block {
    fn map(len: usize, affinity: &Affinity) -> io::Result<Block> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping disturbs nothing, and the advice, which is only a hint, is for that mapping.
        let address = unsafe {
            let address = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
            let _ = madvise(address, len, Advice::LinuxHugepage);
            address.cast()
        };
        affinity.bind_memory(address, len);
        Ok(Block { memory: Region::new(address, len), lock_count: LockCount::default() })
    }

    pub(crate) fn region(&self) -> Region {
        self.memory
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the mapping is this block's alone, and every buffer holds its block.
        let _ = unsafe { munmap(self.memory.address().cast(), self.memory.len()) };
    }
}

impl Deref for PoolBuffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is mapped, initialised, at least `len` long, and used by this buffer alone.
        unsafe { std::slice::from_raw_parts(self.block.memory.address(), self.len) }
    }
}

impl DerefMut for PoolBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.block.memory.address(), self.len) }
    }
}

impl Drop for PoolBuffer {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that is not there.
        if self.pool.0.generation.is_forked() {
            return;
        }
        let mut blocks = self.pool.blocks();
        blocks.in_use.remove(&self.block.memory.address().addr());
        let block_bytes = self.block.memory.len();
        if blocks.spare_bytes + block_bytes <= MAX_SPARE_BYTES {
            blocks.spare_bytes += block_bytes;
            blocks.spare.entry(block_bytes).or_default().push(self.block.clone());
        }
    }
}
