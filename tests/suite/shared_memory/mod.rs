//! What is particular to the lanes between the ranks of one host. The other topics run over both kinds of lane.

mod containers;
mod faults;
mod hosts;
mod transfers;

use std::ops::DerefMut;

use ringway::{Comm, Engine, LaneKind};

use crate::harness::{self, Job, assert_pattern, eventually, pattern};

/// Many chunks, and a last one that is short.
const LARGE: usize = (6 << 20) + 12_345;

/// A job that runs once, and whose ranks must share memory.
fn sharing(size: usize) -> Job {
    Job::new(size).set("shared_memory", "on").set("backend", "auto")
}

fn lane_to(world: &Comm, rank: usize) -> Option<LaneKind> {
    world.stats().peers.into_iter().find(|peer| peer.rank == rank)?.lane
}

/// `pattern(len, seed)`, in the pool or on the heap.
fn filled(engine: &Engine, is_pooled: bool, len: usize, seed: u64) -> Box<dyn DerefMut<Target = [u8]>> {
    let mut buffer: Box<dyn DerefMut<Target = [u8]>> =
        if is_pooled { Box::new(engine.buffer(len).unwrap()) } else { Box::new(vec![0; len]) };
    buffer.copy_from_slice(&pattern(len, seed));
    buffer
}

/// Has rank 0 send [`LARGE`] bytes to rank 1. A rank that `computes` makes no call until they have all come. Gives the bytes
/// that have been received through the ring, from the pool and through the kernel meanwhile.
fn transfer(engine: &Engine, tag: u64, is_pooled: bool, computes: [bool; 2]) -> [u64; 3] {
    let (world, event) = (engine.world(), format!("arrived-{tag}"));
    let counters = || {
        let stats = world.stats();
        [stats.shared_ring_bytes, stats.shared_pool_bytes, stats.shared_kernel_bytes]
    };
    let before = counters();
    if world.rank() == 0 {
        let data = filled(engine, is_pooled, LARGE, tag);
        world
            .scope(|scope| {
                let send = scope.isend(1, tag, &data[..]);
                if computes[0] {
                    harness::wait_for(&event);
                }
                send.wait().map(drop).unwrap();
            })
            .unwrap();
    } else {
        let mut buffer = vec![0u8; LARGE];
        let last = buffer.as_mut_ptr().wrapping_add(LARGE - 1);
        let receive = world.irecv(0, tag, buffer);
        // SAFETY: the request keeps the buffer. Any value will do for a byte that is being written.
        eventually("the last byte comes", || !computes[1] || unsafe { last.read_volatile() } != 0);
        assert_pattern(&receive.wait().unwrap().buffer, LARGE, tag);
        harness::announce(&event);
    }
    let after = counters();
    [0, 1, 2].map(|way| after[way] - before[way])
}
