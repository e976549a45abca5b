//! Which ranks are known to have closed, and the open questions about ranks that may have.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rangemap::RangeInclusiveSet;

use crate::{Map, Rank};

#[derive(Default)]
pub(super) struct Closes {
    /// The ranks that are known to have called close.
    closed: RangeInclusiveSet<Rank>,
    /// Counts the changes to that.
    revision: u64,
    /// The ranks that have refused a dial, and may have closed or be lost. Each has the reason to give if it is lost.
    unexplained: BTreeMap<Rank, Arc<str>>,
    /// By the rank asked, oldest first.
    inquiries: Map<Rank, VecDeque<Inquiry>>,
}

/// One `Inquire` that has had no answer.
struct Inquiry {
    /// The unexplained ranks that it is about. With this rank itself among them, it is the handover.
    ranks: Vec<Rank>,
    side: Side,
    /// The revision of the closes that were sent with it.
    revision: u64,
}

/// Where in the ring the rank that is asked lies, from those that it is asked about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    After,
    Before,
}

impl Closes {
    pub(super) fn ranges(&self) -> impl Iterator<Item = &RangeInclusive<Rank>> {
        self.closed.iter()
    }

    pub(super) fn contains(&self, ranks: RangeInclusive<Rank>) -> bool {
        self.closed.get(ranks.start()).is_some_and(|known| known.end() >= ranks.end())
    }

    pub(super) fn insert(&mut self, ranks: RangeInclusive<Rank>) {
        self.revision += u64::from(!self.contains(ranks.clone()));
        self.closed.insert(ranks);
    }

    pub(super) fn is_unexplained(&self, rank: Rank) -> bool {
        self.unexplained.contains_key(&rank)
    }

    pub(super) fn unexplained_among(&self, ranks: RangeInclusive<Rank>) -> Vec<Rank> {
        self.unexplained.range(ranks).map(|(&rank, _)| rank).collect()
    }

    pub(super) fn note_unexplained(&mut self, rank: Rank, reason: Arc<str>) {
        self.unexplained.insert(rank, reason);
    }

    /// Stops counting a rank as unexplained. If it was, returns why its dial failed.
    pub(super) fn explain(&mut self, rank: Rank) -> Option<Arc<str>> {
        self.unexplained.remove(&rank)
    }

    pub(super) fn begin_inquiry(&mut self, asked: Rank, ranks: Vec<Rank>, side: Side) {
        self.inquiries.entry(asked).or_default().push_back(Inquiry { ranks, side, revision: self.revision });
    }

    /// A rank has answered its oldest inquiry. Returns the ranks and the side of that inquiry, and whether the rank
    /// was told with it all the closes that are known now.
    pub(super) fn end_inquiry(&mut self, asked: Rank) -> Option<(Vec<Rank>, Side, bool)> {
        let Inquiry { ranks, side, revision } = self.inquiries.get_mut(&asked)?.pop_front()?;
        Some((ranks, side, revision == self.revision))
    }

    /// A rank will not answer. Returns the ranks that it was asked about.
    pub(super) fn withdraw_inquiries(&mut self, asked: Rank) -> Vec<Rank> {
        self.inquiries.remove(&asked).into_iter().flatten().flat_map(|inquiry| inquiry.ranks).collect()
    }
}
