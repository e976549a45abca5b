//! A rank in the middle of start-up: it listens for its peers, but does not know their addresses yet.

use std::path::PathBuf;

use ringway_protocol::Rank;
use ringway_protocol::handshake::Credentials;

use super::deadline::Deadline;
use super::interfaces::Interfaces;
use super::listeners::Listeners;
use super::neighbours::{Neighbours, probe_shared_memory, required};
use super::rank_info::RankInfo;
use super::rendezvous::{Identity, Rendezvous, Root};
use super::roster::Roster;
use super::supervisor::Supervisor;
use super::{Directory, Job, StartupError, key_file};
use crate::SharedMemory;
use crate::config::Settings;

pub(super) struct JoiningRank {
    rank: Rank,
    local_rank: Option<usize>,
    local_size: Option<usize>,
    interfaces: Interfaces,
    listeners: Listeners,
    /// Why it can share no memory.
    refusal: Option<String>,
}

impl JoiningRank {
    pub(super) fn new(
        settings: &Settings,
        rank: Rank,
        size: u32,
        local: Option<(usize, usize)>,
        root: Option<&Root>,
    ) -> Result<Self, StartupError> {
        let stays_here = size == 1 || root.is_some_and(Root::is_loopback);
        let mut interfaces = Interfaces::default();
        // A wrong `interface` is an error even where none is needed, so that a trial run shows it.
        if !stays_here || !settings.interface.is_empty() {
            interfaces = Interfaces::discover(&settings.interface)?;
        }
        if stays_here {
            interfaces = Interfaces { owned: interfaces.owned, ..Interfaces::default() };
        }
        let (shared_memory, refusal) = match (settings.shared_memory, size) {
            (SharedMemory::Off, _) | (SharedMemory::Auto, 1) => (SharedMemory::Off, None),
            (SharedMemory::Auto, _) => probe_shared_memory()
                .map_or_else(|reason| (SharedMemory::Off, Some(reason)), |()| (SharedMemory::Auto, None)),
            (SharedMemory::On, _) => {
                (probe_shared_memory().map(|()| SharedMemory::On).map_err(|reason| required(&reason))?, None)
            }
        };
        let listeners = match size {
            1 => Listeners::default(),
            _ => Listeners::open(settings, &interfaces, root.map(Root::first_port), shared_memory)?,
        };
        let local_rank = settings.local_rank.or(local.map(|(rank, _)| rank));
        let local_size = settings.local_size.or(local.map(|(_, size)| size));
        Ok(Self { rank, local_rank, local_size, interfaces, listeners, refusal })
    }

    pub(super) fn info(&self) -> RankInfo {
        self.listeners.info()
    }

    /// Meets the other ranks of `job` at its root.
    pub(super) fn join_at_root(
        mut self,
        settings: &Settings,
        root: &Root,
        job: &Identity,
        size: u32,
        deadline: Deadline,
        supervisor: Option<&Supervisor>,
    ) -> Result<Job, StartupError> {
        let (secret, key_file) = secret(settings)?;
        let credentials = Credentials::new(&secret, job.name.as_bytes());
        let rendezvous = Rendezvous {
            root,
            credentials,
            key_file,
            rank: self.rank,
            size,
            attempt: job.attempt,
            deadline,
            supervisor,
        };
        let (roster, refused_connections) = rendezvous.run(&mut self.listeners)?;
        Ok(Job { refused_connections, ..self.finish(roster, Some(&secret))? })
    }

    /// Completes the start-up. Without a `secret`, the roster's seed serves as one: the launcher has carried it by
    /// a channel that only the job can read.
    pub(super) fn finish(self, roster: Roster, secret: Option<&[u8]>) -> Result<Job, StartupError> {
        let Self { rank, interfaces, listeners, refusal, .. } = self;
        let credentials = Credentials::new(secret.unwrap_or(&roster.seed), &roster.seed);
        let size = roster.size();
        let neighbours = Neighbours::find(&roster, rank, refusal)?;
        let directory = Directory::new(roster, rank, interfaces)?;
        let (counted_rank, counted_size) = directory.local_place(rank);
        let local_rank = self.local_rank.unwrap_or(counted_rank);
        let local_size = self.local_size.unwrap_or(counted_size).max(local_rank + 1);
        let (listeners, local_listener) = listeners.finish(directory.is_one_host());
        Ok(Job {
            rank,
            size,
            local_rank,
            local_size,
            credentials,
            listeners,
            local_listener,
            neighbours,
            directory,
            refused_connections: 0,
            membership: Default::default(),
        })
    }
}

/// The secret of a rendezvous, and the key file if it came from there.
pub(super) fn secret(settings: &Settings) -> Result<(Vec<u8>, Option<PathBuf>), StartupError> {
    match &settings.secret {
        Some(secret) => Ok((secret.as_bytes().to_vec(), None)),
        None => key_file::path().and_then(|path| Ok((key_file::load(&path)?, Some(path)))),
    }
}
