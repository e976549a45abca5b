//! A message that has arrived and has no buffer yet.

use super::key::{KINDS, Key};
use crate::action::SinkExt;
use crate::budget::Budget;
use crate::chains::Keyed;
use crate::peers::Peers;
use crate::{Action, Arrival, Frame, Rank, RequestId, Sink};

pub(super) struct Message {
    pub(super) arrival: Arrival,
    pub(super) body: Body,
    /// What it takes from the memory budget while it waits.
    pub(super) cost_bytes: u64,
}

/// Where a message's payload is.
pub(super) enum Body {
    Buffered(Vec<u8>),
    /// Still in the buffer of this send, which may be one of our own.
    AtSender(RequestId),
    /// In the buffer of this receive, or on its way there. Its handle was dropped, or it never had one.
    AtReceive(RequestId),
    /// Nowhere: its sender was lost first. See the [prefix rule](super::messages).
    Missing,
}

impl Message {
    /// The send that still has the payload.
    #[inline]
    pub(super) fn send(&self) -> Option<RequestId> {
        match self.body {
            Body::AtSender(send) => Some(send),
            _ => None,
        }
    }

    /// Gives its share of the budget back, if it still has one.
    #[inline(always)]
    pub(super) fn release(&mut self, peers: &mut Peers, budget: &mut Budget, sink: &mut impl Sink) {
        if let cost_bytes @ 1.. = std::mem::take(&mut self.cost_bytes) {
            budget.pool(self.arrival.envelope.context.class()).release(
                self.arrival.source,
                cost_bytes,
                peers,
                sink,
            );
        }
    }

    /// Has its payload, wherever that is, moved to a receive that has room for it.
    #[inline(always)]
    pub(super) fn deliver(self, receive: RequestId, peers: &mut Peers, sink: &mut impl Sink) {
        let arrival = self.arrival;
        match self.body {
            Body::Buffered(payload) => sink.push(Action::Deliver(receive, arrival, payload)),
            Body::AtSender(send) if arrival.source == peers.own_rank() => {
                sink.push(Action::CopyLocal { send, receive, arrival })
            }
            Body::AtSender(send) => peers[arrival.source].incoming_mut().start(send, receive, arrival, sink),
            Body::AtReceive(keeper) => sink.push(Action::PassOn(keeper, Some((receive, arrival)))),
            Body::Missing => unreachable!("no request matches a missing message"),
        }
    }

    /// Lets go of its payload, wherever that is. A send that still has the payload succeeds.
    pub(super) fn skip_payload(self, own_rank: Rank, sink: &mut impl Sink) {
        match self.body {
            Body::AtSender(send) if self.arrival.source == own_rank => sink.push(Action::Skipped(send)),
            Body::AtSender(id) => sink.transmit(self.arrival.source, Frame::Skip { id }),
            Body::AtReceive(dropped) => sink.push(Action::PassOn(dropped, None)),
            Body::Buffered(_) | Body::Missing => {}
        }
    }
}

impl Keyed<KINDS> for Message {
    type Key = Key;
    #[inline(always)]
    fn keys(&self) -> [Key; KINDS] {
        Key::all_of(&self.arrival)
    }
    #[inline(always)]
    fn position(key: &Key) -> usize {
        key.kind()
    }
}
