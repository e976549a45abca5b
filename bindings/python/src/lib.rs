//! The extension module under the `ringway` Python package.
//!
//! Progress threads never take the GIL. So nothing that the engine owns or wakes holds a Python reference,
//! except a [`export::Export`], whose release is put off until Python next calls in.

mod bell;
mod buffer;
mod channel;
mod collective;
mod element;
mod engine;
mod errand;
mod error;
mod export;
mod flight;
mod fork;
mod layout;
mod line;
mod mailbox;
mod membership;
mod memory;
mod message;
mod object;
mod operation;
mod receive;
mod request;
mod write_back;

#[pyo3::pymodule(gil_used = true)]
mod _ringway {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::bell::check_timeout;
    #[pymodule_export]
    use crate::channel::Channel;
    #[pymodule_export]
    use crate::engine::{Engine, settings};
    #[pymodule_export]
    use crate::mailbox::Mailbox;
    #[pymodule_export]
    use crate::message::Message;
    #[pymodule_export]
    use crate::request::{Request, Status, wait_all, wait_any};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const NULL_RANK: usize = ringway::NULL_RANK;

    /// Runs the `ringway` command, and gives its exit code.
    #[pyfunction]
    fn command(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| ringway_cli::main(words))
    }
}
