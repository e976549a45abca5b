//! Where the rendezvous is, and which rank serves it.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use bytes::Buf;
use ringway_protocol::Rank;
use ringway_transport::{TcpOptions, Unshared};

use crate::startup::StartupError;
use crate::startup::listeners::{is_unavailable, listen};

/// Below the kernel's automatic ports, Kubernetes' node ports, and torch's 29400 and 29500.
const DERIVED_PORTS: RangeInclusive<u16> = 20_000..=28_999;
/// The server takes the first of this many derived ports that is free.
const DERIVED_PORT_CHOICES: usize = 4;

#[derive(Debug, PartialEq)]
pub(in crate::startup) struct Root {
    host: String,
    /// At least one.
    ports: Vec<u16>,
    site: Site,
}

/// What named the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::startup) enum Site {
    /// The `root` setting, which names the port too.
    Setting,
    /// The launcher says that all ranks are on this host.
    ThisHost,
    /// `MASTER_ADDR`. Nodes may each know rank 0's host by another address, and that host itself by loopback.
    MasterAddr,
    /// The first node of a Slurm step. Rank 0 may be on another, so each rank is told its role.
    FirstNode(Role),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::startup) enum Role {
    Server,
    Client,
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
        Self { host: host.to_owned(), ports: vec![port], site: Site::Setting }.with_scope_checked()
    }

    /// Picks ports on `host` that every rank of `job` arrives at by itself, other than `foreign_port`.
    pub(in crate::startup) fn derive(
        site: Site,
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
        Self { host: unbracket(host).unwrap_or(host).to_owned(), ports, site }.with_scope_checked()
    }

    pub(in crate::startup) fn first_port(&self) -> u16 {
        self.ports[0]
    }

    /// Whether only this host can take part.
    pub(in crate::startup) fn is_loopback(&self) -> bool {
        self.own_address().is_some_and(|ip| ip.is_loopback())
    }

    pub(in crate::startup) fn role(&self, rank: Rank) -> Role {
        match self.site {
            Site::FirstNode(role) => role,
            _ if rank == 0 => Role::Server,
            _ => Role::Client,
        }
    }

    pub(super) fn ports(&self) -> &[u16] {
        &self.ports
    }

    /// Whether the ports are our own guess, where somebody else may well be listening.
    pub(super) fn is_derived(&self) -> bool {
        self.site != Site::Setting
    }

    /// Whether the name should resolve from the start. A pod's name appears only once the pod runs.
    pub(super) fn has_static_name(&self) -> bool {
        matches!(self.site, Site::FirstNode(_))
    }

    /// Does by itself what `rank` would do first: listens, or looks the host up.
    pub(in crate::startup) fn try_out(&self, rank: Rank) -> Result<(), StartupError> {
        match self.look_up() {
            Err(error) if self.has_static_name() => return Err(self.unresolved(&error)),
            found if self.role(rank) == Role::Client => {
                return self.addresses(found.unwrap_or_default()).map(drop);
            }
            _ => {}
        }
        let listener = self.ports.iter().find_map(|&port| self.listen(port).transpose());
        listener.unwrap_or_else(|| Err(self.in_use(rank, ""))).map(drop)
    }

    pub(super) fn in_use(&self, rank: Rank, detail: &str) -> StartupError {
        StartupError::Network(format!(
            "rank {rank} cannot listen at {self}: the port is in use{detail}; set RINGWAY_ROOT to a free one"
        ))
    }

    /// Gives `None` if the port is taken.
    pub(super) fn listen(&self, port: u16) -> Result<Option<Unshared<socket2::Socket>>, StartupError> {
        // An address that is not ours may be translated to one that is.
        let everywhere: &[IpAddr] = if self.is_loopback() {
            &[]
        } else {
            &[Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()]
        };
        let outcome = (self.own_address().iter().chain(everywhere))
            .map(|&ip| listen(SocketAddr::new(ip, port), &TcpOptions::default()))
            .find(|outcome| !outcome.as_ref().is_err_and(is_unavailable))
            .unwrap_or_else(|| Err(ErrorKind::AddrNotAvailable.into()));
        match outcome {
            Ok(listener) => Ok(Some(listener)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(StartupError::system(format!("listen at {self}"), error)),
        }
    }

    /// Where the would-be server finds whoever has taken `port`.
    pub(super) fn port_owner(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.own_address().unwrap_or(Ipv4Addr::LOCALHOST.into()), port)
    }

    /// Looks the host up afresh, since its name may appear only once it is running. The ports are 0.
    pub(super) fn look_up(&self) -> io::Result<Vec<SocketAddr>> {
        match self.literal() {
            Some(ip) => Ok(vec![SocketAddr::new(ip, 0)]),
            None => Ok((self.host.as_str(), 0).to_socket_addrs()?.collect()),
        }
    }

    /// What to dial, in order, given what [`Self::look_up`] has `found`.
    pub(super) fn addresses(&self, mut found: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, StartupError> {
        let own_name = rustix::system::uname();
        if found.is_empty() && own_name.nodename().to_bytes().eq_ignore_ascii_case(self.host.as_bytes()) {
            found.push((Ipv4Addr::LOCALHOST, 0).into());
        }
        if !found.is_empty() && found.iter().all(lacks_scope) {
            return Err(self.needs_scope(found[0].ip()));
        }
        let with_port = |mut address: SocketAddr, port| {
            address.set_port(port);
            address
        };
        Ok(self.ports.iter().flat_map(|&port| found.iter().map(move |&at| with_port(at, port))).collect())
    }

    /// The error for a static name that does not resolve.
    pub(super) fn unresolved(&self, cause: &io::Error) -> StartupError {
        self.blame(&format!(
            "which does not resolve ({cause}): use `srun --mpi=pmi2`, or set RINGWAY_ROOT to the address of \
             rank 0's node and a free port"
        ))
    }

    /// The one address to listen on, if there is one. A name is not looked up for this: on its own host it
    /// often gives 127.0.1.1, or nothing.
    fn own_address(&self) -> Option<IpAddr> {
        self.literal().filter(|_| matches!(self.site, Site::Setting | Site::ThisHost))
    }

    fn literal(&self) -> Option<IpAddr> {
        let localhost = self.host.eq_ignore_ascii_case("localhost");
        if localhost { Some(Ipv4Addr::LOCALHOST.into()) } else { self.host.parse().ok() }
    }

    /// Refuses a link-local address that names none of this host's interfaces. No name server is asked.
    fn with_scope_checked(self) -> Result<Self, StartupError> {
        let unscoped = self.host.split('%').next().and_then(|ip| ip.parse::<Ipv6Addr>().ok());
        match unscoped.filter(Ipv6Addr::is_unicast_link_local) {
            Some(ip) if self.look_up().unwrap_or_default().iter().all(lacks_scope) => {
                Err(self.needs_scope(ip.into()))
            }
            _ => Ok(self),
        }
    }

    fn needs_scope(&self, ip: IpAddr) -> StartupError {
        self.blame(&format!(
            "which is link-local and needs the name of one of this host's interfaces: set RINGWAY_ROOT as in \
             [{ip}%eth0]:{}, or to an address that is not link-local",
            self.first_port()
        ))
    }

    fn blame(&self, problem: &str) -> StartupError {
        let variable = match self.site {
            Site::Setting | Site::ThisHost => "RINGWAY_ROOT",
            Site::MasterAddr => "MASTER_ADDR",
            Site::FirstNode(_) => "SLURM_STEP_NODELIST",
        };
        StartupError::environment(variable, format!("puts the rendezvous on {:?}, {problem}", self.host))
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

fn lacks_scope(address: &SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(address) if address.ip().is_unicast_link_local() && address.scope_id() == 0)
}

fn unbracket(host: &str) -> Option<&str> {
    host.strip_prefix('[')?.strip_suffix(']')
}
