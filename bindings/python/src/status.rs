//! `ringway.Status`.

use pyo3::prelude::*;

/// Describes a message that was sent, received or probed.
#[pyclass(frozen, eq, hash, get_all, module = "ringway")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Status {
    /// The sender's rank in the communicator.
    pub(crate) source: usize,
    /// The message's tag.
    pub(crate) tag: u64,
    /// The message's length, which may be less than the buffer's.
    pub(crate) bytes: u64,
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("Status(source={}, tag={}, bytes={})", self.source, self.tag, self.bytes)
    }

    #[new]
    fn new(source: usize, tag: u64, bytes: u64) -> Status {
        Status { source, tag, bytes }
    }

    fn __getnewargs__(&self) -> (usize, u64, u64) {
        (self.source, self.tag, self.bytes)
    }
}

impl From<ringway::Status> for Status {
    fn from(ringway::Status { source, tag, bytes, .. }: ringway::Status) -> Status {
        Status { source, tag, bytes }
    }
}
