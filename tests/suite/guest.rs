//! Being a good guest in the host process: forks, signals, output and leaks.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, mem, panic, ptr, thread};

use ringway::{CompletionQueue, Config, Engine, Error};
use rustix::process::{Pid, WaitOptions, kill_process, waitpid};

use crate::harness::{self, Job, PATIENCE, Signal, assert_pattern, exchange, heap, pattern, process};

const LARGE: usize = 32 << 20;

/// Runs `body` in a forked child, which exits with 0 unless it panics. The parent gets `inherited` back.
pub fn fork<T>(inherited: T, body: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the child ends in `_exit`, and glibc's allocator is usable after a fork.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => (child, inherited),
        None => {
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| body(inherited)));
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
    }
}

#[test]
fn a_fork_in_mid_transfer_harms_no_parent_and_the_childs_handles_give_errors() {
    for zero_copy in ["auto", "always"] {
        Job::new(2).set("zero_copy", zero_copy).run_processes(|rank| {
            let before = process::descriptors();
            let mut engine = harness::start();
            let (world, peer) = (engine.world(), 1 - rank);
            for tag in 0..3 {
                let queue = CompletionQueue::new();
                queue.descriptor().unwrap();
                queue.push(world.isend(peer, tag, pattern(LARGE, tag)));
                let receive = world.irecv(peer, tag, vec![0u8; LARGE]);
                let (child, inherited) = fork((engine, queue, receive), |(engine, queue, receive)| {
                    assert_eq!(process::descriptors(), before);
                    assert_eq!(world.send(peer, 0, &[0u8]), Err(Error::Forked));
                    assert_eq!(receive.wait().map(drop).unwrap_err().error, Error::Forked);
                    assert_eq!(queue.wait().unwrap().1.map(drop).unwrap_err().error, Error::Forked);
                    // These take the numbers that the engine's descriptors had, and must survive its drop.
                    let files = Vec::from_iter((0..20).map(|_| fs::File::open("/dev/null").unwrap()));
                    assert_eq!(engine.close(), Err(Error::Forked));
                    drop(queue);
                    assert!(files.iter().all(|file| file.metadata().is_ok()));

                    let own = Engine::start(Config::default()).unwrap();
                    own.world().sendrecv(0, 0, &[1u8], 0, 0, &mut [0u8]).unwrap();
                    own.close().unwrap();
                });
                let (queue, receive);
                (engine, queue, receive) = inherited;
                assert_pattern(&receive.wait().unwrap().buffer, LARGE, tag);
                queue.wait().unwrap().1.unwrap();
                assert_eq!(
                    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
                    Some(0)
                );
            }
            engine.close().unwrap();
        });
    }
}

#[test]
fn a_queue_that_another_thread_was_using_at_a_fork_gives_errors_in_the_child() {
    Job::new(1).run(|world| {
        let queue = CompletionQueue::new();
        queue.push(world.irecv(0, 0, vec![0u8]));
        let child_succeeds = |_| {
            let (child, ()) = fork((), |()| {
                // SAFETY: the call takes no pointers. Its signal ends a child that blocks.
                unsafe { libc::alarm(PATIENCE.as_secs() as u32 / 2) };
                assert_eq!(queue.wait().unwrap().1.unwrap_err().error, Error::Forked);
            });
            waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
        };
        thread::scope(|scope| {
            let forks = scope.spawn(|| assert!((0..50).all(child_succeeds)));
            while !forks.is_finished() {
                assert_eq!(queue.len(), 1);
            }
        });
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    Job::new(2).set("peer_timeout", "off").expect_killed(1).run(|world| {
        exchange(world, 1 - world.rank(), 1 << 20);
        if world.rank() == 1 {
            let (child, ()) = fork((), |()| thread::sleep(PATIENCE));
            world.ssend(0, 0, &[child.as_raw_nonzero().get()]).unwrap();
            return harness::signal(1, Signal::KILL);
        }
        let mut child = [0];
        world.recv(1, 0, &mut child).unwrap();
        let outcome = world.iprobe(1, 0).wait_timeout(PATIENCE / 2);
        kill_process(Pid::from_raw(child[0]).unwrap(), Signal::KILL).unwrap();
        assert!(matches!(outcome.unwrap().unwrap_err().error, Error::PeerLost { rank: 1, .. }));
    });
}

#[test]
fn sending_to_a_dead_peer_is_an_error_even_where_sigpipe_is_fatal() {
    for (len, zero_copy) in [(8, "auto"), (LARGE, "auto"), (LARGE, "always"), (LARGE, "never")] {
        Job::new(2).set("zero_copy", zero_copy).expect_killed(1).run_processes(|rank| {
            // SAFETY: the default action needs no handler.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            let engine = harness::start();
            let (world, mut buffer) = (engine.world(), vec![0u8; len]);
            if rank == 1 {
                world.recv(0, 0, &mut buffer).unwrap();
                world.probe(0, 0).unwrap();
                drop(world.irecv(0, 0, buffer));
                return harness::signal(1, Signal::KILL);
            }
            let error = (0..1_000_000).find_map(|_| world.send(1, 0, &buffer).err());
            assert!(matches!(error, Some(Error::PeerLost { rank: 1, .. })), "{error:?}");
            engine.close().unwrap();
        });
    }
}

#[test]
fn the_engine_prints_nothing_and_leaves_signals_as_they_were_even_when_a_peer_dies() {
    let signals =
        || ["SigCgt", "SigIgn", "SigBlk"].map(|name| process::field("/proc/thread-self/status", name));
    let printed = Job::new(2).expect_killed(1).run_processes(|rank| {
        // The C library installs handlers of its own with the first thread.
        thread::spawn(|| ()).join().unwrap();
        let (before, engine) = (signals(), harness::start());
        exchange(&engine.world(), 1 - rank, 1 << 20);
        harness::meet("exchanged", rank, 2);
        if rank == 1 {
            harness::signal(1, Signal::KILL);
        }
        drop(engine.world().isend(1, 0, vec![0u8; 1 << 20]));
        assert_eq!(signals(), before);
        drop(engine);
        assert_eq!(signals(), before);
    });
    assert_eq!(printed.concat(), "");
}

#[test]
fn start_waits_and_close_survive_a_storm_of_signals() {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    static CALM: AtomicBool = AtomicBool::new(false);
    extern "C" fn count(_: libc::c_int) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    Job::new(2).run_processes(|rank| {
        // SAFETY: all zeroes is an action with no flags, so no call is restarted, and the handler only counts.
        let target = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = count as extern "C" fn(_) as usize;
            libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut());
            libc::pthread_self()
        };
        let storm = thread::spawn(move || {
            while !CALM.load(Relaxed) {
                // SAFETY: the target joins this thread, or else ends the process.
                unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                thread::sleep(Duration::from_micros(200));
            }
        });
        let (pause, dawdle) = (Duration::from_millis(100), |pause| thread::sleep(pause * rank as u32));
        dawdle(pause);
        let engine = harness::start();
        let (world, start) = (engine.world(), Instant::now());
        assert!(world.iprobe(rank, 0).wait_timeout(pause).is_err() && start.elapsed() >= pause);
        for len in [8, LARGE] {
            dawdle(pause);
            exchange(&world, 1 - rank, len);
        }
        if rank == 0 {
            drop(world.isend(1, 0, pattern(LARGE, 0)));
        } else {
            dawdle(pause);
            harness::recv_pattern(&world, 0, 0, LARGE);
        }
        engine.close().unwrap();
        CALM.store(true, Relaxed);
        storm.join().unwrap();
        assert!(CAUGHT.load(Relaxed) > 0);
    });
}

#[test]
fn starting_and_closing_again_and_again_leaks_no_descriptor_thread_or_memory() {
    const ROUNDS: usize = 20;
    for zero_copy in ["auto", "always"] {
        let job = Job::new(2).set("progress_threads", 2).set("bulk_lanes", 2).set("zero_copy", zero_copy);
        job.run_processes(|rank| {
            let live = |round: usize| {
                let engine = harness::start();
                let (world, peer) = (engine.world(), 1 - rank);
                drop((
                    world.isend(peer, 1, vec![0u8; 100]),
                    world.isend(peer, 2, engine.buffer(3 << 20).unwrap()),
                ));
                let unmatched = world.irecv(peer, 3, vec![0u8; 100]);
                exchange(&world, 1 - rank, 3 << 20);
                harness::meet(&format!("round {round}"), rank, 2);
                drop(world.irecv(peer, 2, vec![0u8; 3 << 20]));
                // Every other time it ends in mid-transfer.
                let _ = engine.close_timeout(PATIENCE * (round % 2) as u32);
                unmatched.wait().unwrap_err();
            };
            let threads = || process::field("/proc/self/status", "Threads");
            let mappings = || fs::read_to_string("/proc/self/maps").unwrap().lines().count();
            let before = (process::descriptors(), threads());
            (0..4).for_each(live);
            let (heap_before, mappings_before) = (heap::live_bytes(), mappings());
            (4..4 + ROUNDS).for_each(live);
            let growth_bytes = heap::live_bytes().saturating_sub(heap_before);
            assert!(growth_bytes < 8 * ROUNDS, "the heap grew by {growth_bytes} bytes");
            assert!(mappings() < mappings_before + ROUNDS / 2);
            assert_eq!(process::descriptors(), before.0);
            harness::eventually("the threads are gone", || threads() == before.1);
        });
    }
}
