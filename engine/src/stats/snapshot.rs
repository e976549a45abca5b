//! Taking the statistics: the meter's counters, a walk over what is pending, and the kernel's word on each
//! connection.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use ringway_protocol::{Class, Contact, Context, Endpoint, Failure, Map, Rank, RequestId, SendProgress};
use ringway_transport::Health;

use super::meter::kind_of;
use super::{Meter, PeerState, PeerStats, PendingRequest, Stats, Traffic, UnexpectedMessages, WaitingFor};
use crate::lane::Lane;
use crate::peers::Peers;
use crate::requests::{Requests, Reservation, Role, Slot};
use crate::runtime::Runtime;

/// How many sends are listed, and how many other requests. Apart, so that a flood cannot hide a receive.
const LISTED_REQUESTS: usize = 8;
const LISTED_AWAITED: usize = 64;
const LISTED_UNEXPECTED: usize = 16;

/// A look at the core, under the lock.
struct Survey<'a> {
    endpoint: &'a Endpoint,
    requests: &'a Requests,
    peers: &'a Peers,
    now_ns: u64,
}

pub(crate) fn collect(runtime: &Runtime) -> Stats {
    runtime.receivers().catch_up(&mut runtime.lock());
    let mut stats = runtime.inspect(|core| core.snapshot(runtime.tuning().size));
    stats.memory_budget_bytes = runtime.tuning().memory_budget_bytes;
    let directory = runtime.inspect(|core| core.meter().directory());
    stats.host = directory.as_ref().map_or("", |all| all.host_name(runtime.tuning().rank)).to_owned();
    stats.pid = std::process::id();
    for (rank, health, remote) in lane_health(runtime) {
        if let Some(peer) = find(&mut stats.peers, rank) {
            (peer.retransmits, peer.needless_retransmits) = (health.retransmits, health.needless_retransmits);
            peer.rtt_us = health.rtt.as_micros() as u64;
            peer.address =
                remote.zip(directory.as_ref()).map(|(ip, all)| SocketAddr::new(ip, all.port(rank)));
        }
    }
    stats
}

/// What the kernel has measured of each peer's lane, and the address that the lane leads to.
pub(crate) fn lane_health(runtime: &Runtime) -> Vec<(Rank, Health, Option<IpAddr>)> {
    let gauges: Vec<_> = runtime.inspect(|core| {
        let gauge = |rank| core.peers().lane(rank).map(Lane::gauge).unwrap_or_default();
        core.peers().ranks().map(|rank| (rank, gauge(rank))).collect()
    });
    // The kernel is asked with the lock free.
    let mut lanes: Vec<_> =
        gauges.into_iter().map(|(rank, gauge)| (rank, gauge.read(), gauge.remote())).collect();
    // Only now, since a lane may have ended meanwhile. That clears the kernel's counters, once they are noted.
    runtime.inspect(|core| {
        for (rank, health, _) in &mut lanes {
            let past_retransmits = core.peers().traffic(*rank).map_or(0, Traffic::past_retransmits);
            health.retransmits = health.retransmits.max(past_retransmits);
        }
    });
    lanes
}

/// All of the statistics that needs no system call. `is_waiting` says that the program is in a wait, or polls.
pub(crate) fn snapshot(
    size: u32,
    is_waiting: bool,
    endpoint: &Endpoint,
    requests: &Requests,
    peers: &Peers,
    meter: &Meter,
) -> Stats {
    let survey = Survey { endpoint, requests, peers, now_ns: meter.now_ns() };
    let mut stats = Stats {
        rank: endpoint.rank() as usize,
        size: size as usize,
        shared_memory_bytes: peers
            .ranks()
            .filter_map(|rank| peers.lane(rank))
            .map(Lane::mapped_bytes)
            .sum::<usize>() as u64,
        local_bytes: peers.traffic(endpoint.rank()).map_or(0, Traffic::sent_bytes),
        discarded_messages: endpoint.discarded_messages(),
        budget_used_bytes: endpoint.budget_use().bytes,
        peak_budget_used_bytes: endpoint.budget_use().peak_bytes,
        peers: (0..size).filter_map(|rank| survey.peer_stats(rank)).collect(),
        unexpected: survey.unexpected_by_tag(),
        ..meter.report(survey.now_ns)
    };
    survey.list_requests(&mut stats);
    stats.awaited_requests = survey.awaited_requests(is_waiting);
    stats
}

impl Survey<'_> {
    fn peer_stats(&self, rank: Rank) -> Option<PeerStats> {
        let traffic = self.peers.traffic(rank);
        let (state, lost_reason) = match self.endpoint.contact(rank) {
            Contact::None if rank == self.endpoint.rank() => (traffic.and(Some(PeerState::Connected))?, None),
            Contact::None => (traffic.and(Some(PeerState::Unconnected))?, None),
            Contact::Dialing => (PeerState::Connecting, None),
            Contact::Open => (PeerState::Connected, None),
            Contact::Gone(Failure::PeerLost(_, reason)) => (PeerState::Lost, Some(reason.to_string())),
            Contact::Gone(_) => (traffic.and(Some(PeerState::Closed))?, None),
        };
        let unexpected = self.endpoint.unexpected_from(rank);
        Some(PeerStats {
            rank: rank as usize,
            state,
            lost_reason,
            unexpected_messages: unexpected.messages,
            unexpected_bytes: unexpected.bytes,
            peak_unexpected_messages: unexpected.peak_messages,
            peak_unexpected_bytes: unexpected.peak_bytes,
            held_send_messages: self.endpoint.held_for(rank) as u64,
            ..traffic.map(|traffic| traffic.report(self.now_ns)).unwrap_or_default()
        })
    }

    fn unexpected_by_tag(&self) -> Vec<UnexpectedMessages> {
        let mut groups: Map<(Rank, Context, u64), (u64, u64)> = Map::default();
        for arrival in self.endpoint.unexpected() {
            let envelope = arrival.envelope;
            let (messages, bytes) =
                groups.entry((arrival.source, envelope.context, envelope.tag)).or_default();
            (*messages, *bytes) = (*messages + 1, bytes.saturating_add(envelope.len_bytes));
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_unstable_by_key(|&(key, (messages, _))| (Reverse(messages), key));
        let describe = |((source, context, tag), (messages, bytes)): ((Rank, Context, u64), _)| {
            let (communicator, collective) = communicator_of(context);
            UnexpectedMessages { source: source as usize, tag, communicator, collective, messages, bytes }
        };
        groups.into_iter().take(LISTED_UNEXPECTED).map(describe).collect()
    }

    /// Counts the requests that are pending, and lists the oldest.
    fn list_requests(&self, stats: &mut Stats) {
        let (mut sends, mut others) = (Vec::new(), Vec::new());
        // A collective shows as the messages that it waits for.
        for slot in self.requests.iter().filter(|slot| !slot.is_done() && kind_of(slot).is_some()) {
            stats.pending_requests += 1;
            keep_if_old(if slot.is_send() { &mut sends } else { &mut others }, slot, self.now_ns);
        }
        sends.append(&mut others);
        sends.sort_by_key(|slot| seniority(slot, self.now_ns));
        let mut listed: Vec<_> = sends.iter().map(|slot| (slot.id(), self.describe(slot))).collect();

        for (id, pattern) in self.endpoint.unmatched() {
            let context = pattern.subject.context;
            match pattern.source.map(|source| find(&mut stats.peers, source)) {
                _ if context.class() == Class::Collective => {}
                Some(Some(peer)) => peer.posted_receives += 1,
                Some(None) => {
                    // A receive from this rank itself, before any message to it.
                    let (rank, state) = (stats.rank, PeerState::Connected);
                    let place = stats.peers.partition_point(|peer| peer.rank < rank);
                    stats
                        .peers
                        .insert(place, PeerStats { rank, state, posted_receives: 1, ..Default::default() });
                }
                None => stats.posted_any_source_receives += 1,
            }
            if let Some(request) = entry(&mut listed, id) {
                self.note_unmatched(request, pattern.source, context, pattern.subject.tag);
            }
        }
        for (id, arrival) in self.endpoint.arriving() {
            if let Some(request) = entry(&mut listed, id) {
                request.address(Some(arrival.source), arrival.envelope.context, Some(arrival.envelope.tag));
                request.bytes = arrival.envelope.len_bytes;
            }
        }
        stats.oldest_requests = listed.into_iter().map(|(_, request)| request).collect();
    }

    /// For each peer, the oldest request that the program wants and that is up to that peer.
    ///
    /// A program with hooks waits elsewhere, as in an event loop. Without either sign, it has gone on to compute.
    fn awaited_requests(&self, is_waiting: bool) -> Vec<PendingRequest> {
        let is_wanted = |slot: &Slot| {
            slot.reservation() == Reservation::Wait
                || (slot.note().is_awaited() && (is_waiting || slot.has_hooks()))
        };
        // These stand for transfers that the program knows nothing of.
        let wants =
            |role| self.requests.iter().any(|slot| slot.role() == role && !slot.is_done() && is_wanted(slot));
        let (wants_collective, wants_custom) = (wants(Role::Collective), wants(Role::Custom));
        let mut oldest = Map::<Option<usize>, PendingRequest>::default();
        let mut offer = |slot: &Slot, request: PendingRequest| {
            if (is_wanted(slot)
                || (wants_collective && request.collective)
                || (wants_custom && (request.collective || slot.has_hooks())))
                && request.waiting_for != WaitingFor::Network
                && oldest.get(&request.peer).is_none_or(|known| known.age_us < request.age_us)
            {
                oldest.insert(request.peer, request);
            }
        };
        for slot in self.requests.iter().filter(|slot| slot.is_send() && !slot.is_done()) {
            offer(slot, self.describe(slot));
        }
        for (id, pattern) in self.endpoint.unmatched() {
            let Some(slot) = self.requests.get(id) else { continue };
            let mut request = self.describe(slot);
            self.note_unmatched(&mut request, pattern.source, pattern.subject.context, pattern.subject.tag);
            offer(slot, request);
        }
        let mut requests: Vec<_> = oldest.into_values().collect();
        requests.sort_by_key(|request| (Reverse(request.age_us), request.peer));
        requests.truncate(LISTED_AWAITED);
        requests
    }

    fn note_unmatched(
        &self,
        request: &mut PendingRequest,
        source: Option<Rank>,
        context: Context,
        tag: Option<u64>,
    ) {
        request.address(source, context, tag);
        let is_dialing = source.is_some_and(|peer| self.endpoint.is_dialing(peer));
        request.waiting_for = if is_dialing { WaitingFor::Connection } else { WaitingFor::Sender };
    }

    /// Only the endpoint knows what a receive asks for, so that is filled in later.
    fn describe(&self, slot: &Slot) -> PendingRequest {
        let mut request = PendingRequest {
            kind: kind_of(slot).unwrap_or_default(),
            bytes: slot.memory().len() as u64,
            age_us: slot.note().age_ns(self.now_ns) / 1000,
            ..PendingRequest::default()
        };
        if let Some(peer) = slot.peer().filter(|_| slot.is_send()) {
            request.address(Some(peer), slot.message().envelope.context, Some(slot.message().envelope.tag));
            request.waiting_for = match self.endpoint.send_progress(slot.id(), slot.ticket()) {
                SendProgress::Held if self.endpoint.is_dialing(peer) => WaitingFor::Connection,
                SendProgress::Held => WaitingFor::Credit,
                SendProgress::Unmatched => WaitingFor::Receiver,
                SendProgress::Moving => WaitingFor::Network,
            };
        }
        request
    }
}

impl PendingRequest {
    fn address(&mut self, peer: Option<Rank>, context: Context, tag: Option<u64>) {
        (self.peer, self.tag) = (peer.map(|peer| peer as usize), tag);
        (self.communicator, self.collective) = communicator_of(context);
    }
}

/// Keeps `oldest` sorted and short.
fn keep_if_old<'a>(oldest: &mut Vec<&'a Slot>, slot: &'a Slot, now_ns: u64) {
    let seniority = |slot| seniority(slot, now_ns);
    if oldest.get(LISTED_REQUESTS - 1).is_none_or(|last| seniority(slot) < seniority(last)) {
        oldest.insert(oldest.partition_point(|other| seniority(other) < seniority(slot)), slot);
        oldest.truncate(LISTED_REQUESTS);
    }
}

/// Ids rise with each posting, which orders the requests of one step of the rough clock.
fn seniority(slot: &Slot, now_ns: u64) -> (Reverse<u64>, RequestId) {
    (Reverse(slot.note().age_ns(now_ns)), slot.id())
}

fn entry(listed: &mut [(RequestId, PendingRequest)], id: RequestId) -> Option<&mut PendingRequest> {
    listed.iter_mut().find(|(listed, _)| *listed == id).map(|(_, request)| request)
}

fn find(peers: &mut [PeerStats], rank: Rank) -> Option<&mut PeerStats> {
    peers.binary_search_by_key(&(rank as usize), |peer| peer.rank).ok().map(|index| &mut peers[index])
}

/// The communicator's number, and whether the context is that of its collectives.
fn communicator_of(context: Context) -> (u32, bool) {
    ((context.0 >> 32) as u32, context.class() == Class::Collective)
}
