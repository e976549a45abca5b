//! A connection during its handshake: write one short message, then read one.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::Rank;
use ringway_protocol::handshake::{Answering, Dialing};
use ringway_transport::{Operation, Route, Socket};

pub(super) struct Handshake {
    pub(super) socket: Arc<dyn Socket>,
    pub(super) side: Side,
    unsent: Vec<u8>,
    received: Vec<u8>,
    expected_bytes: usize,
    /// Some bytes have been written, so the connection was made.
    pub(super) connected: bool,
}

pub(super) enum Side {
    Dialing {
        dial: usize,
        route: Route,
        dialing: Box<Dialing>,
    },
    Answering {
        /// By the connector's clock.
        since: Duration,
        awaited: Awaited,
    },
    /// Given up, and waiting only for its poll to end.
    Dropped,
}

/// What an accepted connection is waiting for.
pub(super) enum Awaited {
    Hello,
    Proof(Box<Answering>),
    /// Its verdict to be written, to become a bulk lane from this rank.
    Welcome(Rank),
    /// Its last message to be written: a refusal, or the answer to a probe.
    LastWrite,
}

pub(super) enum Step {
    Wait(Operation),
    Message(Vec<u8>),
    Broken(io::Error),
}

impl Handshake {
    pub(super) fn new(socket: Arc<dyn Socket>, side: Side, first: &[u8], expected_bytes: usize) -> Handshake {
        Handshake {
            socket,
            side,
            unsent: first.to_vec(),
            received: Vec::new(),
            expected_bytes,
            connected: false,
        }
    }

    pub(super) fn reply(&mut self, message: &[u8], expected_bytes: usize) {
        (self.unsent, self.expected_bytes) = (message.to_vec(), expected_bytes);
    }

    /// Never reads past the expected message, since frames may follow it.
    pub(super) fn exchange(&mut self) -> Step {
        loop {
            let (result, operation) = if !self.unsent.is_empty() {
                (self.write(), Operation::Writable(self.socket.handle()))
            } else if self.received.len() < self.expected_bytes {
                (self.read(), Operation::Readable(self.socket.handle()))
            } else {
                return Step::Message(std::mem::take(&mut self.received));
            };
            match result {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Step::Wait(operation),
                Err(error) => return Step::Broken(error),
            }
        }
    }

    fn write(&mut self) -> io::Result<()> {
        if !self.connected && matches!(self.side, Side::Dialing { .. }) {
            self.socket.check_connected()?;
        }
        self.unsent.drain(..self.socket.write(&self.unsent, false)?);
        self.connected = true;
        Ok(())
    }

    fn read(&mut self) -> io::Result<()> {
        let mut bytes = vec![0; self.expected_bytes - self.received.len()];
        match self.socket.read(&mut bytes)? {
            0 => {
                return Err(io::Error::new(
                    ErrorKind::UnexpectedEof,
                    "the connection ended in the handshake",
                ));
            }
            count => self.received.extend(&bytes[..count]),
        }
        Ok(())
    }
}

/// A message as the array that was expected.
pub(super) fn sized<const N: usize>(message: &[u8]) -> &[u8; N] {
    message.try_into().expect("a message has the length that was expected")
}
