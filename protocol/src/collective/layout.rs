//! Where a rank stands among the others, and where each rank's block lies in a buffer.

use super::Span;

/// A rank and the number of ranks, for arithmetic round the circle that they form.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Place {
    /// The rank that is `distance` above this one.
    pub(super) fn ahead(self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    /// The rank that is `distance` below this one.
    pub(super) fn behind(self, distance: usize) -> usize {
        self.ahead(self.size - distance % self.size)
    }

    /// Every other rank, beginning with the next one above.
    pub(super) fn others(self) -> impl Iterator<Item = usize> {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// 1, 2, 4 and so on, below the number of ranks.
    pub(super) fn doubling_distances(self) -> impl Iterator<Item = usize> {
        (0..usize::BITS).map(|bit| 1 << bit).take_while(move |&distance| distance < self.size)
    }
}

/// What a call reads and what it writes. In a call that works in place, the two share memory.
pub(super) struct Layout {
    pub(super) input: Blocks,
    pub(super) output: Blocks,
}

/// Where each rank's block lies in a buffer.
#[derive(Clone)]
pub(super) enum Blocks {
    /// The buffer is not divided: it is the block of whichever rank is asked for.
    Single(Span),
    /// Blocks of whole units in rank order, whose lengths differ by one unit at most.
    Even {
        whole: Span,
        size: usize,
        unit_bytes: usize,
    },
    Listed(Vec<Span>),
}

/// A way to cut buffers into this many nearly equal parts of whole units, for a pipeline.
#[derive(Clone, Copy)]
pub(super) struct Segments {
    pub(super) count: usize,
    pub(super) unit_bytes: usize,
}

impl Blocks {
    /// Blocks of these lengths in bytes, in rank order and with no gaps.
    pub(super) fn packed(whole: Span, lengths: impl Iterator<Item = usize>) -> Self {
        let blocks = lengths.scan(0, |end, len| {
            *end += len;
            Some(whole.slice(*end - len..*end))
        });
        Self::Listed(blocks.collect())
    }

    pub(super) fn of(&self, rank: usize) -> Span {
        match *self {
            Self::Single(whole) => whole,
            Self::Even { whole, size, unit_bytes } => whole.part(rank, size, unit_bytes),
            Self::Listed(ref blocks) => blocks[rank],
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Span> {
        let count = match self {
            Self::Single(_) => 1,
            Self::Even { size, .. } => *size,
            Self::Listed(blocks) => blocks.len(),
        };
        (0..count).map(|rank| self.of(rank))
    }

    /// The blocks' lengths added up, without any gaps. Blocks of an input may overlap, so it can exceed any buffer's.
    pub(super) fn total_bytes(&self) -> usize {
        self.iter().fold(0, |total, block| total.saturating_add(block.len))
    }

    pub(super) fn longest_bytes(&self) -> usize {
        self.iter().map(|block| block.len).max().unwrap_or(0)
    }

    /// Pairs the blocks of `ranks` with their places in `packed`, which holds them in that order with no gaps. Blocks
    /// that are adjacent here too are joined, so that one step can copy them.
    pub(super) fn paired_with(&self, packed: Span, ranks: impl Iterator<Item = usize>) -> Vec<(Span, Span)> {
        let (mut pairs, mut offset) = (Vec::<(Span, Span)>::new(), 0);
        for block in ranks.map(|rank| self.of(rank)).filter(|block| block.len > 0) {
            match pairs.last_mut() {
                Some((run, copy)) if run.start + run.len == block.start => {
                    run.len += block.len;
                    copy.len += block.len;
                }
                _ => pairs.push((block, packed.slice(offset..offset + block.len))),
            }
            offset += block.len;
        }
        assert_eq!(offset, packed.len);
        pairs
    }
}

impl Segments {
    /// As few as will each hold about `segment_bytes` at most, or one unit if that is longer.
    pub(super) fn new(len_bytes: usize, segment_bytes: usize, unit_bytes: usize) -> Self {
        Self { count: len_bytes.div_ceil(segment_bytes.max(unit_bytes)).max(1), unit_bytes }
    }

    /// One segment of `data`. None is longer than the first.
    pub(super) fn of(self, data: Span, index: usize) -> Span {
        data.part(index, self.count, self.unit_bytes)
    }

    /// The length of the first segment of `len_bytes`.
    pub(super) fn longest_bytes(self, len_bytes: usize) -> usize {
        (len_bytes / self.unit_bytes).div_ceil(self.count) * self.unit_bytes
    }
}
