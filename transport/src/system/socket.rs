//! A connected, non-blocking TCP socket.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::lend::{Lender, Pipes};
use crate::{Handle, Health, Region, Socket, Unshared, sys};

pub(super) struct TcpSocket {
    socket: Unshared<socket2::Socket>,
    lender: Mutex<Lender>,
}

impl TcpSocket {
    pub(super) fn new(socket: Unshared<socket2::Socket>, pipes: Arc<Pipes>) -> TcpSocket {
        TcpSocket { socket, lender: Mutex::new(Lender::new(pipes)) }
    }
}

// The calls that return nothing are hints, or fail only on a connection that is already broken.
impl Socket for TcpSocket {
    fn handle(&self) -> Handle {
        Handle(self.socket.as_raw_fd())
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

    fn set_send_deadline(&self, limit: Duration) {
        let _ = self.socket.set_tcp_user_timeout(Some(limit));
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

    fn health(&self) -> Health {
        sys::health(self.socket.as_fd())
    }
}
