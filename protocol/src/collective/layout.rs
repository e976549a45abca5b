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

    /// 1, 2, 4 and so on, below the number of ranks.
    pub(super) fn doubling_distances(self) -> impl Iterator<Item = usize> {
        (0..usize::BITS).map(|bit| 1 << bit).take_while(move |&distance| distance < self.size)
    }
}

/// A buffer cut into one block per rank, in rank order and with no gaps.
pub(super) struct Blocks {
    pub(super) whole: Span,
    cuts: Cuts,
}

enum Cuts {
    Even {
        size: usize,
        unit_bytes: usize,
    },
    /// The offset of each block, and then of the end.
    Listed(Vec<usize>),
}

impl Blocks {
    /// Blocks of whole units, whose lengths differ by one unit at most.
    pub(super) fn even(whole: Span, size: usize, unit_bytes: usize) -> Self {
        Self { whole, cuts: Cuts::Even { size, unit_bytes } }
    }

    /// Blocks of the given numbers of units.
    pub(super) fn counted(whole: Span, counts: &[usize], unit_bytes: usize) -> Self {
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * unit_bytes;
            Some(*end)
        });
        Self { whole, cuts: Cuts::Listed(std::iter::once(0).chain(ends).collect()) }
    }

    pub(super) fn of(&self, rank: usize) -> Span {
        match &self.cuts {
            Cuts::Even { size, unit_bytes } => self.whole.part(rank, *size, *unit_bytes),
            Cuts::Listed(offsets) => self.whole.slice(offsets[rank]..offsets[rank + 1]),
        }
    }

    /// Pairs the buffer with `rotated`, which holds the same blocks but begins with that of `first`.
    /// Gives two runs of bytes, each as a span of this buffer and its counterpart in `rotated`.
    pub(super) fn beside_rotated(&self, rotated: Span, first: usize) -> [(Span, Span); 2] {
        let (len, cut) = (self.whole.len, self.of(first).start - self.whole.start);
        [
            (self.whole.slice(cut..len), rotated.slice(0..len - cut)),
            (self.whole.slice(0..cut), rotated.slice(len - cut..len)),
        ]
    }
}
