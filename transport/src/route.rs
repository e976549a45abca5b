//! One way to reach a listening socket.

use std::net::{IpAddr, SocketAddr};

/// Where to connect, and from where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// The address to bind before connecting, or `None` to let the kernel choose.
    pub local: Option<IpAddr>,
    /// The address to connect to.
    pub remote: SocketAddr,
    /// Whether both ends share one kernel and one network namespace.
    pub same_host: bool,
    /// It leads to the Unix socket that goes with that port, over which memory can be shared.
    pub is_shared: bool,
}
