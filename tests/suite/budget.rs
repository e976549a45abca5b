//! Much that is pending: what the memory budget holds, and what waiting costs.

use std::time::{Duration, Instant};
use std::{fs, thread};

use ringway::{Error, Op, Source, Tag};

use crate::harness::{self, Job, pattern, recv_pattern};

#[test]
fn ranks_that_all_send_before_they_receive_finish_under_half_of_the_budget() {
    const SIZE: usize = 8;
    for len in [8, 20_000] {
        Job::new(SIZE).set("memory_budget", "2MiB").set("backend", "auto").run(|world| {
            let count = ((1 << 20) - 1) / (len + 512) / SIZE;
            let peers = || (0..SIZE).map(|step| (world.rank() + step) % SIZE);
            for peer in peers() {
                (0..count).for_each(|_| _ = world.send(peer, 1, &pattern(len, 1)).unwrap());
            }
            world.barrier().unwrap();
            peers().for_each(|peer| (0..count).for_each(|_| _ = recv_pattern(world, peer, 1, len)));
        });
    }
}

#[test]
fn messages_on_a_dropped_communicator_are_discarded_and_counted_and_their_sends_end() {
    for budget in ["64KiB", "0"] {
        Job::new(2).set("memory_budget", budget).run(|world| {
            for is_dropped_first in [false, true] {
                let comm = Some(world.dup().unwrap()).filter(|_| world.rank() == 1 || !is_dropped_first);
                world.barrier().unwrap();
                let Some(comm) = comm.as_ref().filter(|_| world.rank() == 1) else {
                    world.barrier().unwrap();
                    continue;
                };
                let sends: Vec<_> = (0..100).map(|nth| comm.isend(0, 0, vec![0u8; nth * 4000])).collect();
                let synchronous = comm.issend(0, 0, vec![0u8]);
                let collective = comm.iallreduce(vec![0u64; 1 << 16], Op::Sum);
                world.barrier().unwrap();
                assert!(ringway::wait_all(sends).iter().all(Result::is_ok));
                assert!(matches!(synchronous.wait().unwrap_err().error, Error::Discarded { rank: 0, .. }));
                assert!(matches!(collective.wait().unwrap_err().error, Error::Mismatch(_)));
            }
            world.barrier().unwrap();
            let stats = world.stats();
            assert!(world.rank() == 1 || stats.discarded_messages >= 202, "{}", stats.discarded_messages);
            assert_eq!(stats.peers.iter().map(|peer| peer.unexpected_messages).sum::<u64>(), 0);
        });
    }
}

#[test]
fn a_late_rank_hears_of_every_collective_that_a_loss_has_failed() {
    const COUNT: usize = 3000;
    Job::new(4).expect_killed(0).run(|world| {
        harness::meet("started", world.rank(), 4);
        match world.rank() {
            0 => harness::signal(0, harness::Signal::KILL),
            // In a broadcast from rank 0, it hears from rank 2.
            3 => harness::wait_for("failed-2"),
            _ => {}
        }
        let requests: Vec<_> = (0..COUNT).map(|_| world.dup().unwrap().ibroadcast(0, vec![0u8; 8])).collect();
        for outcome in ringway::wait_all(requests) {
            assert!(matches!(outcome.unwrap_err().error, Error::PeerLost { rank: 0, .. }));
        }
        harness::announce(&format!("failed-{}", world.rank()));
        harness::wait_for("failed-3");
        assert!(world.try_probe(Source::Any, Tag::Any).is_err());
    });
}

#[test]
fn waiting_collectives_send_no_more_for_being_many() {
    Job::new(2).on_link("").set("backend", "auto").run(|world| {
        world.barrier().unwrap();
        if world.rank() == 1 {
            harness::wait_for("measured");
        }
        let barriers: Vec<_> = (0..5000).map(|_| world.ibarrier()).collect();
        if world.rank() == 0 {
            let sent_bytes = || -> u64 {
                let counters = fs::read_to_string("/proc/net/dev").unwrap();
                counters.split("lo:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
            };
            thread::sleep(Duration::from_millis(1500));
            let (start, before) = (Instant::now(), sent_bytes());
            thread::sleep(Duration::from_secs(2));
            // Asking about each of them twice a second would take ten times as much.
            let rate = (sent_bytes() - before) as f64 / start.elapsed().as_secs_f64();
            assert!(rate < 50_000.0, "{rate} bytes a second");
            harness::announce("measured");
        }
        assert!(ringway::wait_all(barriers).iter().all(Result::is_ok));
    });
}

#[test]
fn a_closing_rank_that_holds_a_message_answers_any_number_of_receives() {
    Job::new(2).set("memory_budget", "0").set("backend", "auto").run(|world| {
        if world.rank() == 1 {
            harness::wait_for("posted");
            return drop(world.isend(0, 0, pattern(9, 0)));
        }
        let receives: Vec<_> = (1..600_000).map(|tag| world.irecv(1, tag, Vec::<u8>::new())).collect();
        harness::announce("posted");
        for receive in receives {
            assert!(matches!(receive.wait().unwrap_err().error, Error::PeerClosed { rank: 1, .. }));
        }
        recv_pattern(world, 1, 0, 9);
    });
}
