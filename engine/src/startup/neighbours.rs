//! Whether this rank can share memory, and with which ranks it will.

use std::io;

use ringway_protocol::Rank;
use ringway_transport::{SystemSharing, listen_locally};

use super::StartupError;
use super::roster::Roster;
use crate::SharedMemory;
use crate::lane::Neighbourhood;

/// The ranks of this host that share memory.
#[derive(Debug, Default)]
pub(crate) struct Neighbours {
    /// In order, this rank included. It is empty unless there are two.
    pub(crate) ranks: Vec<Rank>,
    /// One of them has `shared_memory = on`, so none may fall back on TCP.
    pub(crate) is_required: bool,
    /// Why this rank is not among them, though its setting allows it.
    pub(crate) refusal: Option<String>,
}

/// Takes each step that a shared lane needs and that needs no other rank. An error says which was refused.
pub(crate) fn probe_shared_memory() -> Result<(), String> {
    let sharing =
        SystemSharing::new(None).map_err(|error| format!("no random bytes can be drawn: {error}"))?;
    Neighbourhood::probe(&sharing).map_err(|error| format!("no memory file can be made: {error}"))?;
    // No rank has port 0, and another that is probing shows as much as a success.
    match listen_locally(0) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            Err(format!("no Unix socket can listen: {error}"))
        }
        _ => Ok(()),
    }
}

/// Whether the sandbox lets this process read memory as it would a neighbour's.
pub(crate) fn probe_reading() -> bool {
    SystemSharing::new(None).and_then(|sharing| sharing.probe_reading()).is_ok()
}

impl Neighbours {
    /// Fails if `rank` has `shared_memory = on`, and another rank of its host shares none.
    pub(super) fn find(
        roster: &Roster,
        rank: Rank,
        refusal: Option<String>,
    ) -> Result<Neighbours, StartupError> {
        let own = roster.find(rank).0;
        let mode_of = |rank: &Rank| roster.find(*rank).0.shared_memory;
        let on_host = (0..roster.size()).filter(|&other| roster.find(other).0.id == own.id);
        let (ranks, others): (Vec<_>, Vec<_>) = on_host.partition(|rank| mode_of(rank) != SharedMemory::Off);
        let is_too_many = ranks.len() > Neighbourhood::MAX_RANKS;
        let crowd = is_too_many.then(|| format!("the host has more than {} ranks", Neighbourhood::MAX_RANKS));
        let lack =
            others.first().map(|other| format!("rank {other} of this host has it off, or cannot have it"));
        if let (SharedMemory::On, Some(reason)) = (own.shared_memory, crowd.as_ref().or(lack.as_ref())) {
            return Err(required(reason));
        }
        if own.shared_memory == SharedMemory::Off || ranks.len() < 2 || is_too_many {
            return Ok(Neighbours { refusal: refusal.or(crowd), ..Neighbours::default() });
        }
        let is_required = ranks.iter().any(|rank| mode_of(rank) == SharedMemory::On);
        Ok(Neighbours { ranks, is_required, refusal })
    }
}

/// The error for `shared_memory = on` where it cannot be had.
pub(crate) fn required(reason: &str) -> StartupError {
    StartupError::Network(format!("shared_memory is on, but {reason}; with auto, ranks use TCP instead"))
}
