//! One blocking collective after another.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ringway::Op;

use super::{Count, Figure, GROUP, Measured, Parameter, Workload};
use crate::bench::payload::{self, check_stamp, stamp};
use crate::bench::trial::Trial;

pub(super) const ALLREDUCE: Workload = Workload {
    name: "allreduce",
    about: "The mean time of a sum of f64 over all ranks, in place; --count is the number of rounds",
    ranks: GROUP,
    parameters: &[Parameter::Bytes],
    default_bytes: 8,
    default_count: Count::Timed,
    figures: &[Figure { key: "mean_us", label: "mean", unit: "µs", decimals: 3 }],
    run: allreduce,
};

pub(super) const BROADCAST: Workload = Workload {
    name: "broadcast",
    about: "The mean time of a broadcast, from each rank in turn; --count is the number of rounds",
    run: broadcast,
    ..ALLREDUCE
};

/// During the timed rounds all values but the first and last are zero, so the sums cannot overflow and the buffer
/// needs no refilling.
fn allreduce(trial: &Trial) -> Result<Measured> {
    let (world, count) = (trial.world, trial.case.bytes.div_ceil(size_of::<f64>()));
    let (rank, ranks) = (world.rank() as f64, world.size() as f64);
    let total_of = |base: f64| base * ranks + ranks * (ranks - 1.0) / 2.0;
    let mut values = Vec::new();
    values.try_reserve_exact(count).with_context(|| format!("no memory for {count} values"))?;
    values.resize(count, 0.0);
    let measured = time_rounds(trial, |round| {
        values[0] = round as f64 + rank;
        values[count - 1] = values[0];
        world.allreduce(&mut values, Op::Sum)?;
        ensure!([values[0], values[count - 1]] == [total_of(round as f64); 2], "a sum is wrong");
        Ok(())
    })?;
    values.iter_mut().enumerate().for_each(|(index, value)| *value = index as f64 + rank);
    world.allreduce(&mut values, Op::Sum)?;
    ensure!(values.iter().enumerate().all(|(index, &sum)| sum == total_of(index as f64)), "a sum is wrong");
    Ok(measured)
}

/// A fixed root would run ahead, and show only how fast it can queue small messages.
fn broadcast(trial: &Trial) -> Result<Measured> {
    let (world, mut root) = (trial.world, 0);
    let mut buffer = payload::new(trial.case.bytes, trial.is_first())?;
    let measured = time_rounds(trial, |round| {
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

/// The slowest rank's mean. The warm-up is long enough for every rank to be the root once.
fn time_rounds(trial: &Trial, mut run: impl FnMut(i64) -> Result<()>) -> Result<Measured> {
    let rounds = i64::from(trial.count);
    (-(trial.world.size() as i64) - rounds / 10..0).try_for_each(&mut run)?;
    trial.world.barrier()?;
    let start = Instant::now();
    (0..rounds).try_for_each(run)?;
    let mut timed_s = [start.elapsed().as_secs_f64()];
    trial.world.allreduce(&mut timed_s, Op::Max)?;
    Ok(Measured { values: vec![timed_s[0] / rounds as f64 * 1e6], timed_s: timed_s[0] })
}
