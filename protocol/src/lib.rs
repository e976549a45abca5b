//! Ringway's wire protocol as state machines: events go in, actions come out.
//!
//! This crate does no I/O, reads no clock and holds no user pointer. It serves the `ringway` crate,
//! and its interface may change with any release.

#![forbid(unsafe_code)]

pub mod collective;

pub mod handshake;

/// A process's number in the whole job.
pub type Rank = u32;
