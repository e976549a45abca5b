//! A set of the numbers that a lane gives its frames.

use std::collections::BTreeMap;

/// Consecutive numbers take no more room than one, so its size follows the holes in a trace.
#[derive(Default)]
pub(super) struct Numbers {
    /// The first and last of each range.
    ranges: BTreeMap<u64, u64>,
}

impl Numbers {
    pub(super) fn insert(&mut self, number: u64) {
        if let Some(mut highest) = self.ranges.last_entry()
            && highest.get().checked_add(1) == Some(number)
        {
            return *highest.get_mut() = number;
        }
        if self.contains(number) {
            return;
        }
        let last = number.checked_add(1).and_then(|next| self.ranges.remove(&next)).unwrap_or(number);
        match self.ranges.range_mut(..number).next_back() {
            Some((_, end)) if *end + 1 == number => *end = last,
            _ => _ = self.ranges.insert(number, last),
        }
    }

    pub(super) fn contains(&self, number: u64) -> bool {
        self.ranges.range(..=number).next_back().is_some_and(|(_, &last)| number <= last)
    }

    /// Zero if it is empty.
    pub(super) fn highest(&self) -> u64 {
        self.ranges.last_key_value().map_or(0, |(_, &last)| last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_any_order_join_into_ranges() {
        let mut numbers = Numbers::default();
        [1, 2, 7, 5, 4, 3, 3, u64::MAX, 8].into_iter().for_each(|number| numbers.insert(number));
        assert_eq!(Vec::from_iter((0..10).filter(|&number| numbers.contains(number))), [1, 2, 3, 4, 5, 7, 8]);
        assert_eq!((numbers.ranges.len(), numbers.highest()), (3, u64::MAX));
    }
}
