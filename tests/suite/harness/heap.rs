//! Counts this process's use of the heap. The figures mean something only in a rank, which runs one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// How often any thread has allocated or resized.
pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

/// How far the live bytes rose above their starting level while `body` ran.
pub fn peak_growth_bytes(body: impl FnOnce()) -> usize {
    let before = live_bytes();
    PEAK_BYTES.store(before, Relaxed);
    body();
    PEAK_BYTES.load(Relaxed) - before
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(freed_bytes: usize, new_bytes: usize) {
    ALLOCATIONS.fetch_add(1, Relaxed);
    LIVE_BYTES.fetch_sub(freed_bytes, Relaxed);
    PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(new_bytes, Relaxed) + new_bytes, Relaxed);
}

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, new_bytes: usize) -> *mut u8 {
        count(layout.size(), new_bytes);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.realloc(address, layout, new_bytes) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.dealloc(address, layout) }
    }
}
