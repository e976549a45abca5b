//! The TCP options that every socket of a job is given.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// Options for each TCP socket. The default turns Nagle off and lowers the retransmission floor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TcpOptions {
    /// Whether the kernel may hold a small write back until earlier ones are acknowledged.
    pub nagle: bool,
    /// A fixed send buffer in bytes, in place of the kernel's autotuning.
    pub send_buffer: Option<usize>,
    /// A fixed receive buffer in bytes, in place of the kernel's autotuning.
    pub receive_buffer: Option<usize>,
    /// A congestion control, in place of the system's default.
    pub congestion: Option<String>,
    /// The floor under the retransmission timeout.
    pub rto_min: RtoMin,
}

/// The floor under TCP's retransmission timeout. A kernel that cannot set it per socket keeps its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RtoMin {
    /// The lowest that the kernel accepts.
    #[default]
    Lowest,
    /// The kernel's own, usually 200 ms.
    Kernel,
    /// This long, rounded up to the kernel's tick.
    Fixed(Duration),
}

impl TcpOptions {
    /// Sets the options. Call it before `connect` or `listen`, where the window scale is fixed, and
    /// after `accept`, since not every option is inherited.
    pub fn apply(&self, socket: &Socket) -> io::Result<()> {
        socket.set_tcp_nodelay(!self.nagle)?;
        if let Some(bytes) = self.send_buffer {
            socket.set_send_buffer_size(bytes)?;
        }
        if let Some(bytes) = self.receive_buffer {
            socket.set_recv_buffer_size(bytes)?;
        }
        if let Some(name) = &self.congestion {
            socket.set_tcp_congestion(name.as_bytes())?;
        }
        self.apply_rto_min(socket)
    }

    /// Reads back what the kernel holds for a socket.
    pub fn of(socket: &Socket) -> io::Result<Self> {
        let congestion = socket.tcp_congestion()?;
        Ok(Self {
            nagle: !socket.tcp_nodelay()?,
            // The kernel doubles a request, to make room for its own bookkeeping.
            send_buffer: Some(socket.send_buffer_size()? / 2),
            receive_buffer: Some(socket.recv_buffer_size()? / 2),
            congestion: Some(String::from_utf8_lossy(&congestion).trim_end_matches('\0').to_owned()),
            rto_min: timer(socket, TCP_RTO_MIN_US).map_or(RtoMin::Kernel, RtoMin::Fixed),
        })
    }

    /// What the kernel makes of these options, found on a socket that never connects.
    pub fn granted(&self) -> io::Result<Self> {
        let socket = scratch_socket()?;
        self.apply(&socket)?;
        Self::of(&socket)
    }

    fn apply_rto_min(&self, socket: &Socket) -> io::Result<()> {
        let wanted = match self.rto_min {
            RtoMin::Kernel => return Ok(()),
            RtoMin::Lowest => Duration::ZERO,
            RtoMin::Fixed(wanted) => wanted,
        };
        let Some(lowest) = LOWEST_RTO_MIN.get_or_init(|| probe_rto_min(socket)) else {
            return Ok(());
        };
        set_timer(socket, TCP_RTO_MIN_US, wanted.max(*lowest))?;
        // An acknowledgement delayed past the peer's timeout would make it retransmit for nothing.
        set_timer(socket, TCP_DELACK_MAX_US, (wanted / 2).max(*lowest))
    }
}

/// The lowest retransmission floor that a socket may have, or `None` if the kernel has no such option.
pub fn lowest_rto_min() -> io::Result<Option<Duration>> {
    if let Some(known) = LOWEST_RTO_MIN.get() {
        return Ok(*known);
    }
    let socket = scratch_socket()?;
    Ok(*LOWEST_RTO_MIN.get_or_init(|| probe_rto_min(&socket)))
}

/// Whether this process may choose the congestion control `name`.
pub fn may_use_congestion(name: &str) -> io::Result<bool> {
    Ok(scratch_socket()?.set_tcp_congestion(name.as_bytes()).is_ok())
}

/// The loaded congestion controls that this process may choose.
pub fn usable_congestion_controls() -> Vec<String> {
    // Some kernels hide the list from containers; the common names stand in for it there.
    std::fs::read_to_string("/proc/sys/net/ipv4/tcp_available_congestion_control")
        .unwrap_or_else(|_| "reno cubic bbr".to_owned())
        .split_whitespace()
        .filter(|name| may_use_congestion(name).unwrap_or(false))
        .map(str::to_owned)
        .collect()
}

const TCP_RTO_MIN_US: libc::c_int = 45;
const TCP_DELACK_MAX_US: libc::c_int = 46;

static LOWEST_RTO_MIN: OnceLock<Option<Duration>> = OnceLock::new();

fn scratch_socket() -> io::Result<Socket> {
    Socket::new(Domain::IPV4, Type::STREAM, None).or_else(|_| Socket::new(Domain::IPV6, Type::STREAM, None))
}

/// The floor is two ticks, and a tick lasts from 1 to 10 ms depending on how the kernel was built.
fn probe_rto_min(socket: &Socket) -> Option<Duration> {
    let accepted = (1..=20)
        .map(Duration::from_millis)
        .find(|&floor| set_timer(socket, TCP_RTO_MIN_US, floor).is_ok())?;
    set_timer(socket, TCP_DELACK_MAX_US, accepted).ok()?;
    // Read back in whole milliseconds, so that setting it again does not round up to a third tick.
    let rounded = timer(socket, TCP_RTO_MIN_US).ok()?;
    Some(Duration::from_millis(rounded.as_millis() as u64))
}

fn set_timer(socket: &Socket, option: libc::c_int, value: Duration) -> io::Result<()> {
    let micros = libc::c_int::try_from(value.as_micros()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let len = size_of_val(&micros) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `micros`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, (&raw const micros).cast(), len)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn timer(socket: &Socket, option: libc::c_int) -> io::Result<Duration> {
    let mut micros: libc::c_uint = 0;
    let mut len = size_of_val(&micros) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `micros`, for which any bytes are valid.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, (&raw mut micros).cast(), &mut len)
    };
    if result == 0 { Ok(Duration::from_micros(micros.into())) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a socket reports after asking for `floor`: an old kernel keeps its own.
    fn where_supported(floor: impl FnOnce(Duration) -> Duration) -> Option<u128> {
        lowest_rto_min().unwrap().map(|lowest| floor(lowest).as_millis())
    }

    fn millis_of(option: libc::c_int, rto_min: RtoMin) -> Option<u128> {
        let socket = scratch_socket().unwrap();
        TcpOptions { rto_min, ..TcpOptions::default() }.apply(&socket).unwrap();
        timer(&socket, option).ok().map(|timer| timer.as_millis())
    }

    #[test]
    fn defaults_turn_nagle_off_and_lower_both_timers_as_far_as_they_go() {
        assert!(!TcpOptions::default().granted().unwrap().nagle);
        assert_eq!(millis_of(TCP_RTO_MIN_US, RtoMin::Lowest), where_supported(|lowest| lowest));
        assert_eq!(millis_of(TCP_DELACK_MAX_US, RtoMin::Lowest), where_supported(|lowest| lowest));
        let half = lowest_rto_min().unwrap().unwrap_or_default() / 2;
        assert!(set_timer(&scratch_socket().unwrap(), TCP_RTO_MIN_US, half).is_err());
    }

    #[test]
    fn acknowledgements_are_delayed_for_half_a_fixed_floor_at_most() {
        let fixed = Duration::from_millis(120);
        assert_eq!(millis_of(TCP_RTO_MIN_US, RtoMin::Fixed(fixed)), where_supported(|_| fixed));
        assert_eq!(millis_of(TCP_DELACK_MAX_US, RtoMin::Fixed(fixed)), where_supported(|_| fixed / 2));
    }

    #[test]
    fn the_kernels_floor_can_be_kept() {
        let untouched = timer(&scratch_socket().unwrap(), TCP_RTO_MIN_US).ok();
        assert_eq!(millis_of(TCP_RTO_MIN_US, RtoMin::Kernel), untouched.map(|timer| timer.as_millis()));
    }

    #[test]
    fn chosen_options_reach_the_socket() {
        let chosen = TcpOptions {
            nagle: true,
            send_buffer: Some(40_960),
            receive_buffer: Some(81_920),
            congestion: Some("reno".to_owned()),
            rto_min: RtoMin::Kernel,
        };
        assert_eq!(TcpOptions { rto_min: RtoMin::Kernel, ..chosen.granted().unwrap() }, chosen);
    }

    #[test]
    fn only_real_congestion_controls_are_usable() {
        assert!(!may_use_congestion("nonesuch").unwrap());
        assert!(usable_congestion_controls().contains(&"reno".to_owned()));
    }
}
