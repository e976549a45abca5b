//! What `close` reports.

use std::sync::Weak;

use ringway_protocol::{Class, Envelope, Failure, Rank};

use super::State;
use super::requests::{Role, Slot};

/// How many undelivered messages `close` lists. It counts them all.
const MAX_LISTED_UNDELIVERED: usize = 100;

/// Failed sends whose outcome nobody took, and successful ones that may not have arrived.
#[derive(Default)]
pub(crate) struct Undelivered {
    pub(crate) count: u64,
    pub(crate) listed: Vec<(Rank, Envelope, Failure)>,
    /// The receivers of the latter.
    pub(crate) unconfirmed: Vec<Rank>,
}

impl State {
    /// Comes before the connections of a link are ended. Only a proper close proves that the peer has everything.
    pub(super) fn note_unconfirmed(&mut self, peer: Rank, failure: &Failure) {
        let (Some(link), Some(Some(tally))) =
            (self.links.get(&peer), self.requests.meter.peers.get(peer as usize))
        else {
            return;
        };
        let [own, collective] = tally.sent;
        if !self.endpoint.is_closing() || own.messages + collective.bytes == 0 {
            return;
        }
        let is_unconfirmed = match failure {
            Failure::PeerClosed(_) => false,
            // A rank may well have all that it needed, and then end without a close. Its host's word decides.
            Failure::PeerLost(..) => {
                let mut bulk_lanes = tally.sockets.iter().skip(1).filter_map(Weak::upgrade);
                link.has_unacked_messages() || bulk_lanes.any(|lane| lane.health().unacked_bytes > 0)
            }
            _ => true,
        };
        self.requests.undelivered.unconfirmed.extend(is_unconfirmed.then_some(peer));
    }
}

impl Undelivered {
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0 && self.unconfirmed.is_empty()
    }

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
