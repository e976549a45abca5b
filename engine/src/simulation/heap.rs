//! An allocator that knows how much of the heap each simulated host holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// What a typical allocator adds to each block.
const OVERHEAD_BYTES: usize = 16;

const ALIGNED_FROM_BYTES: usize = 4096;
const CACHE_LINE_BYTES: usize = 64;

const NOBODY: u8 = u8::MAX;

#[global_allocator]
static ALLOCATOR: Tagging = Tagging;

thread_local! {
    static PAYER: Cell<u8> = const { Cell::new(NOBODY) };
    static HELD_BYTES: [Cell<usize>; 64] = const { [const { Cell::new(0) }; 64] };
}

/// Keeps the host that made each block in a byte behind it.
struct Tagging;

/// Makes a host, or nobody, the owner of what this thread allocates from now on.
pub(super) fn charge_to(host: Option<usize>) {
    PAYER.set(host.map_or(NOBODY, |host| host as u8));
}

pub(super) fn held_bytes(host: usize) -> usize {
    HELD_BYTES.with(|held| held[host].get())
}

fn book(host: u8, layout: Layout, change: fn(usize, usize) -> usize) {
    if host != NOBODY {
        HELD_BYTES.with(|held| {
            held[usize::from(host)].update(|bytes| change(bytes, layout.size() + OVERHEAD_BYTES))
        });
    }
}

/// The padding before a long payload follows its place in a cache line, so a seed replays only if that place is always the same.
fn tagged(layout: Layout) -> Option<Layout> {
    let alignment = if layout.size() >= ALIGNED_FROM_BYTES { CACHE_LINE_BYTES } else { 1 };
    Layout::from_size_align(layout.size() + 1, layout.align().max(alignment)).ok()
}

// SAFETY: each block is the start of one that the system gave, with no less alignment and one byte more.
unsafe impl GlobalAlloc for Tagging {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(tagged) = tagged(layout) else {
            return std::ptr::null_mut();
        };
        // SAFETY: the size is not zero.
        let block = unsafe { System.alloc(tagged) };
        if !block.is_null() {
            // SAFETY: that is the block's last byte.
            unsafe { block.add(layout.size()).write(PAYER.get()) };
            book(PAYER.get(), layout, usize::wrapping_add);
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made this block, with this longer layout and its tag.
        unsafe {
            book(block.add(layout.size()).read(), layout, usize::wrapping_sub);
            System.dealloc(block, tagged(layout).unwrap_unchecked());
        }
    }
}
