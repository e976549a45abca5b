//! Taking the payload that follows a frame to where the endpoint wants it, in as many pieces as it comes in.
//!
//! A piece is a [`Region`] and never a slice, since a lane's memory may be writable by its peer.

use ringway_protocol::{Arrival, Landing, Rank};
use ringway_transport::Region;

use crate::core::Port;
use crate::requests::Pin;

pub(crate) struct Payload {
    left_bytes: u64,
    /// Where those bytes go. Empty if they are discarded.
    rest: Region,
    destination: Destination,
}

enum Destination {
    Receive(Pin),
    /// No receive has matched the message yet.
    Buffer(Vec<u8>, Arrival),
    Nowhere,
}

impl Payload {
    /// Takes the first bytes of a frame's payload, and gives a payload for the rest if they were not all.
    ///
    /// # Safety
    /// The bytes must be readable, and no more than the frame declares.
    #[inline(always)]
    pub(crate) unsafe fn begin(
        landing: Landing,
        len_bytes: u64,
        bytes: Region,
        port: &mut Port<'_>,
    ) -> Option<Payload> {
        match landing {
            Landing::Request(receive, message) if bytes.len() as u64 == len_bytes => {
                // SAFETY: the caller vouches for them.
                unsafe { port.handle_matched(receive, message, bytes) };
                None
            }
            _ => {
                let mut payload = Payload::new(landing, len_bytes, port);
                // SAFETY: likewise.
                unsafe { payload.fill(bytes) };
                payload.deliver(port)
            }
        }
    }

    #[inline(always)]
    fn new(landing: Landing, len_bytes: u64, port: &mut Port<'_>) -> Payload {
        let (rest, destination) = match landing {
            Landing::Request(request, message) => {
                let pin = port.parts().requests.pin_matched(request, message);
                (pin.memory().first(len_bytes as usize), Destination::Receive(pin))
            }
            Landing::Buffer(message) => {
                let mut buffer = Vec::with_capacity(len_bytes as usize);
                (Region::new(buffer.as_mut_ptr(), len_bytes as usize), Destination::Buffer(buffer, message))
            }
            Landing::Discard => (Region::EMPTY, Destination::Nowhere),
        };
        Payload { left_bytes: len_bytes, rest, destination }
    }

    /// Where the lane may write the next bytes by itself, with the lock free, for as long as it keeps this payload.
    #[inline]
    pub(crate) fn rest(&self) -> Region {
        self.rest
    }

    /// Whether it goes to a receive's own buffer.
    pub(crate) fn is_for_receive(&self) -> bool {
        matches!(self.destination, Destination::Receive(_))
    }

    pub(crate) fn left_bytes(&self) -> u64 {
        self.left_bytes
    }

    /// # Safety
    /// So many bytes of [`rest`](Self::rest) must have been written.
    #[inline]
    pub(crate) unsafe fn handle_written(&mut self, len_bytes: usize) {
        self.rest = self.rest.after(len_bytes);
        self.left_bytes -= len_bytes as u64;
    }

    /// Takes its share from the start of `bytes`, and returns how long that is.
    ///
    /// # Safety
    /// The bytes must be readable.
    #[inline(always)]
    pub(crate) unsafe fn fill(&mut self, bytes: Region) -> usize {
        let own = bytes.first(self.left_bytes.min(bytes.len() as u64) as usize);
        if !self.rest.is_empty() {
            // SAFETY: the destination keeps `rest`, and the caller vouches for the source.
            unsafe { self.rest.copy_forward(own) };
            self.rest = self.rest.after(own.len());
        }
        self.left_bytes -= own.len() as u64;
        own.len()
    }

    /// Delivers it if it is whole, and otherwise gives it back.
    #[inline(always)]
    pub(crate) fn deliver(self, port: &mut Port<'_>) -> Option<Payload> {
        if self.left_bytes > 0 {
            return Some(self);
        }
        match self.destination {
            Destination::Receive(pin) => port.parts().requests.succeed_pinned(pin),
            Destination::Buffer(mut buffer, message) => {
                // SAFETY: that many bytes were reserved, and all have been written.
                unsafe { buffer.set_len(message.envelope.len_bytes as usize) };
                port.handle_buffered(message, buffer);
            }
            Destination::Nowhere => {}
        }
        None
    }

    /// The lane has ended before the rest came.
    pub(crate) fn abandon(self, peer: Rank, port: &mut Port<'_>) {
        if let Destination::Receive(pin) = self.destination {
            port.handle_cut_short(peer, pin);
        }
    }
}
