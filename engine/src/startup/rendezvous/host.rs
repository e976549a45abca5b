//! The rendezvous as rank 0 sees it: collect every rank's card, then hand out the roster.
//!
//! A registered rank waits on its open connection. When descriptors are short it is told to ask again
//! instead, so a job may have more ranks than rank 0 has descriptors.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringway_protocol::Rank;
use ringway_protocol::handshake::Refusal;
use ringway_transport::shielded;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Resource, getrlimit};

use super::Rendezvous;
use super::message::{Absent, MAX_NAMED, Registration, Reply};
use super::visit::{Event, Visit};
use crate::startup::card::Card;
use crate::startup::deadline::{Deadline, timespec};
use crate::startup::roster::Roster;
use crate::startup::{StartupError, random};

/// The time that a connection has to register.
const REGISTER_WITHIN: Duration = Duration::from_secs(5);
/// The most connections that have not registered. More wait in the listener's backlog.
const MAX_UNREGISTERED: usize = 128;
/// Below this age a connection is not dropped to make room. A real rank that is dropped dials again.
const SAFE_AGE: Duration = Duration::from_millis(250);
/// The time that registered ranks have to fetch the outcome. Whoever does not is found to be lost later.
const HAND_OUT_WITHIN: Duration = Duration::from_secs(30);
/// The most distinct reasons for refusals that an error repeats.
const MAX_REASONS: usize = 4;
const LISTENER: u64 = 0;

/// Visits are numbered in the order of arrival, from 1.
type VisitId = u64;

pub(super) fn serve(
    rendezvous: &Rendezvous<'_>,
    listener: TcpListener,
) -> Result<(Roster, u64), StartupError> {
    let mut host = Host::new(rendezvous, listener)?;
    while host.cards.len() < rendezvous.size as usize {
        if host.deadline.has_passed() {
            return Err(host.give_up());
        }
        host.turn()?;
    }
    let roster = Roster::new(random()?, host.cards_in_order());
    host.hand_out(Reply::Roster(&roster).encode().into())?;
    Ok((roster, host.turned_away))
}

struct Host<'a> {
    rendezvous: &'a Rendezvous<'a>,
    listener: TcpListener,
    poller: OwnedFd,
    /// The earliest of all registered ranks' deadlines.
    deadline: Deadline,
    visits: HashMap<VisitId, Visit>,
    last_id: VisitId,
    /// When each visit that has not registered arrived.
    unregistered: BTreeMap<VisitId, Instant>,
    /// The visits that wait for the roster, or are being sent it: each rank's latest.
    waiting: HashMap<Rank, VisitId>,
    /// The most visits at a time.
    room: usize,
    cards: BTreeMap<Rank, Card>,
    /// The addresses on the two ends of connections from other hosts.
    proven: HashSet<IpAddr>,
    /// The encoded roster, and the ranks that do not have it yet.
    outcome: Option<(Bytes, HashSet<Rank>)>,
    turned_away: u64,
    reasons: Vec<String>,
}

impl<'a> Host<'a> {
    fn new(rendezvous: &'a Rendezvous<'a>, listener: TcpListener) -> Result<Self, StartupError> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&poller, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)
            .map_err(failed)?;
        Ok(Self {
            rendezvous,
            listener,
            poller,
            deadline: rendezvous.deadline,
            visits: HashMap::new(),
            last_id: LISTENER,
            unregistered: BTreeMap::new(),
            waiting: HashMap::new(),
            room: room_for_visits(),
            cards: BTreeMap::from([(0, rendezvous.card.clone())]),
            proven: HashSet::new(),
            outcome: None,
            turned_away: 0,
            reasons: Vec::new(),
        })
    }

    fn turn(&mut self) -> Result<(), StartupError> {
        let backlog_is_empty = self.admit()?;
        // Waking early from a full house lets the oldest stranger make room.
        let lifetime = if backlog_is_empty { REGISTER_WITHIN } else { SAFE_AGE };
        let oldest = self.unregistered.values().next().map_or(Duration::ZERO, Instant::elapsed);
        let wait = lifetime.saturating_sub(oldest).min(self.deadline.remaining());
        let mut events = Vec::with_capacity(256);
        match epoll::wait(&self.poller, spare_capacity(&mut events), Some(&timespec(wait))) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(failed(error)),
        }
        for event in events {
            self.advance(event.data.u64());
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
            self.visits.insert(self.last_id, Visit::new(socket.into(), random()?));
            self.unregistered.insert(self.last_id, Instant::now());
        }
        Ok(false)
    }

    fn advance(&mut self, id: VisitId) {
        while let Some(visit) = self.visits.get_mut(&id)
            && let Some(event) = visit.advance(&self.rendezvous.credentials)
        {
            let rank = visit.rank();
            let waiter = rank.filter(|rank| self.waiting.get(rank) == Some(&id));
            match (event, waiter, &mut self.outcome) {
                (Event::Registered(rank, registration), ..) => {
                    self.register(id, rank, registration);
                    continue;
                }
                (Event::Refused(refusal), ..) => self.turn_away(refusal.to_string()),
                (Event::Answered | Event::Ended, Some(rank), Some((_, unserved))) => {
                    unserved.remove(&rank);
                }
                // It has died, and its scheduler may start it again.
                (Event::Ended, Some(rank), None) => {
                    self.cards.remove(&rank);
                }
                (Event::Ended, None, _) if rank.is_none() => self.turned_away += 1,
                _ => {}
            }
            self.remove(id);
        }
    }

    fn register(&mut self, id: VisitId, rank: Rank, Registration { size, patience, card }: Registration) {
        self.unregistered.remove(&id);
        let own_size = self.rendezvous.size;
        let is_other_process = self.cards.get(&rank).is_some_and(|known| *known != card);
        let reply = if size != own_size || rank >= own_size {
            self.turn_away(format!("rank {rank} was given size {size} and rank 0 size {own_size}"));
            Reply::OtherSize(own_size).encode().into()
        } else if let Some((outcome, unserved)) = &self.outcome
            && unserved.contains(&rank)
            && !is_other_process
        {
            self.waiting.insert(rank, id);
            outcome.clone()
        } else if self.outcome.is_some() {
            // A quick rank may be starting its next engine already.
            Reply::Later(self.absent()).encode().into()
        } else if is_other_process {
            self.turn_away(Refusal::RankTwice { rank }.to_string());
            Reply::RankTaken.encode().into()
        } else {
            if card.host.id != self.rendezvous.card.host.id {
                let socket = &self.visits[&id].socket;
                let ends = [socket.local_addr(), socket.peer_addr()];
                self.proven.extend(ends.into_iter().flatten().map(|end| end.ip().to_canonical()));
            }
            self.cards.insert(rank, card);
            self.deadline.shorten(patience);
            if self.waiting.len() < self.room / 2 {
                self.waiting.insert(rank, id);
                return;
            }
            Reply::Later(self.absent()).encode().into()
        };
        self.visits.entry(id).and_modify(|visit| visit.reply(reply));
    }

    fn cards_in_order(&self) -> impl Iterator<Item = Card> {
        self.cards.values().cloned().map(|mut card| {
            for address in &mut card.host.addresses {
                address.proven = self.proven.contains(&address.ip);
            }
            card
        })
    }

    fn hand_out(&mut self, roster: Bytes) -> Result<(), StartupError> {
        self.deadline = Deadline::after(HAND_OUT_WITHIN);
        self.outcome = Some((roster.clone(), (1..self.rendezvous.size).collect()));
        self.reply_to_waiting(&roster);
        while self.outcome.as_ref().is_some_and(|(_, unserved)| !unserved.is_empty())
            && !self.deadline.has_passed()
        {
            self.turn()?;
        }
        Ok(())
    }

    fn give_up(&mut self) -> StartupError {
        let absent = self.absent();
        self.reply_to_waiting(&Reply::GaveUp(absent.clone()).encode().into());
        let mut detail = String::new();
        if !self.reasons.is_empty() {
            detail = format!("; rank 0 turned connections away because {}", self.reasons.join(", and "));
        }
        absent.into_error(self.deadline.elapsed(), detail)
    }

    fn reply_to_waiting(&mut self, reply: &Bytes) {
        for id in self.waiting.clone().into_values() {
            self.visits.entry(id).and_modify(|visit| visit.reply(reply.clone()));
            self.advance(id);
        }
    }

    fn absent(&self) -> Absent {
        let size = self.rendezvous.size;
        let next = self.cards.keys().skip(1).chain([&size]);
        let gaps = self.cards.keys().zip(next).flat_map(|(&rank, &next)| rank + 1..next);
        Absent { count: size - self.cards.len() as u32, lowest: gaps.take(MAX_NAMED).collect() }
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

/// Takes three quarters of the free descriptors, since the application's other threads need some too.
fn room_for_visits() -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    (limit.saturating_sub(open) / 4 * 3).max(1)
}

fn failed(error: Errno) -> StartupError {
    StartupError::system("hold the rendezvous", error)
}
