//! The network card by which this host reaches another.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::{fmt, fs};

use ringway::PeerStats;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) name: String,
    pub(crate) address: IpAddr,
    pub(crate) mtu: u32,
    /// `None` if the driver does not say.
    pub(crate) speed_mbit: Option<u32>,
}

impl Card {
    /// The one that leads to those of these peers that are on other hosts, or else loopback. Shared memory takes none.
    pub(crate) fn leading_to<'a>(peers: impl IntoIterator<Item = &'a PeerStats>) -> Option<Card> {
        let addresses = peers.into_iter().filter_map(|peer| peer.address);
        Card::towards(addresses.min_by_key(|address| address.ip().is_loopback())?)
    }

    /// Asks the routing table, and sends nothing.
    fn towards(address: SocketAddr) -> Option<Card> {
        let socket = match address {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        };
        let socket = socket.ok().filter(|socket| socket.connect(address).is_ok())?;
        let source = socket.local_addr().ok()?.ip();
        let name =
            if_addrs::get_if_addrs().ok()?.into_iter().find(|interface| interface.ip() == source)?.name;
        let speed = fs::read_to_string(format!("/sys/class/net/{name}/speed"));
        Some(Card {
            address: source,
            mtu: mtu(&socket, &name)?,
            speed_mbit: speed.ok().and_then(|it| it.trim().parse().ok()),
            name,
        })
    }
}

/// As in `eth0 10.0.0.1, MTU 1500, 10 Gbit/s`.
impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}, MTU {}", self.name, self.address, self.mtu)?;
        self.speed_mbit.map_or(Ok(()), |mbit| write!(f, ", {} Gbit/s", f64::from(mbit) / 1000.0))
    }
}

/// `/sys` may show the cards of another network namespace, so the socket's own is asked.
fn mtu(socket: &UdpSocket, name: &str) -> Option<u32> {
    // SAFETY: all zeroes is a valid request, whose name stays terminated. The call writes only the union's number.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        room.zip(name.bytes()).for_each(|(place, byte)| *place = byte as libc::c_char);
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}
