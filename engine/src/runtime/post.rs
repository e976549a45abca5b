//! The life of a request as its handle sees it: posting, looking, cancelling and letting go.

use std::alloc::Layout;
use std::task::Waker;

use ringway_protocol::{Arrival, ClaimId, Envelope, Failure, Intent, Pattern, Rank, RequestId, Ticket};
use ringway_transport::Region;

use super::link::Urgency;
use super::requests::{Ended, Role};
use super::{Core, State, Task, Tuning};

/// A request to be posted.
pub(crate) enum Posting {
    Send {
        peer: Rank,
        envelope: Envelope,
        synchronous: bool,
        memory: Region,
    },
    Receive(Pattern, Region),
    /// Allocates an array of this element, which is not of size zero.
    ReceiveToFit(Pattern, Layout),
    ReceiveClaimed(ClaimId, Region),
    Claim(Pattern),
    Probe(Pattern),
    Collective(Box<Task>),
}

/// What the caller does next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    Waits,
    /// It may post more, or compute for an hour.
    Leaves,
}

impl State {
    /// # Safety
    /// The posting's memory must stay valid, and writable for a receive, until the request is done.
    pub(crate) unsafe fn post(&mut self, posting: Posting, manner: Manner, tuning: &Tuning) -> RequestId {
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.submit(posting) };
        match manner {
            Manner::Waits => self.apply_actions(),
            Manner::Leaves => {
                self.apply_actions_with(Urgency::Burst);
                self.lease.note_pending(&*self.network);
                // A large transfer starts with frames that must not wait for the alarm.
                if self.requests.slot(id).memory.len() as u64 > tuning.limits.eager_limit_bytes {
                    self.lease.end_lingering(self.network.poller());
                }
            }
        }
        id
    }

    /// Enters a request in the table and gives it to the endpoint, whose actions are still to be applied.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    pub(super) unsafe fn submit(&mut self, posting: Posting) -> RequestId {
        let (role, memory) = match posting {
            Posting::Send { peer, envelope, memory, .. } => {
                (Role::Send(peer, Arrival { source: self.endpoint.rank(), envelope }), memory)
            }
            Posting::Receive(_, memory) | Posting::ReceiveClaimed(_, memory) => (Role::Receive, memory),
            Posting::ReceiveToFit(_, element) => (Role::ReceiveToFit(element), Region::EMPTY),
            Posting::Claim(_) | Posting::Probe(_) => (Role::Receive, Region::EMPTY),
            Posting::Collective(ref task) => (Role::Collective, task.longest_buffer()),
        };
        let (id, len_bytes) = (self.requests.insert(role, memory), memory.len() as u64);
        self.note_posting(id, &posting);
        self.requests.slot(id).ticket = match posting {
            Posting::Send { peer, envelope, synchronous, .. } => {
                self.endpoint.send(id, peer, envelope, synchronous, || {
                    let mut payload = Vec::with_capacity(memory.len());
                    // SAFETY: the caller vouches for the memory.
                    unsafe { memory.append_to(&mut payload) };
                    payload
                })
            }
            Posting::Receive(pattern, _) => self.endpoint.receive(id, pattern, Intent::Receive(len_bytes)),
            Posting::ReceiveToFit(pattern, _) | Posting::Claim(pattern) => {
                self.endpoint.receive(id, pattern, Intent::Claim)
            }
            Posting::Probe(pattern) => self.endpoint.receive(id, pattern, Intent::Probe),
            Posting::ReceiveClaimed(claim, _) => {
                self.endpoint.receive_claimed(claim, Some((id, len_bytes)));
                Ticket::default()
            }
            Posting::Collective(task) => {
                self.start_collective(id, task);
                Ticket::default()
            }
        };
        self.note_posted(&role);
        id
    }

    /// Takes the request out of the table if it is done. If not, `waker` is woken when it is.
    #[inline]
    pub(crate) fn poll(&mut self, id: RequestId, waker: Option<Waker>) -> Option<Ended> {
        self.watch(id, waker)?;
        self.requests.take(id)
    }

    /// The request's place in the order of completion. If it has none yet, `waker` is woken when it does.
    #[inline]
    pub(crate) fn watch(&mut self, id: RequestId, waker: Option<Waker>) -> Option<u64> {
        self.note_interest(id);
        self.requests.watch(id, waker, &mut self.chores)
    }

    /// For a caller that wants news but will not wait here: sends what is deferred, and has the progress
    /// thread watch the lanes.
    pub(crate) fn hand_over(&mut self) {
        self.end_burst();
        self.lease.end_lingering(self.network.poller());
    }

    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.endpoint.cancel(id, self.requests.slot(id).ticket);
        if let Role::Send(peer, _) = self.requests.slot(id).role {
            self.note_credit(peer);
        }
    }

    /// Lets a send carry on without its handle, and withdraws a receive that is unmatched.
    pub(crate) fn abandon(&mut self, id: RequestId, buffer: Box<dyn Send>) {
        self.endpoint.withdraw(id, self.requests.slot(id).ticket);
        self.requests.abandon(id, buffer, &mut self.chores);
    }
}

impl Core {
    /// Posts a request.
    ///
    /// # Safety
    /// The posting's memory must stay valid, and writable for a receive, until the request is done.
    pub(crate) unsafe fn post(&self, posting: Posting, manner: Manner) -> RequestId {
        // SAFETY: the caller vouches for the memory.
        self.with(|state| unsafe { state.post(posting, manner, &self.tuning) })
    }

    pub(crate) fn try_probe(&self, pattern: Pattern) -> Result<Option<Arrival>, Failure> {
        self.with(|state| {
            let found = state.endpoint.try_probe(pattern);
            if found == Ok(None) {
                state.hand_over();
            }
            found
        })
    }
}
