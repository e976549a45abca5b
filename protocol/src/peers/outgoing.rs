//! The announced sends to one peer, from the announcement to the last chunk.

use std::collections::VecDeque;
use std::ops::Range;

use crate::action::{Sink, SinkExt};
use crate::{Action, Chunk, Failure, Frame, Map, Rank, RequestId, Violation};

pub(crate) struct Outgoing {
    peer: Rank,
    transfers: Map<RequestId, Transfer>,
    /// Transfers with cleared bytes left. They are served round-robin, so a short one never waits for a long one.
    ready: VecDeque<RequestId>,
}

#[derive(Default)]
struct Transfer {
    len_bytes: u64,
    state: MatchState,
    cleared_bytes: u64,
    /// How much has been cut into chunks.
    dispatched_bytes: u64,
    sent_bytes: u64,
    /// Some chunk went in lent pages, so the send ends only at the receiver's `Read`.
    lent: bool,
    /// How many lent chunks the receiver could still hand back.
    loans: u32,
    /// What it has handed back, and has not been cut into chunks again.
    returned: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum MatchState {
    #[default]
    Announced,
    Revoking,
    Matched,
}

impl Transfer {
    /// Whether a chunk can be cut from it.
    fn is_ready(&self) -> bool {
        self.dispatched_bytes < self.cleared_bytes || !self.returned.is_empty()
    }
}

impl Outgoing {
    pub(super) fn new(peer: Rank) -> Outgoing {
        Outgoing { peer, transfers: Map::default(), ready: VecDeque::new() }
    }

    pub(super) fn insert(&mut self, id: RequestId, len_bytes: u64) {
        self.transfers.insert(id, Transfer { len_bytes, ..Transfer::default() });
    }

    /// Asks the receiver to forget a message, unless it is known to be matched.
    pub(super) fn revoke(&mut self, id: RequestId, sink: &mut impl Sink) {
        if let Some(transfer) = self.transfers.get_mut(&id)
            && transfer.state == MatchState::Announced
        {
            transfer.state = MatchState::Revoking;
            sink.transmit(self.peer, Frame::Revoke { id });
        }
    }

    pub(super) fn handle_revoked(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        self.take_if(id, |transfer| transfer.state == MatchState::Revoking, "it revoked a message unasked")?;
        sink.fail(id, Failure::Cancelled);
        Ok(())
    }

    pub(super) fn handle_skip(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        self.take_if(id, |transfer| transfer.state != MatchState::Matched, "it skipped no waiting message")?;
        sink.push(Action::Skipped(id));
        Ok(())
    }

    pub(super) fn handle_discard(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        self.take_if(
            id,
            |transfer| transfer.state != MatchState::Matched,
            "it discarded no waiting message",
        )?;
        sink.push(Action::Discarded(id));
        Ok(())
    }

    pub(super) fn handle_clear(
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
        let was_ready = transfer.is_ready();
        let whole = transfer.cleared_bytes == 0 && up_to_bytes == transfer.len_bytes;
        transfer.state = MatchState::Matched;
        transfer.cleared_bytes = up_to_bytes;
        if whole && up_to_bytes <= inline_bytes {
            self.transfers.remove(&id);
            let data = Frame::Data { id, len_bytes: up_to_bytes };
            sink.push(Action::TransmitLast(self.peer, data, id));
        } else if !was_ready && transfer.dispatched_bytes < up_to_bytes {
            self.ready.push_back(id);
            sink.push(Action::Stream(self.peer, id));
        }
        Ok(())
    }

    /// Sends each transfer that waits for its first chunk after a `Data` frame instead. A paced one goes whole too,
    /// though only a piece is cleared. Its receiver clears no more until that piece has come, so no `Clear` can cross it.
    pub(crate) fn send_inline(&mut self, sink: &mut impl Sink) {
        self.ready.retain(|&id| {
            let Transfer { len_bytes, dispatched_bytes, .. } = self.transfers[&id];
            if dispatched_bytes == 0 {
                self.transfers.remove(&id);
                sink.push(Action::TransmitLast(self.peer, Frame::Data { id, len_bytes }, id));
            }
            dispatched_bytes > 0
        });
    }

    pub(crate) fn has_chunks(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The longest chunk that could be cut next. It is marked as lent if it may be.
    pub(crate) fn next_chunk(&self) -> Option<Chunk> {
        let &id = self.ready.front()?;
        let transfer = &self.transfers[&id];
        let returned = transfer.returned.last().cloned();
        let lent = returned.is_none();
        let range = returned.unwrap_or(transfer.dispatched_bytes..transfer.cleared_bytes);
        let len_bytes = u32::try_from(range.end - range.start).unwrap_or(u32::MAX);
        Some(Chunk { id, offset_bytes: range.start, len_bytes, lent })
    }

    pub(crate) fn poll_chunk(&mut self, max_bytes: u32, lend: impl FnOnce(&Chunk) -> bool) -> Option<Chunk> {
        let mut chunk = self.next_chunk()?;
        chunk.len_bytes = chunk.len_bytes.min(max_bytes);
        chunk.lent = chunk.lent && lend(&chunk);
        self.ready.pop_front();
        let transfer = self.transfers.get_mut(&chunk.id).expect("a ready transfer has not ended");
        transfer.lent |= chunk.lent;
        transfer.loans += u32::from(chunk.lent);
        let cut_to =
            transfer.returned.last_mut().map_or(&mut transfer.dispatched_bytes, |range| &mut range.start);
        *cut_to += u64::from(chunk.len_bytes);
        transfer.returned.pop_if(|range| range.is_empty());
        if transfer.is_ready() {
            self.ready.push_back(chunk.id);
        }
        Some(chunk)
    }

    pub(super) fn handle_resend(
        &mut self,
        id: RequestId,
        range: Range<u64>,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let transfer = (self.transfers.get_mut(&id))
            .filter(|transfer| {
                transfer.loans > 0 && !range.is_empty() && range.end <= transfer.dispatched_bytes
            })
            .ok_or(Violation("it handed back pages that were not lent"))?;
        let was_ready = transfer.is_ready();
        transfer.loans -= 1;
        transfer.returned.push(range);
        if !was_ready {
            self.ready.push_back(id);
            sink.push(Action::Stream(self.peer, id));
        }
        Ok(())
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

    pub(super) fn handle_read(&mut self, id: RequestId, sink: &mut impl Sink) -> Result<(), Violation> {
        let all_lent_out = |transfer: &Transfer| {
            transfer.lent && transfer.dispatched_bytes == transfer.len_bytes && !transfer.is_ready()
        };
        self.take_if(id, all_lent_out, "it acknowledged pages that were not lent")?;
        sink.push(match sink.limits(self.peer).confirms_loans {
            true => Action::Sent(id),
            false => Action::TransmitLast(self.peer, Frame::Confirm { id }, id),
        });
        Ok(())
    }

    pub(super) fn fail_unmatched(&mut self, failure: &Failure, sink: &mut impl Sink) {
        for (id, _) in self.transfers.extract_if(|_, transfer| transfer.state != MatchState::Matched) {
            sink.fail(id, failure.clone());
        }
    }

    pub(super) fn fail_all(&mut self, failure: &Failure, sink: &mut impl Sink) {
        let ended = std::mem::replace(self, Outgoing::new(self.peer));
        ended.transfers.into_keys().for_each(|id| sink.fail(id, failure.clone()));
    }

    pub(super) fn is_unmatched(&self, id: RequestId) -> bool {
        self.transfers.get(&id).is_some_and(|transfer| transfer.state != MatchState::Matched)
    }

    pub(super) fn is_empty(&self) -> bool {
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
