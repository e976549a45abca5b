//! Keeps a rank's children, which inherit its variables, from waiting to join a job that has started.

use std::os::fd::RawFd;

use ringway_supervision::processes::{ancestors, peer_of};
use rustix::process::{Pid, getpid};

use super::host_lock::HostLock;
use super::launcher::{Exchange, Launcher};
use super::{StartupError, pmi, pmix};
use crate::config::Settings;

/// Which processes with the same variables as this one are surely in the same job.
enum Rivals {
    All,
    /// Unrelated jobs may have the same variables. A launcher among the ancestors shields those above it.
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
    let (job, rivals) = match &launcher.exchange {
        Exchange::Alone => return Ok(None),
        // The exchange may differ within one step: a child lacks the PMI socket, and would meet at a rendezvous.
        _ if launcher.name == "Slurm" && settings.root.is_none() => {
            let step = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
            (format!("{:?} {:?}", step.map(std::env::var_os), settings.job), Rivals::All)
        }
        // A root that the user chose is free for another job as soon as this one has started.
        Exchange::Rendezvous { root, job } if settings.root.is_some() && !under_ringway_run => {
            (format!("{root} {job:?}"), Rivals::Ancestors { launcher: None })
        }
        Exchange::Rendezvous { root, job } => (format!("{root} {job:?}"), Rivals::All),
        Exchange::Pmi(fd) => (format!("PMI {fd}"), Rivals::Ancestors { launcher: creator_of(*fd) }),
        Exchange::Pmix => (pmix::job_name(), Rivals::All),
    };
    let Launcher { rank, size, .. } = launcher;
    let name = format!("rank {rank} of {size} in {job}");
    match HostLock::holders(&name).find(|holder| rivals.include(holder.process)) {
        None => Ok(HostLock::hold(&name)),
        Some(holder) => Err(StartupError::Refused(format!(
            "rank {rank} was started twice: it is already taken by process {}. A rank's child inherits the \
             launcher's variables; to run one alone, give it RINGWAY_RANK=0 and RINGWAY_SIZE=1",
            holder.process.as_raw_nonzero()
        ))),
    }
}

impl Rivals {
    fn include(&self, holder: Pid) -> bool {
        match *self {
            Self::All => holder != getpid(),
            Self::Ancestors { launcher } => {
                ancestors(getpid()).find(|&pid| pid == holder || Some(pid) == launcher) == Some(holder)
            }
        }
    }
}

/// The process that made the pair of sockets to which `fd` belongs.
fn creator_of(fd: RawFd) -> Option<Pid> {
    Pid::from_raw(peer_of(pmi::duplicate(fd)?)?.pid)
}
