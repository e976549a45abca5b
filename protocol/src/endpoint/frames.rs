//! Checking what a peer sends, and passing it to the part that it concerns.

use super::{Endpoint, Matching};
use crate::credit::price;
use crate::matching::{Body, Message};
use crate::pacer::Claimant;
use crate::peer::{Farewell, Voice};
use crate::{Arrival, Chunk, Class, Envelope, Frame, Pattern, Rank, RequestId, Violation};

/// Where the payload that follows a frame belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// In this receive's buffer, which has room. The receive succeeds once the payload is there, and fails
    /// if the lane breaks first.
    Request(RequestId, Arrival),
    /// In a new buffer, for [`Endpoint::handle_buffered`]. The budget covers it.
    Buffer(Arrival),
    /// Nowhere: skip it.
    Discard,
}

impl Endpoint {
    /// Handles a frame from the peer's control lane. After a violation, call `handle_broken`.
    pub fn handle_frame(&mut self, peer: Rank, frame: Frame) -> Result<Landing, Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(Landing::Discard) };
        if matches!(frame, Frame::Ping | Frame::Pong) {
            self.handle_heartbeat(peer, frame);
            return Ok(Landing::Discard);
        }
        if link.farewell == Farewell::Closed {
            return Err(Violation("a frame after its last"));
        }
        if link.voice != Voice::Speaking && frame != Frame::Closed {
            return Ok(Landing::Discard);
        }
        let landing = match frame {
            Frame::Eager { envelope } => return self.handle_eager(peer, envelope),
            Frame::Data { id, len_bytes } => {
                let (request, arrival) = link.incoming.handle_data(id, len_bytes)?;
                self.end_turn(Claimant::Transfer(peer, id));
                Landing::Request(request, arrival)
            }
            _ => {
                self.handle_as_sender(peer, frame)?;
                self.handle_as_receiver(peer, frame)?;
                self.handle_as_neighbour(peer, frame)?;
                Landing::Discard
            }
        };
        self.advance_farewell(peer);
        Ok(landing)
    }

    /// [`handle_frame`](Self::handle_frame) for the commonest case, an eager message whose receive is posted and
    /// has room: gives that receive, and the message. In every other case it does nothing.
    #[inline]
    pub fn try_match_eager(&mut self, peer: Rank, envelope: &Envelope) -> Option<(RequestId, Arrival)> {
        let arrival = &Arrival { source: peer, number: self.arrivals + 1, envelope: *envelope };
        let class = envelope.context.class();
        let link = self.peers[peer as usize].active()?;
        if self.closing || link.farewell == Farewell::Closed || link.voice != Voice::Speaking {
            return None;
        }
        let (index, _) = self.receives.find(arrival).filter(|(_, posting)| posting.takes(envelope))?;
        self.ledgers[class as usize].pass(peer, price(envelope.len_bytes), &mut self.actions).ok()?;
        self.end_turn(Claimant::Eager(peer, class));
        self.seeks[class as usize].drop_sightings(arrival);
        let request = self.take_receive(index).request;
        self.journal.note(Matching::Direct(peer, request));
        self.arrivals += 1;
        Some((request, *arrival))
    }

    /// Takes the whole payload of a [`Landing::Buffer`], before the next frame of its lane.
    pub fn handle_buffered(&mut self, arrival: Arrival, payload: Vec<u8>) {
        let arrival = self.number(arrival.source, arrival.envelope);
        let cost_bytes = price(arrival.envelope.len_bytes);
        // It was checked with its frame, so this fails only if either side has closed since.
        if self.ledgers[arrival.envelope.context.class() as usize].charge(arrival.source, cost_bytes).is_ok()
        {
            self.arrive(Message { arrival, body: Body::Buffered(payload), cost_bytes });
        }
    }

    /// Checks the header of a chunk from a bulk lane, and returns the receive whose buffer it lies in.
    pub fn handle_chunk_header(&mut self, peer: Rank, chunk: &Chunk) -> Result<RequestId, Violation> {
        let link = self.peers[peer as usize].active().ok_or(Violation("a chunk after it had gone"))?;
        link.incoming.handle_chunk_header(chunk)
    }

    /// The whole of a chunk is in its receive's buffer.
    pub fn handle_chunk_received(&mut self, peer: Rank, chunk: &Chunk) {
        if let Some(link) = self.peers[peer as usize].active() {
            match link.incoming.handle_chunk_received(chunk, &mut self.actions) {
                None => {}
                Some(0) => self.end_turn(Claimant::Transfer(peer, chunk.id)),
                Some(left_bytes) => self.clear_more(peer, chunk.id, left_bytes),
            }
            self.advance_farewell(peer);
        }
    }

    fn handle_eager(&mut self, peer: Rank, envelope: Envelope) -> Result<Landing, Violation> {
        if self.closing {
            return Ok(Landing::Discard);
        }
        if let Some((request, arrival)) = self.try_match_eager(peer, &envelope) {
            return Ok(Landing::Request(request, arrival));
        }
        let class = envelope.context.class();
        self.end_turn(Claimant::Eager(peer, class));
        self.ledgers[class as usize].check(peer, price(envelope.len_bytes))?;
        Ok(Landing::Buffer(Arrival::unnumbered(peer, envelope)))
    }

    /// Frames about the messages that we send to the peer.
    fn handle_as_sender(&mut self, peer: Rank, frame: Frame) -> Result<(), Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(()) };
        let (backlogs, outgoing, actions) = (&mut link.backlogs, &mut link.outgoing, &mut self.actions);
        let class = match frame {
            Frame::Clear { id, up_to_bytes } => {
                return outgoing.handle_clear(id, up_to_bytes, self.attended, actions);
            }
            Frame::Skip { id } => return outgoing.handle_skip(id, actions),
            Frame::Discard { id } => return outgoing.handle_discard(id, actions),
            Frame::Dropped { context } => context.class(),
            Frame::Pace { on } => {
                backlogs.iter_mut().for_each(|backlog| backlog.purse.set_paced(on));
                return Ok(());
            }
            Frame::Read { id } => return outgoing.handle_read(id, actions),
            Frame::Revoked { id } => return outgoing.handle_revoked(id, actions),
            Frame::Grant { class, .. }
            | Frame::Supply { class, .. }
            | Frame::Recall { class, .. }
            | Frame::ForgetAll { class }
            | Frame::Answer { class, .. } => class,
            Frame::Seek { subject } | Frame::Forget { subject } => subject.context.class(),
            _ => return Ok(()),
        };
        let backlog = &mut backlogs[class as usize];
        match frame {
            Frame::Grant { credit_bytes, .. } => backlog.purse.handle_grant(credit_bytes),
            Frame::Supply { credit_bytes, advice, .. } => backlog.purse.handle_supply(credit_bytes, advice),
            Frame::Recall { keep_bytes, .. } => {
                actions.transmit(
                    peer,
                    Frame::Return { class, credit_bytes: backlog.purse.surrender(keep_bytes) },
                );
            }
            Frame::Dropped { context } => backlog.handle_dropped(context, actions),
            Frame::Seek { subject } => backlog.handle_seek(subject)?,
            Frame::Forget { subject } => backlog.handle_forget(subject),
            Frame::Answer { accepted, .. } => backlog.handle_answer(accepted, outgoing, actions)?,
            _ => backlog.handle_forget_all(),
        }
        backlog.advance(outgoing, actions);
        Ok(())
    }

    /// Frames about the messages that the peer sends to us.
    fn handle_as_receiver(&mut self, peer: Rank, frame: Frame) -> Result<(), Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(()) };
        let shelved = |id| self.shelved.get(&peer).is_some_and(|shelved| shelved.contains_key(&id));
        match frame {
            Frame::Confirm { id } => link.incoming.handle_confirm(id, &mut self.actions)?,
            Frame::Notice { call, notice } => self.handle_notice(peer, call, notice)?,
            Frame::Closing => self.handle_farewell(peer, Farewell::Closing),
            Frame::Closed => self.handle_farewell(peer, Farewell::Closed),
            // Our `Closing` is on its way, and answers all of the following.
            _ if self.closing => {}
            Frame::Announce { id, .. } | Frame::Offer { id, .. }
                if link.incoming.contains(id) || shelved(id) =>
            {
                return Err(Violation("it used one name for two messages"));
            }
            Frame::Announce { id, envelope } => {
                let cost_bytes = price(0);
                self.ledgers[envelope.context.class() as usize].charge(peer, cost_bytes)?;
                let arrival = self.number(peer, envelope);
                self.arrive(Message { arrival, body: Body::AtSender(id), cost_bytes });
            }
            Frame::Offer { id, envelope, epoch, follows } => {
                let arrival = self.number(peer, envelope);
                self.consider_offer(id, arrival, epoch, follows)
            }
            Frame::Revoke { id } => self.revoke(peer, id),
            Frame::Want { class, payload_bytes } => self.handle_want(peer, class, payload_bytes)?,
            Frame::Congested => self.handle_congested(peer),
            Frame::Return { class, credit_bytes } => {
                self.ledgers[class as usize].handle_return(peer, credit_bytes, &mut self.actions)?
            }
            Frame::Held { class } => self.handle_held(peer, class),
            Frame::Drained { class } => {
                self.seeks[class as usize].handle_drained(peer);
                if link.farewell != Farewell::None {
                    self.fail_hopeless(peer);
                }
            }
            Frame::NoneLeft { subject } => {
                self.seeks[subject.context.class() as usize].handle_none_left(peer, subject);
                for source in [Some(peer), None] {
                    self.fail_if_hopeless(&Pattern { source, subject });
                }
            }
            Frame::HeldIn { context } if self.groups.is_dropped(context) => {
                self.actions.transmit(peer, Frame::Dropped { context })
            }
            Frame::Discarded => self.discarded_messages += 1,
            _ => {}
        }
        Ok(())
    }

    /// Tells a peer that has begun to hold messages everything that is wanted from it.
    fn handle_held(&mut self, peer: Rank, class: Class) {
        let seeks = &mut self.seeks[class as usize];
        if !seeks.handle_held(peer) {
            return;
        }
        let mut wanted: Vec<Pattern> = seeks.scouts().collect();
        for source in [Some(peer), None] {
            let posted = self.receives.of_source(source, None).chain(self.probes.of_source(source, None));
            wanted.extend(posted.map(|(_, pattern)| pattern));
        }
        for pattern in wanted {
            if pattern.admits(peer) && pattern.subject.context.class() == class {
                seeks.seek(Pattern { source: Some(peer), ..pattern }, &mut self.actions);
            }
        }
    }
}
