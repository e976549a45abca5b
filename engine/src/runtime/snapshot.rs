//! Taking the statistics: the meter's counters, a walk over what is pending, and the kernel's word on each
//! connection.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use ringway_protocol::{Class, Contact, Context, Failure, Map, Rank, RequestId, SendProgress};
use ringway_transport::{Health, Socket};

use super::meter::Tally;
use super::requests::{Role, Slot};
use super::{Core, State};
use crate::{Backend, PeerState, PeerStats, PendingRequest, Stats, UnexpectedMessages, WaitingFor};

/// How many sends are listed, and how many other requests. Apart, so that a flood cannot hide a receive.
const LISTED_REQUESTS: usize = 8;
const LISTED_UNEXPECTED: usize = 16;

impl Core {
    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.inspect(|state| state.snapshot(self.tuning.size));
        stats.memory_budget_bytes = self.tuning.limits.memory_budget_bytes;
        for (rank, health) in self.link_health() {
            if let Some(peer) = find(&mut stats.peers, rank) {
                (peer.retransmits, peer.rtt_us) = (health.retransmits, health.rtt.as_micros() as u64);
            }
        }
        stats
    }

    /// For each peer, the retransmissions on all its lanes and the round trip of its control lane.
    pub(crate) fn link_health(&self) -> Vec<(Rank, Health)> {
        let sockets_of = |tally: &Tally| tally.sockets.iter().filter_map(Weak::upgrade).collect();
        let links: Vec<_> = self.inspect(|state| {
            let tallies = (0..).zip(&state.requests.meter.peers);
            let tallies = tallies.filter_map(|(rank, tally)| Some((rank, tally.as_deref()?)));
            tallies.map(|(rank, tally)| (rank, sockets_of(tally))).collect()
        });
        // The kernel is asked with the lock free.
        let ask = |(rank, sockets): (Rank, Vec<Arc<dyn Socket>>)| {
            let mut lanes = sockets.iter().map(|socket| socket.health());
            let mut health = lanes.next().unwrap_or_default();
            health.retransmits += lanes.map(|lane| lane.retransmits).sum::<u64>();
            (rank, health)
        };
        let mut links: Vec<_> = links.into_iter().map(ask).collect();
        // Only now, since a link may have ended meanwhile. That clears the kernel's counters, once they are noted.
        self.inspect(|state| {
            for (rank, health) in &mut links {
                let tally = state.requests.meter.peers[*rank as usize].as_ref();
                health.retransmits = health.retransmits.max(tally.map_or(0, |tally| tally.past_retransmits));
            }
        });
        links
    }
}

impl State {
    fn snapshot(&self, size: u32) -> Stats {
        let (meter, now_ns) = (&self.requests.meter, self.network.rough_time_ns());
        let on_ring = self.threads.iter().all(|thread| thread.backend == Backend::Uring);
        let mut stats = Stats {
            rank: self.endpoint.rank() as usize,
            size: size as usize,
            job: hex::encode(meter.job_name),
            uptime_us: micros(now_ns - meter.started_ns),
            backend: if on_ring { "uring" } else { "epoll" }.to_owned(),
            fallback_reason: self.threads.iter().find_map(|thread| thread.fallback_reason.clone()),
            pinned_cpus: self.threads.iter().filter_map(|thread| thread.cpu).collect(),
            zero_copy_bytes: self.counters.zero_copy_bytes,
            registered_bytes: self.counters.registered_bytes,
            lent_bytes: self.counters.lent_bytes,
            copied_bytes: self.counters.copied_bytes,
            discarded_messages: self.endpoint.discarded_messages(),
            refused_connections: self.counters.refused_connections,
            budget_used_bytes: self.endpoint.budget_use().bytes,
            peak_budget_used_bytes: self.endpoint.budget_use().peak_bytes,
            trace_dropped_records: meter.recorder.as_ref().map(|recorder| recorder.dropped_records()),
            peers: (0..size).filter_map(|rank| self.peer_stats(rank, now_ns)).collect(),
            unexpected: self.unexpected_by_tag(),
            ..Stats::default()
        };
        self.survey_requests(&mut stats, now_ns);
        stats
    }

    fn peer_stats(&self, rank: Rank, now_ns: u64) -> Option<PeerStats> {
        let tally = self.requests.meter.peers.get(rank as usize).and_then(Option::as_deref);
        let (state, lost_reason) = match self.endpoint.contact(rank) {
            Contact::None if rank == self.endpoint.rank() => (tally.and(Some(PeerState::Connected))?, None),
            Contact::None => (tally.and(Some(PeerState::Unconnected))?, None),
            Contact::Dialing => (PeerState::Connecting, None),
            Contact::Open => (PeerState::Connected, None),
            Contact::Gone(Failure::PeerLost(_, reason)) => (PeerState::Lost, Some(reason.to_string())),
            Contact::Gone(_) => (tally.and(Some(PeerState::Closed))?, None),
        };
        let (blank, unexpected) = (Tally::default(), self.endpoint.unexpected_from(rank));
        let tally = tally.unwrap_or(&blank);
        let ([sent, collective_sent], [received, collective_received]) = (tally.sent, tally.received);
        Some(PeerStats {
            rank: rank as usize,
            state,
            lost_reason,
            unexpected_messages: unexpected.messages,
            unexpected_bytes: unexpected.bytes,
            peak_unexpected_messages: unexpected.peak_messages,
            peak_unexpected_bytes: unexpected.peak_bytes,
            queued_send_messages: tally.queued.messages,
            queued_send_bytes: tally.queued.bytes,
            held_send_messages: self.endpoint.held_for(rank) as u64,
            peak_queued_send_messages: tally.queued.peak_messages,
            peak_queued_send_bytes: tally.queued.peak_bytes,
            sent_messages: sent.messages,
            sent_bytes: sent.bytes,
            received_messages: received.messages,
            received_bytes: received.bytes,
            collective_sent_messages: collective_sent.messages,
            collective_sent_bytes: collective_sent.bytes,
            collective_received_messages: collective_received.messages,
            collective_received_bytes: collective_received.bytes,
            credit_stall_us: micros(tally.stalled_ns(now_ns)),
            ..PeerStats::default()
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
    fn survey_requests(&self, stats: &mut Stats, now_ns: u64) {
        let (mut sends, mut others) = (Vec::new(), Vec::new());
        // A collective shows as the messages that it waits for.
        for slot in self.requests.pending().filter(|slot| slot.note.kind.is_some()) {
            stats.pending_requests += 1;
            keep_if_old(if matches!(slot.role, Role::Send(..)) { &mut sends } else { &mut others }, slot);
        }
        sends.append(&mut others);
        sends.sort_by_key(|slot| seniority(slot));
        let mut listed: Vec<_> = sends.iter().map(|slot| (slot.id, self.describe(slot, now_ns))).collect();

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
                request.address(pattern.source, context, pattern.subject.tag);
                let dialing = pattern.source.is_some_and(|peer| self.endpoint.is_dialing(peer));
                request.waiting_for = if dialing { WaitingFor::Connection } else { WaitingFor::Sender };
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

    /// Only the endpoint knows what a receive asks for, so that is filled in later.
    fn describe(&self, slot: &Slot, now_ns: u64) -> PendingRequest {
        let mut request = PendingRequest {
            kind: slot.note.kind.unwrap_or_default(),
            bytes: slot.memory.len() as u64,
            age_us: micros(now_ns - slot.note.posted_ns),
            ..PendingRequest::default()
        };
        if let Role::Send(peer) = slot.role {
            request.address(Some(peer), slot.message.envelope.context, Some(slot.message.envelope.tag));
            request.waiting_for = match self.endpoint.send_progress(slot.id, slot.ticket) {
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
fn keep_if_old<'a>(oldest: &mut Vec<&'a Slot>, slot: &'a Slot) {
    if oldest.get(LISTED_REQUESTS - 1).is_none_or(|last| seniority(slot) < seniority(last)) {
        oldest.insert(oldest.partition_point(|other| seniority(other) < seniority(slot)), slot);
        oldest.truncate(LISTED_REQUESTS);
    }
}

/// Ids rise with each posting, which orders the requests of one step of the rough clock.
fn seniority(slot: &Slot) -> (u64, RequestId) {
    (slot.note.posted_ns, slot.id)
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

fn micros(nanos: u64) -> u64 {
    nanos / 1000
}
