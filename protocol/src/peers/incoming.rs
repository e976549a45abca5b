//! The matched receives from one peer whose payloads are still to come, and that peer's turns on a paced lane.
//!
//! A turn is given by a late answer: the `Supply` that a `Want` waits for, or a `Clear` for one more piece.

use super::coverage::Coverage;
use crate::action::SinkExt;
use crate::class::PerClass;
use crate::{Action, Arrival, Chunk, Class, Failure, Frame, Map, Rank, RequestId, Sink, Turn, Violation};

pub(crate) struct Incoming {
    peer: Rank,
    /// By the sender's request.
    transfers: Map<RequestId, Transfer>,
    /// The sum of their lengths. It may wrap round, since receives may share a buffer.
    total_bytes: u64,
    /// Whether a `Want` waits for its turn.
    has_deferred_want: PerClass<bool>,
}

struct Transfer {
    receive: RequestId,
    arrival: Arrival,
    cleared_bytes: u64,
    /// The chunks whose headers have come.
    begun: Coverage,
    received_bytes: u64,
    lent: bool,
}

impl Incoming {
    pub(super) fn new(peer: Rank) -> Incoming {
        Incoming { peer, transfers: Map::default(), total_bytes: 0, has_deferred_want: PerClass::default() }
    }

    /// A receive has matched the announced message of this send. Asks for the payload.
    #[inline(never)]
    pub(crate) fn start(
        &mut self,
        id: RequestId,
        receive: RequestId,
        arrival: Arrival,
        sink: &mut impl Sink,
    ) {
        let transfer = Transfer {
            receive,
            arrival,
            cleared_bytes: 0,
            begun: Coverage::default(),
            received_bytes: 0,
            lent: false,
        };
        self.transfers.insert(id, transfer);
        self.total_bytes = self.total_bytes.wrapping_add(arrival.envelope.len_bytes);
        sink.push(Action::Matched(receive, arrival));
        self.clear_rest(id, arrival.envelope.len_bytes, sink);
    }

    /// Makes a `Want` wait for a turn, if the lane paces a payload of that length. Returns whether it waits.
    pub(crate) fn defer_want(
        &mut self,
        class: Class,
        payload_bytes: u64,
        sink: &mut impl Sink,
    ) -> Result<bool, Violation> {
        if self.has_deferred_want[class] {
            return Err(Violation("it asked for a turn twice"));
        }
        let needs_turn = self.needs_turn(payload_bytes, sink);
        if needs_turn {
            self.has_deferred_want[class] = true;
            sink.push(Action::AwaitTurn(Turn::Eager(self.peer, class), payload_bytes));
        }
        Ok(needs_turn)
    }

    /// Returns whether a `Want` was waiting for a turn. The caller then answers it.
    pub(crate) fn take_deferred_want(&mut self, class: Class) -> bool {
        std::mem::take(&mut self.has_deferred_want[class])
    }

    /// Lets the sender go on by up to so many bytes, and returns false if there is no such transfer.
    pub(crate) fn clear(&mut self, id: RequestId, more_bytes: u64, sink: &mut impl Sink) -> bool {
        let Some(transfer) = self.transfers.get_mut(&id) else { return false };
        transfer.cleared_bytes +=
            more_bytes.min(transfer.arrival.envelope.len_bytes - transfer.cleared_bytes);
        sink.transmit(self.peer, Frame::Clear { id, up_to_bytes: transfer.cleared_bytes });
        true
    }

    /// Ends a transfer whose payload follows a `Data` frame, and says whose it is.
    pub(crate) fn handle_data(
        &mut self,
        id: RequestId,
        len_bytes: u64,
        sink: &mut impl Sink,
    ) -> Result<(RequestId, Arrival), Violation> {
        let whole = |transfer: &Transfer| {
            transfer.arrival.envelope.len_bytes == len_bytes
                && (transfer.cleared_bytes > 0 || len_bytes == 0)
                && transfer.begun.is_empty()
        };
        let ended = self.take_if(id, whole).ok_or(Violation("it sent a payload that was not cleared"))?;
        end_turn(Turn::Transfer(self.peer, id), sink);
        Ok(ended)
    }

    /// Checks a chunk's range, and returns the receive that it is for.
    pub(crate) fn handle_chunk_header(&mut self, chunk: &Chunk) -> Result<RequestId, Violation> {
        let end = chunk.offset_bytes.saturating_add(chunk.len_bytes.into());
        let transfer = self.transfers.get_mut(&chunk.id);
        let transfer = transfer
            .filter(|transfer| chunk.len_bytes > 0 && end <= transfer.cleared_bytes)
            .ok_or(Violation("it sent a chunk that was not cleared"))?;
        if !transfer.begun.add(chunk.offset_bytes, end) {
            return Err(Violation("it sent chunks that overlap"));
        }
        transfer.lent |= chunk.lent;
        Ok(transfer.receive)
    }

    /// Ends the transfer with its last chunk. Until then, clears more whenever all that was cleared has come.
    pub(crate) fn handle_chunk_received(&mut self, chunk: &Chunk, sink: &mut impl Sink) {
        let transfer = self.transfers.get_mut(&chunk.id).expect("a transfer outlives its chunks");
        transfer.received_bytes += u64::from(chunk.len_bytes);
        if !transfer.is_whole() {
            let left_bytes = transfer.arrival.envelope.len_bytes - transfer.received_bytes;
            if transfer.received_bytes == transfer.cleared_bytes {
                self.clear_rest(chunk.id, left_bytes, sink);
            }
            return;
        }
        if transfer.lent {
            sink.transmit(self.peer, Frame::Read { id: chunk.id });
        }
        // If the send has failed meanwhile, lent pages may have been overwritten before we read them. Unless the lane
        // has ruled that out, the receive succeeds only at the sender's `Confirm`.
        if !transfer.lent || sink.limits(self.peer).confirms_loans {
            sink.push(Action::Received(transfer.receive, transfer.arrival));
            self.remove(chunk.id);
        }
        end_turn(Turn::Transfer(self.peer, chunk.id), sink);
    }

    /// Has the sender copy this rest of a lent chunk, whose header has come.
    pub(crate) fn hand_back(
        &mut self,
        &Chunk { id, offset_bytes, len_bytes, .. }: &Chunk,
        sink: &mut impl Sink,
    ) {
        let transfer = self.transfers.get_mut(&id).expect("a transfer outlives its chunks");
        transfer.begun.remove(offset_bytes, offset_bytes + u64::from(len_bytes));
        sink.transmit(self.peer, Frame::Resend { id, offset_bytes, len_bytes });
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub(crate) fn handle_confirm(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        let read = self.take_if(id, |transfer| transfer.lent && transfer.is_whole());
        let (receive, arrival) = read.ok_or(Violation("it confirmed pages that were not read"))?;
        sink.push(Action::Received(receive, arrival));
        Ok(())
    }

    pub(super) fn fail_all(&mut self, failure: &Failure, sink: &mut impl Sink) {
        let ended = std::mem::replace(self, Incoming::new(self.peer));
        ended.transfers.into_values().for_each(|transfer| sink.fail(transfer.receive, failure.clone()));
    }

    pub(crate) fn contains(&self, id: RequestId) -> bool {
        self.transfers.contains_key(&id)
    }

    /// Each transfer's receive and message.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (RequestId, Arrival)> {
        self.transfers.values().map(|transfer| (transfer.receive, transfer.arrival))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Clears the rest of a transfer that has nothing on its way, or asks the lane for a turn to do so.
    fn clear_rest(&mut self, id: RequestId, left_bytes: u64, sink: &mut impl Sink) {
        let turn = Turn::Transfer(self.peer, id);
        if self.needs_turn(left_bytes, sink) {
            // The sender must know that it is matched, in case we close before its turn.
            self.clear(id, 0, sink);
            sink.push(Action::AwaitTurn(turn, left_bytes));
        } else {
            self.clear(id, left_bytes, sink);
            end_turn(turn, sink);
        }
    }

    fn needs_turn(&self, len_bytes: u64, sink: &impl Sink) -> bool {
        let paced_bytes = sink.limits(self.peer).paced_receive_bytes;
        paced_bytes != u64::MAX && len_bytes >= paced_bytes
    }

    fn take_if(
        &mut self,
        id: RequestId,
        allowed: impl FnOnce(&Transfer) -> bool,
    ) -> Option<(RequestId, Arrival)> {
        self.transfers.get(&id).filter(|transfer| allowed(transfer))?;
        self.remove(id)
    }

    fn remove(&mut self, id: RequestId) -> Option<(RequestId, Arrival)> {
        let Transfer { receive, arrival, .. } = self.transfers.remove(&id)?;
        self.total_bytes = self.total_bytes.wrapping_sub(arrival.envelope.len_bytes);
        Some((receive, arrival))
    }
}

impl Transfer {
    fn is_whole(&self) -> bool {
        self.received_bytes == self.arrival.envelope.len_bytes
    }
}

/// Tells a paced lane that the bytes of a turn have come.
#[inline(always)]
pub(crate) fn end_turn(turn: Turn, sink: &mut impl Sink) {
    if sink.paces_receives(turn.peer()) {
        sink.push(Action::TurnEnded(turn));
    }
}
