//! The announced sends to one peer, from the announcement to the last chunk.

use std::collections::VecDeque;

use crate::action::{Sink, SinkExt};
use crate::{Action, Chunk, Failure, Frame, Map, Rank, RequestId, Violation};

pub(crate) struct Outgoing {
    peer: Rank,
    transfers: Map<RequestId, Transfer>,
    /// Transfers with cleared bytes left. They take turns, so a short one never waits for a long one.
    turns: VecDeque<RequestId>,
}

#[derive(Default)]
struct Transfer {
    len_bytes: u64,
    stage: Stage,
    cleared_bytes: u64,
    dispatched_bytes: u64,
    sent_bytes: u64,
    lent: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Announced,
    Revoking,
    Matched,
}

impl Outgoing {
    pub(crate) fn new(peer: Rank) -> Outgoing {
        Outgoing { peer, transfers: Map::default(), turns: VecDeque::new() }
    }

    pub(crate) fn insert(&mut self, id: RequestId, len_bytes: u64) {
        self.transfers.insert(id, Transfer { len_bytes, ..Transfer::default() });
    }

    /// Asks the receiver to forget a message, unless it is known to be matched.
    pub(crate) fn revoke(&mut self, id: RequestId, sink: &mut impl Sink) {
        if let Some(transfer) = self.transfers.get_mut(&id)
            && transfer.stage == Stage::Announced
        {
            transfer.stage = Stage::Revoking;
            sink.transmit(self.peer, Frame::Revoke { id });
        }
    }

    pub(crate) fn handle_revoked(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        self.take_if(id, |transfer| transfer.stage == Stage::Revoking, "it revoked a message unasked")?;
        sink.fail(id, Failure::Cancelled);
        Ok(())
    }

    pub(crate) fn handle_skip(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        self.take_if(id, |transfer| transfer.stage != Stage::Matched, "it skipped no waiting message")?;
        sink.push(Action::Skipped(id));
        Ok(())
    }

    pub(crate) fn handle_discard(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        self.take_if(id, |transfer| transfer.stage != Stage::Matched, "it discarded no waiting message")?;
        sink.push(Action::Discarded(id));
        Ok(())
    }

    pub(crate) fn handle_clear(
        &mut self,
        id: RequestId,
        up_to_bytes: u64,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let limits = sink.limits(self.peer);
        let inline_bytes =
            if self.transfers.len() == 1 { limits.lone_inline_bytes } else { limits.inline_bytes };
        let transfer = self
            .transfers
            .get_mut(&id)
            .filter(|transfer| (transfer.cleared_bytes..=transfer.len_bytes).contains(&up_to_bytes))
            .ok_or(Violation("it cleared bytes that were not announced"))?;
        let had_turn = transfer.dispatched_bytes < transfer.cleared_bytes;
        let whole = transfer.cleared_bytes == 0 && up_to_bytes == transfer.len_bytes;
        transfer.stage = Stage::Matched;
        transfer.cleared_bytes = up_to_bytes;
        if whole && up_to_bytes <= inline_bytes {
            self.transfers.remove(&id);
            let data = Frame::Data { id, len_bytes: up_to_bytes };
            sink.push(Action::TransmitLast(self.peer, data, id));
        } else if !had_turn && transfer.dispatched_bytes < up_to_bytes {
            self.turns.push_back(id);
            sink.push(Action::Stream(self.peer, id));
        }
        Ok(())
    }

    /// Moves the transfers that wait for their first chunk to the control lane. A paced one goes whole too: its
    /// receiver clears no more until some of it has come, so no `Clear` can cross it.
    pub(crate) fn send_inline(&mut self, sink: &mut impl Sink) {
        self.turns.retain(|&id| {
            let Transfer { len_bytes, dispatched_bytes, .. } = self.transfers[&id];
            if dispatched_bytes == 0 {
                self.transfers.remove(&id);
                sink.push(Action::TransmitLast(self.peer, Frame::Data { id, len_bytes }, id));
            }
            dispatched_bytes > 0
        });
    }

    pub(crate) fn has_chunks(&self) -> bool {
        !self.turns.is_empty()
    }

    pub(crate) fn poll_chunk(&mut self, max_bytes: u32, lend: impl FnOnce(&Chunk) -> bool) -> Option<Chunk> {
        let id = self.turns.pop_front()?;
        let transfer = self.transfers.get_mut(&id).expect("a transfer with a turn has not ended");
        let offset_bytes = transfer.dispatched_bytes;
        let len_bytes = (transfer.cleared_bytes - offset_bytes).min(u64::from(max_bytes));
        let mut chunk = Chunk { id, offset_bytes, len_bytes: len_bytes as u32, lent: false };
        chunk.lent = lend(&chunk);
        transfer.lent |= chunk.lent;
        transfer.dispatched_bytes += len_bytes;
        if transfer.dispatched_bytes < transfer.cleared_bytes {
            self.turns.push_back(id);
        }
        Some(chunk)
    }

    pub(crate) fn handle_chunk_sent(&mut self, chunk: &Chunk, sink: &mut impl Sink) {
        // `Read` can overtake this report, and end the transfer first.
        let Some(transfer) = self.transfers.get_mut(&chunk.id) else { return };
        transfer.sent_bytes += u64::from(chunk.len_bytes);
        if transfer.sent_bytes == transfer.len_bytes && !transfer.lent {
            self.transfers.remove(&chunk.id);
            sink.push(Action::Sent(chunk.id));
        }
    }

    pub(crate) fn handle_read(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        let all_lent_out =
            |transfer: &Transfer| transfer.lent && transfer.dispatched_bytes == transfer.len_bytes;
        self.take_if(id, all_lent_out, "it acknowledged pages that were not lent")?;
        sink.push(Action::TransmitLast(self.peer, Frame::Confirm { id }, id));
        Ok(())
    }

    pub(crate) fn fail_unmatched(&mut self, failure: &Failure, sink: &mut impl Sink) {
        for (id, _) in self.transfers.extract_if(|_, transfer| transfer.stage != Stage::Matched) {
            sink.fail(id, failure.clone());
        }
    }

    pub(crate) fn fail_all(self, failure: &Failure, sink: &mut impl Sink) {
        self.transfers.into_keys().for_each(|id| sink.fail(id, failure.clone()));
    }

    pub(crate) fn is_unmatched(&self, id: RequestId) -> bool {
        self.transfers.get(&id).is_some_and(|transfer| transfer.stage != Stage::Matched)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    fn take_if(
        &mut self,
        id: RequestId,
        allowed: impl FnOnce(&Transfer) -> bool,
        otherwise: &'static str,
    ) -> Result<(), Violation> {
        if !self.transfers.get(&id).is_some_and(allowed) {
            return Err(Violation(otherwise));
        }
        self.transfers.remove(&id);
        Ok(())
    }
}
