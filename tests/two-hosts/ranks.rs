//! What the ranks do on the two emulated hosts, where the kernel sends straight from our pages. The argument names a scene.
//! Each rank's partner is the one with its place on the other host.

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/harness/payload.rs"]
mod payload;

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use ringway::{Comm, Config, Engine, Error, LaneKind, Op, wait_all};
use rustix::process::{Signal, getpid, kill_process};

use self::payload::{assert_pattern, exchange, pattern, recv_pattern};

/// Too long for the control connection, and no whole number of chunks.
const LEN: usize = (2 << 20) + 200_001;

fn main() {
    let engine = Engine::start(Config::from_env().unwrap()).unwrap();
    let world = engine.world();
    let partner = (world.rank() + world.size() / 2) % world.size();
    // The least share of the bulk bytes that must have gone by the zero-copy send, in percent.
    let least_percent = match env::args().nth(1).expect("the name of a scene").as_str() {
        "overwrite" => overwrite(&engine, partner),
        "cancels" => cancels(&world, partner),
        "killed" => return lose_receiver(&world, || kill_process(getpid(), Signal::KILL).unwrap()),
        "unplugged" => return lose_receiver(&world, unplug),
        "mixed" => mixed(&engine),
        "short-of-memory" => short_of_memory(&engine, partner),
        "lost-packets" => lost_packets(&world, partner),
        other => panic!("no scene is called {other}"),
    };
    let stats = world.stats();
    let bulk_bytes = stats.zero_copy_bytes + stats.lent_bytes + stats.copied_bytes - stats.control_bytes;
    println!(
        "rank {}: {} of {bulk_bytes} bulk bytes by zero-copy, {} of them registered; {} received by a caller",
        stats.rank, stats.zero_copy_bytes, stats.registered_bytes, stats.helped_bytes
    );
    assert!(stats.zero_copy_bytes * 100 >= bulk_bytes * least_percent);
    engine.close().unwrap();
}

/// One buffer is refilled the moment that its send ends, while lost packets are still to be sent again.
fn overwrite(engine: &Engine, partner: usize) -> u64 {
    let world = engine.world();
    let (mut heap, mut pool) = (vec![0; LEN], engine.buffer(LEN).unwrap());
    for tag in 0..8 {
        let receive = world.irecv(partner, tag, vec![0u8; LEN]);
        let buffer = if tag % 2 == 0 { &mut heap[..] } else { &mut pool[..] };
        buffer.copy_from_slice(&pattern(LEN, tag));
        world.send(partner, tag, buffer).unwrap();
        buffer.fill(0xee);
        assert_pattern(&receive.wait().unwrap().buffer, LEN, tag);
    }
    assert!(world.stats().registered_bytes > 0);
    100
}

/// A cancel comes at every stage of a send. Either it wins and nothing arrives, or all of it arrives as it was.
fn cancels(world: &Comm, partner: usize) -> u64 {
    let mut outcomes = [0; 2];
    for tag in 0..16 {
        let receive = (tag % 4 > 0).then(|| world.irecv(partner, tag, vec![0u8; LEN]));
        let send = world.isend(partner, tag, pattern(LEN, tag));
        thread::sleep(Duration::from_millis(tag * tag / 4));
        send.cancel();
        let (has_won, mut buffer) = match send.wait() {
            Ok(done) => (false, done.buffer),
            Err(failed) if failed.error == Error::Cancelled => (true, failed.buffer),
            Err(failed) => panic!("{}", failed.error),
        };
        buffer.fill(0xee);
        outcomes[usize::from(has_won)] += 1;
        let mut theirs = [0u8];
        world.sendrecv(partner, 100, &[u8::from(has_won)], partner, 100, &mut theirs).unwrap();
        match receive {
            Some(receive) if theirs == [0] => assert_pattern(&receive.wait().unwrap().buffer, LEN, tag),
            _ => assert!(theirs == [1] && world.try_probe(partner, tag).unwrap().is_none()),
        }
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
    100
}

/// Rank 1 goes in the middle of a stream. Every send of rank 0 must end, and give its buffer back.
fn lose_receiver(world: &Comm, go: impl FnOnce()) {
    if world.rank() == 1 {
        let mut receives =
            (0..16).map(|tag| world.irecv(0, tag, vec![0u8; LEN])).collect::<Vec<_>>().into_iter();
        assert_pattern(&receives.next().unwrap().wait().unwrap().buffer, LEN, 0);
        world.send(0, 100, &[0u8]).unwrap();
        go();
        assert!(receives.next_back().unwrap().wait().is_err());
        std::process::exit(0);
    }
    let outcomes = wait_all((0..16).map(|tag| world.isend(1, tag, pattern(LEN, tag))).collect::<Vec<_>>());
    let errors: Vec<_> = outcomes.into_iter().filter_map(|outcome| Some(outcome.err()?.error)).collect();
    assert!(
        !errors.is_empty() && errors.iter().all(|error| matches!(error, Error::PeerLost { rank: 1, .. }))
    );
    assert!(world.stats().zero_copy_bytes > 0);
    println!("{} sends failed: {}", errors.len(), errors[0]);
}

/// Drops all that this host sends, for longer than `peer_timeout`.
fn unplug() {
    let drop_all = ["qdisc", "replace", "dev", "eth0", "root", "netem", "loss", "100%"];
    assert!(Command::new("/bin/tc").args(drop_all).status().unwrap().success());
    thread::sleep(Duration::from_secs(8));
}

/// Pool buffers, which neighbours can map, go over both kinds of lane at once.
fn mixed(engine: &Engine) -> u64 {
    let world = engine.world();
    let (rank, size) = (world.rank(), world.size());
    let others = || (0..size).filter(|&other| other != rank);
    let sends = others().map(|dest| {
        let mut buffer = engine.buffer(LEN).unwrap();
        buffer.copy_from_slice(&pattern(LEN, rank as u64));
        world.isend(dest, rank as u64, buffer)
    });
    let sends: Vec<_> = sends.collect();
    others().for_each(|source| _ = recv_pattern(&world, source, source as u64, LEN));
    assert!(wait_all(sends).iter().all(Result::is_ok));
    let stats = world.stats();
    assert!(stats.shared_pool_bytes == LEN as u64 && stats.zero_copy_bytes == 2 * LEN as u64, "{stats}");
    for peer in stats.peers.iter().filter(|peer| peer.rank != rank) {
        assert_eq!(
            peer.lane,
            Some(if peer.rank / 2 == rank / 2 { LaneKind::SharedMemory } else { LaneKind::Tcp })
        );
    }
    let mut sums = vec![rank as u32; 1 << 20];
    world.allreduce(&mut sums, Op::Sum).unwrap();
    assert!(sums.iter().all(|&sum| sum == 6));
    90
}

/// Far more is posted than the user may lock.
fn short_of_memory(engine: &Engine, partner: usize) -> u64 {
    let world = engine.world();
    let receives: Vec<_> = (0..6).map(|tag| world.irecv(partner, tag, vec![0u8; LEN])).collect();
    let sends: Vec<_> = (0..6).map(|tag| world.isend(partner, tag, pattern(LEN, tag))).collect();
    sends.into_iter().for_each(|send| send.wait().unwrap().buffer.fill(0xee));
    for (receive, tag) in receives.into_iter().zip(0..) {
        assert_pattern(&receive.wait().unwrap().buffer, LEN, tag);
    }
    exchange(&world, partner, 12 << 20);
    50
}

/// These kernels cannot lower their timer, so only nudges keep most losses from waiting for it.
fn lost_packets(world: &Comm, partner: usize) -> u64 {
    let before = timeouts();
    for tag in 0..3000 {
        if tag % 2 == world.rank() as u64 {
            world.send(partner, tag, &pattern(1000, tag)).unwrap();
        } else {
            recv_pattern(world, partner, tag, 1000);
        }
    }
    let (peer, timeouts) = (world.stats().peers.remove(0), timeouts() - before);
    println!("{} packets sent again, {} nudges, {timeouts} timeouts", peer.retransmits, peer.nudges);
    assert!(peer.retransmits >= 10 && 4 * timeouts <= peer.retransmits);
    0
}

/// How often a retransmission timer has gone off on this host.
fn timeouts() -> u64 {
    let counters = fs::read_to_string("/proc/net/netstat").unwrap();
    let [names, values] = [0, 1].map(|line| counters.lines().nth(line).unwrap().split(' '));
    names.zip(values).find(|(name, _)| *name == "TCPTimeouts").unwrap().1.parse().unwrap()
}
