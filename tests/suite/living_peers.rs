//! Trouble that must lose no peer: backlogs, suspensions, outages, failed dials, firewalls and lost packets.

use std::thread;
use std::time::Duration;

use ringway::{Comm, Config, Engine, Error};

use crate::connections::use_up_descriptors;
use crate::harness::{
    self, Job, Resource, assert_pattern, bulk_bytes, exchange, filter, outage, pattern, process,
    recv_pattern, stop_filtering,
};
use crate::startup::hosts::{become_host, cluster, ipv4};
use crate::startup::{shell, sockets};

/// Too long for a waiting caller to write on the control connection.
const LARGE: usize = 4 << 20;

/// What these tests try does not depend on the backend.
fn job(size: usize, peer_timeout: &str, link: &str) -> Job {
    Job::new(size).set("backend", "auto").set("peer_timeout", peer_timeout).on_link(link)
}

/// Rank 0 does this between two meetings of all ranks.
fn meanwhile(world: &Comm, event: &str, action: impl FnOnce()) {
    harness::meet(&format!("before {event}"), world.rank(), world.size());
    (world.rank() == 0).then(action);
    harness::meet(&format!("after {event}"), world.rank(), world.size());
}

fn exchange_with_all(world: &Comm, len: usize) {
    // In a job whose size is a power of two, this pairs the ranks off.
    (1..world.size()).for_each(|step| exchange(world, world.rank() ^ step, len));
}

#[test]
fn a_close_ends_though_its_last_packets_are_lost_and_the_same_ports_serve_again() {
    job(4, "off", "").set("ports", "7400-7403").run_processes(|rank| {
        for round in 0..3 {
            let engine = harness::start();
            exchange_with_all(&engine.world(), LARGE);
            meanwhile(&engine.world(), &format!("loss {round}"), || {
                filter("tcp flags & rst != 0 drop");
                filter("tcp flags & fin != 0 numgen inc mod 3 == 0 drop");
            });
            engine.close().unwrap();
            harness::meet(&format!("closed {round}"), rank, 4);
            (rank == 0).then(stop_filtering);
            harness::meet(&format!("mended {round}"), rank, 4);
        }
    });
}

/// At the rate of `SLOW_LINK` it takes twice the timeout of the tests that send it.
const BACKLOG: usize = 16 << 20;
const SLOW_LINK: &str = "--rate 32mbit";

/// It is one eager message, so that its receiver has nothing to say meanwhile, not even about credit.
fn send_a_long_backlog(receivers_timeout: &str) {
    job(2, "2s", SLOW_LINK).set("memory_budget", "1GiB").set("eager_limit", BACKLOG).run_processes(|rank| {
        let timeout = if rank == 0 { receivers_timeout } else { "2s" };
        let engine =
            Engine::start(Config::from_env().unwrap().set("peer_timeout", timeout).unwrap()).unwrap();
        let world = engine.world();
        if rank == 1 {
            world.send(0, 0, &pattern(BACKLOG, 0)).unwrap();
            assert_eq!(bulk_bytes(&world), 0);
            harness::announce("sent");
        } else {
            harness::wait_for("sent");
            recv_pattern(&world, 1, 0, BACKLOG);
        }
        engine.close().unwrap();
    });
}

#[test]
fn a_backlog_that_outlasts_the_timeout_loses_no_peer() {
    send_a_long_backlog("2s");
}

#[test]
fn a_backlog_loses_no_peer_whose_own_timeout_is_off() {
    send_a_long_backlog("off");
}

#[test]
fn a_receiver_that_closes_during_a_long_payload_on_the_control_lane_gets_all_of_it() {
    job(2, "2s", SLOW_LINK).limit(Resource::Nofile, 64).run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        // With no descriptor there is no bulk lane.
        let _taken = use_up_descriptors(&world);
        if rank == 1 {
            world.send(0, 0, &pattern(BACKLOG, 0)).unwrap();
            return engine.close().unwrap();
        }
        world.probe(1, 0).unwrap();
        let receive = world.irecv(1, 0, vec![0u8; BACKLOG]);
        engine.close().unwrap();
        assert_pattern(&receive.wait().map_err(|failed| failed.error).unwrap().buffer, BACKLOG, 0);
    });
}

/// Rank 0 sends 32 MiB to rank 1, and does this once they are under way.
fn in_mid_transfer(world: &Comm, action: impl FnOnce()) {
    const LEN: usize = 32 << 20;
    if world.rank() == 0 {
        let send = world.isend(1, 0, pattern(LEN, 0));
        harness::eventually("the transfer is under way", || bulk_bytes(world) > 0);
        action();
        send.wait().map_err(|failed| failed.error).unwrap();
    } else {
        assert_pattern(&world.recv_vec::<u8>(0, 0).unwrap().buffer, LEN, 0);
    }
    exchange(world, 1 - world.rank(), 8);
}

#[test]
fn a_job_that_is_suspended_in_mid_transfer_for_longer_than_the_timeout_carries_on() {
    job(2, "2s", "--rate 300mbit").run(|world| {
        in_mid_transfer(world, || {
            // The receiver stops first, so the sender's bytes wait in the kernel all the while.
            let [sender, receiver] = [0, 1].map(|rank| harness::pid_of(rank).as_raw_nonzero());
            shell(&format!(
                "kill -STOP {receiver}; sleep 0.3; kill -STOP {sender}; sleep 4; kill -CONT {sender} {receiver}"
            ));
        });
    });
}

#[test]
fn an_outage_of_four_fifths_of_the_timeout_is_survived() {
    // Each pair has TCP's next attempt come after the timeout. An old kernel's floor is `kernel`.
    for (timeout_ms, rto_min) in [(2600, "lowest"), (5000, "kernel")] {
        job(2, &format!("{timeout_ms}ms"), "--rate 300mbit").set("rto_min", rto_min).run(|world| {
            in_mid_transfer(world, || outage("", Duration::from_millis(timeout_ms * 4 / 5)));
        });
    }
}

#[test]
fn an_outage_of_a_bulk_lanes_own_network_is_survived() {
    let job = cluster(2, "10.0.0.1:7400").set("interface", "eth0,eth1").set("bulk_lanes", 2);
    job.set("peer_timeout", "5s").set("rto_min", "kernel").run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 2), "");
        let engine = harness::start();
        exchange(&engine.world(), 1 - rank, LARGE);
        // The control connection is on the other network, and never falls silent.
        meanwhile(&engine.world(), "outage", || outage("iifname eth1", Duration::from_secs(4)));
        exchange(&engine.world(), 1 - rank, 4 * LARGE);
        engine.close().unwrap();
    });
}

#[test]
fn a_dial_outlasts_an_outage_of_four_fifths_of_the_timeout() {
    job(4, "5s", "").run(|world| {
        // With these pauses between its calls, as on an old kernel, TCP calls after 1, 3 and 7 seconds.
        meanwhile(world, "outage", || {
            shell("echo 0 > /proc/sys/net/ipv4/tcp_syn_linear_timeouts || true");
            outage("", Duration::from_secs(4));
        });
        exchange(world, world.rank() ^ 2, 8);
    });
}

#[test]
fn dials_that_fail_while_a_link_is_down_are_tried_again() {
    cluster(4, "10.0.0.1:7400").run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), "");
        let engine = harness::start();
        let world = engine.world();
        // Ranks 0 and 2 are no neighbours, so this is their first contact.
        meanwhile(&world, "flap", || {
            shell("ip link set eth0 down");
            let send = world.isend(2, 0, pattern(8, 0));
            thread::sleep(Duration::from_millis(200));
            shell("ip link set eth0 up");
            send.wait().map_err(|failed| failed.error).unwrap();
        });
        // The control connection must work for a bulk lane to be dialled, so only new connections fail.
        meanwhile(&world, "bulk", || filter("tcp flags == syn reject with icmp type host-unreachable"));
        match rank {
            0 => {
                let receive = world.irecv(2, 1, vec![0u8; LARGE]);
                thread::sleep(Duration::from_millis(500));
                stop_filtering();
                assert_pattern(&receive.wait().map_err(|failed| failed.error).unwrap().buffer, LARGE, 1);
            }
            2 => {
                recv_pattern(&world, 0, 0, 8);
                world.send(0, 1, &pattern(LARGE, 1)).unwrap();
                harness::eventually("a bulk lane has carried it", || bulk_bytes(&world) == LARGE as u64);
            }
            _ => {}
        }
        world.barrier().unwrap();
        engine.close().unwrap();
    });
}

#[test]
fn a_firewall_that_rejects_dials_for_a_while_is_not_taken_for_a_death() {
    for (root, network) in [("10.0.0.1:7400", "10.0.0.N/24"), ("[fd00::1]:7400", "fd00::N/64")] {
        cluster(4, root).run_processes(|rank| {
            become_host(rank, "", &[network.replace('N', &(rank + 1).to_string())], "");
            let engine = harness::start();
            let world = engine.world();
            // The dialer's kernel calls this "connection refused" too.
            meanwhile(&world, "firewall", || filter("tcp flags == syn reject"));
            match rank {
                0 => {
                    thread::sleep(Duration::from_millis(1500));
                    stop_filtering();
                    recv_pattern(&world, 2, 0, 8);
                }
                2 => _ = world.send(0, 0, &pattern(8, 0)).unwrap(),
                _ => {}
            }
            world.barrier().unwrap();
            engine.close().unwrap();
        });
    }
}

#[test]
fn large_messages_take_the_control_lane_where_no_bulk_lane_gets_through() {
    for verdict in ["drop", "reject with tcp reset"] {
        job(2, "2s", "").run(|world| {
            meanwhile(world, "firewall", || filter(&format!("tcp flags == syn {verdict}")));
            (0..3).for_each(|_| exchange(world, 1 - world.rank(), LARGE));
            assert_eq!(bulk_bytes(world), 0);
        });
    }
}

#[test]
fn a_firewall_that_forgets_idle_connections_forgets_no_lane() {
    // With the timeout off there are no heartbeats, so the control connection is idle too.
    job(2, "off", "").run_processes(|rank| {
        if rank == 0 {
            filter("ct state invalid drop");
            shell("cd /proc/sys/net/netfilter; echo 0 > nf_conntrack_tcp_loose; echo 3 > nf_conntrack_tcp_timeout_established");
        }
        harness::meet("firewall", rank, 2);
        let engine = harness::start();
        exchange(&engine.world(), 1 - rank, LARGE);
        thread::sleep(Duration::from_secs(5));
        exchange(&engine.world(), 1 - rank, LARGE);
        engine.close().unwrap();
    });
}

#[test]
fn an_idle_bulk_lane_that_is_reset_is_made_again() {
    Job::new(2).set("peer_timeout", "20s").on_link("").run(|world| {
        harness::eventually("one link is left", || sockets("established").len() == 2);
        let control = process::sockets().into_iter().find_map(|(local, peer)| Some((local, peer?))).unwrap();
        harness::meet("listed", world.rank(), 2);
        exchange(world, 1 - world.rank(), LARGE);
        meanwhile(world, "reset", || {
            // The kernel's keepalives run into this.
            let (here, there) = (control.0.port(), control.1.port());
            filter(&format!("tcp sport . tcp dport {{ {here} . {there}, {there} . {here} }} accept"));
            thread::sleep(Duration::from_millis(300));
            filter("tcp flags == ack reject with tcp reset");
            harness::eventually("the bulk lanes end", || sockets("established").len() == 2);
            stop_filtering();
        });
        exchange(world, 1 - world.rank(), LARGE);
        harness::eventually("bulk lanes have carried both", || bulk_bytes(world) == 2 * LARGE as u64);
    });
}

#[test]
fn a_chosen_interface_takes_no_port_for_each_dial_and_a_lack_of_ports_loses_no_peer() {
    let job = cluster(4, "10.0.0.1:7400").set("interface", "eth0").set("ports", "7500-7509");
    job.set("bulk_lanes", 4).run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), "");
        let engine = harness::start();
        let world = engine.world();
        let set_ports =
            |range: &str| shell(&format!("echo {range} > /proc/sys/net/ipv4/ip_local_port_range"));
        meanwhile(&world, "shortage", || {
            set_ports("7500 7509");
            shell("echo 7500-7509 > /proc/sys/net/ipv4/ip_local_reserved_ports");
            let error = world.send(2, 0, &[0u8]).unwrap_err();
            assert!(matches!(error, Error::NoConnection { rank: 2, .. }), "{error}");
            assert!(error.to_string().contains("ip_local_port_range"), "{error}");
        });
        // Enough for the five connections to one peer, and not for those to all three.
        set_ports("40000 40007");
        exchange_with_all(&world, LARGE);
        harness::eventually("every lane is open", || sockets("established").len() == 3 * 9);
        world.barrier().unwrap();
        engine.close().unwrap();
    });
}
