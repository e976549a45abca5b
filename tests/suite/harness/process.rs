//! What the kernel says about this process.

use std::fs;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::{eventually, pid_of};

/// What each open descriptor leads to, sorted.
pub fn descriptors() -> Vec<String> {
    let paths: Vec<_> = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
    let targets = paths.iter().filter_map(|path| fs::read_link(path).ok());
    let mut targets: Vec<_> = targets.map(|target| target.display().to_string()).collect();
    targets.sort();
    targets
}

/// The local address and the peer's of each IPv4 socket. One that listens has no peer.
pub fn sockets() -> Vec<(SocketAddr, Option<SocketAddr>)> {
    let name = |descriptor, ask: unsafe extern "C" fn(_, _, _) -> _| {
        // SAFETY: all zeroes is an address, and the call writes no more than the length that it is given.
        let address = unsafe {
            let mut address: libc::sockaddr_in = std::mem::zeroed();
            let mut len = size_of_val(&address) as libc::socklen_t;
            (ask(descriptor, (&raw mut address).cast(), &raw mut len) == 0).then_some(address)
        };
        let address = address.filter(|address| i32::from(address.sin_family) == libc::AF_INET)?;
        let (ip, port) = (u32::from_be(address.sin_addr.s_addr), u16::from_be(address.sin_port));
        Some(SocketAddrV4::new(ip.into(), port).into())
    };
    let numbers = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers = numbers.map(|number| number.to_str().unwrap().parse().unwrap());
    numbers.filter_map(|fd| Some((name(fd, libc::getsockname)?, name(fd, libc::getpeername)))).collect()
}

/// The loopback addresses that this process listens on.
pub fn listeners() -> Vec<SocketAddr> {
    let listening = sockets().into_iter().filter(|(local, peer)| peer.is_none() && local.ip().is_loopback());
    listening.map(|(local, _)| local).collect()
}

/// How many mappings have this in their names.
pub fn mappings(name: &str) -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter(|line| line.contains(name)).count()
}

/// The first word of a field in a file such as `/proc/self/status`.
pub fn field(path: &str, name: &str) -> String {
    let text = fs::read_to_string(path).unwrap();
    let value = text.lines().find_map(|line| line.trim_start().strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().split_whitespace().next().unwrap().to_owned()
}

/// The CPU time of all threads, which unlike the clock does not depend on how busy the machine is.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Blocks until every thread of a rank has stopped.
pub fn wait_until_stopped(rank: usize) {
    let threads = format!("/proc/{}/task", pid_of(rank).as_raw_nonzero());
    let is_stopped = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("status")).is_ok_and(|status| status.contains("(stopped)"))
    };
    eventually(&format!("rank {rank} stops"), || fs::read_dir(&threads).unwrap().flatten().all(is_stopped));
}
