//! Joining a job: find the launcher, listen, exchange addresses, and agree on credentials.

mod allgather;
mod deadline;
mod directory;
mod error;
mod host_lock;
mod interfaces;
mod joining;
mod key_file;
mod launcher;
mod listeners;
mod membership;
pub(crate) mod neighbours;
mod pmi;
mod pmix;
mod pmix_library;
mod rank_info;
mod rank_lock;
mod rendezvous;
mod roster;
mod session;
mod store;
mod supervisor;
pub(crate) mod survey;

use ringway_protocol::Rank;
use ringway_protocol::handshake::Credentials;
use ringway_supervision::Report;
use ringway_transport::{Unshared, shielded};
use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) use self::allgather::Allgather;
use self::deadline::Deadline;
pub(crate) use self::directory::Directory;
pub use self::error::StartupError;
use self::joining::JoiningRank;
use self::launcher::{Exchange, Launcher};
pub(crate) use self::membership::Membership;
use self::pmi::Pmi;
use self::pmix::Pmix;
use self::roster::Roster;
use self::supervisor::Supervisor;
use crate::config::{MAX_RANKS, Settings};

/// What a rank knows once every rank has arrived.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    /// This rank's position among those that share its machine.
    pub(crate) local_rank: usize,
    pub(crate) local_size: usize,
    /// Good for this run alone: another run's differ, even under the same secret.
    pub(crate) credentials: Credentials,
    /// Non-blocking. There are none when the rank is alone.
    pub(crate) listeners: Vec<Unshared<socket2::Socket>>,
    pub(crate) local_listener: Option<Unshared<socket2::Socket>>,
    pub(crate) neighbours: neighbours::Neighbours,
    pub(crate) directory: Directory,
    /// The connections that the rendezvous turned away.
    pub(crate) refused_connections: u64,
    pub(crate) membership: Membership,
}

/// The number of ranks in the job that [`join`] would join.
pub(crate) fn job_size(settings: &Settings) -> Result<u32, StartupError> {
    Ok(Launcher::detect(settings)?.size)
}

/// Joins the job that the settings or the launcher describe, and waits for all of its ranks.
pub(crate) fn join(settings: &Settings) -> Result<Job, StartupError> {
    let deadline = Deadline::after(settings.start_timeout);
    let launcher = Launcher::detect(settings)?;
    let supervisor = Supervisor::connect(settings, deadline);
    let lock = rank_lock::take(&launcher, settings, supervisor.is_some())?;
    let Launcher { name, rank, size, local, exchange } = launcher;
    if let Some(supervisor) = &supervisor {
        supervisor.tell(Report::Joining { rank: rank as usize, size: size as usize });
    }
    shielded(|| tracing::debug!(launcher = name, rank, size, ?exchange, "joining the job"));
    let joining = JoiningRank::new(settings, rank, size, local, exchange.root())?;
    let info = joining.info();
    let mut session = None;
    let job = match exchange {
        Exchange::Alone => joining.finish(Roster::new(random()?, [info]), None),
        Exchange::Rendezvous { root, job } => {
            joining.join_at_root(settings, &root, &job, size, deadline, supervisor.as_ref())
        }
        Exchange::Pmi(fd) => {
            let mut pmi = Pmi::connect(fd, rank, deadline)?;
            let roster = store::exchange(&mut pmi, rank, size, &info)?;
            session = Some(pmi.into_session());
            joining.finish(roster, None)
        }
        Exchange::Pmix => {
            let one_node = local.is_some_and(|(_, local_size)| local_size == size as usize);
            let mut pmix = Pmix::connect(one_node.then_some(size), deadline)?;
            let roster = store::exchange(&mut pmix, rank, size, &info)?;
            session = Some(pmix.into_session());
            joining.finish(roster, None)
        }
    }?;
    Ok(Job { membership: Membership::new(lock, supervisor, session), ..job })
}

/// Joins a job through the caller's `allgather`, which is called once if `rank` and `size` make sense.
///
/// A rank with bad settings calls it too, since the other ranks would otherwise wait in their allgather for ever.
pub(crate) fn join_with<E: From<StartupError>>(
    settings: Result<Settings, E>,
    rank: usize,
    size: usize,
    allgather: Allgather<'_>,
) -> Result<(Settings, Job), E> {
    if rank >= size || size > MAX_RANKS {
        let problem = format!("= {rank} must be less than size = {size}, which may be up to {MAX_RANKS}");
        return Err(StartupError::environment("rank", problem).into());
    }
    let (rank, size) = (rank as Rank, size as u32);
    let ready = settings
        .and_then(|settings| Ok((JoiningRank::new(&settings, rank, size, None, None)?, random()?, settings)));
    let (joining, seed, settings) = match ready {
        Ok(ready) => ready,
        Err(error) => {
            allgather::decline(allgather, size);
            return Err(error);
        }
    };
    let info = joining.info();
    let roster = allgather::exchange(allgather, rank, size, seed, &info)?;
    Ok((settings, joining.finish(roster, None)?))
}

/// Draws bytes from the kernel's generator, which never cuts a request of up to 256 short.
fn random<const BYTES: usize>() -> Result<[u8; BYTES], StartupError> {
    const { assert!(BYTES <= 256) };
    let mut bytes = [0; BYTES];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|error| StartupError::system("draw random bytes", error))?;
    Ok(bytes)
}
