//! Windows of sends, with one reply a window.

use std::ops::DerefMut;

use anyhow::Result;
use ringway::{RecvBuffer, SendBuffer, wait_all};

use super::ticker::{self, Progress, Reading};
use super::{Count, DATA, Figure, GROUP, Measured, PAIR, Parameter, REPLY, Ranks, Workload};
use crate::bench::meter::Stopwatch;
use crate::bench::trial::Trial;
use crate::payload::{self, check_stamp, stamp};

pub(in crate::bench) const STREAM: Workload = Workload {
    name: "stream",
    about: "Bandwidth, message rate and their CPU cost; --count is the number of windows of up to 64 sends",
    ranks: PAIR,
    parameters: &[Parameter::Bytes, Parameter::Buffers, Parameter::BothWays, Parameter::Pairs],
    default_bytes: 1 << 20,
    default_count: Count::TimedOrOpen,
    figures: FIGURES.split_at(3).0,
    run,
};

pub(in crate::bench) const STREAM_PAIRS: Workload =
    Workload { ranks: Ranks { default: 4, ..GROUP }, figures: &FIGURES, ..STREAM };

const FIGURES: [Figure; 6] = [
    Figure { key: "mb_per_s", label: "bandwidth", unit: "MB/s", decimals: 1 },
    Figure { key: "msgs_per_s", label: "message rate", unit: "msg/s", decimals: 0 },
    Figure { key: "cpu_s_per_gb", label: "CPU per GB", unit: "s", decimals: 3 },
    Figure { key: "fastest_pair_mb_per_s", label: "fastest pair", unit: "MB/s", decimals: 1 },
    Figure { key: "slowest_pair_mb_per_s", label: "slowest pair", unit: "MB/s", decimals: 1 },
    Figure { key: "slowest_pair_sender", label: "its sender", unit: "rank", decimals: 0 },
];

/// In a run for a time, so much is counted at once. A whole window may take half a second.
const COUNTED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(in crate::bench) enum Buffers {
    /// The same heap buffers for every window
    Reused,
    /// A new heap buffer for every message, which the sender fills
    Fresh,
    /// The same buffers from the engine's pool for every window
    Pool,
}

fn run(trial: &Trial) -> Result<Measured> {
    let record = |second, reading| trial.record(Some(second), figures(trial, &trial.gather(reading)?));
    let reading = ticker::run(trial.case.seconds.unwrap_or(0), record, |progress| flow(trial, progress))?;
    let readings = trial.gather(reading)?;
    Ok(Measured { values: figures(trial, &readings), timed_s: readings[0].wall_s })
}

/// A pair's time is that of its first rank, which hears last that a window has arrived.
fn figures(trial: &Trial, readings: &[Reading]) -> Vec<f64> {
    let (firsts, seconds) = readings.split_at(readings.len() / 2);
    let megabytes = |messages: f64| messages * trial.case.bytes as f64 / 1e6;
    let rate =
        |(first, second): (&Reading, &Reading)| megabytes(first.received + second.received) / first.wall_s;
    let rates: Vec<_> = firsts.iter().zip(seconds).map(rate).collect();
    let slowest = (0..rates.len()).min_by(|&a, &b| rates[a].total_cmp(&rates[b])).unwrap_or(0);
    let messages: f64 = readings.iter().map(|reading| reading.received).sum();
    let mb_per_s: f64 = rates.iter().sum();
    let values = [
        mb_per_s,
        mb_per_s / megabytes(1.0),
        readings.iter().map(|reading| reading.cpu_s).sum::<f64>() / (megabytes(messages) / 1e3),
        rates.iter().copied().fold(0.0, f64::max),
        rates.get(slowest).copied().unwrap_or(0.0),
        slowest as f64,
    ];
    values[..trial.case.workload.figures.len()].into()
}

/// The messages of one window. Each has a buffer of its own, so a window shrinks to stay within 64 MiB, down to two.
pub(super) fn window(trial: &Trial) -> usize {
    ((64 << 20) / trial.case.bytes).clamp(2, 64)
}

/// The timed windows of a stream, as one rank saw them.
pub(super) fn flow(trial: &Trial, progress: &Progress) -> Result<Reading> {
    let bytes = trial.case.bytes;
    match trial.case.buffers {
        Buffers::Reused => windows(trial, progress, |is_source| payload::new(bytes, is_source)),
        Buffers::Fresh => {
            let original = payload::new(bytes, true)?;
            windows(trial, progress, |is_source| {
                Ok(if is_source { original.clone() } else { vec![0; bytes] })
            })
        }
        Buffers::Pool => windows(trial, progress, |is_source| {
            let mut buffer = trial.engine.buffer(bytes)?;
            payload::fill(&mut buffer, is_source);
            Ok(buffer)
        }),
    }
}

fn windows<B>(trial: &Trial, progress: &Progress, allocate: impl Fn(bool) -> Result<B>) -> Result<Reading>
where
    B: SendBuffer + RecvBuffer + DerefMut<Target = [u8]>,
{
    let (world, case, partner) = (trial.world, trial.case, trial.partner());
    let window = window(trial);
    let receives = if case.both_ways || !trial.is_first() { window } else { 0 };
    let sends = if case.both_ways || trial.is_first() { window } else { 0 };

    let counted_together = case.seconds.map_or(usize::MAX, |_| (COUNTED_BYTES / case.bytes).max(1));

    let count = i64::from(trial.count);
    // Those for receiving come first.
    let mut buffers = Vec::with_capacity(receives + sends);
    let mut requests = Vec::with_capacity(receives + sends);
    let mut stopwatch = Stopwatch::start();
    for round in -1 - count / 10.. {
        if round == 0 {
            if case.pairs {
                trial.start_together()?;
            }
            progress.start();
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
        let mut numbers = numbers();
        while !requests.is_empty() {
            let (before, some) = (buffers.len().min(receives), ..requests.len().min(counted_together));
            for (outcome, number) in wait_all(requests.drain(some)).into_iter().zip(&mut numbers) {
                let buffer = outcome.map_err(|failed| failed.error)?.buffer;
                check_stamp(&buffer, number)?;
                buffers.push(buffer);
            }
            progress.count_received(if round < 0 { 0 } else { buffers.len().min(receives) - before });
        }
        progress.check()?;
        // The reply says whether this window was the last.
        let is_over =
            case.seconds.map_or(round == count - 1, |it| round >= 0 && stopwatch.wall_s() >= it.into());
        let mut reply = [u8::from(is_over)];
        if trial.is_first() {
            world.recv(partner, REPLY, &mut reply)?;
        } else {
            world.send(partner, REPLY, &reply)?;
        }
        if reply == [1] {
            break;
        }
    }
    let flow = progress.read(&stopwatch);
    buffers.iter().try_for_each(|buffer| payload::verify(buffer))?;
    Ok(flow)
}
