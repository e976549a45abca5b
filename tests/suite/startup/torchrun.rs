//! Nodes of torchrun that have restarted, or that know rank 0's host by different addresses.

use std::process::Child;

use super::hosts::{become_host, cluster, ipv4};
use super::launchers::{launched, report_after_exchange, when_launched};
use super::{job, sockets};
use crate::harness::{self, finish};

/// Starts a rank of a job of two nodes, with `per_node` ranks on each.
fn worker(rank: usize, per_node: usize, restarts: usize, master: &str) -> Child {
    let variables = format!(
        "TORCHELASTIC_RUN_ID=job TORCHELASTIC_RESTART_COUNT={restarts} RANK={rank} WORLD_SIZE={} LOCAL_RANK={} \
         LOCAL_WORLD_SIZE={per_node} MASTER_ADDR={master} MASTER_PORT=29500 RINGWAY_PORTS=7400-7419",
        2 * per_node,
        rank % per_node
    );
    launched(&format!("env {variables}")).spawn().unwrap()
}

#[track_caller]
fn assert_done(worker: Child) {
    let ended = finish(worker);
    assert!(ended.code == Some(0) && ended.stdout.contains("is done"), "{ended:?}");
}

#[track_caller]
fn assert_left_over(worker: Child) {
    let ended = finish(worker);
    assert!(ended.stderr.contains("is left over from an earlier attempt"), "{ended:?}");
}

fn wait_for_rendezvous(state: &str) {
    harness::eventually(state, || sockets(state).iter().any(|local| local.ends_with(":7400")));
}

#[test]
fn a_replaced_node_meets_one_that_has_restarted() {
    when_launched(report_after_exchange);
    for restarts in [[1, 0], [0, 2]] {
        cluster(2, "unused:1").run_processes(|node| {
            become_host(node, "", &ipv4(node, 1), "");
            assert_done(worker(node, 1, restarts[node], "10.0.0.1"));
        });
    }
}

#[test]
fn the_first_node_may_know_itself_by_loopback_or_by_another_network() {
    when_launched(report_after_exchange);
    for own_name in ["localhost", "10.0.1.1"] {
        cluster(2, "unused:1").run_processes(|node| {
            become_host(node, "", &ipv4(node, 2), "");
            let workers = [0, 1].map(|local| worker(2 * node + local, 2, 0, [own_name, "10.0.0.1"][node]));
            workers.into_iter().for_each(assert_done);
        });
    }
}

#[test]
fn a_rank_of_a_nodes_earlier_attempt_is_kept_out_whenever_it_comes() {
    when_launched(report_after_exchange);
    job(1).on_link("").run_processes(|_| {
        let start = |rank, restarts| worker(rank, 2, restarts, "127.0.0.1");
        let (first, early) = (start(0, 0), start(3, 0));
        wait_for_rendezvous("established");
        let third = start(2, 1);
        assert_left_over(early);
        assert_left_over(start(3, 0));
        [first, start(1, 0), third, start(3, 1)].into_iter().for_each(assert_done);
    });
}

#[test]
fn rank_0_of_an_earlier_attempt_leaves_the_rendezvous_to_its_successor() {
    when_launched(report_after_exchange);
    job(1).on_link("").run_processes(|_| {
        let start = |rank, restarts| worker(rank, 1, restarts, "127.0.0.1");
        let earlier = start(0, 0);
        wait_for_rendezvous("listening");
        let later = start(0, 1);
        assert_left_over(earlier);
        [later, start(1, 1)].into_iter().for_each(assert_done);
    });
}
