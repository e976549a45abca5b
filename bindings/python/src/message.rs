//! A message that a matched probe has taken.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;

use crate::buffer::{Output, copying};
use crate::error::invalid;
use crate::export::Export;
use crate::flight::lock;
use crate::fork::Birthplace;
use crate::object::Comms;
use crate::receive::IntoBuffer;
use crate::request::{Request, Status, WhenDropped};

/// A message that `claim` has taken out of matching, so that no other thread can receive it.
///
/// If it is garbage collected the message is discarded, and its send succeeds.
#[pyclass(frozen, module = "ringway")]
pub(crate) struct Message {
    claimed: Arc<Claimed>,
    birthplace: Birthplace,
}

/// A claim, in a form that any thread may make and drop.
pub(crate) struct Claimed {
    status: Status,
    unreceived: Mutex<Option<(ringway::Message, Arc<Comms>)>>,
}

#[pymethods]
impl Message {
    /// Its source, tag and length.
    #[getter]
    fn status(&self) -> Status {
        self.claimed.status
    }

    /// Starts to receive it into `buffer`.
    fn irecv(&self, buffer: &Bound<'_, PyAny>) -> PyResult<Request> {
        self.birthplace.check()?;
        let (output, write_back) = Output::new(Export::writable(buffer)?)?;
        let unreceived = lock(&self.claimed.unreceived).take();
        let (message, comms) = unreceived.ok_or_else(|| invalid("the message has been received already"))?;
        Ok(copying(buffer.py(), output.len_bytes(), || {
            Request::filling(IntoBuffer::new(&comms, message.irecv(output)), write_back, WhenDropped::CarryOn)
        }))
    }

    /// Receives it into `buffer`.
    fn recv<'py>(&self, buffer: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        Bound::new(buffer.py(), self.irecv(buffer)?)?.call_method0("_finish")
    }
}

impl Message {
    pub(crate) fn new(claimed: Arc<Claimed>) -> Message {
        Message { claimed, birthplace: Birthplace::here() }
    }
}

impl Claimed {
    pub(crate) fn new(message: ringway::Message, comms: &Arc<Comms>) -> Arc<Claimed> {
        let status = message.status().into();
        Arc::new(Claimed { status, unreceived: Mutex::new(Some((message, comms.clone()))) })
    }
}
