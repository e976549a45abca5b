//! TCP keepalive, set so that it keeps connections alive and does not end them. Whether a peer is lost is for the
//! engine to judge, because the kernel's clock runs on while a job is suspended.

use std::io;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

/// An idle connection is probed this many times in a timeout. Between two heartbeats only a few probes may go
/// unanswered: they share a counter with the probes for bytes that cannot leave the host, which ends at 15.
const PROBES_PER_TIMEOUT: u32 = 15;

/// The kernel counts in whole seconds, and firewalls forget a connection after a few minutes.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);
const PERIOD_WITHOUT_TIMEOUT: Duration = Duration::from_secs(2);

/// The most that the kernel accepts.
const MAX_PROBES: u32 = 127;
const MAX_USER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(super) struct Keepalive {
    /// How long the kernel sends unacknowledged bytes again before it breaks their connection.
    retransmit_limit: Duration,
}

impl Keepalive {
    pub(super) fn of_this_host() -> Keepalive {
        let setting = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_retries2").ok();
        let retries: u8 = setting.and_then(|text| text.trim().parse().ok()).unwrap_or(15);
        // The kernel reckons with pauses that double from 200 ms up to two minutes.
        let pause = |retry: u8| Duration::from_millis(200 << retry.min(10)).min(Duration::from_secs(120));
        Keepalive { retransmit_limit: (0..=retries).map(pause).sum() }
    }

    pub(super) fn apply(self, socket: &Socket, timeout: Option<Duration>) -> io::Result<()> {
        let period = timeout.map_or(PERIOD_WITHOUT_TIMEOUT, |timeout| timeout / PROBES_PER_TIMEOUT);
        let period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(period).with_interval(period).with_retries(MAX_PROBES),
        )?;
        // This stops the kernel from giving up before the engine does. It is set only where it is needed, since
        // it also makes the sockets of a dead process linger.
        if timeout.is_none_or(|timeout| timeout > self.retransmit_limit / 2) {
            socket.set_tcp_user_timeout(Some(MAX_USER_TIMEOUT))?;
        }
        Ok(())
    }
}
