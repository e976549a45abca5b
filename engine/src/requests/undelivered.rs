//! What `close` reports.

use ringway_protocol::{Class, Envelope, Failure, Rank};

use super::{Role, Slot};
use crate::{Error, Result, UndeliveredMessage};

/// How many undelivered messages `close` lists. It counts them all.
const MAX_LISTED: usize = 100;

/// Failed sends whose outcome nobody took, and successful ones that may not have arrived.
#[derive(Default)]
pub(crate) struct Undelivered {
    count: u64,
    listed: Vec<(Rank, Envelope, Failure)>,
    /// The receivers of the latter.
    unconfirmed: Vec<usize>,
    is_closing: bool,
}

impl Undelivered {
    pub(crate) fn begin_close(&mut self) {
        self.is_closing = true;
    }

    /// Notes a request whose outcome nobody will take.
    pub(crate) fn note(&mut self, slot: &Slot) {
        let envelope = slot.message().envelope;
        let counts = slot.role() == Role::Unsent || slot.is_send() && envelope.context.class() == Class::User;
        if let (true, Some(dest), Some(failure)) = (counts, slot.peer(), slot.failure())
            && *failure != Failure::Cancelled
        {
            self.count += 1;
            if self.listed.len() < MAX_LISTED {
                self.listed.push((dest, envelope, failure.clone()));
            }
        }
    }

    /// The lane to a peer that has been sent messages is ending. Only a proper close proves that it has them all.
    pub(crate) fn note_lane_ended(
        &mut self,
        peer: Rank,
        failure: &Failure,
        has_unacked: impl FnOnce() -> bool,
    ) {
        let is_unconfirmed = self.is_closing
            && match failure {
                Failure::PeerClosed(_) => false,
                // A rank may well have all that it needed, and then end without a close. So this goes by what its host
                // has acknowledged.
                Failure::PeerLost(..) => has_unacked(),
                _ => true,
            };
        self.unconfirmed.extend(is_unconfirmed.then_some(peer as usize));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0 && self.unconfirmed.is_empty()
    }

    pub(crate) fn into_result(mut self, explain: impl Fn(Failure) -> Error) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let messages = self.listed.into_iter().map(|(dest, envelope, failure)| UndeliveredMessage {
            dest: dest as usize,
            collective: envelope.context.class() != Class::User,
            tag: envelope.tag,
            bytes: envelope.len_bytes,
            error: explain(failure),
        });
        self.unconfirmed.sort_unstable();
        Err(Error::Undelivered {
            count: self.count,
            messages: messages.collect(),
            unconfirmed: self.unconfirmed,
        })
    }
}
