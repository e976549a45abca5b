//! One progress thread's bulk lanes: chunks from the endpoint go to whichever lane is free, and chunks that
//! arrive go to the buffers that the endpoint names.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_protocol::{CHUNK_HEADER_BYTES, Chunk, Map, Rank, TICKS_PER_TIMEOUT};
use ringway_transport::{Backend, BulkReceiver, BulkSender, Departed, Event, Region, Socket, Token, Way};
use slab::Slab;

use super::loss::LossWatch;
use super::progress::Owner;
use super::requests::Pin;
use super::{Core, State};

/// How long after its last chunk a thread keeps its pipes and registered buffers. Both count against quotas that
/// all the user's processes share, and both are quick to set up again compared with this.
const IDLE_AFTER: Duration = Duration::from_millis(100);

type Cookie = (Chunk, Pin);

#[derive(Default)]
pub(super) struct Lanes {
    senders: Slab<(Rank, BulkSender<Cookie, CHUNK_HEADER_BYTES>, LossWatch)>,
    receivers: Slab<(Rank, BulkReceiver<Cookie, CHUNK_HEADER_BYTES>)>,
    peers: Map<Rank, PeerLanes>,
    /// Peers that may have both a chunk and a free lane.
    hungry: Vec<Rank>,
    /// When the lanes count as idle, unless another chunk departs first.
    idle_at: Option<Instant>,
}

#[derive(Default)]
struct PeerLanes {
    hungry: bool,
    senders: Vec<usize>,
    receivers: Vec<usize>,
}

impl Lanes {
    pub(super) fn adopt_sender(&mut self, peer: Rank, socket: Arc<dyn Socket>, way: Way, core: &Core) {
        if let Some(limit) = core.tuning.peer_timeout {
            // A living peer always reads its bulk lanes, so this only ends one that the network has lost.
            // The last tick is for `check_senders` to notice.
            socket.set_send_deadline(limit - limit / TICKS_PER_TIMEOUT);
        }
        let owner = Owner::Sender(self.senders.vacant_key()).pack();
        let key = self.senders.insert((
            peer,
            BulkSender::new(socket, owner, core.tuning.way_policy, way),
            LossWatch::default(),
        ));
        self.peers.entry(peer).or_default().senders.push(key);
        self.mark_hungry(peer);
    }

    pub(super) fn adopt_receiver(&mut self, peer: Rank, socket: Arc<dyn Socket>, backend: &mut dyn Backend) {
        let owner = Owner::Receiver(self.receivers.vacant_key()).pack();
        let key = self.receivers.insert((peer, BulkReceiver::new(socket, owner)));
        self.peers.entry(peer).or_default().receivers.push(key);
        // SAFETY: a receiver is removed only in `handle_receiver`, when it has no operation.
        unsafe { self.receivers[key].1.resume(backend) };
    }

    /// Breaks a peer's lanes. Each is removed when its last operation has ended.
    pub(super) fn disconnect(&mut self, peer: Rank) {
        let Some(lanes) = self.peers.remove(&peer) else { return };
        for key in lanes.senders {
            self.senders[key].1.abort();
            if self.senders[key].1.is_drained() {
                self.senders.remove(key);
            }
        }
        for key in lanes.receivers {
            self.receivers[key].1.socket().reset();
        }
    }

    /// Looks for idle lanes that have broken. No operation would report that, and the kernel may have taken bytes
    /// that the peer is waiting for.
    pub(super) fn check_senders(&self, core: &Core) {
        for (_, (peer, sender, _)) in self.senders.iter().filter(|(_, (_, sender, _))| sender.is_free()) {
            if let Err(error) = sender.socket().read(&mut [0])
                && error.kind() != io::ErrorKind::WouldBlock
            {
                core.with(|state| {
                    state.handle_lane_trouble(*peer, format!("its bulk connection broke: {error}"))
                });
            }
        }
    }

    /// Gives back what sending took from the user's quotas once the lanes are idle. Returns the time until then.
    pub(super) fn release_when_idle(&mut self, core: &Core, backend: &mut dyn Backend) -> Option<Duration> {
        let left = self.idle_at?.saturating_duration_since(core.network.now());
        if !left.is_zero() {
            return Some(left);
        }
        // A chunk that is still on its way sets the time again when it departs.
        self.idle_at = None;
        if self.senders.iter().all(|(_, (_, sender, _))| sender.is_drained()) {
            core.network.close_spare_pipes();
            backend.unregister_buffers();
        }
        None
    }

    pub(super) fn is_empty(&self) -> bool {
        self.senders.is_empty() && self.receivers.is_empty()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.hungry.is_empty()
    }

    /// Starts at most one chunk on each free lane, so that the thread's other work is never far away.
    pub(super) fn feed(&mut self, core: &Core, backend: &mut dyn Backend) {
        let hungry_count = self.hungry.len();
        for index in 0..hungry_count {
            let peer = self.hungry[index];
            let Some(lanes) = self.peers.get_mut(&peer) else { continue };
            lanes.hungry = false;
            // Lanes take turns at being asked first, or a stream of single chunks would use only one.
            let lane_count = lanes.senders.len();
            lanes.senders.rotate_left(lane_count.min(1));
            for position in 0..lane_count {
                let Some(&key) = self.peers.get(&peer).and_then(|lanes| lanes.senders.get(position)) else {
                    break;
                };
                if self.senders[key].1.is_free() && self.start_chunk(key, core, backend) {
                    self.collect(key, core);
                }
            }
        }
        self.hungry.drain(..hungry_count);
    }

    pub(super) fn handle_sender(
        &mut self,
        key: usize,
        token: Token,
        event: Event,
        core: &Core,
        backend: &mut dyn Backend,
    ) {
        self.senders[key].1.handle(backend, token, event);
        self.collect(key, core);
    }

    pub(super) fn handle_receiver(
        &mut self,
        key: usize,
        result: io::Result<usize>,
        core: &Core,
        backend: &mut dyn Backend,
    ) {
        let (peer, receiver) = &mut self.receivers[key];
        let peer = *peer;
        let step = receiver.handle(result).map_err(|error| format!("its bulk connection broke: {error}"));
        let step = step.and_then(|reception| {
            if reception.finished.as_ref().is_some_and(|(chunk, _)| !chunk.lent) {
                // A zero-copy send is not released until it is acknowledged.
                receiver.socket().acknowledge();
            }
            core.with(|state| state.handle_reception(peer, reception.finished, reception.header))
        });
        match step {
            // SAFETY: the pin in the cookie keeps the payload, and the lane is removed only just below.
            Ok(next) => unsafe {
                if let Some(cookie) = next {
                    receiver.expect(payload(&cookie), cookie);
                }
                receiver.resume(backend);
            },
            Err(trouble) => {
                let unfinished = self.receivers.remove(key).1.end();
                if let Some(lanes) = self.peers.get_mut(&peer) {
                    lanes.receivers.retain(|&other| other != key);
                }
                core.with(|state| {
                    state.handle_lane_trouble(peer, trouble);
                    unfinished.into_iter().for_each(|(_, pin)| state.requests.unpin(pin, &mut state.chores));
                });
            }
        }
    }

    fn start_chunk(&mut self, key: usize, core: &Core, backend: &mut dyn Backend) -> bool {
        let (peer, sender, _) = &mut self.senders[key];
        let now = core.network.now();
        let lends = |chunk: &Chunk| sender.way_for(chunk.len_bytes as usize, now) == Way::Lent;
        let mut state = core.state.lock();
        let Some(chunk) = state.endpoint.poll_chunk(*peer, core.tuning.chunk_bytes, lends) else {
            return false;
        };
        let cookie = (chunk, state.requests.pin(chunk.id));
        drop(state);
        // SAFETY: the pin in the cookie keeps the payload.
        unsafe { sender.start(backend, chunk.encode(), payload(&cookie), cookie, now) };
        true
    }

    /// Reports what has become of a sender's chunks.
    fn collect(&mut self, key: usize, core: &Core) {
        let (peer, sender, losses) = &mut self.senders[key];
        let peer = *peer;
        while let Some(departed) = sender.poll_departed() {
            let now = core.network.now();
            self.idle_at = Some(now + IDLE_AFTER);
            if losses.handle_sent(sender.socket(), departed.cookie.0.len_bytes as usize, now) {
                core.with(|state| state.endpoint.handle_packet_loss(peer));
            }
            core.with(|state| state.handle_departed(peer, departed));
        }
        if let Some(error) = sender.error() {
            core.with(|state| state.handle_lane_trouble(peer, format!("its bulk connection broke: {error}")));
            if sender.is_drained() && !self.peers.contains_key(&peer) {
                self.senders.remove(key);
            }
        } else if sender.is_free() {
            self.mark_hungry(peer);
        }
    }

    pub(super) fn mark_hungry(&mut self, peer: Rank) {
        if self.peers.get_mut(&peer).is_some_and(|lanes| !std::mem::replace(&mut lanes.hungry, true)) {
            self.hungry.push(peer);
        }
    }
}

impl State {
    /// Returns the next chunk to expect, or what is wrong with its header.
    fn handle_reception(
        &mut self,
        peer: Rank,
        finished: Option<Cookie>,
        header: Option<[u8; CHUNK_HEADER_BYTES]>,
    ) -> Result<Option<Cookie>, String> {
        self.endpoint.handle_heard(peer);
        if let Some((chunk, pin)) = finished {
            self.endpoint.handle_chunk_received(peer, &chunk);
            self.requests.unpin(pin, &mut self.chores);
        }
        let Some(header) = header else { return Ok(None) };
        let chunk = Chunk::decode(&header).map_err(|violation| violation.to_string())?;
        let receive =
            self.endpoint.handle_chunk_header(peer, &chunk).map_err(|violation| violation.to_string())?;
        self.requests.mark_streaming(receive);
        self.lease.end_lingering(self.network.poller());
        Ok(Some((chunk, self.requests.pin(receive))))
    }

    fn handle_departed(&mut self, peer: Rank, Departed { cookie: (chunk, pin), way }: Departed<Cookie>) {
        if let Some(way) = way {
            let (counters, len_bytes) = (&mut self.counters, u64::from(chunk.len_bytes));
            match way {
                Way::ZeroCopy | Way::Registered => counters.zero_copy_bytes += len_bytes,
                Way::Lent => counters.lent_bytes += len_bytes,
                Way::Copied => counters.copied_bytes += len_bytes,
            }
            if way == Way::Registered {
                counters.registered_bytes += len_bytes;
            }
            self.endpoint.handle_chunk_sent(peer, &chunk);
        }
        self.requests.unpin(pin, &mut self.chores);
    }

    /// A broken bulk lane ends the whole link, unless the link has nothing more to carry.
    pub(super) fn handle_lane_trouble(&mut self, peer: Rank, trouble: String) {
        if !self.endpoint.is_done_with(peer) {
            self.sever(peer, trouble);
        }
    }
}

fn payload((chunk, pin): &Cookie) -> Region {
    pin.memory().after(chunk.offset_bytes as usize).first(chunk.len_bytes as usize)
}
