//! Whether `ringway trace` names the right ranks and cause.
//!
//! A busy machine can add any delay, so a test asks that the known delay be booked, not that it be the longest.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use ringway::{Comm, Source, Tag, wait_all};
use serde_json::{Value, json};

use super::{assert_says, peer, report, run, traced};
use crate::harness::{self, Signal, announce, eventually, finish, signal, skip, wait_for};

const DELAY: Duration = Duration::from_millis(200);

fn waited(report: &Value, rank: usize, peer: usize, cause: &str) -> Duration {
    let is_it = |wait: &&Value| wait["rank"] == rank && wait["peer"] == peer && wait["cause"] == cause;
    let wait = report["waits"].as_array().unwrap().iter().find(is_it);
    Duration::from_secs_f64(wait.map_or(0.0, |wait| wait["waiting_s"].as_f64().unwrap()))
}

/// Tells a rank that is to be late that the wait for this request has begun.
fn await_from_now<B>(request: &ringway::Request<B>) {
    assert!(!request.is_done());
    announce("waiting");
}

fn be_late() {
    wait_for("waiting");
    thread::sleep(DELAY);
}

/// The times of the two ends of every arrow, with the slice that each end lies in.
fn arrows(folder: &Path) -> Vec<[(f64, Value); 2]> {
    let timeline: Value = serde_json::from_slice(&fs::read(folder.join("timeline.json")).unwrap()).unwrap();
    let (mut ends, mut slice) = (HashMap::new(), &Value::Null);
    for event in timeline["traceEvents"].as_array().unwrap() {
        match event["ph"].as_str().unwrap() {
            "X" if event["args"].is_object() => slice = event,
            phase @ ("s" | "f") => {
                let [time, from, length] =
                    [&event["ts"], &slice["ts"], &slice["dur"]].map(|n| n.as_f64().unwrap());
                assert!(
                    event["tid"] == slice["tid"] && (from..=from + length).contains(&time),
                    "{event} {slice}"
                );
                assert!(
                    ends.insert((event["id"].as_u64().unwrap(), phase == "f"), (time, slice.clone()))
                        .is_none()
                );
            }
            _ => {}
        }
    }
    let starts = ends.keys().filter(|(_, is_end)| !is_end);
    let arrows: Vec<_> =
        starts.map(|&(id, _)| [false, true].map(|is_end| ends[&(id, is_end)].clone())).collect();
    assert_eq!(2 * arrows.len(), ends.len());
    arrows
}

#[test]
fn a_late_sender_is_named() {
    let (job, folder) = traced(3);
    job.run(|world| match world.rank() {
        0 => {
            wait_for("sent");
            world.recv(1, 0, &mut [0u8]).unwrap();
            let receive = world.irecv(Source::Any, 0, vec![0u8]);
            await_from_now(&receive);
            receive.wait().unwrap();
        }
        1 => {
            world.send(0, 0, &[0u8]).unwrap();
            announce("sent");
        }
        _ => {
            be_late();
            world.send(0, 0, &[0u8]).unwrap();
        }
    });
    let report = report(&folder);
    assert!(waited(&report, 0, 2, "late_sender") >= DELAY, "{report}");
    assert!(
        waited(&report, 0, 1, "late_sender").is_zero() && report["waiting_s"]["late_receiver"] == 0.0,
        "{report}"
    );
    assert_says(
        &run(&format!("trace {}", folder.display())).stdout,
        "late sender    rank 0 waited for rank 2",
    );
}

#[test]
fn a_late_receiver_is_named_and_what_nobody_waited_for_is_not() {
    let (job, folder) = traced(2);
    job.run(|world| {
        if world.rank() == 0 {
            let (early, send) = (world.irecv(1, 1, vec![0u8]), world.isend(1, 0, vec![0u8; 1 << 20]));
            await_from_now(&send);
            send.wait().unwrap();
            eventually("the answer is in", || peer(world, 1).received_messages == 1);
            early.wait().unwrap();
        } else {
            eventually("it is announced", || peer(world, 0).unexpected_messages == 1);
            be_late();
            world.recv_vec::<u8>(0, 0).unwrap();
            world.send(0, 1, &[0u8]).unwrap();
        }
    });
    let report = report(&folder);
    assert!(waited(&report, 0, 1, "late_receiver") >= DELAY, "{report}");
    assert_eq!(report["waiting_s"]["late_sender"], 0.0);
}

#[test]
fn a_slow_receiver_shows_as_lack_of_credit_and_in_the_plot() {
    let (job, folder) = traced(2);
    job.set("memory_budget", "256KiB").run(|world| {
        if world.rank() == 0 {
            let sends: Vec<_> = (0..1500).map(|_| world.isend(1, 0, vec![0u8; 100])).collect();
            await_from_now(&sends[1499]);
            assert!(wait_all(sends).iter().all(Result::is_ok));
        } else {
            be_late();
            (0..1500).for_each(|_| _ = world.recv(0, 0, &mut [0u8; 100]).unwrap());
        }
    });
    let report = report(&folder);
    assert!(waited(&report, 0, 1, "no_credit") >= DELAY, "{report}");
    assert_eq!(
        json!([report["messages"], report["received_messages"], report["bytes"]]),
        json!([1500, 1500, 150_000])
    );
    assert_says(&fs::read_to_string(folder.join("in-flight.svg")).unwrap(), "rank 1, peak 1,500");

    let limited = run(&format!("trace --limit 100 {}", folder.display()));
    assert_says(&limited.stdout, "after 100 messages");
    assert_eq!(arrows(&folder).len(), 100);
}

#[test]
fn packet_loss_shows_as_retransmits_and_network_time() {
    let (job, folder) = traced(2);
    let printed = job.on_link("--rate 1gbit --loss 500").run(|world| {
        if world.rank() == 0 {
            // The receive is posted first, and the send before the receiver waits, so neither is late.
            wait_for("posted");
            let send = world.isend(1, 0, vec![0u8; 16 << 20]);
            announce("sent");
            send.wait().unwrap();
            wait_for("received");
            println!("{}", peer(world, 1).retransmits);
        } else {
            let receive = world.irecv(0, 0, vec![0u8; 16 << 20]);
            announce("posted");
            wait_for("sent");
            receive.wait().unwrap();
            announce("received");
        }
    });
    // Nothing was printed if the job was skipped.
    let Ok(retransmits) = printed[0].trim().parse::<u64>() else { return assert_eq!(printed, ["", ""]) };
    let report = report(&folder);
    let worst = &report["retransmits"][0];
    assert!(
        retransmits > 0 && worst["rank"] == 0 && worst["segments"].as_u64() >= Some(retransmits),
        "{report}"
    );
    assert!(waited(&report, 0, 1, "network") + waited(&report, 1, 0, "network") > Duration::ZERO, "{report}");
    assert_eq!(
        json!([report["waiting_s"]["late_sender"], report["waiting_s"]["late_receiver"]]),
        json!([0.0, 0.0])
    );
}

#[test]
fn ranks_killed_while_they_wait_on_different_tags_leave_both_tags() {
    let (job, folder) = traced(2);
    job.expect_killed(0).expect_killed(1).run(|world| {
        let (rank, other) = (world.rank(), 1 - world.rank());
        world.send(other, 7, &[0u8]).unwrap();
        let _receive = world.irecv(other, 8, vec![0u8]);
        eventually("both files show it", || report(&folder)["unmatched"].as_array().unwrap().len() == 4);
        announce(&format!("{rank} has seen it"));
        wait_for(&format!("{other} has seen it"));
        signal(rank, Signal::KILL);
    });
    let text = run(&format!("trace {}", folder.display())).stdout;
    assert_says(&text, "1  message at rank 0, from rank 1, tag 7");
    assert_says(&text, "ranks 0, 1 did not close");
    let message = json!({
        "rank": 0, "kind": "message", "source": 1, "tag": 7, "communicator": 0, "collective": false, "count": 1
    });
    assert!(report(&folder)["unmatched"].as_array().unwrap().contains(&message));
    assert!(
        text.contains("receive at rank 0, from rank 1, tag 8")
            || text.contains("receive at rank 1, from rank 0, tag 8")
    );
}

/// Messages of every size and manner, told apart by their lengths, and received in another order than sent.
fn mixture(world: &Comm) {
    let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    let length = |number: usize| number + [1, 1000, 40_000, 300_000][number % 4];
    let mut sends: Vec<_> =
        (0..120).map(|n| world.isend(next, n as u64 % 40, vec![0u8; length(n)])).collect();
    sends.push(world.issend(world.rank(), 0, vec![0u8; 5]));
    for tag in (20..40).rev().flat_map(|tag| [tag; 3]) {
        world.recv_vec::<u8>(previous, tag).unwrap();
    }
    let receives: Vec<_> = (0..61).map(|_| world.irecv(Source::Any, Tag::Any, vec![0u8; 400_000])).collect();
    assert!(wait_all(receives).iter().all(Result::is_ok) && wait_all(sends).iter().all(Result::is_ok));
    world.barrier().unwrap();
}

#[test]
fn every_arrow_joins_a_send_to_its_own_receive_even_out_of_order() {
    let (job, folder) = traced(3);
    // So small that most messages are held, and have to be sought.
    job.set("memory_budget", "64KiB").run(mixture);
    let report = report(&folder);
    assert_eq!(json!([report["messages"], report["received_messages"]]), json!([363, 363]));
    assert_eq!(json!([report["unmatched"], report["notes"], report["clocks"]]), json!([[], [], []]));
    let arrows = arrows(&folder);
    assert_eq!(arrows.len() as u64, 363 + report["collective_messages"].as_u64().unwrap());
    for [(sent, send), (received, receive)] in arrows {
        let (from, to) = (send["pid"].as_u64().unwrap() - 1, receive["pid"].as_u64().unwrap() - 1);
        assert_eq!(
            json!([send["name"], receive["name"]]),
            json!([format!("send to {to}"), format!("receive from {from}")])
        );
        assert!(
            sent <= received
                && ["bytes", "subject"].iter().all(|key| send["args"][key] == receive["args"][key])
        );
    }
}

#[test]
fn clocks_that_differ_by_an_hour_are_aligned() {
    let can_unshare = Command::new("unshare").args(["--time", "--fork", "true"]).output();
    if !can_unshare.is_ok_and(|output| output.status.success()) {
        return skip("it needs root and time namespaces");
    }
    let folder = harness::scratch();
    let rank = r#"exec unshare --time --fork --monotonic $((RINGWAY_RANK * 3600)) "$0" bench stream --bytes 100 --count 3"#;
    let mut launch = harness::ringway("run -n 2 -- sh -c");
    launch.args([rank, env!("CARGO_BIN_EXE_ringway")]).env("RINGWAY_TRACE", &folder);
    let ended = finish(launch.spawn().unwrap());
    assert_eq!(ended.code, Some(0), "{ended:?}");
    let clock = &report(&folder)["clocks"][0];
    let [offset_s, error_s] = ["offset_s", "error_s"].map(|key| clock[key].as_f64().unwrap());
    assert!((offset_s - 3600.0).abs() <= error_s + 1e-4, "{clock}");
    let arrows = arrows(&folder);
    assert!(arrows.len() > 192 && arrows.iter().all(|[(sent, _), (received, _)]| sent <= received));
}

#[test]
fn in_a_stencil_with_an_allreduce_the_rank_that_takes_longer_comes_first() {
    let (job, folder) = traced(7);
    job.run(|world| {
        let (rank, size) = (world.rank(), world.size());
        for _ in 0..8 {
            thread::sleep(if rank == 5 { DELAY } else { DELAY / 20 });
            let neighbours = [(rank + 1) % size, (rank + size - 1) % size];
            let receives = neighbours.map(|peer| world.irecv(peer, 0, vec![0f64; 100]));
            let sends = neighbours.map(|peer| world.isend(peer, 0, vec![0f64; 100]));
            assert!(wait_all(receives.into_iter().chain(sends)).iter().all(Result::is_ok));
            world.allreduce(&mut [1.0], ringway::Op::Sum).unwrap();
        }
    });
    let culprit = &report(&folder)["culprits"][0];
    assert!(culprit["rank"] == 5 && culprit["share"].as_f64() > Some(0.5), "{culprit}");
    let text = run(&format!("trace {}", folder.display())).stdout;
    assert!(text.starts_with("The job waited for rank 5 on "), "{text}");
}
