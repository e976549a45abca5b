//! The exported functions, which are generated, and what they all do around the implementation.
#![allow(non_snake_case, unused_unsafe, unused_variables, reason = "the functions are generated")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each rests on the contract of the call, which is MPI's"
)]

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::abi::{COMM_NULL, SUCCESS, Status};
use crate::arguments::FromC;
use crate::attributes::POINTER;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::errors::Result;
use crate::errors::handlers::raise;
use crate::handles::Handle;
use crate::p2p::Mode;
use crate::plan::Form;
use crate::{job, lock};

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

/// For `ringway mpi --check`: the names of the calls that only fail, with spaces between them.
#[unsafe(no_mangle)]
extern "C" fn ringway_mpi_lacking() -> *const c_char {
    LACKING.as_ptr()
}

/// Runs a call whose errors go to the handler of `comm`, and gives its error code.
#[inline(always)]
fn enter(name: &'static str, comm: Handle, call: impl FnOnce() -> Result<()>) -> i32 {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => SUCCESS,
        Ok(Err(error)) => raise(name, comm, error),
        Err(_) => raise(name, comm, error!(ERR_INTERN, "this is a fault in Ringway")),
    }
}

#[cold]
fn lack(name: &'static str, comm: Handle) -> i32 {
    static NAMED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let advice = "`ringway mpi --check PROGRAM` lists all such calls of a program";
    let error = error!(ERR_UNSUPPORTED_OPERATION, "Ringway does not have this call yet; {advice}");
    let code = raise(name, comm, error.clone());
    // A library that has its errors returned seldom shows their text.
    if lock(&NAMED).insert(name) {
        job::say(&format!("{name}: {error}"));
    }
    code
}
