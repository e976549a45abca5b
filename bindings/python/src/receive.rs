//! Receives of plain messages, and claims.
//!
//! A message never vanishes because its request was dropped. It is in the caller's buffer, or else it is
//! [`Unread`] until the application has been told of it, and goes to the next receive if it is dropped before.

use std::sync::Arc;

use ringway::{Comm, Completed};

use crate::buffer::Output;
use crate::error::Failure;
use crate::memory::Memory;
use crate::message::Claimed;
use crate::object::{Comms, LargeObject};
use crate::operation::{Ending, Operation, Pace, Step, Yield};

/// A message in memory that the application has not seen.
pub(crate) struct Unread {
    comm: Comm,
    /// Taken when it is read.
    message: Option<Completed<Vec<u8>>>,
}

/// A receive into the caller's buffer.
pub(crate) struct IntoBuffer {
    comms: Arc<Comms>,
    step: Step<Output>,
}

/// A receive into new memory.
pub(crate) struct IntoBytes {
    comms: Arc<Comms>,
    step: Step<Vec<u8>>,
    /// The message, and what it is the head of if it was not meant for this receive.
    arrived: Option<(Unread, Option<LargeObject>)>,
}

pub(crate) struct Claiming {
    comms: Arc<Comms>,
    step: Step<Option<ringway::Message>>,
    unread: Option<ringway::Message>,
}

impl Unread {
    pub(crate) fn new(comm: &Comm, message: Completed<Vec<u8>>) -> Unread {
        Unread { comm: comm.clone(), message: Some(message) }
    }

    pub(crate) fn read(mut self) -> Vec<u8> {
        self.message.take().expect("only this takes it").buffer
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(message) = self.message.take() {
            self.comm.put_back(message);
        }
    }
}

impl IntoBuffer {
    pub(crate) fn new(comms: &Arc<Comms>, request: ringway::Request<Output>) -> IntoBuffer {
        IntoBuffer { comms: comms.clone(), step: Step::new(request) }
    }
}

impl Operation for IntoBuffer {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        Some(self.step.advance(pace)?.map_err(Failure::from).and_then(
            |Completed { buffer, status, .. }| {
                let header = buffer.first_bytes(status.bytes);
                let Some(object) = LargeObject::behind(header.as_ref(), status) else {
                    return Ok(status.into());
                };
                object.discard(&self.comms);
                Err(Failure::LargeObject(status))
            },
        ))
    }

    fn cancel(&mut self) {
        self.step.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.step.acknowledge();
        Yield::Nothing
    }
}

impl IntoBytes {
    pub(crate) fn new(comms: &Arc<Comms>, request: ringway::Request<Vec<u8>>) -> IntoBytes {
        IntoBytes { comms: comms.clone(), step: Step::new(request), arrived: None }
    }
}

impl Operation for IntoBytes {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        Some(self.step.advance(pace)?.map_err(Failure::from).and_then(|message| {
            let (status, object) =
                (message.status, LargeObject::behind(message.buffer.first_chunk(), message.status));
            let ending = if object.is_some() { Err(Failure::LargeObject(status)) } else { Ok(status.into()) };
            self.arrived = Some((Unread::new(&self.comms.user, message), object));
            ending
        }))
    }

    fn cancel(&mut self) {
        self.step.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.step.acknowledge();
        let Some((message, object)) = self.arrived.take() else { return Yield::Nothing };
        object.into_iter().for_each(|object| object.discard(&self.comms));
        Yield::Bytes(Memory::new(message.read(), 0))
    }
}

impl Claiming {
    pub(crate) fn new(comms: &Arc<Comms>, request: ringway::Request<Option<ringway::Message>>) -> Claiming {
        Claiming { comms: comms.clone(), step: Step::new(request), unread: None }
    }
}

impl Operation for Claiming {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        Some(self.step.advance(pace)?.map_err(Failure::from).map(|claim| {
            self.unread = claim.buffer;
            claim.status.into()
        }))
    }

    fn cancel(&mut self) {
        self.step.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.step.acknowledge();
        self.unread
            .take()
            .map_or(Yield::Nothing, |message| Yield::Message(Claimed::new(message, &self.comms)))
    }
}

impl Drop for Claiming {
    fn drop(&mut self) {
        if let Some(message) = self.unread.take() {
            message.put_back();
        }
    }
}
