//! A communicator's calls, with their arguments checked. `ringway.Comm` is the documented face of it.

use std::sync::Arc;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use ringway::{Comm, NULL_RANK, Source, Tag};

use crate::buffer::{Input, Output, copying};
use crate::collective;
use crate::error::{Failure, invalid};
use crate::export::{Export, release_finished};
use crate::flight::Flight;
use crate::fork::Birthplace;
use crate::line::{Kind, Lines};
use crate::message::{Claimed, Message};
use crate::object::{Comms, MAX_PARTS, Receiving};
use crate::operation::Single;
use crate::receive::{Claiming, IntoBuffer, IntoBytes};
use crate::request::{Request, Status, WhenDropped};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "ringway._ringway")]
pub(crate) struct Channel {
    comms: Arc<Comms>,
    lines: Lines,
    birthplace: Birthplace,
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
        let (comm, input) = (self.comm()?, Input::new(py, Export::new(buffer)?)?);
        let send = if synchronous { Comm::issend } else { Comm::isend };
        Ok(copying(py, input.len_bytes(), || Request::new(Single::new(send(comm, dest, tag, input)))))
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
        let (py, comm) = (outgoing.py(), self.comm()?);
        let (dest, tag) = (self.peer("dest", dest)?, whole_number("tag", send_tag)?);
        let (pattern, incoming) = (self.pattern(source, recv_tag)?, Export::writable(incoming)?);
        let input = Input::apart_from(py, Export::new(outgoing)?, &incoming)?;
        let receive = self.receive_into(py, incoming, pattern)?;
        let send = copying(py, input.len_bytes(), || Request::new(Single::new(comm.isend(dest, tag, input))));
        Ok((send, receive))
    }

    fn irecv_bytes(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let flight = Flight::new(IntoBytes::new(&self.comms, self.comm()?.irecv_vec(source, tag)));
        Ok(self.unseen((Kind::Bytes, source, tag), flight, waits))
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
        Ok(copying(py, len_bytes, || comms.send_object(dest, tag, inline, parts)))
    }

    /// Unless the caller `waits` at once, the parts are received in the background.
    fn irecv_pickle(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let flight = Flight::new(Receiving::start(self.comms()?, source, tag));
        if !waits {
            flight.poll();
        }
        Ok(self.unseen((Kind::Object, source, tag), flight, waits))
    }

    fn iprobe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(Request::new(Single::new(self.comm()?.iprobe(source, tag))))
    }

    fn try_probe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Option<Status>> {
        let (source, tag) = self.pattern(source, tag)?;
        Ok(self.comm()?.try_probe(source, tag).map_err(Failure::from)?.map(Status::from))
    }

    fn iclaim(&self, source: &Object<'_>, tag: &Object<'_>, waits: bool) -> PyResult<Request> {
        let (source, tag) = self.pattern(source, tag)?;
        let flight = Flight::new(Claiming::new(&self.comms, self.comm()?.iclaim(source, tag)));
        Ok(self.unseen((Kind::Claim, source, tag), flight, waits))
    }

    fn try_claim(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Option<Message>> {
        let (py, comm, (source, tag)) = (source.py(), self.comm()?, self.pattern(source, tag)?);
        let message = py.detach(|| comm.try_claim(source, tag)).map_err(Failure::from)?;
        Ok(message.map(|message| Message::new(Claimed::new(message, &self.comms))))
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
        Channel::new(self.comm()?.dup().map_err(Failure::from)?)
    }

    fn stats_json(&self) -> PyResult<String> {
        Ok(self.comm()?.stats().to_json())
    }
}

impl Channel {
    pub(crate) fn new(comm: Comm) -> PyResult<Channel> {
        Ok(Channel::from(Comms::new(comm).map_err(Failure::from)?))
    }

    pub(crate) fn comm(&self) -> PyResult<&Comm> {
        Ok(&self.comms()?.user)
    }

    /// A rank of this communicator. The engine would refuse a wrong one too, but not until the wait.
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
        self.birthplace.check()?;
        Ok(&self.comms)
    }

    /// The request of a receive whose message the caller cannot see. One that `waits` at once replaces no other.
    fn unseen(&self, key: (Kind, Source, Tag), flight: Arc<Flight>, waits: bool) -> Request {
        if waits {
            Request::of(flight, WhenDropped::PassOn)
        } else {
            Request::in_line(self.lines.join(key, flight))
        }
    }

    fn receive_into(
        &self,
        py: Python<'_>,
        buffer: Export,
        (source, tag): (Source, Tag),
    ) -> PyResult<Request> {
        let (comms, (output, write_back)) = (self.comms()?, Output::new(buffer)?);
        Ok(copying(py, output.len_bytes(), || {
            let receive = IntoBuffer::new(comms, comms.user.irecv(source, tag, output));
            Request::filling(receive, write_back, WhenDropped::Cancel)
        }))
    }
}

impl From<Arc<Comms>> for Channel {
    fn from(comms: Arc<Comms>) -> Channel {
        Channel { comms, lines: Lines::default(), birthplace: Birthplace::here() }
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
