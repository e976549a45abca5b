//! The sending end of a bulk lane.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::NUDGE;
use super::ways::{Way, WayPolicy, Ways};
use crate::{Backend, Event, Health, Operation, Region, Socket, Token};

/// Keeps a receiver that never stops sending from holding the thread.
const MAX_NUDGE_READS: usize = 64;

/// A chunk whose memory the lane no longer uses.
pub struct Departed<C> {
    /// What was passed with it.
    pub cookie: C,
    /// How it went, or `None` if the lane broke before all of it had gone.
    pub way: Option<Way>,
}

/// The sending end of a bulk lane whose chunks have headers of `HEADER` bytes.
pub struct BulkSender<C, const HEADER: usize> {
    socket: Arc<dyn Socket>,
    owner: u32,
    ways: Ways,
    current: Option<Current<HEADER>>,
    /// The current chunk, and earlier ones that await the kernel's release. The key is the `detail` of a token.
    chunks: Slab<InFlight<C>>,
    departed: VecDeque<Departed<C>>,
    /// The nudges that have been written since the last chunk.
    trailing_nudges: u64,
    error: Option<io::Error>,
}

struct Current<const HEADER: usize> {
    key: usize,
    header: [u8; HEADER],
    header_sent: usize,
    rest: Region,
    way: Way,
    started: Instant,
    awaiting: Awaiting,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    Room,
    Transfer,
    /// The lane has used its share of locked memory, and an earlier send will give some back.
    Release,
}

struct InFlight<C> {
    departed: Departed<C>,
    releases_due: u32,
    /// The kernel reports "copied" for any send that failed, so that report must then be ignored.
    had_failure: bool,
}

impl<C, const HEADER: usize> BulkSender<C, HEADER> {
    /// An idle lane whose operations carry `owner` in their tokens.
    pub fn new(socket: Arc<dyn Socket>, owner: u32, policy: WayPolicy, first: Way) -> Self {
        let (ways, (chunks, departed)) = (Ways::new(policy, first), Default::default());
        BulkSender { socket, owner, ways, current: None, chunks, departed, trailing_nudges: 0, error: None }
    }

    /// Whether it can start a chunk.
    pub fn is_free(&self) -> bool {
        self.current.is_none() && self.error.is_none()
    }

    /// The way that it would send a payload of this length.
    pub fn way_for(&self, len_bytes: usize, now: Instant) -> Way {
        self.ways.choose(len_bytes, now)
    }

    /// Starts a chunk on a free lane, in the way that `way_for` gives or else by copying.
    ///
    /// # Safety
    /// The payload must stay readable until the cookie comes back from `poll_departed`.
    pub unsafe fn start(
        &mut self,
        backend: &mut dyn Backend,
        header: [u8; HEADER],
        payload: Region,
        cookie: C,
        now: Instant,
    ) {
        assert!(self.is_free(), "one chunk at a time");
        assert_ne!(header.first(), Some(&NUDGE), "no header starts as a nudge does");
        self.trailing_nudges = 0;
        let departed = Departed { cookie, way: None };
        let key = self.chunks.insert(InFlight { departed, releases_due: 0, had_failure: false });
        let way = self.way_for(payload.len(), now);
        self.ways.handle_start();
        let awaiting = Awaiting::Room;
        self.current =
            Some(Current { key, header, header_sent: 0, rest: payload, way, started: now, awaiting });
        self.advance(backend);
    }

    /// Handles a completion whose token has this lane as its owner.
    pub fn handle(&mut self, backend: &mut dyn Backend, token: Token, event: Event) {
        let key = token.detail as usize;
        match event {
            Event::Done { result, release_follows } => {
                let holds_memory = self.chunks.len() > 1 || self.chunks[key].releases_due > 0;
                self.chunks[key].releases_due += u32::from(release_follows);
                self.chunks[key].had_failure |= result.is_err();
                self.handle_done(backend, result, holds_memory);
            }
            Event::Released { copied } => {
                self.chunks[key].releases_due -= 1;
                if copied && !self.chunks[key].had_failure {
                    self.ways.handle_copy_by_kernel();
                }
                // The refused send gets a release too, but only that of an earlier one frees locked memory.
                let is_last = self.chunks.len() == 1 && self.chunks[key].releases_due == 0;
                self.retire(key);
                let unblocks = |current: &Current<HEADER>| {
                    current.awaiting == Awaiting::Release && (current.key != key || is_last)
                };
                if self.current.as_ref().is_some_and(unblocks) {
                    self.advance(backend);
                }
            }
        }
    }

    /// Writes a byte that the receiver skips, if the lane is free and has room.
    pub fn nudge(&mut self) {
        let is_written = self.is_free() && self.socket.write(&[NUDGE], false).is_ok();
        self.trailing_nudges += u64::from(is_written);
    }

    /// Throws away the receiver's nudges, and gives the error that ends them: `WouldBlock` unless the connection has broken.
    pub fn skip_nudges(&self) -> io::Error {
        let mut results = std::iter::repeat_with(|| self.socket.read(&mut [0; 1024])).take(MAX_NUDGE_READS);
        let end =
            results.find(|result| !matches!(result, Ok(1..))).unwrap_or(Err(ErrorKind::WouldBlock.into()));
        end.err().unwrap_or(ErrorKind::UnexpectedEof.into())
    }

    /// The socket's counters, in which nudges do not count as unacknowledged.
    pub fn health(&self) -> Health {
        let health = self.socket.health();
        Health { unacked_bytes: health.unacked_bytes.saturating_sub(self.trailing_nudges), ..health }
    }

    /// The next chunk whose memory is the caller's again.
    pub fn poll_departed(&mut self) -> Option<Departed<C>> {
        self.departed.pop_front()
    }

    /// The lane's socket.
    pub fn socket(&self) -> &(dyn Socket + 'static) {
        &*self.socket
    }

    /// Why the lane broke, if it has.
    pub fn error(&self) -> Option<&io::Error> {
        self.error.as_ref()
    }

    /// Breaks the lane. Completions must still be passed in until `is_drained`.
    pub fn abort(&mut self) {
        self.error.get_or_insert_with(|| ErrorKind::ConnectionAborted.into());
        self.socket.reset();
    }

    /// Whether it holds no chunk, and so has no operation.
    pub fn is_drained(&self) -> bool {
        self.chunks.is_empty() && self.departed.is_empty()
    }

    /// `holds_memory` says whether an earlier send has yet to be released.
    fn handle_done(&mut self, backend: &mut dyn Backend, result: io::Result<usize>, holds_memory: bool) {
        let current = self.current.as_mut().expect("an operation belongs to the current chunk");
        let zero_copy = matches!(current.way, Way::ZeroCopy | Way::Registered);
        match result {
            Ok(sent_bytes) if current.awaiting == Awaiting::Transfer => {
                current.rest = current.rest.after(sent_bytes)
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return self.await_room(backend),
            // The wait for room has failed, which breaks the lane. Copying would need the same wait, and pages that
            // are left in the pipe would be sent by the next call of `lend`.
            Err(error) if current.awaiting == Awaiting::Room => _ = self.error.get_or_insert(error),
            Err(error) if zero_copy && is_lack_of_memory(&error) && holds_memory => {
                self.ways.handle_lack_of_memory(self.chunks.len());
                current.awaiting = Awaiting::Release;
                return;
            }
            Err(error) => self.handle_error(error),
        }
        self.advance(backend);
    }

    /// Whatever stops a faster way, the rest of the chunk can be copied, unless the connection itself has broken.
    fn handle_error(&mut self, error: io::Error) {
        let current = self.current.as_mut().expect("an error belongs to the current chunk");
        if current.way == Way::Copied || current.header_sent < HEADER || is_broken_connection(&error) {
            self.error.get_or_insert(error);
        } else {
            self.ways.handle_refusal(current.way, &error, current.started);
            current.way = Way::Copied;
        }
    }

    /// Works on the current chunk until it has gone, has an operation, or has failed.
    fn advance(&mut self, backend: &mut dyn Backend) {
        while let Some(current) = &mut self.current {
            let (key, socket) = (current.key, self.socket.handle());
            let sent = current.header_sent == HEADER && current.rest.is_empty();
            if sent || self.error.is_some() {
                self.chunks[key].departed.way = sent.then_some(current.way);
                self.current = None;
                return self.retire(key);
            }
            let step = if current.header_sent < HEADER {
                let sent = self.socket.write(&current.header[current.header_sent..], true);
                sent.map(|sent_bytes| current.header_sent += sent_bytes)
            } else if current.way == Way::Lent {
                // SAFETY: `start`'s caller vouches for the payload until its cookie is given back.
                unsafe { self.socket.lend(current.rest) }
                    .map(|sent_bytes| current.rest = current.rest.after(sent_bytes))
            } else if current.way == Way::Copied {
                let operation = Operation::Send(socket, current.rest);
                return self.submit(backend, operation, Awaiting::Transfer);
            } else if self.chunks.len() > self.ways.most_chunks_in_flight() {
                current.awaiting = Awaiting::Release;
                return;
            } else {
                let index = backend.registered_index(current.rest);
                current.way = if index.is_some() { Way::Registered } else { Way::ZeroCopy };
                let part = current.rest.first(current.rest.len().min(self.ways.most_bytes_per_send()));
                let operation = Operation::SendZeroCopy(socket, part, index);
                return self.submit(backend, operation, Awaiting::Transfer);
            };
            match step {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.await_room(backend),
                Err(error) => self.handle_error(error),
            }
        }
    }

    fn await_room(&mut self, backend: &mut dyn Backend) {
        self.submit(backend, Operation::Writable(self.socket.handle()), Awaiting::Room);
    }

    fn submit(&mut self, backend: &mut dyn Backend, operation: Operation, awaiting: Awaiting) {
        let current = self.current.as_mut().expect("operations are for the current chunk");
        current.awaiting = awaiting;
        // SAFETY: the chunk, which keeps the socket and the payload, stays until its last completion.
        unsafe { backend.submit(Token { owner: self.owner, detail: current.key as u32 }, operation) };
    }

    fn retire(&mut self, key: usize) {
        if self.chunks[key].releases_due == 0
            && self.current.as_ref().is_none_or(|current| current.key != key)
        {
            self.departed.push_back(self.chunks.remove(key).departed);
        }
    }
}

fn is_lack_of_memory(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOBUFS))
}

/// A socket reports the cause only once, so trying again by copying would lose it.
fn is_broken_connection(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe
            | ErrorKind::ConnectionAborted
            | ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::HostUnreachable
            | ErrorKind::NetworkDown
            | ErrorKind::NetworkUnreachable
            | ErrorKind::NotConnected
            | ErrorKind::TimedOut
    )
}
