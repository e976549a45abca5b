//! What repeated collectives cost in memory.

use ringway::Op;

use super::{block, total};
use crate::harness::{Job, heap};

#[test]
fn a_repeated_allreduce_allocates_only_for_a_message_that_comes_early() {
    const CALLS: usize = 1000;
    for size in [1, 2] {
        Job::new(size).run(|world| {
            let repeat = || {
                for round in 0..CALLS {
                    let mut data = [round + world.rank()];
                    world.allreduce(&mut data, Op::Sum).unwrap();
                    assert_eq!(data, [size * round + size - 1]);
                }
            };
            repeat();
            let before = heap::allocations();
            repeat();
            let (allocations, messages) = (heap::allocations() - before, CALLS * (size - 1));
            assert!(allocations < messages + CALLS / 10, "{allocations} allocations in {CALLS} calls");
        });
    }
}

#[test]
fn little_memory_is_kept_for_calls_that_have_ended() {
    Job::new(2).run(|world| {
        let allreduce = |len| {
            let mut data = block(world.rank(), len);
            world.allreduce(&mut data, Op::Sum).unwrap();
            assert!(data == total(2, len));
        };
        allreduce(1 << 18);
        let before = heap::live_bytes();
        (16_000..16_200).chain((1 << 18)..(1 << 18) + 16).for_each(allreduce);
        let kept = heap::live_bytes().saturating_sub(before);
        assert!(kept < 3 << 20, "{kept} bytes are kept");
    });
}

#[test]
fn equal_calls_on_different_communicators_keep_to_their_own_members() {
    Job::new(4).run(|world| {
        let rank = world.rank();
        // Ranks 0 and 3 have the same number in both.
        let [row, column] = [rank / 2, rank % 2].map(|color| world.split(color as u64, 0).unwrap());
        for _ in 0..3 {
            for (comm, other) in [(&row, rank ^ 1), (&column, rank ^ 2)] {
                let mut members = [1u8 << rank];
                comm.allreduce(&mut members, Op::BitOr).unwrap();
                assert_eq!(members, [1 << rank | 1 << other]);
            }
        }
    });
}
