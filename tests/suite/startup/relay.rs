//! A process without the secret that stands between a rank and the rendezvous.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use ringway::{Config, Engine};
use ringway_protocol::handshake::{CHALLENGE_BYTES, HELLO_BYTES, PROOF_BYTES, VERDICT_BYTES};

use super::launchers::{launched, report_after_exchange, when_launched};
use super::{config, exchange, failure, job, once_it_works};
use crate::harness::{self, announce, finish, in_namespace, wait_for};

const ROOT: &str = "127.0.0.1:7401";
const RELAY: &str = "127.0.0.1:7400";
/// Where the registration and the reply begin in their streams.
const REGISTRATION_AT: usize = HELLO_BYTES + PROOF_BYTES;
const REPLY_AT: usize = CHALLENGE_BYTES + VERDICT_BYTES;

/// Which byte the relay changes.
#[derive(Clone, Copy)]
enum Change {
    Nothing,
    Registration(usize),
    Reply(usize),
}

fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    once_it_works("a rank dials the relay", || Ok(listener.accept()?.0))
}

/// Passes one connection from `listener` on to the root.
fn relay(listener: &TcpListener, change: Change) {
    let guest = accept(listener);
    let host = once_it_works("rank 0 listens", || TcpStream::connect(ROOT));
    let (upwards, downwards) = match change {
        Change::Nothing => (None, None),
        Change::Registration(at) => (Some(REGISTRATION_AT + at), None),
        Change::Reply(at) => (None, Some(REPLY_AT + at)),
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(&guest, &host, upwards));
        copy(&host, &guest, downwards);
    });
}

fn copy(mut from: &TcpStream, mut to: &TcpStream, changed_at: Option<usize>) {
    // Either end may hang up at any point, which is for the ranks to report.
    let _ = (|| {
        if let Some(at) = changed_at {
            io::copy(&mut from.take(at as u64), &mut to)?;
            let mut byte = [0];
            from.read_exact(&mut byte)?;
            to.write_all(&[byte[0] ^ 1])?;
        }
        io::copy(&mut from, &mut to)
    })();
    let _ = to.shutdown(Shutdown::Write);
}

/// Calls `start` with settings that lead through a relay.
fn relayed<T>(change: Change, start: impl FnOnce(Config) -> T) -> T {
    let listener = TcpListener::bind(RELAY).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| relay(&listener, change));
        start(config().root(RELAY))
    })
}

#[test]
fn an_altered_registration_is_refused_and_a_faithful_relay_changes_nothing() {
    job(2).on_link("").set("root", ROOT).run_processes(|rank| {
        // The size, the timeout, the restart count, the addresses, the card and its padding.
        let changes = [0, 4, 16, 35, 51, 54, 56, 80, 500].map(Change::Registration);
        let engine = if rank == 0 {
            let engine = Engine::start(config()).unwrap();
            assert_eq!(engine.stats().refused_connections, changes.len() as u64);
            engine
        } else {
            for change in changes {
                let message = relayed(change, failure);
                assert!(message.contains("was altered on its way"), "{message}");
            }
            relayed(Change::Nothing, Engine::start).unwrap()
        };
        exchange(&engine.world(), 1);
        engine.close().unwrap();
    });
}

#[test]
fn an_altered_roster_is_refused() {
    // The seed, rank 0's port, and the identity of its host.
    for at in [5, 41, 49] {
        job(2).on_link("").set("root", ROOT).set("peer_timeout", "1s").run_processes(|rank| {
            if rank == 0 {
                let _engine = Engine::start(config()).unwrap();
                return wait_for("refused");
            }
            let message = relayed(Change::Reply(at), failure);
            assert!(message.contains("was altered on its way"), "{message}");
            announce("refused");
        });
    }
}

#[test]
fn a_job_starts_past_a_relay_that_has_taken_its_first_port_and_alters_a_card() {
    when_launched(report_after_exchange);
    let mut ranks = [0, 1].map(|rank| {
        launched(&format!("env RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 RINGWAY_PORTS=7400-7403"))
    });
    in_namespace("", || {
        let listener = TcpListener::bind(RELAY).unwrap();
        let host = ranks[0].spawn().unwrap();
        // Rank 0 asks who has its port, and takes the next one.
        drop(accept(&listener));
        harness::eventually("rank 0 listens", || TcpStream::connect(ROOT).is_ok());
        let guest = ranks[1].spawn().unwrap();
        relay(&listener, Change::Registration(54));
        for ended in [host, guest].map(finish) {
            assert!(ended.code == Some(0) && ended.stdout.contains("of 2 is done"), "{ended:?}");
        }
    });
}
