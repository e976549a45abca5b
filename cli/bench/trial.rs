//! Runs one case on the ranks of a job: who takes part, for how long, and what came of it.

use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;
use ringway::{Comm, Engine};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::plan::Case;
use super::setup::{Counters, Observation, Setup};
use super::workloads::{Count, Measured};

/// The workloads use small tags. The second is for a thread that reports while the first thread measures.
const HOUSEKEEPING: u64 = u64::MAX;
const GATHERING: u64 = u64::MAX - 1;

/// How long a case runs if it has no count.
const TARGET_S: f64 = 0.5;

/// The ranks of the job. The first `busy` run the workloads, and the rest only hold connections to them.
pub(super) struct Team<'a> {
    engine: &'a Engine,
    world: Comm,
    busy: usize,
    /// Where this rank's stood at the start of what the next record covers.
    counters: Mutex<Counters>,
    /// Takes the records, on rank 0.
    report: &'a (dyn Fn(Record) -> Result<()> + Sync),
}

/// All that a workload needs for one run.
pub(super) struct Trial<'a> {
    team: &'a Team<'a>,
    pub(super) engine: &'a Engine,
    pub(super) world: &'a Comm,
    pub(super) case: &'a Case,
    pub(super) count: u32,
}

/// A case, and what rank 0 measured.
pub(super) struct Record {
    pub(super) case: Case,
    pub(super) count: u32,
    /// Which second of a timed run it covers, from 1, unless it covers all.
    pub(super) second: Option<u32>,
    pub(super) busy_ranks: usize,
    pub(super) idle_ranks: usize,
    /// One for each of the workload's figures.
    pub(super) values: Vec<f64>,
    pub(super) setup: Setup,
}

impl<'a> Team<'a> {
    pub(super) fn assemble(
        engine: &'a Engine,
        busy: usize,
        report: &'a (dyn Fn(Record) -> Result<()> + Sync),
    ) -> Result<Self> {
        let team = Self { engine, world: engine.world(), busy, counters: Mutex::default(), report };
        team.greet()?;
        Ok(team)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.world.rank() < self.busy
    }

    pub(super) fn measure(&self, case: &Case) -> Result<()> {
        let count = match (case.count, case.seconds, case.workload.default_count) {
            (_, Some(seconds), Count::Timed) => return self.measure_each_second(case, seconds),
            (_, Some(_), _) => 0,
            (Some(count), ..) | (None, _, Count::Fixed(count)) => count,
            (None, _, Count::Timed | Count::TimedOrOpen) => self.calibrate(case)?,
        };
        let (trial, start) = (self.trial(case, count), self.restart_counters());
        let values = (case.workload.run)(&trial)?.values;
        *self.counters.lock().expect("no thread has panicked") = start;
        trial.record(None, values)
    }

    /// The ranks wait here, still connected, until the last record has been taken.
    pub(super) fn dismiss(self) -> Result<()> {
        if self.is_busy() {
            self.share(0)?;
        }
        self.greet()
    }

    /// One run after another, each sized to end at the next whole second.
    fn measure_each_second(&self, case: &Case, seconds: u32) -> Result<()> {
        let counted = &Case { seconds: None, ..*case };
        let mut per_s = f64::from(self.calibrate(counted)?) / TARGET_S;
        let start = Instant::now();
        for second in 1..=seconds {
            let began_s = start.elapsed().as_secs_f64();
            let count = self.share((per_s * (f64::from(second) - began_s)).max(1.0) as u32)?;
            self.restart_counters();
            let values = (case.workload.run)(&self.trial(counted, count))?.values;
            self.trial(case, count).record(Some(second), values)?;
            per_s = f64::from(count) / (start.elapsed().as_secs_f64() - began_s);
        }
        Ok(())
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
        let Measured { timed_s, .. } = (case.workload.run)(&self.trial(case, pilot))?;
        self.share((TARGET_S * f64::from(pilot) / timed_s).max(3.0) as u32)
    }

    /// Gives every busy rank the number of rank 0.
    fn share(&self, number: u32) -> Result<u32> {
        let mut number = [number];
        if self.world.rank() == 0 {
            (1..self.busy).try_for_each(|rank| self.world.send(rank, HOUSEKEEPING, &number).map(drop))?;
        } else {
            self.world.recv(0, HOUSEKEEPING, &mut number)?;
        }
        Ok(number[0])
    }

    fn restart_counters(&self) -> Counters {
        let now = Counters::of(&self.engine.stats());
        *self.counters.lock().expect("no thread has panicked") = now;
        now
    }

    fn trial<'b>(&'b self, case: &'b Case, count: u32) -> Trial<'b> {
        Trial { team: self, engine: self.engine, world: &self.world, case, count }
    }
}

/// Collectives would not do for these, since they would involve the idle ranks.
impl Trial<'_> {
    /// The first half of the busy ranks is paired with the second, so that pairs span hosts that were dealt blocks.
    pub(super) fn partner(&self) -> usize {
        (self.world.rank() + self.team.busy / 2) % self.team.busy
    }

    /// Whether this rank leads its pair, or else the whole group.
    pub(super) fn is_first(&self) -> bool {
        self.world.rank() < if self.case.pairs { self.team.busy / 2 } else { 1 }
    }

    /// Gives the partner `mine`, and returns the partner's.
    pub(super) fn swap(&self, mine: f64) -> Result<f64> {
        let (partner, mut theirs) = (self.partner(), [0.0]);
        self.world.sendrecv(partner, HOUSEKEEPING, &[mine], partner, HOUSEKEEPING, &mut theirs)?;
        Ok(theirs[0])
    }

    /// For one pair.
    pub(super) fn barrier(&self) -> Result<()> {
        self.swap(0.0).map(drop)
    }

    /// For all pairs.
    pub(super) fn start_together(&self) -> Result<()> {
        self.gather(())?;
        self.team.share(0).map(drop)
    }

    /// Gives rank 0 every busy rank's value, and the others only their own.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        if self.world.rank() > 0 {
            self.world.send(0, GATHERING, &postcard::to_stdvec(&own)?)?;
            return Ok(vec![own]);
        }
        let receive = |rank| Ok(postcard::from_bytes(&self.world.recv_vec::<u8>(rank, GATHERING)?.buffer)?);
        [Ok(own)].into_iter().chain((1..self.team.busy).map(receive)).collect()
    }

    /// Reports the figures of the time since the last record. Every busy rank must call it.
    pub(super) fn record(&self, second: Option<u32>, values: Vec<f64>) -> Result<()> {
        let (Team { busy, counters, report, .. }, stats) = (self.team, self.engine.stats());
        let earlier =
            std::mem::replace(&mut *counters.lock().expect("no thread has panicked"), Counters::of(&stats));
        let is_measured = |peer| if self.case.pairs { peer == self.partner() } else { peer < *busy };
        let setup = Setup::new(self.gather(Observation::new(stats, earlier, is_measured))?);
        let (case, count, idle_ranks) = (*self.case, self.count, self.world.size() - busy);
        report(Record { case, count, second, busy_ranks: *busy, idle_ranks, values, setup })
    }
}
