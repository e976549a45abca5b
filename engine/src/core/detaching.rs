//! Letting go of a request. What it had matched, or been told, and nobody has seen goes to the next request.

use ringway_protocol::{Arrival, ClaimId, Endpoint, Failure, RequestId};

use super::effects::Effects;
use crate::progress::Chore;
use crate::requests::{Attachment, DiscardHook, Owner, Product, Role, Unread};

/// The view of the core that a detached request needs.
pub(super) struct Detaching<'a> {
    endpoint: &'a mut Endpoint,
    effects: &'a mut Effects,
}

impl<'a> Detaching<'a> {
    pub(super) fn new(endpoint: &'a mut Endpoint, effects: &'a mut Effects) -> Detaching<'a> {
        Detaching { endpoint, effects }
    }

    /// Takes a request from its caller. It has been withdrawn if it could be.
    pub(super) fn disown(
        &mut self,
        id: RequestId,
        unread: Unread,
        keep: Option<Attachment>,
        if_discarded: Option<DiscardHook>,
    ) {
        let slot = self.effects.requests.slot(id);
        self.effects.waiters.wake(std::mem::take(slot.waiters()), &mut self.effects.work);
        if let Some(keep) = keep {
            let attachment = slot.extras().attachment();
            *attachment =
                Some(if let Some(other) = attachment.take() { Box::new((other, keep)) } else { keep });
        }
        if if_discarded.is_some() {
            *slot.extras().discard_hook() = if_discarded;
        }
        slot.set_owner(Owner::Nobody);
        // A message that found no memory is gone, and the next receive is told so in its place.
        let has_message = matches!(slot.failure(), None | Some(Failure::NoMemory(_)));
        if unread == Unread::PassesOn && slot.role() == Role::Receive && has_message {
            return self.pass_on(id);
        }
        self.give_back_product(id);
        if self.effects.requests.slot(id).is_done() {
            self.bury(id);
        }
    }

    /// The message that a detached receive keeps has been matched by `successor`, or never will be.
    pub(super) fn set_successor(&mut self, keeper: RequestId, successor: Option<(RequestId, Arrival)>) {
        if let Some((successor, message)) = successor {
            let slot = self.effects.requests.slot(successor);
            slot.set_message(message);
            slot.note_mut().mark_counted();
            *slot.extras().predecessor() = Some(keeper);
        }
        let owner = Owner::Successor(successor.map(|(successor, _)| successor));
        self.effects.requests.slot(keeper).set_owner(owner);
    }

    /// Throws a claimed message away. `if_kept` is called if a receive keeps its payload.
    pub(super) fn discard_claimed(&mut self, claim: ClaimId, if_kept: Option<DiscardHook>) {
        let spare = match self.endpoint.keeper(&claim) {
            Some(keeper) => self.offer_hook(keeper, if_kept),
            None => if_kept,
        };
        spare.into_iter().for_each(|spare| self.effects.work.push(Chore::Drop(Box::new(spare))));
        self.endpoint.receive_claimed(claim, None, self.effects);
    }

    /// Removes a detached request that is done.
    pub(super) fn bury(&mut self, id: RequestId) {
        self.effects.undelivered.note(self.effects.requests.slot(id));
        if let Some(extras) = self.effects.requests.remove(id).1 {
            self.effects.work.push(Chore::Drop(extras));
        }
    }

    /// Puts a receive's message back at its old place in the order. The receive stays in the table and keeps the payload,
    /// which may still be arriving.
    fn pass_on(&mut self, id: RequestId) {
        let slot = self.effects.requests.slot(id);
        let message = *slot.message();
        // If it has yet to copy its message from an earlier detached receive, that one goes on keeping the message.
        // Otherwise dropping many receives would copy the message once for each.
        let keeper = slot.existing_extras().and_then(|extras| extras.predecessor().take()).unwrap_or(id);
        if keeper != id {
            let hook = slot.extras().discard_hook().take();
            // One that is not needed is dropped with this receive.
            let spare = self.offer_hook(keeper, hook);
            *self.effects.requests.slot(id).extras().discard_hook() = spare;
            self.effects.requests.fail(id, Failure::Cancelled);
        }
        self.effects.requests.slot(keeper).set_owner(Owner::Keeper);
        self.endpoint.pass_on(keeper, message, self.effects);
    }

    /// A keeper has one hook. If it has that already, this one comes back, to be dropped with the lock free.
    fn offer_hook(&mut self, keeper: RequestId, hook: Option<DiscardHook>) -> Option<DiscardHook> {
        let kept = self.effects.requests.slot(keeper).extras().discard_hook();
        if kept.is_none() { std::mem::replace(kept, hook) } else { hook }
    }

    /// Gives the endpoint back a claim, or the news of a loss, that the request had got.
    fn give_back_product(&mut self, id: RequestId) {
        let slot = self.effects.requests.slot(id);
        let failure = slot.failure().cloned();
        match (slot.existing_extras().map(|extras| extras.product()), failure) {
            (Some(Product::Claim(claim)), _) => {
                if let Some(claim) = claim.take() {
                    self.endpoint.unclaim(claim, self.effects);
                }
            }
            (Some(&mut Product::Notice(context)), Some(failure)) => {
                self.endpoint.notify_group(context, failure, self.effects)
            }
            _ => {}
        }
    }
}
