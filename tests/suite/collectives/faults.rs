//! Collectives whose ranks disagree, die or close.

use std::time::Duration;

use ringway::{Comm, Error, Op, Result, UndeliveredMessage};

use super::{LARGE, block, total};
use crate::harness::{self, Job, Signal, announce, wait_for};

#[track_caller]
fn assert_mismatch(result: Result<()>, words: &[&str]) {
    let says = |text: &str| words.iter().all(|word| text.contains(word));
    assert!(matches!(&result, Err(Error::Mismatch(text)) if says(text)), "{result:?}");
}

#[track_caller]
fn sole_undelivered(closed: Result<()>) -> UndeliveredMessage {
    let Err(Error::Undelivered { count: 1, mut messages, .. }) = closed else { panic!("{closed:?}") };
    messages.remove(0)
}

fn assert_still_works(world: &Comm) {
    let mut data = block(world.rank(), 9);
    world.allreduce(&mut data, Op::Sum).unwrap();
    assert_eq!(data, total(world.size(), 9));
}

/// Keeps this rank's engine open, and makes no call, until all of `ranks` have come here.
fn meet(world: &Comm, ranks: impl IntoIterator<Item = usize>) {
    announce(&format!("{} is through", world.rank()));
    ranks.into_iter().for_each(|rank| wait_for(&format!("{rank} is through")));
}

#[test]
fn every_part_of_the_signature_is_checked() {
    Job::new(4).run(|world| {
        let differs = world.rank() == 2;
        let (op, len) = if differs { (Op::Max, 3) } else { (Op::Sum, 2) };
        assert_mismatch(world.allreduce(&mut [1u32], op), &["max", "sum"]);
        assert_mismatch(world.allreduce(&mut vec![1u32; len], Op::Sum), &["3 x u32", "2 x u32"]);
        let result = if differs {
            world.allreduce(&mut [1f32], Op::Sum)
        } else {
            world.allreduce(&mut [1u32], Op::Sum)
        };
        assert_mismatch(result, &["rank 2 called allreduce(1 x f32, sum)", "allreduce(1 x u32, sum)"]);
        let result = if differs { world.barrier() } else { world.allreduce(&mut block(0, LARGE), Op::Sum) };
        assert_mismatch(result, &["rank 2 called barrier", "allreduce"]);
        assert_still_works(world);
    });
}

#[test]
fn ranks_that_only_wait_for_each_other_find_out() {
    Job::new(2).run(|world| {
        let (rank, mut large) = (world.rank(), block(0, LARGE));
        let both_receive = world.ibroadcast(1 - rank, vec![0u8]);
        assert_mismatch(world.broadcast(rank, &mut large), &["root 0", "root 1"]);
        assert_mismatch(both_receive.wait().map(drop).map_err(Error::from), &["root 0", "root 1"]);
        assert_still_works(world);
    });
}

#[test]
fn a_rank_that_waits_for_one_that_has_finished_finds_out() {
    Job::new(3).run(|world| {
        // Ranks 0 and 2 only send, and to each other.
        match world.rank() {
            1 => assert_mismatch(world.scatter(0, &[], &mut [0u8]), &["rank 0 made some other call"]),
            rank => world.gather(2 - rank, &[0u8], &mut []).unwrap(),
        }
        assert_still_works(world);
    });
}

#[test]
fn counts_that_differ_from_what_is_sent_are_found() {
    Job::new(2).run(|world| {
        for sent in [0, 1, LARGE] {
            match world.rank() {
                0 => {
                    let words = format!("rank 1 sent {} bytes to rank 0, whose counts call for 8", sent * 4);
                    assert_mismatch(world.gatherv(0, &[0u32], &mut [0; 3], &[1, 2]), &[&words]);
                }
                // It only sends, so it may succeed.
                _ => drop(world.gatherv(0, &block(1, sent), &mut [], &[])),
            }
        }
        assert_still_works(world);
    });
}

#[test]
fn refused_arguments_fail_the_ranks_that_wait_and_keep_all_in_step() {
    Job::new(3).run(|world| {
        let refusal = |result: Result<()>| match result {
            Err(Error::InvalidArgument(text)) => text,
            other => panic!("{other:?}"),
        };
        assert_eq!(
            refusal(world.allreduce(&mut [1.0f64], Op::BitOr)),
            "allreduce: bitwise or is not defined on f64"
        );
        assert!(refusal(world.allreduce(&mut [[0u8; 3]], Op::Sum)).contains("3-byte records"));
        assert!(refusal(world.broadcast(3, &mut [0u8])).contains("root 3"));
        let failed = world.iallgather(vec![1u32], vec![0f32; 3]).wait().unwrap_err();
        assert_eq!(failed.buffer, (vec![1], vec![0.0; 3]));
        assert!(refusal(Err(failed.error)).contains("the input holds u32, but the output holds f32"));

        match world.scatter(0, &[1u8, 2], &mut [0]) {
            result if world.rank() == 0 => assert!(refusal(result).contains("the input holds 2 elements")),
            result => assert_mismatch(result, &["the arguments of rank 0 were refused"]),
        }
        assert_still_works(world);
    });
}

#[test]
fn a_late_rank_is_waited_for() {
    Job::new(3).run(|world| {
        if world.rank() == 1 {
            wait_for("rank 0 has stalled");
            return world.barrier().unwrap();
        }
        let barrier = world.ibarrier();
        if world.rank() == 2 {
            return assert!(barrier.wait().is_ok());
        }
        let barrier = barrier.wait_timeout(Duration::from_millis(1200)).unwrap_err();
        announce("rank 0 has stalled");
        barrier.wait().unwrap();
    });
}

#[test]
fn a_killed_rank_fails_the_collective_everywhere_by_name() {
    Job::new(6).expect_killed(4).run(|world| {
        if world.rank() == 0 {
            // Until this rank joins in, the others are stuck part of the way through.
            wait_for("rank 4 has begun");
            harness::signal(4, Signal::KILL);
            assert!(world.recv(4, 0, &mut [0u8]).is_err());
        }
        let sum = world.iallreduce(block(0, LARGE), Op::Sum);
        announce(&format!("rank {} has begun", world.rank()));
        let failed = sum.wait().unwrap_err();
        assert!(matches!(failed.error, Error::PeerLost { rank: 4, .. }), "{failed}");
        assert!(matches!(world.barrier(), Err(Error::PeerLost { rank: 4, .. })));
        assert!(matches!(world.allgather(&[0u8], &mut [0; 6]), Err(Error::PeerLost { rank: 4, .. })));
        if world.rank() < 2 {
            let other = 1 - world.rank();
            world.sendrecv(other, 0, &[1u8], other, 0, &mut [0u8]).unwrap();
        }
        meet(world, [0, 1, 2, 3, 5]);
    });
}

#[test]
fn a_stopped_rank_fails_the_collective_within_the_timeout() {
    Job::new(3).set("peer_timeout", "3s").expect_stopped(2).run(|world| {
        if world.rank() == 2 {
            harness::signal(2, Signal::STOP);
        }
        let result = world.allreduce(&mut block(0, LARGE), Op::Sum);
        assert!(matches!(result, Err(Error::PeerLost { rank: 2, .. })), "{result:?}");
        meet(world, [0, 1]);
    });
}

#[test]
fn a_failure_does_not_wait_for_a_rank_that_is_busy() {
    Job::new(3).expect_killed(2).run(|world| match world.rank() {
        0 => {
            // Its large send to rank 1 is unmatched, and must be taken back before the buffer is.
            let sum = world.iallreduce(block(0, LARGE), Op::Sum);
            announce("rank 0 has begun");
            assert!(matches!(sum.wait().unwrap_err().error, Error::PeerLost { rank: 2, .. }));
            meet(world, [1]);
        }
        1 => {
            wait_for("0 is through");
            assert!(matches!(
                world.allreduce(&mut block(1, LARGE), Op::Sum),
                Err(Error::PeerLost { rank: 2, .. })
            ));
            meet(world, []);
        }
        _ => {
            wait_for("rank 0 has begun");
            harness::signal(2, Signal::KILL);
        }
    });
}

#[test]
fn close_delivers_a_collective_that_has_only_sends_left() {
    Job::new(3).run(|world| {
        if world.rank() == 0 {
            drop(world.ibroadcast(0, block(0, LARGE)));
            return announce("the root closes");
        }
        wait_for("the root closes");
        std::thread::sleep(Duration::from_millis(50));
        assert!(world.ibroadcast(0, vec![0u32; LARGE]).wait().unwrap().buffer == block(0, LARGE));
    });
}

#[test]
fn close_withdraws_a_collective_that_still_receives() {
    Job::new(4).run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        if rank == 3 {
            let sum = world.iallreduce(block(0, LARGE), Op::Sum);
            assert_eq!(sole_undelivered(engine.close()).error, Error::Closed);
            assert_eq!(sum.wait().unwrap_err().error, Error::Closed);
            assert_eq!(world.barrier(), Err(Error::Closed));
            return announce("rank 3 has closed");
        }
        wait_for("rank 3 has closed");
        // A rank that had no lane to it cannot tell how it went.
        let result = world.allreduce(&mut block(0, LARGE), Op::Sum);
        assert!(
            matches!(result, Err(Error::PeerClosed { rank: 3, .. } | Error::PeerLost { rank: 3, .. })),
            "{result:?}"
        );
        meet(&world, 0..3);
    });
}

#[test]
fn close_reports_a_dropped_collective_that_failed_with_something_to_send() {
    Job::new(2).run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        world.barrier().unwrap();
        if rank == 1 {
            return engine.close().unwrap();
        }
        drop(world.ibroadcast(0, block(0, LARGE)));
        // One that only receives has nothing to deliver, and the failure of the last has been told.
        drop(world.ibroadcast(1, block(0, LARGE)));
        assert!(world.broadcast(0, &mut block(0, LARGE)).is_err());
        let closed = engine.close();
        assert!(closed.as_ref().is_err_and(|error| error.to_string().contains("of collective 1 to rank 1")));
        let message = sole_undelivered(closed);
        assert_eq!((message.dest, message.tag, message.bytes), (1, 1, 4 * LARGE as u64));
        assert!(matches!(message.error, Error::PeerClosed { rank: 1, .. }), "{message:?}");
    });
}

#[test]
fn the_messages_that_a_failed_collective_strands_are_freed() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            world.broadcast(0, &mut [7u8; 1000]).unwrap();
        } else {
            harness::eventually("the message has come", || world.stats().budget_used_bytes > 0);
            assert!(matches!(world.broadcast(2, &mut [0u8; 1000]), Err(Error::InvalidArgument(_))));
            harness::eventually("it is freed", || world.stats().budget_used_bytes == 0);
        }
        meet(world, [0, 1]);
        assert_still_works(world);
    });
}
