//! A connection during its handshake. The protocol crate knows the messages, and this moves their bytes.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::Rank;
use ringway_protocol::handshake::{Answerer, Dialer};
use ringway_transport::{Operation, Route, Socket};

use crate::lane::shared::Exchange;

pub(super) struct Handshake {
    pub(super) stream: Stream,
    pub(super) side: Side,
}

pub(super) enum Side {
    Dialing {
        dial: usize,
        route: Route,
        dialer: Box<Dialer>,
    },
    Answering {
        /// By the connector's clock.
        since: Duration,
        answerer: Box<Answerer>,
    },
    /// Both ends are known, and exchange their memory. The dialer's end has its dial and route.
    Sharing {
        peer: Rank,
        dial: Option<(usize, Route)>,
        exchange: Exchange,
    },
    /// Given up, and waiting only for its poll to end.
    Dropped,
}

/// A socket that remembers what to wait for when a call would block.
pub(super) struct Stream {
    socket: Arc<dyn Socket>,
    is_connected: bool,
    was_writing: bool,
}

impl Handshake {
    pub(super) fn new(socket: Arc<dyn Socket>, side: Side) -> Handshake {
        let is_connected = !matches!(side, Side::Dialing { .. });
        Handshake { stream: Stream { socket, is_connected, was_writing: false }, side }
    }
}

impl Stream {
    /// Whether the connection was accepted, or some bytes have been written to it.
    pub(super) fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// The poll that ends when the last call would no longer block.
    pub(super) fn poll(&self) -> Operation {
        let handle = self.socket.handle();
        if self.was_writing { Operation::Writable(handle) } else { Operation::Readable(handle) }
    }

    /// Gives the socket to an exchange, which waits only to read.
    pub(super) fn lend_socket(&mut self) -> Arc<dyn Socket> {
        self.was_writing = false;
        self.socket.clone()
    }

    pub(super) fn into_socket(self) -> Arc<dyn Socket> {
        self.socket
    }
}

impl Read for Stream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.was_writing = false;
        self.socket.read(room)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.was_writing = true;
        if !self.is_connected {
            self.socket.check_connected()?;
        }
        self.socket.write(bytes, false).inspect(|_| self.is_connected = true)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
