//! From the engine's errors to the exceptions in `ringway._errors`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringway::Error;
use ringway::raw::ForkGeneration;

/// Why a call failed. Unlike an exception, it can be made and dropped on any thread.
#[derive(Clone)]
pub(crate) enum Failure {
    Engine(Error),
    /// `recv_object` met a message that `send_object` did not make.
    NotAnObject(ringway::Status),
    /// Another receive met a large object.
    LargeObject(ringway::Status),
}

/// An `InvalidArgument` exception.
pub(crate) fn invalid(message: impl Into<String>) -> PyErr {
    exception(Error::InvalidArgument(message.into()))
}

pub(crate) fn exception(error: Error) -> PyErr {
    Failure::from(error).into()
}

/// Raises `Forked` in a child of the process that `generation` was made in.
pub(crate) fn check_not_forked(generation: ForkGeneration) -> PyResult<()> {
    if generation.is_forked() { Err(exception(Error::Forked)) } else { Ok(()) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Engine(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        Python::attach(|py| {
            let made = match &failure {
                Failure::Engine(error) => instance(py, error),
                Failure::NotAnObject(ringway::Status { source, tag, bytes, .. }) => {
                    let message = format!(
                        "the message from rank {source} with tag {tag} ({bytes} bytes) was not sent by \
                         send_object, and has been discarded"
                    );
                    class(py, "Error").and_then(|class| class.call1((message,)))
                }
                Failure::LargeObject(ringway::Status { source, tag, .. }) => {
                    let message = format!(
                        "the message from rank {source} with tag {tag} is a large object, which only recv_object \
                         can receive, and has been discarded"
                    );
                    class(py, "Error").and_then(|class| class.call1((message,)))
                }
            };
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}

fn instance<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let fields = PyDict::new(py);
    let about = |rank: &usize, name| fields.set_item("rank", rank).map(|()| name);
    let mut message = error.to_string();
    let name = match error {
        Error::Config(_) => "ConfigError",
        Error::Startup(_) => "StartupError",
        Error::InvalidArgument(_) => "InvalidArgument",
        Error::PeerLost { rank, .. } => about(rank, "PeerLost")?,
        Error::PeerClosed { rank, .. } | Error::Discarded { rank, .. } => about(rank, "PeerClosed")?,
        Error::NoConnection { rank, .. } => about(rank, "NoConnection")?,
        Error::NoPeers => "NoPeers",
        Error::Truncated { rank, tag, length, capacity, .. } => {
            // The engine's text goes on to advise on Rust's `Vec`.
            message = format!(
                "the message from rank {rank} with tag {tag} has {length} bytes, but the buffer has {capacity}"
            );
            fields.set_item("tag", tag)?;
            fields.set_item("length", length)?;
            about(rank, "Truncated")?
        }
        Error::Mismatch(_) => "Mismatch",
        Error::Cancelled => "Cancelled",
        Error::Closed => "Closed",
        Error::Forked => "Forked",
        Error::Undelivered { count, messages, unconfirmed, .. } => {
            let describe = |lost: &ringway::UndeliveredMessage| {
                class(py, "UndeliveredMessage")?.call1((
                    lost.dest,
                    lost.tag,
                    lost.bytes,
                    instance(py, &lost.error)?,
                ))
            };
            fields.set_item("count", count)?;
            fields.set_item("messages", messages.iter().map(describe).collect::<PyResult<Vec<_>>>()?)?;
            fields.set_item("unconfirmed", unconfirmed)?;
            "Undelivered"
        }
        _ => "Error",
    };
    let exception = class(py, name)?.call1((message,))?;
    exception.getattr("__dict__")?.call_method1("update", (fields,))?;
    Ok(exception)
}

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("ringway._errors")?.getattr(name)
}
