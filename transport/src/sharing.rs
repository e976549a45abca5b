//! The calls by which processes of one host share memory. Like those of [`Network`](crate::Network), they never wait
//! for a peer, and a simulator can stand in for them.

use std::io;
use std::ops::Range;

use crate::{Handle, Region};

/// The most descriptors that one message carries.
pub const MAX_PASSED: usize = 3;

/// One rank's means of sharing memory. Sockets are those of a [`Route`](crate::Route) that `is_shared`.
pub trait Sharing: Send + Sync {
    /// A file of zeroes that has no name, is allocated in full, and can never shrink.
    fn create(&self, len_bytes: usize) -> io::Result<Box<dyn Descriptor>>;
    /// Maps a part of a file, from the start of a page, with all its pages at once. It refuses a file that is too short or could shrink, so no
    /// access to a mapping ever faults. A forked child does not inherit it.
    fn map(&self, file: Handle, range: Range<u64>, access: Access) -> io::Result<Box<dyn Mapping>>;

    /// Sends a short message whole, with copies of these descriptors. `ResourceBusy` means that the user's processes
    /// have too many descriptors on their way just now.
    fn pass(&self, socket: Handle, message: &[u8], descriptors: &[Handle]) -> io::Result<()>;
    /// Reads bytes, and gives the descriptors that came with them. Those are lost for which there is no room.
    fn take(&self, socket: Handle, room: &mut [u8]) -> io::Result<(usize, Vec<Box<dyn Descriptor>>)>;
    /// Whether this process has so much room for descriptors that it may keep one that only saves time.
    fn can_spare(&self, descriptor: Handle) -> bool;
    /// Uses another process's [interrupt](crate::Poller::interrupt_handle).
    fn interrupt(&self, interrupt: Handle);

    /// What lets another process tell this one from any that later gets its number.
    fn cookie(&self) -> Cookie;
    /// The process at the other end of a socket, unless it is hidden in another PID namespace.
    fn process_at(&self, socket: Handle, cookie: Cookie) -> Option<Process>;
    /// Fills `into` from an address in another process. The kernel may refuse that for many reasons.
    ///
    /// # Safety
    /// `into` must be writable during the call.
    unsafe fn read_process(&self, process: Process, address: u64, into: Region) -> io::Result<()>;

    /// Where this memory lies in the file behind the [`Pool`](crate::Pool), if it does.
    fn locate(&self, memory: Region) -> Option<PoolPlace>;
}

/// An open descriptor, which closes when this is dropped.
pub trait Descriptor: Send + Sync {
    /// It is valid while this lives.
    fn handle(&self) -> Handle;
}

/// Memory that stays mapped while this lives. Other processes may change it at any time.
pub trait Mapping: Send + Sync {
    /// All of it.
    fn memory(&self) -> Region;
}

/// What a mapping allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reading only.
    Read,
    /// Writing too.
    Write,
}

/// A random number that a process keeps at an address of its own.
#[derive(Clone, Copy, Debug)]
pub struct Cookie {
    /// Where it is kept.
    pub address: u64,
    /// The number.
    pub value: u64,
}

/// Another process of this host.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub(crate) id: i32,
    pub(crate) cookie: Cookie,
}

/// A place in the file behind a pool.
#[derive(Clone, Debug)]
pub struct PoolPlace {
    /// The file, which stays open while the pool lives.
    pub file: Handle,
    /// The part of it that holds the whole buffer. No other block is ever given the same part.
    pub block: Range<u64>,
    /// Counted from the start of the block.
    pub offset_bytes: u64,
}
