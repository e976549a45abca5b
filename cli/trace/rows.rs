//! Giving requests rows of the timeline, so that the slices of one row do not overlap.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::message::Request;

/// Requests beyond this many at once share a last row of this number, as mere marks.
pub(super) const SHARED_ROW: u8 = 128;

/// The rows of one rank's sends, or of its receives.
#[derive(Default)]
pub(super) struct Rows {
    /// A bit for each row.
    taken: u128,
    /// Rows whose request is done, with the end of its slice.
    ending: BinaryHeap<Reverse<(i64, u8)>>,
}

impl Rows {
    /// The first row that is free at this time. Times must not fall.
    pub(super) fn take(&mut self, time: i64) -> u8 {
        while let Some(&Reverse((end, row))) = self.ending.peek()
            && end < time
        {
            self.taken &= !(1 << row);
            self.ending.pop();
        }
        let row = self.taken.trailing_ones() as u8;
        if row < SHARED_ROW {
            self.taken |= 1 << row;
        }
        row
    }

    pub(super) fn release(&mut self, request: &Request) {
        if request.row < SHARED_ROW {
            self.ending.push(Reverse((request.slice().to, request.row)));
        }
    }
}
