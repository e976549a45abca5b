//! How much of a transfer hides behind work that never calls the library.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use ringway::{Op, Request};

use super::{Count, DATA, Figure, GROUP, Measured, PAIR, Parameter, Workload};
use crate::bench::meter::quantile;
use crate::bench::trial::Trial;
use crate::payload::{self, check_stamp, stamp};

pub(in crate::bench) const OVERLAP: Workload = Workload {
    name: "overlap",
    about: "The share of a transfer that hides behind computation; --count is the number of rounds",
    ranks: PAIR,
    parameters: &[Parameter::Bytes],
    default_bytes: 10_000_000,
    default_count: Count::Fixed(9),
    figures: &[
        Figure { key: "transfer_ms", label: "transfer", unit: "ms", decimals: 2 },
        Figure { key: "compute_ms", label: "compute", unit: "ms", decimals: 2 },
        Figure { key: "both_ms", label: "both", unit: "ms", decimals: 2 },
        Figure { key: "overlap_pct", label: "overlap", unit: "%", decimals: 0 },
    ],
    run: |trial| run(trial, Transfer::Message),
};

pub(super) const BROADCAST_OVERLAP: Workload = Workload {
    name: "broadcast-overlap",
    about: "The share of a broadcast that hides behind computation; --count is the number of rounds",
    ranks: GROUP,
    run: |trial| run(trial, Transfer::Broadcast),
    ..OVERLAP
};

/// How rank 0's buffer reaches the others. Only a broadcast involves every rank of the job.
#[derive(Clone, Copy)]
enum Transfer {
    Message,
    Broadcast,
}

impl Transfer {
    fn start(self, trial: &Trial, buffer: Vec<u8>) -> Request<Vec<u8>> {
        match self {
            Self::Message if trial.is_first() => trial.world.isend(trial.partner(), DATA, buffer),
            Self::Message => trial.world.irecv(trial.partner(), DATA, buffer),
            Self::Broadcast => trial.world.ibroadcast(0, buffer),
        }
    }

    /// The greatest of the ranks' values. It is also a barrier.
    fn greatest(self, trial: &Trial, mine: f64) -> Result<f64> {
        let mut value = [mine];
        match self {
            Self::Message => value[0] = mine.max(trial.swap(mine)?),
            Self::Broadcast => trial.world.allreduce(&mut value, Op::Max)?,
        }
        Ok(value[0])
    }
}

const PROBE_STEPS: u64 = 4_000_000;

fn run(trial: &Trial, transfer: Transfer) -> Result<Measured> {
    let mut buffer = payload::new(trial.case.bytes, trial.is_first())?;
    let transfer_s = median_s(trial, transfer, trial.count, Some(&mut buffer), 0)?;
    let steps = (PROBE_STEPS as f64 * transfer_s / median_s(trial, transfer, 5, None, PROBE_STEPS)?) as u64;
    let compute_s = median_s(trial, transfer, trial.count, None, steps)?;
    let both_s = median_s(trial, transfer, trial.count, Some(&mut buffer), steps)?;
    payload::verify(&buffer)?;
    let hidden = (transfer_s + compute_s - both_s) / transfer_s.min(compute_s);
    let values = vec![transfer_s * 1e3, compute_s * 1e3, both_s * 1e3, hidden.clamp(0.0, 1.0) * 100.0];
    Ok(Measured { values, timed_s: both_s * f64::from(trial.count) })
}

/// The slowest rank's median time for a transfer of `buffer`, for some work, or for both at once.
fn median_s(
    trial: &Trial,
    transfer: Transfer,
    rounds: u32,
    mut buffer: Option<&mut Vec<u8>>,
    steps: u64,
) -> Result<f64> {
    let mut took_s = Vec::new();
    for round in 0..i64::from(rounds) {
        let mut outgoing = buffer.as_deref_mut().map(std::mem::take);
        if let Some(buffer) = &mut outgoing {
            stamp(buffer, if trial.is_first() { round } else { !round });
        }
        transfer.greatest(trial, 0.0)?;
        let start = Instant::now();
        let request = outgoing.map(|buffer| transfer.start(trial, buffer));
        work(steps);
        if let Some((request, buffer)) = request.zip(buffer.as_deref_mut()) {
            *buffer = request.wait().map_err(|failed| failed.error)?.buffer;
            check_stamp(buffer, round)?;
        }
        took_s.push(start.elapsed().as_secs_f64());
    }
    transfer.greatest(trial, quantile(&mut took_s, 0.5))
}

/// A fixed amount of arithmetic, not a fixed time: CPU taken by the transport makes it last longer.
#[inline(never)]
fn work(steps: u64) {
    let mut x = 1.0f64;
    for _ in 0..steps {
        x = black_box(x * 1.000_000_1 + 1e-9);
    }
}
