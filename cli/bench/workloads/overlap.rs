//! How much of a transfer hides behind work that never calls the library.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;

use super::{Count, DATA, Figure, Measured, PAIR, Parameter, Workload};
use crate::bench::meter::quantile;
use crate::bench::payload::{self, check_stamp, stamp};
use crate::bench::trial::Trial;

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
    run,
};

const PROBE_STEPS: u64 = 4_000_000;

fn run(trial: &Trial) -> Result<Measured> {
    let mut buffer = payload::new(trial.case.bytes, trial.is_first())?;
    let transfer_s = median_s(trial, trial.count, Some(&mut buffer), 0)?;
    let steps = (PROBE_STEPS as f64 * transfer_s / median_s(trial, 5, None, PROBE_STEPS)?) as u64;
    let compute_s = median_s(trial, trial.count, None, steps)?;
    let both_s = median_s(trial, trial.count, Some(&mut buffer), steps)?;
    payload::verify(&buffer)?;
    let hidden = (transfer_s + compute_s - both_s) / transfer_s.min(compute_s);
    let values = vec![transfer_s * 1e3, compute_s * 1e3, both_s * 1e3, hidden.clamp(0.0, 1.0) * 100.0];
    Ok(Measured { values, timed_s: both_s * f64::from(trial.count) })
}

/// The slower rank's median time for a transfer of `buffer`, for some work, or for both at once.
fn median_s(trial: &Trial, rounds: u32, mut buffer: Option<&mut Vec<u8>>, steps: u64) -> Result<f64> {
    let (world, partner) = (trial.world, trial.partner());
    let mut took_s = Vec::new();
    for round in 0..i64::from(rounds) {
        let mut outgoing = buffer.as_deref_mut().map(std::mem::take);
        if let Some(buffer) = &mut outgoing {
            stamp(buffer, if trial.is_first() { round } else { !round });
        }
        trial.barrier()?;
        let start = Instant::now();
        let request = outgoing.map(|buffer| match trial.is_first() {
            true => world.isend(partner, DATA, buffer),
            false => world.irecv(partner, DATA, buffer),
        });
        work(steps);
        if let Some((request, buffer)) = request.zip(buffer.as_deref_mut()) {
            *buffer = request.wait().map_err(|failed| failed.error)?.buffer;
            check_stamp(buffer, round)?;
        }
        took_s.push(start.elapsed().as_secs_f64());
    }
    let mine_s = quantile(&mut took_s, 0.5);
    Ok(mine_s.max(trial.swap(mine_s)?))
}

/// A fixed amount of arithmetic, not a fixed time: CPU taken by the transport makes it last longer.
#[inline(never)]
fn work(steps: u64) {
    let mut x = 1.0f64;
    for _ in 0..steps {
        x = black_box(x * 1.000_000_1 + 1e-9);
    }
}
