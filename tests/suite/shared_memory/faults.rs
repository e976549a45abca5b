//! A neighbour that is killed, stopped or broken costs only its own link, and a stranger gets no memory.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;
use std::{fs, thread};

use ringway::{Comm, Engine, Error};

use super::{LARGE, filled, sharing};
use crate::harness::{self, Signal, assert_pattern, eventually, exchange, pattern, process};
use crate::strangers::hello_of_another_job;

const LENGTHS: [usize; 6] = [8, 3000, 40_000, 200_000, 1 << 20, 3 << 20];

/// Exchanges messages of all kinds with a peer that does the same, checks each, and gives the error that ends this.
fn exchange_until_failure(engine: &Engine, peer: usize) -> Error {
    let sources = Vec::from_iter((0..12).map(|nth| filled(engine, nth >= 6, LENGTHS[nth % 6], nth as u64)));
    let fails = |(tag, source): (u64, &[u8])| {
        let mut incoming = vec![0u8; source.len()];
        let outcome = engine.world().sendrecv(peer, tag, source, peer, tag, &mut incoming);
        outcome.map(|_| assert_pattern(&incoming, source.len(), tag)).err()
    };
    let rounds = (0..).zip(sources.iter().map(|source| &source[..])).cycle();
    rounds.take(1_000_000).find_map(fails).expect("the peer fails in the end")
}

fn exchange_every_length(world: &Comm, peer: usize) {
    LENGTHS.into_iter().for_each(|len| exchange(world, peer, len));
}

#[test]
fn a_neighbour_that_is_killed_or_stopped_at_any_point_is_named_and_has_sent_nothing_wrong() {
    let kills = [0, 1, 3, 7, 15, 40].map(|delay_ms| (Signal::KILL, delay_ms));
    for (signal, delay_ms) in kills.into_iter().chain([(Signal::STOP, 2), (Signal::STOP, 25)]) {
        let job = sharing(3).set("peer_timeout", "2s");
        let job = if signal == Signal::KILL { job.expect_killed(2) } else { job.expect_stopped(2) };
        job.run_processes(|rank| {
            let engine = harness::start();
            harness::meet("started", rank, 3);
            if rank == 1 {
                thread::sleep(Duration::from_millis(delay_ms));
                harness::signal(2, signal);
            } else {
                let error = exchange_until_failure(&engine, 2 - rank);
                assert!(matches!(error, Error::PeerLost { rank: 2, .. }), "{error}");
            }
            exchange_every_length(&engine.world(), 1 - rank);
            harness::meet("done", rank, 2);
        });
    }
}

#[test]
fn a_receiver_that_was_stopped_does_not_take_a_reused_buffer_for_its_message() {
    const LEN: usize = 128 << 20;
    for is_pooled in [false, true] {
        sharing(2).set("peer_timeout", "1s").run_processes(|rank| {
            let engine = harness::start();
            let world = engine.world();
            if rank == 0 {
                let mut data = filled(&engine, is_pooled, LEN, 0);
                // It does not wait, so even its own memory is lent.
                let _ = world.scope(|scope| {
                    let send = scope.isend(1, 0, &data[..]);
                    process::wait_until_stopped(1);
                    drop(send.wait());
                });
                data.fill(0);
                harness::signal(1, Signal::CONT);
                return harness::wait_for("judged");
            }
            let mut buffer = vec![0u8; LEN];
            let first = buffer.as_mut_ptr();
            let receive = world.irecv(0, 0, buffer);
            // SAFETY: the request keeps the buffer. Any value will do for a byte that is being written.
            eventually("the first byte comes", || unsafe { first.read_volatile() } != 0);
            harness::signal(1, Signal::STOP);
            receive.wait().into_iter().for_each(|done| assert_pattern(&done.buffer, LEN, 0));
            harness::announce("judged");
        });
    }
}

/// Overwrites all that this process shares and may write. Each cache line begins as the record with this number would.
fn scribble(number: u64) {
    let mut state = number;
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let Some((range, _)) = line.split_once(" rw-s ").filter(|_| line.contains("memfd:ringway-lane"))
        else {
            continue;
        };
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        let memory = fs::OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
        let words = Vec::from_iter((0..(end - start).min(64 << 10) / 8).map(|index| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            match index % 8 {
                _ if number.is_multiple_of(5) => 0,
                0 => number | ((state >> 40) % 7) << 32 | (state >> 55) << 40,
                _ => state,
            }
        }));
        // A segment has a ring in each half. This fails if the lane has just ended, and is no longer mapped.
        for at in [start, start + (end - start) / 2].into_iter().filter(|at| at + 8 * words.len() <= end) {
            let _ = std::os::unix::fs::FileExt::write_at(&memory, bytemuck::cast_slice(&words), at as u64);
        }
    }
}

#[test]
fn a_neighbour_that_scribbles_on_all_that_it_shares_costs_only_its_own_link() {
    for first_number in [0, 1, 2] {
        sharing(3).set("peer_timeout", "off").expect_killed(2).run_processes(|rank| {
            let engine = harness::start();
            let world = engine.world();
            (0..3).filter(|&peer| peer != rank).for_each(|peer| exchange(&world, peer, 8));
            harness::meet("linked", rank, 3);
            if rank == 2 {
                (first_number..60).step_by(3).for_each(scribble);
                harness::meet("survived", 2, 3);
                return harness::signal(2, Signal::KILL);
            }
            let doomed = [world.irecv(2, 1, vec![0u8; LARGE]), world.issend(2, 1, vec![0u8; LARGE])];
            (0..10).for_each(|_| exchange_every_length(&world, 1 - rank));
            harness::meet("survived", rank, 3);
            for request in doomed {
                let error = request.wait().map(drop).unwrap_err().error;
                assert!(matches!(error, Error::PeerLost { rank: 2, .. }), "{error}");
            }
            exchange_every_length(&world, 1 - rank);
            harness::meet("done", rank, 2);
        });
    }
}

#[test]
fn a_stranger_at_the_unix_socket_is_counted_and_is_given_no_memory() {
    sharing(2).run(|world| {
        if world.rank() == 0 {
            let name = format!("ringway-lanes.{}", process::listeners()[0].port());
            let hello = hello_of_another_job().1;
            for bytes in [pattern(200, 0), [&hello[..], &pattern(200, 1)].concat()] {
                let mut stream =
                    UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
                let _ = stream.write_all(&bytes).and_then(|()| stream.shutdown(Shutdown::Write));
                let mut answer = Vec::new();
                let _ = stream.read_to_end(&mut answer);
                // That is a challenge at most. Memory comes with a message of its own.
                assert!([0, 32].contains(&answer.len()), "{answer:?}");
            }
            eventually("both are counted", || world.stats().refused_connections == 2);
        }
        exchange(world, 1 - world.rank(), LARGE);
    });
}
