//! Joining a job: under launchers, across hosts, and when something is in the way.

mod addresses;
mod failing;
pub mod hosts;
mod lanes;
mod launchers;
mod nesting;
mod relay;
mod rendezvous;
mod slurm;
mod torchrun;

use std::net::TcpStream;
use std::{fs, io};

use ringway::{Comm, Config, Engine};

use crate::harness::{self, Job};

/// Start-up is the same on every backend, so one run is enough.
fn job(size: usize) -> Job {
    Job::new(size).set("backend", "auto")
}

fn config() -> Config {
    Config::from_env().unwrap()
}

/// What starting with `config` fails with.
fn failure(config: Config) -> String {
    Engine::start(config).expect_err("start-up fails").to_string()
}

/// Starts, exchanges a small and a large message with every rank, and closes.
fn start_and_exchange(config: Config) {
    let engine = Engine::start(config).unwrap();
    exchange(&engine.world(), 300_000);
    engine.close().unwrap();
}

/// Exchanges a message of one word, and one of `words`, with every other rank.
fn exchange(world: &Comm, words: u32) {
    let (rank, size) = (world.rank(), world.size());
    let message = |from: usize, words: u32| {
        // The period is prime, so a chunk in the wrong place shows.
        let period: Vec<u32> = (0..1009).map(|word| word * 64 + from as u32).collect();
        let mut message = period.repeat((words as usize).div_ceil(period.len()));
        message.truncate(words as usize);
        message
    };
    for words in [1, words] {
        let peers = (1..size).map(|step| (rank + step) % size);
        let sends: Vec<_> = peers.clone().map(|peer| world.isend(peer, 0, message(rank, words))).collect();
        for peer in peers {
            assert!(world.recv_vec::<u32>(peer, 0).unwrap().buffer == message(peer, words), "from {peer}");
        }
        sends.into_iter().for_each(|send| drop(send.wait().map_err(|failed| failed.error).unwrap()));
    }
}

/// Tries until `open` gives a connection.
fn once_it_works(what: &str, open: impl Fn() -> io::Result<TcpStream>) -> TcpStream {
    let mut stream = None;
    harness::eventually(what, || {
        stream = open().ok();
        stream.is_some()
    });
    stream.unwrap()
}

/// The local addresses of this network's TCP sockets that are in `state`, as `ss` writes both.
pub fn sockets(state: &str) -> Vec<String> {
    let listing = shell(&format!("ss --no-header --numeric --tcp state {state}"));
    listing.lines().map(|line| line.split_whitespace().nth(2).unwrap().to_owned()).collect()
}

/// The bytes that an interface of this thread's network has sent.
fn sent_bytes(interface: &str) -> u64 {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix(interface)?.strip_prefix(':')).unwrap();
    row.split_whitespace().nth(8).unwrap().parse().unwrap()
}

#[track_caller]
pub fn shell(script: &str) -> String {
    let output = std::process::Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
