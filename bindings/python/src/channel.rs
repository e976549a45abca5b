//! A communicator's calls, with their arguments checked. `ringway.Comm` is the documented face of it.

use std::sync::Arc;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use ringway::raw::{Comm, SendMode};
use ringway::{Error, NULL_RANK, Source, Tag};

use crate::buffer::{Input, Output, copying};
use crate::collective;
use crate::error::{exception, invalid};
use crate::export::{Export, release_finished};
use crate::line::{Gives, Key, Lines};
use crate::message::Message;
use crate::object::{Comms, MAX_PARTS};
use crate::operation::{Kind, Operation};
use crate::posted::Posted;
use crate::request::Request;
use crate::status::Status;

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "ringway._ringway")]
pub(crate) struct Channel {
    comms: Arc<Comms>,
    lines: Lines,
}

#[pymethods]
impl Channel {
    #[classattr]
    const MAX_PARTS: usize = MAX_PARTS;

    #[getter]
    fn rank(&self) -> usize {
        self.comms.user.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.comms.user.size()
    }

    fn isend(
        &self,
        buffer: &Object<'_>,
        dest: &Object<'_>,
        tag: &Object<'_>,
        synchronous: bool,
    ) -> PyResult<Request> {
        let (py, dest, tag) = (buffer.py(), self.peer("dest", dest)?, whole_number("tag", tag)?);
        let mode = if synchronous { SendMode::Synchronous } else { SendMode::Standard };
        self.send(py, Input::new(py, Export::new(buffer)?)?, dest, tag, mode)
    }

    fn irecv(&self, buffer: &Object<'_>, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let pattern = self.pattern(source, tag)?;
        self.receive_into(buffer.py(), Export::writable(buffer)?, pattern)
    }

    /// Gives the send and the receive. If any argument is wrong, it starts neither.
    fn isendrecv(
        &self,
        outgoing: &Object<'_>,
        dest: &Object<'_>,
        send_tag: &Object<'_>,
        incoming: &Object<'_>,
        source: &Object<'_>,
        recv_tag: &Object<'_>,
    ) -> PyResult<(Request, Request)> {
        let py = outgoing.py();
        let (dest, tag) = (self.peer("dest", dest)?, whole_number("tag", send_tag)?);
        let (pattern, incoming) = (self.pattern(source, recv_tag)?, Export::writable(incoming)?);
        let input = Input::apart_from(py, Export::new(outgoing)?, &incoming)?;
        let receive = self.receive_into(py, incoming, pattern)?;
        Ok((self.send(py, input, dest, tag, SendMode::Standard)?, receive))
    }

    fn irecv_bytes(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let posted = Posted::receive_head(self.comms()?, source, tag).map_err(exception)?;
        Ok(self.line_up(
            (Gives::Bytes, source, tag),
            Operation::receiving_bytes(&self.comms, posted, waits),
            waits,
        ))
    }

    /// Unless the caller `waits` at once, parts that could change meanwhile are copied.
    fn isend_pickle(
        &self,
        inline: &[u8],
        parts: Vec<Object<'_>>,
        dest: &Object<'_>,
        tag: &Object<'_>,
        waits: bool,
    ) -> PyResult<Request> {
        let (py, comms) = (dest.py(), self.comms()?);
        let (dest, tag) = (self.peer("dest", dest)?, whole_number("tag", tag)?);
        let input = |part: &Object<'_>| match Export::new(part)? {
            buffer if waits || part.is_exact_instance_of::<PyBytes>() => Input::new(py, buffer),
            buffer => Input::copy(py, &buffer),
        };
        let parts = parts.iter().map(input).collect::<PyResult<Vec<_>>>()?;
        release_finished(py);
        let len_bytes = parts.iter().map(Input::len_bytes).sum();
        copying(py, len_bytes, || comms.send_object(dest, tag, inline, parts))
            .map(Request::from)
            .map_err(exception)
    }

    fn irecv_pickle(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let operation = self.comms()?.receive_object(source, tag).map_err(exception)?;
        Ok(self.line_up((Gives::Object, source, tag), operation, waits))
    }

    fn iprobe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(Operation::new(Posted::probe(self.comm()?, source, tag).map_err(exception)?, Kind::Plain).into())
    }

    fn try_probe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Option<Status>> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(self.comm()?.try_probe(source, tag).map_err(exception)?.map(Status::from))
    }

    fn iclaim(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let posted = Posted::claim(self.comm()?, source, tag).map_err(exception)?;
        Ok(self.line_up(
            (Gives::Message, source, tag),
            Operation::new(posted, Kind::Claim(self.comms.clone())),
            waits,
        ))
    }

    fn try_claim(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Option<Message>> {
        let (py, comm, (source, tag)) = (source.py(), self.comm()?, self.pattern(source, tag)?);
        let message = py.detach(|| comm.try_claim(source, tag)).map_err(exception)?;
        Ok(message.map(|message| Message::new(message, self.comms.clone())))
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

    /// Takes the place of a collective that the caller has refused itself.
    fn refuse_collective(&self) {
        self.comm().into_iter().for_each(|comm| comm.refuse_collective());
    }

    fn dup(&self) -> PyResult<Channel> {
        Channel::new(self.comm()?.dup().map_err(exception)?)
    }

    fn subgroup(&self, ranks: &Object<'_>) -> PyResult<Channel> {
        // One too many is enough for the engine to find a rank that is listed twice.
        let ranks = ranks.try_iter()?.take(self.size() + 1).map(|rank| self.member("rank", &rank?));
        Channel::new(self.comm()?.subgroup(&ranks.collect::<PyResult<Vec<_>>>()?, 0).map_err(exception)?)
    }

    fn stats_json(&self) -> PyResult<String> {
        Ok(ringway::Comm::from(self.comm()?.clone()).stats().to_json())
    }
}

impl Channel {
    pub(crate) fn new(comm: Comm) -> PyResult<Channel> {
        Comms::new(comm).map(Channel::from).map_err(exception)
    }

    pub(crate) fn comm(&self) -> PyResult<&Comm> {
        Ok(&self.comms()?.user)
    }

    /// A rank of this communicator.
    pub(crate) fn member(&self, name: &str, rank: &Object<'_>) -> PyResult<usize> {
        let last = self.size() - 1;
        bounded(name, rank, last as u64, || format!("this communicator has ranks 0 to {last}"))
            .map(|rank| rank as usize)
    }

    /// `None` stands for any.
    fn pattern(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<(Source, Tag)> {
        Ok((
            if source.is_none() { Source::Any } else { Source::Rank(self.peer("source", source)?) },
            if tag.is_none() { Tag::Any } else { Tag::Is(whole_number("tag", tag)?) },
        ))
    }

    /// A member, or the null rank.
    fn peer(&self, name: &str, rank: &Object<'_>) -> PyResult<usize> {
        self.member(name, rank).or_else(|error| match rank.extract() {
            Ok(NULL_RANK) => Ok(NULL_RANK),
            _ => Err(error),
        })
    }

    fn comms(&self) -> PyResult<&Arc<Comms>> {
        if self.comms.user.requests().is_forked() { Err(exception(Error::Forked)) } else { Ok(&self.comms) }
    }

    /// The request of a receive that passes its message on if it is dropped. If the caller `waits` at once, it cannot
    /// be the replacement of another request, and needs no place in a line.
    fn line_up(&self, key: Key, operation: Operation, waits: bool) -> Request {
        if waits {
            operation.into()
        } else {
            Request::in_line(self.comms.user.requests(), self.lines.join(key, operation))
        }
    }

    fn send(&self, py: Python<'_>, input: Input, dest: usize, tag: u64, mode: SendMode) -> PyResult<Request> {
        let comm = self.comm()?;
        let posted = copying(py, input.len_bytes(), || Posted::send(comm, dest, tag, input, mode));
        Ok(Operation::new(posted.map_err(exception)?, Kind::Plain).into())
    }

    fn receive_into(
        &self,
        py: Python<'_>,
        buffer: Export,
        (source, tag): (Source, Tag),
    ) -> PyResult<Request> {
        let (comms, output) = (self.comms()?, Output::new(buffer)?);
        let post = |output| Posted::receive(&comms.user, source, tag, output);
        let operation = copying(py, output.0.len_bytes(), || Operation::receive(comms, output, post));
        operation.map(Request::from).map_err(exception)
    }
}

impl From<Arc<Comms>> for Channel {
    fn from(comms: Arc<Comms>) -> Channel {
        Channel { comms, lines: Lines::default() }
    }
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
