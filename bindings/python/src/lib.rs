//! The extension module under the `ringway` Python package.
//!
//! It is a layer on `ringway::raw`. A Python [`request::Request`] owns an [`operation::Operation`], which is one of the
//! engine's requests. That stays in the engine's table until the application is told its outcome.
//!
//! Progress threads never take the GIL. So nothing that the engine owns or wakes has a Python reference,
//! except an [`export::Export`], whose release is put off until Python next calls in.

mod background;
mod buffer;
mod channel;
mod collective;
mod dlpack;
mod element;
mod engine;
mod error;
mod export;
mod layout;
mod line;
mod mean;
mod membership;
mod memory;
mod message;
mod object;
mod operation;
mod posted;
mod queue;
mod request;
mod status;
mod task;
mod tensor;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[pyo3::pymodule(gil_used = true)]
mod _ringway {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::channel::Channel;
    #[pymodule_export]
    use crate::engine::{Engine, settings};
    #[pymodule_export]
    use crate::message::Message;
    #[pymodule_export]
    use crate::queue::Queue;
    #[pymodule_export]
    use crate::request::{Request, wait_all, wait_any};
    #[pymodule_export]
    use crate::status::Status;
    #[pymodule_export]
    use crate::wait::check_timeout;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const NULL_RANK: usize = ringway::NULL_RANK;

    /// Runs the `ringway` command, and gives its exit code. `command` has the words that start it again.
    #[pyfunction]
    fn command(
        py: Python<'_>,
        words: Vec<OsString>,
        command: Vec<OsString>,
        mpi_folder: std::path::PathBuf,
    ) -> u8 {
        py.detach(|| {
            ringway_cli::main(words, Some(ringway_cli::Package { command, mpi_folder: &mpi_folder }))
        })
    }
}

/// Takes a lock even if a thread has panicked with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
