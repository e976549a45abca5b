//! Making a request and giving it to the endpoint. Callers and collectives both post this way.

use std::alloc::Layout;

use ringway_protocol::collective::{CallId, Notice};
use ringway_protocol::{
    Arrival, ClaimId, Class, Context, Endpoint, Envelope, Failure, Intent, Pattern, Rank, RequestId,
};
use ringway_transport::Region;

use super::effects::{Effects, Event};
use crate::collective::{Collectives, Host, LocalStep, Performer, Task};
use crate::lane::Urgency;
use crate::progress::{Chore, FIRST_THREAD, Order};
use crate::requests::{Owner, Product, Role};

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
    /// With no pattern, it claims the null rank's message.
    Claim(Option<Pattern>),
    Probe(Pattern),
    Collective(Box<Task>, Product),
    /// Anything else with the null rank.
    Null,
    Custom,
}

pub(super) struct Poster<'a> {
    endpoint: &'a mut Endpoint,
    effects: Effects<'a>,
}

impl<'a> Poster<'a> {
    #[inline(always)]
    pub(super) fn new(endpoint: &'a mut Endpoint, effects: Effects<'a>) -> Poster<'a> {
        Poster { endpoint, effects }
    }

    /// # Safety
    /// The posting's memory must stay valid, and writable for a receive, until the request is done.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        owner: Owner,
        posting: Posting,
        collectives: &mut Collectives,
    ) -> RequestId {
        match posting {
            // SAFETY: the caller vouches for the memory.
            Posting::Send { peer, envelope, synchronous, memory } => unsafe {
                self.post_send(owner, peer, envelope, synchronous, memory)
            },
            Posting::Receive(pattern, memory) => self.post_receive(owner, pattern, memory),
            Posting::ReceiveToFit(pattern, element) => {
                let id = self.insert(
                    owner,
                    Role::Receive,
                    pattern.source,
                    Region::EMPTY,
                    Product::ArrayOf(element),
                );
                self.post_pattern(id, pattern, Intent::Claim, false)
            }
            Posting::Claim(Some(pattern)) | Posting::Probe(pattern) => {
                let intent = if let Posting::Probe(_) = posting { Intent::Probe } else { Intent::Claim };
                let id = self.insert(owner, Role::Probe, pattern.source, Region::EMPTY, Product::Nothing);
                self.post_pattern(id, pattern, intent, true)
            }
            Posting::ReceiveClaimed(claim, memory) => {
                let id = self.insert(owner, Role::Receive, None, memory, Product::Nothing);
                self.endpoint.receive_claimed(claim, Some((id, memory.len() as u64)), &mut self.effects);
                id
            }
            Posting::Collective(task, product) => {
                let id = self.insert(owner, Role::Collective, None, task.longest_buffer(), product);
                // Steps on other ranks wait for its sends.
                self.effects.urgency = Urgency::Now;
                collectives.start(id, task, self);
                id
            }
            Posting::Claim(None) | Posting::Null => {
                let product =
                    if let Posting::Null = posting { Product::Nothing } else { Product::Claim(None) };
                let id = self.insert(owner, Role::Null, None, Region::EMPTY, product);
                self.effects.requests.succeed(id);
                id
            }
            Posting::Custom => self.insert(owner, Role::Custom, None, Region::EMPTY, Product::Nothing),
        }
    }

    pub(super) fn cancel_request(&mut self, id: RequestId) {
        let slot = self.effects.requests.slot(id);
        let dest = slot.peer().filter(|_| slot.is_send());
        self.endpoint.cancel(id, slot.ticket(), &mut self.effects);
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
        self.effects.peers.traffic_mut(peer).handle_send_posted(&envelope);
        self.effects.meter.trace(move |trace| trace.send_posted(id, peer, envelope));
        let copy = || {
            let mut payload = Vec::with_capacity(memory.len());
            // SAFETY: the caller vouches for the memory.
            unsafe { memory.append_to(&mut payload) };
            payload
        };
        let ticket = self.endpoint.send(id, peer, envelope, synchronous, copy, &mut self.effects);
        self.effects.requests.slot(id).set_ticket(ticket);
        if self.endpoint.lacks_credit(peer) {
            self.note_credit(peer);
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
        let ticket = self.endpoint.receive(id, pattern, intent, &mut self.effects);
        self.effects.requests.slot(id).set_ticket(ticket);
        id
    }

    fn insert(
        &mut self,
        owner: Owner,
        role: Role,
        peer: Option<Rank>,
        memory: Region,
        product: Product,
    ) -> RequestId {
        let slot = self.effects.requests.insert(owner, role, peer, memory);
        if !matches!(product, Product::Nothing) {
            *slot.extras().product() = product;
        }
        slot.id()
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

    unsafe fn send(&mut self, call: CallId, peer: Rank, envelope: Envelope, memory: Region) -> RequestId {
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.post_send(Owner::Collective(call), peer, envelope, false, memory) };
        self.start_age(id)
    }

    unsafe fn receive(&mut self, call: CallId, pattern: Pattern, memory: Region) -> RequestId {
        let id = self.post_receive(Owner::Collective(call), pattern, memory);
        self.start_age(id)
    }

    fn cancel(&mut self, transfer: RequestId) {
        self.cancel_request(transfer);
    }

    fn notify(&mut self, peer: Rank, call: CallId, notice: Notice) {
        self.endpoint.notify(peer, call, notice, &mut self.effects);
    }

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
        self.endpoint.drop_context(context, &mut self.effects);
    }

    fn note_activity(&mut self, context: Context) {
        self.endpoint.note_collective_activity(context);
    }

    fn discard_stale(&mut self, is_over: impl Fn(CallId) -> bool) {
        self.endpoint.discard_stale(is_over, &mut self.effects);
    }
}
