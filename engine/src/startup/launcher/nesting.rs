//! Chooses the launcher that started this process, when the variables of several are set.
//!
//! Launchers nest in any order, and the outer one's variables leak inwards. The process's ancestors show
//! which were set last. They cannot tell apart those that arrived together, as when `srun` forwards its
//! caller's environment to another host. Then the variables themselves decide, or the doubt is an error.

use std::fs;
use std::os::fd::RawFd;

use ringway_supervision::processes;
use rustix::process::{Pid, getpid};

use super::Environment;
use super::family::{Family, Place};
use crate::startup::{StartupError, pmi};

/// What this process has inherited, beyond its variables.
pub(super) trait Ancestry {
    fn own_pid(&self) -> Pid;

    /// Gives `None` at the top, and for a parent that we may not inspect.
    fn parent(&self, child: Pid) -> Option<Ancestor>;

    fn has_pmi_socket(&self, fd: RawFd) -> bool;
}

pub(super) struct Ancestor {
    pub(super) pid: Pid,
    /// The `NAME=value` entries that it started with, each ended by a NUL.
    pub(super) environment: String,
}

/// The ancestry according to the kernel.
pub(super) struct System;

/// Gives `None` if no launcher has left its variables.
pub(super) fn innermost(
    env: &Environment<'_>,
    ancestry: &dyn Ancestry,
) -> Result<Option<Family>, StartupError> {
    let present: Vec<_> = Family::ALL.into_iter().filter(|family| family.is_present(env)).collect();
    if present.len() < 2 || (present[0] == Family::Manual && !place_is_from_variables(env)) {
        return Ok(present.first().copied());
    }
    Nesting::trace(env, ancestry, present).choose().map(Some)
}

struct Nesting<'a> {
    env: &'a Environment<'a>,
    ancestry: &'a dyn Ancestry,
    /// The families that were set last, all for one process. There is at least one.
    inner: Vec<Family>,
    /// Those that the parent of that process had already.
    outer: Vec<Family>,
    /// That process, which is this one or an ancestor.
    task: Pid,
}

impl<'a> Nesting<'a> {
    fn trace(env: &'a Environment<'a>, ancestry: &'a dyn Ancestry, present: Vec<Family>) -> Self {
        let mut nesting = Self { env, ancestry, inner: present, outer: Vec::new(), task: ancestry.own_pid() };
        while let Some(parent) = ancestry.parent(nesting.task) {
            let lookup = |name: &str| parent.variable(name).map(str::to_owned);
            let theirs = Environment { lookup: &lookup, ..*env };
            let is_new =
                |family: &Family| family.variables().iter().any(|name| theirs.get(name) != env.get(name));
            if nesting.inner.iter().any(is_new) {
                (nesting.inner, nesting.outer) = nesting.inner.into_iter().partition(is_new);
                break;
            }
            nesting.task = parent.pid;
        }
        nesting
    }

    fn choose(&self) -> Result<Family, StartupError> {
        let mut candidates = self.inner.clone();
        if self.is_slurm_task() {
            candidates.retain(|&family| !self.is_left_over_in_slurm_task(family));
        }
        // The sort is stable, so the usual order of nesting holds among equals.
        candidates.sort_by_key(|&family| !self.is_usable(family));
        let chosen = candidates[0];
        let Some(place) = chosen.place(self.env) else {
            // MPI sets `PMIX_RANK` in a process that initialises it without its launcher.
            let prevails = |&&outer: &&Family| match outer {
                Family::Manual => true,
                _ if self.is_bare(outer) && outer.place(self.env).is_some_and(Place::is_alone) => false,
                _ => chosen == Family::OtherPmix,
            };
            return Ok(self.outer.iter().find(prevails).copied().unwrap_or(chosen));
        };
        for &other in candidates[1..].iter().chain(&self.outer) {
            let Some(theirs) = other.place(self.env).filter(|theirs| !theirs.agrees_with(place)) else {
                continue;
            };
            // If each process wrongly took itself for the only rank, each would run the whole job and report
            // success.
            let would_split = place.is_alone() && !theirs.is_alone();
            let is_doubtful = match (self.outer.contains(&other), chosen, other) {
                // A launcher that starts one process, as `srun -n 1` does, only moves it to a host. The settings
                // still apply.
                (true, _, Family::Manual) if place.is_alone() => return Ok(Family::Manual),
                // Settings are never ignored silently.
                (true, _, Family::Manual) => true,
                (true, ..) => would_split && (self.is_bare(chosen) || !self.is_usable(chosen)),
                (false, Family::Manual, _) => would_split,
                (false, ..) => would_split || self.is_bare(chosen) || self.is_bare(other),
            };
            if is_doubtful {
                return Err(contradiction(place, theirs));
            }
        }
        Ok(chosen)
    }

    /// Whether `srun` itself started the process that got the inner variables.
    fn is_slurm_task(&self) -> bool {
        let task = self.task.as_raw_nonzero().to_string();
        self.inner.contains(&Family::Slurm) && self.env.get("SLURM_TASK_PID") == Some(task)
    }

    /// Whether, in a process that `srun` itself started, the family's variables merely came from the caller of
    /// `srun`.
    fn is_left_over_in_slurm_task(&self, family: Family) -> bool {
        let agrees =
            family.place(self.env).zip(Family::Slurm.place(self.env)).is_some_and(|(a, b)| a.agrees_with(b));
        match family {
            Family::Manual | Family::Slurm => false,
            Family::Pmi => !(agrees && self.is_usable(family)),
            _ => !self.is_bare(family),
        }
    }

    /// Whether the family comes with the means to exchange addresses.
    fn is_usable(&self, family: Family) -> bool {
        let env = self.env;
        match family {
            Family::Manual | Family::Slurm => true,
            Family::Pmi => env
                .get("PMI_FD")
                .and_then(|fd| fd.parse().ok())
                .is_some_and(|fd| self.ancestry.has_pmi_socket(fd)),
            Family::Torch => {
                env.has("TORCHELASTIC_RUN_ID") || env.has("MASTER_ADDR") || env.settings.root.is_some()
            }
            Family::OpenMpi => {
                env.get("PMIX_RANK") == env.get("OMPI_COMM_WORLD_RANK") || env.settings.root.is_some()
            }
            Family::OtherPmix => false,
        }
    }

    /// `RANK` and `WORLD_SIZE` without torchrun may be a pod's leftovers, or a wrapper's deliberate choice.
    fn is_bare(&self, family: Family) -> bool {
        family == Family::Torch && !self.env.has("TORCHELASTIC_RUN_ID")
    }
}

/// A rank or size from the program or its file is not inherited, and always prevails.
fn place_is_from_variables(env: &Environment<'_>) -> bool {
    let given = |variable| env.number(variable).ok().map(|number| number.value);
    (given("RINGWAY_RANK"), given("RINGWAY_SIZE")) == (env.settings.rank, env.settings.size)
}

fn contradiction(place: Place, other: Place) -> StartupError {
    let Place { rank, size } = place;
    let problem = format!(
        "= {} and {} = {} contradict {other}: unset the pair that does not describe this job",
        rank.value, size.variable, size.value
    );
    StartupError::environment(rank.variable, problem)
}

impl Ancestor {
    fn variable(&self, name: &str) -> Option<&str> {
        self.environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

impl Ancestry for System {
    fn own_pid(&self) -> Pid {
        getpid()
    }

    fn parent(&self, child: Pid) -> Option<Ancestor> {
        let pid = processes::parent_of(child)?;
        let environment = fs::read(format!("/proc/{}/environ", pid.as_raw_nonzero())).ok()?;
        Some(Ancestor { pid, environment: String::from_utf8_lossy(&environment).into_owned() })
    }

    fn has_pmi_socket(&self, fd: RawFd) -> bool {
        pmi::check(fd).is_ok()
    }
}
