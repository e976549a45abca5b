//! Posting and withdrawing receives and probes.

use super::{Claim, Endpoint, Matching, Place, Ticket};
use crate::matching::{Body, Message, Posting};
use crate::peer::Farewell;
use crate::unexpected::Spot;
use crate::{Action, Arrival, Context, Failure, Intent, Pattern, Rank, RequestId};

/// Names a message that a matched probe has taken. It must be passed to `receive_claimed` or `unclaim`, once.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimId(pub(super) usize);

impl Endpoint {
    /// Posts a receive or a probe.
    pub fn receive(&mut self, request: RequestId, pattern: Pattern, intent: Intent) -> Ticket {
        match self.search(&pattern) {
            Err(failure) => {
                if pattern.source.is_none() && matches!(failure, Failure::PeerLost(..) | Failure::NoLane(..))
                {
                    self.actions.push(Action::TookNotice(request, pattern.subject.context));
                }
                self.actions.fail(request, failure);
            }
            Ok(Some((_, arrival))) if intent == Intent::Probe => {
                self.actions.push(Action::Received(request, arrival));
            }
            Ok(Some((spot, _))) => {
                let message = self.unexpected.remove(spot);
                if let Spot::Queued(index) = spot {
                    self.journal.note(Matching::Taken(index, request));
                }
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
        let link = self.peers[pattern.source? as usize].active()?;
        let is_plain = !self.closing
            && link.farewell == Farewell::None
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
        let Claim { message, failure, .. } = self.claimed.remove(claim.0);
        match (failure, into) {
            (None, Some((request, capacity_bytes))) => {
                self.strike_off(&message);
                self.pair(request, Intent::Receive(capacity_bytes), message);
            }
            (None, None) => {
                self.strike_off(&message);
                self.discard(&message);
            }
            (Some(failure), Some((request, _))) => self.actions.fail(request, failure),
            (Some(_), None) => {}
        }
    }

    /// Gives a claimed message to the next request that it fits, as if it had never been claimed.
    pub fn unclaim(&mut self, claim: ClaimId) {
        let Claim { message, failure: None, is_revoked } = self.claimed.remove(claim.0) else { return };
        self.strike_off(&message);
        match message.send() {
            Some(send) if is_revoked => self.confirm_revoked(message.arrival.source, send),
            _ => self.arrive_again(message),
        }
    }

    /// The same for the message of a receive that was dropped, and that has not failed. One
    /// [`Action::PassOn`] follows, now or later, and until then the receive's buffer must stay.
    pub fn pass_on(&mut self, dropped: RequestId, arrival: Arrival) {
        self.arrive_again(Message { arrival, body: Body::AtReceive(dropped), cost_bytes: 0 });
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

    /// Fails the waiting receives and probes that are doomed, among those of one source and perhaps one context.
    pub(super) fn fail_postings(
        &mut self,
        source: Option<Rank>,
        context: Option<Context>,
        is_doomed: impl Fn(&Endpoint, &Pattern) -> bool,
        failure: &Failure,
    ) {
        let mut receives: Vec<_> = self.receives.of_source(source, context).collect();
        let mut probes: Vec<_> = self.probes.of_source(source, context).collect();
        receives.retain(|(_, pattern)| is_doomed(self, pattern));
        probes.retain(|(_, pattern)| is_doomed(self, pattern));
        self.fail_listed(receives, probes, failure);
    }

    pub(super) fn fail_all_postings(&mut self, failure: &Failure) {
        let [receives, probes] = [&self.receives, &self.probes]
            .map(|posted| posted.iter().map(|(index, posting)| (index, posting.pattern)).collect());
        self.fail_listed(receives, probes, failure);
    }

    /// Fails those with exactly this pattern, if no message can come for them.
    pub(super) fn fail_if_hopeless(&mut self, pattern: &Pattern) {
        let Some(failure) = self.why_hopeless(pattern) else { return };
        while let Some(index) = self.receives.first(pattern) {
            self.fail_listed(vec![(index, *pattern)], Vec::new(), &failure);
        }
        while let Some(index) = self.probes.first(pattern) {
            self.fail_listed(Vec::new(), vec![(index, *pattern)], &failure);
        }
    }

    fn fail_listed(
        &mut self,
        receives: Vec<(usize, Pattern)>,
        probes: Vec<(usize, Pattern)>,
        failure: &Failure,
    ) {
        for (index, _) in receives {
            let request = self.take_receive(index).request;
            self.actions.fail(request, failure.clone());
        }
        for (index, _) in probes {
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
        let class = pattern.subject.context.class();
        let seeks = &mut self.seeks[class as usize];
        if !seeks.is_idle() {
            let posted = |pattern: &Pattern| self.receives.has(pattern) || self.probes.has(pattern);
            seeks.forget(pattern, posted, &mut self.actions);
            seeks.count_upkeep(self.receives.len() + self.probes.len(), class, &mut self.actions);
        }
    }

    /// The oldest unexpected message that fits, or why none will come. If one may, its sender is connected.
    fn search(&mut self, pattern: &Pattern) -> Result<Option<(Spot, Arrival)>, Failure> {
        if self.closing {
            return Err(Failure::Closed);
        }
        if pattern.source.is_none()
            && let Some(notice) = self.take_notice(pattern)
        {
            return Err(notice);
        }
        if let Some(found) = self.next_for(pattern) {
            return Ok(Some(found));
        }
        if let Some(failure) = self.why_hopeless(pattern) {
            return Err(failure);
        }
        match pattern.source {
            Some(peer) => self.connect(peer),
            None => self.watch_group(pattern.subject.context),
        }
        Ok(None)
    }

    /// The oldest bad news for a receive from any source. A worker's last result comes before the news of its death.
    fn take_notice(&mut self, pattern: &Pattern) -> Option<Failure> {
        let mut index = 0;
        while let Some(rank) = self.groups.subject_of_notice(pattern.subject.context, index) {
            if self.next_for(&Pattern { source: Some(rank), ..*pattern }).is_none() {
                return self.groups.take_notice(pattern.subject.context, index);
            }
            index += 1;
        }
        None
    }
}
