//! A communicator's calls, with their arguments checked. `ringway.Comm` is the documented face of it.

use std::sync::{Arc, Mutex, OnceLock};

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringway::{Comm, Source, Tag};

use crate::buffer::{Export, Output};
use crate::collective;
use crate::error::{Failure, invalid};
use crate::flight::lock;
use crate::fork::Birthplace;
use crate::memory::Memory;
use crate::object::{MAX_PARTS, Receiving, Sending};
use crate::operation::{Single, Yield};
use crate::request::{Request, Status, WhenDropped};

/// Posting may copy the buffer, as in a send to oneself. Up to this size that is quicker than getting the GIL
/// back from another thread.
const POST_UNDER_GIL_BYTES: usize = 1 << 20;

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "ringway._ringway")]
pub(crate) struct Channel {
    comm: Comm,
    /// Carries the large parts of objects.
    companion: OnceLock<ringway::Result<Comm>>,
    birthplace: Birthplace,
}

/// A message that `claim` has taken out of matching, so that no other thread can receive it.
///
/// If it is garbage collected the message is discarded, and its send succeeds.
#[pyclass(frozen, module = "ringway")]
pub(crate) struct Message {
    /// Its source, tag and length.
    #[pyo3(get)]
    status: Status,
    unreceived: Arc<Mutex<Option<ringway::Message>>>,
    birthplace: Birthplace,
}

#[pymethods]
impl Channel {
    #[classattr]
    const MAX_PARTS: usize = MAX_PARTS;

    #[getter]
    fn rank(&self) -> usize {
        self.comm.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.comm.size()
    }

    fn isend(
        &self,
        buffer: &Object<'_>,
        dest: &Object<'_>,
        tag: &Object<'_>,
        synchronous: bool,
    ) -> PyResult<Request> {
        let (dest, tag) = (self.member("dest", dest)?, whole_number("tag", tag)?);
        let (comm, export) = (self.comm()?, Export::new(buffer)?);
        let send = if synchronous { Comm::issend } else { Comm::isend };
        Ok(post(buffer.py(), export.len_bytes(), || Request::new(Single::new(send(comm, dest, tag, export)))))
    }

    fn irecv(&self, buffer: &Object<'_>, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let (comm, (source, tag), output) = (self.comm()?, self.pattern(source, tag)?, Output::new(buffer)?);
        Ok(post(buffer.py(), output.0.len_bytes(), || {
            Request::new(Single::new(comm.irecv(source, tag, output)))
        }))
    }

    /// Raises what `isend` would, and sends nothing.
    fn check_send(&self, buffer: &Object<'_>, dest: &Object<'_>, tag: &Object<'_>) -> PyResult<()> {
        self.member("dest", dest).and(whole_number("tag", tag)).and(Export::new(buffer).map(drop))
    }

    fn irecv_bytes(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let request = self.comm()?.irecv_vec::<u8>(source, tag);
        Ok(Request::new(Single::yielding(request, |bytes| Yield::Bytes(Memory::new(bytes, 0)))))
    }

    fn isend_pickle(
        &self,
        inline: &[u8],
        parts: Vec<Object<'_>>,
        dest: &Object<'_>,
        tag: &Object<'_>,
    ) -> PyResult<Request> {
        let (py, comms) = (dest.py(), self.with_companion()?);
        let (dest, tag) = (self.member("dest", dest)?, whole_number("tag", tag)?);
        let parts = parts.iter().map(Export::new).collect::<PyResult<Vec<_>>>()?;
        let len_bytes = parts.iter().map(Export::len_bytes).sum();
        let sending = post(py, len_bytes, || Sending::start(comms, dest, tag, inline, parts));
        Ok(Request::with(sending, WhenDropped::CarryOn))
    }

    /// Unless the caller `waits` at once, the parts are received in the background.
    fn irecv_pickle(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let request =
            Request::with(Receiving::start(self.with_companion()?, source, tag), WhenDropped::Cancel);
        if !waits {
            request.flight()?.poll();
        }
        Ok(request)
    }

    fn iprobe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(Request::new(Single::new(self.comm()?.iprobe(source, tag))))
    }

    fn try_probe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Option<Status>> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(self.comm()?.try_probe(source, tag).map_err(Failure::from)?.map(Status::from))
    }

    fn iclaim(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(Request::new(Single::yielding(self.comm()?.iclaim(source, tag), |message| {
            let message = message.expect("a claim that succeeds has a message");
            Yield::Message(message.status(), Arc::new(Mutex::new(Some(message))))
        })))
    }

    fn try_claim(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Option<Message>> {
        let (py, comm, (source, tag)) = (source.py(), self.comm()?, self.pattern(source, tag)?);
        let message = py.detach(|| comm.try_claim(source, tag)).map_err(Failure::from)?;
        Ok(message
            .map(|message| Message::new(message.status(), Arc::new(Some(message).into()), self.birthplace)))
    }

    #[pyo3(signature = (name, **arguments))]
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        arguments: Option<Bound<'_, PyDict>>,
    ) -> PyResult<Request> {
        let arguments = arguments.unwrap_or_else(|| PyDict::new(py));
        collective::start(self, name, &arguments)
    }

    fn dup(&self) -> PyResult<Channel> {
        Ok(Channel::new(self.comm()?.dup().map_err(Failure::from)?))
    }

    fn stats_json(&self) -> PyResult<String> {
        Ok(self.comm()?.stats().to_json())
    }
}

#[pymethods]
impl Message {
    /// Starts to receive it into `buffer`.
    fn irecv(&self, buffer: &Object<'_>) -> PyResult<Request> {
        self.birthplace.check()?;
        let output = Output::new(buffer)?;
        let message = lock(&self.unreceived).take();
        let message = message.ok_or_else(|| invalid("the message has been received already"))?;
        Ok(post(buffer.py(), output.0.len_bytes(), || Request::new(Single::new(message.irecv(output)))))
    }

    /// Receives it into `buffer`.
    fn recv<'py>(&self, buffer: &Object<'py>) -> PyResult<Object<'py>> {
        Bound::new(buffer.py(), self.irecv(buffer)?)?.call_method0("_finish")
    }
}

impl Message {
    pub(crate) fn new(
        status: ringway::Status,
        unreceived: Arc<Mutex<Option<ringway::Message>>>,
        birthplace: Birthplace,
    ) -> Message {
        Message { status: status.into(), unreceived, birthplace }
    }
}

impl Channel {
    pub(crate) fn new(comm: Comm) -> Channel {
        Channel { comm, companion: OnceLock::new(), birthplace: Birthplace::here() }
    }

    pub(crate) fn comm(&self) -> PyResult<&Comm> {
        self.birthplace.check()?;
        Ok(&self.comm)
    }

    /// A rank of this communicator. The engine would refuse a wrong one too, but not until the wait.
    pub(crate) fn member(&self, name: &str, rank: &Object<'_>) -> PyResult<usize> {
        let last = self.comm.size() - 1;
        bounded(name, rank, last as u64, || format!("this communicator has ranks 0 to {last}"))
            .map(|rank| rank as usize)
    }

    /// `None` stands for any.
    fn pattern(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<(Source, Tag)> {
        Ok((
            if source.is_none() { Source::Any } else { Source::Rank(self.member("source", source)?) },
            if tag.is_none() { Tag::Any } else { Tag::Is(whole_number("tag", tag)?) },
        ))
    }

    fn with_companion(&self) -> PyResult<[&Comm; 2]> {
        let comm = self.comm()?;
        let companion = self.companion.get_or_init(|| comm.companion());
        Ok([comm, companion.as_ref().map_err(|error| Failure::from(error.clone()))?])
    }
}

pub(crate) fn post<T: Send>(py: Python<'_>, len_bytes: usize, post: impl FnOnce() -> T + Send) -> T {
    if len_bytes <= POST_UNDER_GIL_BYTES { post() } else { py.detach(post) }
}

pub(crate) fn whole_number(name: &str, number: &Object<'_>) -> PyResult<u64> {
    bounded(name, number, u64::MAX, || "expected a number from 0 to 2**64 - 1".to_owned())
}

fn bounded(name: &str, number: &Object<'_>, most: u64, advice: impl FnOnce() -> String) -> PyResult<u64> {
    match number.extract::<u64>() {
        Ok(number) if number <= most => Ok(number),
        Err(error) if !error.is_instance_of::<PyOverflowError>(number.py()) => {
            let found = number.get_type().name()?;
            Err(PyTypeError::new_err(format!("{name} must be an integer, not {found}")))
        }
        _ => Err(invalid(format!("{name} = {number}: {}", advice()))),
    }
}
