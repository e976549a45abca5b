//! The ranks that this one may share memory with, and how much each pair takes.

use std::io;
use std::sync::Arc;

use ringway_protocol::Rank;
use ringway_transport::{Access, Sharing};

use super::board::{Board, OwnBoard};
use super::link::segment_bytes;
use super::ring::LINE_BYTES;

/// What the rings of one rank may take if it talks to every neighbour.
const ALL_RINGS_BYTES: usize = 12 << 20;

pub(crate) struct Neighbourhood {
    sharing: Arc<dyn Sharing>,
    /// In order, this rank included. A rank's place here is its *seat* on every board.
    ranks: Vec<Rank>,
    board: OwnBoard,
    /// TCP may not stand in for a lane that cannot be made.
    is_required: bool,
    sizes: Sizes,
}

/// The lengths at which a shared lane changes its ways.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// Rings are shorter on a host with many ranks, or under a low limit on the size of files.
    pub(crate) shortest_ring_bytes: usize,
    pub(crate) longest_ring_bytes: usize,
    /// A long payload is copied in chunks of this length, between which other messages pass.
    pub(crate) chunk_bytes: u32,
}

impl Default for Sizes {
    fn default() -> Sizes {
        // With rings half as long, a stream of 64 KiB messages was a tenth slower.
        Sizes { shortest_ring_bytes: 16 << 10, longest_ring_bytes: 1 << 20, chunk_bytes: 256 << 10 }
    }
}

impl Neighbourhood {
    /// The most ranks of one host that can share memory.
    pub(crate) const MAX_RANKS: usize = Board::SEATS;

    pub(crate) fn new(
        sharing: Arc<dyn Sharing>,
        ranks: Vec<Rank>,
        is_required: bool,
        sizes: Sizes,
    ) -> io::Result<Neighbourhood> {
        assert!(ranks.is_sorted() && (2..=Neighbourhood::MAX_RANKS).contains(&ranks.len()));
        Ok(Neighbourhood {
            board: OwnBoard::new(&*sharing, ranks.len())?,
            sharing,
            ranks,
            is_required,
            sizes,
        })
    }

    /// Makes and maps the least that a lane needs, to learn whether this process can.
    pub(crate) fn probe(sharing: &dyn Sharing) -> io::Result<()> {
        let len_bytes = segment_bytes(Sizes::default().shortest_ring_bytes);
        sharing.map(sharing.create(len_bytes)?.handle(), 0..len_bytes as u64, Access::Write).map(drop)
    }

    pub(crate) fn contains(&self, rank: Rank) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    pub(crate) fn is_required(&self) -> bool {
        self.is_required
    }

    pub(super) fn seat_of(&self, rank: Rank) -> usize {
        self.ranks.binary_search(&rank).expect("the rank is a neighbour")
    }

    pub(crate) fn seats(&self) -> usize {
        self.ranks.len()
    }

    pub(super) fn sharing(&self) -> &Arc<dyn Sharing> {
        &self.sharing
    }

    #[inline]
    pub(super) fn board(&self) -> &OwnBoard {
        &self.board
    }

    pub(super) fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The lengths to try for a new lane's rings, longest first.
    pub(super) fn ring_lengths(&self) -> impl Iterator<Item = usize> {
        let Sizes { shortest_ring_bytes, longest_ring_bytes, .. } = self.sizes;
        let fit = move |len_bytes: usize| {
            len_bytes.clamp(shortest_ring_bytes, longest_ring_bytes) / LINE_BYTES * LINE_BYTES
        };
        let first = fit(ALL_RINGS_BYTES / (2 * (self.seats() - 1)));
        std::iter::successors(Some(first), move |&last| (last > shortest_ring_bytes).then(|| fit(last / 2)))
    }
}
