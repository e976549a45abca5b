//! What a rank knows of the ranks that have left, and whom it has asked about those that it cannot explain.
//! [`endpoint::ring`](crate::endpoint::ring) has the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rangemap::RangeInclusiveSet;

use crate::{Map, Rank};

pub(crate) struct Watch {
    /// The next rank that is not known to be out of the ring, or this rank if there is none.
    pub(crate) target: Rank,
    pub(crate) handover: Handover,
    lost: Vec<Rank>,
    /// The ranks that are known to have called close.
    closed: RangeInclusiveSet<Rank>,
    /// Counts the changes to that.
    revision: u64,
    /// The ranks that have refused a dial and have no verdict yet, each with the reason in case they are lost.
    unexplained: BTreeMap<Rank, Arc<str>>,
    /// By the rank asked, oldest first.
    inquiries: Map<Rank, VecDeque<Inquiry>>,
}

/// How far this rank has come in leaving the ring.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Handover {
    NotBegun,
    Begun,
    /// All ranks between this one and that are out of the ring too.
    Done(Rank),
}

/// One `Inquire` that has had no answer.
pub(crate) struct Inquiry {
    /// The unexplained ranks that it is about. With this rank itself among them, it is the handover.
    pub(crate) ranks: Vec<Rank>,
    pub(crate) side: Side,
    /// The revision of the closes that were sent with it.
    revision: u64,
}

/// Where in the ring the rank that is asked lies, from those that it is asked about.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    After,
    Before,
}

impl Watch {
    pub(crate) fn new(rank: Rank, size: u32) -> Watch {
        Watch {
            target: (rank + 1) % size,
            handover: Handover::NotBegun,
            lost: Vec::new(),
            closed: RangeInclusiveSet::new(),
            revision: 0,
            unexplained: BTreeMap::new(),
            inquiries: Map::default(),
        }
    }

    pub(crate) fn is_handed_over(&self) -> bool {
        matches!(self.handover, Handover::Done(_))
    }

    pub(crate) fn lost(&self) -> &[Rank] {
        &self.lost
    }

    pub(crate) fn note_lost(&mut self, rank: Rank) {
        self.lost.push(rank);
    }

    pub(crate) fn closed(&self) -> impl Iterator<Item = &RangeInclusive<Rank>> {
        self.closed.iter()
    }

    pub(crate) fn have_closed(&self, ranks: RangeInclusive<Rank>) -> bool {
        self.closed.get(ranks.start()).is_some_and(|known| known.end() >= ranks.end())
    }

    pub(crate) fn note_closed(&mut self, ranks: RangeInclusive<Rank>) {
        self.revision += u64::from(!self.have_closed(ranks.clone()));
        self.closed.insert(ranks);
    }

    pub(crate) fn is_unexplained(&self, rank: Rank) -> bool {
        self.unexplained.contains_key(&rank)
    }

    pub(crate) fn unexplained_among(&self, ranks: RangeInclusive<Rank>) -> Vec<Rank> {
        self.unexplained.range(ranks).map(|(&rank, _)| rank).collect()
    }

    pub(crate) fn note_unexplained(&mut self, rank: Rank, reason: Arc<str>) {
        self.unexplained.insert(rank, reason);
    }

    /// Ends the doubt about a rank, and gives the reason if there was any.
    pub(crate) fn explain(&mut self, rank: Rank) -> Option<Arc<str>> {
        self.unexplained.remove(&rank)
    }

    pub(crate) fn begin_inquiry(&mut self, asked: Rank, ranks: Vec<Rank>, side: Side) {
        self.inquiries.entry(asked).or_default().push_back(Inquiry { ranks, side, revision: self.revision });
    }

    /// The oldest inquiry of a rank, which has answered it.
    pub(crate) fn end_inquiry(&mut self, asked: Rank) -> Option<Inquiry> {
        self.inquiries.get_mut(&asked)?.pop_front()
    }

    /// The ranks that one was asked about, which will not answer.
    pub(crate) fn withdraw_inquiries(&mut self, asked: Rank) -> Vec<Rank> {
        self.inquiries.remove(&asked).into_iter().flatten().flat_map(|inquiry| inquiry.ranks).collect()
    }

    /// Whether the rank that was asked has been told all the closes that this one knows of.
    pub(crate) fn is_current(&self, inquiry: &Inquiry) -> bool {
        inquiry.revision == self.revision
    }
}
