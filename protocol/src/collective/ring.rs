//! Algorithms for large data, in which blocks go round a ring. They send the fewest bytes possible, and
//! use only the links between neighbours.

use super::layout::{Blocks, Place};
use super::tree::PIPELINE_DEPTH;
use super::{Schedule, Span};

/// Passes on, in each round, the block that arrived in the round before.
pub(super) fn allgather(schedule: &mut Schedule, place: Place, input: Span, output: &Blocks) {
    for round in 0..place.size - 1 {
        schedule.receive(place.behind(1), output.of(place.behind(round + 1)));
        schedule.send(place.ahead(1), if round == 0 { input } else { output.of(place.behind(round)) });
    }
    schedule.copy(input, output.of(place.rank));
}

/// A reduction round the ring. Each block is cut into segments, and a few segments of every block make
/// the whole trip before the next few start. That bounds scratch memory, and keeps it in the cache.
pub(super) struct Reduction<'a> {
    place: Place,
    blocks: &'a Blocks,
    unit_bytes: usize,
    /// Segments per block.
    segments: usize,
    /// Segments of a block that make the trip together.
    depth: usize,
}

/// One segment sent to the next rank, and one received from the previous.
struct Hop {
    outgoing: Span,
    incoming: Span,
    /// The source and target of the combining step that follows the arrival.
    combine: Option<(Span, Span)>,
}

impl<'a> Reduction<'a> {
    pub(super) fn new(place: Place, blocks: &'a Blocks, unit_bytes: usize, segment_bytes: usize) -> Self {
        let needed = blocks.of(0).len.div_ceil(segment_bytes).max(1);
        let depth = needed.min(PIPELINE_DEPTH);
        Self { place, blocks, unit_bytes, segments: needed.next_multiple_of(depth), depth }
    }

    /// One trip gives each rank the total of its block, and a second hands the totals round.
    pub(super) fn allreduce(&self, schedule: &mut Schedule) {
        let trip = self.place.size - 1;
        let slot = self.slots(schedule, self.depth + 1);
        self.run(schedule, 2 * trip, |number, round, segment| {
            let (outgoing, own) = (self.own(round, segment), self.own(round + 1, segment));
            if round >= trip {
                return Hop { outgoing, incoming: own, combine: None };
            }
            let incoming = slot(number, own.len);
            Hop { outgoing, incoming, combine: Some((incoming, own)) }
        });
    }

    /// One trip. The blocks may not be written, so partial totals stay in scratch memory.
    pub(super) fn reduce_scatter(&self, schedule: &mut Schedule, output: Span) {
        let trip = self.place.size - 1;
        let slot = self.slots(schedule, 2 * self.depth);
        self.run(schedule, trip, |number, round, segment| {
            let (passed_on, own) = (self.own(round, segment), self.own(round + 1, segment));
            let outgoing = if round == 0 { passed_on } else { slot(number - self.depth, passed_on.len) };
            let is_last = round + 1 == trip;
            let incoming = if is_last { self.cut(output, segment) } else { slot(number, own.len) };
            Hop { outgoing, incoming, combine: Some((own, incoming)) }
        });
    }

    /// Lays out the hops, which `describe` gets by running number, round and segment. A hop sends what
    /// arrived `depth` hops before it, so that arrival is combined just then.
    fn run(&self, schedule: &mut Schedule, rounds: usize, describe: impl Fn(usize, usize, usize) -> Hop) {
        let (depth, hops) = (self.depth, self.segments * rounds);
        let hop = |number: usize| {
            let (batch, within) = (number / (rounds * depth), number % (rounds * depth));
            describe(number, within / depth, batch * depth + within % depth)
        };
        schedule.window = depth + 1;
        for number in 0..hops + depth {
            let current = (number < hops).then(|| hop(number));
            if let Some(hop) = &current {
                schedule.receive(self.place.behind(1), hop.incoming);
            }
            if let Some((source, target)) = number.checked_sub(depth).and_then(|earlier| hop(earlier).combine)
            {
                schedule.combine(source, target);
            }
            if let Some(hop) = &current {
                schedule.send(self.place.ahead(1), hop.outgoing);
            }
        }
    }

    /// This rank's own data for the segment that it sends in `round`. The order ends the first trip of
    /// block `r` at rank `r`.
    fn own(&self, round: usize, segment: usize) -> Span {
        self.cut(self.blocks.of(self.place.behind(round + 1)), segment)
    }

    fn cut(&self, block: Span, segment: usize) -> Span {
        block.part(segment, self.segments, self.unit_bytes)
    }

    /// Scratch slots that the hops take in turn, by running number and length.
    fn slots(&self, schedule: &mut Schedule, count: usize) -> impl Fn(usize, usize) -> Span + use<> {
        let slot_bytes = self.cut(self.blocks.of(0), 0).len;
        let scratch = schedule.scratch(count * slot_bytes);
        move |number, len| {
            let start = number % count * slot_bytes;
            scratch.slice(start..start + len)
        }
    }
}
