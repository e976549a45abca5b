//! Leaving a job: what is still delivered, what fails, and what is reported.

use std::panic::catch_unwind;
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Error, Result, Source, Tag};

use crate::harness::{self, Job, Signal, assert_pattern, pattern, recv_pattern};

const LARGE: usize = 8 << 20;

/// The destination, tag, length and error of the one message that a close could not deliver.
#[track_caller]
fn sole_undelivered(closed: Result<()>) -> (usize, u64, u64, Error) {
    let Err(Error::Undelivered { count: 1, messages, .. }) = closed else { panic!("{closed:?}") };
    (messages[0].dest, messages[0].tag, messages[0].bytes, messages[0].error.clone())
}

#[test]
fn what_was_sent_before_a_close_arrives_at_a_late_receiver() {
    for budget in ["16MiB", "0"] {
        // Ranks 0 and 2 are not neighbours, so they have no link when the close begins.
        Job::new(4).set("memory_budget", budget).run_processes(|rank| {
            let engine = harness::start();
            let world = engine.world();
            if rank == 0 {
                drop((world.isend(2, 1, pattern(16, 1)), world.isend(2, 2, pattern(LARGE, 2))));
                harness::wait_for("unread");
                harness::announce("closing");
            } else if rank == 1 {
                let unread = world.isend(0, 3, pattern(100, 3));
                let _ = unread.wait_timeout(Duration::from_millis(50)).map_err(|send| send.cancel());
                harness::announce("unread");
            } else if rank == 2 {
                harness::wait_for("closing");
                thread::sleep(Duration::from_millis(300));
                recv_pattern(&world, 0, 2, LARGE);
                recv_pattern(&world, 0, 1, 16);
                assert!(matches!(world.probe(0, Tag::Any), Err(Error::PeerClosed { rank: 0, .. })));
            }
            // Rank 1's cancel may lose to rank 0's close.
            assert!(engine.close().is_ok() || rank == 1);
        });
    }
}

#[test]
fn news_of_a_close_does_not_overtake_the_closing_ranks_first_message() {
    Job::new(4).run(|world| match world.rank() {
        0 => {
            harness::process::wait_until_stopped(2);
            drop(world.isend(2, 1, pattern(16, 1)));
            harness::announce("closing");
        }
        1 => {
            // Time enough for rank 3 to see rank 0 go, and to tell rank 2.
            harness::wait_for("closing");
            thread::sleep(Duration::from_millis(200));
            harness::signal(2, Signal::CONT);
        }
        2 => {
            harness::signal(2, Signal::STOP);
            recv_pattern(world, Source::Any, 1, 16);
            harness::announce("received");
        }
        _ => harness::wait_for("received"),
    });
}

#[test]
fn a_closing_rank_does_not_report_its_living_neighbours_as_gone() {
    Job::new(5).run(|world| match world.rank() {
        0 => {
            // Rank 2 is left with its link to this rank, and has seen those to ranks 1 and 3 end.
            world.probe(2, 1).unwrap();
            harness::announce("linked");
            harness::wait_for("parted");
            thread::sleep(Duration::from_millis(100));
            recv_pattern(world, 2, 1, LARGE);
            harness::exchange(world, 3, 16);
        }
        1 => harness::wait_for("parted"),
        2 => {
            drop(world.isend(0, 1, pattern(LARGE, 1)));
            harness::wait_for("linked");
        }
        3 => {
            assert!(matches!(world.probe(2, 0), Err(Error::PeerClosed { rank: 2, .. })));
            harness::announce("parted");
            thread::sleep(Duration::from_millis(200));
            harness::exchange(world, 0, 16);
        }
        _ => harness::wait_for("parted"),
    });
}

#[test]
fn a_small_message_outlives_its_senders_process() {
    Job::new(2).run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        world.send(1 - rank, 1, &pattern(16, 1)).unwrap();
        harness::meet("sent", rank, 2);
        if rank == 1 {
            harness::wait_for("closed");
            recv_pattern(&world, Source::Any, 1, 16);
            assert_eq!(world.probe(Source::Any, Tag::Any), Err(Error::NoPeers));
            assert!(matches!(world.send(0, 0, &[0u8]), Err(Error::PeerClosed { rank: 0, .. })));
        }
        engine.close().unwrap();
        harness::announce("closed");
    });
}

#[test]
fn ranks_that_close_at_once_with_unmatched_sends_report_them_and_do_not_deadlock() {
    for budget in ["16MiB", "0"] {
        Job::new(3).set("memory_budget", budget).run_processes(|rank| {
            let (engine, next) = (harness::start(), (rank + 1) % 3);
            drop(engine.world().isend(next, 7, vec![0u8; LARGE]));
            harness::meet("posted", rank, 3);
            let (dest, tag, bytes, error) = sole_undelivered(engine.close());
            assert_eq!((dest, tag, bytes), (next, 7, LARGE as u64));
            assert!(matches!(error, Error::PeerClosed { rank, .. } if rank == next), "{error}");
        });
    }
}

#[test]
fn close_returns_and_reports_when_the_receiver_dies() {
    Job::new(2).expect_killed(1).run_processes(|rank| {
        let engine = harness::start();
        if rank == 1 {
            engine.world().probe(0, 7).unwrap();
            return harness::signal(1, Signal::KILL);
        }
        let send = engine.world().isend(1, 7, pattern(LARGE, 7));
        let (.., error) = sole_undelivered(engine.close());
        assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
        let failed = send.wait().unwrap_err();
        assert_eq!(failed.error, error);
        assert_pattern(&failed.buffer, LARGE, 7);
    });
}

#[test]
fn close_timeout_gives_up_on_a_living_peer_which_sees_a_loss() {
    const LIMIT: Duration = Duration::from_millis(100);
    Job::new(2).run_processes(|rank| {
        let engine = harness::start();
        if rank == 1 {
            let is_lost = || matches!(engine.world().probe(0, 7), Err(Error::PeerLost { rank: 0, .. }));
            harness::eventually("the message is lost with its sender", is_lost);
            return engine.close().unwrap();
        }
        drop(engine.world().isend(1, 7, vec![0u8; LARGE]));
        let start = Instant::now();
        assert_eq!(sole_undelivered(engine.close_timeout(LIMIT)), (1, 7, LARGE as u64, Error::Closed));
        assert!(start.elapsed() >= LIMIT);
    });
}

#[test]
fn close_does_not_wait_for_ever_for_a_stopped_peer() {
    Job::new(2).set("peer_timeout", "2s").expect_stopped(1).run_processes(|rank| {
        let engine = harness::start();
        harness::meet("started", rank, 2);
        if rank == 1 {
            return harness::signal(1, Signal::STOP);
        }
        harness::process::wait_until_stopped(1);
        drop(engine.world().isend(1, 7, vec![0u8; LARGE]));
        assert!(matches!(sole_undelivered(engine.close()), (1, 7, _, Error::PeerLost { rank: 1, .. })));
    });
}

#[test]
fn close_ends_the_waits_of_other_threads_and_refuses_new_requests() {
    Job::new(2).run_processes(|rank| {
        let engine = harness::start();
        let world = &engine.world();
        if rank == 1 {
            harness::wait_for("closed");
            return engine.close().unwrap();
        }
        thread::scope(|scope| {
            let wait = |tag| scope.spawn(move || world.recv(1, tag, &mut [0u8]));
            let (waiting, posted) = ([0, 1, 2].map(wait), world.irecv(1, 3, vec![5u8]));
            thread::sleep(Duration::from_millis(50));
            engine.close().unwrap();
            waiting.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), Err(Error::Closed)));
            let failed = posted.wait().unwrap_err();
            assert_eq!((failed.error, failed.buffer), (Error::Closed, vec![5]));
        });
        assert_eq!([world.send(1, 0, &[0u8]), world.probe(0, 0)], [Err(Error::Closed), Err(Error::Closed)]);
        harness::announce("closed");
    });
}

#[test]
fn close_finishes_a_receive_that_is_already_matched() {
    Job::new(2).run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        if rank == 0 {
            world.send(1, 0, &pattern(4 * LARGE, 0)).unwrap();
            return engine.close().unwrap();
        }
        world.probe(0, 0).unwrap();
        let receive = world.irecv_vec::<u8>(0, 0);
        engine.close().unwrap();
        assert_pattern(&receive.wait().unwrap().buffer, 4 * LARGE, 0);
    });
}

#[test]
fn a_rank_that_panics_or_returns_early_does_not_wait_and_is_seen_as_lost() {
    for panics in [true, false] {
        Job::new(2).run_processes(|rank| {
            if rank == 0 {
                let engine = harness::start();
                let awaited = engine.world().irecv(Source::Any, 0, vec![0u8]);
                harness::announce("started");
                assert!(matches!(awaited.wait().unwrap_err().error, Error::PeerLost { rank: 1, .. }));
                return engine.close().unwrap();
            }
            let work = || -> Result<()> {
                let engine = harness::start();
                drop(engine.world().isend(0, 7, vec![0u8; LARGE]));
                harness::wait_for("started");
                assert!(!panics, "the application's bug");
                engine.world().send(2, 0, &[0u8])?;
                engine.close()
            };
            assert_eq!(catch_unwind(work).ok().map(|result| result.is_err()), (!panics).then_some(true));
        });
    }
}

#[test]
fn a_closing_rank_at_once_fails_what_it_cannot_satisfy_and_still_delivers_the_rest() {
    for budget in ["16MiB", "0"] {
        Job::new(4).set("memory_budget", budget).run(|world| {
            // Only rank 2 has messages left, and it is no neighbour of rank 0.
            if world.rank() == 2 {
                drop((world.isend(0, 1, pattern(LARGE, 1)), world.isend(0, 2, pattern(16, 2))));
            } else if world.rank() == 0 {
                let is_closed = |error: Error| matches!(error, Error::PeerClosed { rank: 2, .. });
                assert!(is_closed(world.recv(2, 3, &mut [0u8]).unwrap_err()));
                assert_eq!(world.probe(Source::Any, 3), Err(Error::NoPeers));
                harness::eventually("polling fails too", || world.try_probe(2, 4).is_err_and(is_closed));
                assert!(matches!(world.barrier(), Err(Error::PeerClosed { .. })));
                recv_pattern(world, Source::Any, 2, 16);
                recv_pattern(world, 2, 1, LARGE);
                assert!(is_closed(world.probe(2, Tag::Any).unwrap_err()));
            }
        });
    }
}

#[test]
fn ranks_that_closed_or_died_before_first_contact_are_told_apart() {
    const SIZE: usize = 12;
    const DEAD: usize = 5;
    Job::new(SIZE).expect_killed(DEAD).run_processes(|rank| {
        let engine = harness::start();
        harness::meet("started", rank, SIZE);
        match rank {
            // The next rank closes at that very moment.
            DEAD => return harness::signal(DEAD, Signal::KILL),
            0 | 8 => {}
            _ => {
                // The dead rank may have been the one that was to hear of a close.
                (rank < DEAD).then(|| harness::wait_for("heard"));
                engine.close().unwrap();
                return harness::announce(&format!("closed-{rank}"));
            }
        }
        let world = engine.world();
        assert!(matches!(world.probe(Source::Any, 0), Err(Error::PeerLost { rank: DEAD, .. })));
        harness::announce("heard");
        for other in (1..SIZE).rev().filter(|other| ![DEAD, 8].contains(other)) {
            harness::wait_for(&format!("closed-{other}"));
            let outcome = world.send(other, 0, &[0u8]).and_then(|_| world.probe(other, 0));
            assert!(matches!(outcome, Err(Error::PeerClosed { rank, .. }) if rank == other), "{outcome:?}");
        }
        assert_eq!(world.try_probe(Source::Any, 0), Ok(None));
        harness::meet("checked", rank / 8, 2);
        engine.close().unwrap();
    });
}

#[test]
fn a_close_that_times_out_names_the_peers_that_may_lack_messages() {
    Job::new(3).expect_stopped(1).run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        if rank == 2 {
            recv_pattern(&world, 0, 7, 16);
            assert!(matches!(world.probe(0, 0), Err(Error::PeerClosed { rank: 0, .. })));
            harness::wait_for("closed");
            return engine.abort();
        }
        world.sendrecv(1 - rank, 0, &[0u8], 1 - rank, 0, &mut [0u8]).unwrap();
        if rank == 1 {
            harness::wait_for("exchanged");
            return harness::signal(1, Signal::STOP);
        }
        harness::announce("exchanged");
        harness::process::wait_until_stopped(1);
        (1..3).for_each(|peer| _ = world.send(peer, 7, &pattern(16, 7)).unwrap());
        let error = engine.close_timeout(Duration::from_secs(3)).unwrap_err();
        assert!(
            matches!(&error, Error::Undelivered { count: 0, unconfirmed, .. } if *unconfirmed == [1]),
            "{error}"
        );
        assert!(
            error.to_string().starts_with("messages that were sent may not have reached rank 1,"),
            "{error}"
        );
        harness::announce("closed");
    });
}

#[test]
fn a_receive_from_any_source_fails_once_the_rest_of_its_communicator_has_closed() {
    // The members are no neighbours, and the ranks between them stay.
    const MEMBERS: [usize; 3] = [0, 3, 5];
    Job::new(8).run(|world| {
        let part = world.split(u64::from(MEMBERS.contains(&world.rank())), 0).unwrap();
        if world.rank() == 0 {
            assert_eq!(part.probe(Source::Any, Tag::Any), Err(Error::NoPeers));
            harness::announce("heard");
        } else if !MEMBERS.contains(&world.rank()) {
            harness::wait_for("heard");
        }
    });
}
