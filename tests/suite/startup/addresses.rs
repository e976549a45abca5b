//! Choosing addresses and ports, on one host and across several.

use std::fs;
use std::time::Duration;

use ringway::Engine;

use super::hosts::{become_host, cluster, dead_end, ipv4};
use super::{config, exchange, failure, job, sent_bytes, sockets, start_and_exchange};
use crate::harness::{self, Signal, announce, wait_for};

const ROOT: &str = "10.0.0.1:7400";

/// Starts as `rank`, exchanging addresses through files as an MPI program would through `MPI_Allgather`.
fn start_by_allgather(config: ringway::Config, rank: usize, size: usize) -> Result<Engine, ringway::Error> {
    Engine::start_with(config, rank, size, |own, all| {
        let path = |rank| harness::scratch().join(format!("record-{rank}"));
        fs::write(path(rank), own)?;
        announce(&format!("record {rank}"));
        for (rank, record) in all.chunks_mut(own.len()).enumerate() {
            wait_for(&format!("record {rank}"));
            record.copy_from_slice(&fs::read(path(rank))?);
        }
        std::io::Result::Ok(())
    })
}

#[test]
fn a_job_runs_across_three_hosts_on_a_bridge() {
    harness::Job::new(3).on_link("").set("root", ROOT).run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), "");
        start_and_exchange(config());
        assert!(sent_bytes("eth0") > 2_400_000);
    });
}

#[test]
fn a_job_runs_on_ipv6_alone() {
    cluster(2, "[fd00::1]:7400").run_processes(|rank| {
        become_host(rank, "", &[format!("fd00::{}/64", rank + 1)], "");
        start_and_exchange(config());
    });
}

#[test]
fn a_bridge_address_that_both_hosts_own_is_never_dialled() {
    cluster(2, ROOT).run_processes(|rank| {
        // Under this name only the address gives it away, and an allgather shows no address to work.
        become_host(rank, &dead_end("lan0", "172.17.0.1/16"), &ipv4(rank, 1), "");
        let engine = start_by_allgather(config(), rank, 2).unwrap();
        exchange(&engine.world(), 300_000);
        assert_eq!(sent_bytes("lo"), 0);
        engine.close().unwrap();
    });
}

#[test]
fn an_address_that_leads_nowhere_gives_way_to_the_next() {
    cluster(2, ROOT).run_processes(|rank| {
        become_host(rank, &dead_end("lan0", &format!("192.168.0.{}/24", rank + 1)), &ipv4(rank, 1), "");
        let engine = start_by_allgather(config(), rank, 2).unwrap();
        exchange(&engine.world(), 300_000);
        engine.close().unwrap();
    });
}

/// Commands that give the host of `rank` networks of its own, which are listed before its real one.
fn private_networks(rank: usize, count: usize) -> String {
    let add = |network| format!("address add 10.{}.{network}.1/24 dev lan0\n", 20 + rank);
    let batch: String = (1..count).map(add).collect();
    format!("{} printf '{batch}' | ip -batch -", dead_end("lan0", &format!("10.{}.0.1/24", 20 + rank)))
}

#[test]
fn the_address_that_reached_the_root_is_offered_however_many_come_before_it() {
    cluster(3, ROOT).run_processes(|rank| {
        become_host(rank, &private_networks(rank, 100), &ipv4(rank, 1), "");
        start_and_exchange(config());
    });
}

#[test]
fn without_a_rendezvous_the_common_network_may_be_the_fortieth() {
    cluster(2, ROOT).run_processes(|rank| {
        become_host(rank, &private_networks(rank, 39), &ipv4(rank, 1), "");
        let engine = start_by_allgather(config(), rank, 2).unwrap();
        exchange(&engine.world(), 1);
        engine.close().unwrap();
    });
}

#[test]
fn a_link_local_root_serves_if_it_names_an_interface() {
    cluster(2, "[fe80::1%eth0]:7400").run_processes(|rank| {
        become_host(rank, "", &[format!("fe80::{}/64", rank + 1)], "");
        for root in ["[fe80::1]:7400", "[fe80::1%eth9]:7400"] {
            let message = failure(config().root(root));
            assert!(
                message.starts_with("RINGWAY_ROOT ") && message.contains("[fe80::1%eth0]:7400"),
                "{message}"
            );
        }
        let message = failure(config());
        assert!(message.contains("addresses other than IPv6 link-local ones"), "{message}");
        super::shell(&format!("ip address add {} dev eth0", ipv4(rank, 1)[0]));
        start_and_exchange(config());
    });
}

#[test]
fn the_network_of_the_root_carries_the_job() {
    cluster(3, "10.0.1.1:7400").run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 2), "");
        start_and_exchange(config());
        assert!(sent_bytes("eth1") > 2_400_000);
    });
}

#[test]
fn a_peer_that_is_slow_to_answer_is_not_dialled_on_a_worse_network() {
    cluster(4, "10.0.1.1:7400").run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 2), "");
        let engine = Engine::start(config()).unwrap();
        announce(&format!("{rank} has started"));
        if rank == 0 {
            // Rank 2 is no neighbour, so this is the first connection to it.
            wait_for("2 has started");
            harness::signal(2, Signal::STOP);
            let send = engine.world().isend(2, 1, vec![0u8]);
            std::thread::sleep(Duration::from_millis(500));
            let sources = sockets("established");
            harness::signal(2, Signal::CONT);
            assert!(sources.iter().all(|source| source.starts_with("10.0.1.")), "{sources:?}");
            send.wait().unwrap();
            announce("checked");
        }
        wait_for("checked");
        exchange(&engine.world(), 1);
        engine.close().unwrap();
    });
}

#[test]
fn interface_overrides_the_network_of_the_root() {
    for interface in ["eth1", "10.0.1.0/24"] {
        cluster(2, ROOT).set("interface", interface).run_processes(|rank| {
            become_host(rank, "", &ipv4(rank, 2), "");
            start_and_exchange(config());
            assert!(sent_bytes("eth0") < 100_000 && sent_bytes("eth1") > 1_200_000);
        });
    }
}

#[test]
fn a_host_name_that_gives_loopback_or_nothing_has_no_effect() {
    for own_entry in ["127.0.1.1 node0\n", ""] {
        cluster(2, "node0:7400").run_processes(|rank| {
            become_host(rank, "", &ipv4(rank, 1), [own_entry, "10.0.0.1 node0\n"][rank]);
            start_and_exchange(config());
        });
    }
}

#[test]
fn the_name_of_the_root_may_appear_late() {
    cluster(2, "head:7400").run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), "");
        if rank == 1 {
            assert!(failure(config().start_timeout(Duration::from_millis(10))).contains("head:7400"));
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                fs::write(harness::scratch().join("hosts-1"), "10.0.0.1 head\n").unwrap();
            });
        }
        start_and_exchange(config());
    });
}

#[test]
fn a_wrong_interface_fails_at_once_and_lists_the_real_ones() {
    cluster(1, ROOT).run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), "");
        let message = failure(config().size(2).interface("eth7"));
        assert!(message.contains("\"eth7\"") && message.contains("eth0 (10.0.0.1/24)"), "{message}");
    });
}

#[test]
fn ranks_of_one_host_listen_on_loopback_alone_and_within_ports() {
    job(2).on_link("").set("root", "10.0.0.1:7400").set("ports", "7400-7402").run_processes(|rank| {
        if rank == 0 {
            super::shell(&dead_end("eth0", "10.0.0.1/24"));
            announce("network");
        }
        wait_for("network");
        let engine = Engine::start(config()).unwrap();
        exchange(&engine.world(), 1);
        let mut listening = sockets("listening");
        listening.sort();
        assert_eq!(listening, ["127.0.0.1:7401", "127.0.0.1:7402"]);
        if rank == 0 {
            assert!(failure(config()).contains("ports = \"7400-7402\" has no free port"));
        }
        exchange(&engine.world(), 1);
        engine.close().unwrap();
    });
}

#[test]
fn one_rank_with_bad_settings_fails_the_others_allgather_too() {
    job(2).on_link("").run_processes(|rank| {
        let config = config().interface(["lo", "eth7"][rank]);
        let message = start_by_allgather(config, rank, 2).unwrap_err().to_string();
        assert!(message.contains(["rank 1 could not start", "\"eth7\""][rank]), "{message}");
    });
}
