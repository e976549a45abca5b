//! Ringway's wire protocol as state machines: events go in, actions come out.
//!
//! This crate does no I/O, reads no clock and holds no user pointer. It serves the `ringway` crate,
//! and its interface may change with any release.

#![forbid(unsafe_code)]

mod action;
mod backlog;
mod chains;
mod coverage;
mod credit;
mod endpoint;
mod envelope;
mod frame;
mod groups;
mod incoming;
mod ledger;
mod matching;
mod outgoing;
mod peer;
mod reach;
mod seek;
mod unexpected;
mod watch;

pub mod collective;

pub mod handshake;

pub use action::{Action, Failure, LaneLimits, Matching, Sink, Turn, Violation};
pub use credit::{Advice, ENTRY_BYTES};
pub use endpoint::{Admission, ClaimId, Contact, DialFailure, Endpoint, Landing, SendProgress, Ticket};
pub use envelope::{Arrival, Class, Context, Descent, Envelope, Pattern, RequestId, Subject, digest};
pub use frame::{CHUNK_HEADER_BYTES, Chunk, Frame, MAX_FRAME_BYTES};
pub use matching::Intent;
pub use reach::{Reach, Stall, TICKS_PER_TIMEOUT, Timeout};
pub use unexpected::Depth;

/// A process's number in the whole job.
pub type Rank = u32;

/// Hashing is unseeded, so that a simulation replays exactly. Only holders of the secret choose keys.
pub type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
/// A set that is hashed as a [`Map`] is.
pub type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
