//! A message that a matched probe has taken.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use ringway::raw::{self, ForkGeneration};

use crate::buffer::{Output, copying};
use crate::error::{check_not_forked, exception, invalid};
use crate::export::{Export, release_finished};
use crate::lock;
use crate::object::{Comms, discarding_parts};
use crate::operation::Operation;
use crate::posted::Posted;
use crate::request::Request;
use crate::status::Status;

/// A message that `claim` has taken out of matching, so that no other thread can receive it.
///
/// If it is garbage collected the message is discarded, and its send succeeds.
#[pyclass(frozen, module = "ringway")]
#[derive(Clone)]
pub(crate) struct Message {
    /// Its source, tag and length.
    #[pyo3(get)]
    status: Status,
    claimed: Arc<Claimed>,
    generation: ForkGeneration,
}

struct Claimed(Mutex<Option<(raw::Message, Arc<Comms>)>>);

#[pymethods]
impl Message {
    /// Starts to receive it into `buffer`.
    fn irecv(&self, buffer: &Bound<'_, PyAny>) -> PyResult<Request> {
        check_not_forked(self.generation)?;
        self.post(buffer).inspect_err(|_| release_finished(buffer.py()))
    }

    /// Receives it into `buffer`.
    fn recv<'py>(&self, buffer: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        Bound::new(buffer.py(), self.irecv(buffer)?)?.call_method0("_finish")
    }
}

impl Message {
    pub(crate) fn new(message: raw::Message, comms: Arc<Comms>) -> Message {
        let (status, generation) = (message.status().into(), ForkGeneration::current());
        Message { status, claimed: Arc::new(Claimed(Mutex::new(Some((message, comms))))), generation }
    }

    fn post(&self, buffer: &Bound<'_, PyAny>) -> PyResult<Request> {
        let output = Output::new(Export::writable(buffer)?)?;
        let unreceived = lock(&self.claimed.0).take();
        let (message, comms) = unreceived.ok_or_else(|| invalid("the message has been received already"))?;
        let post = |output| Posted::receive_claimed(message, output);
        let operation =
            copying(buffer.py(), output.0.len_bytes(), || Operation::receive(&comms, output, post));
        operation.map(Request::from).map_err(exception)
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        if let Ok(Some((message, comms))) = self.0.get_mut().map(Option::take) {
            message.discard(discarding_parts(Arc::downgrade(&comms)));
        }
    }
}
