//! Windows of sends, with one reply a window.

use std::ops::DerefMut;

use anyhow::Result;
use ringway::{RecvBuffer, SendBuffer, wait_all};

use super::{Count, DATA, Figure, Measured, PAIR, Parameter, REPLY, Workload};
use crate::bench::meter::Stopwatch;
use crate::bench::payload::{self, check_stamp, stamp};
use crate::bench::trial::Trial;

pub(in crate::bench) const STREAM: Workload = Workload {
    name: "stream",
    about: "Bandwidth, message rate and their CPU cost; --count is the number of windows of up to 64 sends",
    ranks: PAIR,
    parameters: &[Parameter::Bytes, Parameter::Buffers, Parameter::BothWays],
    default_bytes: 1 << 20,
    default_count: Count::Timed,
    figures: &[
        Figure { key: "mb_per_s", label: "bandwidth", unit: "MB/s", decimals: 1 },
        Figure { key: "msgs_per_s", label: "message rate", unit: "msg/s", decimals: 0 },
        Figure { key: "cpu_s_per_gb", label: "CPU per GB", unit: "s", decimals: 3 },
    ],
    run,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(in crate::bench) enum Buffers {
    /// The same heap buffers for every window
    Reused,
    /// A new heap buffer for every message, which the sender fills
    Fresh,
    /// The same buffers from the engine's pool for every window
    Pool,
}

/// The timed windows of a stream, as one rank saw them.
pub(super) struct Flow {
    pub(super) messages: f64,
    pub(super) wall_s: f64,
    cpu_s: f64,
}

fn run(trial: &Trial) -> Result<Measured> {
    let flow = flow(trial)?;
    let cpu_both_s = flow.cpu_s + trial.swap(flow.cpu_s)?;
    let bytes = flow.messages * trial.case.bytes as f64;
    let values = vec![bytes / flow.wall_s / 1e6, flow.messages / flow.wall_s, cpu_both_s / (bytes / 1e9)];
    Ok(Measured { values, timed_s: flow.wall_s })
}

pub(super) fn flow(trial: &Trial) -> Result<Flow> {
    let bytes = trial.case.bytes;
    match trial.case.buffers {
        Buffers::Reused => windows(trial, |is_source| payload::new(bytes, is_source)),
        Buffers::Fresh => {
            let original = payload::new(bytes, true)?;
            windows(trial, |is_source| Ok(if is_source { original.clone() } else { vec![0; bytes] }))
        }
        Buffers::Pool => windows(trial, |is_source| {
            let mut buffer = trial.engine.buffer(bytes)?;
            payload::fill(&mut buffer, is_source);
            Ok(buffer)
        }),
    }
}

fn windows<B>(trial: &Trial, allocate: impl Fn(bool) -> Result<B>) -> Result<Flow>
where
    B: SendBuffer + RecvBuffer + DerefMut<Target = [u8]>,
{
    let (world, case, partner) = (trial.world, trial.case, trial.partner());
    // Each message of a window has a buffer of its own. A window shrinks to stay within 64 MiB, down to two.
    let window = ((64 << 20) / case.bytes).clamp(2, 64);
    let receives = if case.both_ways || !trial.is_first() { window } else { 0 };
    let sends = if case.both_ways || trial.is_first() { window } else { 0 };

    let count = i64::from(trial.count);
    // Those for receiving come first.
    let mut buffers = Vec::with_capacity(receives + sends);
    let mut requests = Vec::with_capacity(receives + sends);
    let mut stopwatch = Stopwatch::start();
    for round in -1 - count / 10..count {
        if round == 0 {
            stopwatch = Stopwatch::start();
        }
        if case.buffers == Buffers::Fresh {
            buffers.clear();
        }
        let numbers = || (round..).take(window).cycle();
        let mut kept = buffers.drain(..);
        for (index, number) in numbers().take(receives + sends).enumerate() {
            let is_source = index >= receives;
            let mut buffer = kept.next().map_or_else(|| allocate(is_source), Ok)?;
            requests.push(if is_source {
                stamp(&mut buffer, number);
                world.isend(partner, DATA, buffer)
            } else {
                world.irecv(partner, DATA, buffer)
            });
        }
        drop(kept);
        for (outcome, number) in wait_all(requests.drain(..)).into_iter().zip(numbers()) {
            let buffer = outcome.map_err(|failed| failed.error)?.buffer;
            check_stamp(&buffer, number)?;
            buffers.push(buffer);
        }
        if trial.is_first() {
            world.recv(partner, REPLY, &mut [0u8])?;
        } else {
            world.send(partner, REPLY, &[0u8])?;
        }
    }
    let messages = count as f64 * (receives + sends) as f64;
    let flow = Flow { messages, wall_s: stopwatch.wall_s(), cpu_s: stopwatch.cpu_s() };
    buffers.iter().try_for_each(|buffer| payload::verify(buffer))?;
    Ok(flow)
}
