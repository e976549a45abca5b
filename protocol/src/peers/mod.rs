//! The peer table: one entry for each rank of the job, found by index.

mod backlog;
mod coverage;
mod credit;
mod incoming;
mod outgoing;
mod peer;
mod sender;

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

#[cfg(test)]
pub(crate) use self::backlog::MAX_SOUGHT;
pub(crate) use self::credit::price;
pub use self::credit::{Advice, ENTRY_BYTES};
pub(crate) use self::incoming::end_turn;
pub(crate) use self::peer::{CloseProgress, Peer};
pub(crate) use self::sender::PendingSend;
use crate::{Action, Failure, Rank, Sink};

/// How this rank stands with another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contact {
    /// They have no lane, and the other is not known to be gone. A rank is always this to itself.
    None,
    /// The lane is being opened.
    Dialing,
    /// The lane is open.
    Open,
    /// The other rank has gone, and requests fail with this.
    Gone(Failure),
}

/// A peer is *linked* while a lane to it is open or being opened.
///
/// Indexing the table gives the [`Peer`] of this rank itself, or of a rank that has ever been linked, such as the
/// source of any message. It panics for other ranks.
pub(crate) struct Peers {
    own_rank: Rank,
    entries: Vec<Entry>,
    /// The linked ranks, so that visiting them takes no scan of a large job.
    linked: BTreeSet<Rank>,
    whereabouts: Option<Box<dyn Fn(Rank) -> String + Send>>,
}

/// Small, because there is one for every rank of the job.
#[derive(Default)]
struct Entry {
    /// Made at the first contact. It outlives the lane, as the peer's unexpected messages do.
    peer: Option<Box<Peer>>,
    exit: Option<Exit>,
}

/// How a rank went away.
#[derive(Clone)]
pub(crate) enum Exit {
    Closed,
    /// Our dial failed for this reason. The rank may still be running, so no other rank is told.
    Unreachable(Arc<str>),
    Lost(Arc<str>),
}

impl Peers {
    pub(crate) fn new(own_rank: Rank, size: u32) -> Peers {
        let mut entries: Vec<Entry> = (0..size).map(|_| Entry::default()).collect();
        entries[own_rank as usize].peer = Some(Box::new(Peer::new(own_rank)));
        Peers { own_rank, entries, linked: BTreeSet::new(), whereabouts: None }
    }

    #[inline]
    pub(crate) fn own_rank(&self) -> Rank {
        self.own_rank
    }

    /// How many ranks the job has.
    pub(crate) fn size(&self) -> u32 {
        self.entries.len() as u32
    }

    /// The peer, if it has ever been linked.
    #[inline(always)]
    pub(crate) fn get(&self, rank: Rank) -> Option<&Peer> {
        self.entries[rank as usize].peer.as_deref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, rank: Rank) -> Option<&mut Peer> {
        self.entries[rank as usize].peer.as_deref_mut()
    }

    /// The peer, if it is linked now.
    #[inline(always)]
    pub(crate) fn linked(&self, rank: Rank) -> Option<&Peer> {
        self.get(rank).filter(|peer| peer.is_linked())
    }

    #[inline(always)]
    pub(crate) fn linked_mut(&mut self, rank: Rank) -> Option<&mut Peer> {
        self.get_mut(rank).filter(|peer| peer.is_linked())
    }

    pub(crate) fn all_linked(&self) -> impl Iterator<Item = &Peer> {
        self.linked.iter().map(|&rank| &self[rank])
    }

    pub(crate) fn for_each_linked(&mut self, mut visit: impl FnMut(&mut Peer)) {
        for &rank in &self.linked {
            visit(self.entries[rank as usize].peer.as_mut().expect("a linked rank has a peer"));
        }
    }

    /// A copy of the list of linked ranks, for a loop that may change it.
    pub(crate) fn linked_ranks(&self) -> Vec<Rank> {
        self.linked.iter().copied().collect()
    }

    /// Starts opening a lane to another rank, unless it is linked or gone.
    pub(crate) fn connect(&mut self, rank: Rank, sink: &mut impl Sink) {
        if rank != self.own_rank && self.is_idle(rank) {
            self.link(rank);
            sink.push(Action::Connect(rank));
        }
    }

    /// The entry of another rank that takes new sends, which is dialled if need be. Otherwise, why it takes none.
    #[inline(always)]
    pub(crate) fn destination(&mut self, rank: Rank, sink: &mut impl Sink) -> Result<&mut Peer, Failure> {
        if !self.get(rank).is_some_and(Peer::is_staying) {
            self.connect_unless_leaving(rank, sink)?;
        }
        Ok(&mut self[rank])
    }

    #[cold]
    fn connect_unless_leaving(&mut self, rank: Rank, sink: &mut impl Sink) -> Result<(), Failure> {
        if self.has_reached(rank, CloseProgress::Closing) {
            return Err(self.exit(rank).unwrap_or(&Exit::Closed).failure(rank));
        }
        self.connect(rank, sink);
        Ok(())
    }

    /// Counts a rank as linked. If it was not, its lane is now being opened.
    pub(crate) fn link(&mut self, rank: Rank) -> &mut Peer {
        let peer = self.entries[rank as usize].peer.get_or_insert_with(|| Box::new(Peer::new(rank)));
        if self.linked.insert(rank) {
            peer.begin_link();
        }
        peer
    }

    /// Counts a rank as no longer linked, and returns whether it was. With no exit, it may be dialled again.
    pub(crate) fn unlink(&mut self, rank: Rank, exit: Option<Exit>) -> bool {
        let entry = &mut self.entries[rank as usize];
        entry.exit = exit;
        entry.peer.iter_mut().for_each(|peer| peer.end_link());
        self.linked.remove(&rank)
    }

    #[inline]
    pub(crate) fn exit(&self, rank: Rank) -> Option<&Exit> {
        self.entries[rank as usize].exit.as_ref()
    }

    /// Whether the rank is neither linked nor gone.
    pub(crate) fn is_idle(&self, rank: Rank) -> bool {
        self.linked(rank).is_none() && self.exit(rank).is_none()
    }

    pub(crate) fn is_dialing(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(Peer::is_dialing)
    }

    pub(crate) fn is_open(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(Peer::is_open)
    }

    /// Whether the rank has come at least this far in closing, or is gone.
    pub(crate) fn has_reached(&self, rank: Rank, progress: CloseProgress) -> bool {
        self.get(rank).is_some_and(|peer| peer.close_progress() >= progress) || self.exit(rank).is_some()
    }

    pub(crate) fn contact(&self, rank: Rank) -> Contact {
        match (self.exit(rank), self.linked(rank)) {
            (Some(exit), _) => Contact::Gone(exit.failure(rank)),
            (None, Some(peer)) if peer.is_dialing() => Contact::Dialing,
            (None, Some(_)) => Contact::Open,
            (None, None) => Contact::None,
        }
    }

    /// The failure for what was on its way over a lane that has been dropped.
    pub(crate) fn failure_of(&self, rank: Rank) -> Failure {
        self.exit(rank).map_or(Failure::Closed, |exit| exit.failure(rank))
    }

    pub(crate) fn set_whereabouts(&mut self, whereabouts: Box<dyn Fn(Rank) -> String + Send>) {
        self.whereabouts = Some(whereabouts);
    }

    /// Adds where the rank runs to the reason for its exit, if that is known.
    pub(crate) fn add_whereabouts(&self, rank: Rank, exit: &mut Exit) {
        if let (Exit::Lost(reason) | Exit::Unreachable(reason), Some(whereabouts)) = (exit, &self.whereabouts)
        {
            *reason = format!("{reason} ({})", whereabouts(rank)).into();
        }
    }
}

impl Index<Rank> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, rank: Rank) -> &Peer {
        self.get(rank).expect("the rank has been in contact")
    }
}

impl IndexMut<Rank> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, rank: Rank) -> &mut Peer {
        self.get_mut(rank).expect("the rank has been in contact")
    }
}

impl Exit {
    pub(crate) fn failure(&self, rank: Rank) -> Failure {
        match self {
            Exit::Closed => Failure::PeerClosed(rank),
            Exit::Unreachable(reason) | Exit::Lost(reason) => Failure::PeerLost(rank, reason.clone()),
        }
    }
}
