//! Requests whose handles are dropped. A send carries on. A receive is withdrawn if it is unmatched, and otherwise
//! passes its message on to the next receive, unless the program can see the buffer that it went to. The news
//! of a loss is passed on likewise.
//!
//! The message takes its old place in the order at once, while the dropped receive stays in the table and holds
//! the payload, which may still be arriving.

use ringway_protocol::{Arrival, Failure, Map, RequestId};
use ringway_transport::Region;

use super::requests::Ended;
use super::{Chore, CopySource, Gain, State};

/// What becomes of the message of a request that is dropped after its match.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unseen {
    /// It counts as received, or the request takes none.
    Stays,
    PassesOn,
}

/// The dropped receives that hold a message.
#[derive(Default)]
pub(super) struct DroppedReceives {
    holding: Map<RequestId, Dropped>,
    /// For each successor that waits, the dropped receive that it waits for.
    predecessors: Map<RequestId, RequestId>,
}

struct Dropped {
    buffer: Box<dyn Send>,
    /// The receive that has matched its message.
    successor: Option<RequestId>,
}

impl State {
    /// Takes over the buffer of a request whose handle is gone.
    pub(crate) fn abandon(&mut self, id: RequestId, buffer: Box<dyn Send>, unseen: Unseen) {
        self.requests.unwatch(id, &mut self.chores);
        self.endpoint.withdraw(id, self.requests.slot(id).ticket);
        self.apply_actions();
        let slot = self.requests.slot(id);
        if let Gain::Claim(_) = slot.gain
            && let Gain::Claim(claim) = std::mem::take(&mut slot.gain)
        {
            self.endpoint.unclaim(claim);
        } else if let (&Gain::Notice(context), Some(failure)) = (&slot.gain, &slot.failure) {
            self.endpoint.notify_group(context, Failure::clone(failure));
        } else if unseen == Unseen::PassesOn && slot.failure.is_none() {
            let arrival = slot.message;
            let Some(predecessor) = self.dropped_receives.predecessors.remove(&id) else {
                return self.hold_message(id, arrival, buffer);
            };
            // It has nothing yet. Were it to wait its turn, a pool of receives would each copy the message.
            self.dropped_receives.holding.get_mut(&predecessor).expect("it holds a message").successor = None;
            self.requests.unwatch(predecessor, &mut self.chores);
            self.requests.conclude(id, Err(Failure::Cancelled), &mut self.chores);
            self.endpoint.pass_on(predecessor, arrival);
        }
        self.requests.abandon(id, buffer, &mut self.chores);
    }

    /// Passes on a message that has been received into `payload`.
    pub(crate) fn put_back(&mut self, arrival: Arrival, payload: Vec<u8>) {
        let id = self.requests.insert_received(arrival, Region::reading(&payload), &mut self.chores);
        self.hold_message(id, arrival, Box::new(payload));
    }

    /// A dropped receive's message has been matched again, or is no longer wanted.
    pub(super) fn handle_pass_on(&mut self, id: RequestId, successor: Option<(RequestId, Arrival)>) {
        if let Some((successor, arrival)) = successor {
            let slot = self.requests.slot(successor);
            (slot.message, slot.note.is_second_hand) = (arrival, true);
            self.dropped_receives.holding.get_mut(&id).expect("it holds a message").successor =
                Some(successor);
            self.dropped_receives.predecessors.insert(successor, id);
        }
        self.requests.report_for_passing_on(id);
    }

    /// Follows [`handle_pass_on`](Self::handle_pass_on), once the dropped receive is done.
    pub(super) fn finish_passing_on(&mut self, id: RequestId) {
        let Dropped { buffer, successor } =
            self.dropped_receives.holding.remove(&id).expect("it holds a message");
        successor.inspect(|successor| _ = self.dropped_receives.predecessors.remove(successor));
        let memory = self.requests.slot(id).memory;
        let Ended { outcome, gain, .. } = self.requests.take(id).expect("it is done");
        let owner = Box::new((buffer, gain));
        match (successor, outcome) {
            (Some(successor), Ok(arrival)) => {
                let payload = memory.first(arrival.envelope.len_bytes as usize);
                return self.copy(CopySource::Dropped(payload, owner), successor, arrival);
            }
            (Some(successor), Err(failure)) => {
                self.requests.conclude(successor, Err(*failure), &mut self.chores)
            }
            (None, _) => {}
        }
        self.chores.push(Chore::Drop(owner));
    }

    fn hold_message(&mut self, id: RequestId, arrival: Arrival, buffer: Box<dyn Send>) {
        self.dropped_receives.holding.insert(id, Dropped { buffer, successor: None });
        self.endpoint.pass_on(id, arrival);
    }
}
