//! The prefix rule: a receive never gets a message in the place of an earlier one that was lost with its sender.
//!
//! A lost rank may leave gaps: messages that it had announced, or begun to send, among later ones that came whole.
//! A gap keeps its place in the order. When a request reaches it, the gap and everything that the rank sent after
//! it on that communicator are forgotten, so that this request and all later ones find that rank gone.

use super::{Endpoint, Shelf};
use crate::matching::{Body, Message};
use crate::unexpected::Spot;
use crate::{Arrival, Failure, Pattern, Rank, RequestId, Sink};

impl Endpoint {
    /// A message that had been matched will never be whole. Forgets those that followed it.
    pub fn handle_gap(&mut self, gap: &Arrival, sink: &mut impl Sink) {
        let earliest = self.past_gaps.entry(gap.stream()).or_insert(gap.number);
        *earliest = gap.number.min(*earliest);
        while let Some((spot, message)) = self.unexpected.last(&gap.stream())
            && message.arrival.number >= gap.number
        {
            self.forget(spot, sink);
        }
    }

    /// Whether a message that a dropped request had taken lies behind a gap that is no longer there to guard it.
    pub(super) fn is_behind_gap(&self, arrival: &Arrival) -> bool {
        self.past_gaps.get(&arrival.stream()).is_some_and(|&gap| gap < arrival.number)
    }

    /// The unexpected message that a request with this pattern is due.
    #[inline]
    pub(super) fn next_for(&mut self, pattern: &Pattern, sink: &mut impl Sink) -> Option<(Spot, Arrival)> {
        loop {
            let (spot, message) = self.unexpected.first(pattern)?;
            let arrival = message.arrival;
            match message.body {
                Body::Missing => self.handle_gap(&arrival, sink),
                _ => return Some((spot, arrival)),
            }
        }
    }

    /// No payload that is still at this sender will come. Returns the sends that had them.
    pub(super) fn leave_gaps(
        &mut self,
        sender: Rank,
        failure: &Failure,
        sink: &mut impl Sink,
    ) -> Vec<RequestId> {
        let shelved = self.shelved.remove(&sender).unwrap_or_default();
        let (mut gaps, mut matched) = (Vec::new(), Vec::new());
        for &shelf in shelved.values() {
            match shelf {
                Shelf::Unexpected(spot) => {
                    self.unexpected.mark_missing(spot);
                    gaps.push(self.unexpected.get(spot).arrival);
                }
                Shelf::Claimed(index) => {
                    self.claimed[index].failure = Some(failure.clone());
                    matched.push(self.claimed[index].message.arrival);
                }
            }
        }
        matched.iter().for_each(|gap| self.handle_gap(gap, sink));
        // A gap with nothing behind it guards nothing, and would take from the budget for good.
        for gap in gaps {
            while let Some((_, &Message { arrival, body: Body::Missing, .. })) =
                self.unexpected.last(&gap.stream())
            {
                self.handle_gap(&arrival, sink);
            }
        }
        shelved.into_keys().collect()
    }
}
