//! Ringway's own exchange of addresses, for launchers that offer none.
//!
//! Each rank connects to rank 0, proves that it holds the secret, and hands in its card. Rank 0 replies
//! with the roster once it has them all. The secret itself is never sent.

mod guest;
mod host;
mod message;
mod root;
mod visit;

use std::path::PathBuf;

use ringway_protocol::Rank;
use ringway_protocol::handshake::Credentials;

pub(super) use self::root::Root;
use super::StartupError;
use super::card::Card;
use super::deadline::Deadline;
use super::roster::Roster;

/// One rank's part in a rendezvous.
pub(super) struct Rendezvous<'a> {
    pub(super) root: &'a Root,
    pub(super) credentials: Credentials,
    /// Where the secret came from, if not from the settings.
    pub(super) key_file: Option<PathBuf>,
    pub(super) rank: Rank,
    pub(super) size: u32,
    pub(super) card: Card,
    pub(super) deadline: Deadline,
}

impl Rendezvous<'_> {
    /// Gives the roster, and the number of connections that were turned away.
    pub(super) fn run(&self) -> Result<(Roster, u64), StartupError> {
        if self.rank != 0 {
            return Ok((guest::attend(self)?, 0));
        }
        match self.root.listen()? {
            Some(listener) => host::serve(self, listener),
            None => Err(guest::explain_taken_port(self)),
        }
    }
}

#[cfg(test)]
mod tests;
