//! What a stock container refuses or limits.

use std::fs;

use ringway::{Config, Engine, LaneKind};

use super::{LARGE, lane_to, sharing, transfer};
use crate::doctor::{assert_problem, deny, doctor};
use crate::harness::{self, Job, Resource, Signal, exchange, finish, in_namespace, ringway};
use crate::startup::shell;

const ALL: u64 = LARGE as u64;

#[test]
fn a_rank_that_may_make_no_memory_file_uses_tcp_and_says_why() {
    Job::new(3).set("shared_memory", "auto").run_processes(|rank| {
        if rank == 2 {
            deny(libc::SYS_memfd_create);
            let report = doctor(&[]);
            assert_eq!(report["lanes"]["same_host"], "tcp");
            assert_problem(&report, "warning", "no memory file can be made", "memfd_create");
            assert_problem(
                &doctor(&[("RINGWAY_SHARED_MEMORY", "on")]),
                "error",
                "shared_memory is on",
                "auto",
            );
        } else {
            assert_eq!(doctor(&[])["lanes"]["same_host"], "shared");
        }
        let engine = harness::start();
        let world = engine.world();
        for peer in (0..3).filter(|&peer| peer != rank) {
            exchange(&world, peer, LARGE);
            let kind = if rank.max(peer) == 2 { LaneKind::Tcp } else { LaneKind::SharedMemory };
            assert_eq!(lane_to(&world, peer), Some(kind));
        }
        assert_eq!(
            world.stats().shared_memory_refusal.is_some_and(|why| why.contains("not permitted")),
            rank == 2
        );
        engine.close().unwrap();
    });
}

#[test]
fn on_is_an_error_where_memory_cannot_be_shared() {
    let failure = |config| Engine::start(config).expect_err("start-up fails").to_string();
    sharing(1).run_processes(|_| {
        deny(libc::SYS_memfd_create);
        assert!(failure(Config::from_env().unwrap()).contains("shared_memory is on, but no memory file"));
    });
    sharing(2).run_processes(|rank| match rank {
        0 => assert!(failure(Config::from_env().unwrap()).contains("rank 1 of this host has it off")),
        _ => drop(Engine::start(Config::from_env().unwrap().set("shared_memory", "off").unwrap())),
    });
}

#[test]
fn without_io_uring_and_process_vm_readv_transfers_still_advance_while_both_compute() {
    sharing(2).unprivileged().limit(Resource::Memlock, 0).run_processes(|rank| {
        [libc::SYS_io_uring_setup, libc::SYS_process_vm_readv].into_iter().for_each(deny);
        let engine = harness::start();
        let ways = [0, 1, 2].map(|tag| transfer(&engine, tag, tag == 2, [true; 2]));
        assert!(rank == 0 || ways == [[ALL, 0, 0], [ALL, 0, 0], [0, ALL, 0]], "{ways:?}");
        engine.close().unwrap();
    });
}

#[test]
fn a_limit_on_the_size_of_files_means_shorter_rings_or_tcp_and_never_a_signal() {
    for (limit_bytes, kind) in [(100 << 10, LaneKind::SharedMemory), (16 << 10, LaneKind::Tcp)] {
        let job = sharing(2).set("shared_memory", "auto").limit(Resource::Fsize, limit_bytes);
        job.run_processes(|rank| {
            let engine = harness::start();
            (0..2).for_each(|tag| _ = transfer(&engine, tag, tag == 1, [false; 2]));
            assert_eq!(lane_to(&engine.world(), 1 - rank), Some(kind));
            engine.close().unwrap();
        });
    }
}

#[test]
fn a_full_dev_shm_does_not_matter_and_a_killed_rank_leaves_nothing_behind() {
    sharing(2).on_link("").set("shared_memory", "on").expect_killed(1).run_processes(|rank| {
        // SAFETY: the new namespace affects only what this thread does from now on.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        shell("mount --make-rprivate /; mount -t tmpfs -o size=4k none /dev/shm; fallocate -l 4096 /dev/shm/full");
        let names = || shell("ss --no-header --unix --all").matches("@ringway-lanes").count();
        let engine = harness::start();
        (0..2).for_each(|tag| _ = transfer(&engine, tag, tag == 1, [false; 2]));
        assert!(names() >= 2);
        harness::meet("counted", rank, 2);
        if rank == 1 {
            return harness::signal(1, Signal::KILL);
        }
        engine.world().recv(1, 0, &mut [0u8]).unwrap_err();
        harness::eventually("its lane is unmapped", || engine.stats().shared_memory_bytes == 0);
        drop(engine);
        harness::eventually("the names are gone", || names() == 0);
        assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 1);
    });
}

#[test]
fn ranks_that_are_each_process_1_of_a_namespace_get_each_others_bytes() {
    in_namespace("", || {
        // The benchmarks check every byte. In the first, senders compute, and would lend their own memory.
        for workload in ["overlap", "stream --buffers pool"] {
            let mut job = ringway("run -n 2 -- unshare --pid --fork --kill-child");
            job.arg(env!("CARGO_BIN_EXE_ringway")).env("RINGWAY_SHARED_MEMORY", "on");
            job.args(format!("bench {workload} --bytes 600000 --count 1").split(' '));
            let ended = finish(job.spawn().unwrap());
            assert_eq!(ended.code, Some(0), "{ended:?}");
        }
    });
}
