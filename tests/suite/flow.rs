//! Floods, fairness, and progress that needs neither the application nor a spinning core.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Source, Tag, wait_all};

use crate::harness::{self, Job, assert_pattern, bulk_bytes, heap, pattern, process, recv_pattern};

#[test]
fn late_tag_is_delivered_past_a_full_budget_and_memory_stays_within_it() {
    const COUNT: u64 = 2500;
    const LATE: u64 = u64::MAX;
    const BUDGET_BYTES: usize = 1 << 20;
    for len in [0, 25, 2500] {
        Job::new(5).set("memory_budget", BUDGET_BYTES).deadline(3 * harness::PATIENCE).run(|world| {
            if world.rank() > 0 {
                let payload = Arc::<[u8]>::from(pattern(len, 0));
                harness::wait_for("measuring");
                (0..COUNT).for_each(|tag| drop(world.isend(0, tag, payload.clone())));
                drop(world.isend(0, LATE, pattern(len, LATE)));
                return harness::announce(&format!("flooded by {}", world.rank()));
            }
            let (expected, mut buffer, mut next_tags) = (pattern(len, 0), vec![0u8; len], [0; 5]);
            let growth_bytes = heap::peak_growth_bytes(|| {
                harness::announce("measuring");
                (1..5).for_each(|rank| harness::wait_for(&format!("flooded by {rank}")));
                (1..5).for_each(|rank| _ = recv_pattern(world, rank, LATE, len));
                for _ in 0..4 * COUNT {
                    buffer.fill(0);
                    let status = world.recv(Source::Any, Tag::Any, &mut buffer).unwrap();
                    assert!(status.tag == next_tags[status.source] && buffer == expected, "{status:?}");
                    next_tags[status.source] += 1;
                }
            });
            assert!(growth_bytes <= BUDGET_BYTES, "it grew by {growth_bytes} bytes");
        });
    }
}

#[test]
fn ranks_that_flood_each_other_and_receive_backwards_finish() {
    for budget in ["0", "8KiB", "64KiB"] {
        Job::new(3).set("memory_budget", budget).run(|world| {
            let messages = || (0..150).flat_map(|tag| (0..3).map(move |peer| (peer, tag, tag as usize * 9)));
            let sends: Vec<_> =
                messages().map(|(peer, tag, len)| world.isend(peer, tag, pattern(len, tag))).collect();
            messages().rev().for_each(|(peer, tag, len)| _ = recv_pattern(world, peer, tag, len));
            assert!(wait_all(sends).iter().all(Result::is_ok));
        });
    }
}

#[test]
fn no_sender_starves_another() {
    for (len, count) in [(25, 1000), (200_000, 200)] {
        Job::new(5).set("memory_budget", "64KiB").run(|world| {
            if world.rank() > 0 {
                // Each finds the receiver's budget already taken by those before it.
                harness::wait_for(&format!("turn of {}", world.rank()));
                let payload = Arc::<[u8]>::from(vec![0; len]);
                (0..count).for_each(|_| drop(world.isend(0, 0, payload.clone())));
                world.send::<u8>(0, 1, &[]).unwrap();
                return;
            }
            for rank in 1..5 {
                harness::announce(&format!("turn of {rank}"));
                world.recv::<u8>(rank, 1, &mut []).unwrap();
            }
            let mut buffer = vec![0u8; len];
            let take = |index| {
                // Shares mean something only while the receiver is the bottleneck, and not the senders' turn on a CPU.
                if index < 2 * count {
                    std::thread::sleep(Duration::from_micros(500));
                }
                world.recv(Source::Any, 0, &mut buffer).unwrap().source
            };
            let sources: Vec<_> = (0..4 * count).map(take).collect();
            let share = |rank| sources[..2 * count].iter().filter(|&&source| source == rank).count();
            let shares = [1, 2, 3, 4].map(share);
            assert!(shares.iter().all(|&share| share >= count / 10), "the first half went {shares:?}");
        });
    }
}

#[test]
fn a_small_message_overtakes_a_gibibyte_on_a_gigabit_link() {
    Job::new(2).on_link("--rate 1gbit").run_processes(|rank| {
        let engine = harness::start();
        let (world, buffer) = (engine.world(), vec![0u8; 1 << 30]);
        let large = if rank == 0 { world.isend(1, 0, buffer) } else { world.irecv(0, 0, buffer) };
        harness::eventually("the socket is full", || rank == 1 || bulk_bytes(&world) > 16 << 20);
        let round_trip = |_| {
            let start = Instant::now();
            match rank {
                0 => world.ssend(1, 1, &[0u8; 64]).unwrap(),
                _ => world.recv(0, 1, &mut [0u8; 64]).unwrap(),
            };
            start.elapsed()
        };
        // The best shows what the queues cost, and the others how busy the machine is.
        let best = (0..20).map(round_trip).min().unwrap();
        assert!(best < Duration::from_millis(25) && !large.is_done(), "{best:?}");
        harness::meet("measured", rank, 2);
        let _ = engine.close_timeout(Duration::ZERO);
    });
}

#[test]
fn transfers_on_a_link_not_yet_connected_finish_with_no_call() {
    const LEN: usize = 10_000_000;
    Job::new(4).on_link("--rate 1gbit").run(|world| {
        if world.rank() % 2 == 1 {
            return harness::wait_for("checked");
        }
        let peer = 2 - world.rank();
        let requests = [world.isend(peer, 0, pattern(LEN, 0)), world.irecv(peer, 0, vec![0u8; LEN])];
        let carried_bytes = || process::field("/proc/net/dev", "lo").parse::<usize>().unwrap();
        harness::eventually("the link has carried both", || carried_bytes() > 2 * LEN);
        thread::sleep(Duration::from_secs(1));
        assert!(requests.iter().all(|request| request.is_done()));
        wait_all(requests).into_iter().for_each(|done| assert_pattern(&done.unwrap().buffer, LEN, 0));
        harness::announce("checked");
    });
}

#[test]
fn the_tail_of_a_burst_leaves_with_no_further_call() {
    Job::new(2).set("peer_timeout", "off").run(|world| {
        for round in 0..20 {
            if world.rank() == 0 {
                let sends: Vec<_> = (0..50).map(|tag| world.isend(1, tag, &b"burst"[..])).collect();
                harness::wait_for(&format!("received {round}"));
                drop(sends);
            } else {
                (0..50).for_each(|tag| assert_eq!(world.recv_vec::<u8>(0, tag).unwrap().buffer, b"burst"));
                harness::announce(&format!("received {round}"));
            }
        }
    });
}

#[test]
fn a_waiting_rank_and_an_idle_one_use_next_to_no_cpu() {
    Job::new(2).run(|world| {
        let (peer, mut buffer) = (1 - world.rank(), vec![0u8; 1 << 20]);
        world.sendrecv(peer, 0, &pattern(1 << 20, 0), peer, 0, &mut buffer).unwrap();
        let before = process::cpu_time();
        if world.rank() == 0 {
            world.recv::<u8>(1, 1, &mut []).unwrap();
        } else {
            thread::sleep(Duration::from_secs(1));
            world.send::<u8>(0, 1, &[]).unwrap();
        }
        let used = process::cpu_time() - before;
        assert!(used < Duration::from_millis(30), "{used:?} of CPU in a second of waiting");
    });
}

#[test]
fn a_token_costs_each_of_sixteen_ranks_a_hop_and_not_a_lap() {
    const LAPS: u32 = 100;
    Job::new(16).run(|world| {
        let (rank, before, mut token) = (world.rank(), process::cpu_time(), [0u32]);
        for lap in 0..LAPS {
            if rank > 0 {
                world.recv(rank - 1, 0, &mut token).unwrap();
            }
            world.send((rank + 1) % 16, 0, &[token[0] + 1]).unwrap();
            if rank == 0 {
                world.recv(15, 0, &mut token).unwrap();
                assert_eq!(token, [16 * (lap + 1)]);
            }
        }
        // A rank that polled would use whole time slices, which are milliseconds.
        let per_lap = (process::cpu_time() - before) / LAPS;
        assert!(per_lap < Duration::from_millis(1), "{per_lap:?} of CPU for each lap");
    });
}

#[test]
fn the_steady_path_of_small_messages_allocates_at_most_once_a_message() {
    const COUNT: usize = 500;
    Job::new(2).run(|world| {
        let (peer, mut buffer) = (1 - world.rank(), [0u8; 25]);
        let mut ping_pong = || {
            for turn in 0..COUNT {
                match turn % 2 == peer {
                    true => world.send(peer, 0, &[1u8; 25]).unwrap(),
                    false => world.recv(peer, 0, &mut buffer).unwrap(),
                };
            }
        };
        let mut stream = || match peer {
            0 => (0..COUNT).for_each(|_| _ = world.recv(0, 1, &mut [0u8; 25]).unwrap()),
            _ => (0..COUNT).for_each(|_| _ = world.isend(1, 1, &[1u8; 25][..]).wait().unwrap()),
        };
        for (name, traffic) in [("ping-pong", &mut ping_pong as &mut dyn FnMut()), ("stream", &mut stream)] {
            let count = |_| {
                let before = heap::allocations();
                traffic();
                world.sendrecv::<u8, u8>(peer, 2, &[], peer, 2, &mut []).unwrap();
                heap::allocations() - before
            };
            // Tables grow to their working size in some rounds.
            let allocations = (0..4).map(count).min().unwrap();
            assert!(allocations <= COUNT + COUNT / 100, "{allocations} allocations in a {name} of {COUNT}");
        }
    });
}
