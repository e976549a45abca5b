//! What a progress thread sleeps in: operations go in, completions come out.

mod epoll;
mod registered;
mod uring;

use std::io;
use std::time::Duration;

pub use self::epoll::Epoll;
pub(crate) use self::epoll::epoll_timeout;
pub use self::uring::{RingFeatures, Uring};
use crate::{Handle, Region};

/// A completion-shaped I/O driver, used by one thread.
///
/// Every operation gives one [`Event::Done`]. Its owner must collect that, and any [`Event::Released`] it
/// promises, before dropping the backend, the handle or the memory.
pub trait Backend {
    /// Starts an operation. A handle may have one at a time, and so may a token until its `Done`.
    ///
    /// # Safety
    /// The handle must stay open, and the regions valid, until the operation's last completion.
    unsafe fn submit(&mut self, token: Token, operation: Operation);

    /// Asks for an operation to end early. It still completes, with or without an error.
    fn cancel(&mut self, token: Token);

    /// Appends completions, sleeping up to `timeout` for the first.
    fn wait(&mut self, timeout: Option<Duration>, completions: &mut Vec<Completion>) -> io::Result<()>;

    /// Whether it takes [`Operation::SendZeroCopy`].
    fn has_zero_copy(&self) -> bool;

    /// The registered buffer that holds this region, if it is pool memory and can be registered.
    fn registered_index(&mut self, _region: Region) -> Option<u16> {
        None
    }

    /// Gives back the locked memory of all registered buffers. No send may be using one.
    fn unregister_buffers(&mut self) {}
}

/// Ties a completion to its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    /// Who submitted it. `u32::MAX` is the backend's own.
    pub owner: u32,
    /// Which of the owner's operations it is.
    pub detail: u32,
}

/// Something for a backend to do. Transfers may end short, or with `WouldBlock` on older rings.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Waits until the handle is readable or broken.
    Readable(Handle),
    /// Waits until the handle is writable or broken.
    Writable(Handle),
    /// Receives into the first region, and then the second.
    Recv {
        /// The socket.
        socket: Handle,
        /// Where the bytes go.
        regions: [Region; 2],
        /// Do not try before the socket is readable.
        wait_first: bool,
    },
    /// Sends by copying.
    Send(Handle, Region),
    /// Sends from the region's own pages, which lie in this registered buffer if one is named.
    SendZeroCopy(Handle, Region, Option<u16>),
}

/// One event of an operation.
#[derive(Debug)]
pub struct Completion {
    /// The operation.
    pub token: Token,
    /// What happened.
    pub event: Event,
}

/// What happened to an operation.
#[derive(Debug)]
pub enum Event {
    /// It has ended.
    Done {
        /// The bytes moved, for a transfer.
        result: io::Result<usize>,
        /// The kernel still uses its memory, even after an error, until `Released`.
        release_follows: bool,
    },
    /// The kernel is done with a zero-copy send's memory. These come in any order.
    Released {
        /// It made a copy after all.
        copied: bool,
    },
}

impl Token {
    fn pack(self) -> u64 {
        u64::from(self.owner) << 32 | u64::from(self.detail)
    }

    fn unpack(bits: u64) -> Token {
        Token { owner: (bits >> 32) as u32, detail: bits as u32 }
    }
}
