//! The rendezvous server: collect every rank's addresses, then send each rank the roster.
//!
//! A registered rank waits on its open connection. When descriptors are short it is told to ask again
//! instead, so a job may have more ranks than the server has descriptors.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ringway_protocol::Rank;
use ringway_protocol::handshake::{Answerer, Refusal};
use ringway_transport::{Unshared, shielded};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Resource, getrlimit};

use super::Rendezvous;
use super::connection::{Connection, Event};
use super::message::{EncodedReply, Registration, Reply};
use super::registry::{Admission, Entry, Registry};
use crate::startup::deadline::{Deadline, timespec};
use crate::startup::listeners::Listeners;
use crate::startup::rank_info::HostId;
use crate::startup::roster::Roster;
use crate::startup::supervisor::Supervisor;
use crate::startup::{StartupError, random};

/// The time that a connection has to register.
const REGISTER_WITHIN: Duration = Duration::from_secs(5);
/// The most connections that have not registered. More wait in the listener's backlog.
const MAX_UNREGISTERED: usize = 128;
/// Below this age a connection is not dropped to make room. A real rank that is dropped dials again.
const SAFE_AGE: Duration = Duration::from_millis(250);
/// The time that registered ranks have to fetch the outcome. Whoever does not is found to be lost later.
const DISTRIBUTE_WITHIN: Duration = Duration::from_secs(30);
/// How long a server that cannot resolve its own name waits for a sign that other hosts can.
const FOUND_WITHIN: Duration = Duration::from_secs(5);
/// The most distinct reasons for refusals that an error repeats.
const MAX_REASONS: usize = 4;
const LISTENER: u64 = 0;

/// Connections are numbered in the order of arrival, from 1.
type ConnectionId = u64;

pub(super) fn serve(
    rendezvous: &Rendezvous<'_>,
    listeners: &mut Listeners,
    listener: Unshared<socket2::Socket>,
) -> Result<(Roster, u64), StartupError> {
    let root = rendezvous.root;
    let mut server = Server::new(rendezvous, listeners, listener)?;
    if root.has_static_name() && root.look_up().is_err() {
        server.unresolved_until = Some(Deadline::after(FOUND_WITHIN));
    }
    while !server.registry.is_complete() {
        rendezvous.supervisor.map_or(Ok(()), Supervisor::check)?;
        if server
            .unresolved_until
            .take_if(|limit| limit.has_passed() || server.deadline.has_passed())
            .is_some()
        {
            root.look_up().map_err(|error| root.unresolved(&error))?;
        }
        if server.has_timed_out() {
            return Err(server.give_up());
        }
        server.poll()?;
    }
    let roster = server.registry.roster(random()?);
    server.distribute(&Reply::Roster(&roster).encode())?;
    Ok((roster, server.rejected))
}

struct Server<'a> {
    rendezvous: &'a Rendezvous<'a>,
    /// The listeners for this rank's peers.
    listeners: &'a mut Listeners,
    id: HostId,
    /// It is dropped before the connections. So when the server of a later attempt sees its connection to this one
    /// end, the port is already free.
    listener: Unshared<socket2::Socket>,
    poller: OwnedFd,
    /// No later than the earliest of all registered ranks' deadlines.
    deadline: Deadline,
    /// Set while the root's name does not resolve here, and no other host has come.
    unresolved_until: Option<Deadline>,
    connections: HashMap<ConnectionId, Connection>,
    last_id: ConnectionId,
    /// When each connection that has not registered arrived.
    unregistered: BTreeMap<ConnectionId, Instant>,
    /// The connections that wait for the roster, or are being sent it: each rank's latest.
    waiting: HashMap<Rank, ConnectionId>,
    /// The most connections at a time.
    max_connections: usize,
    registry: Registry,
    /// The encoded roster, and the ranks that do not have it yet.
    outcome: Option<(EncodedReply, HashSet<Rank>)>,
    rejected: u64,
    reasons: Vec<String>,
}

impl<'a> Server<'a> {
    fn new(
        rendezvous: &'a Rendezvous<'a>,
        listeners: &'a mut Listeners,
        listener: Unshared<socket2::Socket>,
    ) -> Result<Self, StartupError> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&poller, &*listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)
            .map_err(failed)?;
        if let Some(supervisor) = rendezvous.supervisor {
            // It shares the listener's key, since its events only have to end the wait.
            epoll::add(&poller, supervisor, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)
                .map_err(failed)?;
        }
        let mut server = Self {
            rendezvous,
            id: listeners.info().host.id,
            listeners,
            listener,
            poller,
            deadline: rendezvous.deadline,
            unresolved_until: None,
            connections: HashMap::new(),
            last_id: LISTENER,
            unregistered: BTreeMap::new(),
            waiting: HashMap::new(),
            max_connections: max_connections(),
            registry: Registry::new(rendezvous.size),
            outcome: None,
            rejected: 0,
            reasons: Vec::new(),
        };
        server.register_own_info();
        Ok(server)
    }

    fn register_own_info(&mut self) {
        let Rendezvous { rank, attempt, deadline, .. } = *self.rendezvous;
        self.registry.admit(rank, Entry { info: self.listeners.info(), attempt, deadline });
    }

    fn has_timed_out(&mut self) -> bool {
        if self.deadline.has_passed() {
            // The rank whose timeout set the deadline may have left since.
            self.deadline = self.rendezvous.deadline;
            self.registry.deadlines().for_each(|deadline| self.deadline.shorten(deadline.remaining()));
        }
        self.deadline.has_passed()
    }

    fn poll(&mut self) -> Result<(), StartupError> {
        let backlog_is_empty = self.accept()?;
        // While connections wait in the backlog, wake early to drop the oldest one that has not registered.
        let lifetime = if backlog_is_empty { REGISTER_WITHIN } else { SAFE_AGE };
        let oldest = self.unregistered.values().next().map_or(Duration::ZERO, Instant::elapsed);
        let wait = lifetime.saturating_sub(oldest).min(self.deadline.remaining());
        let wait = self.unresolved_until.map_or(wait, |limit| wait.min(limit.remaining()));
        let mut events = Vec::with_capacity(256);
        match epoll::wait(&self.poller, spare_capacity(&mut events), Some(&timespec(wait))) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(failed(error)),
        }
        for event in events {
            self.advance(event.data.u64())?;
        }
        while let Some((&id, arrived)) = self.unregistered.first_key_value()
            && arrived.elapsed() >= if self.is_full() { SAFE_AGE } else { REGISTER_WITHIN }
        {
            self.reject("a connection stayed silent".to_owned());
            self.remove(id);
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.unregistered.len() >= MAX_UNREGISTERED || self.connections.len() >= self.max_connections
    }

    /// Accepts connections while there is room, and gives whether that was all of them.
    fn accept(&mut self) -> Result<bool, StartupError> {
        while !self.is_full() {
            let accept = || accept_with(&*self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let accepted = Unshared::open(|| accept().map(TcpStream::from));
            let socket = match accepted.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => return Ok(true),
                // These belong to the one connection, which is gone.
                Err(Errno::CONNABORTED | Errno::PROTO | Errno::NETUNREACH | Errno::HOSTUNREACH) => continue,
                Err(Errno::MFILE) if !self.unregistered.is_empty() => {
                    self.max_connections = self.connections.len();
                    break;
                }
                Err(error) => return Err(failed(error)),
            };
            self.last_id += 1;
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(&self.poller, &*socket, EventData::new_u64(self.last_id), interest).map_err(failed)?;
            let handshake = Answerer::new(&self.rendezvous.credentials, 0, random()?);
            self.connections.insert(self.last_id, Connection::new(socket, handshake));
            self.unregistered.insert(self.last_id, Instant::now());
        }
        Ok(false)
    }

    /// Fails if a later attempt has replaced this rank.
    fn advance(&mut self, id: ConnectionId) -> Result<(), StartupError> {
        while let Some(connection) = self.connections.get_mut(&id)
            && let Some(event) = connection.advance()
        {
            let rank = connection.rank();
            let waiter = rank.filter(|rank| self.waiting.get(rank) == Some(&id));
            match (event, waiter, &mut self.outcome) {
                (Event::Registered(rank, registration), ..) => {
                    if let Some(reply) = self.register(id, rank, *registration)? {
                        self.connections.entry(id).and_modify(|connection| connection.reply(&reply));
                    }
                    continue;
                }
                (Event::Altered, ..) => {
                    connection.reply(&Reply::Altered.encode());
                    self.reject("a registration was altered on its way".to_owned());
                    continue;
                }
                (Event::Refused(refusal), ..) => self.reject(refusal.to_string()),
                (Event::Answered | Event::Ended, Some(rank), Some((_, unserved))) => {
                    unserved.remove(&rank);
                }
                // It has died, and its scheduler may start it again.
                (Event::Ended, Some(rank), None) => self.registry.remove(rank),
                (Event::Ended, None, _) if rank.is_none() => self.rejected += 1,
                _ => {}
            }
            self.remove(id);
        }
        Ok(())
    }

    /// Gives the reply, unless the client is to wait for the roster.
    fn register(
        &mut self,
        id: ConnectionId,
        rank: Rank,
        registration: Registration,
    ) -> Result<Option<EncodedReply>, StartupError> {
        let Registration { size, time_left, attempt, source, dialled, info } = registration;
        self.unregistered.remove(&id);
        let Rendezvous { rank: own_rank, size: own_size, .. } = *self.rendezvous;
        if size != own_size || rank >= own_size {
            self.reject(format!("rank {rank} was given size {size} and rank {own_rank} size {own_size}"));
            return Ok(Some(Reply::OtherSize(own_size).encode()));
        }
        if let Some((outcome, unserved)) = &self.outcome {
            if unserved.contains(&rank) && !self.registry.is_taken(rank, &info) {
                self.waiting.insert(rank, id);
                return Ok(Some(outcome.clone()));
            }
            // A quick rank may be starting its next engine already.
            return Ok(Some(Reply::Later(self.registry.absent()).encode()));
        }
        let is_remote = info.host.id != self.id;
        match self.registry.admit(rank, Entry { info, attempt, deadline: Deadline::after(time_left) }) {
            Admission::Admitted { superseded } => self.dismiss(&superseded)?,
            Admission::Superseded => {
                self.reject(format!("rank {rank} was left over from an earlier attempt"));
                return Ok(Some(Reply::Superseded.encode()));
            }
            Admission::RankTaken => {
                self.reject(Refusal::RankTwice { rank }.to_string());
                return Ok(Some(Reply::RankTaken.encode()));
            }
        }
        if is_remote {
            self.note_route(source, dialled);
        }
        self.deadline.shorten(time_left);
        if self.waiting.len() >= self.max_connections / 2 {
            return Ok(Some(Reply::Later(self.registry.absent()).encode()));
        }
        self.waiting.insert(rank, id);
        Ok(None)
    }

    /// Tells ranks that a later attempt has replaced them, and fails if this rank is one.
    fn dismiss(&mut self, ranks: &[Rank]) -> Result<(), StartupError> {
        let connections = ranks.iter().filter_map(|rank| self.waiting.remove(rank)).collect();
        self.reply_to(connections, &Reply::Superseded.encode())?;
        if ranks.contains(&self.rendezvous.rank) { Err(self.rendezvous.superseded()) } else { Ok(()) }
    }

    /// Marks the two ends of a connection from another host, and offers this host's end.
    fn note_route(&mut self, source: IpAddr, dialled: IpAddr) {
        self.unresolved_until = None;
        // If the dialled address is not this host's, it was translated, and the way back shows the real one.
        let own_end = if self.listeners.may_offer(dialled) { Some(dialled) } else { address_towards(source) };
        self.registry.prove(source);
        if let Some(own_end) = own_end
            && self.registry.prove(own_end)
        {
            self.listeners.offer(own_end);
            self.register_own_info();
        }
    }

    fn distribute(&mut self, roster: &EncodedReply) -> Result<(), StartupError> {
        self.deadline = Deadline::after(DISTRIBUTE_WITHIN);
        self.unresolved_until = None;
        let clients = (0..self.rendezvous.size).filter(|&rank| rank != self.rendezvous.rank);
        self.outcome = Some((roster.clone(), clients.collect()));
        self.reply_to(self.waiting.values().copied().collect(), roster)?;
        while self.outcome.as_ref().is_some_and(|(_, unserved)| !unserved.is_empty())
            && !self.deadline.has_passed()
        {
            self.poll()?;
        }
        Ok(())
    }

    fn give_up(&mut self) -> StartupError {
        let absent = self.registry.absent();
        let reply = Reply::GaveUp(absent.clone()).encode();
        // The missing ranks are the error to report.
        let _ = self.reply_to(self.waiting.values().copied().collect(), &reply);
        let mut detail = String::new();
        if !self.reasons.is_empty() {
            let (rank, reasons) = (self.rendezvous.rank, self.reasons.join(", and "));
            detail = format!("; rank {rank} turned connections away because {reasons}");
        }
        absent.into_error(self.deadline.elapsed(), detail)
    }

    fn reply_to(&mut self, connections: Vec<ConnectionId>, reply: &EncodedReply) -> Result<(), StartupError> {
        for id in connections {
            self.connections.entry(id).and_modify(|connection| connection.reply(reply));
            self.advance(id)?;
        }
        Ok(())
    }

    fn reject(&mut self, reason: String) {
        self.rejected += 1;
        if self.reasons.len() < MAX_REASONS && !self.reasons.contains(&reason) {
            shielded(|| tracing::warn!(reason, "turned a connection away from the rendezvous"));
            self.reasons.push(reason);
        }
    }

    fn remove(&mut self, id: ConnectionId) {
        self.unregistered.remove(&id);
        if let Some(rank) = self.connections.remove(&id).and_then(|connection| connection.rank())
            && self.waiting.get(&rank) == Some(&id)
        {
            self.waiting.remove(&rank);
        }
    }
}

/// The address that the kernel would send from. Connecting a UDP socket sends nothing.
fn address_towards(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 1)).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

/// Takes three quarters of the free descriptors, since the application's other threads need some too.
fn max_connections() -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    (limit.saturating_sub(open) / 4 * 3).max(1)
}

fn failed(error: Errno) -> StartupError {
    StartupError::system("hold the rendezvous", error)
}
