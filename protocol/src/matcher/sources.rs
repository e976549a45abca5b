//! Whether the ranks that a request waits for can still send to it. If they can, they need a lane. If they have closed
//! or are lost, the request is unsatisfiable and fails.

use super::groups::Groups;
use super::requests::Requests;
use crate::action::SinkExt;
use crate::peers::{CloseProgress, Peers};
use crate::{Action, Context, Failure, Pattern, Rank, Sink};

/// The posted requests with the members of their communicators, borrowed from the matcher for one call.
pub(crate) struct Sources<'a> {
    requests: &'a mut Requests,
    groups: &'a mut Groups,
}

impl<'a> Sources<'a> {
    #[inline]
    pub(super) fn new(requests: &'a mut Requests, groups: &'a mut Groups) -> Sources<'a> {
        Sources { requests, groups }
    }

    /// Opens the lane that a request with this pattern needs, or says why no message can come for it.
    #[inline(never)]
    pub(super) fn reach(
        &mut self,
        pattern: Pattern,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Result<(), Failure> {
        if let Some(failure) = self.why_unsatisfiable(&pattern, peers) {
            return Err(failure);
        }
        match pattern.source {
            Some(peer) => peers.connect(peer, sink),
            None => self.groups.watch(pattern.subject.context, peers, sink),
        }
        Ok(())
    }

    /// A rank has begun to close, or has gone without doing so. Each rank is counted once.
    pub(crate) fn count_exit(&mut self, rank: Rank) {
        self.groups.count_exit(rank);
    }

    /// Fails every request that names this source.
    pub(crate) fn fail_all_from(
        &mut self,
        peer: Rank,
        failure: &Failure,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        for (id, _) in self.requests.of_source(Some(peer), None).collect::<Vec<_>>() {
            self.requests.fail(id, failure.clone(), peers, sink);
        }
    }

    /// Fails the requests for which a closing peer has no message left.
    pub(crate) fn fail_unsatisfiable_from(&mut self, peer: Rank, peers: &mut Peers, sink: &mut impl Sink) {
        self.fail_unsatisfiable(Some(peer), None, peers, sink);
        self.review_groups(peers, sink);
    }

    /// Fails the requests with exactly this pattern, if no message can come for them.
    pub(super) fn fail_if_unsatisfiable(
        &mut self,
        pattern: &Pattern,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        let Some(failure) = self.why_unsatisfiable(pattern, peers) else { return };
        while let Some(id) = self.requests.first(pattern) {
            self.requests.fail(id, failure.clone(), peers, sink);
        }
    }

    /// Fails the requests from any source that no rank is left to satisfy, and watches a member for the others.
    pub(crate) fn review_groups(&mut self, peers: &mut Peers, sink: &mut impl Sink) {
        self.groups.renew_watches(peers, sink);
        for context in self.groups.deserted() {
            self.fail_unsatisfiable(None, Some(context), peers, sink);
        }
    }

    /// Gives bad news of a rank to every communicator that it is a member of.
    pub(crate) fn notify_groups(
        &mut self,
        rank: Rank,
        failure: &Failure,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        for context in self.groups.containing(rank) {
            self.notify_group(context, failure.clone(), peers, sink);
        }
    }

    /// Fails one request from any source in a context with bad news of a member: the oldest, or else the next.
    pub(crate) fn notify_group(
        &mut self,
        context: Context,
        failure: Failure,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        let (Failure::PeerLost(rank, _) | Failure::NoLane(rank, _)) = failure else { return };
        let Some((id, _)) = self.requests.of_source(None, Some(context)).next() else {
            return self.groups.push_notice(context, rank, failure);
        };
        let request = self.requests.take(id, peers, sink).request;
        sink.push(Action::TookNotice(request, context));
        sink.fail(request, failure);
    }

    /// Why no more messages that fit a pattern can come, if so. A closing rank has only those that it holds.
    fn why_unsatisfiable(&self, pattern: &Pattern, peers: &Peers) -> Option<Failure> {
        let (subject, class) = (&pattern.subject, pattern.subject.context.class());
        let may_have_left_over = |peer: Rank| peers[peer].seek_state(class).may_have_left_over(subject);
        let Some(peer) = pattern.source else {
            let is_unsatisfiable = self.groups.is_deserted(subject.context)
                && !self.requests.blocked_senders(class, peers).any(may_have_left_over);
            return is_unsatisfiable.then_some(Failure::NoPeers);
        };
        if let Some(exit) = peers.exit(peer) {
            return Some(exit.failure(peer));
        }
        (peers.has_reached(peer, CloseProgress::Closing) && !may_have_left_over(peer))
            .then_some(Failure::PeerClosed(peer))
    }

    /// Fails the unsatisfiable requests among those of one source, and perhaps of one context.
    fn fail_unsatisfiable(
        &mut self,
        source: Option<Rank>,
        context: Option<Context>,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        let requests: Vec<_> = self.requests.of_source(source, context).collect();
        let judge = |(id, pattern)| Some((id, self.why_unsatisfiable(&pattern, peers)?));
        for (id, failure) in requests.into_iter().filter_map(judge).collect::<Vec<_>>() {
            self.requests.fail(id, failure, peers, sink);
        }
    }
}
