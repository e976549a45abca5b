//! Buffers that show misuse. One that comes back is overwritten at once, and must then stay as it is.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::{Arc, LazyLock, Mutex};

use fastrand::Rng;
use ringway_transport::Region;
use ringway_transport::sim::World;

use super::threads;
use crate::{RecvBuffer, SendBuffer};

const MAX_BYTES: usize = 1 << 18;

/// What a receive's buffer starts with.
static BLANK: [u8; MAX_BYTES] = [0xEE; MAX_BYTES];

/// What a buffer holds once it is back.
static POISON: [u8; MAX_BYTES] = [0xDD; MAX_BYTES];

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..2 * MAX_BYTES).map(|_| rng.u8(..0xDD)).collect()
});

/// Keeps all buffers' memory until the simulation ends, as a kernel keeps lent pages.
pub(super) struct Arena {
    world: World,
    blocks: RefCell<Vec<Arc<Block>>>,
}

pub(super) struct Buffer {
    world: World,
    block: Arc<Block>,
}

/// A buffer's memory, and what became of it.
pub(super) struct Block {
    memory: Region,
    fate: Mutex<Fate>,
}

enum Fate {
    InUse,
    Bequeathed,
    /// The engine dropped it at this moment, with these contents.
    Dropped(u64, Vec<u8>),
    Over,
}

/// The payload of the message with this number.
pub(super) fn payload(number: usize, len_bytes: usize) -> &'static [u8] {
    &NOISE[number * 61 % MAX_BYTES..][..len_bytes]
}

pub(super) fn is_blank(bytes: &[u8]) -> bool {
    *bytes == BLANK[..bytes.len()]
}

impl Arena {
    pub(super) fn new(world: World) -> Arena {
        Arena { world, blocks: RefCell::default() }
    }

    pub(super) fn holding(&self, bytes: &[u8]) -> Buffer {
        let memory = Region::writing(Box::leak(Box::from(bytes)));
        let block = Arc::new(Block { memory, fate: Mutex::new(Fate::InUse) });
        self.blocks.borrow_mut().push(block.clone());
        Buffer { world: self.world.clone(), block }
    }

    pub(super) fn blank(&self, len_bytes: usize) -> Buffer {
        self.holding(&BLANK[..len_bytes])
    }

    /// Every buffer must have been dropped, and not written since.
    pub(super) fn check(&self) {
        for block in self.blocks.borrow().iter() {
            let is_back = matches!(*block.fate.lock().unwrap(), Fate::Dropped(..) | Fate::Over);
            assert!(is_back, "a buffer never came back");
            // SAFETY: the block owns the memory, and every thread has ended.
            let bytes = unsafe { &*block.bytes() };
            assert!(*bytes == POISON[..bytes.len()], "a buffer was written after it came back");
        }
    }
}

impl Buffer {
    /// A way to learn what becomes of the buffer if its request is dropped.
    pub(super) fn block(&self) -> Arc<Block> {
        self.block.clone()
    }
}

impl Block {
    /// The buffer's request is about to be dropped.
    pub(super) fn bequeath(&self) {
        *self.fate.lock().unwrap() = Fate::Bequeathed;
    }

    /// When the engine dropped it and what it then held, once that has happened.
    pub(super) fn take_remains(&self) -> Option<(u64, Vec<u8>)> {
        let mut fate = self.fate.lock().unwrap();
        let Fate::Dropped(moment, contents) = &mut *fate else { return None };
        Some((*moment, std::mem::take(contents)))
    }

    fn bytes(&self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.memory.address(), self.memory.len())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and neither the arena nor a buffer has the block any more.
        drop(unsafe { Box::from_raw(self.bytes()) });
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        assert!(!self.world.uses(self.block.memory), "a buffer came back while the kernel still used it");
        let is_bequeathed = matches!(*self.block.fate.lock().unwrap(), Fate::Bequeathed);
        let fate = if is_bequeathed { Fate::Dropped(threads::moment(), self.to_vec()) } else { Fate::Over };
        *self.block.fate.lock().unwrap() = fate;
        let len_bytes = self.len();
        self.copy_from_slice(&POISON[..len_bytes]);
    }
}

impl Deref for Buffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        // SAFETY: whoever has the buffer has its memory.
        unsafe { &*self.block.bytes() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.block.bytes() }
    }
}

// SAFETY: the block keeps the memory in one place, and only this buffer hands it out.
unsafe impl SendBuffer for Buffer {
    fn memory(&self) -> *const [u8] {
        self.block.bytes()
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl RecvBuffer for Buffer {
    fn memory_mut(&mut self) -> *mut [u8] {
        self.block.bytes()
    }
}
