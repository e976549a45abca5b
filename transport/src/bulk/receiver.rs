//! The receiving end of a bulk lane. One receive takes the rest of a payload and the next header.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::NUDGE;
use crate::{Backend, Operation, Region, Socket, Token};

/// While a payload is arriving, the thread wakes once for this many bytes and not for every packet.
const WAKE_BYTES: usize = 512 << 10;

/// What one completion brought.
pub struct Reception<C, const HEADER: usize> {
    /// The cookie of a chunk that is now whole.
    pub finished: Option<C>,
    /// The next chunk's header. Call `expect` before `resume`.
    pub header: Option<[u8; HEADER]>,
}

/// The receiving end of a bulk lane whose chunks have headers of `HEADER` bytes.
pub struct BulkReceiver<C, const HEADER: usize> {
    socket: Arc<dyn Socket>,
    /// On the heap, since the kernel writes to it while the lane may move.
    header: Vec<u8>,
    header_received: usize,
    rest: Region,
    cookie: Option<C>,
    wake_bytes: usize,
    socket_state: SocketState,
}

#[derive(Clone, Copy, PartialEq)]
enum SocketState {
    MayHaveMore,
    Emptied,
    /// An older ring said `WouldBlock` instead of waiting, so the next operation is a poll.
    NeedsPoll,
    Polling,
}

impl<C, const HEADER: usize> BulkReceiver<C, HEADER> {
    /// Call `resume` to start it.
    pub fn new(socket: Arc<dyn Socket>) -> Self {
        BulkReceiver {
            socket,
            header: vec![0; HEADER],
            header_received: 0,
            rest: Region::EMPTY,
            cookie: None,
            wake_bytes: 1,
            socket_state: SocketState::MayHaveMore,
        }
    }

    /// Says where the payload after a header goes. It must not be empty.
    ///
    /// # Safety
    /// The payload must stay writable until the cookie comes back.
    pub unsafe fn expect(&mut self, payload: Region, cookie: C) {
        (self.rest, self.cookie) = (payload, Some(cookie));
    }

    /// Submits the next operation, whose token carries `owner`.
    ///
    /// # Safety
    /// The lane must have no operation, and must not be dropped or ended before this one completes.
    pub unsafe fn resume(&mut self, backend: &mut dyn Backend, owner: u32) {
        let wake_bytes = self.rest.len().clamp(1, WAKE_BYTES);
        if std::mem::replace(&mut self.wake_bytes, wake_bytes) != wake_bytes {
            self.socket.set_wake_threshold(wake_bytes);
        }
        let socket = self.socket.handle();
        let operation = if self.socket_state == SocketState::NeedsPoll {
            self.socket_state = SocketState::Polling;
            Operation::Readable(socket)
        } else {
            let wait_first = self.socket_state == SocketState::Emptied;
            Operation::Recv { socket, regions: self.regions(), wait_first }
        };
        // SAFETY: the caller keeps the lane, and so its socket and header, and `expect`'s caller the payload.
        unsafe { backend.submit(Token { owner, detail: 0 }, operation) };
    }

    /// Receives on this thread instead, without waiting. The result goes to `handle`, as an operation's does.
    ///
    /// # Safety
    /// The lane must have no operation.
    pub unsafe fn receive_now(&mut self) -> io::Result<usize> {
        let regions = self.regions();
        // SAFETY: nothing else writes to the header, and `expect`'s caller keeps the payload.
        unsafe { self.socket.recv(&regions) }
    }

    /// Whether the last receive got all that it had room for, so that more is likely to be waiting.
    pub fn has_backlog(&self) -> bool {
        self.socket_state == SocketState::MayHaveMore && self.is_in_payload()
    }

    /// Whether the rest of a payload is still to come.
    pub fn is_in_payload(&self) -> bool {
        !self.rest.is_empty()
    }

    /// Sends a byte that the sender skips, for the acknowledgement that it carries. Returns whether there was room.
    pub fn nudge(&self) -> bool {
        let is_written = self.socket.write(&[NUDGE], false).is_ok();
        // Having sent, the kernel would begin to delay its acknowledgements.
        self.socket.acknowledge();
        is_written
    }

    /// Handles the result of the lane's operation. After an error the lane must be ended.
    pub fn handle(&mut self, result: io::Result<usize>) -> io::Result<Reception<C, HEADER>> {
        let received_bytes = match result {
            Ok(_) if self.socket_state == SocketState::Polling => {
                self.socket_state = SocketState::MayHaveMore;
                0
            }
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(received_bytes) => {
                let filled = received_bytes == self.rest.len() + HEADER - self.header_received;
                self.socket_state = if filled { SocketState::MayHaveMore } else { SocketState::Emptied };
                received_bytes
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.socket_state = SocketState::NeedsPoll;
                0
            }
            Err(error) => return Err(error),
        };
        let payload_bytes = received_bytes.min(self.rest.len());
        self.rest = self.rest.after(payload_bytes);
        self.header_received += received_bytes - payload_bytes;
        self.skip_nudges();
        let header = (self.header_received == HEADER).then(|| {
            self.header_received = 0;
            self.header[..].try_into().expect("it has the header's length")
        });
        Ok(Reception { finished: self.cookie.take_if(|_| self.rest.is_empty()), header })
    }

    /// The lane's socket. Resetting it ends the lane's operation.
    pub fn socket(&self) -> &dyn Socket {
        &*self.socket
    }

    /// Ends a lane that has no operation, and gives back the cookie of a chunk that it did not finish.
    pub fn end(self) -> Option<C> {
        self.socket.reset();
        self.cookie
    }

    fn regions(&mut self) -> [Region; 2] {
        [self.rest, Region::new(self.header.as_mut_ptr(), HEADER).after(self.header_received)]
    }

    fn skip_nudges(&mut self) {
        let nudges = self.header[..self.header_received].iter().take_while(|&&byte| byte == NUDGE).count();
        if nudges > 0 {
            self.header.copy_within(nudges.., 0);
            self.header_received -= nudges;
            self.socket.acknowledge();
        }
    }
}
