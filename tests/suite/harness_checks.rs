//! The harness itself: if it missed a failure, every other test would prove nothing.

use std::time::Duration;
use std::{env, fs, thread};

use crate::harness::{self, Job, Resource, Signal};

#[test]
fn every_rank_runs_on_both_backends_with_its_settings() {
    for spin in ["0", "1ms"] {
        let printed = Job::new(2).set("spin", spin).run_processes(|rank| {
            let [backend, spin] = ["RINGWAY_BACKEND", "RINGWAY_SPIN"].map(|name| env::var(name).unwrap());
            println!("{rank} {backend} {spin}");
        });
        assert!(printed[0].ends_with(&format!("0 epoll {spin}\n")), "{printed:?}");
        assert!(printed[1].ends_with(&format!("1 epoll {spin}\n")), "{printed:?}");
    }
}

#[test]
#[should_panic(expected = "the second rank's complaint")]
fn a_panic_in_one_rank_fails_the_test_with_its_output() {
    Job::new(2).run_processes(|rank| assert_eq!(rank, 0, "the second rank's complaint"));
}

#[test]
#[should_panic(expected = "ranks [0] were still running")]
fn a_hang_fails_the_test() {
    Job::new(1).deadline(Duration::from_millis(100)).run_processes(|_| thread::sleep(harness::PATIENCE));
}

#[test]
#[should_panic(expected = "rank 0 ended unexpectedly")]
fn a_rank_that_should_have_been_killed_fails_the_test() {
    Job::new(1).expect_killed(0).run_processes(|_| {});
}

#[test]
fn ranks_can_be_killed_and_stopped() {
    Job::new(3).expect_killed(1).expect_stopped(2).run_processes(|rank| {
        if rank > 0 {
            harness::announce(&format!("{rank} is ready"));
            return thread::sleep(harness::PATIENCE);
        }
        for (victim, signal) in [(1, Signal::KILL), (2, Signal::STOP)] {
            harness::wait_for(&format!("{victim} is ready"));
            harness::signal(victim, signal);
        }
        let status = format!("/proc/{}/status", harness::pid_of(2).as_raw_nonzero());
        harness::eventually("rank 2 stops", || fs::read_to_string(&status).unwrap().contains("(stopped)"));
    });
}

#[test]
fn ranks_can_run_unprivileged_and_limited_on_an_emulated_link() {
    let job = Job::new(2).on_link("--rate 1gbit").unprivileged().limit(Resource::Memlock, 64 << 10);
    job.run_processes(|_| {
        assert!(!rustix::process::geteuid().is_root());
        assert_eq!(rustix::process::getrlimit(Resource::Memlock).maximum, Some(64 << 10));
        let queues = std::process::Command::new("tc").arg("qdisc").output().unwrap().stdout;
        assert!(String::from_utf8_lossy(&queues).contains("rate 1Gbit"));
        tempfile::tempfile_in(harness::scratch()).unwrap();
    });
}

#[test]
fn ranks_find_each_other() {
    Job::new(2).run(|world| match world.rank() {
        0 => _ = world.send(1, 7, &[42u8]).unwrap(),
        _ => assert_eq!(world.recv_vec::<u8>(0, 7).unwrap().buffer, [42]),
    });
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let list = std::process::Command::new(env::current_exe().unwrap()).arg("--list").output().unwrap();
    let list = String::from_utf8(list.stdout).unwrap();
    let rows = include_str!("../../docs/guarantees.md").lines().filter_map(|line| line.strip_prefix("| `"));
    let names: Vec<_> = rows.filter_map(|row| Some(row.split_once("` |")?.0)).collect();
    // Some are unit tests of the libraries, which this binary does not list.
    let is_unit_test = |name| {
        let search = ["-rqF", &format!("fn {name}("), "engine/src", "protocol/src"];
        std::process::Command::new("grep")
            .args(search)
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .status()
            .unwrap()
            .success()
    };
    let missing: Vec<_> = names
        .iter()
        .filter(|&&name| !list.contains(&format!("::{name}: test")) && !is_unit_test(name))
        .collect();
    assert!(names.len() >= 7 && missing.is_empty(), "{missing:?}");
}
