//! How often one rank was late, and for how long.

use std::collections::VecDeque;

use super::message::Span;

/// A delay counts unless it is this many halvings shorter than the rank's usual one. Any rank is a few microseconds late now
/// and then, which says nothing about how often it holds the job up.
const COUNTED_HALVINGS: usize = 3;

/// How many delays are kept uncounted, since a longer one that ends later may yet cover them.
const RECENT: usize = 64;

/// Delays that overlap are one, since several ranks may wait at once.
#[derive(Default)]
pub(super) struct Delays {
    /// Oldest first, and apart from each other.
    recent: VecDeque<Span>,
    counted_to: i64,
    /// By the logarithm of their length: their number, and their lengths together.
    by_length: Vec<(u64, i64)>,
    longest_ns: i64,
}

impl Delays {
    /// They must come in the order of their ends.
    pub(super) fn add(&mut self, mut span: Span) {
        span.from = span.from.max(self.counted_to).min(span.to);
        while let Some(&latest) = self.recent.back().filter(|latest| latest.to >= span.from) {
            span = Span { from: latest.from.min(span.from), to: latest.to.max(span.to) };
            self.recent.pop_back();
        }
        self.recent.push_back(span);
        if self.recent.len() > RECENT {
            self.recent.pop_front().into_iter().for_each(|oldest| self.count(oldest));
        }
    }

    /// Their number, their lengths together, and the longest.
    pub(super) fn finish(mut self) -> (u64, i64, i64) {
        std::mem::take(&mut self.recent).into_iter().for_each(|ended| self.count(ended));
        let all_ns: i64 = self.by_length.iter().map(|&(_, ns)| ns).sum();
        let mut so_far_ns = 0;
        let usual = self.by_length.iter().position(|&(_, ns)| {
            so_far_ns += ns;
            so_far_ns > all_ns / 2
        });
        let counted = &self.by_length[usual.unwrap_or(0).saturating_sub(COUNTED_HALVINGS)..];
        (counted.iter().map(|&(count, _)| count).sum(), all_ns, self.longest_ns)
    }

    fn count(&mut self, Span { from, to }: Span) {
        self.counted_to = to;
        let class = (to - from).max(1).ilog2() as usize;
        self.by_length.resize(self.by_length.len().max(class + 1), (0, 0));
        self.by_length[class] = (self.by_length[class].0 + 1, self.by_length[class].1 + to - from);
        self.longest_ns = self.longest_ns.max(to - from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_that_overlap_count_once_and_tiny_ones_not_at_all() {
        let mut delays = Delays::default();
        for start in [0, 10_000, 20_000] {
            for (from, to) in [(100, 1990), (1995, 1996), (0, 2001), (2010, 2012)] {
                delays.add(Span { from: start + from, to: start + to });
            }
        }
        assert_eq!(delays.finish(), (3, 6009, 2001));
    }
}
