//! TCP's part in judging stalls, for which `Reach` in the protocol holds the rule: taking in the answers
//! to probes, and saying why a lane failed.

use std::io;
use std::net::IpAddr;

use ringway_protocol::{Rank, Timeout};
use ringway_transport::{Health, Socket};

use crate::core::Port;
use crate::lane::Order;

/// Every network carries a packet of this size, and a timeout's heartbeats come to less.
const SMALL_BYTES: u64 = 512;

/// Ordinary loss hardly ever takes the same packet this many times in a row.
const PERSISTENT_TIMEOUTS: u32 = 3;

/// The address that the control connection to a peer leads to, once it is open.
pub(in crate::lane) fn control_address(port: &mut Port<'_>, peer: Rank) -> Option<IpAddr> {
    port.tcp_lane(peer).map(|lane| lane.writer().socket().remote())
}

/// The peer runs, and can be reached at the address that a lane asked about.
pub(in crate::lane) fn handle_probe_answered(port: &mut Port<'_>, peer: Rank, address: Option<IpAddr>) {
    if let Some(address) = address {
        port.parts().work.order_all(|| Order::ProbeAnswered(peer, address));
    }
    if address != control_address(port, peer) {
        return;
    }
    let is_draining = |health: Health| health.unacked_bytes > SMALL_BYTES && health.timeouts == 0;
    if port.tcp_lane(peer).is_some_and(|lane| is_draining(lane.writer().socket().health())) {
        // The connection is not stuck. Our pings wait behind our data, and the peer's own ticks are slower or off.
        port.handle_heard(peer);
    } else {
        port.handle_probe_answered(peer);
    }
}

/// Ends a lane whose control connection has stalled for too long.
pub(in crate::lane) fn time_out(port: &mut Port<'_>, peer: Rank, timeout: Timeout) {
    if let Some(lane) = port.tcp_lane(peer) {
        let reason = explain_timeout("connection", &**lane.writer().socket(), timeout);
        port.handle_broken(peer, &reason);
    }
}

/// Ends a lane that has this trouble, once the reader has taken what has arrived on it.
pub(in crate::lane) fn sever(port: &mut Port<'_>, peer: Rank, trouble: String) {
    if let Some(lane) = port.tcp_lane(peer) {
        lane.writer().sever(trouble);
    }
}

/// Says why a stall of this `kind` of connection was fatal.
pub(in crate::lane) fn explain_timeout(kind: &str, socket: &dyn Socket, timeout: Timeout) -> String {
    let (health, remote) = (socket.health(), socket.remote());
    match timeout {
        Timeout::OutOfReach if health.timeouts > 0 || health.unanswered_probes > 0 => format!(
            "it did not answer within peer_timeout, nor did its host at {remote}: the host or the network is down, \
             or a firewall drops the packets"
        ),
        Timeout::OutOfReach => format!(
            "it did not answer within peer_timeout, though its host at {remote} does: the process may be stopped, \
             or short of CPU or memory"
        ),
        Timeout::Stuck => format!(
            "its {kind} at {remote} carried nothing for peer_timeout, though new connections get through: {}",
            likely_cause(&health).unwrap_or_else(|| {
                "a firewall may have forgotten it, or the MTU on its side may be too large for the network".into()
            })
        ),
    }
}

/// Says that this `kind` of connection broke.
pub(in crate::lane) fn explain_break(kind: &str, socket: &dyn Socket, error: &io::Error) -> String {
    // A peer that gets nothing from us gives up first, and resets the connection.
    let cause =
        likely_cause(&socket.health()).map_or(String::new(), |cause| format!("; before that, {cause}"));
    format!("its {kind} at {} broke: {error}{cause}", socket.remote())
}

/// What the counters show, if the network keeps dropping one of our packets.
fn likely_cause(health: &Health) -> Option<String> {
    let Health { timeouts, mtu_bytes, .. } = *health;
    (timeouts >= PERSISTENT_TIMEOUTS).then(|| match health.unacked_bytes {
        ..=SMALL_BYTES => format!("a small packet was lost {timeouts} times in a row, as when a firewall drops it"),
        _ => format!(
            "a large packet was lost {timeouts} times in a row, so check that the whole path carries this host's \
             MTU of {mtu_bytes}, and that no firewall drops the connection"
        ),
    })
}
