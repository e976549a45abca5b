//! The C interface of Ringway. `include/ringway.h` is generated from these sources, so the documentation of
//! what is exported is written for C, and the order of the modules is that of the header.
//!
//! It is a thin layer on [`ringway::raw`]. Every exported function runs inside [`error::guard`]. Those that are
//! `unsafe` rely on the header's rules for pointers. Handles are always checked.

#![expect(non_camel_case_types, reason = "exported types have their C names")]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("the C interface needs a 64-bit target: sizes and handles are as wide as pointers");

mod error;

mod config;

mod job;

mod comm;

mod transfer;

mod probe;

mod request;

mod wait;

mod queue;

mod collective;

mod memory;

mod arguments;
mod handles;
mod request_handles;
