//! Which way the bytes take, and who is woken for them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{fs, thread};

use ringway::{Config, Engine, LaneKind, wait_all};
use rustix::process::{WaitOptions, waitpid};

use super::{LARGE, filled, lane_to, sharing, transfer};
use crate::guest::fork;
use crate::harness::{
    self, Job, Resource, Signal, assert_pattern, eventually, exchange, pattern, process, recv_pattern,
};

#[test]
fn by_default_messages_of_every_length_arrive_without_tcp() {
    Job::new(2).set("shared_memory", "auto").run(|world| {
        let peer = 1 - world.rank();
        let lengths = || {
            (0..200).chain((8..=22).flat_map(|bit| [-33, -1, 0, 1].map(|off| ((1 << bit) + off) as usize)))
        };
        lengths().for_each(|len| exchange(world, peer, len));
        let sends =
            Vec::from_iter(lengths().map(|len| world.isend(peer, len as u64, pattern(len, len as u64))));
        lengths().rev().for_each(|len| _ = recv_pattern(world, peer, len as u64, len));
        assert!(wait_all(sends).iter().all(Result::is_ok));
        assert_eq!(lane_to(world, peer), Some(LaneKind::SharedMemory));
        assert!(process::sockets().iter().all(|(_, peer)| peer.is_none()));
    });
}

#[test]
fn a_large_transfer_advances_whoever_computes_and_a_pool_buffer_is_copied_once() {
    Job::new(2).set("shared_memory", "on").run_processes(|rank| {
        let engine = harness::start();
        for (tag, computes) in
            (0..).step_by(2).zip([[false, false], [false, true], [true, false], [true, true]])
        {
            let [heap, pool] = [0, 1].map(|pooled| transfer(&engine, tag + pooled, pooled == 1, computes));
            if rank == 1 {
                assert_eq!((heap[0] + heap[2], pool), (LARGE as u64, [0, LARGE as u64, 0]), "{computes:?}");
            }
        }
        engine.close().unwrap();
    });
}

#[test]
fn pool_buffers_that_come_and_go_are_read_as_they_are_now() {
    sharing(2).run_processes(|rank| {
        let engine = harness::start();
        for (tag, mebibytes) in (0..).zip([1, 3, 1, 40, 3, 150, 2, 40, 1]) {
            let len = (mebibytes << 20) + 777;
            match rank {
                0 => _ = engine.world().send(1, tag, &filled(&engine, true, len, tag)[..]).unwrap(),
                _ => _ = recv_pattern(&engine.world(), 0, tag, len),
            }
        }
        engine.close().unwrap();
    });
}

#[test]
fn a_forked_child_has_its_own_copy_of_a_pool_buffer_and_no_lane() {
    sharing(2).run_processes(|rank| {
        let engine = harness::start();
        transfer(&engine, 0, true, [false; 2]);
        assert!(process::mappings("memfd:ringway") > 0);
        let (child, mut buffer) = fork(filled(&engine, true, LARGE, 1), |mut buffer| {
            harness::wait_for(&format!("changed-{rank}"));
            assert_eq!(process::mappings("memfd:ringway"), 0);
            assert_pattern(&buffer, LARGE, 1);
            buffer.fill(0);
        });
        buffer.copy_from_slice(&pattern(LARGE, 2));
        harness::announce(&format!("changed-{rank}"));
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        let mut incoming = vec![0u8; LARGE];
        engine.world().sendrecv(1 - rank, 2, &buffer[..], 1 - rank, 2, &mut incoming).unwrap();
        assert_pattern(&incoming, LARGE, 2);
        engine.close().unwrap();
    });
}

#[test]
fn eager_messages_to_a_rank_that_computes_wake_none_of_its_threads() {
    const COUNT: u64 = 300;
    let wake_ups = || -> u64 {
        let threads = fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
        let ours =
            threads.filter(|path| fs::read_to_string(path.join("comm")).unwrap().starts_with("ringway"));
        let sleeps =
            ours.map(|path| process::field(&format!("{}/status", path.display()), "voluntary_ctxt_switches"));
        sleeps.map(|count| count.parse::<u64>().unwrap()).sum()
    };
    Job::new(2).set("shared_memory", "on").set("peer_timeout", "off").run(|world| {
        exchange(world, 1 - world.rank(), 8);
        let before = wake_ups();
        harness::meet("computing", world.rank(), 2);
        if world.rank() == 0 {
            for tag in 0..COUNT {
                world.send(1, tag, &pattern(100, tag)).unwrap();
                thread::sleep(Duration::from_micros(500));
            }
            return harness::announce("sent");
        }
        harness::wait_for("sent");
        // Start-up leaves a few timers behind.
        assert!(before > 0 && wake_ups() - before < COUNT / 10, "{before}, then {}", wake_ups());
        (0..COUNT).for_each(|tag| _ = recv_pattern(world, 0, tag, 100));
    });
}

#[test]
fn messages_still_arrive_while_the_thread_that_was_reading_them_runs_the_waker_of_a_send() {
    struct Slow;
    impl Wake for Slow {
        fn wake(self: Arc<Self>) {
            harness::announce("waking");
            harness::wait_for("received");
        }
    }
    sharing(2).set("peer_timeout", "off").set("zero_copy", "never").run(|world| {
        if world.rank() == 1 {
            harness::wait_for("polled");
            recv_pattern(world, 0, 0, LARGE);
            harness::wait_for("waking");
            return [1, 2].into_iter().for_each(|tag| _ = world.send(0, tag, &[1u8]).unwrap());
        }
        thread::scope(|scope| {
            scope.spawn(|| world.recv(1, 2, &mut [0u8]).unwrap());
            let (mut send, waker) = (world.isend(1, 0, pattern(LARGE, 0)), Waker::from(Arc::new(Slow)));
            assert!(Pin::new(&mut send).poll(&mut Context::from_waker(&waker)).is_pending());
            harness::announce("polled");
            harness::wait_for("waking");
            world.recv(1, 1, &mut [0u8]).unwrap();
            harness::announce("received");
        });
    });
}

#[test]
fn a_probe_finds_a_neighbours_message_while_a_transfer_over_tcp_is_stuck() {
    const LEN: usize = 512 << 20;
    sharing(3).set("peer_timeout", "off").run_processes(|rank| {
        let mode = if rank == 2 { "off" } else { "auto" };
        let engine = Engine::start(Config::from_env().unwrap().set("shared_memory", mode).unwrap()).unwrap();
        let world = engine.world();
        match rank {
            0 => {
                exchange(&world, 1, 8);
                let send = world.isend(2, 0, vec![0u8; LEN]);
                eventually("it is under way", || harness::bulk_bytes(&world) > 0);
                harness::signal(2, Signal::STOP);
                process::wait_until_stopped(2);
                harness::announce("stuck");
                eventually("the message is found", || world.try_probe(1, 1).unwrap().is_some());
                harness::signal(2, Signal::CONT);
                send.wait().unwrap();
            }
            1 => {
                exchange(&world, 0, 8);
                harness::wait_for("stuck");
                world.send(0, 1, &[1u8]).unwrap();
            }
            _ => _ = world.recv_vec::<u8>(0, 0).unwrap(),
        }
        harness::meet("done", rank, 3);
        engine.close().unwrap();
    });
}

#[test]
fn an_unread_message_for_a_dropped_communicator_keeps_no_send_to_oneself_from_being_buffered() {
    sharing(2).set("peer_timeout", "off").set("memory_budget", 1200).run(|world| {
        let dropped = world.dup().unwrap();
        if world.rank() == 1 {
            harness::wait_for("dropped");
            dropped.send(0, 0, &[1u8]).unwrap();
            harness::announce("sent");
            return harness::wait_for("buffered");
        }
        drop(dropped);
        harness::announce("dropped");
        harness::wait_for("sent");
        let send = world.isend(0, 0, vec![1u8]);
        eventually("the send ends", || send.is_done());
        harness::announce("buffered");
        world.recv(0, 0, &mut [0u8]).unwrap();
    });
}

#[test]
fn many_ranks_that_all_talk_to_each_other_fit_in_little_memory_and_few_descriptors() {
    const SIZE: usize = 48;
    sharing(SIZE).unprivileged().limit(Resource::Nofile, 128).run(|world| {
        let peers = || (0..SIZE).filter(|&peer| peer != world.rank());
        let sends = Vec::from_iter(peers().map(|peer| world.isend(peer, 0, pattern(3000, 0))));
        peers().for_each(|peer| _ = recv_pattern(world, peer, 0, 3000));
        assert!(wait_all(sends).iter().all(Result::is_ok));
        let stats = world.stats();
        assert!(stats.peers.iter().all(|peer| peer.lane == Some(LaneKind::SharedMemory)));
        assert!((1 << 20..=16 << 20).contains(&stats.shared_memory_bytes), "{}", stats.shared_memory_bytes);
        world.barrier().unwrap();
    });
}
