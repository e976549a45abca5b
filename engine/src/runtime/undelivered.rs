//! What `close` reports.

use ringway_protocol::{Class, Envelope, Failure, Rank};

use super::requests::{Role, Slot};

/// How many undelivered messages `close` lists. It counts them all.
const MAX_LISTED_UNDELIVERED: usize = 100;

/// Failed sends whose outcome nobody took.
#[derive(Default)]
pub(crate) struct Undelivered {
    pub(crate) count: u64,
    pub(crate) listed: Vec<(Rank, Envelope, Failure)>,
}

impl Undelivered {
    pub(super) fn note(&mut self, slot: &Slot) {
        let (Role::Send(dest) | Role::Unsent(dest), Some(failure)) = (slot.role, slot.failure.as_deref())
        else {
            return;
        };
        let is_step =
            matches!(slot.role, Role::Send(_)) && slot.message.envelope.context.class() != Class::User;
        if *failure != Failure::Cancelled && !is_step {
            self.count += 1;
            if self.listed.len() < MAX_LISTED_UNDELIVERED {
                self.listed.push((dest, slot.message.envelope, failure.clone()));
            }
        }
    }
}
