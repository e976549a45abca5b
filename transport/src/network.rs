//! The calls that any thread may make and that never wait for a peer. With [`Backend`](crate::Backend) they
//! are all that the engine knows of the outside world, so a simulator can stand in for both.

use std::io;
use std::net::{IpAddr, Shutdown};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Region, Route};

/// Names something that a backend can wait for: on a real network, a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub i32);

/// One rank's view of the network.
pub trait Network: Send + Sync {
    /// The time.
    fn now(&self) -> Instant;
    /// Nanoseconds on a clock that is only good to some milliseconds, but costs next to nothing to read. It
    /// serves statistics alone, so a simulated network may always give 0.
    fn rough_time_ns(&self) -> u64 {
        0
    }
    /// Unpredictable bytes.
    fn random(&self) -> io::Result<[u8; 16]>;
    /// Starts to connect. The socket becomes writable when that ends, and [`Socket::check_connected`] or a send
    /// then reports any failure. `AddrInUse` means that no local port is left.
    fn connect(&self, route: &Route) -> io::Result<Arc<dyn Socket>>;
    /// Fails if keeping the connections accepted so far would leave no descriptor for answering another.
    fn check_room(&self) -> io::Result<()>;
    /// A new doorbell.
    fn doorbell(&self) -> io::Result<Box<dyn Doorbell>>;
    /// Closes the pipes that [`Socket::lend`] keeps for its next call.
    fn close_spare_pipes(&self) {}
    /// The one set of control sockets.
    fn poller(&self) -> &dyn Poller;
}

/// A listening socket.
pub trait Listener: Send {
    /// Readable when a connection waits.
    fn handle(&self) -> Handle;
    /// Takes a connection.
    fn accept(&self) -> io::Result<Arc<dyn Socket>>;
}

/// A connected byte stream. No call blocks; one that would gives `WouldBlock`. The calls that have defaults mean
/// something only to TCP.
pub trait Socket: Send + Sync {
    /// For a backend or the poller. It is valid while the socket lives.
    fn handle(&self) -> Handle;

    /// Must succeed before a dialled socket is used. `ConnectionRefused` means that nothing listens there.
    fn check_connected(&self) -> io::Result<()> {
        Ok(())
    }

    /// Copies a prefix of the regions to the kernel. With `more`, it waits for the next send to fill a packet.
    ///
    /// # Safety
    /// The regions must be readable during the call.
    unsafe fn send(&self, regions: &[Region], more: bool) -> io::Result<usize>;

    /// Fills a prefix of the regions. Zero is the end of the stream.
    ///
    /// # Safety
    /// The regions must be writable during the call.
    unsafe fn recv(&self, regions: &[Region]) -> io::Result<usize>;

    /// Sends a prefix of the region by lending its pages: the peer gets what they hold when it reads them.
    /// Until all of it has gone, the next call must be for the rest. After an error but `WouldBlock`, the
    /// rest may be sent in any way.
    ///
    /// # Safety
    /// The region must be readable during the call.
    unsafe fn lend(&self, _region: Region) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes it count as readable only when this many bytes wait. Ask only for bytes that are sure to come.
    fn set_wake_threshold(&self, _bytes: usize) {}
    /// Acknowledges what has arrived without the usual delay, and what arrives next too.
    fn acknowledge(&self) {}
    /// The same, but later acknowledgements may again wait for an answer to carry them.
    fn acknowledge_once(&self) {}
    /// Has the kernel probe the connection while it is idle, so that no firewall forgets it and a lost reset is
    /// repeated. The kernel must not give up on a peer that is out of reach before `timeout` has long passed.
    fn keep_alive(&self, _timeout: Option<Duration>) {}
    /// Ends one or both directions. What has already arrived can still be read.
    fn shutdown(&self, how: Shutdown);
    /// Breaks the connection now, drops what is queued, and so ends every operation on it.
    fn reset(&self) {
        self.shutdown(Shutdown::Both);
    }
    /// The address of the other end.
    fn remote(&self) -> IpAddr;
    /// What the kernel has measured of the connection.
    fn health(&self) -> Health {
        Health::NONE
    }
    /// That one of its counters alone, which is cheaper.
    fn unacked_bytes(&self) -> u64 {
        self.health().unacked_bytes
    }
    /// Whether packets that TCP has sent still wait in this host's queues, or in its card.
    fn has_queued_packets(&self) -> bool {
        false
    }
}

impl dyn Socket {
    /// [`send`](Socket::send) for a slice.
    pub fn write(&self, bytes: &[u8], more: bool) -> io::Result<usize> {
        // SAFETY: the slice is borrowed for the call.
        unsafe { self.send(&[Region::reading(bytes)], more) }
    }

    /// [`recv`](Socket::recv) for a slice.
    pub fn read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.recv(&[Region::writing(bytes)]) }
    }
}

/// A connection's counters.
#[derive(Clone, Copy, Debug)]
pub struct Health {
    /// Segments sent again.
    pub retransmits: u64,
    /// Those of them that turned out not to have been lost.
    pub needless_retransmits: u64,
    /// The smoothed round-trip time.
    pub rtt: Duration,
    /// The shortest round trip of the last minutes.
    pub min_rtt: Duration,
    /// Bytes that the other host has acknowledged.
    pub acked_bytes: u64,
    /// Bytes that have arrived in order, whether or not they have been read.
    pub received_bytes: u64,
    /// Bytes that the kernel has taken, and that the other host has not acknowledged.
    pub unacked_bytes: u64,
    /// Those of them that have not been sent, because a window is full.
    pub unsent_bytes: u64,
    /// The other host has reported a gap, which has yet to be filled.
    pub has_gap: bool,
    /// How many retransmission timeouts in a row the oldest of those bytes have had.
    pub timeouts: u32,
    /// The kernel's probes since the other host last answered.
    pub unanswered_probes: u32,
    /// The largest packet that the kernel believes the path to carry.
    pub mtu_bytes: u32,
    /// The connection is broken, or one side has ended it.
    pub has_ended: bool,
}

impl Health {
    /// That of a connection which has done nothing.
    pub const NONE: Health = Health {
        retransmits: 0,
        needless_retransmits: 0,
        rtt: Duration::ZERO,
        min_rtt: Duration::ZERO,
        acked_bytes: 0,
        received_bytes: 0,
        unacked_bytes: 0,
        unsent_bytes: 0,
        has_gap: false,
        timeouts: 0,
        unanswered_probes: 0,
        mtu_bytes: 0,
        has_ended: false,
    };

    /// The segments that had to be sent again.
    pub fn lost_segments(&self) -> u64 {
        self.retransmits.saturating_sub(self.needless_retransmits)
    }
}

impl Default for Health {
    fn default() -> Health {
        Health::NONE
    }
}

/// Wakes a thread that sleeps in a backend.
pub trait Doorbell: Send + Sync {
    /// Readable from `ring` until `silence`.
    fn handle(&self) -> Handle;
    /// Makes it readable.
    fn ring(&self);
    /// Makes it unreadable.
    fn silence(&self);
}

/// A set of sockets that either a calling thread or a backend may wait for.
///
/// A caller waits in [`poll`](Poller::poll). A backend waits for [`handle`](Poller::handle), which sees the
/// sockets only while the gate is open. So a caller can take them over and give them back without waking the
/// backend's thread.
///
/// The ring only polls these sockets, and plain system calls read them. A receive in flight on the ring would have
/// to finish before a caller could take its socket over. With readiness alone, all the sockets change hands by one
/// `epoll_ctl`, and they can share one read buffer.
pub trait Poller: Send + Sync {
    /// Reports the socket under `key` whenever it is readable, until it is removed.
    fn add(&self, socket: &dyn Socket, key: u32) -> io::Result<()>;
    /// Also reports it when it is writable, or stops that. Does nothing once it is removed.
    fn set_write_interest(&self, socket: &dyn Socket, key: u32, interested: bool);
    /// Undoes `add`.
    fn remove(&self, socket: &dyn Socket);
    /// Appends the ready sockets, waiting up to `timeout` for one or for an interrupt.
    fn poll(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>);
    /// A `poll` that does not wait, for a caller that has shut the gate and reads this socket itself. It need not
    /// report that socket, which lets the poller stop watching it until the next `poll` or until the gate opens.
    fn poll_beside(&self, _socket: &dyn Socket, _key: u32, ready: &mut Vec<Ready>) {
        self.poll(Some(Duration::ZERO), ready);
    }
    /// Keeps `poll` from waiting, and counts as a ready socket for `handle`, until it is cleared.
    fn interrupt(&self);
    /// What another process needs to do the same, through [`Sharing`](crate::Sharing).
    fn interrupt_handle(&self) -> Handle;
    /// Undoes `interrupt`.
    fn clear_interrupt(&self);
    /// Readable while the gate is open and a socket is ready, or once the alarm has gone off.
    fn handle(&self) -> Handle;
    /// Opens or shuts the gate. It starts open.
    fn set_gate(&self, open: bool);
    /// Replaces the alarm, whether it has gone off or not.
    fn set_alarm(&self, after: Option<Duration>);
}

/// A socket that the poller found ready.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    /// The key that it was added under.
    pub key: u32,
    /// A receive would not block.
    pub readable: bool,
    /// A send would not block.
    pub writable: bool,
}
