//! Which bytes of a payload the chunks so far have covered. If no byte comes twice, then counting them shows when
//! the payload is whole.

use std::collections::BTreeMap;

/// A chunk overtakes no more than the network can buffer, which is far fewer chunks than this.
const MAX_GAPS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Coverage {
    /// The end of the furthest chunk.
    frontier: u64,
    /// The start and end of each stretch before that which has no chunk yet.
    gaps: BTreeMap<u64, u64>,
}

impl Coverage {
    pub(super) fn is_empty(&self) -> bool {
        self.frontier == 0
    }

    /// Adds a range that is not empty, unless it overlaps an earlier one.
    pub(super) fn add(&mut self, start: u64, end: u64) -> bool {
        let (gap_start, gap_end) = match self.gaps.range(..=start).next_back() {
            _ if self.gaps.len() >= MAX_GAPS => return false,
            _ if start >= self.frontier => (std::mem::replace(&mut self.frontier, end), end),
            Some((&gap_start, &gap_end)) if end <= gap_end => {
                self.gaps.remove(&gap_start);
                (gap_start, gap_end)
            }
            _ => return false,
        };
        self.gaps.extend([(gap_start, start), (end, gap_end)].into_iter().filter(|(from, to)| from < to));
        true
    }

    /// Takes back a part of a range that was added.
    pub(super) fn remove(&mut self, start: u64, end: u64) {
        self.gaps.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_may_come_in_any_order_but_never_overlap() {
        let mut coverage = Coverage::default();
        assert!(coverage.add(30, 40) && coverage.add(10, 20));
        for (start, end) in [(30, 40), (39, 50), (5, 11), (19, 25), (12, 13), (0, 50)] {
            assert!(!coverage.add(start, end), "{start}..{end}");
        }
        assert!(coverage.add(0, 10) && coverage.add(20, 30) && coverage.add(40, 50));
        assert!(coverage.gaps.is_empty());
    }
}
