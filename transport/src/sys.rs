//! The system calls that no safe wrapper offers: transfers by address, and some socket options.

use std::ffi::{c_int, c_long};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use crate::{Handle, Health, Region};

// The C library's wrappers are cancellation points, which costs two atomic operations a call and could unwind
// through our locks.

/// # Safety
/// The regions must be readable during the call.
pub(crate) unsafe fn send(socket: Handle, regions: &[Region], more: bool) -> io::Result<usize> {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 };
    // SAFETY: the caller vouches for the memory.
    unsafe { transfer([libc::SYS_sendto, libc::SYS_sendmsg], socket, regions, flags) }
}

/// # Safety
/// The regions must be writable during the call.
pub(crate) unsafe fn recv(socket: Handle, regions: &[Region]) -> io::Result<usize> {
    // SAFETY: the caller vouches for the memory.
    unsafe { transfer([libc::SYS_recvfrom, libc::SYS_recvmsg], socket, regions, libc::MSG_DONTWAIT) }
}

/// # Safety
/// The two calls must be the plain and the vectored form of one transfer, for which the regions are valid.
unsafe fn transfer(
    [plain, vectored]: [c_long; 2],
    socket: Handle,
    regions: &[Region],
    flags: c_int,
) -> io::Result<usize> {
    let (socket, flags) = (c_long::from(socket.0), c_long::from(flags));
    // SAFETY: the caller vouches for the memory, and the header outlives the call.
    let result = unsafe {
        match regions {
            [one] => libc::syscall(plain, socket, one.address(), one.len(), flags, 0usize, 0usize),
            _ => libc::syscall(vectored, socket, std::ptr::from_mut(&mut message(regions)), flags),
        }
    };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Copies from regions of another process, and gives the bytes copied before the first fault.
///
/// # Safety
/// The regions of `into` must be writable during the call.
pub(crate) unsafe fn read_process(id: i32, from: [Region; 2], into: [Region; 2]) -> io::Result<usize> {
    // SAFETY: the caller vouches for our memory, and the kernel checks the other process's.
    let result = unsafe { libc::process_vm_readv(id, into.as_ptr().cast(), 2, from.as_ptr().cast(), 2, 0) };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// The process at the other end of a Unix socket, unless this PID namespace cannot see it, and its user. The kernel gives 0
/// for such a process, which rustix's type cannot hold.
pub fn peer_of(socket: BorrowedFd<'_>) -> io::Result<(Option<i32>, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the pointer and length describe `peer`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    if status == 0 {
        Ok(((peer.pid > 0).then_some(peer.pid), peer.uid))
    } else {
        Err(io::Error::last_os_error())
    }
}

/// A message header that points at `regions`.
pub(crate) fn message(regions: &[Region]) -> libc::msghdr {
    // SAFETY: all zeroes is an empty header.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = regions.as_ptr().cast_mut().cast();
    header.msg_iovlen = regions.len() as _;
    header
}

pub(crate) fn set_receive_low_water(socket: BorrowedFd, bytes: usize) {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, c_int::try_from(bytes).unwrap_or(1));
}

/// Leaves the choice of a port from `bind` to `connect`, which can use one port for many destinations.
pub(crate) fn defer_port_choice(socket: BorrowedFd) {
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
}

/// Has an IPv6 socket queue the ICMP errors that it gets. While it connects, an IPv4 socket does that anyway.
pub(crate) fn set_ipv6_error_queue(socket: BorrowedFd, on: bool) {
    set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, on.into());
}

/// For options that a connection can do without.
fn set_option(socket: BorrowedFd, level: c_int, option: c_int, value: c_int) {
    let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and length describe `value`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, len) };
}

pub(crate) fn health(socket: BorrowedFd) -> Health {
    const ESTABLISHED: u8 = 1;
    // Positions in the kernel's `tcp_info`, in 32-bit words. It only grows, and what is missing stays zero.
    const MTU: usize = 15;
    const RTT_US: usize = 17;
    const TOTAL_RETRANS: usize = 25;
    const BYTES_ACKED: usize = 30;
    const DSACK_DUPS: usize = 54;
    let mut info = [0u32; 58];
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the pointer and length describe `info`.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut len,
        )
    };
    // The kernel leaves it alone if the call fails.
    let mut unacked_bytes: c_int = 0;
    // SAFETY: this request writes one `c_int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacked_bytes) };
    let [state, _, timeouts, unanswered_probes] = info[0].to_ne_bytes();
    let mut acked_bytes = [0; 8];
    acked_bytes
        .copy_from_slice([info[BYTES_ACKED], info[BYTES_ACKED + 1]].map(u32::to_ne_bytes).as_flattened());
    Health {
        acked_bytes: u64::from_ne_bytes(acked_bytes),
        unacked_bytes: unacked_bytes.unsigned_abs().into(),
        timeouts: timeouts.into(),
        unanswered_probes: unanswered_probes.into(),
        mtu_bytes: info[MTU],
        has_ended: state != ESTABLISHED,
        retransmits: info[TOTAL_RETRANS].into(),
        needless_retransmits: info[DSACK_DUPS].into(),
        rtt: Duration::from_micros(info[RTT_US].into()),
    }
}
