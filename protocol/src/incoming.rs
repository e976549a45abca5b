//! The matched receives from one peer whose payloads are still to come.

use crate::action::{Sink, SinkExt};
use crate::coverage::Coverage;
use crate::{Action, Arrival, Chunk, Failure, Frame, Map, RequestId, Violation};

/// Transfers are named by the sender's request.
#[derive(Default)]
pub(crate) struct Incoming {
    transfers: Map<RequestId, Transfer>,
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
    pub(crate) fn start(&mut self, id: RequestId, receive: RequestId, arrival: Arrival) {
        let transfer = Transfer {
            receive,
            arrival,
            cleared_bytes: 0,
            begun: Coverage::default(),
            received_bytes: 0,
            lent: false,
        };
        self.transfers.insert(id, transfer);
    }

    /// Lets the sender go on by up to so many bytes, and returns false if there is no such transfer.
    pub(crate) fn clear(&mut self, id: RequestId, more_bytes: u64, sink: &mut impl Sink) -> bool {
        let Some(transfer) = self.transfers.get_mut(&id) else { return false };
        transfer.cleared_bytes +=
            more_bytes.min(transfer.arrival.envelope.len_bytes - transfer.cleared_bytes);
        sink.transmit(transfer.arrival.source, Frame::Clear { id, up_to_bytes: transfer.cleared_bytes });
        true
    }

    /// Ends a transfer whose payload comes on the control lane, and says whose it is.
    pub(crate) fn handle_data(
        &mut self,
        id: RequestId,
        len_bytes: u64,
    ) -> Result<(RequestId, Arrival), Violation> {
        let whole = |transfer: &Transfer| {
            transfer.arrival.envelope.len_bytes == len_bytes
                && (transfer.cleared_bytes > 0 || len_bytes == 0)
                && transfer.begun.is_empty()
        };
        self.take_if(id, whole).ok_or(Violation("it sent a payload that was not cleared"))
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

    /// Once all that was cleared has come, returns how much is left.
    pub(crate) fn handle_chunk_received(&mut self, chunk: &Chunk, sink: &mut impl Sink) -> Option<u64> {
        let transfer = self.transfers.get_mut(&chunk.id).expect("a transfer outlives its chunks");
        transfer.received_bytes += u64::from(chunk.len_bytes);
        if !transfer.is_whole() {
            let left_bytes = transfer.arrival.envelope.len_bytes - transfer.received_bytes;
            return (transfer.received_bytes == transfer.cleared_bytes).then_some(left_bytes);
        }
        if transfer.lent {
            // Had the send failed meanwhile, its pages might have been overwritten before we read them.
            sink.transmit(transfer.arrival.source, Frame::Read { id: chunk.id });
        } else {
            sink.push(Action::Received(transfer.receive, transfer.arrival));
            self.transfers.remove(&chunk.id);
        }
        Some(0)
    }

    pub(crate) fn handle_confirm(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        let read = self.take_if(id, |transfer| transfer.lent && transfer.is_whole());
        let (receive, arrival) = read.ok_or(Violation("it confirmed pages that were not read"))?;
        sink.push(Action::Received(receive, arrival));
        Ok(())
    }

    pub(crate) fn fail_all(self, failure: &Failure, sink: &mut impl Sink) {
        self.transfers.into_values().for_each(|transfer| sink.fail(transfer.receive, failure.clone()));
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

    fn take_if(
        &mut self,
        id: RequestId,
        allowed: impl FnOnce(&Transfer) -> bool,
    ) -> Option<(RequestId, Arrival)> {
        self.transfers.get(&id).filter(|transfer| allowed(transfer))?;
        self.transfers.remove(&id).map(|transfer| (transfer.receive, transfer.arrival))
    }
}

impl Transfer {
    fn is_whole(&self) -> bool {
        self.received_bytes == self.arrival.envelope.len_bytes
    }
}
