//! `ringway stats --job` and `ringway top --job`, on jobs that are stuck for a known cause.

use ringway::wait_all;
use serde_json::{Value, json};

use super::outside::pid;
use super::{assert_says, json, run};
use crate::harness::{Job, Signal, announce, eventually, signal, wait_for};

/// Waits until this rank's process shows these holdups, each as its kind, ranks and waiters. Gives the text.
fn await_holdups(rank: usize, expected: Value) -> String {
    eventually(&format!("the holdups are {expected}"), || {
        let report = json(&format!("stats {} --job --json", pid(rank)));
        let holdups = report["holdups"].as_array().unwrap().iter();
        Value::from_iter(holdups.map(|it| json!([it["kind"], it["ranks"], it["waiters"]]))) == expected
    });
    run(&format!("stats {} --job", pid(rank))).stdout
}

#[test]
fn the_rank_that_has_not_reached_a_collective_is_named_though_it_has_receives_posted() {
    // In a network of its own, where `top` finds no job of another test.
    Job::new(5).set("backend", "auto").on_link("").run(|world| {
        if world.rank() == 3 {
            let early = world.irecv(0, 0, vec![0u8]);
            assert_says(
                &await_holdups(3, json!([["waited_for", [3], [0, 1, 2, 4]]])),
                "Everybody waits for rank 3 on ",
            );
            assert_says(&run("top --job --interval 0.1").stdout, "Everybody waits for rank 3 on ");
            early.cancel();
        }
        world.allreduce(&mut [1u32], ringway::Op::Sum).unwrap();
    });
}

#[test]
fn a_cycle_is_named() {
    Job::new(4).set("backend", "epoll").over_tcp().run(|world| {
        if world.rank() == 3 {
            let text = await_holdups(3, json!([["cycle", [0, 2, 1], []]]));
            assert_says(&text, "rank 0 -> rank 2 -> rank 1 -> rank 0");
            return (0..3).for_each(|rank| _ = world.send(rank, 1, &[0u8]).unwrap());
        }
        let receive = world.irecv((world.rank() + 2) % 3, 0, vec![0u8]);
        eventually("it has been seen", || receive.is_done() || world.try_probe(3, 1).unwrap().is_some());
    });
}

#[test]
fn a_rank_that_has_tested_and_gone_on_to_compute_is_in_no_cycle_and_wait_all_waits_for_each() {
    Job::new(3).set("backend", "auto").over_tcp().run(|world| {
        if world.rank() == 0 {
            return drop(wait_all([1, 2].map(|worker| world.irecv(worker, 0, vec![0u8]))));
        }
        let stop = world.irecv(0, 0, vec![0u8]);
        assert!(!stop.is_done());
        if world.rank() == 1 {
            await_holdups(1, json!([["waited_for", [1], [0]], ["waited_for", [2], [0]]]));
            announce("seen");
        }
        wait_for("seen");
        world.send(0, 0, &[0u8]).unwrap();
    });
}

#[test]
fn a_full_budget_is_named_with_what_fills_it() {
    Job::new(2).set("backend", "auto").over_tcp().set("memory_budget", "64KiB").run(|world| {
        if world.rank() == 0 {
            return drop(wait_all((0..900).map(|_| world.isend(1, 7, vec![0u8; 100])).collect::<Vec<_>>()));
        }
        let text = await_holdups(1, json!([["full_budget", [1], [0]], ["waited_for", [1], [0]]]));
        assert_says(&text, "The memory budget of rank 1 on ");
        assert_says(&text, "from rank 0 with tag 7");
        (0..900).for_each(|_| _ = world.recv(0, 7, &mut [0u8; 100]).unwrap());
    });
}

#[test]
fn a_stopped_rank_does_not_hide_the_others() {
    Job::new(3).set("backend", "auto").set("shared_memory", "auto").set("peer_timeout", "off").run(|world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            signal(2, Signal::STOP);
            let report = json(&format!("stats {} --job --json", pid(0)));
            signal(2, Signal::CONT);
            assert_eq!(report["ranks"][1]["pid"], pid(1));
            assert_says(report["ranks"][2]["error"].as_str().unwrap(), "does not answer");
        }
        world.barrier().unwrap();
    });
}
