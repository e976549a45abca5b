//! The runtime's part in judging stalls, for which `Reach` in the protocol holds the rule: taking in the answers
//! to probes, and saying why a lane failed.

use std::io;
use std::net::IpAddr;

use ringway_protocol::{Rank, Timeout};
use ringway_transport::{Health, Socket};

use super::State;
use super::mail::Order;

/// Every network carries a packet of this size, and a timeout's heartbeats come to less.
const SMALL_BYTES: u64 = 512;

/// Ordinary loss hardly ever takes the same packet this many times in a row.
const PERSISTENT_TIMEOUTS: u32 = 3;

impl State {
    /// The address that the control lane to a peer leads to, once it is open.
    pub(super) fn control_address(&self, peer: Rank) -> Option<IpAddr> {
        self.links.get(&peer).map(|link| link.socket.remote())
    }

    /// The peer runs, and can be reached at the address that a lane asked about.
    pub(super) fn handle_probe_answered(&mut self, peer: Rank, address: Option<IpAddr>) {
        if let Some(address) = address {
            self.order_all(|| Order::ProbeAnswered(peer, address));
        }
        if address != self.control_address(peer) {
            return;
        }
        let is_draining = |health: Health| health.unacked_bytes > SMALL_BYTES && health.timeouts == 0;
        if self.links.get(&peer).is_some_and(|link| is_draining(link.socket.health())) {
            // The lane is not stuck. Our pings wait behind our data, and the peer's own ticks are slower or off.
            self.endpoint.handle_heard(peer);
        } else {
            self.endpoint.handle_probe_answered(peer);
        }
    }

    /// Ends a link whose control lane has stalled for too long.
    pub(super) fn time_out_link(&mut self, peer: Rank, timeout: Timeout) {
        if let Some(link) = self.links.get(&peer) {
            self.endpoint.handle_broken(peer, &explain_timeout("connection", &*link.socket, timeout));
        }
    }
}

/// Says why a stall of this `kind` of connection was fatal.
pub(super) fn explain_timeout(kind: &str, socket: &dyn Socket, timeout: Timeout) -> String {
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
pub(super) fn explain_break(kind: &str, socket: &dyn Socket, error: &io::Error) -> String {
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
