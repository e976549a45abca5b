//! Ringway's own exchange of addresses, for launchers that offer none.
//!
//! One rank, usually rank 0, is the rendezvous server. Each of the others connects to it, proves that it knows
//! the secret, and registers its addresses. The server replies with the roster once it has them all. The secret
//! itself is never sent, and both messages carry a MAC that is good for their connection alone.

mod client;
mod connection;
mod mac;
mod message;
mod registry;
mod root;
mod server;

use std::path::PathBuf;

use ringway_protocol::Rank;
use ringway_protocol::handshake::Credentials;

use self::client::PortOwner;
pub(super) use self::root::{Role, Root, Site};
use super::StartupError;
use super::deadline::Deadline;
use super::listeners::Listeners;
use super::roster::Roster;
use super::supervisor::Supervisor;

/// Which job a process belongs to. None of it is secret.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Identity {
    /// The same in all ranks.
    pub(super) name: String,
    pub(super) attempt: Attempt,
}

/// How often the launcher has restarted the ranks of one node.
///
/// Each node of torchrun counts for itself, so the counts of two nodes say nothing about each other.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Attempt {
    /// The node's lowest rank.
    pub(super) node: Rank,
    pub(super) restarts: u32,
}

/// One rank's part in a rendezvous.
pub(super) struct Rendezvous<'a> {
    pub(super) root: &'a Root,
    pub(super) credentials: Credentials,
    /// Where the secret came from, if not from the settings.
    pub(super) key_file: Option<PathBuf>,
    pub(super) rank: Rank,
    pub(super) size: u32,
    pub(super) attempt: Attempt,
    pub(super) deadline: Deadline,
    /// Knows when a rank will never come.
    pub(super) supervisor: Option<&'a Supervisor>,
}

impl Rendezvous<'_> {
    /// Gives the roster, and the number of connections that were turned away.
    ///
    /// `listeners` gains the address by which this rank reached another host, if it lacked that.
    pub(super) fn run(&self, listeners: &mut Listeners) -> Result<(Roster, u64), StartupError> {
        let root = self.root;
        if root.role(self.rank) == Role::Client {
            return Ok((client::join(self, listeners)?, 0));
        }
        let mut detail = String::new();
        for &port in root.ports() {
            let mut listener = root.listen(port)?;
            if listener.is_none() {
                match client::ask_port_owner(self, listeners, port)? {
                    PortOwner::Server(roster) => return Ok((roster, 0)),
                    PortOwner::Stranger(refusal) => detail = format!(" ({refusal})"),
                    // The server of an earlier attempt hangs up, and leaves the port to this one.
                    PortOwner::Unknown => listener = root.listen(port)?,
                }
            }
            if let Some(listener) = listener {
                return server::serve(self, listeners, listener);
            }
        }
        Err(root.in_use(self.rank, &detail))
    }

    fn superseded(&self) -> StartupError {
        StartupError::Refused(format!(
            "rank {} is left over from an earlier attempt: its TORCHELASTIC_RESTART_COUNT is {}, and its node \
             has started ranks with a higher one",
            self.rank, self.attempt.restarts
        ))
    }
}

#[cfg(test)]
mod tests;
