//! How a request has ended, in the form in which it leaves the lock.

use std::sync::Arc;

use ringway_protocol::Failure;
use ringway_transport::Region;

use crate::Status;
use crate::groups::{Group, GroupKey};
use crate::requests::{Attachment, Extras, Product, Role, Slot};

/// A request that has been taken.
pub(crate) struct Ended {
    pub(crate) status: Status,
    /// There is none after a plain success.
    pub(crate) remainder: Option<Box<Remainder>>,
}

/// What a request leaves besides its status: a failure, a product or an attachment. It must be dropped with the lock free.
pub(crate) struct Remainder {
    pub(crate) failure: Option<Failure>,
    /// The length of the request's memory.
    pub(crate) capacity_bytes: usize,
    pub(crate) product: Product,
    pub(crate) attachment: Option<Attachment>,
    pub(crate) group: Arc<Group>,
    /// If the product needs the communicator, it has taken over the request's use of it.
    pub(crate) key: Option<GroupKey>,
}

/// A request that is done and stays in the table.
pub(crate) struct Peeked {
    pub(crate) outcome: Result<Status, (Failure, Arc<Group>)>,
    pub(crate) memory: Region,
    pub(crate) was_discarded: bool,
}

impl Remainder {
    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "the caller is inlined, and would have the code that frees it")]
    pub(super) fn new(mut extras: Box<Extras>, slot: &Slot, group: &Arc<Group>) -> Option<Box<Remainder>> {
        let (failure, product) = (extras.take_failure(), std::mem::take(extras.product()));
        let attachment = extras.attachment().take();
        if failure.is_none() && attachment.is_none() && matches!(product, Product::Nothing) {
            return None;
        }
        let key = slot.group().filter(|_| matches!(product, Product::Claim(_) | Product::Split(_)));
        let (capacity_bytes, group) = (slot.memory().len(), group.clone());
        Some(Box::new(Remainder { failure, capacity_bytes, product, attachment, group, key }))
    }
}

impl Peeked {
    pub(super) fn new(slot: &mut Slot, group: &Arc<Group>) -> Peeked {
        let outcome = match slot.failure() {
            Some(failure) => Err((failure.clone(), group.clone())),
            None => Ok(status_of(slot, group)),
        };
        let was_discarded =
            slot.existing_extras().is_some_and(|extras| matches!(extras.product(), Product::Discarded));
        Peeked { outcome, memory: slot.memory(), was_discarded }
    }
}

#[inline(always)]
pub(super) fn status_of(slot: &Slot, group: &Group) -> Status {
    if matches!(slot.role(), Role::Null | Role::Custom) { Status::NULL } else { group.status(slot.message()) }
}
