//! A connected, non-blocking TCP socket.

use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::Host;
use super::keepalive::Keepalive;
use super::lend::Lender;
use crate::{Handle, Health, Region, Socket, Unshared, sys};

pub(super) struct TcpSocket {
    socket: Unshared<socket2::Socket>,
    lender: Mutex<Lender>,
    /// The kernel forgets it when the connection breaks.
    remote: IpAddr,
    keepalive: Keepalive,
}

impl TcpSocket {
    pub(super) fn new(socket: Unshared<socket2::Socket>, remote: IpAddr, host: &Host) -> TcpSocket {
        TcpSocket {
            socket,
            lender: Mutex::new(Lender::new(host.pipes.clone())),
            remote,
            keepalive: host.keepalive,
        }
    }
}

// The calls that return nothing are hints, or fail only on a connection that is already broken.
impl Socket for TcpSocket {
    fn handle(&self) -> Handle {
        Handle(self.socket.as_raw_fd())
    }

    fn check_connected(&self) -> io::Result<()> {
        let is_connected = self.socket.peer_addr().is_ok();
        let error = self.socket.take_error()?;
        // A host with no listener answers with a reset. The kernel reports a firewall's ICMP as the same error, but
        // also queues it. Left in the queue, it would keep the socket ready for ever.
        let is_rejected = self.socket.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).is_ok();
        match error {
            Some(error) if !is_rejected || error.kind() != io::ErrorKind::ConnectionRefused => Err(error),
            _ if is_rejected => Err(io::Error::new(io::ErrorKind::HostUnreachable, "a firewall rejects it")),
            _ if !is_connected => Err(io::ErrorKind::WouldBlock.into()),
            _ => {
                if self.remote.is_ipv6() {
                    // Once connected, the error queue would make a transient ICMP error fatal.
                    sys::set_ipv6_error_queue(self.socket.as_fd(), false);
                }
                Ok(())
            }
        }
    }

    unsafe fn send(&self, regions: &[Region], more: bool) -> io::Result<usize> {
        // SAFETY: the caller vouches for the regions.
        unsafe { sys::send(self.handle(), regions, more) }
    }

    unsafe fn recv(&self, regions: &[Region]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the regions.
        unsafe { sys::recv(self.handle(), regions) }
    }

    unsafe fn lend(&self, region: Region) -> io::Result<usize> {
        let mut lender = self.lender.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller vouches for the region.
        unsafe { lender.lend(self.socket.as_fd(), region) }
    }

    fn set_wake_threshold(&self, bytes: usize) {
        sys::set_receive_low_water(self.socket.as_fd(), bytes);
    }

    fn acknowledge(&self) {
        let _ = self.socket.set_tcp_quickack(true);
    }

    fn acknowledge_once(&self) {
        sys::acknowledge_once(self.socket.as_fd());
    }

    fn keep_alive(&self, timeout: Option<Duration>) {
        let _ = self.keepalive.apply(&self.socket, timeout);
    }

    fn shutdown(&self, how: Shutdown) {
        let _ = self.socket.shutdown(how);
    }

    fn reset(&self) {
        // Unlike closing, this frees zero-copy pages while operations still hold the descriptor.
        let _ = rustix::net::connect_unspec(&*self.socket);
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    fn remote(&self) -> IpAddr {
        self.remote
    }

    fn health(&self) -> Health {
        sys::health(self.socket.as_fd())
    }

    fn unacked_bytes(&self) -> u64 {
        sys::unacked_bytes(self.socket.as_fd())
    }

    fn has_queued_packets(&self) -> bool {
        sys::has_queued_packets(self.socket.as_fd())
    }
}
