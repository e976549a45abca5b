//! The TCP settings, read back from the sockets of a running job.

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

use ringway::{Config, Engine};
use socket2::{Domain, Socket, Type};

use crate::harness::{self, Job};

const TCP_RTO_MIN_US: libc::c_int = 45;
const TCP_DELACK_MAX_US: libc::c_int = 46;

/// Copies of this process's connected TCP sockets.
fn connections() -> Vec<Socket> {
    let names = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers: Vec<RawFd> = names.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    let copy = |number| {
        // SAFETY: duplicating disturbs no descriptor, and fails for one that has closed meanwhile. The
        // copy is ours alone, and lies above the numbers that are still to be looked at.
        unsafe {
            let copy = libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 512);
            (copy >= 0).then(|| Socket::from_raw_fd(copy))
        }
    };
    let is_tcp = |socket: &Socket| socket.peer_addr().is_ok_and(|peer| peer.as_socket().is_some());
    numbers.into_iter().filter_map(copy).filter(is_tcp).collect()
}

/// One of TCP's timers, unless the kernel is too old to have it per socket.
fn timer(socket: &Socket, option: libc::c_int) -> Option<Duration> {
    let (mut micros, mut len) = (0u32, 4);
    // SAFETY: the pointer and the length describe `micros`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, (&raw mut micros).cast(), &mut len)
    };
    (result == 0).then(|| Duration::from_micros(micros.into()))
}

/// Checks every connection of two ranks, dialled or accepted, control or bulk.
fn check_connections(job: Job, check: impl Fn(&Socket)) {
    job.run_processes(|rank| {
        let engine = Engine::start(Config::from_env().unwrap()).unwrap();
        let (large, peer) = (vec![7u8; 4 << 20], 1 - rank);
        engine.world().sendrecv(peer, 0, &large, peer, 0, &mut large.clone()).unwrap();
        let sockets = connections();
        assert!(
            sockets.len() >= 3,
            "expected a control connection and a bulk lane each way, found {sockets:?}"
        );
        sockets.into_iter().for_each(|socket| check(&socket));
        harness::announce(&format!("{rank} has looked"));
        harness::wait_for(&format!("{peer} has looked"));
        engine.close().unwrap();
    });
}

#[test]
fn by_default_nagle_is_off_and_the_timers_are_low() {
    check_connections(Job::new(2).over_tcp(), |socket| {
        assert!(socket.tcp_nodelay().unwrap());
        // Two ticks of the slowest clock that a kernel can have.
        let low = |option| timer(socket, option).is_none_or(|timer| timer <= Duration::from_millis(20));
        assert!(low(TCP_RTO_MIN_US) && low(TCP_DELACK_MAX_US));
    });
}

#[test]
fn chosen_settings_are_on_every_connection() {
    let job = Job::new(2).over_tcp().set("nagle", "on").set("congestion", "reno").set("rto_min", "120ms");
    let job = job.set("send_buffer", "96KiB").set("receive_buffer", "160KiB");
    check_connections(job, |socket| {
        assert!(!socket.tcp_nodelay().unwrap());
        assert!(socket.tcp_congestion().unwrap().starts_with(b"reno"));
        // The kernel doubles what it is asked for.
        assert_eq!(socket.send_buffer_size().unwrap(), 2 * (96 << 10));
        assert_eq!(socket.recv_buffer_size().unwrap(), 2 * (160 << 10));
        assert!(timer(socket, TCP_RTO_MIN_US).is_none_or(|floor| floor == Duration::from_millis(120)));
    });
}

#[test]
fn the_kernels_floor_can_be_kept() {
    check_connections(Job::new(2).over_tcp().set("rto_min", "kernel"), |socket| {
        let untouched = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        assert_eq!(timer(socket, TCP_RTO_MIN_US), timer(&untouched, TCP_RTO_MIN_US));
    });
}

#[test]
fn an_unprivileged_user_is_told_which_congestion_controls_are_allowed() {
    Job::new(1).unprivileged().set("congestion", "nonesuch").run_processes(|_| {
        let error = Engine::start(Config::from_env().unwrap()).err().unwrap().to_string();
        let listed = error.split_once("may only use ").unwrap().1.split_once(';').unwrap().0;
        let allowed = fs::read_to_string("/proc/sys/net/ipv4/tcp_allowed_congestion_control").unwrap();
        assert_eq!(listed, allowed.trim().replace(' ', ", "));
    });
}
