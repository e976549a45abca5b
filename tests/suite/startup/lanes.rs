//! Several progress threads, several bulk lanes, and several NICs.

use std::fs;

use ringway::{Engine, Op};

use super::hosts::{become_host, ipv4};
use super::{config, exchange, sent_bytes, shell, sockets};
use crate::harness::{self, Job};

#[test]
fn several_progress_threads_share_the_peers() {
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    Job::new(5).set("progress_threads", 3).set("bulk_lanes", 2).run_processes(|_| {
        let before = threads();
        let engine = Engine::start(config()).unwrap();
        assert!(threads() >= before + 3);
        exchange(&engine.world(), 300_000);
        engine.close().unwrap();
        harness::eventually("the threads end", || threads() == before);
    });
}

#[test]
fn one_peers_lanes_are_received_on_several_threads() {
    // Whichever thread copies into a new page takes its fault.
    let faults = |name: &str| -> u64 {
        let stats = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("stat"));
        let stat = stats.filter_map(|path| fs::read_to_string(path).ok()).find(|stat| stat.contains(name));
        stat.unwrap().split(' ').nth(9).unwrap().parse().unwrap()
    };
    Job::new(2).over_tcp().set("progress_threads", 2).set("bulk_lanes", 2).run(|world| {
        rustix::thread::disable_transparent_huge_pages(true).unwrap();
        let mut spread = [0u8];
        for round in 0.. {
            let before = ["(ringway-0)", "(ringway-1)"].map(|name| (name, faults(name)));
            exchange(world, 10 << 20);
            spread[0] = u8::from(before.iter().all(|&(name, before)| faults(name) > before + 1000));
            world.allreduce(&mut spread, Op::Min).unwrap();
            if spread == [1] {
                break;
            }
            assert!(round < 20, "one thread received nearly everything");
        }
    });
}

#[test]
fn one_message_is_striped_over_several_lanes() {
    for zero_copy in ["auto", "always", "never"] {
        Job::new(2).on_link("").set("bulk_lanes", 3).set("zero_copy", zero_copy).run_processes(|_| {
            let engine = Engine::start(config()).unwrap();
            exchange(&engine.world(), 2_000_001);
            // Both ends of a control connection, and of three bulk lanes each way.
            harness::eventually("every lane is open", || sockets("established").len() == 14);
            exchange(&engine.world(), 1);
            engine.close().unwrap();
        });
    }
}

#[test]
fn one_message_uses_every_listed_nic() {
    const WORDS: u32 = 6 << 20;
    let job = Job::new(2).on_link("").set("root", "10.0.0.1:7400").set("interface", "eth0,eth1");
    job.set("bulk_lanes", 2).run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 2), "");
        shell("for nic in eth0 eth1; do tc qdisc add dev $nic root tbf rate 200mbit burst 128kb limit 64mb; done");
        let engine = Engine::start(config()).unwrap();
        exchange(&engine.world(), WORDS);
        engine.close().unwrap();
        let sent = ["eth0", "eth1"].map(sent_bytes);
        assert!(sent.iter().all(|&bytes| bytes > u64::from(WORDS) / 2), "{sent:?}");
    });
}
