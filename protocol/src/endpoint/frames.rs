//! Checking what a peer sends, and passing it to the part that it concerns.

use super::Endpoint;
use crate::Matching;
use crate::action::SinkExt;
use crate::credit::price;
use crate::matching::{Body, Message};
use crate::peer::{Farewell, Voice};
use crate::{
    Action, Arrival, Chunk, Class, Envelope, Frame, Pattern, Rank, RequestId, Sink, Turn, Violation,
};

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
    pub fn handle_frame(
        &mut self,
        peer: Rank,
        frame: Frame,
        sink: &mut impl Sink,
    ) -> Result<Landing, Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(Landing::Discard) };
        if matches!(frame, Frame::Ping | Frame::Pong) {
            self.handle_heartbeat(peer, frame, sink);
            return Ok(Landing::Discard);
        }
        if link.farewell == Farewell::Closed {
            return Err(Violation("a frame after its last"));
        }
        if link.voice != Voice::Speaking && frame != Frame::Closed {
            return Ok(Landing::Discard);
        }
        let landing = match frame {
            Frame::Eager { envelope } => return self.handle_eager(peer, envelope, sink),
            Frame::Data { id, len_bytes } => {
                let (request, arrival) = link.incoming.handle_data(id, len_bytes)?;
                self.end_turn(Turn::Transfer(peer, id), sink);
                Landing::Request(request, arrival)
            }
            _ => {
                self.handle_as_sender(peer, frame, sink)?;
                self.handle_as_receiver(peer, frame, sink)?;
                self.handle_as_neighbour(peer, frame, sink)?;
                Landing::Discard
            }
        };
        self.advance_farewell(peer, sink);
        Ok(landing)
    }

    /// Takes the whole payload of a [`Landing::Buffer`], before the next frame of its lane.
    pub fn handle_buffered(&mut self, arrival: Arrival, payload: Vec<u8>, sink: &mut impl Sink) {
        let arrival = self.number(arrival.source, arrival.envelope);
        let cost_bytes = price(arrival.envelope.len_bytes);
        // It was checked with its frame, so this fails only if either side has closed since.
        if self.ledgers[arrival.envelope.context.class() as usize].charge(arrival.source, cost_bytes).is_ok()
        {
            self.arrive(Message { arrival, body: Body::Buffered(payload), cost_bytes }, sink);
        }
    }

    /// Checks the header of a chunk from a bulk lane, and returns the receive whose buffer it lies in.
    pub fn handle_chunk_header(&mut self, peer: Rank, chunk: &Chunk) -> Result<RequestId, Violation> {
        let link = self.peers[peer as usize].active().ok_or(Violation("a chunk after it had gone"))?;
        link.incoming.handle_chunk_header(chunk)
    }

    /// The whole of a chunk is in its receive's buffer.
    pub fn handle_chunk_received(&mut self, peer: Rank, chunk: &Chunk, sink: &mut impl Sink) {
        if let Some(link) = self.peers[peer as usize].active() {
            match link.incoming.handle_chunk_received(chunk, sink) {
                None => {}
                Some(0) => self.end_turn(Turn::Transfer(peer, chunk.id), sink),
                Some(left_bytes) => self.clear_more(peer, chunk.id, left_bytes, sink),
            }
            self.advance_farewell(peer, sink);
        }
    }

    fn handle_eager(
        &mut self,
        peer: Rank,
        envelope: Envelope,
        sink: &mut impl Sink,
    ) -> Result<Landing, Violation> {
        if self.closing {
            return Ok(Landing::Discard);
        }
        let (class, cost_bytes) = (envelope.context.class(), price(envelope.len_bytes));
        self.end_turn(Turn::Eager(peer, class), sink);
        let arrival = Arrival::unnumbered(peer, envelope);
        let Some((index, _)) = self.receives.find(&arrival).filter(|(_, posting)| posting.takes(&envelope))
        else {
            self.ledgers[class as usize].check(peer, cost_bytes)?;
            return Ok(Landing::Buffer(arrival));
        };
        self.ledgers[class as usize].pass(peer, cost_bytes, sink)?;
        self.seeks[class as usize].drop_sightings(&arrival);
        let request = self.take_receive(index, sink).request;
        sink.push(Action::Matching(Matching::Direct(peer, request)));
        Ok(Landing::Request(request, self.number(peer, envelope)))
    }

    /// Frames about the messages that we send to the peer.
    fn handle_as_sender(&mut self, peer: Rank, frame: Frame, sink: &mut impl Sink) -> Result<(), Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(()) };
        let (backlogs, outgoing) = (&mut link.backlogs, &mut link.outgoing);
        let class = match frame {
            Frame::Clear { id, up_to_bytes } => {
                return outgoing.handle_clear(id, up_to_bytes, sink);
            }
            Frame::Skip { id } => return outgoing.handle_skip(id, sink),
            Frame::Discard { id } => return outgoing.handle_discard(id, sink),
            Frame::Dropped { context } => context.class(),
            Frame::Read { id } => return outgoing.handle_read(id, sink),
            Frame::Revoked { id } => return outgoing.handle_revoked(id, sink),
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
            Frame::Supply { credit_bytes, advice, .. } => {
                let is_paced = sink.limits(peer).paced_send_bytes != u64::MAX;
                backlog.purse.handle_supply(credit_bytes, advice, is_paced)
            }
            Frame::Recall { keep_bytes, .. } => {
                sink.transmit(
                    peer,
                    Frame::Return { class, credit_bytes: backlog.purse.surrender(keep_bytes) },
                );
            }
            Frame::Dropped { context } => backlog.handle_dropped(context, sink),
            Frame::Seek { subject } => backlog.handle_seek(subject)?,
            Frame::Forget { subject } => backlog.handle_forget(subject),
            Frame::Answer { accepted, .. } => backlog.handle_answer(accepted, outgoing, sink)?,
            _ => backlog.handle_forget_all(),
        }
        backlog.advance(outgoing, &mut self.ledgers[class as usize], sink);
        Ok(())
    }

    /// Frames about the messages that the peer sends to us.
    fn handle_as_receiver(
        &mut self,
        peer: Rank,
        frame: Frame,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let Some(link) = self.peers[peer as usize].active() else { return Ok(()) };
        let shelved = |id| self.shelved.get(&peer).is_some_and(|shelved| shelved.contains_key(&id));
        match frame {
            Frame::Confirm { id } => link.incoming.handle_confirm(id, sink)?,
            Frame::Notice { call, notice } => self.handle_notice(peer, call, notice, sink)?,
            Frame::Lane { word } => sink.push(Action::LaneWord(peer, word)),
            Frame::Closing => self.handle_farewell(peer, Farewell::Closing, sink),
            Frame::Closed => self.handle_farewell(peer, Farewell::Closed, sink),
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
                self.arrive(Message { arrival, body: Body::AtSender(id), cost_bytes }, sink);
            }
            Frame::Offer { id, envelope, epoch, follows } => {
                let arrival = self.number(peer, envelope);
                self.consider_offer(id, arrival, epoch, follows, sink)
            }
            Frame::Revoke { id } => self.revoke(peer, id, sink),
            Frame::Want { class, payload_bytes } => self.handle_want(peer, class, payload_bytes, sink)?,
            Frame::Return { class, credit_bytes } => {
                self.ledgers[class as usize].handle_return(peer, credit_bytes, sink)?
            }
            Frame::Held { class } => self.handle_held(peer, class, sink),
            Frame::Drained { class } => {
                self.seeks[class as usize].handle_drained(peer);
                if link.farewell != Farewell::None {
                    self.fail_hopeless(peer, sink);
                }
            }
            Frame::NoneLeft { subject } => {
                self.seeks[subject.context.class() as usize].handle_none_left(peer, subject);
                for source in [Some(peer), None] {
                    self.fail_if_hopeless(&Pattern { source, subject }, sink);
                }
            }
            Frame::HeldIn { context } if self.groups.is_dropped(context) => {
                sink.transmit(peer, Frame::Dropped { context })
            }
            Frame::Discarded => self.discarded_messages += 1,
            _ => {}
        }
        Ok(())
    }

    /// Tells a peer that has begun to hold messages everything that is wanted from it.
    fn handle_held(&mut self, peer: Rank, class: Class, sink: &mut impl Sink) {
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
                seeks.seek(Pattern { source: Some(peer), ..pattern }, sink);
            }
        }
    }
}
