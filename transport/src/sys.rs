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

/// With an even value, the kernel sends the acknowledgement that is pending and then goes back to delaying them.
pub(crate) fn acknowledge_once(socket: BorrowedFd) {
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_QUICKACK, 2);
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
    // The states of congestion control with no sign of loss: the usual one, and that after a signal to slow down.
    const OPEN: u8 = 0;
    const REDUCING: u8 = 2;
    // Positions in the kernel's `tcp_info`, in 32-bit words. It only grows, and what is missing stays zero.
    const SACKED: usize = 7;
    const MTU: usize = 15;
    const RTT_US: usize = 17;
    const TOTAL_RETRANS: usize = 25;
    const BYTES_ACKED: usize = 30;
    const BYTES_RECEIVED: usize = 32;
    const NOTSENT_BYTES: usize = 36;
    const MIN_RTT_US: usize = 37;
    const DSACK_DUPS: usize = 54;
    let info: [u32; 58] = get_words(socket, libc::SOL_TCP, libc::TCP_INFO);
    let [state, congestion_state, timeouts, unanswered_probes] = info[0].to_ne_bytes();
    let double = |at: usize| {
        let mut bytes = [0; 8];
        bytes.copy_from_slice([info[at], info[at + 1]].map(u32::to_ne_bytes).as_flattened());
        u64::from_ne_bytes(bytes)
    };
    Health {
        acked_bytes: double(BYTES_ACKED),
        received_bytes: double(BYTES_RECEIVED),
        unacked_bytes: unacked_bytes(socket),
        unsent_bytes: info[NOTSENT_BYTES].into(),
        has_gap: info[SACKED] > 0 || !matches!(congestion_state, OPEN | REDUCING),
        timeouts: timeouts.into(),
        unanswered_probes: unanswered_probes.into(),
        mtu_bytes: info[MTU],
        has_ended: state != ESTABLISHED,
        retransmits: info[TOTAL_RETRANS].into(),
        needless_retransmits: info[DSACK_DUPS].into(),
        rtt: Duration::from_micros(info[RTT_US].into()),
        // It is all ones before the first measurement.
        min_rtt: Duration::from_micros(info[MIN_RTT_US].min(info[RTT_US]).into()),
    }
}

/// The bytes that a TCP socket has taken, and that the other host has not acknowledged.
pub fn unacked_bytes(socket: BorrowedFd) -> u64 {
    // The kernel leaves it alone if the call fails.
    let mut unacked_bytes: c_int = 0;
    // SAFETY: this request writes one `c_int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacked_bytes) };
    unacked_bytes.unsigned_abs().into()
}

/// A packet is charged to its socket until the card has sent it. A bare acknowledgement is charged two bytes.
pub(crate) fn has_queued_packets(socket: BorrowedFd) -> bool {
    const SO_MEMINFO: c_int = 55;
    const SMALLEST_PACKET_BYTES: u32 = 256;
    let [_, _, charged_bytes] = get_words(socket, libc::SOL_SOCKET, SO_MEMINFO);
    charged_bytes >= SMALLEST_PACKET_BYTES
}

/// The start of an option's value. What the kernel does not give stays zero.
fn get_words<const WORDS: usize>(socket: BorrowedFd, level: c_int, option: c_int) -> [u32; WORDS] {
    let mut words = [0; WORDS];
    let mut len = size_of_val(&words) as libc::socklen_t;
    // SAFETY: the pointer and length describe `words`.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, words.as_mut_ptr().cast(), &mut len) };
    words
}
