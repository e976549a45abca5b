//! Posting and withdrawing receives and probes.

use super::{Claim, Endpoint, Place, Ticket};
use crate::Matching;
use crate::action::SinkExt;
use crate::matching::{Body, Message, Posting};
use crate::unexpected::Spot;
use crate::{Action, Arrival, Context, Failure, Intent, Pattern, Rank, RequestId, Sink};

/// Names a message that a matched probe has taken. It must be passed to `receive_claimed` or `unclaim`, once.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimId(pub(super) usize);

impl Endpoint {
    /// Posts a receive or a probe.
    pub fn receive(
        &mut self,
        request: RequestId,
        pattern: Pattern,
        intent: Intent,
        sink: &mut impl Sink,
    ) -> Ticket {
        match self.search(&pattern, sink) {
            Err(failure) => {
                if pattern.source.is_none() && matches!(failure, Failure::PeerLost(..) | Failure::NoLane(..))
                {
                    sink.push(Action::TookNotice(request, pattern.subject.context));
                }
                sink.fail(request, failure);
            }
            Ok(Some((_, arrival))) if intent == Intent::Probe => {
                sink.push(Action::Received(request, arrival));
            }
            Ok(Some((spot, _))) => {
                let message = self.unexpected.remove(spot);
                if let Spot::Queued(index) = spot {
                    sink.push(Action::Matching(Matching::Taken(index, request)));
                }
                self.strike_off(&message);
                self.pair(request, intent, message, sink);
            }
            Ok(None) => {
                self.seeks[pattern.subject.context.class() as usize].seek(pattern, sink);
                return Ticket(match intent {
                    Intent::Probe => Place::Probe(self.probes.push(request, pattern, intent)),
                    _ => Place::Receive(self.receives.push(request, pattern, intent)),
                });
            }
        }
        Ticket::default()
    }

    /// The message that a receive with this pattern would take now, if one is known.
    pub fn try_probe(&mut self, pattern: Pattern, sink: &mut impl Sink) -> Result<Option<Arrival>, Failure> {
        if let Some((_, arrival)) = self.search(&pattern, sink)? {
            return Ok(Some(arrival));
        }
        let seeks = &mut self.seeks[pattern.subject.context.class() as usize];
        let sighting = seeks.sighting(pattern, |arrival| self.receives.find(arrival).is_none());
        if sighting.is_none()
            && let Some(oldest) = seeks.scout(pattern, sink)
        {
            self.stop_seeking(oldest, sink);
        }
        Ok(sighting)
    }

    /// Receives a claimed message into a request's buffer of so many bytes, or else discards it.
    pub fn receive_claimed(&mut self, claim: ClaimId, into: Option<(RequestId, u64)>, sink: &mut impl Sink) {
        let Claim { message, failure, .. } = self.claimed.remove(claim.0);
        match (failure, into) {
            (None, Some((request, capacity_bytes))) => {
                self.strike_off(&message);
                self.pair(request, Intent::Receive(capacity_bytes), message, sink);
            }
            (None, None) => {
                self.strike_off(&message);
                self.discard(&message, sink);
            }
            (Some(failure), Some((request, _))) => sink.fail(request, failure),
            (Some(_), None) => {}
        }
    }

    /// Gives a claimed message to the next request that it fits, as if it had never been claimed.
    pub fn unclaim(&mut self, claim: ClaimId, sink: &mut impl Sink) {
        let Claim { message, failure: None, is_revoked } = self.claimed.remove(claim.0) else { return };
        self.strike_off(&message);
        match message.send() {
            Some(send) if is_revoked => self.confirm_revoked(message.arrival.source, send, sink),
            _ => self.arrive_again(message, sink),
        }
    }

    /// The same for the message of a receive that was dropped, and that has not failed. One
    /// [`Action::PassOn`] follows, now or later, and until then the receive's buffer must stay.
    pub fn pass_on(&mut self, dropped: RequestId, arrival: Arrival, sink: &mut impl Sink) {
        self.arrive_again(Message { arrival, body: Body::AtReceive(dropped), cost_bytes: 0 }, sink);
    }

    /// Cancels a receive or probe that is still unmatched. Sends are left alone.
    pub fn withdraw(&mut self, request: RequestId, ticket: Ticket, sink: &mut impl Sink) {
        match ticket.0 {
            Place::Receive(index) if self.receives.holds(index, request) => self.take_receive(index, sink),
            Place::Probe(index) if self.probes.holds(index, request) => self.take_probe(index, sink),
            _ => return,
        };
        sink.fail(request, Failure::Cancelled);
    }

    /// Fails the waiting receives and probes that are doomed, among those of one source and perhaps one context.
    pub(super) fn fail_postings(
        &mut self,
        source: Option<Rank>,
        context: Option<Context>,
        is_doomed: impl Fn(&Endpoint, &Pattern) -> bool,
        failure: &Failure,
        sink: &mut impl Sink,
    ) {
        let mut receives: Vec<_> = self.receives.of_source(source, context).collect();
        let mut probes: Vec<_> = self.probes.of_source(source, context).collect();
        receives.retain(|(_, pattern)| is_doomed(self, pattern));
        probes.retain(|(_, pattern)| is_doomed(self, pattern));
        self.fail_listed(receives, probes, failure, sink);
    }

    pub(super) fn fail_all_postings(&mut self, failure: &Failure, sink: &mut impl Sink) {
        let [receives, probes] = [&self.receives, &self.probes]
            .map(|posted| posted.iter().map(|(index, posting)| (index, posting.pattern)).collect());
        self.fail_listed(receives, probes, failure, sink);
    }

    /// Fails those with exactly this pattern, if no message can come for them.
    pub(super) fn fail_if_hopeless(&mut self, pattern: &Pattern, sink: &mut impl Sink) {
        let Some(failure) = self.why_hopeless(pattern) else { return };
        while let Some(index) = self.receives.first(pattern) {
            self.fail_listed(vec![(index, *pattern)], Vec::new(), &failure, sink);
        }
        while let Some(index) = self.probes.first(pattern) {
            self.fail_listed(Vec::new(), vec![(index, *pattern)], &failure, sink);
        }
    }

    fn fail_listed(
        &mut self,
        receives: Vec<(usize, Pattern)>,
        probes: Vec<(usize, Pattern)>,
        failure: &Failure,
        sink: &mut impl Sink,
    ) {
        for (index, _) in receives {
            let request = self.take_receive(index, sink).request;
            sink.fail(request, failure.clone());
        }
        for (index, _) in probes {
            let request = self.take_probe(index, sink).request;
            sink.fail(request, failure.clone());
        }
    }

    #[inline(always)]
    pub(super) fn take_receive(&mut self, index: usize, sink: &mut impl Sink) -> Posting {
        let posting = self.receives.remove(index);
        self.stop_seeking(posting.pattern, sink);
        posting
    }

    pub(super) fn take_probe(&mut self, index: usize, sink: &mut impl Sink) -> Posting {
        let posting = self.probes.remove(index);
        self.stop_seeking(posting.pattern, sink);
        posting
    }

    #[inline(always)]
    pub(super) fn stop_seeking(&mut self, pattern: Pattern, sink: &mut impl Sink) {
        let class = pattern.subject.context.class();
        let seeks = &mut self.seeks[class as usize];
        if !seeks.is_idle() {
            let posted = |pattern: &Pattern| self.receives.has(pattern) || self.probes.has(pattern);
            seeks.forget(pattern, posted, sink);
            seeks.count_upkeep(self.receives.len() + self.probes.len(), class, sink);
        }
    }

    /// The oldest unexpected message that fits, or why none will come. If one may, its sender is connected.
    fn search(
        &mut self,
        pattern: &Pattern,
        sink: &mut impl Sink,
    ) -> Result<Option<(Spot, Arrival)>, Failure> {
        if self.closing {
            return Err(Failure::Closed);
        }
        if pattern.source.is_none()
            && let Some(notice) = self.take_notice(pattern, sink)
        {
            return Err(notice);
        }
        if let Some(found) = self.next_for(pattern, sink) {
            return Ok(Some(found));
        }
        if let Some(failure) = self.why_hopeless(pattern) {
            return Err(failure);
        }
        match pattern.source {
            Some(peer) => self.connect(peer, sink),
            None => self.watch_group(pattern.subject.context, sink),
        }
        Ok(None)
    }

    /// The oldest bad news for a receive from any source. A worker's last result comes before the news of its death.
    fn take_notice(&mut self, pattern: &Pattern, sink: &mut impl Sink) -> Option<Failure> {
        let mut index = 0;
        while let Some(rank) = self.groups.subject_of_notice(pattern.subject.context, index) {
            if self.next_for(&Pattern { source: Some(rank), ..*pattern }, sink).is_none() {
                return self.groups.take_notice(pattern.subject.context, index);
            }
            index += 1;
        }
        None
    }
}
