//! Unix sockets between the ranks of a host. Their names are abstract: each belongs to one network namespace, and goes
//! when its listener does.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Shutdown};
use std::os::fd::AsRawFd;

use socket2::{Domain, SockAddr, Type};

use crate::{Handle, Region, Socket, Unshared, sys};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub(super) struct LocalSocket(pub(super) Unshared<socket2::Socket>);

/// Opens the listener of the rank that has this TCP port on loopback.
pub fn listen_locally(port: u16) -> io::Result<Unshared<socket2::Socket>> {
    let listener = open()?;
    listener.bind(&address(port)?)?;
    listener.listen(BACKLOG)?;
    Ok(listener)
}

impl LocalSocket {
    /// Unlike a TCP connection, it is made or refused at once.
    pub(super) fn connect(port: u16) -> io::Result<LocalSocket> {
        let socket = open()?;
        socket.connect(&address(port)?)?;
        Ok(LocalSocket(socket))
    }
}

impl Socket for LocalSocket {
    fn handle(&self) -> Handle {
        Handle(self.0.as_raw_fd())
    }

    unsafe fn send(&self, regions: &[Region], _more: bool) -> io::Result<usize> {
        // SAFETY: the caller vouches for the regions.
        unsafe { sys::send(self.handle(), regions, false) }
    }

    unsafe fn recv(&self, regions: &[Region]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the regions.
        unsafe { sys::recv(self.handle(), regions) }
    }

    fn shutdown(&self, how: Shutdown) {
        // It fails only on a connection that has ended.
        let _ = self.0.shutdown(how);
    }

    fn remote(&self) -> IpAddr {
        Ipv4Addr::LOCALHOST.into()
    }
}

fn open() -> io::Result<Unshared<socket2::Socket>> {
    Unshared::open(|| socket2::Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))
}

fn address(port: u16) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0ringway-lanes.{port}"))
}
