//! One way to reach a listening socket.

use std::net::{IpAddr, SocketAddr};

/// Where to connect, and from where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address to bind before connecting, or `None` to let the kernel choose.
    pub local: Option<IpAddr>,
    /// The address to connect to.
    pub remote: SocketAddr,
    /// Whether both ends share one kernel and one network namespace.
    pub same_host: bool,
}
