//! The CPU that a rank spends waiting for a late message.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::{Count, DATA, Figure, Measured, PAIR, Workload};
use crate::bench::meter::Stopwatch;
use crate::bench::trial::Trial;

pub(in crate::bench) const IDLE: Workload = Workload {
    name: "idle",
    about: "CPU spent waiting for a late message; --count is the number of seconds",
    ranks: PAIR,
    parameters: &[],
    default_bytes: 1,
    default_count: Count::Fixed(2),
    figures: &[Figure { key: "cpu_pct", label: "idle CPU", unit: "%", decimals: 3 }],
    run,
};

fn run(trial: &Trial) -> Result<Measured> {
    trial.barrier()?;
    let stopwatch = Stopwatch::start();
    if trial.is_first() {
        trial.world.recv(trial.partner(), DATA, &mut [0u8])?;
    } else {
        thread::sleep(Duration::from_secs(trial.count.into()));
        trial.world.send(trial.partner(), DATA, &[0u8])?;
    }
    let (cpu_s, wall_s) = (stopwatch.cpu_s(), stopwatch.wall_s());
    Ok(Measured { values: vec![100.0 * cpu_s / wall_s], timed_s: wall_s })
}
