//! Untyped requests with ids that can be copied, for language bindings and libraries such as MPI.
//!
//! The typed Rust interface, C and Python are all written on this module. A [`Comm`] posts a request and gives its
//! [`RequestId`]. The engine's [`Requests`] then test it, wait for it, cancel it or let go of it.
//!
//! ```
//! use ringway::raw::SendMode;
//! use std::ptr::{from_mut, from_ref};
//!
//! # let engine = ringway::Engine::start(ringway::Config::default())?;
//! let world = engine.world();
//! let (comm, requests) = (world.as_raw(), world.as_raw().requests());
//! let (text, mut copy) = (*b"hello", [0u8; 5]);
//! // SAFETY: both arrays outlive the wait, and nothing touches them until then.
//! let ids = unsafe {
//!     [
//!         comm.irecv(0.into(), 7.into(), from_mut(&mut copy[..]))?,
//!         comm.isend(0, 7, from_ref(&text[..]), SendMode::Standard)?,
//!     ]
//! };
//! for completion in requests.wait_all(&ids)? {
//!     assert_eq!(completion.result()?.bytes, 5);
//! }
//! assert_eq!(copy, text);
//! # engine.close()?;
//! # Ok::<(), ringway::Error>(())
//! ```
//!
//! # The life of a request
//!
//! A request is *pending* until it has an outcome and the engine has finished with its memory. It is then *done*.
//! It stays in the engine's table, and keeps its communicator alive, until it is *taken* by a wait or a test, or is
//! [detached](Requests::detach). After that its id is *stale*, and gives [`IdError::Stale`]. Once the engine has
//! closed, every request is done but a [custom](Comm::begin_custom) one, and can still be taken.
//!
//! A send that has failed, and that has not been taken, is reported by [`Engine::close`](crate::Engine::close).
//!
//! # Safety
//!
//! Whoever posts a request promises that:
//!
//! 1. Its memory stays valid until the request is done, even if it is cancelled or detached. A send's memory is
//!    initialised, and nothing writes to it. A receive's is writable, and no Rust reference to it exists. Memory
//!    that is [attached](Requests::attach) to the request meets this for as long as it is attached.
//! 2. Its id is given only to the [`Requests`] of the same engine. In another engine the same id may name a request
//!    of the typed interface, whose buffer would then be freed too early.
//!
//! # Threads and forks
//!
//! Any thread may make any call. In a forked child, the handles that it has inherited give [`IdError::Forked`] or
//! [`Error::Forked`](crate::Error::Forked), touch no lock, and can be dropped. [`ForkGeneration`] and
//! [`ForkSafeMutex`] let a binding do the same for its own state.

mod collective;
mod comm;
mod completion;
mod derive;
mod engines;
mod many;
mod message;
mod queue;
mod requests;

#[doc(inline)]
pub use ringway_protocol::collective::Pattern;
#[doc(inline)]
pub use ringway_transport::{ForkGeneration, ForkSafeGuard, ForkSafeMutex};

pub use self::collective::{Collective, Operand};
pub use self::comm::{Comm, SendMode};
pub use self::completion::{Completion, Preview};
pub(crate) use self::many::await_all;
pub use self::many::{take_any, wait_all, wait_any};
pub use self::message::Message;
pub use self::queue::{NotPopped, Queue};
pub use self::requests::{RequestId, Requests};
pub use crate::collective::{Reducer, combine};
pub use crate::requests::{Array, Attachment, IdError, Unread};

#[inline]
fn region(memory: *const [u8]) -> ringway_transport::Region {
    ringway_transport::Region::new(memory.cast::<u8>().cast_mut(), memory.len())
}
