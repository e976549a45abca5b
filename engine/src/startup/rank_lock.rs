//! Keeps a rank's children, which inherit its variables, from waiting to join a job that has started.

use std::os::fd::RawFd;

use ringway_supervision::processes::{ancestors, peer_of};
use rustix::process::{Pid, getpid};

use super::host_lock::HostLock;
use super::launcher::{Exchange, Launcher};
use super::{StartupError, pmi, pmix};
use crate::config::Settings;

/// Which processes with the same variables as this one are surely in the same job.
enum SameJob {
    All,
    /// Only this process's ancestors, since unrelated jobs may have the same variables. Ancestors above the
    /// `launcher` belong to an outer job, and do not count.
    Ancestors {
        launcher: Option<Pid>,
    },
}

/// Takes the lock that a rank holds while its engine runs. It fails if another process runs as this rank.
pub(super) fn take(
    launcher: &Launcher,
    settings: &Settings,
    under_ringway_run: bool,
) -> Result<Option<HostLock>, StartupError> {
    let (job, same_job) = match &launcher.exchange {
        Exchange::Alone => return Ok(None),
        // The exchange may differ within one step: a child lacks the PMI socket, and would meet at a rendezvous.
        _ if launcher.name == "Slurm" && settings.root.is_none() => {
            let step = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
            (format!("{:?} {:?}", step.map(std::env::var_os), settings.job), SameJob::All)
        }
        // A root that the user chose is free for another job as soon as this one has started.
        Exchange::Rendezvous { root, job } if settings.root.is_some() && !under_ringway_run => {
            (format!("{root} {job:?}"), SameJob::Ancestors { launcher: None })
        }
        Exchange::Rendezvous { root, job } => (format!("{root} {job:?}"), SameJob::All),
        Exchange::Pmi(fd) => (format!("PMI {fd}"), SameJob::Ancestors { launcher: creator_of(*fd) }),
        Exchange::Pmix => (pmix::job_name(), SameJob::All),
    };
    let Launcher { rank, size, .. } = launcher;
    let name = format!("rank {rank} of {size} in {job}");
    match HostLock::owners(&name).find(|owner| same_job.includes(owner.process)) {
        None => Ok(HostLock::acquire(&name)),
        Some(owner) => Err(StartupError::Refused(format!(
            "rank {rank} was started twice: it is already taken by process {}. A rank's child inherits the \
             launcher's variables; to run one alone, give it RINGWAY_RANK=0 and RINGWAY_SIZE=1",
            owner.process.as_raw_nonzero()
        ))),
    }
}

impl SameJob {
    fn includes(&self, owner: Pid) -> bool {
        match *self {
            Self::All => owner != getpid(),
            Self::Ancestors { launcher } => {
                ancestors(getpid()).find(|&pid| pid == owner || Some(pid) == launcher) == Some(owner)
            }
        }
    }
}

/// The process that made the pair of sockets to which `fd` belongs.
fn creator_of(fd: RawFd) -> Option<Pid> {
    Pid::from_raw(peer_of(pmi::duplicate(fd)?)?.pid)
}
