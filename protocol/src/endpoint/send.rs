//! Posting and cancelling sends, and dealing their chunks to bulk lanes.

use super::{Endpoint, Place, Ticket};
use crate::action::SinkExt;
use crate::backlog::Send;
use crate::credit::price;
use crate::matching::{Body, Message};
use crate::peer::{Farewell, Standing};
use crate::{Action, Chunk, Class, Envelope, Failure, Rank, RequestId, Sink};

impl Endpoint {
    /// Posts a send. A `synchronous` one succeeds only once it is matched.
    ///
    /// `copy` gives the payload, and is called only to buffer a message to this rank itself.
    pub fn send(
        &mut self,
        request: RequestId,
        peer: Rank,
        envelope: Envelope,
        synchronous: bool,
        copy: impl FnOnce() -> Vec<u8>,
        sink: &mut impl Sink,
    ) -> Ticket {
        if self.closing {
            sink.fail(request, Failure::Closed);
            return Ticket::default();
        }
        let class = envelope.context.class();
        let send = Send { request, envelope, synchronous };
        let mut held = None;
        self.connect(peer, sink);
        match &mut self.peers[peer as usize] {
            // Only this rank itself is left untouched by `connect`.
            Standing::Untouched => self.send_local(send, copy, sink),
            Standing::Active(link) if link.farewell == Farewell::None => {
                held = link.backlogs[class as usize].push(
                    send,
                    &mut link.outgoing,
                    &mut self.ledgers[class as usize],
                    sink,
                );
            }
            Standing::Active(_) => sink.fail(request, Failure::PeerClosed(peer)),
            Standing::Gone(exit) => sink.fail(request, exit.failure(peer)),
        }
        Ticket(Place::Send { peer, class, held })
    }

    /// The next chunk for a free bulk lane to `peer`. `lend` says whether the lane will lend its pages.
    pub fn poll_chunk(
        &mut self,
        peer: Rank,
        max_bytes: u32,
        lend: impl FnOnce(&Chunk) -> bool,
    ) -> Option<Chunk> {
        self.peers[peer as usize].active()?.outgoing.poll_chunk(max_bytes, lend)
    }

    /// Whether `poll_chunk` has anything for the peer.
    pub fn has_chunks(&self, peer: Rank) -> bool {
        matches!(&self.peers[peer as usize], Standing::Active(link) if link.outgoing.has_chunks())
    }

    /// There is no bulk lane to the peer, and none can be had, so the transfers that have not begun take the
    /// control lane.
    pub fn send_inline(&mut self, peer: Rank, sink: &mut impl Sink) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.outgoing.send_inline(sink);
            self.advance_farewell(peer, sink);
        }
    }

    /// The kernel has taken the whole of a chunk.
    pub fn handle_chunk_sent(&mut self, peer: Rank, chunk: &Chunk, sink: &mut impl Sink) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.outgoing.handle_chunk_sent(chunk, sink);
            self.advance_farewell(peer, sink);
        }
    }

    pub(super) fn cancel_send(
        &mut self,
        request: RequestId,
        peer: Rank,
        class: Class,
        held: Option<usize>,
        sink: &mut impl Sink,
    ) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        let backlog = &mut link.backlogs[class as usize];
        if held.is_some_and(|index| backlog.cancel(index, request, sink)) {
            backlog.advance(&mut link.outgoing, &mut self.ledgers[class as usize], sink);
        } else {
            link.outgoing.revoke(request, sink);
        }
        self.advance_farewell(peer, sink);
    }

    /// Buffers the message if the budget allows. Otherwise its entry belongs to the send, which waits.
    fn send_local(
        &mut self,
        Send { request, envelope, synchronous }: Send,
        copy: impl FnOnce() -> Vec<u8>,
        sink: &mut impl Sink,
    ) {
        let eager = !synchronous && envelope.len_bytes <= sink.limits(self.rank).eager_bytes;
        let arrival = self.number(self.rank, envelope);
        let cost_bytes = price(envelope.len_bytes);
        let has_buffer = self.receives.find(&arrival).is_some_and(|(_, posting)| posting.takes(&envelope));
        if eager && !has_buffer && self.ledgers[envelope.context.class() as usize].charge_local(cost_bytes) {
            self.arrive(Message { arrival, body: Body::Buffered(copy()), cost_bytes }, sink);
            sink.push(Action::Sent(request));
        } else {
            self.arrive(Message { arrival, body: Body::AtSender(request), cost_bytes: 0 }, sink);
        }
    }
}
