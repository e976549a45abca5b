//! Ranks that are killed, stopped or cut off.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{mem, thread};

use ringway::{Comm, Error, Source, Tag, wait_all};

use crate::harness::{
    self, Job, Signal, assert_pattern, bulk_bytes, exchange, filter, pattern, process, recv_pattern,
    stop_filtering,
};
use crate::startup::hosts::{become_host, cluster, ipv4};

const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// What a very busy machine may add. The default `peer_timeout` is well beyond it.
const MARGIN: Duration = Duration::from_secs(8);

fn impatient(size: usize) -> Job {
    Job::new(size).set("peer_timeout", format!("{PEER_TIMEOUT:?}"))
}

#[track_caller]
fn assert_lost(error: &Error, lost: usize) {
    assert!(matches!(error, Error::PeerLost { rank, .. } if *rank == lost), "{error}");
    assert!(error.to_string().starts_with(&format!("rank {lost} is lost: ")), "{error}");
}

/// Rank 2 meets its fate while a gibibyte, which takes many seconds, is on its way in each direction.
fn lose_one_of_three_in_mid_transfer(job: Job, fate: fn()) {
    job.on_link("--rate 1gbit").run(|world| {
        let rank = world.rank();
        let huge = || vec![0u8; 1 << 30];
        let mut doomed = match rank {
            1 => vec![world.issend(2, 1, vec![0u8])],
            _ => vec![world.isend(2 - rank, 0, huge()), world.irecv(2 - rank, 0, huge())],
        };
        harness::eventually("the transfer is under way", || rank == 1 || bulk_bytes(world) > 4 << 20);
        harness::meet("under way", rank, 3);
        let start = Instant::now();
        if rank == 2 {
            fate();
            return assert!(wait_all(doomed).iter().all(Result::is_err));
        }
        doomed.push(world.irecv(2, 1, vec![0u8]));
        wait_all(doomed)
            .into_iter()
            .for_each(|outcome| assert_lost(&outcome.map(drop).unwrap_err().error, 2));
        assert!(start.elapsed() < PEER_TIMEOUT + MARGIN);
        assert_lost(&world.send(2, 0, &[0u8]).unwrap_err(), 2);
        exchange(world, 1 - rank, 1 << 20);
    });
}

#[test]
fn a_killed_rank_fails_its_requests_by_name_and_the_others_carry_on() {
    for zero_copy in ["auto", "always", "never"] {
        let job = Job::new(3).set("zero_copy", zero_copy).expect_killed(2);
        lose_one_of_three_in_mid_transfer(job, || harness::signal(2, Signal::KILL));
    }
}

#[test]
fn a_stopped_rank_fails_its_requests_by_name_and_the_others_carry_on() {
    lose_one_of_three_in_mid_transfer(impatient(3).expect_stopped(2), || harness::signal(2, Signal::STOP));
}

#[test]
fn a_rank_whose_packets_are_dropped_fails_its_requests_by_name_and_the_others_carry_on() {
    // No acknowledgement comes, so on the ring only a reset can end the zero-copy sends.
    lose_one_of_three_in_mid_transfer(impatient(3).set("zero_copy", "always"), || {
        let mut rules =
            "add table inet cut; add chain inet cut off { type filter hook input priority 0; };".to_owned();
        for (local, peer) in process::sockets() {
            let (here, there) =
                (local.port(), peer.map_or("1-65535".to_owned(), |peer| peer.port().to_string()));
            rules += &format!("add rule inet cut off tcp sport {here} tcp dport {there} drop;");
            rules += &format!("add rule inet cut off tcp dport {here} tcp sport {there} drop;");
        }
        assert!(Command::new("nft").arg(rules).status().unwrap().success());
    });
}

#[test]
fn a_rank_whose_reset_is_lost_is_still_named_with_the_timeout_off() {
    Job::new(2).set("backend", "auto").set("peer_timeout", "off").on_link("").run_processes(|rank| {
        let engine = harness::start();
        // The last thing on the link is then an acknowledgement, and nothing else could draw a second reset.
        exchange(&engine.world(), 1 - rank, 8);
        harness::meet("quiet", rank, 2);
        if rank == 0 {
            filter("tcp flags & rst != 0 drop");
            engine.abort();
            return stop_filtering();
        }
        assert_lost(&engine.world().probe(0, 0).unwrap_err(), 0);
    });
}

/// Rank 1's host drops the packets that fit a condition. Each rank's error must name the other host, and have its `words`.
fn assert_explained(dropped: &str, words: [&str; 2], body: impl Fn(&Comm) -> Error) {
    cluster(2, "10.0.0.1:7400").set("peer_timeout", format!("{PEER_TIMEOUT:?}")).run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), "");
        let engine = harness::start();
        harness::meet("started", rank, 2);
        (rank == 1).then(|| filter(&format!("{dropped} drop")));
        harness::meet("set up", rank, 2);
        let error = body(&engine.world());
        assert_lost(&error, 1 - rank);
        let place = format!("on node{} at 10.0.0.{}:", 1 - rank, 2 - rank);
        assert!([&place, words[rank]].iter().all(|words| error.to_string().contains(words)), "{error}");
        harness::meet("judged", rank, 2);
    });
}

#[test]
fn a_loss_through_a_wrong_mtu_names_the_host_and_the_cause() {
    // The first goes over the control connection, and the second over a bulk lane.
    for len in [10_000, 8 << 20] {
        assert_explained("meta length gt 1000", ["MTU of 1500", "its connection"], |world| {
            let _send = (world.rank() == 0).then(|| world.isend(1, 0, vec![0u8; len]));
            world.recv_vec::<u8>(1 - world.rank(), 0).unwrap_err()
        });
    }
}

#[test]
fn a_loss_through_a_firewall_names_the_host_and_the_cause() {
    assert_explained("", ["firewall"; 2], |world| world.probe(1 - world.rank(), 0).unwrap_err());
}

#[test]
fn a_receive_from_a_rank_that_exited_before_any_message_names_it() {
    // The lower rank and the higher, as neighbours and as ranks that have never been in contact.
    for (gone, waiter) in [(0, 1), (1, 0), (0, 2), (2, 0)] {
        Job::new(4).run_processes(|rank| {
            let engine = harness::start();
            if rank == gone {
                return mem::forget(engine);
            } else if rank == waiter {
                assert_lost(&engine.world().recv(gone, 0, &mut [0u8]).unwrap_err(), gone);
                harness::announce("named");
            }
            harness::wait_for("named");
            engine.close().unwrap();
        });
    }
}

#[test]
fn a_master_hears_once_of_a_dead_worker_and_deals_its_task_again() {
    const TASKS: u64 = 12;
    Job::new(4).expect_killed(2).run(|world| {
        let mut task = [0u64];
        if world.rank() > 0 {
            while world.recv(0, 0, &mut task).is_ok() {
                if world.rank() == 2 {
                    harness::signal(2, Signal::KILL);
                }
                world.send(0, 0, &[task[0] * task[0]]).unwrap();
            }
            return;
        }
        let (mut undealt, mut idle, mut held) = (Vec::from_iter(0..TASKS), vec![1, 2, 3], [0; 4]);
        let (mut results, mut losses) = (Vec::new(), Vec::new());
        while results.len() < TASKS as usize {
            while let (Some(&worker), Some(&next)) = (idle.last(), undealt.last()) {
                world.send(worker, 0, &[next]).unwrap();
                (held[worker], _, _) = (next, idle.pop(), undealt.pop());
            }
            match world.recv(Source::Any, 0, &mut task) {
                Ok(status) => (results.push(task[0]), idle.push(status.source)),
                Err(Error::PeerLost { rank, .. }) => (losses.push(rank), undealt.push(held[rank])),
                Err(error) => panic!("{error}"),
            };
        }
        results.sort_unstable();
        assert_eq!((results, losses), ((0..TASKS).map(|task| task * task).collect(), vec![2]));
    });
}

#[test]
fn a_master_hears_of_a_worker_that_died_before_first_contact_and_then_of_having_none() {
    Job::new(6).expect_killed(3).run(|world| {
        harness::meet("started", world.rank(), 6);
        match world.rank() {
            0 => {
                let [oldest, next] = [(); 2].map(|()| world.irecv(Source::Any, Tag::Any, vec![0u8]));
                assert_lost(&oldest.wait().unwrap_err().error, 3);
                assert!(!next.is_done());
                harness::announce("heard");
                assert_eq!(next.wait().unwrap_err().error, Error::NoPeers);
            }
            3 => harness::signal(3, Signal::KILL),
            _ => harness::wait_for("heard"),
        }
    });
}

#[test]
fn a_dead_workers_last_result_comes_before_the_news_of_its_death() {
    Job::new(3).expect_killed(1).run(|world| match world.rank() {
        0 => {
            assert_lost(&world.probe(1, 9).unwrap_err(), 1);
            recv_pattern(world, Source::Any, 1, 100);
            assert_lost(&world.probe(Source::Any, 1).unwrap_err(), 1);
            harness::announce("heard");
        }
        1 => {
            world.send(0, 1, &pattern(100, 1)).unwrap();
            world.ssend::<u8>(2, 0, &[]).unwrap();
            harness::signal(1, Signal::KILL);
        }
        _ => {
            world.recv::<u8>(1, 0, &mut []).unwrap();
            harness::wait_for("heard");
        }
    });
}

#[test]
fn a_rank_that_computes_for_longer_than_the_timeout_is_not_lost() {
    impatient(2).run(|world| {
        exchange(world, 1 - world.rank(), 8);
        if world.rank() == 0 {
            thread::sleep(PEER_TIMEOUT * 3 / 2);
        }
        exchange(world, 1 - world.rank(), 8);
    });
}

#[test]
fn a_stopped_receiver_never_accepts_what_was_written_after_the_send_ended() {
    // The first fits in a stopped receiver's socket, and the second does not.
    const SIZES: [usize; 2] = [70_000, 32 << 20];
    // Ranks 0 and 1 send to 2 and 3, and rank 4 wakes them.
    for zero_copy in ["auto", "always", "never"] {
        let job = impatient(5).set("zero_copy", zero_copy).set("eager_limit", 0);
        job.run_processes(|rank| {
            let engine = harness::start();
            let (world, len) = (engine.world(), SIZES[rank % 2]);
            if rank < 2 {
                world.send(rank + 2, 0, &pattern(4 << 20, 0)).unwrap();
                let send = world.isend(rank + 2, 1, pattern(len, 1));
                world.ssend::<u8>(rank + 2, 2, &[]).unwrap();
                harness::signal(rank, Signal::STOP);
                let mut buffer = send.wait().map_or_else(|failed| failed.buffer, |done| done.buffer);
                buffer.fill(0);
                harness::announce(&format!("overwritten by {rank}"));
                harness::wait_for(&format!("judged by {}", rank + 2));
            } else if rank < 4 {
                recv_pattern(&world, rank - 2, 0, 4 << 20);
                world.recv::<u8>(rank - 2, 2, &mut []).unwrap();
                // With the sender stopped, no byte can move before this rank has stopped too.
                process::wait_until_stopped(rank - 2);
                let receive = world.irecv(rank - 2, 1, vec![0u8; len]);
                assert!(!receive.is_done());
                harness::signal(rank, Signal::STOP);
                match receive.wait() {
                    Ok(done) => assert_pattern(&done.buffer, len, 1),
                    Err(failed) => assert_lost(&failed.error, rank - 2),
                }
                harness::announce(&format!("judged by {rank}"));
            } else {
                (2..4).for_each(process::wait_until_stopped);
                (0..2).for_each(|sender| harness::signal(sender, Signal::CONT));
                (0..2).for_each(|sender| harness::wait_for(&format!("overwritten by {sender}")));
                (2..4).for_each(|receiver| harness::signal(receiver, Signal::CONT));
            }
            engine.close().unwrap();
        });
    }
}
