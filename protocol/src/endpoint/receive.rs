//! Posting and withdrawing receives and probes.

use super::{Endpoint, Matching, Place, Ticket};
use crate::matching::Posting;
use crate::peer::Standing;
use crate::{Action, Arrival, Failure, Intent, Pattern, RequestId};

/// Names a message that a matched probe has taken. It must be passed to `receive_claimed` once.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimId(pub(super) usize);

impl Endpoint {
    /// Posts a receive or a probe.
    pub fn receive(&mut self, request: RequestId, pattern: Pattern, intent: Intent) -> Ticket {
        match self.search(&pattern) {
            Err(failure) => self.actions.fail(request, failure),
            Ok(Some((_, arrival))) if intent == Intent::Probe => {
                self.actions.push(Action::Received(request, arrival));
            }
            Ok(Some((index, _))) => {
                let message = self.unexpected.remove(index);
                self.journal.note(Matching::Taken(index, request));
                self.strike_off(&message);
                self.pair(request, intent, message);
            }
            Ok(None) => {
                self.seeks[pattern.subject.context.class() as usize].seek(pattern, &mut self.actions);
                return Ticket(match intent {
                    Intent::Probe => Place::Probe(self.probes.push(request, pattern, intent)),
                    _ => Place::Receive(self.receives.push(request, pattern, intent)),
                });
            }
        }
        Ticket::default()
    }

    /// [`receive`](Self::receive) for the commonest case, which leads to no action: the source is a rank in
    /// contact, and no message waits. In every other case it does nothing.
    #[inline(always)]
    pub fn try_receive_early(
        &mut self,
        request: RequestId,
        pattern: Pattern,
        intent: Intent,
    ) -> Option<Ticket> {
        self.peers[pattern.source? as usize].active()?;
        let is_plain = !self.closing
            && intent != Intent::Probe
            && self.seeks[pattern.subject.context.class() as usize].is_idle()
            && self.unexpected.first(&pattern).is_none();
        is_plain.then(|| Ticket(Place::Receive(self.receives.push(request, pattern, intent))))
    }

    /// The message that a receive with this pattern would take now, if one is known.
    pub fn try_probe(&mut self, pattern: Pattern) -> Result<Option<Arrival>, Failure> {
        if let Some((_, arrival)) = self.search(&pattern)? {
            return Ok(Some(arrival));
        }
        let seeks = &mut self.seeks[pattern.subject.context.class() as usize];
        let sighting = seeks.sighting(pattern, |arrival| self.receives.find(arrival).is_none());
        if sighting.is_none()
            && let Some(oldest) = seeks.scout(pattern, &mut self.actions)
        {
            self.stop_seeking(oldest);
        }
        Ok(sighting)
    }

    /// Receives a claimed message into a request's buffer of so many bytes, or else discards it.
    pub fn receive_claimed(&mut self, claim: ClaimId, into: Option<(RequestId, u64)>) {
        match (self.claimed.remove(claim.0), into) {
            (Ok(message), Some((request, capacity_bytes))) => {
                self.strike_off(&message);
                self.pair(request, Intent::Receive(capacity_bytes), message);
            }
            (Ok(message), None) => {
                self.strike_off(&message);
                self.discard(&message);
            }
            (Err(failure), Some((request, _))) => self.actions.fail(request, failure),
            (Err(_), None) => {}
        }
    }

    /// Cancels a receive or probe that is still unmatched. Sends are left alone.
    pub fn withdraw(&mut self, request: RequestId, ticket: Ticket) {
        match ticket.0 {
            Place::Receive(index) if self.receives.holds(index, request) => self.take_receive(index),
            Place::Probe(index) if self.probes.holds(index, request) => self.take_probe(index),
            _ => return,
        };
        self.actions.fail(request, Failure::Cancelled);
    }

    /// Fails the waiting receives and probes whose patterns are `doomed`.
    pub(super) fn fail_postings(&mut self, doomed: impl Fn(&Pattern) -> bool, failure: &Failure) {
        let pick = |(index, posting): (usize, &Posting)| doomed(&posting.pattern).then_some(index);
        for index in self.receives.iter().filter_map(pick).collect::<Vec<_>>() {
            let request = self.take_receive(index).request;
            self.actions.fail(request, failure.clone());
        }
        for index in self.probes.iter().filter_map(pick).collect::<Vec<_>>() {
            let request = self.take_probe(index).request;
            self.actions.fail(request, failure.clone());
        }
    }

    #[inline(always)]
    pub(super) fn take_receive(&mut self, index: usize) -> Posting {
        let posting = self.receives.remove(index);
        self.stop_seeking(posting.pattern);
        posting
    }

    pub(super) fn take_probe(&mut self, index: usize) -> Posting {
        let posting = self.probes.remove(index);
        self.stop_seeking(posting.pattern);
        posting
    }

    #[inline(always)]
    pub(super) fn stop_seeking(&mut self, pattern: Pattern) {
        let class = pattern.subject.context.class() as usize;
        if !self.seeks[class].is_idle() {
            let posted = |pattern: &Pattern| self.receives.has(pattern) || self.probes.has(pattern);
            self.seeks[class].forget(pattern, posted, &mut self.actions);
        }
    }

    /// The oldest unexpected message that fits, or why none will come. If one may, its sender is connected.
    fn search(&mut self, pattern: &Pattern) -> Result<Option<(usize, Arrival)>, Failure> {
        if self.closing {
            return Err(Failure::Closed);
        }
        let context = pattern.subject.context;
        if pattern.source.is_none() {
            // A worker's last result comes before the news of its death.
            let left_message =
                |rank| self.unexpected.first(&Pattern { source: Some(rank), ..*pattern }).is_some();
            if let Some(notice) = self.groups.take_notice(context, left_message) {
                return Err(notice);
            }
        }
        if let Some((index, message)) = self.unexpected.first(pattern) {
            return Ok(Some((index, message.arrival)));
        }
        match pattern.source {
            Some(peer) => match &self.peers[peer as usize] {
                Standing::Gone(exit) => return Err(exit.failure(peer)),
                _ => self.connect(peer),
            },
            None if self.groups.is_deserted(context) => return Err(Failure::NoPeers),
            None => {}
        }
        Ok(None)
    }
}
