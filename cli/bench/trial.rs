//! Runs one case on the ranks of a job: who takes part, for how long, and what came of it.

use anyhow::Result;
use ringway::{Comm, Engine};

use super::plan::Case;
use super::workloads::{Count, Measured};

/// The workloads use small tags.
const HOUSEKEEPING: u64 = u64::MAX;
/// How long a case runs if it has no count.
const TARGET_S: f64 = 0.5;

/// The ranks of the job. The first `busy` run the workloads, and the rest only hold connections to them.
pub(super) struct Team<'a> {
    engine: &'a Engine,
    world: Comm,
    busy: usize,
}

/// All that a workload needs for one run.
pub(super) struct Trial<'a> {
    pub(super) engine: &'a Engine,
    pub(super) world: &'a Comm,
    pub(super) case: &'a Case,
    pub(super) count: u32,
}

/// A case, and what rank 0 measured.
pub(super) struct Record {
    pub(super) case: Case,
    pub(super) count: u32,
    pub(super) busy_ranks: usize,
    pub(super) idle_ranks: usize,
    /// One for each of the workload's figures.
    pub(super) values: Vec<f64>,
}

impl<'a> Team<'a> {
    pub(super) fn assemble(engine: &'a Engine, busy: usize) -> Result<Self> {
        let team = Self { engine, world: engine.world(), busy };
        team.greet()?;
        Ok(team)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.world.rank() < self.busy
    }

    pub(super) fn measure(&self, case: &Case) -> Result<Record> {
        let count = match (case.count, case.workload.default_count) {
            (Some(count), _) | (None, Count::Fixed(count)) => count,
            (None, Count::Timed) => self.calibrate(case)?,
        };
        let values = self.run(case, count)?.values;
        Ok(Record {
            case: *case,
            count,
            busy_ranks: self.busy,
            idle_ranks: self.world.size() - self.busy,
            values,
        })
    }

    /// The idle ranks wait here, still connected, until the busy ones have finished.
    pub(super) fn dismiss(self) -> Result<()> {
        self.greet()
    }

    /// Each busy rank exchanges a message with each idle one.
    fn greet(&self) -> Result<()> {
        for other in if self.is_busy() { self.busy..self.world.size() } else { 0..self.busy } {
            if self.is_busy() {
                self.world.sendrecv(other, HOUSEKEEPING, &[0u8], other, HOUSEKEEPING, &mut [0u8])?;
            } else {
                self.world.recv(other, HOUSEKEEPING, &mut [0u8])?;
                self.world.send(other, HOUSEKEEPING, &[0u8])?;
            }
        }
        Ok(())
    }

    /// Finds the count that fills the target time, so that a sweep takes as long on a slow link as on a fast one.
    fn calibrate(&self, case: &Case) -> Result<u32> {
        let pilot = ((1 << 20) / case.bytes).clamp(1, 100) as u32;
        let mut count = [(TARGET_S * f64::from(pilot) / self.run(case, pilot)?.timed_s).max(3.0) as u32];
        if self.world.rank() == 0 {
            (1..self.busy).try_for_each(|rank| self.world.send(rank, HOUSEKEEPING, &count).map(drop))?;
        } else {
            self.world.recv(0, HOUSEKEEPING, &mut count)?;
        }
        Ok(count[0])
    }

    fn run(&self, case: &Case, count: u32) -> Result<Measured> {
        (case.workload.run)(&Trial { engine: self.engine, world: &self.world, case, count })
    }
}

/// For workloads of two ranks. Collectives would not do, since they would involve the idle ranks.
impl Trial<'_> {
    pub(super) fn is_first(&self) -> bool {
        self.world.rank() == 0
    }

    pub(super) fn partner(&self) -> usize {
        1 - self.world.rank()
    }

    /// Gives the partner `mine`, and returns the partner's.
    pub(super) fn swap(&self, mine: f64) -> Result<f64> {
        let mut theirs = [0.0];
        self.world.sendrecv(
            self.partner(),
            HOUSEKEEPING,
            &[mine],
            self.partner(),
            HOUSEKEEPING,
            &mut theirs,
        )?;
        Ok(theirs[0])
    }

    pub(super) fn barrier(&self) -> Result<()> {
        self.swap(0.0).map(drop)
    }
}
