//! Peers coming and going: opening links, and the news of a loss.
//!
//! Each rank keeps a link to its next living neighbour round the ring, so every rank is watched by one.
//! Whoever witnesses a loss tells its links, and they pass it on. A rank with a link of its own to the lost
//! one ignores the news and goes by what it sees itself.

use std::sync::Arc;

use super::Endpoint;
use crate::matching::Posted;
use crate::peer::{Exit, Farewell, Standing, Voice};
use crate::{Action, Context, Failure, Frame, Pattern, Rank, Violation};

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
    /// Either side lacks a resource, such as descriptors. It may work later.
    Exhausted(Arc<str>),
}

pub(super) struct Watch {
    /// The next rank that is not known to be gone, or this rank if there is none.
    target: Rank,
    /// Had the target closed, we would have heard: nobody closes before first contact with its neighbours,
    /// and a lost rank had told us whom it watched. So a refused dial means that the target is lost.
    informed: bool,
    lost: Vec<Rank>,
}

impl Watch {
    pub(super) fn new(rank: Rank, size: u32) -> Watch {
        Watch { target: (rank + 1) % size, informed: true, lost: Vec::new() }
    }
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
            _ if peer == self.rank || self.is_finished() => Admission::Refuse,
            Some(Standing::Untouched) => Admission::Accept,
            _ if peer < self.rank && self.is_dialing(peer) => Admission::Accept,
            _ => Admission::Crossed,
        }
    }

    /// The control lane is open: either admitted, or dialled while [`is_dialing`](Self::is_dialing).
    pub fn handle_connected(&mut self, peer: Rank) {
        if !self.is_dialing(peer) {
            self.activate(peer);
        }
        let link = self.peers[peer as usize].active().expect("it was just made active");
        link.voice = Voice::Speaking;
        link.reach.handle_progress();
        for frame in std::mem::take(&mut link.first_words) {
            self.actions.transmit(peer, frame);
        }
        for &rank in &self.watch.lost {
            self.actions.transmit(peer, Frame::Lost { rank });
        }
        if self.paces_peers {
            self.actions.transmit(peer, Frame::Pace { on: true });
        }
        if self.watch.target != self.neighbours()[1] {
            self.tell_watcher();
        }
        if self.closing {
            self.actions.transmit(peer, Frame::Closing);
            self.handle_dial_ended(peer);
            self.advance_farewell(peer);
        } else {
            self.ledgers.iter_mut().for_each(|ledger| ledger.open(peer, &mut self.actions));
        }
    }

    /// A dial has failed, or a peer's dial could not be taken.
    pub fn handle_dial_failed(&mut self, peer: Rank, failure: DialFailure) {
        match failure {
            DialFailure::Refused(_) if !self.is_dialing(peer) => {}
            DialFailure::Refused(reason) if peer == self.watch.target && self.watch.informed => {
                self.handle_exit(peer, Exit::Lost(reason));
            }
            DialFailure::Refused(reason) => self.handle_exit(peer, Exit::Unwitnessed(reason)),
            DialFailure::Exhausted(reason) => {
                let failure = Failure::NoLane(peer, reason);
                if self.is_dialing(peer) {
                    self.drop_link(peer, Standing::Untouched, &failure);
                } else {
                    self.notify_groups(peer, &failure);
                }
            }
        }
    }

    /// The control lane has ended, or must: a proper close if the peer had said `Closed` and all its payloads
    /// have come, else a loss.
    pub fn handle_broken(&mut self, peer: Rank, reason: &str) {
        if let Some(link) = self.peers[peer as usize].active() {
            let is_proper = link.farewell == Farewell::Closed && link.incoming.is_empty();
            let exit = if is_proper { Exit::Closed } else { Exit::Lost(reason.into()) };
            self.handle_exit(peer, exit);
        }
    }

    /// Frames about the peer itself, and about other ranks.
    pub(super) fn handle_as_neighbour(&mut self, peer: Rank, frame: Frame) -> Result<(), Violation> {
        match frame {
            Frame::Lost { rank } | Frame::Watching { rank } if rank >= self.size() => {
                return Err(Violation("it named a rank outside the job"));
            }
            Frame::Lost { rank } if rank != self.rank => {
                let unwitnessed = matches!(
                    self.peers[rank as usize],
                    Standing::Untouched | Standing::Gone(Exit::Unwitnessed(_))
                );
                if unwitnessed || self.is_dialing(rank) {
                    self.handle_exit(rank, Exit::Lost(format!("rank {peer} reported it lost").into()));
                }
            }
            Frame::Watching { rank: target } => {
                let reason: Arc<str> = "it had exited before first contact".into();
                let size = self.size();
                for rank in (1..size).map(|step| (peer + step) % size).take_while(|&rank| rank != target) {
                    if rank != self.rank && matches!(self.peers[rank as usize], Standing::Untouched) {
                        self.handle_exit(rank, Exit::Unwitnessed(reason.clone()));
                    }
                }
            }
            Frame::Notice { call, notice } => self.handle_notice(peer, call, notice)?,
            Frame::Closing => self.handle_farewell(peer, Farewell::Closing),
            Frame::Closed => self.handle_farewell(peer, Farewell::Closed),
            _ => {}
        }
        Ok(())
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
        self.watch.lost.iter().map(failure).collect()
    }

    /// Fails all that involves the peer, but keeps the messages that it has delivered whole, as far as the
    /// [prefix rule](super::prefix) allows.
    pub(super) fn drop_link(&mut self, peer: Rank, standing: Standing, failure: &Failure) {
        let Standing::Active(link) = std::mem::replace(&mut self.peers[peer as usize], standing) else {
            return;
        };
        self.active.remove(&peer);
        self.stop_listening(peer, failure);
        link.incoming.iter().for_each(|(_, arrival)| self.handle_gap(&arrival));
        self.actions.push(Action::Disconnect(peer, failure.clone()));
        link.fail_everything(failure, &mut self.actions);
        self.fail_postings(|pattern| pattern.source == Some(peer), failure);
        self.handle_dial_ended(peer);
    }

    /// Expects no more messages from the peer.
    pub(super) fn stop_listening(&mut self, peer: Rank, failure: &Failure) {
        self.ledgers.iter_mut().for_each(|ledger| ledger.close(peer));
        self.seeks.iter_mut().for_each(|seeks| seeks.remove(peer));
        self.leave_gaps(peer, failure);
    }

    fn handle_exit(&mut self, rank: Rank, mut exit: Exit) {
        if let (Exit::Lost(reason) | Exit::Unwitnessed(reason), Some(whereabouts)) =
            (&mut exit, &self.whereabouts)
        {
            *reason = format!("{reason} ({})", whereabouts(rank)).into();
        }
        let (failure, lost) = (exit.failure(rank), matches!(exit, Exit::Lost(_)));
        let news = !self.peers[rank as usize].is_gone();
        self.drop_link(rank, Standing::Gone(exit), &failure);
        if lost {
            self.watch.lost.push(rank);
            for &peer in self.active.iter().filter(|&&peer| self.peers[peer as usize].is_speaking()) {
                self.actions.transmit(peer, Frame::Lost { rank });
            }
            self.notify_groups(rank, &failure);
        }
        for context in if news { self.groups.containing(rank) } else { Vec::new() } {
            self.groups.count_exit(context);
            if self.groups.is_deserted(context) {
                self.fail_postings(|pattern| is_open_on(pattern, context), &Failure::NoPeers);
            }
        }
        if rank == self.watch.target {
            self.watch.informed = lost;
            self.advance_watch();
        }
    }

    /// Fails one receive from any source on each of the rank's communicators: the oldest, or else the next.
    fn notify_groups(&mut self, rank: Rank, failure: &Failure) {
        let oldest = |posted: &Posted, context: Context| {
            let open = posted.iter().filter(|(_, posting)| is_open_on(&posting.pattern, context));
            open.min_by_key(|(_, posting)| posting.number).map(|(index, _)| index)
        };
        for context in self.groups.containing(rank) {
            let posting = match (oldest(&self.receives, context), oldest(&self.probes, context)) {
                (Some(index), _) => self.take_receive(index),
                (None, Some(index)) => self.take_probe(index),
                (None, None) => {
                    self.groups.push_notice(context, rank, failure.clone());
                    continue;
                }
            };
            self.actions.fail(posting.request, failure.clone());
        }
    }

    pub(super) fn advance_watch(&mut self) {
        let before = self.watch.target;
        while self.peers[self.watch.target as usize].is_gone() {
            self.watch.target = (self.watch.target + 1) % self.size();
        }
        if self.watch.target != before {
            self.tell_watcher();
        }
        if !self.closing {
            self.connect(self.watch.target);
        }
    }

    /// Lets the previous living rank take over our watch without dialling ranks that are gone.
    fn tell_watcher(&mut self) {
        if self.closing {
            // Our own close ends links to ranks that live on, and they too count as gone here.
            return;
        }
        let size = self.size();
        let mut earlier = (1..size).map(|step| (self.rank + size - step) % size);
        if let Some(watcher) = earlier.find(|&rank| !self.peers[rank as usize].is_gone())
            && self.peers[watcher as usize].is_speaking()
        {
            self.actions.transmit(watcher, Frame::Watching { rank: self.watch.target });
        }
    }
}

/// Whether the pattern takes any source in this context.
fn is_open_on(pattern: &Pattern, context: Context) -> bool {
    pattern.source.is_none() && pattern.subject.context == context
}
