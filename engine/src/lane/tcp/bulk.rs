//! One progress thread's bulk lanes: chunks from the endpoint go to whichever lane is free, and chunks that
//! arrive go to the buffers that the endpoint names.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_protocol::{CHUNK_HEADER_BYTES, Chunk, Map, Rank, Stall};
use ringway_transport::{Backend, BulkSender, Departed, Event, Socket, Token, Way};
use slab::Slab;

use super::bulk_receiver::{Cookie, KIND, ReceivingLane, payload};
use super::delivery::{Delivery, DeliveryWatch};
use super::loss::LossWatch;
use super::nudge::NudgeTimer;
use super::pacing::report_loss;
use super::stall::{explain_break, explain_timeout, sever};
use crate::core::{Parts, Port};
use crate::lane::Order;
use crate::lane::driver::Owner;
use crate::progress::FIRST_THREAD;
use crate::runtime::Runtime;
use crate::stats::Sent;

/// How long after its last chunk a thread keeps its pipes and registered buffers. Both count against quotas that
/// all the user's processes share, and both are quick to set up again compared with this.
const IDLE_AFTER: Duration = Duration::from_millis(100);

/// With `peer_timeout` off, lanes are still checked for having broken.
const CHECK_PERIOD_WITHOUT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::lane) struct BulkLanes {
    senders: Slab<SendingLane>,
    receivers: Slab<Box<ReceivingLane>>,
    /// The receivers whose last receives left bytes in their sockets.
    backlog_count: usize,
    peers: Map<Rank, PeerLanes>,
    /// Peers that may have both a chunk and a free lane.
    ready: Vec<Rank>,
    /// When the lanes count as idle, unless another chunk departs first.
    idle_at: Option<Instant>,
    /// The senders whose bytes may not all have arrived, and when to check them.
    unsettled: BTreeSet<usize>,
    next_check: Option<Instant>,
    /// The senders that have no more to send, by when their last chunks are to be looked at.
    looks: BTreeSet<(Instant, usize)>,
    /// The same for the receivers that wait for the rest of a chunk.
    silences: BTreeSet<(Instant, usize)>,
}

struct SendingLane {
    peer: Rank,
    /// Its number among the peer's lanes.
    number: usize,
    sender: BulkSender<Cookie, CHUNK_HEADER_BYTES>,
    losses: LossWatch,
    nudges: NudgeTimer,
    delivery: DeliveryWatch,
}

#[derive(Default)]
struct PeerLanes {
    is_ready: bool,
    senders: Vec<usize>,
    receivers: Vec<usize>,
}

impl BulkLanes {
    pub(in crate::lane) fn adopt_sender(
        &mut self,
        peer: Rank,
        number: usize,
        socket: Arc<dyn Socket>,
        way: Way,
        runtime: &Runtime,
    ) {
        let owner = Owner::Sender(self.senders.vacant_key()).pack();
        let key = self.senders.insert(SendingLane {
            peer,
            number,
            sender: BulkSender::new(socket, owner, runtime.tuning().way_policy, way),
            losses: LossWatch::default(),
            nudges: NudgeTimer::new(),
            delivery: DeliveryWatch::default(),
        });
        self.peers.entry(peer).or_default().senders.push(key);
        self.mark_ready(peer);
    }

    pub(in crate::lane) fn adopt_receiver(&mut self, lane: Box<ReceivingLane>, backend: &mut dyn Backend) {
        self.peers.entry(lane.peer()).or_default();
        self.resume_receiver(lane, backend);
    }

    /// Breaks a peer's lanes. Each is removed when its last operation has ended.
    pub(in crate::lane) fn disconnect(&mut self, peer: Rank) {
        let Some(lanes) = self.peers.remove(&peer) else { return };
        for key in lanes.senders {
            self.unsettled.remove(&key);
            self.unlist(key);
            self.senders[key].sender.abort();
            if self.senders[key].sender.is_drained() {
                self.senders.remove(key);
            }
        }
        for key in lanes.receivers {
            self.receivers[key].reset();
        }
    }

    /// Once a tick, checks the senders that have bytes on their way. Returns the time until it next does.
    pub(in crate::lane) fn run_timer(&mut self, runtime: &Runtime) -> Option<Duration> {
        if self.unsettled.is_empty() {
            self.next_check = None;
            return None;
        }
        let (now, period) =
            (runtime.network().now(), runtime.tuning().tick().unwrap_or(CHECK_PERIOD_WITHOUT_TIMEOUT));
        if self.next_check.take_if(|next_check| *next_check <= now).is_some() {
            self.unsettled.retain(|&key| self.senders[key].check(runtime));
        }
        Some(*self.next_check.get_or_insert(now + period) - now)
    }

    /// Nudges the lanes that may have lost a packet. Returns the time until the next look.
    pub(in crate::lane) fn nudge_stalled(&mut self, runtime: &Runtime) -> Option<Duration> {
        self.looks.first().or(self.silences.first())?;
        let now = runtime.network().now();
        while let Some(&(_, key)) = self.looks.first().filter(|&&(due, _)| due <= now) {
            self.looks.pop_first();
            let SendingLane { peer, number, sender, nudges, .. } = &mut self.senders[key];
            if nudges.look(sender.socket(), now) {
                runtime.inspect(|core| {
                    core.port().parts().peers.traffic_mut(*peer).count_nudge();
                    core.port()
                        .tcp_lane(*peer)
                        .into_iter()
                        .for_each(|lane| lane.bulk().note_write(*number, true));
                });
                sender.nudge();
            }
            self.looks.extend(nudges.due().map(|due| (due, key)));
        }
        while let Some(&(_, key)) = self.silences.first().filter(|&&(due, _)| due <= now) {
            self.silences.pop_first();
            self.receivers[key].nudge_if_silent(now, runtime);
            self.silences.extend(self.receivers[key].next_look().map(|due| (due, key)));
        }
        self.looks.first().into_iter().chain(self.silences.first()).min().map(|&(due, _)| due - now)
    }

    pub(in crate::lane) fn handle_probe_answered(&mut self, peer: Rank, address: IpAddr) {
        for &key in self.peers.get(&peer).map_or(&[][..], |lanes| &lanes.senders) {
            let SendingLane { sender, delivery, .. } = &mut self.senders[key];
            if sender.socket().remote() == address {
                delivery.handle_probe_answered();
            }
        }
    }

    /// Gives back what sending took from the user's quotas once the lanes are idle. Returns the time until then.
    pub(in crate::lane) fn release_when_idle(
        &mut self,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> Option<Duration> {
        let left = self.idle_at?.saturating_duration_since(runtime.network().now());
        if !left.is_zero() {
            return Some(left);
        }
        // A chunk that is still on its way sets the time again when it departs.
        self.idle_at = None;
        if self.senders.iter().all(|(_, lane)| lane.sender.is_drained()) {
            runtime.network().close_spare_pipes();
            backend.unregister_buffers();
        }
        None
    }

    pub(in crate::lane) fn is_empty(&self) -> bool {
        self.senders.is_empty() && self.receivers.is_empty()
    }

    pub(in crate::lane) fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Starts at most one chunk on each free lane, so that the thread's other work is never far away.
    pub(in crate::lane) fn feed(&mut self, runtime: &Runtime, backend: &mut dyn Backend) {
        let ready_count = self.ready.len();
        for index in 0..ready_count {
            let peer = self.ready[index];
            let Some(lanes) = self.peers.get_mut(&peer) else { continue };
            lanes.is_ready = false;
            // Each time another lane is asked first, or a stream of single chunks would use only one.
            let lane_count = lanes.senders.len();
            lanes.senders.rotate_left(lane_count.min(1));
            for position in 0..lane_count {
                let Some(&key) = self.peers.get(&peer).and_then(|lanes| lanes.senders.get(position)) else {
                    break;
                };
                if self.senders[key].sender.is_free() && self.start_chunk(key, runtime, backend) {
                    self.collect(key, false, runtime);
                }
            }
        }
        self.ready.drain(..ready_count);
    }

    pub(in crate::lane) fn handle_sender(
        &mut self,
        key: usize,
        token: Token,
        event: Event,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let was_free = self.senders[key].sender.is_free();
        self.senders[key].sender.handle(backend, token, event);
        self.collect(key, was_free, runtime);
    }

    pub(in crate::lane) fn handle_receiver(
        &mut self,
        key: usize,
        result: io::Result<usize>,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let lane = self.receivers.remove(key);
        lane.next_look().inspect(|&due| _ = self.silences.remove(&(due, key)));
        if let Some(lanes) = self.peers.get_mut(&lane.peer()) {
            lanes.receivers.retain(|&other| other != key);
        }
        self.backlog_count -= usize::from(lane.has_backlog());
        let mut lane = lane.handle(result, runtime);
        if self.backlog_count > 0 && runtime.tuning().callers_help {
            lane =
                lane.and_then(
                    |lane| if lane.has_backlog() { runtime.lock().offer_lane(lane) } else { Some(lane) },
                );
        }
        lane.into_iter().for_each(|lane| self.resume_receiver(lane, backend));
    }

    fn resume_receiver(&mut self, lane: Box<ReceivingLane>, backend: &mut dyn Backend) {
        self.backlog_count += usize::from(lane.has_backlog());
        let place = self.receivers.vacant_entry();
        let owner = Owner::Receiver(place.key()).pack();
        self.silences.extend(lane.next_look().map(|due| (due, place.key())));
        self.peers.get_mut(&lane.peer()).into_iter().for_each(|lanes| lanes.receivers.push(place.key()));
        // SAFETY: a receiver leaves the slab only with the result of its operation.
        unsafe { place.insert(lane).resume(backend, owner) };
    }

    fn start_chunk(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) -> bool {
        let now = runtime.network().now();
        let SendingLane { peer, number, sender, delivery, .. } = &mut self.senders[key];
        if delivery.is_stale(|| sender.health(), now) {
            // Otherwise a release is still due, which brings the lane here again.
            if sender.is_drained() {
                self.retire_sender(key, runtime);
            }
            return false;
        }
        let lends = |chunk: &Chunk| sender.way_for(chunk.len_bytes as usize, now) == Way::Lent;
        let mut core = runtime.lock();
        let Some(cookie) = core.port().poll_chunk(*peer, runtime.tuning().chunk_bytes, lends) else {
            return false;
        };
        core.port().tcp_lane(*peer).into_iter().for_each(|lane| lane.bulk().note_write(*number, false));
        drop(core);
        // SAFETY: the pin in the cookie keeps the payload.
        unsafe { sender.start(backend, cookie.0.encode(), payload(&cookie), cookie, now) };
        delivery.handle_start(now);
        self.unsettled.insert(key);
        self.unlist(key);
        true
    }

    /// The sender needs no look, since more follows or it has ended.
    fn unlist(&mut self, key: usize) {
        self.senders[key].nudges.due().inspect(|&due| _ = self.looks.remove(&(due, key)));
    }

    fn retire_sender(&mut self, key: usize, runtime: &Runtime) {
        self.unlist(key);
        let SendingLane { peer, number, mut sender, .. } = self.senders.remove(key);
        sender.abort();
        self.unsettled.remove(&key);
        if let Some(lanes) = self.peers.get_mut(&peer) {
            lanes.senders.retain(|&other| other != key);
        }
        // Its place in the round has gone to another lane, which must not be passed over.
        self.mark_ready(peer);
        let mut core = runtime.lock();
        let mut port = core.port();
        let has_chunks = port.endpoint().has_chunks(peer);
        let Parts { senders, peers, work, .. } = port.parts();
        if let Some(lane) = peers.tcp_lane(peer) {
            lane.bulk().handle_sender_ended(number);
            if has_chunks {
                senders.tcp().send_chunks(lane, work);
            }
        }
    }

    /// Reports what has become of a sender's chunks.
    fn collect(&mut self, key: usize, was_free: bool, runtime: &Runtime) {
        let SendingLane { peer, sender, losses, nudges, .. } = &mut self.senders[key];
        let (peer, now) = (*peer, runtime.network().now());
        if sender.is_free() && !was_free {
            nudges.handle_write(now, true);
            self.looks.extend(nudges.due().map(|due| (due, key)));
        }
        while let Some(departed) = sender.poll_departed() {
            self.idle_at = Some(now + IDLE_AFTER);
            if losses.handle_sent(sender.socket(), departed.cookie.0.len_bytes as usize, now) {
                report_loss(&mut runtime.lock().port(), peer);
            }
            handle_departed(&mut runtime.lock().port(), peer, departed);
        }
        if let Some(error) = sender.error() {
            handle_trouble(runtime, peer, explain_break(KIND, sender.socket(), error));
            if sender.is_drained() && !self.peers.contains_key(&peer) {
                self.senders.remove(key);
            }
        } else if sender.is_free() {
            self.mark_ready(peer);
        }
    }

    pub(in crate::lane) fn mark_ready(&mut self, peer: Rank) {
        if self.peers.get_mut(&peer).is_some_and(|lanes| !std::mem::replace(&mut lanes.is_ready, true)) {
            self.ready.push(peer);
        }
    }
}

impl SendingLane {
    /// Ends a tick, and returns whether to check again at the next.
    fn check(&mut self, runtime: &Runtime) -> bool {
        let (peer, socket) = (self.peer, self.sender.socket());
        let health = self.sender.health();
        if !health.has_ended {
            self.sender.skip_nudges();
        }
        let trouble = match self.delivery.handle_tick(health, self.sender.is_free()) {
            Delivery::Complete => return false,
            Delivery::UnderWay(stall) => match stall.filter(|_| runtime.tuning().peer_timeout.is_some()) {
                None => return true,
                Some(Stall::Doubtful) => {
                    runtime.lock().work().order(FIRST_THREAD, Order::Probe(peer, socket.remote()));
                    return true;
                }
                Some(Stall::Fatal(timeout)) => explain_timeout(KIND, socket, timeout),
            },
            Delivery::Failed => explain_break(KIND, socket, &self.sender.skip_nudges()),
        };
        handle_trouble(runtime, peer, trouble);
        false
    }
}

fn handle_departed(
    port: &mut Port<'_>,
    peer: Rank,
    Departed { cookie: (chunk, pin), way }: Departed<Cookie>,
) {
    if let Some(way) = way {
        port.parts().meter.ways().count_sent(Sent::Bulk(way), chunk.len_bytes.into());
        port.handle_chunk_sent(peer, &chunk);
    }
    port.parts().requests.unpin(pin);
}

/// A bulk lane that fails with bytes on their way ends the peer's whole lane, unless the peer turns out to have them.
fn handle_trouble(runtime: &Runtime, peer: Rank, trouble: String) {
    let mut core = runtime.lock();
    if core.port().endpoint().may_await_chunks(peer) {
        sever(&mut core.port(), peer, trouble);
    }
}
