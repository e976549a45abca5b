//! `ringway stats`, `ringway top` and `dump_signal`, on ranks whose programs do not help.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::{fs, thread};

use ringway::wait_all;
use serde_json::json;

use super::{assert_says, json, peer, run};
use crate::harness::{self, Job, Signal, announce, eventually, pid_of, signal, skip, wait_for};

pub fn pid(rank: usize) -> i32 {
    pid_of(rank).as_raw_pid()
}

/// The line of `ringway top` for a rank of this job.
pub fn row(table: &str, rank: usize) -> &str {
    let pid = pid(rank).to_string();
    let is_its = |line: &&str| line.get(1..).and_then(|line| line.split_whitespace().next()) == Some(&pid);
    table.lines().find(is_its).unwrap_or("")
}

#[test]
fn two_ranks_that_wait_on_different_tags_are_shown_with_both_tags() {
    Job::new(3).run(|world| {
        if world.rank() < 2 {
            let other = 1 - world.rank();
            world.send(other, 7, &[0u8; 10]).unwrap();
            world.recv(ringway::Source::Any, 8, &mut [0u8; 10]).unwrap();
            return;
        }
        for rank in 0..2 {
            let ask = || json(&format!("stats {} --json", pid(rank)));
            // Its engine may start a moment after ours.
            eventually("it answers", || run(&format!("stats {}", pid(rank))).code == Some(0));
            eventually("it hangs", || ask()["pending_requests"] == 1 && ask()["unexpected"][0]["tag"] == 7);
            let stats = ask();
            let (request, from) = (&stats["oldest_requests"][0], &stats["peers"][0]);
            assert_eq!(json!([request["tag"], request["waiting_for"]]), json!([8, "sender"]));
            assert_eq!(
                json!([from["rank"], from["unexpected_messages"], from["unexpected_bytes"]]),
                json!([1 - rank, 1, 10])
            );
            assert_eq!(stats["backend"], world.stats().backend);
            for key in
                ["queued_send_messages", "queued_send_bytes", "posted_receives", "retransmits", "rtt_us"]
            {
                assert!(from[key].is_u64(), "{key}");
            }
            let text = run(&format!("stats {}", pid(rank))).stdout;
            assert_says(&text, "receive from any rank, tag 8: waits for the sender");
            assert_says(&text, &format!("1  from rank {}, tag 7, 10 B", 1 - rank));
        }
        (0..2).for_each(|rank| _ = world.send(rank, 8, &[0u8]).unwrap());
    });
}

#[test]
fn top_marks_the_rank_that_does_not_receive_and_the_one_that_does_not_send() {
    Job::new(4).set("backend", "auto").set("memory_budget", "256KiB").run(|world| match world.rank() {
        0 => _ = wait_all((0..900).map(|_| world.isend(1, 0, vec![0u8; 100])).collect::<Vec<_>>()),
        1 => {
            wait_for("seen");
            (0..900).for_each(|_| _ = world.recv(0, 0, &mut [0u8; 100]).unwrap());
        }
        2 => _ = world.recv(3, 0, &mut [0u8]).unwrap(),
        _ => {
            let mut table = String::new();
            eventually("both have waited long", || {
                table = run("top --interval 0.1").stdout;
                row(&table, 0).contains("rank 1")
                    && row(&table, 1).contains(" 900 ")
                    && row(&table, 1).contains("not receiving")
                    && row(&table, 2).contains("for rank 3 to send")
                    && row(&table, 3).contains("1 rank waits for it")
            });
            assert_eq!(
                [0, 1, 2, 3].map(|rank| row(&table, rank).starts_with('>')),
                [false, true, false, true],
                "{table}"
            );
            announce("seen");
            world.send(2, 0, &[0u8]).unwrap();
        }
    });
}

#[test]
fn top_says_that_a_stopped_rank_is_stopped() {
    Job::new(2).set("backend", "auto").run(|world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            signal(1, Signal::STOP);
            eventually("top says so", || row(&run("top --interval 0.1").stdout, 1).contains("it is stopped"));
            signal(1, Signal::CONT);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_process_that_is_no_rank_is_an_error_that_says_so() {
    let ended = run(&format!("stats {}", std::process::id()));
    assert_eq!((ended.code, &*ended.stdout), (Some(1), ""));
    assert_says(&ended.stderr, "has no running Ringway engine");
    assert_says(&run("stats 4194305").stderr, "there is no process 4194305");
}

#[test]
fn another_user_is_told_nothing() {
    if !rustix::process::geteuid().is_root() {
        return skip("it needs root to be two users");
    }
    Job::new(1).set("backend", "auto").run(|_| {
        let sockets = fs::read_to_string("/proc/self/net/unix").unwrap();
        let prefix = format!("@ringway-stats.{}.", pid(0));
        let name = sockets.split_whitespace().find(|word| word.starts_with(&prefix)).unwrap();
        let ask = || {
            let mut answer = String::new();
            let address = SocketAddr::from_abstract_name(&name[1..]).unwrap();
            UnixStream::connect_addr(&address).unwrap().read_to_string(&mut answer).unwrap();
            answer
        };
        let as_stranger = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            ask()
        };
        assert_eq!(thread::scope(|scope| scope.spawn(as_stranger).join().unwrap()), "");
        assert_says(&ask(), "\"peers\"");
    });
}

#[test]
fn the_dump_signal_prints_the_statistics_of_a_blocked_rank() {
    let printed = Job::new(2).set("dump_signal", "USR1").run(|world| {
        if world.rank() == 0 {
            let receive = world.irecv(1, 5, vec![0u8]);
            world.send(1, 0, &[0u8]).unwrap();
            receive.wait().unwrap();
            return;
        }
        eventually("rank 0 has posted", || peer(world, 0).unexpected_messages == 1);
        signal(0, Signal::USR1);
        let log = format!("/proc/{}/fd/2", pid(0));
        eventually("it has printed", || fs::read_to_string(&log).unwrap().contains("pending"));
        world.send(0, 5, &[0u8]).unwrap();
    });
    assert_says(&printed[0], "ringway: rank 0 of 2");
    assert_says(&printed[0], "receive from rank 1, tag 5: waits for the sender");
    assert_eq!(printed[1], "");
}

#[test]
fn closing_leaves_no_thread_and_no_descriptor() {
    let (job, _) = super::traced(1);
    job.set("dump_signal", "USR2").run_processes(|_| {
        let count = || ["task", "fd"].map(|what| fs::read_dir(format!("/proc/self/{what}")).unwrap().count());
        let before = count();
        harness::start().close().unwrap();
        eventually("all is given back", || count() == before);
    });
}
