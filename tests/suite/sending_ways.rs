//! The three ways to send bulk data and their fallbacks, at every size that matters.

use ringway::{Comm, Config, Engine, Error, Stats, wait_all};

use crate::doctor::deny;
use crate::harness::{self, Job, Resource, assert_pattern, bulk_bytes, heap, pattern, process, recv_pattern};

const MIB: usize = 1 << 20;

/// Sends from rank 0 to rank 1, and gives rank 0 its statistics once they count all of it.
fn transfer(world: &Comm, len: usize, count: u64) -> Option<Stats> {
    if world.rank() == 1 {
        (0..count).for_each(|tag| _ = recv_pattern(world, 0, tag, len));
        return None;
    }
    let sends = (0..count).map(|tag| world.isend(1, tag, pattern(len, tag)));
    wait_all(sends).into_iter().for_each(|outcome| drop(outcome.unwrap()));
    assert_eq!(bulk_bytes(world), len as u64 * count);
    Some(world.stats())
}

#[test]
fn the_setting_picks_the_way_and_the_counters_show_it() {
    for zero_copy in ["auto", "always", "never"] {
        Job::new(2).over_tcp().set("zero_copy", zero_copy).run(|world| {
            let Some(stats) = transfer(world, 4 * MIB, 2) else { return };
            let counted = match (zero_copy, &*stats.backend) {
                ("always", "uring") => stats.zero_copy_bytes,
                ("never", _) => stats.copied_bytes,
                _ => stats.lent_bytes,
            };
            assert_eq!((counted, stats.registered_bytes), (8 * MIB as u64, 0), "{stats:?}");
            assert_eq!(stats.backend, std::env::var("RINGWAY_BACKEND").unwrap());
        });
    }
}

#[test]
fn a_caller_that_only_waits_reads_a_lane_that_its_thread_cannot_keep_up_with() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return harness::skip("it needs two CPUs");
    }
    let job = Job::new(2).over_tcp().set("local_rank", 0).set("local_size", 1);
    job.set("bulk_lanes", 3).set("progress_threads", 1).run(|world| {
        let (data, mut helped) = (pattern(16 * MIB + 1, 7), [0]);
        harness::eventually("the caller helps", || {
            if world.rank() == 0 {
                world.send(1, 7, &data).unwrap();
            } else {
                recv_pattern(world, 0, 7, data.len());
                helped = [world.stats().helped_bytes];
            }
            world.broadcast(1, &mut helped).unwrap();
            helped[0] > 8 * MIB as u64
        });
    });
}

#[test]
fn sizes_on_each_side_of_every_threshold_arrive_exactly() {
    // A frame's copy, the control connection's payloads, the two kinds of zero-copy, the eager limit, a wake-up,
    // and one chunk and two.
    let thresholds = [1, 512, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, MIB, 2 * MIB];
    let sizes = thresholds.map(|len| [len - 1, len, len + 1]).concat();
    for (zero_copy, eager_limit) in [("auto", "128KiB"), ("auto", "0"), ("always", "0"), ("never", "4MiB")] {
        Job::new(2).set("zero_copy", zero_copy).set("eager_limit", eager_limit).run(|world| {
            let peer = 1 - world.rank();
            let send = |&len: &usize| world.isend(peer, 0, pattern(len, len as u64));
            let receive = |&len: &usize| world.irecv(peer, 0, vec![0u8; len + 1]);
            // One rank's receives are early, and the other's late.
            let early: Vec<_> = sizes.iter().filter(|_| peer == 0).map(receive).collect();
            harness::meet("posted", world.rank(), 2);
            let sends: Vec<_> = sizes.iter().map(send).collect();
            let late = sizes.iter().map(|len| world.probe(peer, 0).map(|_| receive(len)).unwrap());
            for (&len, request) in sizes.iter().zip(early.into_iter().chain(late)) {
                let done = request.wait().unwrap();
                assert_eq!((done.status.bytes, done.buffer[len]), (len as u64, 0));
                assert_pattern(&done.buffer[..len], len, len as u64);
            }
            assert!(wait_all(sends).iter().all(Result::is_ok));
        });
    }
}

#[test]
fn messages_beyond_32_bit_lengths_arrive_exactly_with_no_second_copy() {
    const SIZES: [usize; 3] = [(1 << 31) - 1, 1 << 31, (1 << 32) + 1];
    /// The sender writes only a stamp this often, so most of its buffer takes no memory.
    const STRIDE_BYTES: usize = 1_000_003;
    if process::field("/proc/meminfo", "MemTotal").parse::<usize>().unwrap() < 11 << 20 {
        return harness::skip("it needs 11 GiB of memory");
    }
    let job = Job::new(2).deadline(5 * harness::PATIENCE);
    let body = |_| {
        let engine = harness::start();
        let world = engine.world();
        rustix::thread::disable_transparent_huge_pages(world.rank() == 0).unwrap();
        // Over TCP, pool buffers are in huge pages, which spare the receiver a million faults.
        let (mut buffer, zeroes) = (engine.buffer(SIZES[2]).unwrap(), vec![0u8; STRIDE_BYTES]);
        let growth_bytes = heap::peak_growth_bytes(|| {
            for len in SIZES {
                let message = &mut buffer[..len];
                if world.rank() == 0 {
                    (0..).zip(message.chunks_mut(STRIDE_BYTES)).for_each(|(number, piece)| {
                        piece[..8].copy_from_slice(&pattern(8, len as u64 + number));
                    });
                    message[len - 1] = 1;
                    world.send(1, 0, message).unwrap();
                    message[len - 1] = 0;
                    continue;
                }
                message.fill(0xff);
                assert_eq!(world.recv(0, 0, message).unwrap().bytes, len as u64);
                assert_eq!(std::mem::take(&mut message[len - 1]), 1);
                for (number, piece) in (0..).zip(message.chunks(STRIDE_BYTES)) {
                    assert_pattern(&piece[..8], 8, len as u64 + number);
                    assert!(piece[8..] == zeroes[8..piece.len()], "piece {number} of {len} bytes differs");
                }
            }
        });
        let resident_bytes = process::field("/proc/self/status", "VmHWM").parse::<usize>().unwrap() << 10;
        assert!(growth_bytes < MIB && resident_bytes < world.rank() * SIZES[2] + 256 * MIB);
        engine.close().unwrap();
    };
    job.clone().over_tcp().run_processes(body);
    job.set("backend", "auto").set("shared_memory", "on").run_processes(body);
}

#[test]
fn an_unprivileged_user_sends_64_mib_by_zero_copy_under_8_mib_of_locked_memory() {
    let job = Job::new(2).over_tcp().unprivileged().limit(Resource::Memlock, 8 << 20);
    job.set("backend", "uring").set("zero_copy", "always").run(|world| {
        let Some(stats) = transfer(world, 64 * MIB, 3) else { return };
        assert_eq!(stats.zero_copy_bytes, 3 * 64 * MIB as u64, "{stats:?}");
    });
}

#[test]
fn with_64_kib_of_locked_memory_64_mib_still_arrives() {
    for zero_copy in ["auto", "always"] {
        let job = Job::new(2).over_tcp().unprivileged().limit(Resource::Memlock, 64 << 10);
        job.set("backend", "auto").set("zero_copy", zero_copy).run(|world| {
            let Some(stats) = transfer(world, 64 * MIB, 1) else { return };
            assert_eq!(stats.zero_copy_bytes, 0, "{stats:?}");
            assert_eq!(stats.backend == "epoll", stats.fallback_reason.is_some(), "{stats:?}");
        });
    }
}

#[test]
fn where_seccomp_denies_the_ring_or_lending_64_mib_still_arrives() {
    for lending in [true, false] {
        Job::new(2).over_tcp().set("backend", "auto").run_processes(|_| {
            deny(libc::SYS_io_uring_setup);
            if !lending {
                deny(libc::SYS_vmsplice);
            }
            let engine = harness::start();
            if let Some(stats) = transfer(&engine.world(), 64 * MIB, 1) {
                assert_eq!((stats.lent_bytes > 0, stats.zero_copy_bytes), (lending, 0));
                assert_eq!(stats.backend, "epoll");
                assert!(stats.fallback_reason.unwrap().contains("Operation not permitted"));
            }
            engine.close().unwrap();
        });
    }
}

#[test]
fn asking_for_a_ring_that_is_denied_is_an_error() {
    Job::new(1).set("backend", "uring").run_processes(|_| {
        deny(libc::SYS_io_uring_setup);
        let error = Engine::start(Config::from_env().unwrap()).unwrap_err();
        assert!(matches!(error, Error::Config(_)) && error.to_string().contains("not permitted"), "{error}");
    });
}

#[test]
fn pool_buffers_are_sent_registered_while_locked_memory_lasts_and_outlive_the_engine() {
    let job =
        Job::new(2).over_tcp().unprivileged().limit(Resource::Memlock, 8 << 20).set("zero_copy", "always");
    job.run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        let mut kept = Vec::new();
        for (tag, len) in (0..).zip([2 * MIB, 2 * MIB, 16 * MIB]) {
            let mut buffer = engine.buffer(len).unwrap();
            if rank == 0 {
                buffer.copy_from_slice(&pattern(len, tag));
                world.isend(1, tag, buffer).wait().unwrap();
            } else {
                kept.push((world.irecv(0, tag, buffer).wait().unwrap().buffer, len, tag));
            }
        }
        let stats = engine.stats();
        if (rank, &*stats.backend) == (0, "uring") {
            assert_eq!((stats.registered_bytes, stats.zero_copy_bytes), (4 << 20, 20 << 20), "{stats:?}");
        }
        assert!(engine.buffer(0).unwrap().is_empty() && engine.buffer(usize::MAX).is_err());
        engine.close().unwrap();
        kept.into_iter().for_each(|(buffer, len, tag)| assert_pattern(&buffer, len, tag));
    });
}

#[test]
fn several_lanes_and_threads_carry_transfers_between_all_ranks() {
    for zero_copy in ["auto", "always"] {
        let job = Job::new(3)
            .over_tcp()
            .set("bulk_lanes", 3)
            .set("progress_threads", 2)
            .set("zero_copy", zero_copy);
        job.run(|world| {
            let len = |tag: u64| 5 * MIB + tag as usize;
            let pairs = || (0..3).flat_map(|peer| (0..3).map(move |tag| (peer, tag)));
            let sends: Vec<_> =
                pairs().map(|(peer, tag)| world.isend(peer, tag, pattern(len(tag), tag))).collect();
            for done in wait_all(pairs().map(|(peer, tag)| world.irecv_vec::<u8>(peer, tag))) {
                let done = done.unwrap();
                assert_pattern(&done.buffer, len(done.status.tag), done.status.tag);
            }
            assert!(wait_all(sends).iter().all(Result::is_ok));
        });
    }
}
