//! Which message goes to which receive: order, wildcards, probes, truncation and sending to oneself.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ringway::{Comm, Error, SendBuffer, Source, Tag, wait_all};

use crate::harness::{self, Job, assert_pattern, pattern, recv_pattern};

/// Empty, copied beside its frame, eager, and through a bulk lane.
const SIZES: [usize; 4] = [0, 25, 20_000, 300_000];

/// The rules must hold whether messages wait at the receiver or, with no budget, at the sender.
fn with_and_without_a_budget(size: usize, body: impl Fn(&Comm)) {
    for budget in ["16MiB", "0"] {
        Job::new(size).set("memory_budget", budget).run(&body);
    }
}

#[test]
fn messages_of_mixed_sizes_match_in_the_order_sent() {
    with_and_without_a_budget(2, |world| {
        let messages = || (0..120).map(|number| (number, SIZES[number as usize * 7 / 3 % 4]));
        if world.rank() == 0 {
            let sends = messages().map(|(number, len)| world.isend(1, number % 3, pattern(len, number)));
            return wait_all(sends).into_iter().for_each(|outcome| drop(outcome.unwrap()));
        }
        for (number, len) in messages() {
            let source = if number % 2 == 0 { Source::Any } else { Source::Rank(0) };
            let tag = if number % 5 < 3 { Tag::Any } else { Tag::Is(number % 3) };
            let done = world.recv_vec::<u8>(source, tag).unwrap();
            assert_eq!((done.status.source, done.status.tag), (0, number % 3));
            assert_pattern(&done.buffer, len, number);
        }
    });
}

#[test]
fn receives_match_in_the_order_posted_whatever_their_wildcards() {
    with_and_without_a_budget(2, |world| {
        if world.rank() == 0 {
            harness::wait_for("posted");
            return (0..16u32).for_each(|number| _ = world.send(1, u64::MAX, &[number]).unwrap());
        }
        let unrelated = [world.irecv(0, 0, vec![0u32]), world.irecv(1, Tag::Any, vec![0u32])];
        let receive = |number: usize| {
            let source = [Source::Rank(0), Source::Any][number % 2];
            world.irecv(source, [Tag::Is(u64::MAX), Tag::Any][number * 3 / 5 % 2], vec![0u32])
        };
        let receives: Vec<_> = (0..16).map(receive).collect();
        harness::announce("posted");
        let numbers: Vec<_> = wait_all(receives).into_iter().map(|done| done.unwrap().buffer[0]).collect();
        assert_eq!(numbers, Vec::from_iter(0..16));
        assert!(!unrelated[1].is_done());
    });
}

#[test]
fn a_receive_picks_its_source_and_tag_from_among_others() {
    with_and_without_a_budget(3, |world| {
        let tag = |source: usize, index: usize| (source * 10 + index) as u64;
        if world.rank() > 0 {
            let tags = (0..4).map(|index| (tag(world.rank(), index), SIZES[index]));
            return tags.for_each(|(tag, len)| drop(world.isend(0, tag, pattern(len, tag))));
        }
        for index in (0..4).rev() {
            assert_eq!(recv_pattern(world, Source::Any, tag(2, index), SIZES[index]).source, 2);
        }
        for index in 0..4 {
            assert_eq!(world.recv_vec::<u8>(1, Tag::Any).unwrap().status.tag, tag(1, index));
        }
    });
}

#[test]
fn every_kind_of_buffer_travels_and_comes_back() {
    fn send<B: SendBuffer>(world: &Comm, buffer: B) {
        let memory = buffer.memory();
        assert_eq!(world.isend(1, 0, buffer).wait().unwrap().buffer.memory(), memory, "it was copied");
    }
    Job::new(2).run_processes(|rank| {
        let engine = harness::start();
        let world = &engine.world();
        for len in [24, 300_000] {
            let bytes = pattern(len, 0);
            let floats = || (0..len / 8).map(|index| index as f64);
            if rank == 0 {
                let mut pooled = engine.buffer(len).unwrap();
                pooled.copy_from_slice(&bytes);
                send(world, pooled);
                send(world, BytesMut::from(&bytes[..]));
                send(world, Arc::<[u8]>::from(&bytes[..]));
                send(world, Bytes::from(bytes.clone()));
                send(world, &*bytes.leak());
                send(world, floats().collect::<Vec<_>>());
                send(world, floats().collect::<Box<[_]>>());
                continue;
            }
            assert_pattern(&world.irecv(0, 0, BytesMut::zeroed(len)).wait().unwrap().buffer, len, 0);
            assert_pattern(&world.irecv(0, 0, engine.buffer(len).unwrap()).wait().unwrap().buffer, len, 0);
            assert_pattern(
                &world.irecv(0, 0, vec![0; len].into_boxed_slice()).wait().unwrap().buffer,
                len,
                0,
            );
            assert_pattern(&world.recv_vec(0, 0).unwrap().buffer, len, 0);
            recv_pattern(world, 0, 0, len);
            assert!(world.recv_vec::<f64>(0, 0).unwrap().buffer.into_iter().eq(floats()));
            assert!(world.irecv(0, 0, vec![-1f64; len / 8]).wait().unwrap().buffer.into_iter().eq(floats()));
        }
        engine.close().unwrap();
    });
}

#[test]
fn a_short_message_leaves_the_rest_of_the_buffer_and_its_length_alone() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            SIZES.iter().for_each(|&len| _ = world.send(1, 0, &pattern(len, 0)).unwrap());
            world.send(1, 0, &[1u8, 1, 1, 1, 2]).unwrap();
            return;
        }
        for len in SIZES {
            let done = world.irecv(0, 0, vec![0u8; len + 100]).wait().unwrap();
            assert_eq!((done.status.bytes, &done.buffer[len..]), (len as u64, &[0; 100][..]));
            assert_pattern(&done.buffer[..len], len, 0);
        }
        let padded = world.recv_vec::<[u8; 4]>(0, 0).unwrap();
        assert_eq!((padded.status.bytes, padded.buffer), (5, vec![[1; 4], [2, 0, 0, 0]]));
    });
}

#[test]
fn a_message_too_long_fails_that_receive_alone_with_its_true_length() {
    with_and_without_a_budget(2, |world| {
        for (len, posted_first) in SIZES[1..].iter().flat_map(|&len| [(len, true), (len, false)]) {
            if world.rank() == 0 {
                world.recv::<u8>(1, 1, &mut []).unwrap();
                (0..2).for_each(|_| _ = world.send(1, 7, &pattern(len, 7)).unwrap());
                continue;
            }
            let post = || world.irecv(0, 7, vec![0u8; len - 1]);
            let early = posted_first.then(post);
            world.send::<u8>(0, 1, &[]).unwrap();
            let late = || world.probe(0, 7).map(|_| post()).unwrap();
            let failed = early.unwrap_or_else(late).wait().unwrap_err();
            let Error::Truncated { rank: 0, tag: 7, length, capacity, .. } = failed.error else {
                panic!("{failed}")
            };
            assert_eq!((length, capacity + 1), (len as u64, len as u64));
            assert!(failed.buffer == vec![0; len - 1], "the buffer was written to");
            recv_pattern(world, 0, 7, len);
        }
    });
}

#[test]
fn mistakes_are_explained_and_give_the_buffer_back() {
    Job::new(1).run(|world| {
        let failed = world.isend(1, 0, vec![5u8]).wait().unwrap_err();
        assert_eq!(failed.to_string(), "dest = 1: this communicator has ranks 0 to 0");
        assert_eq!(failed.buffer, [5]);
        assert!(matches!(world.recv(usize::MAX, 0, &mut [0u8]), Err(Error::InvalidArgument(_))));
        assert!(matches!(world.try_probe(1, 0), Err(Error::InvalidArgument(_))));

        world.send(0, 0, &[1u8]).unwrap();
        assert!(matches!(world.sendrecv(1, 0, &[0u8], 0, 0, &mut [0u8]), Err(Error::InvalidArgument(_))));
        let failed = world.irecv(0, 0, Vec::<u8>::with_capacity(8)).wait().unwrap_err();
        assert!(failed.to_string().contains("its length, not its capacity"), "{failed}");
    });
}

#[test]
fn a_rank_can_send_to_itself_in_either_order() {
    with_and_without_a_budget(1, |world| {
        for len in SIZES {
            let receive = world.irecv(Source::Any, Tag::Any, vec![0u8; len]);
            world.ssend(0, 1, &pattern(len, 1)).unwrap();
            assert_pattern(&receive.wait().unwrap().buffer, len, 1);

            let sends = [2, 3].map(|tag| world.isend(0, tag, pattern(len, tag)));
            [3, 2].into_iter().for_each(|tag| _ = recv_pattern(world, 0, tag, len));
            assert!(wait_all(sends).iter().all(Result::is_ok));
        }
    });
}

#[test]
fn a_small_send_to_oneself_is_buffered_while_peers_hold_most_of_the_credit() {
    Job::new(3).set("memory_budget", "1MiB").run(|world| {
        const COUNT: usize = 2000;
        if world.rank() > 0 {
            (0..COUNT).for_each(|_| drop(world.isend(0, 0, vec![0u8; 1000])));
            world.send::<u8>(0, 1, &[]).unwrap();
            return;
        }
        (1..3).for_each(|source| _ = world.recv::<u8>(source, 1, &mut []).unwrap());
        assert!(world.isend(0, 0, vec![0u8; 8]).is_done());
        (0..=2 * COUNT).for_each(|_| _ = world.recv(Source::Any, 0, &mut [0u8; 1000]).unwrap());
    });
}

#[test]
fn a_synchronous_send_waits_for_the_match_and_a_probe_is_no_match() {
    with_and_without_a_budget(2, |world| {
        for len in SIZES {
            if world.rank() == 0 {
                let send = world.issend(1, 0, pattern(len, 0));
                world.recv::<u8>(1, 1, &mut []).unwrap();
                let send = send.wait_timeout(Duration::from_millis(10)).expect_err("it is unmatched");
                world.send::<u8>(1, 1, &[]).unwrap();
                assert_eq!(send.wait().unwrap().status.bytes, len as u64);
            } else {
                world.probe(0, 0).unwrap();
                world.sendrecv::<u8, u8>(0, 1, &[], 0, 1, &mut []).unwrap();
                recv_pattern(world, 0, 0, len);
            }
        }
    });
}

#[test]
fn a_ring_of_sendrecv_calls_does_not_deadlock() {
    with_and_without_a_budget(3, |world| {
        let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
        for len in SIZES {
            let (outgoing, mut incoming) = (pattern(len, next as u64), vec![0u8; len]);
            assert_eq!(
                world.sendrecv(next, 0, &outgoing, previous, 0, &mut incoming).unwrap().source,
                previous
            );
            assert_pattern(&incoming, len, world.rank() as u64);
        }
    });
}

#[test]
fn probes_describe_a_message_and_leave_it() {
    with_and_without_a_budget(2, |world| {
        if world.rank() == 0 {
            harness::wait_for("probing");
            return (0..).zip(SIZES).for_each(|(tag, len)| drop(world.isend(1, tag, pattern(len, tag))));
        }
        assert_eq!(world.try_probe(Source::Any, Tag::Any), Ok(None));
        let early = world.iprobe(Source::Any, 2).wait_timeout(Duration::from_millis(5)).unwrap_err();
        harness::announce("probing");
        assert_eq!(early.wait().unwrap().status.bytes, SIZES[2] as u64);
        harness::eventually("polling finds the last message", || world.try_probe(0, 3).unwrap().is_some());
        for (tag, len) in (0..).zip(SIZES) {
            let [first, again] = [(); 2].map(|()| world.probe(Source::Any, Tag::Any).unwrap());
            assert_eq!((first.source, first.tag, first.bytes, first), (0, tag, len as u64, again));
            recv_pattern(world, 0, tag, len);
        }
    });
}

#[test]
fn a_claimed_message_goes_to_its_claimant_alone_and_a_dropped_one_is_discarded() {
    with_and_without_a_budget(2, |world| {
        for len in SIZES {
            if world.rank() == 0 {
                let sends = (0..4).map(|number| world.isend(1, 9, pattern(len, number)));
                assert!(wait_all(sends).iter().all(Result::is_ok));
                continue;
            }
            let (first, mut second) = (world.claim(Source::Any, Tag::Any).unwrap(), None);
            harness::eventually("polling claims one", || {
                second = world.try_claim(0, 9).unwrap();
                second.is_some()
            });
            drop(world.claim(0, 9).unwrap());
            assert_pattern(&world.recv_vec(0, 9).unwrap().buffer, len, 3);
            assert_pattern(&second.unwrap().irecv(vec![0u8; len]).wait().unwrap().buffer, len, 1);
            let mut buffer = vec![0u8; first.status().bytes as usize];
            assert_eq!(first.recv(&mut buffer).unwrap().tag, 9);
            assert_pattern(&buffer, len, 0);
        }
    });
}

#[test]
fn threads_that_claim_from_one_stream_get_each_message_once() {
    const COUNT: u64 = 400;
    let len = |tag: u64| SIZES[tag as usize % 4] + tag as usize;
    with_and_without_a_budget(2, |world| {
        if world.rank() == 0 {
            return (0..COUNT).for_each(|tag| _ = world.send(1, tag, &pattern(len(tag), tag)).unwrap());
        }
        let take = |_| {
            let message = world.claim(0, Tag::Any).unwrap();
            let (tag, buffer) = (message.status().tag, vec![0u8; message.status().bytes as usize]);
            assert_pattern(&message.irecv(buffer).wait().unwrap().buffer, len(tag), tag);
            tag
        };
        let mut tags: Vec<u64> = thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| (0..COUNT / 4).map(take).collect::<Vec<_>>()));
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        tags.sort_unstable();
        assert_eq!(tags, Vec::from_iter(0..COUNT));
    });
}

#[test]
fn many_threads_converse_on_one_communicator() {
    for spin in ["50us", "0"] {
        Job::new(2).set("spin", spin).run(|world| {
            let converse = |tag| {
                for turn in 0..200 {
                    let len = if turn % 25 < 2 { 300_000 } else { turn };
                    if turn % 2 == world.rank() {
                        world.send(1 - world.rank(), tag, &pattern(len, tag)).unwrap();
                    } else {
                        recv_pattern(world, Source::Any, tag, len);
                    }
                }
            };
            thread::scope(|scope| (0..8).for_each(|tag| drop(scope.spawn(move || converse(tag)))));
        });
    }
}
