//! Many ranks converging on one, where what matters is the slowest hundredth.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringway::{Comm, Source};
use rustix::time::ClockId;

use super::{Count, DATA, Figure, Measured, Parameter, REPLY, Ranks, Workload};
use crate::bench::meter::{quantile, seconds};
use crate::bench::trial::Trial;
use crate::payload::{self, check_stamp, stamp};

pub(super) const GATHER: Workload = Workload {
    name: "gather",
    about: "Rank 0 deals 200 jobs a second, and rank 1 gathers the others' results; --count is the number of jobs",
    ranks: Ranks { fewest: 3, default: 22, most: usize::MAX },
    parameters: &[Parameter::Bytes],
    default_bytes: 16 << 10,
    default_count: Count::Fixed(400),
    figures: &figures("over_20ms", "over 20 ms", "jobs"),
    run: gather,
};

pub(super) const RENDER: Workload = Workload {
    name: "render",
    about: "A broadcast, and then one reply from every rank; --count is the number of frames",
    ranks: Ranks { fewest: 2, default: 37, most: usize::MAX },
    parameters: &[Parameter::Bytes],
    default_bytes: 1 << 10,
    default_count: Count::Fixed(300),
    figures: &figures("over_100ms", "over 100 ms", "frames"),
    run: render,
};

const WARM_UP: u32 = 20;
const DEALER: usize = 0;
const GATHERER: usize = 1;
const FIRST_WORKER: usize = 2;
const JOBS_PER_S: f64 = 200.0;

const fn figures(late_key: &'static str, label: &'static str, unit: &'static str) -> [Figure; 4] {
    [
        Figure { key: "p50_ms", label: "median", unit: "ms", decimals: 3 },
        Figure { key: "p99_ms", label: "p99", unit: "ms", decimals: 2 },
        Figure { key: "max_ms", label: "worst", unit: "ms", decimals: 2 },
        Figure { key: late_key, label, unit, decimals: 0 },
    ]
}

fn tail(took_ms: &mut [f64], limit_ms: f64) -> [f64; 4] {
    let late = took_ms.iter().filter(|&&ms| ms > limit_ms).count();
    let [median, p99, worst] = [0.5, 0.99, 1.0].map(|fraction| quantile(took_ms, fraction));
    [median, p99, worst, late as f64]
}

/// Latency counts from when a job was due, so a stalled dealer cannot hide it.
fn gather(trial: &Trial) -> Result<Measured> {
    let (world, bytes, jobs) = (trial.world, trial.case.bytes, trial.count.saturating_add(WARM_UP));
    let mut buffer = payload::new(bytes + size_of::<u32>(), world.rank() != GATHERER)?;
    require_one_host(world)?;
    let mut epoch_s = [seconds(ClockId::Monotonic) + 1.0];
    world.broadcast(DEALER, &mut epoch_s)?;
    let overdue_s = |job: u32| seconds(ClockId::Monotonic) - epoch_s[0] - f64::from(job) / JOBS_PER_S;

    let mut values = [0.0; 4];
    match world.rank() {
        DEALER => {
            for job in 0..jobs {
                thread::sleep(Duration::from_secs_f64((-overdue_s(job)).max(0.0)));
                (FIRST_WORKER..world.size())
                    .try_for_each(|worker| world.send(worker, DATA, &[job]).map(drop))?;
            }
        }
        GATHERER => {
            let workers = world.size() - FIRST_WORKER;
            let (mut arrived, mut took_ms) = (vec![0; jobs as usize], vec![0.0; jobs as usize]);
            for _ in 0..jobs as usize * workers {
                world.recv(Source::Any, REPLY, &mut buffer)?;
                let job = u32::from_ne_bytes(buffer[bytes..].try_into()?);
                ensure!(job < jobs, "a result belongs to no job");
                arrived[job as usize] += 1;
                if arrived[job as usize] == workers {
                    took_ms[job as usize] = overdue_s(job) * 1e3;
                }
            }
            ensure!(arrived.iter().all(|&count| count == workers), "a job has too few or too many results");
            payload::verify(&buffer[..bytes])?;
            values = tail(&mut took_ms[WARM_UP as usize..], 20.0);
        }
        _ => {
            for _ in 0..jobs {
                world.recv(DEALER, DATA, &mut buffer[bytes..])?;
                world.send(GATHERER, REPLY, &buffer)?;
            }
        }
    }
    world.broadcast(GATHERER, &mut values)?;
    Ok(Measured { values: values.into(), timed_s: f64::from(trial.count) / JOBS_PER_S })
}

fn require_one_host(world: &Comm) -> Result<()> {
    let own = std::fs::read("/proc/sys/kernel/random/boot_id")?;
    let mut first = own.clone();
    world.broadcast(0, &mut first)?;
    ensure!(own == first, "this workload needs all ranks on one clock, so on one host");
    Ok(())
}

fn render(trial: &Trial) -> Result<Measured> {
    let (world, is_display) = (trial.world, trial.is_first());
    let new_tile = |_| payload::new(trial.case.bytes, !is_display);
    let mut tiles =
        (0..if is_display { world.size() - 1 } else { 1 }).map(new_tile).collect::<Result<Vec<_>>>()?;
    let (mut camera, mut took_ms) = ([0u8; 64], Vec::new());
    for frame in -i64::from(WARM_UP)..i64::from(trial.count) {
        let start = Instant::now();
        world.broadcast(0, &mut camera)?;
        if !is_display {
            stamp(&mut tiles[0], frame);
            world.send(0, REPLY, &tiles[0])?;
            continue;
        }
        let requests: Vec<_> =
            tiles.drain(..).zip(1..).map(|(tile, rank)| world.irecv(rank, REPLY, tile)).collect();
        for outcome in ringway::wait_all(requests) {
            tiles.push(outcome.map_err(|failed| failed.error)?.buffer);
        }
        if frame >= 0 {
            took_ms.push(start.elapsed().as_secs_f64() * 1e3);
        }
        tiles.iter().try_for_each(|tile| check_stamp(tile, frame))?;
    }
    tiles.iter().try_for_each(|tile| payload::verify(tile))?;
    let values = if is_display { tail(&mut took_ms, 100.0) } else { [0.0; 4] };
    Ok(Measured { values: values.into(), timed_s: took_ms.iter().sum::<f64>() / 1e3 })
}
