//! Finds the largest packet that reaches a peer.
//!
//! A switch with too small an MTU drops larger packets and tells nobody, and a lane that had sent one would stall for good. So
//! each try is a connection of its own to the peer's port, with one segment. The peer's engine hangs up on it as on any stranger.
//! That, or its acknowledgement, shows that the segment has arrived. That needs no other port, and no ICMP.

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use socket2::SockRef;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

/// A full packet gets time to be sent again, so that loss or a busy host does not pass for a black hole.
const PATIENCE: Duration = Duration::from_millis(1500);
const SEARCH_PATIENCE: Duration = Duration::from_millis(50);

/// The smallest packet that an IPv4 host must take.
const LEAST_MTU: u32 = 576;

pub(super) enum Path {
    /// This is the MTU that the kernel uses, which a router may just have lowered.
    Carries(u32),
    /// Packets of more than about this size vanish.
    DropsAbove(u32),
}

pub(super) fn probe(peer: SocketAddr) -> io::Result<Path> {
    // IP, TCP, and its timestamps.
    let header_bytes = if peer.is_ipv4() { 52 } else { 72 };
    let socket = TcpStream::connect_timeout(&peer, CONNECT_TIMEOUT)?;
    let (mut fits, mut too_large) = (LEAST_MTU - header_bytes, SockRef::from(&socket).tcp_mss()?);
    if arrives(&socket, too_large, PATIENCE)? {
        return Ok(Path::Carries(if peer.is_ipv4() { ip_mtu(&socket) } else { ipv6_mtu(&socket) }?));
    }
    while too_large > fits + 1 {
        let bytes = fits.midpoint(too_large);
        let socket = TcpStream::connect_timeout(&peer, CONNECT_TIMEOUT)?;
        *(if arrives(&socket, bytes, SEARCH_PATIENCE)? { &mut fits } else { &mut too_large }) = bytes;
    }
    Ok(Path::DropsAbove(fits + header_bytes))
}

fn arrives(mut socket: &TcpStream, bytes: u32, patience: Duration) -> io::Result<bool> {
    // Closing must end the kernel's attempts.
    SockRef::from(socket).set_linger(Some(Duration::ZERO))?;
    socket.write_all(&vec![0; bytes as usize])?;
    let timeout = patience.try_into().map_err(|_| ErrorKind::InvalidInput)?;
    let has_hung_up =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&timeout)))? > 0;
    // The hanging up is one packet, which is never sent again if it is lost.
    Ok(has_hung_up || ringway_transport::unacked_bytes(socket.as_fd()) == 0)
}
