//! Algorithms for large data, in which blocks go round a ring. They send the fewest bytes possible, and
//! use only the links between neighbours.

use super::layout::{Blocks, Place, Segments};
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

/// A reduction round the ring, for an operation that commutes. Each block is cut into segments, and a few segments of
/// every block make the whole trip before the next few start. That bounds scratch memory, and keeps it in the cache.
pub(super) struct Reduction<'a> {
    place: Place,
    input: &'a Blocks,
    /// How each block is cut.
    segments: Segments,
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
    pub(super) fn new(place: Place, input: &'a Blocks, mut segments: Segments) -> Self {
        let depth = segments.count.min(PIPELINE_DEPTH);
        segments.count = segments.count.next_multiple_of(depth);
        Self { place, input, segments, depth }
    }

    /// One trip gives each rank the total of its block, and a second hands the totals round.
    pub(super) fn allreduce(&self, schedule: &mut Schedule, output: &Blocks) {
        let trip = self.place.size - 1;
        let is_in_place = self.input.of(0) == output.of(0);
        let slot = is_in_place.then(|| self.slots(schedule, self.depth + 1));
        self.run(schedule, 2 * trip, |number, round, segment| {
            let outgoing = self.sent_in(round, if round == 0 { self.input } else { output }, segment);
            let total = self.sent_in(round + 1, output, segment);
            if round >= trip {
                return Hop { outgoing, incoming: total, combine: None };
            }
            match &slot {
                Some(slot) => {
                    let incoming = slot(number, total.len);
                    Hop { outgoing, incoming, combine: Some((incoming, total)) }
                }
                None => {
                    let own = self.sent_in(round + 1, self.input, segment);
                    Hop { outgoing, incoming: total, combine: Some((own, total)) }
                }
            }
        });
    }

    /// One trip. Other ranks' blocks may not be written, so partial totals stay in scratch memory. The output may be
    /// this rank's own block.
    pub(super) fn reduce_scatter(&self, schedule: &mut Schedule, output: Span) {
        let trip = self.place.size - 1;
        let slot = self.slots(schedule, 2 * self.depth);
        self.run(schedule, trip, |number, round, segment| {
            let [passed_on, own] = [round, round + 1].map(|round| self.sent_in(round, self.input, segment));
            let outgoing = if round == 0 { passed_on } else { slot(number - self.depth, passed_on.len) };
            let spare = slot(number, own.len);
            let total = if round + 1 == trip { self.segments.of(output, segment) } else { spare };
            if total == own {
                Hop { outgoing, incoming: spare, combine: Some((spare, total)) }
            } else {
                Hop { outgoing, incoming: total, combine: Some((own, total)) }
            }
        });
    }

    /// Lays out the hops, which `describe` gets by running number, round and segment. A hop sends what
    /// arrived `depth` hops before it, so that arrival is combined just then.
    fn run(&self, schedule: &mut Schedule, rounds: usize, describe: impl Fn(usize, usize, usize) -> Hop) {
        let (depth, hops) = (self.depth, self.segments.count * rounds);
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

    /// A segment of the block that this rank sends in `round`. The order ends the first trip of block `r` at rank `r`.
    fn sent_in(&self, round: usize, blocks: &Blocks, segment: usize) -> Span {
        self.segments.of(blocks.of(self.place.behind(round + 1)), segment)
    }

    /// Scratch slots that the hops use in rotation, by running number and length.
    fn slots(&self, schedule: &mut Schedule, count: usize) -> impl Fn(usize, usize) -> Span + use<> {
        let slot_bytes = self.segments.longest_bytes(self.input.longest_bytes());
        let scratch = schedule.scratch(count * slot_bytes);
        move |number, len| {
            let start = number % count * slot_bytes;
            scratch.slice(start..start + len)
        }
    }
}
