//! Tagged messages that move while the application computes.
//!
//! Pinned progress threads drive io_uring, so a transfer that has been posted advances with no further call,
//! and a wait sleeps. Start one process for each rank with any cluster launcher, or with `ringway run`.
//!
//! ```
//! use ringway::{Config, Engine, Source};
//!
//! const FRAME: u64 = 1;
//! let engine = Engine::start(Config::from_env()?)?; // Alone, it is rank 0 of 1.
//! let world = engine.world();
//! let next = (world.rank() + 1) % world.size();
//!
//! let outgoing = world.isend(next, FRAME, vec![1.0f32; 1 << 20]);
//! let incoming = world.irecv(Source::Any, FRAME, vec![0.0f32; 1 << 20]);
//! // Compute here: both transfers advance meanwhile.
//! assert_eq!(incoming.wait()?.buffer[0], 1.0);
//! outgoing.wait()?;
//! engine.close()?;
//! # Ok::<(), ringway::Error>(())
//! ```
//!
//! A [`Request`] owns its buffer while it is in flight, and gives it back however it ends. Borrowed slices
//! work in the blocking calls and in a [`Comm::scope`]. Bindings to other languages use the untyped requests of [`raw`].
//!
//! # Compatibility
//!
//! What these pages show keeps working in later releases, but for the upgrade steps in the changelog. The crates
//! `ringway-protocol` and `ringway-transport` may change with any release, and so may the wording of messages and
//! reports.

mod api;
mod collective;
mod config;
mod core;
pub mod diagnosis;
mod envelope;
mod error;
mod groups;
mod lane;
mod log;
mod parallelism;
mod peers;
mod placement;
mod progress;
pub mod raw;
mod requests;
mod runtime;
#[cfg(test)]
#[cfg_attr(feature = "model-check", expect(dead_code, reason = "loom's locks replace the simulator's"))]
mod simulation;
mod startup;
mod stats;
mod stderr;
mod sync;
mod trace;
mod tuning;
pub mod units;

pub use api::{
    AnyBuffer, Canceller, Comm, Completed, CompletionQueue, Engine, Failed, Message, Outcome, PoolBuffer,
    RecvBuffer, Request, Scope, SendBuffer, Split, wait_all, wait_any, wait_any_timeout,
};
pub use config::{Backend, Config, ConfigError, Origin, Setting, SharedMemory, ZeroCopy};
pub use envelope::{NULL_RANK, Source, Status, Tag};
pub use error::{Error, Result, UndeliveredMessage};
// These three are defined in an internal crate, but are as stable as the rest, with their methods and traits.
#[doc(inline)]
pub use ringway_protocol::collective::{Dtype, ElementType, Op};
pub use startup::StartupError;
pub use stats::{
    LaneKind, PeerState, PeerStats, PendingRequest, RequestKind, Stats, UnexpectedMessages, WaitingFor,
};
#[doc(inline)]
pub use trace::format as trace_format;
