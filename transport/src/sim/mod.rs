//! A network of hosts in one thread, on a virtual clock, whose every choice comes from a seed.
//!
//! It behaves as Linux is allowed to, rather than as it usually does. It reads a zero-copy send's pages when
//! they cross the wire and lent pages when the receiver reads them, and it panics at a broken contract.

mod backend;
mod devices;
mod dial;
mod kernel;
mod sharing;
mod tcp;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use self::kernel::Tally;
use self::kernel::{Kernel, Object};
use crate::{Backend, Listener, Network, Region, Route, Sharing};

/// Suspends the calling thread until a host has [changed](World::take_changed) or the time comes. It may return
/// early.
pub type Park = fn(host: usize, until: Option<Instant>);

/// How badly the network behaves while it still delivers everything. Chances are in percent.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// Each direction of a connection draws its usual delay up to this, so lanes are skewed.
    pub latency: Duration,
    /// Each direction draws the room in its buffers, from a quarter of this to all of it.
    pub window_bytes: usize,
    /// That a read or a write moves fewer bytes than it could.
    pub short_percent: u8,
    /// That a packet counts as lost, and is repaired within the usual delay.
    pub loss_percent: u8,
    /// That a packet is held up for as long as a retransmission takes.
    pub stall_percent: u8,
    /// That a reset is lost. Unlike other packets, it is never sent again.
    pub lost_reset_percent: u8,
    /// That a dial fails although its host is there, as when a route is missing for a moment.
    pub failed_dial_percent: u8,
    /// That a zero-copy send or lending is refused, or that an operation ends with `WouldBlock`.
    pub refusal_percent: u8,
    /// The longest that a zero-copy send's release trails its bytes.
    pub release_delay: Duration,
}

/// What the far end of a connection notices of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultSign {
    /// A reset, or the end of the stream.
    Reset,
    /// Nothing: packets vanish.
    Silent,
}

/// The hosts and all that is between them. Clones share it.
#[derive(Clone)]
pub struct World {
    kernel: Arc<Mutex<Kernel>>,
    park: Park,
}

impl World {
    /// Up to 64 hosts, with nothing open.
    ///
    /// # Safety
    /// Nothing here can keep a lent page mapped as a kernel does. So memory that a socket may have lent must
    /// stay allocated for as long as its peer may read.
    pub unsafe fn new(seed: u64, hosts: usize, conditions: Conditions, park: Park) -> World {
        World { kernel: Arc::new(Mutex::new(Kernel::new(seed, hosts, conditions))), park }
    }

    /// A host's network.
    pub fn network(&self, host: usize) -> Arc<dyn Network> {
        Arc::new(devices::Host::new(self, host))
    }

    /// A host's means of sharing memory with any other. It connects to those by routes that are shared.
    pub fn sharing(&self, host: usize) -> Arc<dyn Sharing> {
        let system = crate::SystemSharing::new(None).expect("random bytes can be drawn");
        Arc::new(sharing::HostSharing { world: self.clone(), host, system })
    }

    /// A host's one listening socket.
    pub fn listen(&self, host: usize) -> Box<dyn Listener> {
        Box::new(self.open(host, Object::Listener(Default::default())))
    }

    /// The way to a host's listener. A host that does not exist never answers.
    pub fn route(host: usize, same_host: bool) -> Route {
        Route {
            local: None,
            remote: SocketAddr::from(([127, 0, 0, host as u8], host as u16)),
            same_host,
            is_shared: false,
        }
    }

    /// A backend for one of a host's threads.
    pub fn backend(&self, host: usize, has_zero_copy: bool) -> Box<dyn Backend> {
        Box::new(backend::Driver { queue: self.open(host, Object::Queue(Default::default())), has_zero_copy })
    }

    /// The time.
    pub fn now(&self) -> Instant {
        self.kernel().now
    }

    /// When the network will next do something by itself.
    pub fn next_event(&self) -> Option<Instant> {
        self.kernel().next_event()
    }

    /// Moves the clock on, and delivers what is due.
    pub fn advance_to(&self, time: Instant) {
        self.kernel().advance_to(time);
    }

    /// A bit for each host on which something has changed since the last call.
    pub fn take_changed(&self) -> u64 {
        std::mem::take(&mut self.kernel().changed)
    }

    /// Closes a host's sockets as its death would, and lets it make no more.
    pub fn kill(&self, host: usize, sign: FaultSign) {
        self.kernel().kill(host, sign);
    }

    /// Breaks one connection, if there is any, and says between which hosts.
    pub fn cut(&self, sign: FaultSign) -> Option<[usize; 2]> {
        self.kernel().cut(sign)
    }

    /// Loses every packet to and from a host for this long. TCP sends them again, after ever longer pauses.
    pub fn isolate(&self, host: usize, duration: Duration) {
        let mut kernel = self.kernel();
        kernel.isolated_until[host] = kernel.now + duration;
    }

    /// Whether an operation or an unreleased zero-copy send names any of this memory.
    pub fn uses(&self, memory: Region) -> bool {
        self.kernel().uses(memory)
    }

    /// Whether some socket is still trying to connect, or to get a lost packet through.
    pub fn is_retrying(&self) -> bool {
        self.kernel().is_retrying()
    }

    /// What has happened so far.
    pub fn tally(&self) -> Tally {
        self.kernel().tally
    }

    /// Describes all that is still open.
    pub fn leaks(&self) -> Vec<String> {
        self.kernel().leaks()
    }

    fn open(&self, host: usize, object: Object) -> devices::Descriptor {
        devices::Descriptor { handle: self.kernel().open(host, object), world: self.clone(), host }
    }

    /// Parks the calling thread until `look` finds something or the time is up.
    fn wait_for(&self, host: usize, timeout: Option<Duration>, mut look: impl FnMut(&mut Kernel) -> bool) {
        let until = timeout.and_then(|timeout| self.now().checked_add(timeout));
        loop {
            let mut kernel = self.kernel();
            if look(&mut kernel) || until.is_some_and(|until| until <= kernel.now) {
                return;
            }
            drop(kernel);
            (self.park)(host, until);
        }
    }

    fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
