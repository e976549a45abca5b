//! The snapshot, as a program sees it.

use std::time::{Duration, Instant};

use ringway::{LaneKind, PeerState, RequestKind, Source, WaitingFor, wait_all};

use super::peer;
use crate::harness::{self, Job, Signal, announce, eventually, wait_for};

#[test]
fn every_payload_byte_is_counted_once_under_its_way_at_each_end() {
    const LENS: [usize; 8] = [0, 1, 600, 20_000, 200_000, 300_000, 1 << 21, 5_000_001];
    Job::new(3).run(|world| {
        for (len, shift) in LENS.into_iter().flat_map(|len| [0, 1, 2].map(|shift| (len, shift))) {
            let (dest, source) = ((world.rank() + shift) % 3, (world.rank() + 3 - shift) % 3);
            world.sendrecv(dest, 0, &vec![1u8; len], source, 0, &mut vec![0u8; len]).unwrap();
        }
        let (stats, each) = (world.stats(), LENS.iter().sum::<usize>() as u64);
        let over = |kind| each * stats.peers.iter().filter(|peer| peer.lane == Some(kind)).count() as u64;
        let (tcp, shared) = (over(LaneKind::Tcp), over(LaneKind::SharedMemory));
        assert_eq!((stats.local_bytes, tcp + shared), (each, 2 * each));
        assert_eq!(stats.zero_copy_bytes + stats.lent_bytes + stats.copied_bytes, tcp);
        assert_eq!(stats.received_direct_bytes + stats.received_staged_bytes, tcp);
        assert!(stats.received_direct_bytes >= tcp * 9 / 10 && stats.control_bytes >= tcp / 40);
        assert_eq!(stats.shared_sent_ring_bytes + stats.shared_lent_bytes, shared);
        assert_eq!(stats.shared_ring_bytes + stats.shared_pool_bytes + stats.shared_kernel_bytes, shared);
    });
}

#[test]
fn queues_and_totals_equal_what_was_sent() {
    const LARGE: u64 = 3 << 20;
    Job::new(2).run(|world| {
        let lane = if harness::shares_memory() { LaneKind::SharedMemory } else { LaneKind::Tcp };
        if world.rank() == 0 {
            (0..100).for_each(|_| _ = world.send(1, 1, &[0u8; 25]).unwrap());
            let large = world.isend(1, 2, vec![0u8; LARGE as usize]);
            let to = peer(world, 1);
            assert_eq!((to.queued_send_messages, to.queued_send_bytes), (1, LARGE));
            assert_eq!((to.sent_messages, to.sent_bytes), (100, 2500));
            assert_eq!(world.stats().oldest_requests[0].waiting_for, WaitingFor::Receiver);
            announce("counted");
            large.wait().unwrap();
            let (to, stats) = (peer(world, 1), world.stats());
            assert_eq!((to.queued_send_messages, to.peak_queued_send_bytes), (0, LARGE));
            assert_eq!(
                stats.zero_copy_bytes + stats.lent_bytes + stats.copied_bytes,
                (2500 + LARGE) * u64::from(lane == LaneKind::Tcp)
            );
            // The barrier's message would take from the budget.
            wait_for("emptied");
        } else {
            eventually("all have arrived", || peer(world, 0).unexpected_messages == 101);
            let posted = [world.irecv(0, 8, vec![0u8]), world.irecv(Source::Any, 9, vec![0u8])];
            let (from, stats) = (peer(world, 0), world.stats());
            assert_eq!((from.unexpected_bytes, from.posted_receives), (2500 + LARGE, 1));
            assert_eq!((stats.posted_any_source_receives, stats.pending_requests), (1, 2));
            let groups: Vec<_> = stats.unexpected.iter().map(|group| (group.tag, group.messages)).collect();
            assert_eq!(groups, [(1, 100), (2, 1)]);
            assert!(
                (2500..LARGE).contains(&stats.budget_used_bytes)
                    && (from.rtt_us > 0) == (lane == LaneKind::Tcp)
            );
            assert_eq!(from.lane, Some(lane));
            drop(posted);
            wait_for("counted");
            world.probe(0, 1).unwrap();
            (0..100).for_each(|_| _ = world.recv(0, 1, &mut [0u8; 25]).unwrap());
            world.recv_vec::<u8>(0, 2).unwrap();
            let (from, later) = (peer(world, 0), world.stats());
            assert_eq!((from.received_messages, from.received_bytes), (101, 2500 + LARGE));
            assert_eq!((from.unexpected_messages, from.peak_unexpected_messages), (0, 101));
            assert_eq!((later.budget_used_bytes, later.peak_budget_used_bytes), (0, stats.budget_used_bytes));
            assert_eq!(
                later.shared_ring_bytes + later.shared_kernel_bytes,
                (2500 + LARGE) * u64::from(lane != LaneKind::Tcp)
            );
            announce("emptied");
        }
        let before = peer(world, 1 - world.rank());
        world.barrier().unwrap();
        let after = peer(world, 1 - world.rank());
        assert_eq!(
            (after.sent_messages, after.received_messages),
            (before.sent_messages, before.received_messages)
        );
        assert!(after.collective_sent_messages > 0 && after.collective_received_messages > 0);
    });
}

#[test]
fn a_full_receiver_stalls_its_sender_on_credit_until_it_receives() {
    const COUNT: u64 = 2000;
    Job::new(2).set("memory_budget", "256KiB").run(|world| {
        if world.rank() == 1 {
            wait_for("stalled");
            let kept = peer(world, 0).unexpected_messages;
            world.send(0, 2, &[kept]).unwrap();
            wait_for("compared");
            return (0..COUNT).for_each(|_| _ = world.recv(0, 1, &mut [0u8; 100]).unwrap());
        }
        let start = Instant::now();
        let sends: Vec<_> = (0..COUNT).map(|_| world.isend(1, 1, vec![0u8; 100])).collect();
        eventually("the stall is counted", || peer(world, 1).credit_stall_us > 100_000);
        announce("stalled");
        let kept = world.recv_vec::<u64>(1, 2).unwrap().buffer[0];
        let (to, stats) = (peer(world, 1), world.stats());
        assert_eq!(to.sent_messages + to.queued_send_messages, COUNT);
        assert!(to.held_send_messages > 0 && to.held_send_messages + kept <= COUNT);
        let oldest = &stats.oldest_requests[0];
        assert_eq!((oldest.kind, oldest.peer, oldest.tag), (RequestKind::Send, Some(1), Some(1)));
        assert!(
            oldest.age_us > 50_000 && matches!(oldest.waiting_for, WaitingFor::Credit | WaitingFor::Receiver)
        );
        announce("compared");
        assert!(wait_all(sends).iter().all(Result::is_ok));
        let stalled_us = peer(world, 1).credit_stall_us;
        std::thread::sleep(Duration::from_millis(30));
        assert_eq!(peer(world, 1).credit_stall_us, stalled_us);
        assert!(Duration::from_micros(stalled_us) < start.elapsed() + Duration::from_secs(1));
    });
}

#[test]
fn a_flood_of_sends_does_not_hide_the_receive_that_blocks() {
    Job::new(1).run(|world| {
        let sends: Vec<_> = (0..50).map(|tag| world.issend(0, tag, vec![0u8])).collect();
        let receive = world.irecv(0, 99, vec![0u8]);
        let stats = world.stats();
        let listed: Vec<_> =
            stats.oldest_requests.iter().map(|request| (request.tag.unwrap(), request.waiting_for)).collect();
        let expected: Vec<_> =
            (0..8).map(|tag| (tag, WaitingFor::Receiver)).chain([(99, WaitingFor::Sender)]).collect();
        assert_eq!((listed, stats.pending_requests, stats.peers[0].posted_receives), (expected, 51, 1));
        drop(receive);
        (0..50).for_each(|tag| _ = world.recv(0, tag, &mut [0u8]).unwrap());
        assert!(wait_all(sends).iter().all(Result::is_ok));
    });
}

#[test]
fn a_lost_peer_is_listed_with_the_reason_and_logged() {
    let printed = Job::new(2).set("log", "warn").expect_killed(1).run(|world| {
        if world.rank() == 1 {
            wait_for("started");
            harness::signal(1, Signal::KILL);
        }
        announce("started");
        world.recv(1, 0, &mut [0u8]).unwrap_err();
        let lost = peer(world, 1);
        assert!(lost.state == PeerState::Lost && lost.lost_reason.unwrap().contains("connection"));
    });
    super::assert_says(&printed[0], "WARN peer lost: its connection");
    assert!(!printed[0].contains("INFO"), "{}", printed[0]);
}

#[test]
fn nothing_is_printed_and_no_handler_installed_unless_asked_for() {
    let caught = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap()
    };
    let printed = Job::new(2).run_processes(|_| {
        let (before, engine) = (caught(), harness::start());
        assert_eq!(caught(), before);
        engine.close().unwrap();
    });
    assert_eq!(printed, ["", ""]);
}
