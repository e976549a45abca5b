//! Reading the control connections: frames go through one shared buffer, long payloads straight to their place.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ringway_protocol::{DialFailure, Endpoint, Frame, MAX_FRAME_BYTES, Rank, Violation};
use ringway_transport::{Network, Ready, Region, Socket};
use smallvec::SmallVec;

use super::Senders;
use super::stall::{explain_break, sever};
use crate::core::{Parts, Port};
use crate::lane::{Payload, check_unread_answers};
use crate::runtime::{Locked, Runtime};
use crate::stats::Received;
use crate::sync::Lock;
use crate::tuning::Tuning;

const STAGING_BYTES: usize = 64 << 10;

/// After a payload this long another is likely, so little beyond the next frame is staged.
const LONG_PAYLOAD_BYTES: u64 = 16 << 10;
const SHORT_STAGING_BYTES: usize = 256;

/// A connection is read this many times in a row before the others are.
const MAX_READS: usize = 4;

/// After this many reads from one connection, it pays to have the poller stop watching it.
const LONG_STREAK: u32 = 64;

/// A spinning caller reads the connection that had bytes last, and asks about all the others once in so many steps. On a
/// host with more ranks than CPUs its spins are short, so it asks sooner.
const STEPS_PER_POLL: u32 = 8;
const STEPS_PER_POLL_IF_CROWDED: u32 = 2;

/// The receiving halves of all TCP lanes.
pub(crate) struct Receivers {
    network: Arc<dyn Network>,
    steps_per_poll: u32,
    /// Whether any lane has ever opened.
    has_connections: AtomicBool,
    /// Taken before the engine's lock by whoever takes both.
    reader: Lock<Reader>,
}

/// Ends the leader's sleep on the poller.
pub(crate) struct Interrupter(Arc<dyn Network>);

#[derive(Default)]
struct Reader {
    /// By rank.
    connections: Vec<Option<Box<Connection>>>,
    staging: Vec<u8>,
    /// The peer that had bytes last.
    last: Option<Rank>,
    /// How many reads in a row were from that peer, with no sleep between them.
    streak: u32,
    /// Steps of spinning since the poller was last asked. They are counted across waits, or a peer that always answers at
    /// once would starve the rest.
    steps: u32,
    /// An empty list, kept for its allocation.
    ready: Vec<Ready>,
}

/// The receiving side of one control connection.
struct Connection {
    socket: Arc<dyn Socket>,
    /// The start of a frame whose end has not come.
    stub: SmallVec<[u8; MAX_FRAME_BYTES]>,
    /// A payload that has not wholly come.
    payload: Option<Payload>,
    staging_bytes: usize,
}

impl Receivers {
    pub(crate) fn new(tuning: &Tuning, network: Arc<dyn Network>) -> Receivers {
        let steps_per_poll = if tuning.crowded { STEPS_PER_POLL_IF_CROWDED } else { STEPS_PER_POLL };
        let connections = (0..tuning.size).map(|_| None).collect();
        let reader = Lock::new(Reader { connections, ..Reader::default() });
        Receivers { network, steps_per_poll, has_connections: AtomicBool::new(false), reader }
    }

    /// Opens both halves of a lane on an authenticated socket, if the endpoint still `wants` it. Returns whether it has.
    pub(crate) fn open(
        &self,
        runtime: &Runtime,
        peer: Rank,
        socket: &Arc<dyn Socket>,
        greeting: &[u8],
        wants: impl FnOnce(&Endpoint) -> bool,
    ) -> bool {
        let mut reader = self.reader.lock();
        let mut core = runtime.lock();
        let mut port = core.port();
        let added = wants(port.endpoint()).then(|| runtime.network().poller().add(&**socket, peer));
        match &added {
            None => {}
            Some(Err(error)) => {
                let reason = format!("its connection cannot be watched: {error}");
                port.handle_dial_failed(peer, DialFailure::Exhausted(reason.into()));
            }
            Some(Ok(())) => {
                self.has_connections.store(true, Ordering::Relaxed);
                reader.staging.resize(STAGING_BYTES, 0);
                reader.connections[peer as usize] = Some(Connection::new(socket.clone()));
                Senders::open(&mut port, peer, socket.clone(), greeting);
            }
        }
        // Unlocking the core runs chores, which may poll.
        drop(reader);
        matches!(added, Some(Ok(())))
    }

    /// Lets go of every connection, after the endpoint has.
    pub(crate) fn close_all(&self, runtime: &Runtime) {
        let mut reader = self.reader.lock();
        let mut core = runtime.lock();
        (0..runtime.tuning().size).for_each(|peer| reader.remove(peer, &mut core));
        drop(reader);
    }

    /// Reads the connections that `poll` lists.
    fn poll_with(&self, core: &mut Locked<'_>, poll: impl FnOnce(&mut Vec<Ready>)) -> bool {
        let mut ready = self.reader.lock().take_list();
        poll(&mut ready);
        self.reader.lock().serve(ready, core)
    }

    #[inline]
    pub(crate) fn has_connections(&self) -> bool {
        self.has_connections.load(Ordering::Relaxed)
    }

    pub(crate) fn poll_all(&self, core: &mut Locked<'_>) -> bool {
        self.poll_with(core, |ready| self.network.poller().poll(Some(Duration::ZERO), ready))
    }

    pub(crate) fn poll_likeliest(&self, core: &mut Locked<'_>) -> bool {
        let mut reader = self.reader.lock();
        reader.steps += 1;
        if reader.steps < self.steps_per_poll {
            return reader.last.is_some_and(|peer| reader.read(peer, core));
        }
        reader.steps = 0;
        let (mut ready, poller) = (std::mem::take(&mut reader.ready), self.network.poller());
        let favourite = reader.last.filter(|_| reader.streak >= LONG_STREAK);
        match favourite.and_then(|peer| Some((peer, reader.connections[peer as usize].as_ref()?))) {
            Some((peer, connection)) => poller.poll_beside(&*connection.socket, peer, &mut ready),
            None => poller.poll(Some(Duration::ZERO), &mut ready),
        }
        reader.serve(ready, core)
    }

    pub(crate) fn sleep(
        &self,
        core: &mut Locked<'_>,
        timeout: Option<Duration>,
        wrap: impl FnOnce(&mut dyn FnMut()),
    ) -> bool {
        self.poll_with(core, |ready| {
            wrap(&mut || {
                self.network.poller().poll(timeout, ready);
                // A wake-up with nothing ready may be an interrupt, even a late one for an earlier sleep.
                if ready.is_empty() {
                    self.network.poller().clear_interrupt();
                }
            })
        })
    }

    pub(crate) fn interrupter(&self) -> Interrupter {
        Interrupter(self.network.clone())
    }
}

impl Interrupter {
    pub(crate) fn interrupt(&self) {
        self.0.poller().interrupt();
    }
}

impl Reader {
    fn take_list(&mut self) -> Vec<Ready> {
        self.streak = 0;
        std::mem::take(&mut self.ready)
    }

    /// Serves the connections that the poller has listed, and returns whether there were any.
    fn serve(&mut self, mut ready: Vec<Ready>, core: &mut Locked<'_>) -> bool {
        let has_news = !ready.is_empty();
        for Ready { key: peer, readable, writable } in ready.drain(..) {
            if writable {
                core.relock();
                let mut port = core.port();
                let Parts { senders, peers, .. } = port.parts();
                peers.tcp_lane(peer).into_iter().for_each(|lane| senders.tcp().handle_writable(lane));
            }
            if readable {
                self.read(peer, core);
            }
        }
        self.ready = ready;
        has_news
    }

    /// Returns whether anything happened.
    fn read(&mut self, peer: Rank, core: &mut Locked<'_>) -> bool {
        let Some(connection) = &mut self.connections[peer as usize] else { return false };
        for count in 0..MAX_READS {
            core.unlock_leaving_work();
            let staging = &mut self.staging[..connection.staging_bytes];
            let (stub, free) = staging.split_at_mut(connection.stub.len());
            stub.copy_from_slice(&connection.stub);
            let direct = connection.payload.as_ref().map_or(Region::EMPTY, Payload::rest);
            let regions = [direct, Region::writing(free)];
            // SAFETY: the payload keeps `direct`, and the staging buffer is ours.
            let result = unsafe { connection.socket.recv(&regions[usize::from(direct.is_empty())..]) };
            let trouble = match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return count > 0,
                Err(error) => explain_break("connection", &*connection.socket, &error),
                Ok(0) => "its connection ended without a close".to_owned(),
                Ok(read_bytes) => {
                    let is_same_peer = self.last.replace(peer) == Some(peer);
                    self.streak = if is_same_peer { self.streak.saturating_add(1) } else { 0 };
                    let direct_bytes = read_bytes.min(direct.len());
                    core.relock();
                    if let Some(payload) = &mut connection.payload {
                        let way = if payload.is_for_receive() { Received::Direct } else { Received::Staged };
                        core.meter().ways().count_received(way, direct_bytes as u64);
                        // SAFETY: the kernel fills the regions in order.
                        unsafe { payload.handle_written(direct_bytes) };
                    }
                    let staged = &staging[..connection.stub.len() + read_bytes - direct_bytes];
                    let budget_bytes = core.runtime().tuning().memory_budget_bytes;
                    let consumed = connection.consume(peer, staged, &mut core.port());
                    if let Err(violation) = check_unread_answers(peer, budget_bytes, &mut core.port()) {
                        sever(&mut core.port(), peer, violation.to_string());
                    }
                    match consumed {
                        Ok(()) if read_bytes < direct.len() + regions[1].len() => return true,
                        Ok(()) => continue,
                        Err(violation) => violation.to_string(),
                    }
                }
            };
            core.relock();
            let mut port = core.port();
            let earlier = port.tcp_lane(peer).and_then(|lane| lane.writer().take_trouble());
            port.handle_broken(peer, &earlier.unwrap_or(trouble));
            self.remove(peer, core);
            break;
        }
        true
    }

    fn remove(&mut self, peer: Rank, core: &mut Locked<'_>) {
        if let Some(connection) = self.connections[peer as usize].take() {
            core.runtime().network().poller().remove(&*connection.socket);
            connection.payload.into_iter().for_each(|payload| payload.abandon(peer, &mut core.port()));
        }
    }
}

impl Connection {
    fn new(socket: Arc<dyn Socket>) -> Box<Connection> {
        Box::new(Connection { socket, stub: SmallVec::new(), payload: None, staging_bytes: STAGING_BYTES })
    }

    /// Delivers the frames and payloads in the staged bytes.
    fn consume(&mut self, peer: Rank, mut staged: &[u8], port: &mut Port<'_>) -> Result<(), Violation> {
        port.begin_frames(peer);
        if let Some(payload) = self.payload.take() {
            self.feed(payload, &mut staged, port);
        }
        while let Some(frame) = Frame::decode(&mut staged)? {
            if matches!(frame, Frame::Pad) {
                continue;
            }
            if matches!(frame, Frame::Nudge | Frame::Pong) {
                // No answer will carry the acknowledgement, and a peer with a low `rto_min` would not wait for a delayed one.
                self.socket.acknowledge_once();
            }
            let len_bytes = frame.payload_bytes();
            let landing = port.handle_frame(peer, frame)?;
            let own =
                staged.split_off(..len_bytes.min(staged.len() as u64) as usize).expect("it has so many");
            port.parts().meter.ways().count_received(Received::Staged, own.len() as u64);
            if let Some(unfinished) =
                // SAFETY: the slice is borrowed for the call.
                unsafe { Payload::begin(landing, len_bytes, Region::reading(own), port) }
            {
                self.payload = Some(unfinished);
            }
            port.end_frame();
            match len_bytes {
                0 => {}
                1..LONG_PAYLOAD_BYTES => self.staging_bytes = STAGING_BYTES,
                _ => self.staging_bytes = SHORT_STAGING_BYTES,
            }
        }
        self.stub = staged.into();
        port.end_frames(peer);
        let Parts { senders, peers, .. } = port.parts();
        if let Some(lane) = peers.tcp_lane(peer).filter(|lane| lane.is_lossy()) {
            senders.handle_lossy_read(lane, self.payload.is_some());
        }
        Ok(())
    }

    /// Gives a payload its share of the staged bytes, and keeps it if that was not all.
    #[inline(always)]
    fn feed(&mut self, mut payload: Payload, staged: &mut &[u8], port: &mut Port<'_>) {
        // SAFETY: the slice is borrowed for the call.
        let own_bytes = unsafe { payload.fill(Region::reading(staged)) };
        *staged = &staged[own_bytes..];
        port.parts().meter.ways().count_received(Received::Staged, own_bytes as u64);
        if let Some(unfinished) = payload.deliver(port) {
            self.payload = Some(unfinished);
        }
        port.end_frame();
    }
}
