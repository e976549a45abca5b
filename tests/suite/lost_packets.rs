//! A lost packet is sent again long before the kernel's timer, and what prompts that costs little where nothing is lost.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use ringway::Comm;

use crate::harness::{Job, announce, exchange, filter, meet, pattern, recv_pattern, wait_for};

fn nudges(world: &Comm) -> u64 {
    world.stats().peers.iter().map(|peer| peer.nudges).sum()
}

/// Loses the one packet that carries a message of this length. The kernel alone would take longer than the job may.
fn lose_a_message(job: Job, len: usize, sender_computes: bool) {
    job.on_link("").set("rto_min", "kernel").set("peer_timeout", "off").run_processes(|rank| {
        if rank == 0 {
            for route in ["127.0.0.0/8", "127.0.0.1"] {
                let change = format!("route replace local {route} dev lo table local rto_min 100s");
                assert!(Command::new("ip").args(change.split(' ')).status().unwrap().success());
            }
            fs::write("/proc/sys/net/ipv4/tcp_early_retrans", "0").unwrap();
        }
        meet("set up", rank, 2);
        let engine = crate::harness::start();
        let world = engine.world();
        (0..20).for_each(|_| exchange(&world, 1 - rank, len));
        meet("connected", rank, 2);
        if rank == 1 {
            recv_pattern(&world, 0, 1, len);
            announce("arrived");
            world.send(0, 2, &[0u8]).unwrap();
        } else {
            filter(&format!("meta length {}-{} numgen inc mod 1000000 0 drop", len, len + 200));
            let send = world.isend(1, 1, pattern(len, 1));
            if sender_computes {
                wait_for("arrived");
            }
            send.wait().unwrap();
            world.recv(1, 2, &mut [0u8]).unwrap();
            assert!(world.stats().peers[0].retransmits > 0);
        }
        meet("checked", rank, 2);
        engine.close().unwrap();
    });
}

#[test]
fn a_lost_eager_message_is_sent_again_whether_its_sender_waits_or_computes() {
    for sender_computes in [false, true] {
        lose_a_message(Job::new(2), 777, sender_computes);
        lose_a_message(Job::new(2).set("spin", "1s").set("backend", "auto"), 777, sender_computes);
    }
}

#[test]
fn the_lost_end_of_a_bulk_lane_is_sent_again() {
    lose_a_message(Job::new(2).set("eager_limit", 0).set("zero_copy", "always"), 20_000, true);
}

#[test]
fn a_message_that_is_answered_late_costs_at_most_one_nudge() {
    Job::new(2).over_tcp().run(|world| {
        exchange(world, 1 - world.rank(), 100);
        for tag in 0..20 {
            if tag % 2 == world.rank() as u64 {
                thread::sleep(Duration::from_millis(30));
                world.send(1 - world.rank(), tag, &pattern(100, tag)).unwrap();
            } else {
                recv_pattern(world, 1 - world.rank(), tag, 100);
            }
        }
        // Ten messages, the first exchange, and the opening of the lane.
        assert!(nudges(world) <= 13, "{}", nudges(world));
    });
}

#[test]
fn heartbeats_are_never_nudged() {
    Job::new(2).over_tcp().set("peer_timeout", "5s").run(|world| {
        world.barrier().unwrap();
        thread::sleep(Duration::from_millis(500));
        let before = nudges(world);
        thread::sleep(Duration::from_millis(1500));
        assert_eq!(nudges(world), before);
        meet("counted", world.rank(), 2);
    });
}
