//! Posting and cancelling sends, and dealing their chunks to bulk lanes.

use super::{Endpoint, Place, Ticket};
use crate::backlog::Send;
use crate::credit::price;
use crate::matching::{Body, Message};
use crate::peer::{Farewell, Standing};
use crate::{Action, Chunk, Class, Envelope, Failure, Rank, RequestId};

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
    ) -> Ticket {
        if self.closing {
            self.actions.fail(request, Failure::Closed);
            return Ticket::default();
        }
        let class = envelope.context.class();
        let eager = !synchronous && envelope.len_bytes <= self.eager_limit_bytes;
        let send = Send { request, envelope, eager };
        let mut held = None;
        self.connect(peer);
        match &mut self.peers[peer as usize] {
            // Only this rank itself is left untouched by `connect`.
            Standing::Untouched => self.send_local(send, copy),
            Standing::Active(link) if link.farewell == Farewell::None => {
                held = link.backlogs[class as usize].push(send, &mut link.outgoing, &mut self.actions);
            }
            Standing::Active(_) => self.actions.fail(request, Failure::PeerClosed(peer)),
            Standing::Gone(exit) => self.actions.fail(request, exit.failure(peer)),
        }
        Ticket(Place::Send { peer, class, held })
    }

    /// [`send`](Self::send) for the commonest case, a message that may leave at once with its payload. If this
    /// returns true, the engine queues the message's `Eager` frame as for [`Action::TransmitLast`], ahead
    /// of any action. Otherwise it has done nothing.
    #[inline(always)]
    pub fn try_send_eager(&mut self, peer: Rank, envelope: &Envelope) -> bool {
        let class = envelope.context.class() as usize;
        let Some(link) = self.peers[peer as usize].active() else { return false };
        let leaves = !self.closing
            && self.actions.is_empty()
            && link.farewell == Farewell::None
            && envelope.len_bytes <= self.eager_limit_bytes
            && link.backlogs[class].is_empty()
            && link.backlogs[class].purse.try_spend(envelope.len_bytes);
        if leaves {
            self.ledgers[class].handle_sending(peer, &mut self.actions);
        }
        leaves
    }

    /// Says whether the frames that follow are read by a waiting caller. If one clears the only transfer to its
    /// peer, and that is of middling size, it stays on the control lane: no other thread then wakes for it.
    #[inline]
    pub fn set_attended(&mut self, attended: bool) {
        self.attended = attended;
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
    pub fn handle_no_bulk_lane(&mut self, peer: Rank) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.outgoing.send_inline(&mut self.actions);
            self.advance_farewell(peer);
        }
    }

    /// The kernel has taken the whole of a chunk.
    pub fn handle_chunk_sent(&mut self, peer: Rank, chunk: &Chunk) {
        if let Some(link) = self.peers[peer as usize].active() {
            link.outgoing.handle_chunk_sent(chunk, &mut self.actions);
            self.advance_farewell(peer);
        }
    }

    pub(super) fn cancel_send(&mut self, request: RequestId, peer: Rank, class: Class, held: Option<usize>) {
        let Some(link) = self.peers[peer as usize].active() else { return };
        let backlog = &mut link.backlogs[class as usize];
        if held.is_some_and(|index| backlog.cancel(index, request, &mut self.actions)) {
            backlog.advance(&mut link.outgoing, &mut self.actions);
        } else {
            link.outgoing.revoke(request, &mut self.actions);
        }
        self.advance_farewell(peer);
    }

    /// Buffers the message if the budget allows. Otherwise its entry belongs to the send, which waits.
    fn send_local(&mut self, Send { request, envelope, eager }: Send, copy: impl FnOnce() -> Vec<u8>) {
        let arrival = self.number(self.rank, envelope);
        let cost_bytes = price(envelope.len_bytes);
        let has_buffer = self.receives.find(&arrival).is_some_and(|(_, posting)| posting.takes(&envelope));
        if eager && !has_buffer && self.ledgers[envelope.context.class() as usize].charge_local(cost_bytes) {
            self.arrive(Message { arrival, body: Body::Buffered(copy()), cost_bytes });
            self.actions.push(Action::Sent(request));
        } else {
            self.arrive(Message { arrival, body: Body::AtSender(request), cost_bytes: 0 });
        }
    }
}
