//! Making a request and giving it to the endpoint. Callers and collectives both post this way.

use std::alloc::Layout;

use ringway_protocol::collective::{CallId, Notice, StepId};
use ringway_protocol::{
    Arrival, ClaimId, Class, Contact, Context, Endpoint, Envelope, Failure, Intent, Pattern, Rank, RequestId,
};
use ringway_transport::Region;

use super::effects::{Effects, Event};
use crate::collective::{Collectives, Host, LocalStep, Performer, Task};
use crate::groups::GroupKey;
use crate::lane::Urgency;
use crate::progress::{Chore, FIRST_THREAD, Order};
use crate::requests::{Owner, Product, Role};

/// Posts one request of the application's. Each method gives the request's id. A peer, a pattern or a claim of `None`
/// stands for the null rank, with which a request succeeds at once.
pub(crate) struct Posting<'a> {
    poster: Poster<'a>,
    collectives: &'a mut Collectives,
    group: GroupKey,
}

pub(super) struct Poster<'a> {
    endpoint: &'a mut Endpoint,
    effects: &'a mut Effects,
}

impl<'a> Posting<'a> {
    #[inline(always)]
    pub(super) fn new(poster: Poster<'a>, collectives: &'a mut Collectives, group: GroupKey) -> Posting<'a> {
        Posting { poster, collectives, group }
    }

    /// # Safety
    /// The memory must be readable until the request is done.
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        peer: Option<Rank>,
        envelope: Envelope,
        synchronous: bool,
        memory: Region,
    ) -> RequestId {
        let Some(peer) = peer else { return self.null(Product::Nothing) };
        // SAFETY: the caller vouches for the memory.
        unsafe { self.poster.post_send(Owner::Caller(self.group), peer, envelope, synchronous, memory) }
    }

    /// # Safety
    /// The memory must be writable until the request is done.
    #[inline(always)]
    pub(crate) unsafe fn receive(&mut self, pattern: Option<Pattern>, memory: Region) -> RequestId {
        let Some(pattern) = pattern else { return self.null(Product::Nothing) };
        self.poster.post_receive(Owner::Caller(self.group), pattern, memory)
    }

    /// # Safety
    /// As for [`receive`](Self::receive).
    pub(crate) unsafe fn receive_claimed(&mut self, claim: Option<ClaimId>, memory: Region) -> RequestId {
        let Some(claim) = claim else { return self.null(Product::Nothing) };
        let id = self.insert(Role::Receive, None, memory, Product::Nothing);
        self.poster.endpoint.receive_claimed(claim, Some((id, memory.len() as u64)), self.poster.effects);
        id
    }

    /// A receive that allocates an array of this element, which is not of size zero.
    pub(crate) fn receive_to_fit(&mut self, pattern: Option<Pattern>, element: Layout) -> RequestId {
        let Some(pattern) = pattern else { return self.null(Product::Nothing) };
        let id = self.insert(Role::Receive, pattern.source, Region::EMPTY, Product::ArrayOf(element));
        self.poster.post_pattern(id, pattern, Intent::Claim, false)
    }

    /// A probe, or with [`Intent::Claim`] a matched one.
    pub(crate) fn probe(&mut self, pattern: Option<Pattern>, intent: Intent) -> RequestId {
        let Some(pattern) = pattern else {
            return self.null(if intent == Intent::Claim { Product::Claim(None) } else { Product::Nothing });
        };
        let id = self.insert(Role::Probe, pattern.source, Region::EMPTY, Product::Nothing);
        self.poster.post_pattern(id, pattern, intent, true)
    }

    /// # Safety
    /// The task's buffers must be valid until the request is done.
    #[inline]
    pub(crate) unsafe fn collective(&mut self, task: Box<Task>, product: Product) -> RequestId {
        let id = self.insert(Role::Collective, None, task.longest_buffer(), product);
        // Steps on other ranks wait for its sends.
        self.poster.effects.urgency = Urgency::Now;
        self.collectives.start(id, task, &mut self.poster);
        id
    }

    #[cold]
    fn null(&mut self, product: Product) -> RequestId {
        let id = self.insert(Role::Null, None, Region::EMPTY, product);
        self.poster.effects.requests.succeed(id);
        id
    }

    pub(crate) fn custom(&mut self) -> RequestId {
        self.insert(Role::Custom, None, Region::EMPTY, Product::Nothing)
    }

    #[inline(always)]
    fn insert(&mut self, role: Role, peer: Option<Rank>, memory: Region, product: Product) -> RequestId {
        let slot = self.poster.effects.requests.insert(Owner::Caller(self.group), role, peer, memory);
        if !matches!(product, Product::Nothing) {
            *slot.extras().product() = product;
        }
        slot.id()
    }
}

impl<'a> Poster<'a> {
    #[inline(always)]
    pub(super) fn new(endpoint: &'a mut Endpoint, effects: &'a mut Effects) -> Poster<'a> {
        Poster { endpoint, effects }
    }

    pub(super) fn cancel_request(&mut self, id: RequestId) {
        let slot = self.effects.requests.slot(id);
        let dest = slot.peer().filter(|_| slot.is_send());
        self.endpoint.cancel(id, slot.ticket(), self.effects);
        dest.into_iter().for_each(|dest| self.note_credit(dest));
    }

    /// # Safety
    /// The memory must be readable until the request is done.
    #[inline(always)]
    unsafe fn post_send(
        &mut self,
        owner: Owner,
        peer: Rank,
        envelope: Envelope,
        synchronous: bool,
        memory: Region,
    ) -> RequestId {
        let needs_match = synchronous || envelope.context.class() == Class::Collective;
        let role = if needs_match { Role::MatchedSend } else { Role::Send };
        let slot = self.effects.requests.insert(owner, role, Some(peer), memory);
        slot.set_message(Arrival::unnumbered(self.endpoint.rank(), envelope));
        let id = slot.id();
        self.effects.meter.trace(move |trace| trace.send_posted(id, peer, envelope));
        let copy = || {
            let mut payload = Vec::with_capacity(memory.len());
            // SAFETY: the caller vouches for the memory.
            unsafe { memory.append_to(&mut payload) };
            payload
        };
        let ticket = self.endpoint.send(id, peer, envelope, synchronous, copy, self.effects);
        let slot = self.effects.requests.slot(id);
        if !slot.is_done() {
            slot.set_ticket(ticket);
            slot.note_mut().mark_queued();
            self.effects.peers.traffic_mut(peer).handle_send_queued(&envelope);
            if self.endpoint.lacks_credit(peer) {
                self.note_credit(peer);
            }
        }
        id
    }

    #[inline(always)]
    fn post_receive(&mut self, owner: Owner, pattern: Pattern, memory: Region) -> RequestId {
        let id = self.effects.requests.insert(owner, Role::Receive, pattern.source, memory).id();
        self.post_pattern(id, pattern, Intent::Receive(memory.len() as u64), false)
    }

    #[inline(always)]
    fn post_pattern(&mut self, id: RequestId, pattern: Pattern, intent: Intent, is_probe: bool) -> RequestId {
        self.effects.meter.trace(move |trace| trace.receive_posted(id, pattern, is_probe));
        let ticket = self.endpoint.receive(id, pattern, intent, self.effects);
        self.effects.requests.slot(id).set_ticket(ticket);
        id
    }

    fn note_credit(&mut self, peer: Rank) {
        self.effects
            .meter
            .note_credit(self.effects.peers.traffic_mut(peer), self.endpoint.lacks_credit(peer));
    }

    /// A collective's steps may wait for long with no caller asleep on them, so their age counts from the start.
    fn start_age(&mut self, id: RequestId) -> RequestId {
        self.effects.meter.start_age(self.effects.requests.slot(id));
        id
    }
}

impl Host for Poster<'_> {
    fn rank(&self) -> Rank {
        self.endpoint.rank()
    }

    fn is_closing(&self) -> bool {
        self.endpoint.is_closing()
    }

    fn is_dropped(&self, context: Context) -> bool {
        self.endpoint.is_dropped(context)
    }

    fn loss_of(&self, peer: Rank) -> Option<Failure> {
        if let Contact::Gone(loss @ Failure::PeerLost(..)) = self.endpoint.contact(peer) {
            Some(loss)
        } else {
            None
        }
    }

    unsafe fn send(
        &mut self,
        (call, step): (CallId, StepId),
        peer: Rank,
        envelope: Envelope,
        memory: Region,
    ) -> Option<RequestId> {
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.post_send(Owner::Collective(call, step), peer, envelope, false, memory) };
        let Some(slot) = self.effects.requests.remove_if_just_succeeded(id) else {
            return Some(self.start_age(id));
        };
        self.effects.meter.handle_sent(slot, self.effects.peers.traffic_mut(peer));
        None
    }

    unsafe fn receive(
        &mut self,
        (call, step): (CallId, StepId),
        pattern: Pattern,
        memory: Region,
    ) -> RequestId {
        let id = self.post_receive(Owner::Collective(call, step), pattern, memory);
        self.start_age(id)
    }

    fn cancel(&mut self, transfer: RequestId) {
        self.cancel_request(transfer);
    }

    fn notify(&mut self, peer: Rank, call: CallId, notice: Notice) {
        self.endpoint.notify(peer, call, notice, self.effects);
    }

    #[inline]
    fn finish(
        &mut self,
        request: RequestId,
        outcome: Result<Arrival, Failure>,
        unsent: Option<(Rank, Envelope)>,
    ) {
        if let Some((dest, envelope)) = unsent {
            self.effects.requests.slot(request).mark_unsent(dest, envelope);
        }
        self.effects.requests.conclude(request, outcome);
    }

    fn perform_unlocked(&mut self, step: Box<LocalStep>, by: Performer) {
        match by {
            Performer::ThisThread => self.effects.work.push(Chore::Compute(step)),
            // The first thread has the most else to do.
            Performer::ProgressThread => {
                self.effects.work.order(self.effects.work.threads() - 1, Order::Compute(step))
            }
            Performer::Caller => self.effects.events.push_back(Event::StepForCaller(step)),
        }
    }

    fn drop_unlocked(&mut self, value: Box<dyn Send>) {
        self.effects.work.push(Chore::Drop(value));
    }

    fn start_audits(&mut self) {
        self.effects.work.order(FIRST_THREAD, Order::StartAudits);
    }

    fn drop_context(&mut self, context: Context) {
        self.endpoint.drop_context(context, self.effects);
    }

    fn note_activity(&mut self, context: Context) {
        self.endpoint.note_collective_activity(context);
    }

    fn discard_stale(&mut self, is_over: impl Fn(CallId) -> bool) {
        self.endpoint.discard_stale(is_over, self.effects);
    }
}
