//! MPI on `ringway::raw`.
//!
//! This source is built once for each ABI. All that differs is in [`abi`], most of it generated from the table, which also
//! names the function here that each exported call leads to. Those functions take arguments that have been checked as far
//! as their types allow ([`arguments`]), and return an [`errors::Error`] for the error handler.
//!
//! A send or a receive of contiguous data is one of the engine's requests. Anything else is first written down as a
//! [`plan::Plan`], which a blocking call runs, a non-blocking one starts, and a persistent request keeps.
//!
//! The application vouches for its pointers, as in any MPI. They are used only in [`arguments`], [`callbacks`],
//! [`datatype::memory`] and where a [`plan::Step`] is posted.
#![allow(clippy::too_many_arguments, reason = "the calls are MPI's")]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("the ABIs are those of 64-bit little-endian machines");

#[macro_use]
mod errors;

mod abi;
mod arguments;
mod attributes;
mod callbacks;
mod collectives;
mod comm;
mod datatype;
mod environment;
mod exports;
mod groups;
mod handles;
mod info;
mod job;
mod name;
mod operations;
mod p2p;
mod plan;
mod requests;
mod status;
mod topology;
mod watchdog;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Takes a lock even if a thread has panicked with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
