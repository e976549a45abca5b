//! The memory of a receiver that falls behind, and of its sender.

use anyhow::{Result, ensure};

use super::{Count, DATA, Figure, Measured, PAIR, Parameter, Workload};
use crate::bench::meter::{HighWater, Stopwatch};
use crate::bench::trial::Trial;
use crate::payload::{self, check_stamp, stamp};

pub(in crate::bench) const FLOOD: Workload = Workload {
    name: "flood",
    about: "Memory growth while the receiver falls three seconds behind; --count is the number of messages",
    ranks: PAIR,
    parameters: &[Parameter::Bytes, Parameter::Count],
    default_bytes: 2500,
    default_count: Count::Fixed(400_000),
    figures: &[
        Figure { key: "sender_growth_mib", label: "sender grew", unit: "MiB", decimals: 0 },
        Figure { key: "receiver_growth_mib", label: "receiver grew", unit: "MiB", decimals: 0 },
    ],
    run,
};

const NEVER_SENT: u64 = 3;
const DISTRACTED_S: f64 = 3.0;

fn run(trial: &Trial) -> Result<Measured> {
    let (world, partner) = (trial.world, trial.partner());
    let mut buffer = payload::new(trial.case.bytes, trial.is_first())?;
    // Before the barrier, since messages pile up in the background from the moment that the sender leaves it.
    let memory = HighWater::start()?;
    trial.barrier()?;
    let stopwatch = Stopwatch::start();
    while !trial.is_first() && stopwatch.wall_s() < DISTRACTED_S {
        ensure!(world.try_probe(partner, NEVER_SENT)?.is_none(), "a message arrived that was never sent");
    }
    for number in 0..i64::from(trial.count) {
        if trial.is_first() {
            stamp(&mut buffer, number);
            world.send(partner, DATA, &buffer)?;
        } else {
            world.recv(partner, DATA, &mut buffer)?;
        }
        check_stamp(&buffer, number)?;
    }
    payload::verify(&buffer)?;
    let growth_mib = memory.growth_mib()?;
    Ok(Measured { values: vec![growth_mib, trial.swap(growth_mib)?], timed_s: stopwatch.wall_s() })
}
