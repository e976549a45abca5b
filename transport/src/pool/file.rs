//! The file behind a pool whose buffers other processes may read.
//!
//! A mapping of a file would stay shared across a fork, so that parent and child would see each other's writes. So the
//! buffers in use are copied just before a fork, and in the child the copies take their places.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{SeekFrom, seek};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mremap_fixed};

use super::block::{map_private, unmap};
use crate::{ForkGeneration, Handle, PoolPlace, Region, Unshared, memory_file};

type Mapped = BTreeMap<usize, Arc<Extent>>;

/// The extents of all pools that are mapped, by address.
static MAPPED: Mutex<Mapped> = Mutex::new(BTreeMap::new());

thread_local! {
    /// What the thread that forks holds across the fork: the list, and for each entry its copy if it has one.
    static HELD: Cell<Option<ManuallyDrop<Copies>>> = const { Cell::new(None) };
}

struct Copies(MutexGuard<'static, Mapped>, Vec<Option<Region>>);

pub(super) struct PoolFile {
    file: Arc<Unshared<File>>,
    /// No part of the file is used twice, so a peer's mapping of a freed block never shows another.
    len_bytes: Mutex<u64>,
    /// The host promises no more memory than it has. Pages that it refused on first use would raise SIGBUS.
    allocates_at_once: bool,
}

/// The part of the file that one block maps.
pub(super) struct Extent {
    file: Arc<Unshared<File>>,
    range: Range<u64>,
    memory: Region,
    is_in_use: AtomicBool,
    generation: ForkGeneration,
}

impl PoolFile {
    pub(super) fn new() -> io::Result<PoolFile> {
        Ok(PoolFile {
            file: Arc::new(memory_file::create(c"ringway-pool")?),
            len_bytes: Mutex::new(0),
            allocates_at_once: std::fs::read("/proc/sys/vm/overcommit_memory")
                .is_ok_and(|mode| mode == b"2\n"),
        })
    }

    /// Puts a new part of the file in the place of a private mapping. If the file cannot grow, that mapping stays.
    ///
    /// # Safety
    /// The mapping must be the caller's alone. After an error it may be gone.
    pub(super) unsafe fn map_over(&self, memory: Region) -> io::Result<Option<Arc<Extent>>> {
        let Ok(range) = self.grow(memory.len() as u64) else { return Ok(None) };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        let (file, generation) = (self.file.clone(), ForkGeneration::current());
        let mut mapped = mapped();
        // SAFETY: the caller vouches for the place.
        unsafe { mmap(memory.address().cast(), memory.len(), access, flags, &**file, range.start) }?;
        let extent = Arc::new(Extent { file, range, memory, is_in_use: AtomicBool::new(false), generation });
        mapped.insert(memory.address().addr(), extent.clone());
        Ok(Some(extent))
    }

    fn grow(&self, more_bytes: u64) -> io::Result<Range<u64>> {
        let mut len_bytes = self.len_bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let range = *len_bytes..*len_bytes + more_bytes;
        memory_file::extend(&self.file, range.end)?;
        // A search for the end of a block's data stops at this hole, and does not go on through all later blocks.
        *len_bytes = range.end + rustix::param::page_size() as u64;
        if self.allocates_at_once {
            memory_file::allocate(&self.file, range.clone())
                .inspect_err(|_| memory_file::free(&self.file, range.clone()))?;
        }
        Ok(range)
    }
}

impl Extent {
    pub(super) fn locate(&self, part: Region) -> PoolPlace {
        let offset_bytes = (part.address().addr() - self.memory.address().addr()) as u64;
        PoolPlace { file: Handle(self.file.as_raw_fd()), block: self.range.clone(), offset_bytes }
    }

    pub(super) fn set_in_use(&self, is_in_use: bool) {
        // Otherwise a buffer could be given out and filled after a fork has passed over it.
        let _mapped = is_in_use.then(mapped);
        self.is_in_use.store(is_in_use, Ordering::Relaxed);
    }

    /// Has `unmap` end the mapping, and frees its memory.
    pub(super) fn release(&self, unmap: impl FnOnce()) {
        if self.generation.is_forked() {
            return unmap();
        }
        // The list stays locked, so that no fork finds the mapping without its entry.
        let mut mapped = mapped();
        let _entry = mapped.remove(&self.memory.address().addr());
        unmap();
        drop(mapped);
        memory_file::free(&self.file, self.range.clone());
    }

    /// A private copy. Pages that were never touched take no memory, in the file or in the copy.
    fn copy(&self) -> Option<Region> {
        let (copy, file) = (map_private(self.memory.len()).ok()?, &**self.file);
        let mut at = self.range.start;
        while let Some(start) = seek(file, SeekFrom::Data(at)).ok().filter(|&start| start < self.range.end) {
            at = seek(file, SeekFrom::Hole(start)).map_or(self.range.end, |end| end.min(self.range.end));
            let skipped = (start - self.range.start) as usize;
            let part = copy.after(skipped).first((at - start) as usize);
            // SAFETY: the copy is new, and zeroed.
            let part = unsafe { std::slice::from_raw_parts_mut(part.address(), part.len()) };
            // The file can be read whatever protects the block's pages.
            if file.read_exact_at(part, start).is_err() {
                // SAFETY: nothing else has the copy.
                unsafe { unmap(copy) };
                return None;
            }
        }
        Some(copy)
    }
}

fn mapped() -> MutexGuard<'static, Mapped> {
    MAPPED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn before_fork() {
    let mapped = mapped();
    let copy = |extent: &Arc<Extent>| extent.is_in_use.load(Ordering::Relaxed).then(|| extent.copy())?;
    let copies = mapped.values().map(copy).collect();
    HELD.set(Some(ManuallyDrop::new(Copies(mapped, copies))));
}

pub(crate) fn in_parent() {
    if let Some(Copies(_mapped, copies)) = HELD.take().map(ManuallyDrop::into_inner) {
        // SAFETY: only the child uses the copies.
        copies.into_iter().flatten().for_each(|copy| unsafe { unmap(copy) });
    }
}

pub(crate) fn in_child() {
    let Some(Copies(mut mapped, copies)) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    for (extent, copy) in mapped.values().zip(&copies) {
        let (address, len) = (extent.memory.address().cast(), extent.memory.len());
        // SAFETY: the place is the block's, and the copy is not used again. A block that has no copy is spare, or there
        // was no memory for one. It is made inaccessible, since wrong bytes would be worse than a crash.
        unsafe {
            let moved =
                copy.map(|copy| mremap_fixed(copy.address().cast(), len, len, MremapFlags::MAYMOVE, address));
            if !matches!(moved, Some(Ok(_))) {
                let _ = mmap_anonymous(address, len, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::FIXED);
            }
        }
    }
    // Freeing is left out: the allocator may not be ready for use in the child yet.
    std::mem::forget((std::mem::take(&mut *mapped), copies));
}
