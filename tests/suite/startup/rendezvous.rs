//! The rendezvous with strangers, impostors, absentees and too few descriptors.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{env, thread};

use ringway::{Engine, Error, StartupError};
use rustix::process::{Rlimit, setrlimit};

use super::{config, failure, job, once_it_works, start_and_exchange};
use crate::harness::{Resource, announce, wait_for};

fn root() -> String {
    env::var("RINGWAY_ROOT").unwrap()
}

fn connect_to_root() -> TcpStream {
    once_it_works("rank 0 listens", || TcpStream::connect(root()))
}

/// A hello of protocol version 99, or the part of one that is as long as a challenge.
fn from_the_future<const BYTES: usize>() -> [u8; BYTES] {
    let mut message = [0; BYTES];
    message[..9].copy_from_slice(b"\x89RINGWAY\x63");
    message
}

#[test]
fn strangers_are_dropped_and_real_ranks_still_get_in() {
    job(2).run_processes(|rank| {
        let mut strangers = Vec::new();
        if rank == 1 {
            socket2::SockRef::from(&connect_to_root()).set_linger(Some(Duration::ZERO)).unwrap();
            for greeting in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\x89RING"] {
                strangers.push(connect_to_root());
                strangers.last().unwrap().write_all(greeting).unwrap();
            }
            // More than rank 0 attends to at once.
            strangers.extend((0..300).map(|_| connect_to_root()));
            for stranger in &mut strangers[..3] {
                assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
            }
        }
        let engine = Engine::start(config()).unwrap();
        super::exchange(&engine.world(), 1);
        assert!(rank == 1 || engine.stats().refused_connections >= 4);
        engine.close().unwrap();
    });
}

#[test]
fn an_impostor_is_told_what_differs_and_the_job_starts_without_it() {
    job(2).run_processes(|rank| {
        if rank == 1 {
            for (impostor, reason) in [
                (config().secret("somebody else's secret"), "a different secret"),
                (config().job("another"), "another job"),
                (config().size(3), "its size is 2, but rank 1 was given size 3"),
                (config().rank(0), "rank 0 was started twice"),
            ] {
                let message = failure(impostor);
                assert!(message.contains(reason) && !message.contains("else's"), "{message}");
            }
        }
        start_and_exchange(config());
    });
}

#[test]
fn the_second_process_with_one_rank_number_is_refused() {
    job(4).set("size", 3).set("rank", 1).run_processes(|process| {
        if process == 3 {
            wait_for("refused");
        }
        match Engine::start(config().rank([0, 1, 1, 2][process])) {
            Ok(engine) => {
                super::exchange(&engine.world(), 1);
                engine.close().unwrap();
            }
            Err(error) => {
                assert!(error.to_string().contains("rank 1 was started twice"), "{error}");
                announce("refused");
            }
        }
    });
}

#[test]
fn a_root_of_another_version_is_named() {
    job(2).run_processes(|rank| {
        if rank == 1 {
            let message = failure(config());
            return assert!(message.contains("protocol version 99"), "{message}");
        }
        let (mut guest, _) = TcpListener::bind(root()).unwrap().accept().unwrap();
        guest.read_exact(&mut [0; 64]).unwrap();
        guest.write_all(&from_the_future::<32>()).unwrap();
    });
}

#[test]
fn the_others_name_a_rank_that_never_starts_and_the_root_says_whom_it_refused() {
    job(2).set("size", 3).run_processes(|rank| {
        let mut config = config();
        if rank == 1 {
            let mut newcomer = connect_to_root();
            newcomer.write_all(&from_the_future::<64>()).unwrap();
            assert_eq!(newcomer.read_to_end(&mut Vec::new()).unwrap(), 32);
            config = config.start_timeout(Duration::from_secs(2));
        }
        let error = Engine::start(config).unwrap_err();
        assert!(
            matches!(&error, Error::Startup(StartupError::Missing { ranks, .. }) if ranks == &[2]),
            "{error}"
        );
        assert!(error.to_string().contains("rank 2 did not join"), "{error}");
        assert_eq!(error.to_string().contains("protocol version 99"), rank == 0, "{error}");
    });
}

#[test]
fn a_root_that_never_starts_is_named() {
    job(1).run_processes(|_| {
        let message = failure(config().rank(1).size(2).start_timeout(Duration::from_millis(50)));
        assert!(message.contains("rank 0 did not join") && message.contains(&root()), "{message}");
    });
}

#[test]
fn a_job_may_have_more_ranks_than_the_root_has_descriptors() {
    const SIZE: usize = 48;
    job(2).set("size", SIZE).set("cores", "none").run_processes(|process| {
        let pass_on = |rank: usize| {
            let engine = Engine::start(config().rank(rank)).unwrap();
            let mut from = [0];
            let previous = (rank + SIZE - 1) % SIZE;
            engine.world().sendrecv((rank + 1) % SIZE, 0, &[rank], previous, 0, &mut from).unwrap();
            assert_eq!(from, [previous]);
            engine.close().unwrap();
        };
        if process == 0 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(32), maximum: Some(32) }).unwrap();
            return pass_on(0);
        }
        thread::scope(|scope| (1..SIZE).for_each(|rank| drop(scope.spawn(move || pass_on(rank)))));
    });
}

#[test]
fn a_process_can_start_one_engine_after_another() {
    job(4).run_processes(|_| (0..5).for_each(|_| start_and_exchange(config())));
}
