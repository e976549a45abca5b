//! The real network and host: sockets, epoll, event descriptors and shared memory.

mod keepalive;
mod lend;
mod local;
mod poller;
mod sharing;
mod socket;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use rustix::event::{EventfdFlags, eventfd};
use socket2::{Domain, Type};

use self::keepalive::Keepalive;
use self::lend::Pipes;
pub use self::lend::probe_lending;
use self::local::LocalSocket;
pub use self::local::listen_locally;
use self::poller::GatedEpoll;
pub use self::sharing::SystemSharing;
use self::socket::TcpSocket;
use crate::{Doorbell, Handle, Listener, Network, Poller, Route, Socket, TcpOptions, Unshared, sys};

/// The host's own network.
pub struct SystemNetwork {
    host: Arc<Host>,
    poller: GatedEpoll,
}

/// What the network and its listeners share.
struct Host {
    options: TcpOptions,
    keepalive: Keepalive,
    pipes: Arc<Pipes>,
    /// A spare descriptor. It is closed at the descriptor limit, so that one more connection can be accepted and
    /// told why it is refused.
    reserve: Mutex<Option<EventDoorbell>>,
}

impl SystemNetwork {
    /// A network whose every socket gets these options.
    pub fn new(options: TcpOptions) -> io::Result<SystemNetwork> {
        let host = Host {
            options,
            keepalive: Keepalive::of_this_host(),
            pipes: Arc::default(),
            reserve: Mutex::new(Some(EventDoorbell::new()?)),
        };
        Ok(SystemNetwork { host: Arc::new(host), poller: GatedEpoll::new()? })
    }

    /// Takes over a listening socket.
    pub fn adopt(&self, socket: Unshared<socket2::Socket>) -> io::Result<Box<dyn Listener>> {
        socket.set_nonblocking(true)?;
        Ok(Box::new(SystemListener { socket, host: self.host.clone() }))
    }
}

impl Network for SystemNetwork {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn rough_time_ns(&self) -> u64 {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    fn random(&self) -> io::Result<[u8; 16]> {
        random()
    }

    fn connect(&self, route: &Route) -> io::Result<Arc<dyn Socket>> {
        // A dial must not use up the reserve.
        self.check_room()?;
        if route.is_shared {
            return Ok(Arc::new(LocalSocket::connect(route.remote.port())?));
        }
        let domain = Domain::for_address(route.remote);
        let socket = Unshared::open(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None))?;
        self.host.options.apply(&socket)?;
        // A closed connection keeps its port for a minute, and the next job may want to listen on that one.
        socket.set_reuse_address(true)?;
        if route.remote.is_ipv6() {
            sys::set_ipv6_error_queue(socket.as_fd(), true);
        }
        if let Some(local) = route.local {
            sys::defer_port_choice(socket.as_fd());
            socket.bind(&SocketAddr::new(local, 0).into())?;
        }
        if let Err(error) = socket.connect(&route.remote.into())
            && error.raw_os_error() != Some(libc::EINPROGRESS)
        {
            drop(socket);
            let lacks_port = error.kind() == io::ErrorKind::AddrNotAvailable && !lacks_source_address(route);
            return Err(if lacks_port { io::ErrorKind::AddrInUse.into() } else { error });
        }
        Ok(Arc::new(TcpSocket::new(socket, route.remote.ip(), &self.host)))
    }

    fn check_room(&self) -> io::Result<()> {
        let mut reserve = self.host.reserve.lock().unwrap_or_else(PoisonError::into_inner);
        if reserve.is_none() {
            *reserve = Some(EventDoorbell::new()?);
        }
        Ok(())
    }

    fn doorbell(&self) -> io::Result<Box<dyn Doorbell>> {
        Ok(Box::new(EventDoorbell::new()?))
    }

    fn close_spare_pipes(&self) {
        self.host.pipes.close_all();
    }

    fn poller(&self) -> &dyn Poller {
        &self.poller
    }
}

/// Whether an error means that the process or the system may open no more descriptors.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // Requests of up to 256 bytes are never cut short.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

fn descriptor<'a>(handle: Handle) -> BorrowedFd<'a> {
    // SAFETY: whoever passes a handle keeps it open during the call, and a socket that has been added to the poller
    // lives until it is removed.
    unsafe { BorrowedFd::borrow_raw(handle.0) }
}

/// `connect` gives one error for lack of a port, and for lack of an address, as on a link that is just coming up.
/// A datagram socket tells them apart, and sends nothing when it connects.
fn lacks_source_address(route: &Route) -> bool {
    let socket =
        Unshared::open(|| socket2::Socket::new(Domain::for_address(route.remote), Type::DGRAM, None));
    let connected = socket.and_then(|socket| socket.connect(&route.remote.into()));
    connected.is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

struct SystemListener {
    socket: Unshared<socket2::Socket>,
    host: Arc<Host>,
}

impl Listener for SystemListener {
    fn handle(&self) -> Handle {
        Handle(self.socket.as_raw_fd())
    }

    fn accept(&self) -> io::Result<Arc<dyn Socket>> {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let mut remote = None;
        let mut accept = || {
            Unshared::open(|| {
                let (socket, address) = self.socket.accept4(flags)?;
                remote = address.as_socket();
                io::Result::Ok(socket)
            })
        };
        let socket = accept().or_else(|error| {
            let mut reserve = self.host.reserve.lock().unwrap_or_else(PoisonError::into_inner);
            if is_out_of_descriptors(&error) && reserve.take().is_some() { accept() } else { Err(error) }
        })?;
        let Some(remote) = remote else { return Ok(Arc::new(LocalSocket(socket))) };
        self.host.options.apply(&socket)?;
        Ok(Arc::new(TcpSocket::new(socket, remote.ip(), &self.host)))
    }
}

/// A doorbell made of an event descriptor.
#[derive(Debug)]
pub struct EventDoorbell(Unshared<OwnedFd>);

impl EventDoorbell {
    /// A silent doorbell.
    pub fn new() -> io::Result<EventDoorbell> {
        Unshared::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(EventDoorbell)
    }
}

impl AsFd for EventDoorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

// Either call fails only when the doorbell is already as wanted.
impl Doorbell for EventDoorbell {
    fn handle(&self) -> Handle {
        Handle(self.0.as_raw_fd())
    }

    fn ring(&self) {
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    fn silence(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}
