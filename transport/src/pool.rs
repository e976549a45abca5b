//! Buffers that are cheap to send from: whole mappings, in huge pages where the kernel offers them, which a
//! ring registers instead of pinning them for every send, and which other ranks of the host can read.

mod block;
pub(crate) mod file;
mod lock;

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub(crate) use self::block::Block;
use self::file::PoolFile;
pub(crate) use self::lock::BlockLock;
use crate::placement::Affinity;
use crate::{ForkGeneration, Region};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Up to this length a block is private. No message of its would be lent, and mappings of a file cannot merge, so each
/// takes one of the 65,530 that a process may have.
const PRIVATE_BYTES: usize = 256 << 10;

/// Returned buffers are kept for reuse up to this total.
const MAX_SPARE_BYTES: usize = 128 << 20;

/// A source of [`PoolBuffer`]s.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    affinity: Affinity,
    generation: ForkGeneration,
    blocks: Mutex<Blocks>,
    /// Made for the first buffer. Without it, blocks are private.
    file: OnceLock<Option<PoolFile>>,
}

#[derive(Default)]
struct Blocks {
    /// By address.
    in_use: BTreeMap<usize, Arc<Block>>,
    /// By length.
    spare: BTreeMap<usize, Vec<Arc<Block>>>,
    spare_bytes: usize,
}

/// Bytes from a [`Pool`], aligned to a page. They return to it when dropped.
pub struct PoolBuffer {
    block: Arc<Block>,
    len: usize,
    pool: Pool,
}

impl Pool {
    /// A pool of private memory, on the NUMA node of this affinity.
    pub fn new(affinity: Affinity) -> Pool {
        Pool::with_file(affinity, OnceLock::from(None))
    }

    /// The same, of memory that [`Sharing`](crate::Sharing) can offer to other processes. Most hosts give that no huge pages.
    pub fn shareable(affinity: Affinity) -> Pool {
        Pool::with_file(affinity, OnceLock::new())
    }

    /// A buffer of `len` bytes: zeroes, or whatever an earlier buffer of this pool held.
    pub fn take(&self, len: usize) -> io::Result<PoolBuffer> {
        let unit = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { rustix::param::page_size() };
        let block_bytes = len.max(1).checked_next_multiple_of(unit).ok_or(io::ErrorKind::OutOfMemory)?;
        let spare = self.blocks().take_spare(block_bytes);
        let file = || {
            (block_bytes > PRIVATE_BYTES).then(|| self.0.file.get_or_init(|| PoolFile::new().ok()))?.as_ref()
        };
        let block =
            spare.map_or_else(|| Block::map(block_bytes, &self.0.affinity, file()).map(Arc::new), Ok)?;
        block.set_in_use(true);
        self.blocks().in_use.insert(block.region().address().addr(), block.clone());
        Ok(PoolBuffer { block, len, pool: self.clone() })
    }

    /// The block that holds all of a region.
    pub(crate) fn block_of(&self, region: Region) -> Option<Arc<Block>> {
        let start = region.address().addr();
        let blocks = self.blocks();
        let (&base, block) = blocks.in_use.range(..=start).next_back()?;
        (start + region.len() <= base + block.region().len()).then(|| block.clone())
    }

    fn with_file(affinity: Affinity, file: OnceLock<Option<PoolFile>>) -> Pool {
        Pool(Arc::new(Shared {
            affinity,
            generation: ForkGeneration::current(),
            blocks: Mutex::default(),
            file,
        }))
    }

    fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.0.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Blocks {
    fn take_spare(&mut self, block_bytes: usize) -> Option<Arc<Block>> {
        self.spare.get_mut(&block_bytes)?.pop().inspect(|_| self.spare_bytes -= block_bytes)
    }
}

impl Deref for PoolBuffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is mapped, initialised, at least `len` long, and used by this buffer alone.
        unsafe { std::slice::from_raw_parts(self.block.region().address(), self.len) }
    }
}

impl DerefMut for PoolBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.block.region().address(), self.len) }
    }
}

impl Drop for PoolBuffer {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that is not there.
        if self.pool.0.generation.is_forked() {
            return;
        }
        self.block.set_in_use(false);
        let mut blocks = self.pool.blocks();
        blocks.in_use.remove(&self.block.region().address().addr());
        let block_bytes = self.block.region().len();
        if blocks.spare_bytes + block_bytes <= MAX_SPARE_BYTES {
            blocks.spare_bytes += block_bytes;
            blocks.spare.entry(block_bytes).or_default().push(self.block.clone());
        }
    }
}
