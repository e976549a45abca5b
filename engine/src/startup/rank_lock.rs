//! Keeps a rank's children, which inherit its variables, from waiting to join a job that has started.
//!
//! For as long as its engine runs, a rank listens on an abstract Unix socket that is named after its place in
//! the job. The kernel frees the name however the process ends, and tells a caller which process holds it.

use std::os::fd::RawFd;
use std::{env, fs, io};

use ringway_transport::Unshared;
use rustix::process::{Pid, geteuid, getpid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::launcher::{Exchange, Launcher};
use super::processes::{ancestors, peer_of};
use super::{StartupError, pmi, random};
use crate::config::Settings;

/// Nothing is ever accepted, so this is how many processes can learn who the holder is.
const BACKLOG: i32 = 4096;

/// Together these tell one PMIx job from another, whichever of them the server sets.
const PMIX_VARIABLES: [&str; 3] = ["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "PMIX_SERVER_TMPDIR"];

#[derive(Debug)]
pub(super) struct RankLock {
    _listener: Unshared<Socket>,
}

/// Which processes with the same variables as this one are surely in the same job.
enum Rivals {
    All,
    /// Unrelated jobs may have the same variables. A launcher among the ancestors shields those above it.
    Ancestors {
        launcher: Option<Pid>,
    },
}

impl RankLock {
    /// Fails if another process runs as this rank. Where a sandbox refuses the socket, there is no lock.
    pub(super) fn take(
        launcher: &Launcher,
        settings: &Settings,
        under_ringway_run: bool,
    ) -> Result<Option<Self>, StartupError> {
        let (job, rivals) = match &launcher.exchange {
            Exchange::Alone => return Ok(None),
            // A root that the user chose is free for another job as soon as this one has started.
            Exchange::Rendezvous { root, job } if settings.root.is_some() && !under_ringway_run => {
                (format!("{root} {job:?}"), Rivals::Ancestors { launcher: None })
            }
            Exchange::Rendezvous { root, job } => (format!("{root} {job:?}"), Rivals::All),
            Exchange::Pmi(fd) => (format!("PMI {fd}"), Rivals::Ancestors { launcher: creator_of(*fd) }),
            Exchange::Pmix => (format!("{:?}", PMIX_VARIABLES.map(env::var_os)), Rivals::All),
        };
        let Launcher { rank, size, .. } = launcher;
        let digest = blake3::hash(format!("{job} {rank} {size}").as_bytes()).to_hex();
        let prefix = format!("ringway-rank.{}.", &digest[..32]);
        if let Some(holder) = holders(&prefix).into_iter().find(|&holder| rivals.include(holder)) {
            return Err(StartupError::Refused(format!(
                "rank {rank} was started twice: it is already taken by process {}. A rank's child inherits \
                 the launcher's variables; to run one alone, give it RINGWAY_RANK=0 and RINGWAY_SIZE=1",
                holder.as_raw_nonzero()
            )));
        }
        // The name ends at random, so that a process can hold several, and no other user can take it first.
        Ok(listen(&(prefix + &hex::encode(random::<8>()?))).ok().map(|_listener| Self { _listener }))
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

fn listen(name: &str) -> io::Result<Unshared<Socket>> {
    let listener = Unshared::open(|| Socket::new(Domain::UNIX, Type::STREAM, None))?;
    listener.bind(&SockAddr::unix(format!("\0{name}"))?)?;
    listener.listen(BACKLOG)?;
    Ok(listener)
}

/// This user's processes that listen on a name with this prefix.
fn holders(prefix: &str) -> Vec<Pid> {
    let holder = |name: &str| {
        let caller = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
        caller.connect(&SockAddr::unix(format!("\0{name}")).ok()?).ok()?;
        let peer = peer_of(&caller)?;
        Pid::from_raw(peer.pid).filter(|_| peer.uid == geteuid().as_raw())
    };
    let table = fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
    names.filter(|name| name.starts_with(prefix)).filter_map(holder).collect()
}

/// The process that made the pair of sockets to which `fd` belongs.
fn creator_of(fd: RawFd) -> Option<Pid> {
    Pid::from_raw(peer_of(pmi::duplicate(fd)?)?.pid)
}
