//! Reading the control lanes: frames go through one shared buffer, long payloads straight to their place.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::{Arrival, Frame, Landing, MAX_FRAME_BYTES, Map, Rank, Violation};
use ringway_transport::{Ready, Region, Socket};
use smallvec::SmallVec;

use super::link::Urgency;
use super::requests::Pin;
use super::stall::explain_break;
use super::{Core, State};

const STAGING_BYTES: usize = 64 << 10;

/// After a payload this long another is likely, so little beyond the next frame is staged.
const LONG_PAYLOAD_BYTES: u64 = 16 << 10;
const SHORT_STAGING_BYTES: usize = 256;

/// A lane is read this many times before the others have their turn.
const READS_PER_TURN: usize = 4;

/// After this many reads from one lane, it pays to have the poller stop watching it.
const LONG_STREAK: u32 = 64;

#[derive(Default)]
pub(super) struct Reader {
    lanes: Map<Rank, Lane>,
    staging: Vec<u8>,
    /// The peer that spoke last.
    last: Option<Rank>,
    /// How many reads in a row were from that peer, with no sleep between them.
    streak: u32,
    /// Turns of spinning since the poller was last asked.
    turns: u32,
    /// An empty list, kept for its allocation.
    ready: Vec<Ready>,
}

/// The receiving side of one control lane.
struct Lane {
    socket: Arc<dyn Socket>,
    /// The start of a frame whose end has not come.
    stub: SmallVec<[u8; MAX_FRAME_BYTES]>,
    payload: Option<Payload>,
    staging_bytes: usize,
}

/// A payload that has not wholly come.
struct Payload {
    left_bytes: u64,
    /// Where those bytes go. Empty if they are discarded.
    rest: Region,
    owner: Owner,
}

enum Owner {
    Request(Pin, Arrival),
    Buffer(Vec<u8>, Arrival),
    Nobody,
}

impl Core {
    /// Reads the lanes that are ready now, and returns whether any was.
    pub(super) fn read_ready(&self) -> bool {
        let mut ready = self.reader.lock().lend_list();
        self.network.poller().poll(Some(Duration::ZERO), &mut ready);
        self.read_listed(ready)
    }

    /// Serves the lanes in a list from `lend_list`, and returns whether there were any.
    pub(super) fn read_listed(&self, mut ready: Vec<Ready>) -> bool {
        let any = !ready.is_empty();
        let mut reader = self.reader.lock();
        for Ready { key: peer, readable, writable } in ready.drain(..) {
            if writable {
                self.state.lock().handle_writable(peer);
            }
            if readable {
                reader.read(self, peer);
            }
        }
        reader.ready = ready;
        drop(reader);
        if any {
            self.with(|_| ());
        }
        any
    }

    /// One turn of a spinning caller, which returns whether any lane had anything. It tries the lane that spoke
    /// last, and asks the poller about the others once in so many turns. Those are counted across waits, or a
    /// lane that always answers at once would starve the rest.
    pub(super) fn read_spinning(&self, turns_per_poll: u32) -> bool {
        let mut reader = self.reader.lock();
        reader.turns += 1;
        if reader.turns < turns_per_poll {
            let heard = reader.last.is_some_and(|peer| reader.read(self, peer));
            drop(reader);
            if heard {
                self.with(|_| ());
            }
            return heard;
        }
        reader.turns = 0;
        let mut ready = std::mem::take(&mut reader.ready);
        let favourite = reader.last.filter(|_| reader.streak >= LONG_STREAK);
        match favourite.and_then(|peer| reader.lanes.get_key_value(&peer)) {
            Some((&peer, lane)) => self.network.poller().poll_beside(&*lane.socket, peer, &mut ready),
            None => self.network.poller().poll(Some(Duration::ZERO), &mut ready),
        }
        drop(reader);
        self.read_listed(ready)
    }
}

impl Reader {
    pub(super) fn add(&mut self, peer: Rank, socket: Arc<dyn Socket>) {
        self.staging.resize(STAGING_BYTES, 0);
        self.lanes.insert(
            peer,
            Lane { socket, stub: SmallVec::new(), payload: None, staging_bytes: STAGING_BYTES },
        );
    }

    pub(super) fn lend_list(&mut self) -> Vec<Ready> {
        self.streak = 0;
        std::mem::take(&mut self.ready)
    }

    /// Lets go of every lane, after the endpoint has.
    pub(super) fn clear(&mut self, state: &mut State) {
        for (peer, lane) in self.lanes.drain() {
            lane.end(peer, state);
        }
    }

    /// Returns whether anything happened. The caller must settle afterwards, with the reader unlocked.
    fn read(&mut self, core: &Core, peer: Rank) -> bool {
        let Some(lane) = self.lanes.get_mut(&peer) else { return false };
        for turn in 0..READS_PER_TURN {
            let staging = &mut self.staging[..lane.staging_bytes];
            let (stub, free) = staging.split_at_mut(lane.stub.len());
            stub.copy_from_slice(&lane.stub);
            let direct = lane.payload.as_ref().map_or(Region::EMPTY, |payload| payload.rest);
            let regions = [direct, Region::writing(free)];
            // SAFETY: the payload's owner keeps `direct`, and the staging buffer is ours.
            let result = unsafe { lane.socket.recv(&regions[usize::from(direct.is_empty())..]) };
            let trouble = match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return turn > 0,
                Err(error) => explain_break("connection", &*lane.socket, &error),
                Ok(0) => "its connection ended without a close".to_owned(),
                Ok(read_bytes) => {
                    self.streak =
                        if self.last.replace(peer) == Some(peer) { self.streak.saturating_add(1) } else { 0 };
                    let direct_bytes = read_bytes.min(direct.len());
                    let staged = &staging[..lane.stub.len() + read_bytes - direct_bytes];
                    match lane.consume(peer, direct_bytes, staged, &mut core.state.lock()) {
                        Ok(()) if read_bytes < direct.len() + regions[1].len() => return true,
                        Ok(()) => continue,
                        Err(violation) => violation.to_string(),
                    }
                }
            };
            let mut state = core.state.lock();
            let earlier = state.links.get_mut(&peer).and_then(|link| link.trouble.take());
            state.endpoint.handle_broken(peer, &earlier.unwrap_or(trouble));
            state.apply_actions();
            self.lanes.remove(&peer).expect("it was just read").end(peer, &mut state);
            break;
        }
        true
    }
}

impl Lane {
    /// Accounts for `direct_bytes` of the current payload, and then handles the staged bytes.
    fn consume(
        &mut self,
        peer: Rank,
        direct_bytes: usize,
        mut staged: &[u8],
        state: &mut State,
    ) -> Result<(), Violation> {
        state.endpoint.handle_heard(peer);
        state.trace(|trace| trace.read_clock());
        state.endpoint.set_attended(state.lease.is_with_caller() && state.may_inline);
        if let Some(mut payload) = self.payload.take() {
            payload.left_bytes -= direct_bytes as u64;
            payload.rest = payload.rest.after(direct_bytes);
            self.feed(payload, &mut staged, state);
        }
        loop {
            let Some(frame) = Frame::decode(&mut staged)? else {
                self.stub = staged.into();
                state.note_credit(peer);
                return Ok(());
            };
            state.trace(|trace| trace.frame_heard(peer, &frame));
            let landing = state.endpoint.handle_frame(peer, frame);
            state.apply_actions_with(Urgency::Answer);
            let len_bytes = frame.payload_bytes();
            self.feed(Payload::new(landing?, len_bytes, state), &mut staged, state);
            self.expect_more_like(len_bytes);
        }
    }

    #[inline]
    fn expect_more_like(&mut self, payload_bytes: u64) {
        match payload_bytes {
            0 => {}
            1..LONG_PAYLOAD_BYTES => self.staging_bytes = STAGING_BYTES,
            _ => self.staging_bytes = SHORT_STAGING_BYTES,
        }
    }

    /// Gives a payload its share of the staged bytes, and keeps it if that was not all.
    #[inline(always)]
    fn feed(&mut self, mut payload: Payload, staged: &mut &[u8], state: &mut State) {
        payload.fill(staged);
        if payload.left_bytes == 0 { payload.finish(state) } else { self.payload = Some(payload) }
    }

    fn end(self, peer: Rank, state: &mut State) {
        state.network.poller().remove(&*self.socket);
        if let Some(Payload { owner: Owner::Request(pin, arrival), .. }) = self.payload {
            state.endpoint.handle_gap(&arrival);
            state.finish_pinned(pin, Err(state.endpoint.failure_of(peer)));
            state.apply_actions();
        }
    }
}

impl Payload {
    #[inline(always)]
    fn new(landing: Landing, len_bytes: u64, state: &mut State) -> Payload {
        let (rest, owner) = match landing {
            Landing::Request(request, arrival) => {
                state.requests.slot(request).message = arrival;
                let pin = state.requests.pin(request);
                (pin.memory().first(len_bytes as usize), Owner::Request(pin, arrival))
            }
            Landing::Buffer(arrival) => {
                let mut buffer = Vec::with_capacity(len_bytes as usize);
                (Region::new(buffer.as_mut_ptr(), len_bytes as usize), Owner::Buffer(buffer, arrival))
            }
            Landing::Discard => (Region::EMPTY, Owner::Nobody),
        };
        Payload { left_bytes: len_bytes, rest, owner }
    }

    fn fill(&mut self, staged: &mut &[u8]) {
        let (own, after) = staged.split_at(self.left_bytes.min(staged.len() as u64) as usize);
        if !self.rest.is_empty() {
            // SAFETY: the owner keeps `rest`, which is a receive's buffer or our own.
            unsafe { self.rest.copy_from(Region::reading(own)) };
            self.rest = self.rest.after(own.len());
        }
        self.left_bytes -= own.len() as u64;
        *staged = after;
    }

    #[inline(always)]
    fn finish(self, state: &mut State) {
        match self.owner {
            Owner::Request(pin, arrival) => state.finish_pinned(pin, Ok(arrival)),
            Owner::Buffer(mut buffer, arrival) => {
                // SAFETY: that many bytes were reserved, and all have been written.
                unsafe { buffer.set_len(arrival.envelope.len_bytes as usize) };
                state.endpoint.handle_buffered(arrival, buffer);
                state.apply_actions();
            }
            Owner::Nobody => {}
        }
    }
}
