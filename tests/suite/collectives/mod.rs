//! Collectives between real processes.

mod communicators;
mod faults;
mod raw;
mod results;
mod reuse;

/// More than any pipeline has in flight at once, and no multiple of a segment.
const LARGE: usize = 700_001;

/// Values that differ from rank to rank, and from place to place.
fn block(seed: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index.wrapping_mul(2_654_435_761).wrapping_add(seed as u32 * 7919)).collect()
}

/// The sum of the blocks of `ranks` ranks.
fn total(ranks: usize, len: usize) -> Vec<u32> {
    let seeds = (0..ranks as u32).sum::<u32>() * 7919;
    block(0, len).iter().map(|value| value.wrapping_mul(ranks as u32).wrapping_add(seeds)).collect()
}
