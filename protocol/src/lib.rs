//! Ringway's wire protocol as state machines: events go in, actions come out.
//!
//! This crate does no I/O, reads no clock and holds no user pointer. It serves the `ringway` crate,
//! and its interface may change with any release.
//!
//! An [`Endpoint`] is one rank's state. It has four parts, and each calls only those that are listed before it:
//!
//! | module | what it owns |
//! |---|---|
//! | `peers` | One entry for each rank: the lane's state, the sends to it, and the transfers from it. |
//! | `budget` | The memory for unexpected messages, which peers are granted as credit. |
//! | `matcher` | Posted receives and probes, unexpected and claimed messages, seek, and communicators. |
//! | `membership` | Ranks that connect, close or are lost, and the ring of watches. |
//!
//! The one call in the other direction lets a grant of credit ride with a departing message.

#![forbid(unsafe_code)]

mod action;
mod budget;
mod chains;
mod class;
mod endpoint;
mod envelope;
mod frame;
mod matcher;
mod membership;
mod peers;
mod reach;
mod recent_map;

pub mod collective;

pub mod handshake;

pub use action::{Action, Failure, LaneLimits, Matching, Sink, Turn, Violation};
pub use class::Class;
pub use endpoint::{Endpoint, Landing, SendProgress, Ticket};
pub use envelope::{Arrival, Context, Descent, Envelope, Pattern, RequestId, Subject, digest};
pub use frame::{CHUNK_HEADER_BYTES, Chunk, Frame, MAX_FRAME_BYTES};
pub use matcher::{ClaimId, Depth, Intent};
pub use membership::{Admission, DialFailure};
pub use peers::{Advice, Contact, ENTRY_BYTES};
pub use reach::{Reach, Stall, TICKS_PER_TIMEOUT, Timeout};
pub use recent_map::RecentMap;

/// A process's number in the whole job.
pub type Rank = u32;

/// Hashing is unseeded, so that a simulation replays exactly. Only ranks that know the job's secret choose keys.
pub type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
/// A set that is hashed as a [`Map`] is.
pub type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
