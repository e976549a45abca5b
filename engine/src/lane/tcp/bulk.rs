//! One progress thread's bulk lanes: chunks from the endpoint go to whichever lane is free, and chunks that
//! arrive go to the buffers that the endpoint names.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_protocol::{CHUNK_HEADER_BYTES, Chunk, Map, Rank, Stall};
use ringway_transport::{Backend, BulkReceiver, BulkSender, Departed, Event, Region, Socket, Token, Way};
use slab::Slab;

use super::delivery::{Delivery, DeliveryWatch};
use super::loss::LossWatch;
use super::pacing::report_loss;
use super::stall::{explain_break, explain_timeout, sever};
use crate::core::{Parts, Port};
use crate::lane::Order;
use crate::lane::driver::Owner;
use crate::progress::FIRST_THREAD;
use crate::requests::Pin;
use crate::runtime::Runtime;

/// How long after its last chunk a thread keeps its pipes and registered buffers. Both count against quotas that
/// all the user's processes share, and both are quick to set up again compared with this.
const IDLE_AFTER: Duration = Duration::from_millis(100);

const KIND: &str = "bulk connection";

/// With `peer_timeout` off, lanes are still checked for having broken.
const CHECK_PERIOD_WITHOUT_TIMEOUT: Duration = Duration::from_secs(1);

type Cookie = (Chunk, Pin);

#[derive(Default)]
pub(in crate::lane) struct BulkLanes {
    senders: Slab<SendingLane>,
    receivers: Slab<(Rank, BulkReceiver<Cookie, CHUNK_HEADER_BYTES>)>,
    peers: Map<Rank, PeerLanes>,
    /// Peers that may have both a chunk and a free lane.
    ready: Vec<Rank>,
    /// When the lanes count as idle, unless another chunk departs first.
    idle_at: Option<Instant>,
    /// The senders whose bytes may not all have arrived, and when to check them.
    unsettled: BTreeSet<usize>,
    next_check: Option<Instant>,
}

struct SendingLane {
    peer: Rank,
    /// Its number among the peer's lanes.
    number: usize,
    sender: BulkSender<Cookie, CHUNK_HEADER_BYTES>,
    losses: LossWatch,
    delivery: DeliveryWatch,
}

/// Why a receiver ends.
enum Ending {
    Broken(io::Error),
    Violation(String),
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
            delivery: DeliveryWatch::default(),
        });
        self.peers.entry(peer).or_default().senders.push(key);
        self.mark_ready(peer);
    }

    pub(in crate::lane) fn adopt_receiver(
        &mut self,
        peer: Rank,
        socket: Arc<dyn Socket>,
        backend: &mut dyn Backend,
    ) {
        let owner = Owner::Receiver(self.receivers.vacant_key()).pack();
        let key = self.receivers.insert((peer, BulkReceiver::new(socket, owner)));
        self.peers.entry(peer).or_default().receivers.push(key);
        // SAFETY: a receiver is removed only in `handle_receiver`, when it has no operation.
        unsafe { self.receivers[key].1.resume(backend) };
    }

    /// Breaks a peer's lanes. Each is removed when its last operation has ended.
    pub(in crate::lane) fn disconnect(&mut self, peer: Rank) {
        let Some(lanes) = self.peers.remove(&peer) else { return };
        for key in lanes.senders {
            self.unsettled.remove(&key);
            self.senders[key].sender.abort();
            if self.senders[key].sender.is_drained() {
                self.senders.remove(key);
            }
        }
        for key in lanes.receivers {
            self.receivers[key].1.socket().reset();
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
                    self.collect(key, runtime);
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
        self.senders[key].sender.handle(backend, token, event);
        self.collect(key, runtime);
    }

    pub(in crate::lane) fn handle_receiver(
        &mut self,
        key: usize,
        result: io::Result<usize>,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let (peer, receiver) = &mut self.receivers[key];
        let peer = *peer;
        let step = receiver.handle(result).map_err(Ending::Broken);
        let step = step.and_then(|reception| {
            if reception.finished.as_ref().is_some_and(|(chunk, _)| !chunk.lent) {
                // A zero-copy send is not released until it is acknowledged.
                receiver.socket().acknowledge();
            }
            handle_reception(&mut runtime.lock().port(), peer, reception.finished, reception.header)
                .map_err(Ending::Violation)
        });
        match step {
            // SAFETY: the pin in the cookie keeps the payload, and the lane is removed only just below.
            Ok(next) => unsafe {
                if let Some(cookie) = next {
                    receiver.expect(payload(&cookie), cookie);
                }
                receiver.resume(backend);
            },
            Err(ending) => {
                let receiver = self.receivers.remove(key).1;
                let (trouble, is_violation) = match ending {
                    Ending::Broken(error) => {
                        (format!("its {KIND} at {} broke: {error}", receiver.socket().remote()), false)
                    }
                    Ending::Violation(trouble) => (trouble, true),
                };
                let unfinished = receiver.end();
                if let Some(lanes) = self.peers.get_mut(&peer) {
                    lanes.receivers.retain(|&other| other != key);
                }
                let mut core = runtime.lock();
                let mut port = core.port();
                if is_violation || unfinished.is_some() {
                    sever(&mut port, peer, trouble);
                } else if let Some(lane) = port.tcp_lane(peer) {
                    // Only the sender can tell whether more was on its way, and it then ends the whole lane.
                    lane.bulk().handle_receiver_ended();
                }
                unfinished.into_iter().for_each(|(_, pin)| port.parts().requests.unpin(pin));
            }
        }
    }

    fn start_chunk(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) -> bool {
        let now = runtime.network().now();
        let SendingLane { peer, sender, delivery, .. } = &mut self.senders[key];
        if delivery.is_stale(sender.socket(), now) {
            // Otherwise a release is still due, which brings the lane here again.
            if sender.is_drained() {
                self.retire_sender(key, runtime);
            }
            return false;
        }
        let lends = |chunk: &Chunk| sender.way_for(chunk.len_bytes as usize, now) == Way::Lent;
        let Some(cookie) = runtime.lock().port().poll_chunk(*peer, runtime.tuning().chunk_bytes, lends)
        else {
            return false;
        };
        // SAFETY: the pin in the cookie keeps the payload.
        unsafe { sender.start(backend, cookie.0.encode(), payload(&cookie), cookie, now) };
        delivery.handle_start(now);
        self.unsettled.insert(key);
        true
    }

    fn retire_sender(&mut self, key: usize, runtime: &Runtime) {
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
    fn collect(&mut self, key: usize, runtime: &Runtime) {
        let SendingLane { peer, sender, losses, .. } = &mut self.senders[key];
        let peer = *peer;
        while let Some(departed) = sender.poll_departed() {
            let now = runtime.network().now();
            self.idle_at = Some(now + IDLE_AFTER);
            if losses.handle_sent(sender.socket(), departed.cookie.0.len_bytes as usize, || now) {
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
        let trouble = match self.delivery.handle_tick(socket, self.sender.is_free()) {
            Delivery::Complete => return false,
            Delivery::UnderWay(stall) => match stall.filter(|_| runtime.tuning().peer_timeout.is_some()) {
                None => return true,
                Some(Stall::Doubtful) => {
                    runtime.lock().work().order(FIRST_THREAD, Order::Probe(peer, socket.remote()));
                    return true;
                }
                Some(Stall::Fatal(timeout)) => explain_timeout(KIND, socket, timeout),
            },
            Delivery::Failed => {
                let error = socket.read(&mut [0]).err().unwrap_or(io::ErrorKind::UnexpectedEof.into());
                explain_break(KIND, socket, &error)
            }
        };
        handle_trouble(runtime, peer, trouble);
        false
    }
}

/// Returns the next chunk to expect, or what is wrong with its header.
fn handle_reception(
    port: &mut Port<'_>,
    peer: Rank,
    finished: Option<Cookie>,
    header: Option<[u8; CHUNK_HEADER_BYTES]>,
) -> Result<Option<Cookie>, String> {
    port.handle_heard(peer);
    if let Some((chunk, pin)) = finished {
        port.handle_chunk_received(peer, &chunk);
        port.parts().requests.unpin(pin);
    }
    let Some(header) = header else { return Ok(None) };
    let chunk = Chunk::decode(&header).map_err(|violation| violation.to_string())?;
    let pin = port.handle_chunk_header(peer, &chunk).map_err(|violation| violation.to_string())?;
    port.mark_chunked(&pin, peer);
    port.parts().senders.hand_over();
    Ok(Some((chunk, pin)))
}

fn handle_departed(
    port: &mut Port<'_>,
    peer: Rank,
    Departed { cookie: (chunk, pin), way }: Departed<Cookie>,
) {
    if let Some(way) = way {
        port.parts().meter.count_chunk(way, chunk.len_bytes.into());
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

fn payload((chunk, pin): &Cookie) -> Region {
    pin.memory().after(chunk.offset_bytes as usize).first(chunk.len_bytes as usize)
}
