//! The engine's one entry for each rank that it has been in contact with.

use ringway_protocol::Rank;

use crate::lane::Lane;
use crate::stats::Traffic;

pub(crate) struct Peers {
    /// By rank.
    entries: Box<[Option<Box<Peer>>]>,
    /// The sum of the entries' `chunked_transfers`.
    chunked_transfers: usize,
}

#[derive(Default)]
struct Peer {
    /// The sending half of its lane, while that is open.
    lane: Option<Lane>,
    traffic: Traffic,
    /// The requests whose payloads progress threads are moving to or from it.
    chunked_transfers: usize,
}

impl Peers {
    pub(crate) fn new(size: u32) -> Peers {
        Peers { entries: (0..size).map(|_| None).collect(), chunked_transfers: 0 }
    }

    #[inline]
    pub(crate) fn lane(&self, rank: Rank) -> Option<&Lane> {
        self.get(rank)?.lane.as_ref()
    }

    #[inline]
    pub(crate) fn lane_mut(&mut self, rank: Rank) -> Option<&mut Lane> {
        self.entries.get_mut(rank as usize)?.as_mut()?.lane.as_mut()
    }

    #[inline(always)]
    pub(crate) fn lane_and_traffic(&mut self, rank: Rank) -> Option<(&mut Lane, &mut Traffic)> {
        let Peer { lane, traffic, .. } = &mut **self.entries.get_mut(rank as usize)?.as_mut()?;
        Some((lane.as_mut()?, traffic))
    }

    /// Opens or ends a rank's lane, and gives the one that it had.
    pub(crate) fn replace_lane(&mut self, rank: Rank, lane: Option<Lane>) -> Option<Lane> {
        std::mem::replace(&mut self.entry(rank).lane, lane)
    }

    pub(crate) fn traffic(&self, rank: Rank) -> Option<&Traffic> {
        Some(&self.get(rank)?.traffic)
    }

    #[inline]
    pub(crate) fn traffic_mut(&mut self, rank: Rank) -> &mut Traffic {
        &mut self.entry(rank).traffic
    }

    /// The ranks that have an entry.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = Rank> {
        (0..).zip(&self.entries).filter_map(|(rank, entry)| entry.as_ref().and(Some(rank)))
    }

    pub(crate) fn begin_chunked_transfer(&mut self, rank: Rank) {
        self.entry(rank).chunked_transfers += 1;
        self.chunked_transfers += 1;
    }

    pub(crate) fn end_chunked_transfer(&mut self, rank: Rank) {
        self.entry(rank).chunked_transfers -= 1;
        self.chunked_transfers -= 1;
    }

    /// Whether progress threads are moving a payload to or from this rank, or with `None`, any.
    #[inline]
    pub(crate) fn has_chunked_transfer(&self, rank: Option<Rank>) -> bool {
        self.chunked_transfers > 0
            && rank.is_none_or(|rank| self.get(rank).is_some_and(|peer| peer.chunked_transfers > 0))
    }

    #[inline]
    fn get(&self, rank: Rank) -> Option<&Peer> {
        self.entries.get(rank as usize)?.as_deref()
    }

    #[inline]
    fn entry(&mut self, rank: Rank) -> &mut Peer {
        #[cold]
        fn blank() -> Box<Peer> {
            Box::default()
        }
        self.entries[rank as usize].get_or_insert_with(blank)
    }
}
