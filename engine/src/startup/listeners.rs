//! Opens the sockets on which a rank takes its peers' connections.
//!
//! They listen before the addresses are exchanged, so a peer that knows an address can always connect.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ringway_transport::{TcpOptions, Unshared, listen_locally, shielded};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::StartupError;
use super::interfaces::{Interfaces, Link};
use super::rank_info::{Address, Host, RankInfo, fit_in_info};
use crate::SharedMemory;
use crate::config::Settings;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// How often to ask the kernel for a port, which may be free on one address and taken on another.
const AUTOMATIC_PORT_TRIES: usize = 64;

/// One listener for each address, all on one port.
#[derive(Default)]
pub(super) struct Listeners {
    bound: Vec<(Unshared<Socket>, Address)>,
    /// Addresses that may be offered, but that are aliases, found no room in the rank's info or were not ready.
    spare: Vec<Address>,
    /// For shared lanes, with the setting that asks for them. The port is part of its name.
    local: Option<(Unshared<Socket>, SharedMemory)>,
    port: u16,
    tcp: TcpOptions,
}

impl Listeners {
    /// Listens on loopback and the chosen interfaces, on another port than `root_port`.
    pub(super) fn open(
        settings: &Settings,
        interfaces: &Interfaces,
        root_port: Option<u16>,
        shared_memory: SharedMemory,
    ) -> Result<Self, StartupError> {
        // The rendezvous takes its port from the bottom of the range.
        let ports: Vec<_> = match settings.ports.clone() {
            Some(range) => range.rev().collect(),
            None => vec![0; AUTOMATIC_PORT_TRIES],
        };
        let tcp = settings.tcp();
        for port in ports.into_iter().filter(|&port| Some(port) != root_port) {
            match Self::open_on(port, interfaces, &tcp, shared_memory) {
                Ok(listeners) if Some(listeners.port) == root_port => {}
                Ok(listeners) => return Ok(listeners),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) if port == 0 => return Err(StartupError::system("listen for peers", error)),
                Err(error) => return Err(StartupError::system(format!("listen on port {port}"), error)),
            }
        }
        Err(StartupError::Network(match &settings.ports {
            Some(range) => format!(
                "ports = \"{}-{}\" has no free port: a host needs one for each of its ranks, and rank 0's \
                 host one more",
                range.start(),
                range.end()
            ),
            None => "the kernel has no free port to listen on".to_owned(),
        }))
    }

    pub(super) fn info(&self) -> RankInfo {
        let shared_memory = self.local.as_ref().map_or(SharedMemory::Off, |&(_, mode)| mode);
        RankInfo {
            host: Host::of_this_thread(self.addresses().copied().collect(), shared_memory),
            port: self.port,
        }
    }

    pub(super) fn may_offer(&self, ip: IpAddr) -> bool {
        self.addresses().chain(&self.spare).any(|address| address.ip == ip)
    }

    /// Makes sure that the rank's info has `ip`, which reaches another rank, unless the settings rule it out.
    pub(super) fn offer(&mut self, ip: IpAddr) {
        let spare = self.spare.iter().find(|address| address.ip == ip).copied();
        // If the port is taken on that address, peers can still try the others.
        if let Some(address) = spare
            && let Err(error) = self.add(address)
        {
            shielded(|| tracing::warn!(%ip, self.port, %error, "cannot listen on the rendezvous's network"));
        }
        // It moves up to just after loopback, since the last addresses are dropped when the list is too long.
        if let Some(at) = self.bound.iter().skip(1).position(|(_, address)| address.ip == ip) {
            self.bound[1..=at + 1].rotate_right(1);
        }
        while !fit_in_info(self.addresses()) {
            self.spare.extend(self.bound.pop().map(|(_, address)| address));
        }
    }

    /// Closes all but loopback if the job is on `one_host`, and gives the rest. The one for shared lanes comes apart.
    pub(super) fn finish(self, one_host: bool) -> (Vec<Unshared<Socket>>, Option<Unshared<Socket>>) {
        let needed = self.bound.into_iter().filter(|(_, address)| !one_host || address.ip.is_loopback());
        (needed.map(|(listener, _)| listener).collect(), self.local.map(|(listener, _)| listener))
    }

    fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.bound.iter().map(|(_, address)| address)
    }

    fn open_on(
        port: u16,
        interfaces: &Interfaces,
        tcp: &TcpOptions,
        shared_memory: SharedMemory,
    ) -> io::Result<Self> {
        let loopback = |ip| Address { ip, nic: 0, proven: false };
        let of_link = |(link, nic): &(Link, u8)| Address { ip: link.subnet.addr(), nic: *nic, proven: false };
        let spare = interfaces.aliases.iter().map(of_link).collect();
        let mut listeners = Self { bound: Vec::new(), spare, local: None, port, tcp: tcp.clone() };
        if !listeners.add(loopback(Ipv4Addr::LOCALHOST.into()))? {
            listeners.add(loopback(Ipv6Addr::LOCALHOST.into()))?;
        }
        for address in interfaces.chosen.iter().map(of_link) {
            if !(fit_in_info(listeners.addresses().chain([&address])) && listeners.add(address)?) {
                listeners.spare.push(address);
            }
        }
        if listeners.bound.is_empty() {
            return Err(io::Error::other("no interface is up, not even loopback: `ip link set lo up`"));
        }
        if shared_memory != SharedMemory::Off {
            listeners.local = Some((listen_locally(listeners.port)?, shared_memory));
        }
        Ok(listeners)
    }

    /// Gives `false` for an address that cannot be used now, such as one still checked for duplicates.
    fn add(&mut self, address: Address) -> io::Result<bool> {
        // An address that is on two interfaces would collide with itself.
        if self.addresses().any(|bound| bound.ip == address.ip) {
            return Ok(true);
        }
        match listen(SocketAddr::new(address.ip, self.port), &self.tcp) {
            Ok(listener) => {
                self.port = listener.local_addr()?.as_socket().expect("it has an IP address").port();
                self.bound.push((listener, address));
                Ok(true)
            }
            Err(error) if is_unavailable(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

/// Opens a non-blocking listener. The unspecified IPv6 address takes IPv4 connections too.
pub(super) fn listen(address: SocketAddr, tcp: &TcpOptions) -> io::Result<Unshared<Socket>> {
    let socket =
        Unshared::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))?;
    // A fixed port may have an earlier run's closed connections on it, or a launcher's reservation.
    socket.set_reuse_address(address.port() != 0)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    tcp.apply(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Whether [`listen`] failed because this host lacks the address or its IP version.
pub(super) fn is_unavailable(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
}
