//! What collectives give when all goes well.

use std::thread;

use ringway::{Comm, Error, Op};

use super::{LARGE, block, total};
use crate::harness::{Job, announce, scratch, wait_for};

/// Runs every collective with blocks of about `len` elements. Odd ranks use the request forms.
fn check_all(world: &Comm, root: usize, len: usize) {
    let (rank, size, own) = (world.rank(), world.size(), block(world.rank(), len));
    let joined = |part: &dyn Fn(usize) -> Vec<u32>| (0..size).flat_map(part).collect::<Vec<_>>();
    let at_root = |values: &[u32]| if rank == root { values.to_vec() } else { Vec::new() };
    let check = |name: &str, output: Vec<u32>, expected: &[u32]| {
        assert!(output == expected, "{name} of {len} on rank {rank} of {size}, root {root}");
    };
    macro_rules! in_place {
        ($blocking:ident, $request:ident, ($($before:expr)?), ($($after:expr)?) => $expected:expr) => {{
            let mut data = own.clone();
            if rank % 2 == 0 {
                world.$blocking($($before,)? &mut data $(, $after)?).unwrap();
            } else {
                data = world.$request($($before,)? data $(, $after)?).wait().unwrap().buffer;
            }
            check(stringify!($blocking), data, &$expected);
        }};
    }
    macro_rules! apart {
        ($blocking:ident, $request:ident, ($($before:expr)?), $input:expr, ($($between:expr)?), ($($after:expr)?)
            => $expected:expr) => {{
            let (input, expected) = ($input.to_vec(), $expected);
            let mut output = vec![u32::MAX; expected.len()];
            if rank % 2 == 0 {
                world.$blocking($($before,)? &input, $($between,)? &mut output $(, $after)?).unwrap();
            } else {
                output = world.$request($($before,)? input, $($between,)? output $(, $after)?).wait().unwrap().buffer.1;
            }
            check(stringify!($blocking), output, &expected);
        }};
    }

    in_place!(broadcast, ibroadcast, (root), () => block(root, len));
    in_place!(reduce, ireduce, (root), (Op::Sum) => if rank == root { total(size, len) } else { own.clone() });
    in_place!(allreduce, iallreduce, (), (Op::Sum) => total(size, len));

    let len = if len == LARGE { len / size } else { len };
    let (own, all) = (block(rank, len), joined(&|rank| block(rank, len)));
    apart!(gather, igather, (root), own, (), () => at_root(&all));
    apart!(scatter, iscatter, (root), at_root(&all), (), () => &own);
    apart!(allgather, iallgather, (), own, (), () => &all);
    apart!(alltoall, ialltoall, (), joined(&|to| block(rank * size + to, len)), (), ()
        => joined(&|from| block(from * size + rank, len)));
    apart!(reduce_scatter, ireduce_scatter, (), block(rank, size * len), (), (Op::Sum)
        => total(size, size * len)[rank * len..][..len].to_vec());

    let count = |from: usize, to: usize| (from + 2 * to + 1) % 3 * len / 2;
    let counts = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
    let uneven = counts(&|rank| count(rank, 0));
    let (own, all) = (block(rank, uneven[rank]), joined(&|rank| block(rank, uneven[rank])));
    apart!(gatherv, igatherv, (root), own, (), (&uneven) => at_root(&all));
    apart!(scatterv, iscatterv, (root), at_root(&all), (&uneven), () => &own);
    apart!(allgatherv, iallgatherv, (), own, (), (&uneven) => &all);
    apart!(alltoallv, ialltoallv, (), joined(&|to| block(rank * size + to, count(rank, to))),
        (&counts(&|to| count(rank, to))), (&counts(&|from| count(from, rank)))
        => joined(&|from| block(from * size + rank, count(from, rank))));
}

#[test]
fn every_collective_gives_the_sequential_result() {
    for size in [1, 2, 5] {
        Job::new(size).run(|world| {
            for (nth, len) in [0, 3, 5_000, 30_000, LARGE].into_iter().enumerate() {
                check_all(world, nth % size, len);
            }
        });
    }
}

#[test]
fn small_blocks_are_relayed_among_many_ranks() {
    Job::new(11).run(|world| [1, 200, 17_000].into_iter().for_each(|len| check_all(world, len % 11, len)));
}

#[test]
fn collectives_need_no_buffering() {
    Job::new(4).set("memory_budget", "0").set("eager_limit", "0").run(|world| {
        [0, 3, 30_000].into_iter().for_each(|len| check_all(world, 1, len));
    });
}

#[test]
fn several_threads_and_lanes_carry_large_collectives() {
    Job::new(3)
        .set("progress_threads", 2)
        .set("bulk_lanes", 2)
        .set("cores", "none")
        .run(|world| check_all(world, 2, LARGE));
}

#[test]
fn nobody_leaves_a_barrier_early() {
    Job::new(5).run(|world| {
        for late in 0..world.size() {
            let note = scratch().join(format!("{}-{late}", world.stats().backend));
            if world.rank() == late {
                thread::sleep(std::time::Duration::from_millis(20));
                std::fs::write(&note, "").unwrap();
            }
            world.barrier().unwrap();
            assert!(note.exists());
        }
    });
}

#[test]
fn float_sums_have_the_same_bits_on_every_rank_and_run() {
    let printed = Job::new(6).run(|world| {
        for len in [5, 50_000] {
            let term = |value: &u32| (*value as f32 - 2e9) * 10f32.powi(*value as i32 % 7);
            let mut sums: Vec<f32> = block(world.rank(), len).iter().map(term).collect();
            sums[0] = f32::from_bits(f32::NAN.to_bits() + world.rank() as u32);
            world.allreduce(&mut sums, Op::Sum).unwrap();
            println!("{}", sums.iter().fold(0u32, |hash, sum| hash.wrapping_mul(31) ^ sum.to_bits()));
        }
    });
    assert!(printed.iter().all(|text| *text == printed[0]), "{printed:?}");
    // The last run is the mixed one, whose ranks lie on hosts in another way.
    let lines: Vec<&str> = printed[0].lines().collect();
    assert!(lines.len() == 8 && lines[..6].chunks(2).all(|run| run == &lines[..2]), "{lines:?}");
}

#[test]
fn requests_finish_with_no_call_from_the_application() {
    Job::new(4).run(|world| {
        let (sum, copy) = (
            world.iallreduce(block(world.rank(), LARGE), Op::Sum),
            world.ibroadcast(1, block(world.rank(), LARGE)),
        );
        // Rank 0 depends on all the others, which make no call until it has its results.
        if world.rank() != 0 {
            wait_for("rank 0 has its results");
        }
        assert!(
            sum.wait().unwrap().buffer == total(4, LARGE) && copy.wait().unwrap().buffer == block(1, LARGE)
        );
        announce("rank 0 has its results");
    });
}

#[test]
fn many_collectives_overlap_and_ignore_other_messages() {
    Job::new(3).run(|world| {
        let anything = world.irecv_vec::<u8>(ringway::Source::Any, ringway::Tag::Any);
        let len = |nth: usize| if nth.is_multiple_of(50) { 100_000 } else { nth };
        let sums: Vec<_> =
            (0..200).map(|nth| world.iallreduce(block(world.rank(), len(nth)), Op::Sum)).collect();
        for (nth, sum) in sums.into_iter().enumerate().rev() {
            sum.cancel();
            let done = sum.wait().unwrap();
            assert!(done.status.tag == nth as u64 && done.buffer == total(3, len(nth)));
        }
        anything.cancel();
        assert_eq!(anything.wait().unwrap_err().error, Error::Cancelled);
        world.barrier().unwrap();
    });
}

#[test]
fn a_dropped_request_still_serves_the_others() {
    Job::new(3).run(|world| {
        let sum = world.iallreduce(block(world.rank(), LARGE), Op::Sum);
        if world.rank() == 1 {
            drop(sum);
            return ["0 has it", "2 has it"].into_iter().for_each(wait_for);
        }
        assert!(sum.wait().unwrap().buffer == total(3, LARGE));
        announce(&format!("{} has it", world.rank()));
    });
}

#[test]
fn a_pool_buffer_is_reduced_by_its_element_type_and_never_as_untyped_bytes() {
    Job::new(2).run_processes(|_| {
        let engine = crate::harness::start();
        let world = engine.world();
        let mut floats = engine.buffer_of::<f32>(1000).unwrap();
        floats.fill(1.5);
        assert_eq!(*world.iallreduce(floats, Op::Sum).wait().unwrap().buffer, [3.0; 1000]);

        let mut untyped = engine.buffer(8).unwrap();
        untyped.copy_from_slice([1.5f32.to_ne_bytes(); 2].as_flattened());
        let failed = world.iallreduce(untyped, Op::Sum).wait().unwrap_err();
        let mut untyped = failed.buffer;
        for error in [
            failed.error,
            world.reduce(0, &mut untyped[4..], Op::Max).unwrap_err(),
            world.reduce_scatter(&untyped, &mut [0; 4], Op::Product).unwrap_err(),
        ] {
            assert!(matches!(&error, Error::InvalidArgument(text) if text.contains("buffer_of")), "{error}");
        }
        world.allreduce(&mut untyped, Op::BitOr).unwrap();
        assert_eq!(untyped[4..], 1.5f32.to_ne_bytes());

        // This takes the same memory from the pool.
        drop(untyped);
        let mut bytes = engine.buffer_of::<u8>(8).unwrap();
        bytes.fill(2);
        world.allreduce(&mut bytes, Op::Sum).unwrap();
        assert_eq!(*bytes, [4; 8]);
        assert!(engine.buffer_of::<u64>(usize::MAX / 4).is_err());
        engine.close().unwrap();
    });
}
