//! Where rank 0 holds the rendezvous.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::ops::RangeInclusive;

use bytes::Buf;
use ringway_transport::TcpOptions;

use crate::startup::StartupError;
use crate::startup::listeners::{is_unavailable, listen};

/// Below the kernel's automatic ports, Kubernetes' node ports, and torch's 29400 and 29500.
const DERIVED_PORTS: RangeInclusive<u16> = 20_000..=28_999;
/// Rank 0 takes the first of this many derived ports that is free.
const DERIVED_PORT_CHOICES: usize = 4;

#[derive(Debug, PartialEq)]
pub(in crate::startup) struct Root {
    host: String,
    /// At least one.
    ports: Vec<u16>,
    /// Whether the ports are our own guess, where somebody else may well be listening.
    pub(super) derived: bool,
}

impl Root {
    /// Reads the `root` setting.
    pub(in crate::startup) fn parse(text: &str) -> Result<Self, StartupError> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| {
            let host = unbracket(host).or((!host.contains(':')).then_some(host))?;
            Some((host, port.parse::<u16>().ok()?)).filter(|&(host, port)| !host.is_empty() && port != 0)
        });
        let (host, port) = parts.ok_or_else(|| {
            let problem =
                format!("= {text:?} must be rank 0's host and port, as in node1:7000 or [fd00::1]:7000");
            StartupError::environment("RINGWAY_ROOT", problem)
        })?;
        Ok(Self { host: host.to_owned(), ports: vec![port], derived: false })
    }

    /// Picks ports on `host` that every rank of `job` arrives at by itself, other than `foreign_port`.
    pub(in crate::startup) fn derive(
        host: &str,
        job: &str,
        allowed: Option<RangeInclusive<u16>>,
        foreign_port: Option<u16>,
    ) -> Result<Self, StartupError> {
        let candidates: Vec<_> = match allowed {
            Some(range) => range.take(DERIVED_PORT_CHOICES).collect(),
            None => (blake3::hash(job.as_bytes()).as_bytes().chunks(4).take(DERIVED_PORT_CHOICES))
                .map(|mut word| {
                    DERIVED_PORTS.start() + (word.get_u32_le() % DERIVED_PORTS.len() as u32) as u16
                })
                .collect(),
        };
        let ports: Vec<_> = candidates.into_iter().filter(|&port| Some(port) != foreign_port).collect();
        if ports.is_empty() {
            return Err(StartupError::environment("RINGWAY_PORTS", "allows only the launcher's own port"));
        }
        Ok(Self { host: unbracket(host).unwrap_or(host).to_owned(), ports, derived: true })
    }

    pub(in crate::startup) fn first_port(&self) -> u16 {
        self.ports[0]
    }

    /// Whether only this host can attend.
    pub(in crate::startup) fn is_loopback(&self) -> bool {
        self.literal().is_some_and(|ip| ip.is_loopback())
    }

    /// Gives `None` if every port is taken.
    pub(super) fn listen(&self) -> Result<Option<TcpListener>, StartupError> {
        // A name is not looked up: on its own host it often gives 127.0.1.1, or nothing. An address
        // that is not ours may be translated to one that is.
        let everywhere: &[IpAddr] = if self.is_loopback() {
            &[]
        } else {
            &[Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()]
        };
        for &port in &self.ports {
            let outcome = (self.literal().iter().chain(everywhere))
                .map(|&ip| listen(SocketAddr::new(ip, port), &TcpOptions::default()))
                .find(|outcome| !outcome.as_ref().is_err_and(is_unavailable))
                .unwrap_or_else(|| Err(ErrorKind::AddrNotAvailable.into()));
            match outcome {
                Ok(listener) => return Ok(Some(listener)),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(StartupError::system(format!("listen at {self}"), error)),
            }
        }
        Ok(None)
    }

    /// Looks the host up afresh, since its name may appear only once rank 0 is running.
    pub(super) fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let ips = match self.literal() {
            Some(ip) => vec![ip],
            None if self.names_this_host() => vec![Ipv4Addr::LOCALHOST.into()],
            None => (self.host.as_str(), 0).to_socket_addrs()?.map(|address| address.ip()).collect(),
        };
        Ok(self.ports.iter().flat_map(|&port| ips.iter().map(move |&ip| SocketAddr::new(ip, port))).collect())
    }

    fn literal(&self) -> Option<IpAddr> {
        let localhost = self.host.eq_ignore_ascii_case("localhost");
        if localhost { Some(Ipv4Addr::LOCALHOST.into()) } else { self.host.parse().ok() }
    }

    /// Whether the name is this host's own, and has no address.
    fn names_this_host(&self) -> bool {
        rustix::system::uname().nodename().to_bytes().eq_ignore_ascii_case(self.host.as_bytes())
            && (self.host.as_str(), 0).to_socket_addrs().is_err()
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.escape_debug();
        if self.host.contains(':') { write!(f, "[{host}]") } else { write!(f, "{host}") }?;
        let ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        write!(f, ":{}", ports.join("/"))
    }
}

fn unbracket(host: &str) -> Option<&str> {
    host.strip_prefix('[')?.strip_suffix(']')
}
