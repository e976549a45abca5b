//! Peers coming and going: opening links, and failing what depends on a rank that leaves.

use std::sync::Arc;

use super::Endpoint;
use crate::action::SinkExt;
use crate::peer::{Exit, Farewell, Standing, Voice};
use crate::watch::Handover;
use crate::{Action, Context, Failure, Frame, Pattern, Rank, Sink};

/// What to do with a control lane that a peer has opened to us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Use it, and drop any dial of our own.
    Accept,
    /// Both dialled, and ours wins.
    Crossed,
    /// That rank is gone as far as we are concerned, or we are.
    Refuse,
}

/// Why a control lane could not be opened.
#[derive(Clone, Debug)]
pub enum DialFailure {
    /// Nothing there would talk to us. The rank has exited, perhaps properly.
    Refused(Arc<str>),
    /// There was no answer within `peer_timeout`.
    TimedOut(Arc<str>),
    /// Either side lacks a resource, such as descriptors. It may work later.
    Exhausted(Arc<str>),
}

impl Endpoint {
    /// Whether both neighbours have been reached or given up on. Until then this rank must not close.
    pub fn is_introduced(&self) -> bool {
        self.neighbours().iter().all(|&neighbour| !self.is_dialing(neighbour))
    }

    /// Whether a control lane to the peer is wanted and not yet open.
    pub fn is_dialing(&self, peer: Rank) -> bool {
        matches!(&self.peers[peer as usize], Standing::Active(link) if link.voice == Voice::Dialing)
    }

    /// Decides on a control lane from a peer. Of two dials that cross, the lower rank's wins.
    pub fn admit(&self, peer: Rank) -> Admission {
        match self.peers.get(peer as usize) {
            None | Some(Standing::Gone(_)) => Admission::Refuse,
            _ if peer == self.rank || self.is_finished() || self.watch.is_unexplained(peer) => {
                Admission::Refuse
            }
            Some(Standing::Untouched) => Admission::Accept,
            _ if peer < self.rank && self.is_dialing(peer) => Admission::Accept,
            _ => Admission::Crossed,
        }
    }

    /// The control lane is open: either admitted, or dialled while [`is_dialing`](Self::is_dialing).
    pub fn handle_connected(&mut self, peer: Rank, sink: &mut impl Sink) {
        if !self.is_dialing(peer) {
            self.activate(peer);
        }
        let link = self.peers[peer as usize].active().expect("it was just made active");
        link.voice = Voice::Speaking;
        link.reach.handle_progress();
        self.watch.explain(peer);
        for frame in std::mem::take(&mut link.first_words) {
            sink.transmit(peer, frame);
        }
        for &rank in self.watch.lost() {
            sink.transmit(peer, Frame::Lost { rank });
        }
        if self.closing {
            self.say_closing(peer, sink);
            if let Handover::Done(rank) = self.watch.handover {
                sink.transmit(peer, Frame::HandedOver { rank });
            }
            self.handle_dial_ended(peer, sink);
            self.advance_farewell(peer, sink);
        } else {
            self.ledgers.iter_mut().for_each(|ledger| ledger.open(peer, sink));
        }
    }

    /// A dial has failed, or a peer's dial could not be taken.
    pub fn handle_dial_failed(&mut self, peer: Rank, failure: DialFailure, sink: &mut impl Sink) {
        match failure {
            DialFailure::Refused(_) | DialFailure::TimedOut(_) if !self.is_dialing(peer) => {}
            _ if self.watch.is_unexplained(peer) => {}
            DialFailure::Refused(reason) => self.handle_refusal(peer, reason, sink),
            // The next rank may be on the same dead host, so each further question could take as long again.
            DialFailure::TimedOut(reason) => {
                self.do_without_answer(peer, sink);
                self.watch.note_unexplained(peer, reason);
                self.conclude(peer, sink);
            }
            DialFailure::Exhausted(reason) => {
                let failure = Failure::NoLane(peer, reason);
                if self.is_dialing(peer) {
                    self.drop_link(peer, Standing::Untouched, &failure, sink);
                    self.do_without_answer(peer, sink);
                } else {
                    self.notify_groups(peer, &failure, sink);
                }
            }
        }
    }

    /// The control lane has ended, or must: a proper close if the peer had said `Closed` and all its payloads
    /// have come, else a loss.
    pub fn handle_broken(&mut self, peer: Rank, reason: &str, sink: &mut impl Sink) {
        if let Some(link) = self.peers[peer as usize].active() {
            let is_proper = link.farewell == Farewell::Closed && link.incoming.is_empty();
            let exit = if is_proper { Exit::Closed } else { Exit::Lost(reason.into()) };
            self.handle_exit(peer, exit, sink);
        }
    }

    /// The previous rank and the next.
    pub(super) fn neighbours(&self) -> [Rank; 2] {
        [self.rank.checked_sub(1).unwrap_or(self.size() - 1), (self.rank + 1) % self.size()]
    }

    pub(super) fn losses(&self) -> Vec<(Rank, Failure)> {
        let failure = |&rank: &Rank| match &self.peers[rank as usize] {
            Standing::Gone(exit) => (rank, exit.failure(rank)),
            _ => unreachable!("a lost rank stays gone"),
        };
        self.watch.lost().iter().map(failure).collect()
    }

    /// Fails all that involves the peer, but keeps the messages that it has delivered whole, as far as the
    /// [prefix rule](super::prefix) allows.
    pub(super) fn drop_link(
        &mut self,
        peer: Rank,
        standing: Standing,
        failure: &Failure,
        sink: &mut impl Sink,
    ) {
        self.end_link(peer, standing, failure, sink);
        self.handle_dial_ended(peer, sink);
    }

    fn end_link(&mut self, peer: Rank, standing: Standing, failure: &Failure, sink: &mut impl Sink) {
        let Standing::Active(link) = std::mem::replace(&mut self.peers[peer as usize], standing) else {
            return;
        };
        self.active.remove(&peer);
        self.stop_listening(peer, failure, sink);
        link.incoming.iter().for_each(|(_, arrival)| self.handle_gap(&arrival, sink));
        sink.push(Action::Disconnect(peer, failure.clone()));
        link.fail_everything(failure, sink);
        self.fail_postings(Some(peer), None, |_, _| true, failure, sink);
    }

    /// Expects no more messages from the peer.
    pub(super) fn stop_listening(&mut self, peer: Rank, failure: &Failure, sink: &mut impl Sink) {
        self.ledgers.iter_mut().for_each(|ledger| ledger.close(peer, sink));
        self.seeks.iter_mut().for_each(|seeks| seeks.remove(peer));
        self.leave_gaps(peer, failure, sink);
    }

    pub(super) fn handle_exit(&mut self, rank: Rank, mut exit: Exit, sink: &mut impl Sink) {
        if let (Exit::Lost(reason) | Exit::Unreachable(reason), Some(whereabouts)) =
            (&mut exit, &self.whereabouts)
        {
            *reason = format!("{reason} ({})", whereabouts(rank)).into();
        }
        let failure = exit.failure(rank);
        self.watch.explain(rank);
        if matches!(exit, Exit::Closed) {
            self.watch.note_closed(rank..=rank);
        }
        if !self.peers[rank as usize].has_reached(Farewell::Closing) {
            self.groups.count_exit(rank);
        }
        let is_lost = matches!(exit, Exit::Lost(_));
        self.end_link(rank, Standing::Gone(exit), &failure, sink);
        if is_lost {
            self.spread_loss(rank, sink);
        }
        self.pass_over(rank, sink);
        self.fail_deserted(sink);
        self.handle_dial_ended(rank, sink);
    }

    /// Tells every link, and the receives from any source.
    pub(super) fn spread_loss(&mut self, rank: Rank, sink: &mut impl Sink) {
        self.watch.note_lost(rank);
        for &peer in self.active.iter().filter(|&&peer| self.peers[peer as usize].is_speaking()) {
            sink.transmit(peer, Frame::Lost { rank });
        }
        self.notify_groups(rank, &self.failure_of(rank), sink);
    }

    /// Why no more messages that fit a pattern can come, if so. A closing rank has only those that it holds.
    pub(super) fn why_hopeless(&self, pattern: &Pattern) -> Option<Failure> {
        let (subject, seeks) = (&pattern.subject, &self.seeks[pattern.subject.context.class() as usize]);
        let Some(peer) = pattern.source else {
            let is_hopeless = self.groups.is_deserted(subject.context)
                && !seeks.holding().any(|peer| seeks.may_be_left_at(peer, subject));
            return is_hopeless.then_some(Failure::NoPeers);
        };
        match &self.peers[peer as usize] {
            Standing::Gone(exit) => Some(exit.failure(peer)),
            standing if standing.has_reached(Farewell::Closing) && !seeks.may_be_left_at(peer, subject) => {
                Some(Failure::PeerClosed(peer))
            }
            _ => None,
        }
    }

    /// Fails the requests for which a closing peer has no message left.
    pub(super) fn fail_hopeless(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.fail_postings(Some(peer), None, Endpoint::is_hopeless, &Failure::PeerClosed(peer), sink);
        self.fail_deserted(sink);
    }

    /// Fails the requests from any source that no rank is left to satisfy, and watches on for the others.
    pub(super) fn fail_deserted(&mut self, sink: &mut impl Sink) {
        self.groups.watched().into_iter().for_each(|context| self.watch_group(context, sink));
        for context in self.groups.deserted() {
            self.fail_postings(None, Some(context), Endpoint::is_hopeless, &Failure::NoPeers, sink);
        }
    }

    fn is_hopeless(&self, pattern: &Pattern) -> bool {
        self.why_hopeless(pattern).is_some()
    }

    /// Fails one receive from any source in a context with this news of a member: the oldest, or else the next.
    /// A request that is dropped with such news unseen gives it back here.
    pub fn notify_group(&mut self, context: Context, failure: Failure, sink: &mut impl Sink) {
        let (Failure::PeerLost(rank, _) | Failure::NoLane(rank, _)) = failure else { return };
        let receive = self.receives.of_source(None, Some(context)).next();
        let probe = self.probes.of_source(None, Some(context)).next();
        let posting = match (receive, probe) {
            (Some((index, _)), _) => self.take_receive(index, sink),
            (None, Some((index, _))) => self.take_probe(index, sink),
            (None, None) => return self.groups.push_notice(context, rank, failure),
        };
        sink.push(Action::TookNotice(posting.request, context));
        sink.fail(posting.request, failure);
    }

    fn notify_groups(&mut self, rank: Rank, failure: &Failure, sink: &mut impl Sink) {
        for context in self.groups.containing(rank) {
            self.notify_group(context, failure.clone(), sink);
        }
    }
}
