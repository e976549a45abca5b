//! The receives and probes that wait for a message. Blocked senders are told of each as it comes and goes.

use super::key::Key;
use super::posted::{Intent, Posted, Posting};
use super::seek::Seeks;
use crate::action::SinkExt;
use crate::class::PerClass;
use crate::peers::Peers;
use crate::{Action, Arrival, Class, Context, Failure, Pattern, Rank, RequestId, Sink};

pub(super) struct Requests {
    /// The requests that take their message, claims among them.
    receives: Posted,
    probes: Posted,
    seeks: PerClass<Seeks>,
}

/// Where a request waits. Another request may get the same place once this one has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PostingId {
    Receive(u32),
    Probe(u32),
}

impl Requests {
    pub(super) fn new() -> Requests {
        Requests {
            receives: Posted::default(),
            probes: Posted::default(),
            seeks: PerClass::from_fn(Seeks::new),
        }
    }

    #[inline(always)]
    pub(super) fn post(
        &mut self,
        request: RequestId,
        key: Key,
        intent: Intent,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> PostingId {
        let seeks = &self.seeks[key.context().class()];
        if !seeks.is_idle() {
            seeks.seek(key.pattern(), peers, sink);
        }
        match intent {
            Intent::Probe => PostingId::Probe(self.probes.push(request, key, intent)),
            _ => PostingId::Receive(self.receives.push(request, key, intent)),
        }
    }

    /// The oldest receive that the message fits.
    #[inline(always)]
    pub(super) fn find_receive(&self, arrival: &Arrival) -> Option<(PostingId, &Posting)> {
        self.receives.find(arrival).map(|(index, posting)| (PostingId::Receive(index), posting))
    }

    /// Removes a request, which the caller then ends.
    #[inline(always)]
    pub(super) fn take(&mut self, id: PostingId, peers: &mut Peers, sink: &mut impl Sink) -> Posting {
        let posting = match id {
            PostingId::Receive(index) => self.receives.remove(index),
            PostingId::Probe(index) => self.probes.remove(index),
        };
        if !self.seeks[posting.key.context().class()].is_idle() {
            self.stop_seeking(posting.key.pattern(), peers, sink);
        }
        posting
    }

    pub(super) fn fail(&mut self, id: PostingId, failure: Failure, peers: &mut Peers, sink: &mut impl Sink) {
        let request = self.take(id, peers, sink).request;
        sink.fail(request, failure);
    }

    /// Whether this request still waits there.
    pub(super) fn contains(&self, id: PostingId, request: RequestId) -> bool {
        match id {
            PostingId::Receive(index) => self.receives.contains(index, request),
            PostingId::Probe(index) => self.probes.contains(index, request),
        }
    }

    /// The oldest receive with exactly this pattern, or else the oldest such probe.
    pub(super) fn first(&self, pattern: &Pattern) -> Option<PostingId> {
        let receive = self.receives.first(pattern).map(PostingId::Receive);
        receive.or_else(|| self.probes.first(pattern).map(PostingId::Probe))
    }

    /// The receives, and then the probes.
    pub(super) fn iter(&self) -> impl Iterator<Item = (PostingId, &Posting)> {
        let receives = self.receives.iter().map(|(index, posting)| (PostingId::Receive(index), posting));
        receives.chain(self.probes.iter().map(|(index, posting)| (PostingId::Probe(index), posting)))
    }

    /// The receives and then the probes that name this source, or with `None` those that take any source. With a
    /// context, it gives only those in that context, oldest first.
    pub(super) fn of_source(
        &mut self,
        source: Option<Rank>,
        context: Option<Context>,
    ) -> impl Iterator<Item = (PostingId, Pattern)> {
        let (receives, probes) =
            (self.receives.of_source(source, context), self.probes.of_source(source, context));
        let receives = receives.map(|(index, pattern)| (PostingId::Receive(index), pattern));
        receives.chain(probes.map(|(index, pattern)| (PostingId::Probe(index), pattern)))
    }

    /// Ends every probe that an unexpected message fits.
    #[inline]
    pub(super) fn answer_probes(&mut self, arrival: &Arrival, peers: &mut Peers, sink: &mut impl Sink) {
        while let Some((index, _)) = self.probes.find(arrival) {
            self.answer_probe(index, *arrival, peers, sink);
        }
    }

    /// Ends every probe that made a sender offer this message, and stops seeking for them. Otherwise the message
    /// would be offered again and again.
    pub(super) fn show_offer_to_probes(
        &mut self,
        arrival: Arrival,
        epoch: u64,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        let (source, class) = (arrival.source, arrival.envelope.context.class());
        let state = peers[source].seek_state(class);
        let known = Key::all_of(&arrival)
            .map(Key::pattern)
            .map(|pattern| state.knew(&pattern.subject, epoch).then_some(pattern));
        for pattern in known.into_iter().flatten() {
            while let Some(index) = self.probes.first(&pattern) {
                self.answer_probe(index, arrival, peers, sink);
            }
            peers[source].seek_state_mut(class).note_offered(pattern.subject, arrival.envelope);
            self.seeks[class].remove_probed(&pattern);
            self.stop_seeking(pattern, peers, sink);
        }
    }

    /// For a non-blocking probe: a held message that fits and that no receive is due, if one has been offered. If
    /// none has, the pattern is sought from now on.
    pub(super) fn probe_held(
        &mut self,
        pattern: Pattern,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Option<Arrival> {
        let seeks = &mut self.seeks[pattern.subject.context.class()];
        let found = seeks.offered(pattern, peers).find(|arrival| self.receives.find(arrival).is_none());
        if found.is_none()
            && let Some(oldest) = seeks.add_probed(pattern, peers, sink)
        {
            self.stop_seeking(oldest, peers, sink);
        }
        found
    }

    /// Tells a peer that has begun to hold messages everything that is wanted from it.
    pub(super) fn handle_held(&mut self, peer: Rank, class: Class, peers: &mut Peers, sink: &mut impl Sink) {
        if !self.seeks[class].handle_held(peer, peers) {
            return;
        }
        let mut wanted: Vec<Pattern> = self.seeks[class].probed().collect();
        for source in [Some(peer), None] {
            wanted.extend(self.of_source(source, None).map(|(_, pattern)| pattern));
        }
        for pattern in wanted {
            if pattern.admits(peer) && pattern.subject.context.class() == class {
                self.seeks[class].seek(Pattern { source: Some(peer), ..pattern }, peers, sink);
            }
        }
    }

    pub(super) fn handle_drained(&mut self, peer: Rank, class: Class, peers: &mut Peers) {
        self.seeks[class].handle_drained(peer, peers);
    }

    /// Seeks nothing more from the peer.
    pub(super) fn forget_sender(&mut self, peer: Rank, peers: &mut Peers) {
        self.seeks.iter_mut().for_each(|seeks| seeks.remove(peer, peers));
    }

    /// The peers that hold messages of this class now.
    pub(super) fn blocked_senders(&self, class: Class, peers: &Peers) -> impl Iterator<Item = Rank> {
        self.seeks[class].blocked_senders(peers)
    }

    #[inline(never)]
    fn answer_probe(&mut self, index: u32, arrival: Arrival, peers: &mut Peers, sink: &mut impl Sink) {
        let request = self.take(PostingId::Probe(index), peers, sink).request;
        sink.push(Action::Received(request, arrival));
    }

    #[inline(never)]
    fn stop_seeking(&mut self, pattern: Pattern, peers: &mut Peers, sink: &mut impl Sink) {
        let is_posted = |pattern: &Pattern| self.first(pattern).is_some();
        let class = pattern.subject.context.class();
        self.seeks[class].forget(pattern, is_posted, peers, sink);
        self.seeks[class].count_upkeep(self.receives.len() + self.probes.len(), peers, sink);
    }
}
