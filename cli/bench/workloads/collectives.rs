//! One blocking collective after another.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ringway::Op;

use super::{Count, Figure, GROUP, Measured, Parameter, Workload};
use crate::bench::meter::quantile;
use crate::bench::trial::Trial;
use crate::payload::{self, check_stamp, stamp};

pub(super) const ALLREDUCE: Workload = Workload {
    name: "allreduce",
    about: "A sum of f64 over all ranks, in place; --count is the number of rounds",
    ranks: GROUP,
    parameters: &[Parameter::Bytes],
    default_bytes: 8,
    default_count: Count::Timed,
    figures: &[
        Figure { key: "mean_us", label: "mean", unit: "µs", decimals: 3 },
        Figure { key: "bus_mb_per_s", label: "bus bandwidth", unit: "MB/s", decimals: 2 },
        Figure { key: "min_us", label: "best", unit: "µs", decimals: 2 },
        Figure { key: "p50_us", label: "median", unit: "µs", decimals: 2 },
        Figure { key: "p99_us", label: "p99", unit: "µs", decimals: 2 },
        Figure { key: "max_us", label: "worst", unit: "µs", decimals: 2 },
    ],
    run: allreduce,
};

pub(super) const BROADCAST: Workload = Workload {
    name: "broadcast",
    about: "A broadcast, from each rank in turn; --count is the number of rounds",
    run: broadcast,
    ..ALLREDUCE
};

pub(super) const ALLGATHER: Workload = Workload {
    name: "allgather",
    about: "Every rank gives all a block of --bytes; --count is the number of rounds",
    run: |trial| exchange(trial, false),
    ..ALLREDUCE
};

pub(super) const ALLTOALL: Workload = Workload {
    name: "alltoall",
    about: "Every rank gives each another block of --bytes; --count is the number of rounds",
    run: |trial| exchange(trial, true),
    ..ALLREDUCE
};

pub(super) const REDUCE_SCATTER: Workload = Workload {
    name: "reduce-scatter",
    about: "A sum of f64 over all ranks, of which each gets a block of --bytes; --count is the number of rounds",
    run: reduce_scatter,
    ..ALLREDUCE
};

/// The most rounds that are timed one by one.
const SINGLE_ROUNDS: i64 = 10_000;

/// During the timed rounds all values but the first and last are zero, so the sums cannot overflow and the buffer
/// needs no refilling.
fn allreduce(trial: &Trial) -> Result<Measured> {
    let (world, count) = (trial.world, trial.case.bytes.div_ceil(size_of::<f64>()));
    let (rank, ranks) = (world.rank() as f64, world.size() as f64);
    let mut values = zeros(count)?;
    let measured =
        time_rounds(trial, 2.0 * (ranks - 1.0) / ranks * size_of_val(&values[..]) as f64, |round| {
            values[0] = round as f64 + rank;
            values[count - 1] = values[0];
            world.allreduce(&mut values, Op::Sum)?;
            ensure!([values[0], values[count - 1]] == [total_of(ranks, round as f64); 2], "a sum is wrong");
            Ok(())
        })?;
    values.iter_mut().enumerate().for_each(|(index, value)| *value = index as f64 + rank);
    world.allreduce(&mut values, Op::Sum)?;
    ensure!(
        values.iter().enumerate().all(|(index, &sum)| sum == total_of(ranks, index as f64)),
        "a sum is wrong"
    );
    Ok(measured)
}

/// A fixed root would run ahead, and show only how fast it can queue small messages.
fn broadcast(trial: &Trial) -> Result<Measured> {
    let (world, mut root) = (trial.world, 0);
    let mut buffer = payload::new(trial.case.bytes, trial.is_first())?;
    let measured = time_rounds(trial, trial.case.bytes as f64, |round| {
        if world.rank() == root {
            stamp(&mut buffer, round);
        }
        world.broadcast(root, &mut buffer)?;
        root = (root + 1) % world.size();
        check_stamp(&buffer, round)
    })?;
    payload::verify(&buffer)?;
    Ok(measured)
}

/// Each block carries a number made of the round, its source and, if it is meant for one rank, that rank.
fn exchange(trial: &Trial, is_personal: bool) -> Result<Measured> {
    let (world, bytes) = (trial.world, trial.case.bytes);
    let blocks = |count: usize, is_source| {
        let mut buffer = payload::new(bytes * count, false)?;
        buffer.chunks_mut(bytes).for_each(|block| payload::fill(block, is_source));
        anyhow::Ok(buffer)
    };
    let (mut input, mut output) =
        (blocks(if is_personal { world.size() } else { 1 }, true)?, blocks(world.size(), false)?);
    let (rank, own_block) = (world.rank() as i64, if is_personal { world.rank() as i64 } else { 0 });
    let measured = time_rounds(trial, ((world.size() - 1) * bytes) as f64, |round| {
        input.chunks_mut(bytes).zip(0..).for_each(|(block, index)| stamp(block, round + rank + 16 * index));
        if is_personal { world.alltoall(&input, &mut output) } else { world.allgather(&input, &mut output) }?;
        output
            .chunks(bytes)
            .zip(0..)
            .try_for_each(|(block, source)| check_stamp(block, round + source + 16 * own_block))
    })?;
    output.chunks(bytes).try_for_each(payload::verify)?;
    Ok(measured)
}

fn reduce_scatter(trial: &Trial) -> Result<Measured> {
    let (world, count) = (trial.world, trial.case.bytes.div_ceil(size_of::<f64>()));
    let (rank, ranks) = (world.rank() as f64, world.size() as f64);
    let (mut input, mut output) = (zeros(count * world.size())?, zeros(count)?);
    input.iter_mut().enumerate().for_each(|(index, value)| *value = index as f64 + rank);
    let measured = time_rounds(trial, (ranks - 1.0) * size_of_val(&output[..]) as f64, |round| {
        input.iter_mut().step_by(count).for_each(|value| *value = round as f64 + rank);
        world.reduce_scatter(&input, &mut output, Op::Sum)?;
        ensure!(output[0] == total_of(ranks, round as f64), "a sum is wrong");
        Ok(())
    })?;
    let mut rest = output.iter().zip(world.rank() * count..).skip(1);
    ensure!(rest.all(|(&sum, index)| sum == total_of(ranks, index as f64)), "a sum is wrong");
    Ok(measured)
}

/// The sum over all ranks, if each gives `base` plus its number.
fn total_of(ranks: f64, base: f64) -> f64 {
    base * ranks + ranks * (ranks - 1.0) / 2.0
}

fn zeros(count: usize) -> Result<Vec<f64>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).with_context(|| format!("no memory for {count} values"))?;
    values.resize(count, 0.0);
    Ok(values)
}

/// `bus_bytes` is the least that one rank's link must carry in each direction, so the bus bandwidth can be held against the
/// link's speed whatever the number of ranks. Every time is that of the slowest rank.
///
/// The warm-up is long enough for every rank to be the root once. The spread comes from further rounds, since reading the clock
/// would add to the mean of short ones.
fn time_rounds(trial: &Trial, bus_bytes: f64, mut run: impl FnMut(i64) -> Result<()>) -> Result<Measured> {
    let rounds = i64::from(trial.count);
    (-(trial.world.size() as i64) - rounds / 10..0).try_for_each(&mut run)?;
    trial.world.barrier()?;
    let start = Instant::now();
    (0..rounds).try_for_each(&mut run)?;
    let mut took_s = vec![start.elapsed().as_secs_f64()];
    for round in rounds..rounds + (rounds / 2).clamp(rounds.min(10), SINGLE_ROUNDS) {
        let start = Instant::now();
        run(round)?;
        took_s.push(start.elapsed().as_secs_f64());
    }
    trial.world.allreduce(&mut took_s, Op::Max)?;
    let (timed_s, mean_s) = (took_s[0], took_s[0] / rounds as f64);
    let spread = [0.0, 0.5, 0.99, 1.0].map(|fraction| quantile(&mut took_s[1..], fraction) * 1e6);
    Ok(Measured {
        values: [mean_s * 1e6, bus_bytes / mean_s / 1e6].into_iter().chain(spread).collect(),
        timed_s,
    })
}
