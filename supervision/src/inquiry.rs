//! What `ringway stats` and `ringway top` may ask a rank of their host and user.
//!
//! The caller sends one byte, which is a [`Question`], and gets one line of JSON.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// A rank listens on an abstract Unix socket whose name is this, its process id, a dot and random digits.
pub const SOCKET_PREFIX: &str = "ringway-stats.";

/// What the caller wants.
#[derive(Clone, Copy)]
pub enum Question {
    /// The rank's statistics.
    Stats = 1,
    /// Its job's [`Contacts`].
    Contacts = 2,
}

/// All that is needed to ask every rank of a job for its statistics.
#[derive(Serialize, Deserialize)]
pub struct Contacts {
    /// Credentials that open a connection for statistics, and no other kind.
    pub pass: Vec<u8>,
    /// The rank that has answered.
    pub rank: usize,
    /// One for each rank of the job.
    pub ranks: Vec<Contact>,
}

/// Where one rank is.
#[derive(Serialize, Deserialize)]
pub struct Contact {
    /// What its host calls itself.
    pub host: String,
    /// The addresses to dial, best first, each with the one to dial from if that matters.
    pub routes: Vec<(SocketAddr, Option<IpAddr>)>,
}
