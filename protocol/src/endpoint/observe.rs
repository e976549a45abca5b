//! What an endpoint shows of itself to statistics and traces. Nothing here changes what it does.

use super::{Endpoint, Place, Ticket};
use crate::matching::Body;
use crate::peer::{Standing, Voice};
use crate::{Arrival, Class, Depth, Failure, Pattern, Rank, RequestId};

/// How this rank stands with another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contact {
    /// They have not spoken. A rank is always this to itself.
    None,
    /// The control lane is being opened.
    Dialing,
    /// The control lane is open.
    Open,
    /// The other rank has gone, and requests fail with this.
    Gone(Failure),
}

/// How far a send has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendProgress {
    /// It has not left, for lack of credit or of a lane.
    Held,
    /// It is announced, and the receiver has not matched it.
    Unmatched,
    /// Nothing is left but to move its bytes.
    Moving,
}

impl Endpoint {
    /// How this rank stands with `peer`.
    pub fn contact(&self, peer: Rank) -> Contact {
        match &self.peers[peer as usize] {
            Standing::Untouched => Contact::None,
            Standing::Active(link) if link.voice == Voice::Dialing => Contact::Dialing,
            Standing::Active(_) => Contact::Open,
            Standing::Gone(exit) => Contact::Gone(exit.failure(peer)),
        }
    }

    /// Whether sends to `peer` wait for credit on an open lane.
    #[inline]
    pub fn lacks_credit(&self, peer: Rank) -> bool {
        matches!(&self.peers[peer as usize], Standing::Active(link)
            if link.voice != Voice::Dialing && link.backlogs.iter().any(|backlog| !backlog.is_empty()))
    }

    /// How many of the application's sends to `peer` have not left.
    pub fn held_for(&self, peer: Rank) -> usize {
        match &self.peers[peer as usize] {
            Standing::Active(link) => link.backlogs[Class::User as usize].len(),
            _ => 0,
        }
    }

    /// How many subjects `peer` has named that it wants held messages for.
    pub fn sought_by(&self, peer: Rank) -> usize {
        match &self.peers[peer as usize] {
            Standing::Active(link) => link.backlogs.iter().map(|backlog| backlog.sought_count()).sum(),
            _ => 0,
        }
    }

    /// How far a send that has not ended has come.
    pub fn send_progress(&self, request: RequestId, ticket: Ticket) -> SendProgress {
        let Place::Send { peer, class, held } = ticket.0 else { return SendProgress::Moving };
        let shelved_here = || self.shelved.get(&peer).is_some_and(|shelved| shelved.contains_key(&request));
        match &self.peers[peer as usize] {
            Standing::Active(link)
                if held.is_some_and(|index| link.backlogs[class as usize].holds(index, request)) =>
            {
                SendProgress::Held
            }
            Standing::Active(link) if link.outgoing.is_unmatched(request) => SendProgress::Unmatched,
            _ if peer == self.rank && shelved_here() => SendProgress::Unmatched,
            _ => SendProgress::Moving,
        }
    }

    /// The receives and probes that no message has matched.
    pub fn unmatched(&self) -> impl Iterator<Item = (RequestId, Pattern)> {
        self.receives.iter().chain(self.probes.iter()).map(|(_, posting)| (posting.request, posting.pattern))
    }

    /// The matched receives whose payloads have been asked for.
    pub fn arriving(&self) -> impl Iterator<Item = (RequestId, Arrival)> {
        let links = self.active.iter().filter_map(|&peer| match &self.peers[peer as usize] {
            Standing::Active(link) => Some(link),
            _ => None,
        });
        links.flat_map(|link| link.incoming.iter())
    }

    /// The messages that no receive has matched.
    pub fn unexpected(&self) -> impl Iterator<Item = Arrival> {
        let messages = self.unexpected.iter().map(|(_, message)| message);
        messages.filter(|message| !matches!(message.body, Body::Missing)).map(|message| message.arrival)
    }

    /// Those of them that one rank's application sent.
    pub fn unexpected_from(&self, peer: Rank) -> Depth {
        self.unexpected.depth(peer)
    }

    /// What they all take from the memory budget.
    pub fn budget_use(&self) -> Depth {
        self.unexpected.charge
    }
}
