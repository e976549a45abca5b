//! Receives of plain messages, into the caller's buffer or into new memory.

use std::sync::Arc;

use ringway::Completed;

use crate::buffer::Output;
use crate::memory::Memory;
use crate::message::Claimed;
use crate::object::{Comms, HEADER_BYTES, Refusal};
use crate::operation::{Ending, Operation, Pace, Step, Yield};

/// A receive that fails if it meets a large object.
pub(crate) struct Receive<B> {
    comms: Arc<Comms>,
    step: Step<B>,
    refusal: Option<Refusal>,
}

/// Where a receive puts its message.
pub(crate) trait Destination: Send {
    fn header(&self, len_bytes: u64) -> Option<[u8; HEADER_BYTES]>;
    fn into_yield(self, comms: &Arc<Comms>) -> Yield;
}

impl<B> Receive<B> {
    pub(crate) fn new(comms: &Arc<Comms>, request: ringway::Request<B>) -> Receive<B> {
        Receive { comms: comms.clone(), step: Step::new(request), refusal: None }
    }
}

impl<B: Destination> Operation for Receive<B> {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        if self.refusal.is_none() {
            let Completed { buffer, status, .. } = match self.step.advance(pace)? {
                Ok(done) => done,
                Err(error) => return Some(Err(error.into())),
            };
            self.refusal =
                buffer.header(status.bytes).and_then(|header| Refusal::of(&self.comms, header, status));
            if self.refusal.is_none() {
                return Some(Ok((status.into(), buffer.into_yield(&self.comms))));
            }
        }
        self.refusal.as_mut()?.advance(pace).map(Err)
    }

    fn cancel(&mut self) {
        self.step.cancel();
    }

    fn acknowledge(&mut self) {
        self.step.acknowledge();
    }
}

impl Destination for Output {
    fn header(&self, len_bytes: u64) -> Option<[u8; HEADER_BYTES]> {
        self.first_bytes(len_bytes)
    }

    fn into_yield(self, _: &Arc<Comms>) -> Yield {
        Yield::Nothing
    }
}

impl Destination for Vec<u8> {
    fn header(&self, _: u64) -> Option<[u8; HEADER_BYTES]> {
        self.first_chunk().copied()
    }

    fn into_yield(self, _: &Arc<Comms>) -> Yield {
        Yield::Bytes(Memory::new(self, 0))
    }
}

impl Destination for Option<ringway::Message> {
    fn header(&self, _: u64) -> Option<[u8; HEADER_BYTES]> {
        None
    }

    fn into_yield(self, comms: &Arc<Comms>) -> Yield {
        Yield::Message(Claimed::new(self.expect("a claim that succeeds has a message"), comms))
    }
}
