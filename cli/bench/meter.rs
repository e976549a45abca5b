//! Clocks, memory readings and quantiles.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

/// Measures wall time, and the CPU time of all this process's threads.
pub(super) struct Stopwatch {
    wall: Instant,
    cpu_s: f64,
}

impl Stopwatch {
    pub(super) fn start() -> Self {
        Self { wall: Instant::now(), cpu_s: seconds(ClockId::ProcessCPUTime) }
    }

    pub(super) fn wall_s(&self) -> f64 {
        self.wall.elapsed().as_secs_f64()
    }

    pub(super) fn cpu_s(&self) -> f64 {
        seconds(ClockId::ProcessCPUTime) - self.cpu_s
    }
}

pub(super) fn seconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Measures how far this process's resident memory rises.
pub(super) struct HighWater {
    before_mib: f64,
}

impl HighWater {
    pub(super) fn start() -> Result<Self> {
        // Forgets the peak of an earlier measurement, which could hide this one's.
        fs::write("/proc/self/clear_refs", "5")
            .context("cannot reset the memory peak in /proc/self/clear_refs")?;
        Ok(Self { before_mib: peak_mib()? })
    }

    pub(super) fn growth_mib(&self) -> Result<f64> {
        Ok((peak_mib()? - self.before_mib).max(0.0))
    }
}

fn peak_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(field.context("/proc/self/status has no VmHWM")?.trim().parse::<f64>()? / 1024.0)
}

/// The sample at this fraction of the way from the least to the greatest, rounding down.
pub(super) fn quantile(samples: &mut [f64], fraction: f64) -> f64 {
    let index = (fraction * (samples.len() - 1) as f64) as usize;
    *samples.select_nth_unstable_by(index, f64::total_cmp).1
}
