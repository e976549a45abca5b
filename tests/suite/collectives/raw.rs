//! The forms that only `ringway::raw` has: displacements, calls in place, scans and reducers.

use std::ptr::{from_mut, from_ref};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use ringway::raw::{self, Collective, Operand, Pattern, Queue, Reducer, RequestId, Requests};
use ringway::{Comm, Config, ElementType, Engine, Error, Op, Result};

use super::{LARGE, block, total};
use crate::harness::{self, Job, PATIENCE, announce, wait_for};

const SUM: Op = Op::Sum;
const GAP: u32 = 0xdead;

fn reading<T: Pod>(values: &[T]) -> Operand {
    Operand::new(from_ref(cast_slice(values)), ElementType::of::<T>())
}

fn writing<T: Pod>(values: &mut [T]) -> Operand {
    Operand::new(from_mut(cast_slice_mut(values)), ElementType::of::<T>())
}

/// The whole of a buffer, and a part of it.
fn whole_and_part(values: &mut [u32], start: usize, len: usize) -> [Operand; 2] {
    assert!(start + len <= values.len());
    let (address, whole) = (values.as_mut_ptr(), (0, size_of_val(values)));
    [whole, (start, 4 * len)].map(|(start, len_bytes)| {
        Operand::new(
            std::ptr::slice_from_raw_parts(address.wrapping_add(start).cast(), len_bytes),
            ElementType::U32,
        )
    })
}

fn nothing() -> Operand {
    Operand::empty(ElementType::U32)
}

fn run(comm: &Comm, collective: Collective<'_>) -> Result<()> {
    // SAFETY: every test makes its operands from buffers that it leaves alone until this returns.
    unsafe { comm.as_raw().collective(&collective) }.map(drop)
}

/// Blocks with a gap after each, beginning with that of rank `first`. Gives their displacements too.
fn spread(blocks: &[Vec<u32>], first: usize) -> (Vec<u32>, Vec<usize>) {
    let (mut values, mut displacements) = (Vec::new(), vec![0; blocks.len()]);
    for rank in (0..=first).rev().chain(first + 1..blocks.len()) {
        displacements[rank] = values.len();
        values.extend(blocks[rank].iter().chain(&[GAP]));
    }
    (values, displacements)
}

/// A 2 by 2 upper triangular matrix. Its size is no power of two.
type Matrix = [u32; 3];

fn product([a, b, c]: Matrix, [d, e, f]: Matrix) -> Matrix {
    [a.wrapping_mul(d), a.wrapping_mul(e).wrapping_add(b.wrapping_mul(f)), c.wrapping_mul(f)]
}

fn matrices(rank: usize, len: usize) -> Vec<Matrix> {
    cast_slice::<u32, Matrix>(&block(rank, 3 * len)).iter().map(|&[a, b, c]| [a | 1, b, c << 1 | 1]).collect()
}

/// The products of the matrices of so many ranks.
fn products(ranks: usize, len: usize) -> Vec<Matrix> {
    let step = |left: Vec<Matrix>, rank| {
        left.into_iter().zip(matrices(rank, len)).map(|(a, b)| product(a, b)).collect()
    };
    (1..ranks).fold(matrices(0, len), step)
}

/// It panics on any thread but the one that made it, and on memory that is not aligned or not whole matrices.
fn multiplier() -> Reducer {
    let caller = thread::current().id();
    Reducer::new(size_of::<Matrix>(), false, move |left, right| {
        assert_eq!(thread::current().id(), caller);
        let pairs = cast_slice::<u8, Matrix>(left).iter().zip(cast_slice_mut(right));
        pairs.for_each(|(&left, right)| *right = product(left, *right));
    })
}

#[test]
fn each_rank_places_its_blocks_as_it_likes_and_the_gaps_are_untouched() {
    Job::new(4).run(|world| {
        let rank = world.rank();
        for len in [3, LARGE / 4] {
            let counts = &[len, 0, 2 * len, 1];
            let blocks: Vec<_> = (0..4).map(|rank| block(rank, counts[rank])).collect();
            let (all, displacements) = spread(&blocks, rank);

            for pattern in [Pattern::Allgatherv { counts }, Pattern::Gatherv { root: 2, counts }] {
                let mut output = vec![GAP; all.len()];
                let gather = Collective::new(pattern, reading(&blocks[rank]), writing(&mut output));
                run(world, gather.with_output_displacements(&displacements)).unwrap();
                assert!(output == all || pattern.root().is_some() && rank != 2);
            }

            let mut own = vec![0; counts[rank]];
            let scatter =
                Collective::new(Pattern::Scatterv { root: 3, counts }, reading(&all), writing(&mut own));
            run(world, scatter.with_input_displacements(&displacements)).unwrap();
            assert!(own == blocks[rank]);

            let pattern = Pattern::ReduceScatterv { op: SUM, counts };
            let reduce = Collective::new(pattern, reading(&all), writing(&mut own));
            run(world, reduce.with_input_displacements(&displacements)).unwrap();
            assert!(own.iter().copied().eq(blocks[rank].iter().map(|value| value.wrapping_mul(4))));

            let (expected, places) = spread(&vec![blocks[rank].clone(); 4], 3 - rank);
            let mut output = vec![GAP; expected.len()];
            let pattern = Pattern::Alltoallv { input_counts: counts, output_counts: &[counts[rank]; 4] };
            let alltoall = Collective::new(pattern, reading(&all), writing(&mut output));
            run(world, alltoall.with_input_displacements(&displacements).with_output_displacements(&places))
                .unwrap();
            assert!(output == expected);
        }
    });
}

#[test]
fn one_buffer_can_serve_as_input_and_output() {
    Job::new(3).run(|world| {
        let rank = world.rank();
        let in_place = |pattern: Pattern<'_>, input, output| {
            run(world, Collective::new(pattern, input, output).in_place()).unwrap()
        };
        for len in [2, LARGE / 2] {
            let (own, all) = (rank * len..(rank + 1) * len, [0, 1, 2].map(|rank| block(rank, len)).concat());
            let only_own =
                || [0, 1, 2].map(|nth| if nth == rank { block(rank, len) } else { vec![0; len] }).concat();

            let mut data = only_own();
            let [whole, part] = whole_and_part(&mut data, own.start, len);
            in_place(Pattern::Allgather, part, whole);
            assert!(data == all);

            let mut data = only_own();
            let [whole, part] = whole_and_part(&mut data, own.start, len);
            in_place(Pattern::Gather { root: 1 }, if rank == 1 { nothing() } else { part }, whole);
            assert!(data == if rank == 1 { all.clone() } else { only_own() });

            let mut data = vec![0; if rank == 1 { 0 } else { len }];
            in_place(Pattern::Scatter { root: 1 }, reading(&all), writing(&mut data));
            assert!(rank == 1 || data == block(rank, len));

            let mut data = [0, 1, 2].map(|to| block(3 * rank + to, len)).concat();
            in_place(Pattern::Alltoall, nothing(), writing(&mut data));
            assert!(data == [0, 1, 2].map(|from| block(3 * from + rank, len)).concat());

            let (mut data, totals) = (block(rank, 3 * len), total(3, 3 * len));
            let [whole, part] = whole_and_part(&mut data, own.start, len);
            in_place(Pattern::ReduceScatter { op: SUM }, whole, part);
            let mut expected = block(rank, 3 * len);
            expected[own.clone()].copy_from_slice(&totals[own]);
            assert!(data == expected);

            // Rank 1's result moves down by one element, over itself.
            let (counts, start) = (&[1, 3 * len - 2, 1], [0, 1, 3 * len - 1][rank]);
            let mut data = block(rank, 3 * len);
            in_place(Pattern::ReduceScatterv { op: SUM, counts }, nothing(), writing(&mut data));
            assert!(data[..counts[rank]] == totals[start..][..counts[rank]]);

            // Rank 0's own block is empty, so its two buffers do not overlap.
            let (counts, start) = (&[0, 3 * len - 1, 1], [0, 0, 3 * len - 1][rank]);
            let mut data = block(rank, 3 * len);
            let [whole, part] = whole_and_part(&mut data, start, counts[rank]);
            in_place(Pattern::ReduceScatterv { op: SUM, counts }, whole, part);
            assert!(data[start..][..counts[rank]] == totals[start..][..counts[rank]]);
        }
    });
}

#[test]
fn reductions_and_scans_take_a_separate_input() {
    Job::new(3).run(|world| {
        let rank = world.rank();
        for len in [2, LARGE] {
            let (input, untouched) = (block(rank, len), vec![GAP; len]);
            for (pattern, ranks) in [
                (Pattern::Allreduce { op: SUM }, 3),
                (Pattern::Reduce { root: 1, op: SUM }, if rank == 1 { 3 } else { 0 }),
                (Pattern::Scan { op: SUM }, rank + 1),
                (Pattern::Exscan { op: SUM }, rank),
            ] {
                let mut output = untouched.clone();
                run(world, Collective::new(pattern, reading(&input), writing(&mut output))).unwrap();
                assert!(
                    output == if ranks == 0 { untouched.clone() } else { total(ranks, len) },
                    "{pattern:?}"
                );
                assert!(input == block(rank, len));
            }
        }
    });
}

#[test]
fn a_reducer_that_does_not_commute_is_applied_in_rank_order_on_the_callers_thread() {
    Job::new(5).run(|world| {
        let (rank, reducer) = (world.rank(), multiplier());
        for len in [5, 1000, 100_000] {
            let (input, all) = (matrices(rank, len), products(5, len));
            let check = |pattern, expected: &[Matrix]| {
                let mut output = vec![[0; 3]; expected.len()];
                let collective = Collective::new(pattern, reading(&input), writing(&mut output));
                run(world, collective.with_reducer(&reducer)).unwrap();
                assert!(output == expected, "{pattern:?} of {len}");
            };
            check(Pattern::Allreduce { op: SUM }, &all);
            check(Pattern::Reduce { root: 3, op: SUM }, if rank == 3 { &all } else { &[] });
            check(Pattern::ReduceScatter { op: SUM }, &all[rank * len / 5..][..len / 5]);
            check(Pattern::Scan { op: SUM }, &products(rank + 1, len));
            check(Pattern::Exscan { op: SUM }, &if rank == 0 { Vec::new() } else { products(rank, len) });
        }
    });
}

#[test]
fn a_reducer_runs_and_is_dropped_with_the_lock_free_while_its_request_is_polled() {
    /// Takes the engine's lock when it is used, and again when it is dropped.
    struct Probe(Comm, mpsc::Sender<()>);

    impl Probe {
        fn take_lock(&self) {
            self.0.dup().unwrap();
        }
    }

    impl Drop for Probe {
        fn drop(&mut self) {
            self.take_lock();
            self.1.send(()).unwrap();
        }
    }

    Job::new(2).run(|world| {
        let (sender, dropped) = mpsc::channel();
        let probe = Probe(world.clone(), sender);
        let reducer = Reducer::new(64, true, move |left, right| {
            probe.take_lock();
            assert!(
                left.as_ptr().addr() % 64 == 0 || right.as_ptr().addr() % 64 == 0,
                "one of them is scratch"
            );
            right[0] += left[0];
        });
        let (mut data, raw) = ([1u8; 65], world.as_raw());
        let odd = usize::from(data.as_ptr().addr() % 2 == 0);
        let allreduce =
            Collective::new(Pattern::Allreduce { op: SUM }, nothing(), writing(&mut data[odd..][..64]));
        // SAFETY: `data` is left alone until the request is done.
        let id = unsafe { raw.icollective(&allreduce.with_reducer(&reducer)) }.unwrap();
        drop(reducer);
        let completion =
            std::iter::repeat_with(|| raw.requests().test(id).unwrap()).flatten().next().unwrap();
        completion.result().unwrap();
        assert_eq!(data[odd], 2);
        dropped.recv_timeout(PATIENCE).unwrap();
    });
}

#[test]
fn a_wait_across_engines_runs_the_reducers_of_them_all() {
    type Item<'a> = (&'a Requests, RequestId);
    // Each waits for the collective. The other request ends only after that, and its engine is the one that is polled.
    let waits: [fn(Item<'_>, Item<'_>); 4] = [
        |collective, other| {
            let queue = Queue::new();
            let keys = [collective, other].map(|(requests, id)| queue.push(requests, id, ()));
            assert_eq!(queue.pop(Some(PATIENCE)), Ok((keys[0], ())));
        },
        |collective, other| {
            let queue = Queue::new();
            let keys = [collective, other].map(|(requests, id)| queue.push(requests, id, ()));
            harness::eventually("it ends", || queue.pop(Some(Duration::ZERO)) == Ok((keys[0], ())));
        },
        |collective, other| {
            let queue = Queue::new();
            queue.push(other.0, other.1, "other");
            thread::scope(|scope| {
                // Either order must work. The pause makes it likely that the wait has begun.
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(50));
                    queue.push(collective.0, collective.1, "collective")
                });
                assert_eq!(queue.pop(Some(PATIENCE)), Ok((1, "collective")));
            });
        },
        |collective, other| assert_eq!(raw::wait_all(&[other, collective]).unwrap().len(), 2),
    ];

    struct EndsOther(Requests, RequestId);

    impl Wake for EndsOther {
        fn wake(self: Arc<Self>) {
            self.0.end_custom(self.1).unwrap();
        }
    }

    Job::new(2).run(|world| {
        let lone = Engine::start(Config::default().rank(0).size(1)).unwrap();
        let (lone_world, reducer, requests) = (lone.world(), multiplier(), world.as_raw().requests());
        let others = lone_world.as_raw().requests();
        for (number, wait) in waits.into_iter().enumerate() {
            let mut data = matrices(world.rank(), 100_000);
            let allreduce = Collective::new(Pattern::Allreduce { op: SUM }, nothing(), writing(&mut data));
            // SAFETY: `data` is left alone until the request is done.
            let id = unsafe { world.as_raw().icollective(&allreduce.with_reducer(&reducer)) }.unwrap();
            // SAFETY: it uses no memory.
            let other = unsafe { lone_world.as_raw().begin_custom() }.unwrap();
            let hook = Waker::from(Arc::new(EndsOther(others.clone(), other)));
            if number == waits.len() - 1 && requests.add_hook(id, &hook).unwrap() {
                hook.wake();
            }
            wait((requests, id), (others, other));
            assert!(data == products(2, 100_000), "wait {number}");
        }
    });
}

#[test]
fn a_typed_wait_across_engines_runs_the_reducers_of_them_all() {
    struct Sends(Comm);

    impl Wake for Sends {
        fn wake(self: Arc<Self>) {
            drop(self.0.isend(0, 0, vec![7u8]));
        }
    }

    Job::new(2).run(|world| {
        let lone = Engine::start(Config::default().rank(0).size(1)).unwrap();
        let (mut data, reducer) = (matrices(world.rank(), 100_000), multiplier());
        let allreduce = Collective::new(Pattern::Allreduce { op: SUM }, nothing(), writing(&mut data));
        // SAFETY: `data` is left alone until the request is done.
        let id = unsafe { world.as_raw().icollective(&allreduce.with_reducer(&reducer)) }.unwrap();
        // The first request ends only after the collective.
        let hook = Waker::from(Arc::new(Sends(lone.world())));
        if world.as_raw().requests().add_hook(id, &hook).unwrap() {
            hook.wake();
        }
        let requests = [lone.world().irecv_vec::<u8>(0, 0).erase(), world.ibarrier().erase()];
        assert!(ringway::wait_all(requests).iter().all(Result::is_ok));
        assert!(data == products(2, 100_000));
    });
}

#[test]
fn messages_still_arrive_while_a_reducer_runs() {
    Job::new(2).run(|world| {
        let (rank, comm) = (world.rank(), world.clone());
        let reducer = Reducer::new(1, true, move |left, right| {
            harness::meet("in the reducer", rank, 2);
            drop(comm.isend(1 - rank, 0, vec![0u8]));
            // The statistics read no lane, so another thread must.
            harness::eventually("the message arrives", || {
                comm.stats().peers.iter().any(|peer| peer.unexpected_messages > 0)
            });
            right[0] += left[0];
        });
        let mut data = [1u8];
        run(
            world,
            Collective::new(Pattern::Allreduce { op: SUM }, nothing(), writing(&mut data))
                .with_reducer(&reducer),
        )
        .unwrap();
        assert_eq!(data, [2]);
        harness::meet("seen", rank, 2);
    });
}

#[test]
fn a_reducer_that_panics_fails_the_collective_on_every_rank_that_depends_on_it() {
    Job::new(4).run(|world| {
        let rank = world.rank();
        let reducer = Reducer::new(4, true, move |_, _| assert_ne!(rank, 2, "this is meant to fail"));
        let mut data = block(rank, LARGE);
        let allreduce = Collective::new(Pattern::Allreduce { op: SUM }, nothing(), writing(&mut data));
        let result = run(world, allreduce.with_reducer(&reducer));
        assert!(matches!(result, Err(Error::ReducerPanicked { rank: 2, .. })), "{result:?}");
        world.barrier().unwrap();
    });
}

#[test]
fn closing_ends_a_collective_whose_reducer_nobody_has_run() {
    Job::new(2).run_processes(|rank| {
        let engine = crate::harness::start();
        let (world, mut data) = (engine.world(), matrices(rank, 1));
        let (raw, alive) = (world.as_raw(), Arc::new(()));
        let held = alive.clone();
        let reducer = Reducer::new(12, false, move |left, right| {
            let _ = &held;
            right.copy_from_slice(left);
        });
        // Rank 1 has to combine what rank 0 sends, but makes no call until it closes.
        let scan = Collective::new(Pattern::Scan { op: SUM }, nothing(), writing(&mut data));
        // SAFETY: `data` is left alone until the request is done.
        let id = unsafe { raw.icollective(&scan.with_reducer(&reducer)) }.unwrap();
        drop(reducer);
        if rank == 0 {
            engine.close().unwrap();
            announce("sent");
        } else {
            wait_for("sent");
            engine.close().unwrap();
        }
        let completion = raw.requests().wait_timeout(id, Some(Duration::ZERO)).unwrap().expect("it is done");
        match completion.result() {
            Ok(_) => assert_eq!(data, matrices(0, 1)),
            Err(error) => assert!(rank == 1 && matches!(error, Error::Closed), "{error}"),
        }
        assert_eq!(Arc::strong_count(&alive), 1);
    });
}

#[test]
fn ranks_that_differ_over_the_reducer_find_out() {
    Job::new(2).run(|world| {
        let (reducer, mut data) = (multiplier(), [0u32; 3]);
        let plain = Collective::new(Pattern::Allreduce { op: SUM }, nothing(), writing(&mut data));
        let error =
            run(world, if world.rank() == 0 { plain } else { plain.with_reducer(&reducer) }).unwrap_err();
        assert!(matches!(&error, Error::Mismatch(how) if how.contains("a reducer in rank order")), "{error}");
    });
}

#[test]
fn blocks_that_overlap_are_refused_and_the_other_ranks_are_told() {
    Job::new(2).run(|world| {
        let (input, mut output) = ([1u32; 2], [GAP; 4]);
        let displacements = [0, if world.rank() == 0 { 1 } else { 2 }];
        let allgather =
            Collective::new(Pattern::Allgatherv { counts: &[2, 2] }, reading(&input), writing(&mut output));
        match run(world, allgather.with_output_displacements(&displacements)).unwrap_err() {
            Error::InvalidArgument(why) => {
                assert_eq!(why, "allgatherv: the blocks of ranks 0 and 1 overlap in the output");
                assert_eq!((world.rank(), output), (0, [GAP; 4]));
            }
            error => assert!(world.rank() == 1 && matches!(error, Error::Mismatch(_)), "{error}"),
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_long_broadcast_of_records_can_be_received_as_bytes() {
    Job::new(3).run(|world| {
        let sent = matrices(0, 100_001);
        if world.rank() == 0 {
            world.broadcast(0, &mut sent.clone()).unwrap();
        } else {
            let mut bytes = vec![0u8; size_of_val(&sent[..])];
            world.broadcast(0, &mut bytes).unwrap();
            assert!(bytes == cast_slice::<Matrix, u8>(&sent));
        }
    });
}

#[test]
fn half_precision_sums_have_the_same_bits_on_every_rank() {
    fn check<T: Pod>(world: &Comm, narrow: fn(f32) -> T, widen: fn(T) -> f32) {
        for len in [7, 50_001] {
            let term = |rank: usize, index: usize| narrow((index % 97 + 1) as f32 / (rank + 3) as f32);
            let mut sums: Vec<T> = (0..len).map(|index| term(world.rank(), index)).collect();
            world.allreduce(&mut sums, SUM).unwrap();
            for (index, &sum) in sums.iter().enumerate() {
                let exact: f32 = (0..3).map(|rank| widen(term(rank, index))).sum();
                assert!((widen(sum) / exact - 1.0).abs() < 0.01);
            }
            let mut first = sums.clone();
            world.broadcast(0, &mut first).unwrap();
            assert!(cast_slice::<T, u8>(&first) == cast_slice::<T, u8>(&sums));
        }
    }
    Job::new(3).run(|world| {
        check(world, f16::from_f32, f16::to_f32);
        check(world, bf16::from_f32, bf16::to_f32);
    });
}
