//! The life of a request as its handle sees it: posting, looking, cancelling and letting go.

use std::alloc::Layout;
use std::task::Waker;

use ringway_protocol::{
    Arrival, ClaimId, Class, Context, Envelope, Failure, Intent, Pattern, Rank, RequestId, Subject,
};
use ringway_transport::Region;

use super::link::Urgency;
use super::requests::{Role, Slot};
use super::{Core, State, Task, Tuning};
use crate::RequestKind;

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
    #[inline(always)]
    pub(crate) unsafe fn post(&mut self, posting: Posting, manner: Manner, tuning: &Tuning) -> RequestId {
        let urgency = if manner == Manner::Waits { Urgency::Now } else { Urgency::Burst };
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.submit(posting) };
        self.apply_actions_with(urgency);
        if manner == Manner::Leaves {
            self.lease.note_pending(&*self.network);
            // A large transfer starts with frames that must not wait for the alarm.
            if self.requests.slot(id).memory.len() as u64 > tuning.limits.eager_limit_bytes {
                self.lease.end_lingering(self.network.poller());
            }
        }
        id
    }

    /// Enters a request in the table and gives it to the endpoint, whose actions are still to be applied.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub(super) unsafe fn submit(&mut self, posting: Posting) -> RequestId {
        let (pattern, role, intent, memory) = match posting {
            Posting::Send { peer, envelope, synchronous, memory } => {
                let id = self.enter_send(peer, envelope, memory);
                // SAFETY: the caller vouches for the memory.
                unsafe { self.submit_send(id, peer, synchronous) };
                return id;
            }
            Posting::ReceiveClaimed(claim, memory) => {
                let id = self.enter_receive(Role::Receive, RequestKind::Receive, None, memory);
                self.endpoint.receive_claimed(claim, Some((id, memory.len() as u64)));
                return id;
            }
            Posting::Collective(task) => {
                let id = self.requests.insert(Role::Collective, task.longest_buffer()).id;
                self.with_collectives(|all, host| all.start(id, task, host));
                return id;
            }
            Posting::Receive(pattern, memory) => {
                (pattern, Role::Receive, Intent::Receive(memory.len() as u64), memory)
            }
            Posting::ReceiveToFit(pattern, element) => {
                (pattern, Role::ReceiveToFit(element), Intent::Claim, Region::EMPTY)
            }
            Posting::Claim(pattern) => (pattern, Role::Receive, Intent::Claim, Region::EMPTY),
            Posting::Probe(pattern) => (pattern, Role::Receive, Intent::Probe, Region::EMPTY),
        };
        let is_probe = matches!((role, intent), (Role::Receive, Intent::Claim | Intent::Probe));
        let kind = if is_probe { RequestKind::Probe } else { RequestKind::Receive };
        let id = self.enter_receive(role, kind, Some(pattern), memory);
        self.requests.slot(id).ticket = self.endpoint.receive(id, pattern, intent);
        self.note_matching();
        id
    }

    /// # Safety
    /// The send's memory must be readable.
    unsafe fn submit_send(&mut self, id: RequestId, peer: Rank, synchronous: bool) {
        let &mut Slot { message: Arrival { envelope, .. }, memory, .. } = self.requests.slot(id);
        self.requests.slot(id).needs_match = synchronous || envelope.context.class() == Class::Collective;
        self.requests.slot(id).ticket = self.endpoint.send(id, peer, envelope, synchronous, || {
            let mut payload = Vec::with_capacity(memory.len());
            // SAFETY: the caller vouches for the memory.
            unsafe { memory.append_to(&mut payload) };
            payload
        });
        self.note_matching();
        self.note_credit(peer);
    }

    /// The request's place in the order of completion. If it has none yet, `waker` is woken when it does.
    #[inline(always)]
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
        if let Role::Send(peer) = self.requests.slot(id).role {
            self.note_credit(peer);
        }
    }
}

impl Core {
    /// Posts a request.
    ///
    /// # Safety
    /// The posting's memory must stay valid, and writable for a receive, until the request is done.
    #[inline(always)]
    pub(crate) unsafe fn post(&self, posting: Posting, manner: Manner) -> RequestId {
        // Plain sends and receives each get a copy of the code that is compiled for them alone. It takes
        // their fields singly, since copying a structure that was just written stalls the processor.
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match posting {
                Posting::Send {
                    peer,
                    envelope: envelope @ Envelope { context, tag, .. },
                    synchronous: false,
                    memory,
                } if envelope == Envelope::new(context, tag, memory.len() as u64) => {
                    self.post_send(peer, context, tag, memory, manner)
                }
                Posting::Receive(Pattern { source, subject: Subject { context, tag } }, memory) => {
                    self.post_receive(source, context, tag, memory, manner)
                }
                _ => self.post_any(posting, manner),
            }
        }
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

    #[inline(never)]
    unsafe fn post_send(
        &self,
        peer: Rank,
        context: Context,
        tag: u64,
        memory: Region,
        manner: Manner,
    ) -> RequestId {
        let envelope = Envelope::new(context, tag, memory.len() as u64);
        // SAFETY: as for `post`.
        unsafe { self.post_inlined(Posting::Send { peer, envelope, synchronous: false, memory }, manner) }
    }

    #[inline(never)]
    unsafe fn post_receive(
        &self,
        source: Option<Rank>,
        context: Context,
        tag: Option<u64>,
        memory: Region,
        manner: Manner,
    ) -> RequestId {
        let pattern = Pattern { source, subject: Subject { context, tag } };
        // SAFETY: as for `post`.
        unsafe { self.post_inlined(Posting::Receive(pattern, memory), manner) }
    }

    #[inline(never)]
    unsafe fn post_any(&self, posting: Posting, manner: Manner) -> RequestId {
        // SAFETY: as for `post`.
        unsafe { self.post_inlined(posting, manner) }
    }

    #[inline(always)]
    unsafe fn post_inlined(&self, posting: Posting, manner: Manner) -> RequestId {
        let mut state = self.state.lock();
        // SAFETY: as for `post`.
        let id = unsafe { state.post(posting, manner, &self.tuning) };
        self.release(state);
        id
    }
}
