//! The rendezvous as its host sees it: collect every rank's card, then hand out the roster.
//!
//! A registered rank waits on its open connection. When descriptors are short it is told to ask again
//! instead, so a job may have more ranks than the host has descriptors.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ringway_protocol::Rank;
use ringway_protocol::handshake::{Answerer, Refusal};
use ringway_transport::shielded;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Resource, getrlimit};

use super::Rendezvous;
use super::message::{EncodedReply, Registration, Reply};
use super::registry::{Admission, Entry, Registry};
use super::visit::{Event, Visit};
use crate::startup::card::HostId;
use crate::startup::deadline::{Deadline, timespec};
use crate::startup::listeners::Listeners;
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
const HAND_OUT_WITHIN: Duration = Duration::from_secs(30);
/// How long a host that cannot resolve its own name waits for a sign that other hosts can.
const FOUND_WITHIN: Duration = Duration::from_secs(5);
/// The most distinct reasons for refusals that an error repeats.
const MAX_REASONS: usize = 4;
const LISTENER: u64 = 0;

/// Visits are numbered in the order of arrival, from 1.
type VisitId = u64;

pub(super) fn serve(
    rendezvous: &Rendezvous<'_>,
    listeners: &mut Listeners,
    listener: TcpListener,
) -> Result<(Roster, u64), StartupError> {
    let root = rendezvous.root;
    let mut host = Host::new(rendezvous, listeners, listener)?;
    if root.has_standing_name() && root.look_up().is_err() {
        host.unfound = Some(Deadline::after(FOUND_WITHIN));
    }
    while !host.registry.is_complete() {
        rendezvous.supervisor.map_or(Ok(()), Supervisor::check)?;
        if host.unfound.take_if(|unfound| unfound.has_passed() || host.deadline.has_passed()).is_some() {
            root.look_up().map_err(|error| root.unresolved(&error))?;
        }
        if host.has_timed_out() {
            return Err(host.give_up());
        }
        host.turn()?;
    }
    let roster = host.registry.roster(random()?);
    host.hand_out(&Reply::Roster(&roster).encode())?;
    Ok((roster, host.turned_away))
}

struct Host<'a> {
    rendezvous: &'a Rendezvous<'a>,
    /// Those for this rank's peers.
    listeners: &'a mut Listeners,
    id: HostId,
    /// It closes before the visits do, so a later attempt's host finds the port free once it is hung up on.
    listener: TcpListener,
    poller: OwnedFd,
    /// No later than the earliest of all registered ranks' deadlines.
    deadline: Deadline,
    /// Set while the root's name does not resolve here, and no other host has come.
    unfound: Option<Deadline>,
    visits: HashMap<VisitId, Visit>,
    last_id: VisitId,
    /// When each visit that has not registered arrived.
    unregistered: BTreeMap<VisitId, Instant>,
    /// The visits that wait for the roster, or are being sent it: each rank's latest.
    waiting: HashMap<Rank, VisitId>,
    /// The most visits at a time.
    room: usize,
    registry: Registry,
    /// The encoded roster, and the ranks that do not have it yet.
    outcome: Option<(EncodedReply, HashSet<Rank>)>,
    turned_away: u64,
    reasons: Vec<String>,
}

impl<'a> Host<'a> {
    fn new(
        rendezvous: &'a Rendezvous<'a>,
        listeners: &'a mut Listeners,
        listener: TcpListener,
    ) -> Result<Self, StartupError> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&poller, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)
            .map_err(failed)?;
        if let Some(supervisor) = rendezvous.supervisor {
            // Like the listener, it only has to end the wait.
            epoll::add(&poller, supervisor, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)
                .map_err(failed)?;
        }
        let mut host = Self {
            rendezvous,
            id: listeners.card().host.id,
            listeners,
            listener,
            poller,
            deadline: rendezvous.deadline,
            unfound: None,
            visits: HashMap::new(),
            last_id: LISTENER,
            unregistered: BTreeMap::new(),
            waiting: HashMap::new(),
            room: room_for_visits(),
            registry: Registry::new(rendezvous.size),
            outcome: None,
            turned_away: 0,
            reasons: Vec::new(),
        };
        host.register_own_card();
        Ok(host)
    }

    fn register_own_card(&mut self) {
        let Rendezvous { rank, attempt, deadline, .. } = *self.rendezvous;
        self.registry.admit(rank, Entry { card: self.listeners.card(), attempt, deadline });
    }

    fn has_timed_out(&mut self) -> bool {
        if self.deadline.has_passed() {
            // The rank that set it may have left since.
            self.deadline = self.rendezvous.deadline;
            self.registry.deadlines().for_each(|deadline| self.deadline.shorten(deadline.remaining()));
        }
        self.deadline.has_passed()
    }

    fn turn(&mut self) -> Result<(), StartupError> {
        let backlog_is_empty = self.admit()?;
        // Waking early from a full house lets the oldest stranger make room.
        let lifetime = if backlog_is_empty { REGISTER_WITHIN } else { SAFE_AGE };
        let oldest = self.unregistered.values().next().map_or(Duration::ZERO, Instant::elapsed);
        let wait = lifetime.saturating_sub(oldest).min(self.deadline.remaining());
        let wait = self.unfound.map_or(wait, |unfound| wait.min(unfound.remaining()));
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
            self.turn_away("a connection stayed silent".to_owned());
            self.remove(id);
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.unregistered.len() >= MAX_UNREGISTERED || self.visits.len() >= self.room
    }

    /// Accepts connections while there is room, and gives whether that was all of them.
    fn admit(&mut self) -> Result<bool, StartupError> {
        while !self.is_full() {
            let socket = match accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => return Ok(true),
                // These belong to the one connection, which is gone.
                Err(Errno::CONNABORTED | Errno::PROTO | Errno::NETUNREACH | Errno::HOSTUNREACH) => continue,
                Err(Errno::MFILE) if !self.unregistered.is_empty() => {
                    self.room = self.visits.len();
                    break;
                }
                Err(error) => return Err(failed(error)),
            };
            self.last_id += 1;
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(&self.poller, &socket, EventData::new_u64(self.last_id), interest).map_err(failed)?;
            let handshake = Answerer::new(&self.rendezvous.credentials, 0, random()?);
            self.visits.insert(self.last_id, Visit::new(socket.into(), handshake));
            self.unregistered.insert(self.last_id, Instant::now());
        }
        Ok(false)
    }

    /// Fails if a later attempt has replaced this rank.
    fn advance(&mut self, id: VisitId) -> Result<(), StartupError> {
        while let Some(visit) = self.visits.get_mut(&id)
            && let Some(event) = visit.advance()
        {
            let rank = visit.rank();
            let waiter = rank.filter(|rank| self.waiting.get(rank) == Some(&id));
            match (event, waiter, &mut self.outcome) {
                (Event::Registered(rank, registration), ..) => {
                    if let Some(reply) = self.register(id, rank, *registration)? {
                        self.visits.entry(id).and_modify(|visit| visit.reply(&reply));
                    }
                    continue;
                }
                (Event::Altered, ..) => {
                    visit.reply(&Reply::Altered.encode());
                    self.turn_away("a registration was altered on its way".to_owned());
                    continue;
                }
                (Event::Refused(refusal), ..) => self.turn_away(refusal.to_string()),
                (Event::Answered | Event::Ended, Some(rank), Some((_, unserved))) => {
                    unserved.remove(&rank);
                }
                // It has died, and its scheduler may start it again.
                (Event::Ended, Some(rank), None) => self.registry.remove(rank),
                (Event::Ended, None, _) if rank.is_none() => self.turned_away += 1,
                _ => {}
            }
            self.remove(id);
        }
        Ok(())
    }

    /// Gives the reply, unless the guest is to wait for the roster.
    fn register(
        &mut self,
        id: VisitId,
        rank: Rank,
        registration: Registration,
    ) -> Result<Option<EncodedReply>, StartupError> {
        let Registration { size, patience, attempt, source, dialled, card } = registration;
        self.unregistered.remove(&id);
        let Rendezvous { rank: own_rank, size: own_size, .. } = *self.rendezvous;
        if size != own_size || rank >= own_size {
            self.turn_away(format!("rank {rank} was given size {size} and rank {own_rank} size {own_size}"));
            return Ok(Some(Reply::OtherSize(own_size).encode()));
        }
        if let Some((outcome, unserved)) = &self.outcome {
            if unserved.contains(&rank) && !self.registry.is_taken(rank, &card) {
                self.waiting.insert(rank, id);
                return Ok(Some(outcome.clone()));
            }
            // A quick rank may be starting its next engine already.
            return Ok(Some(Reply::Later(self.registry.absent()).encode()));
        }
        let is_remote = card.host.id != self.id;
        match self.registry.admit(rank, Entry { card, attempt, deadline: Deadline::after(patience) }) {
            Admission::Admitted { superseded } => self.dismiss(&superseded)?,
            Admission::Superseded => {
                self.turn_away(format!("rank {rank} was left over from an earlier attempt"));
                return Ok(Some(Reply::Superseded.encode()));
            }
            Admission::RankTaken => {
                self.turn_away(Refusal::RankTwice { rank }.to_string());
                return Ok(Some(Reply::RankTaken.encode()));
            }
        }
        if is_remote {
            self.note_route(source, dialled);
        }
        self.deadline.shorten(patience);
        if self.waiting.len() >= self.room / 2 {
            return Ok(Some(Reply::Later(self.registry.absent()).encode()));
        }
        self.waiting.insert(rank, id);
        Ok(None)
    }

    /// Tells ranks that a later attempt has replaced them, and fails if this rank is one.
    fn dismiss(&mut self, ranks: &[Rank]) -> Result<(), StartupError> {
        let visits = ranks.iter().filter_map(|rank| self.waiting.remove(rank)).collect();
        self.reply_to(visits, &Reply::Superseded.encode())?;
        if ranks.contains(&self.rendezvous.rank) { Err(self.rendezvous.superseded()) } else { Ok(()) }
    }

    /// Marks the two ends of a connection from another host, and offers this host's end.
    fn note_route(&mut self, source: IpAddr, dialled: IpAddr) {
        self.unfound = None;
        // If the dialled address is not this host's, it was translated, and the way back shows the real one.
        let own_end = if self.listeners.may_offer(dialled) { Some(dialled) } else { address_towards(source) };
        self.registry.prove(source);
        if let Some(own_end) = own_end
            && self.registry.prove(own_end)
        {
            self.listeners.offer(own_end);
            self.register_own_card();
        }
    }

    fn hand_out(&mut self, roster: &EncodedReply) -> Result<(), StartupError> {
        self.deadline = Deadline::after(HAND_OUT_WITHIN);
        self.unfound = None;
        let guests = (0..self.rendezvous.size).filter(|&rank| rank != self.rendezvous.rank);
        self.outcome = Some((roster.clone(), guests.collect()));
        self.reply_to(self.waiting.values().copied().collect(), roster)?;
        while self.outcome.as_ref().is_some_and(|(_, unserved)| !unserved.is_empty())
            && !self.deadline.has_passed()
        {
            self.turn()?;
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

    fn reply_to(&mut self, visits: Vec<VisitId>, reply: &EncodedReply) -> Result<(), StartupError> {
        for id in visits {
            self.visits.entry(id).and_modify(|visit| visit.reply(reply));
            self.advance(id)?;
        }
        Ok(())
    }

    fn turn_away(&mut self, reason: String) {
        self.turned_away += 1;
        if self.reasons.len() < MAX_REASONS && !self.reasons.contains(&reason) {
            shielded(|| tracing::warn!(reason, "turned a connection away from the rendezvous"));
            self.reasons.push(reason);
        }
    }

    fn remove(&mut self, id: VisitId) {
        self.unregistered.remove(&id);
        if let Some(rank) = self.visits.remove(&id).and_then(|visit| visit.rank())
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
fn room_for_visits() -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    (limit.saturating_sub(open) / 4 * 3).max(1)
}

fn failed(error: Errno) -> StartupError {
    StartupError::system("hold the rendezvous", error)
}
