//! Ping-pong.

use std::time::Instant;

use anyhow::Result;
use ringway::{Comm, CompletionQueue};

use super::{Count, DATA, Figure, Measured, PAIR, Parameter, Workload};
use crate::bench::meter::quantile;
use crate::bench::trial::Trial;
use crate::payload::{self, check_stamp, stamp};

pub(in crate::bench) const LATENCY: Workload = Workload {
    name: "latency",
    about: "Half a round trip; --count is the number of rounds",
    ranks: PAIR,
    parameters: &[Parameter::Bytes, Parameter::Polling],
    default_bytes: 8,
    default_count: Count::Timed,
    figures: &[
        Figure { key: "p50_us", label: "latency", unit: "µs", decimals: 3 },
        Figure { key: "p99_us", label: "latency p99", unit: "µs", decimals: 3 },
    ],
    run,
};

/// The call that a rank repeats until its message has come.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(in crate::bench) enum Polling {
    /// is_done, on a posted receive
    Test,
    /// try_probe, and then a receive
    Probe,
    /// try_pop, on a completion queue
    Queue,
}

fn run(trial: &Trial) -> Result<Measured> {
    let (world, partner, rounds) = (trial.world, trial.partner(), i64::from(trial.count));
    let is_first = trial.is_first();
    let mut buffer = payload::new(trial.case.bytes, is_first)?;
    let queue = CompletionQueue::new();
    let mut half_trips_us = Vec::new();
    half_trips_us.try_reserve_exact(trial.count as usize)?;
    for round in -rounds / 10..rounds {
        let start = Instant::now();
        if is_first {
            stamp(&mut buffer, round);
            world.send(partner, DATA, &buffer)?;
        }
        buffer = receive(world, partner, buffer, trial.case.polling, &queue)?;
        check_stamp(&buffer, if is_first { !round } else { round })?;
        if !is_first {
            stamp(&mut buffer, !round);
            world.send(partner, DATA, &buffer)?;
        }
        if round >= 0 {
            half_trips_us.push(start.elapsed().as_secs_f64() * 0.5e6);
        }
    }
    payload::verify(&buffer)?;
    let [median_us, tail_us] = [0.5, 0.99].map(|fraction| quantile(&mut half_trips_us, fraction));
    Ok(Measured { values: vec![median_us, tail_us], timed_s: median_us * 2e-6 * rounds as f64 })
}

#[inline]
fn receive(
    world: &Comm,
    source: usize,
    mut buffer: Vec<u8>,
    polling: Option<Polling>,
    queue: &CompletionQueue<Vec<u8>>,
) -> Result<Vec<u8>> {
    match polling {
        None => _ = world.recv(source, DATA, &mut buffer)?,
        Some(Polling::Probe) => {
            while world.try_probe(source, DATA)?.is_none() {}
            world.recv(source, DATA, &mut buffer)?;
        }
        Some(Polling::Test) => {
            let request = world.irecv(source, DATA, buffer);
            while !request.is_done() {}
            buffer = request.wait()?.buffer;
        }
        Some(Polling::Queue) => {
            queue.push(world.irecv(source, DATA, buffer));
            buffer = loop {
                if let Some((_, outcome)) = queue.try_pop() {
                    break outcome?.buffer;
                }
            };
        }
    }
    Ok(buffer)
}
