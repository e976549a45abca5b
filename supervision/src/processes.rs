//! Finds other processes of this host: a process's ancestors, and the other end of a socket.

use std::os::fd::{AsFd, AsRawFd};
use std::{fs, iter};

use rustix::process::Pid;

/// The parent of a process, if both can be seen from here.
pub fn parent_of(pid: Pid) -> Option<Pid> {
    Pid::from_raw(stat_field(pid, 4)?)
}

/// Whether a process has a terminal, and is not in the group that may read it.
pub fn is_in_background(pid: Pid) -> bool {
    stat_field(pid, 8).is_some_and(|foreground| foreground > 0 && stat_field(pid, 5) != Some(foreground))
}

/// A number from `/proc/PID/stat`, by its place there from 1.
fn stat_field(pid: Pid, place: usize) -> Option<i32> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    // The second field is the name in brackets, which may hold any bytes.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(place - 3)?.parse().ok()
}

/// The parent of a process, that one's parent, and so on.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    iter::successors(parent_of(pid), |&pid| parent_of(pid))
}

/// Who is at the other end of a Unix socket. The id is 0 for a process of another namespace, which rustix's
/// type for these credentials cannot hold.
pub fn peer_of(socket: impl AsFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len_bytes = size_of_val(&peer) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the call writes no more than `len_bytes` to `peer`, and any bytes are a valid `ucred`.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len_bytes)
    };
    (status == 0).then_some(peer)
}
