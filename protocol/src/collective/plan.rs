//! Chooses the algorithm for a call.
//!
//! The choice depends only on the signature and the number of ranks. So all ranks make the same one,
//! and a float reduction associates the same way on every run.

use super::call::CallError;
use super::layout::{Blocks, Place};
use super::tree::{Segments, Shape, Subtree, Tree};
use super::{Call, Pattern, Region, Schedule, Span, direct, doubling, ring};

/// The sizes at which one algorithm gives way to another. All ranks must use the same.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Up to here a message costs about the same whatever its length.
    pub tiny_bytes: usize,
    /// Up to here the number of rounds matters more than the number of bytes.
    pub small_bytes: usize,
    /// The longest message of a pipeline.
    pub segment_bytes: usize,
    /// Up to this many ranks, relaying blocks to save messages does not pay.
    pub few_ranks: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { tiny_bytes: 1 << 10, small_bytes: 64 << 10, segment_bytes: 1 << 20, few_ranks: 8 }
    }
}

impl Call<'_> {
    /// Checks the arguments, and lays out this rank's steps.
    pub fn plan(&self, tuning: &Tuning) -> Result<Schedule, CallError> {
        self.check()?;
        let mut planner = Planner {
            schedule: Schedule::new(),
            tuning,
            place: Place { rank: self.rank, size: self.size },
            unit_bytes: self.element.size_bytes().max(1),
            input: Span { region: Region::Input, start: 0, len: self.input_bytes },
            output: Span { region: Region::Output, start: 0, len: self.output_bytes },
        };
        planner.plan(self.pattern);
        Ok(planner.schedule)
    }
}

struct Planner<'a> {
    schedule: Schedule,
    tuning: &'a Tuning,
    place: Place,
    unit_bytes: usize,
    input: Span,
    output: Span,
}

impl Planner<'_> {
    fn plan(&mut self, pattern: Pattern<'_>) {
        let Self { place, input, output, unit_bytes, .. } = *self;
        let even = |span| Blocks::even(span, place.size, unit_bytes);
        let counted = |span, counts| Blocks::counted(span, counts, unit_bytes);
        let off_root = pattern.root() != Some(place.rank);
        let relays = |block_bytes| self.tuning.relays(place.size, block_bytes);
        let (relays_input, relays_output) = (relays(input.len), relays(output.len));
        let relays_blocks = relays(input.len / place.size);
        let schedule = &mut self.schedule;
        match pattern {
            _ if place.size == 1 && input.len == output.len => schedule.copy(input, output),
            _ if place.size == 1 => {}
            Pattern::Barrier => doubling::barrier(schedule, place),
            Pattern::Broadcast { root } => self.broadcast(root),
            Pattern::Reduce { root, .. } => self.reduce(root),
            Pattern::Allreduce { .. } => self.allreduce(),
            Pattern::ReduceScatter { .. } => self.reduce_scatter(),

            Pattern::Gather { root } if relays_input => {
                Subtree::new(schedule, place, root, input.len).gather(schedule, input, output);
            }
            Pattern::Gather { root } | Pattern::Gatherv { root, .. } if off_root => {
                schedule.send(root, input)
            }
            Pattern::Gather { .. } => direct::collect(schedule, place, input, &even(output)),
            Pattern::Gatherv { counts, .. } => {
                direct::collect(schedule, place, input, &counted(output, counts))
            }

            Pattern::Scatter { root } if relays_output => {
                Subtree::new(schedule, place, root, output.len).scatter(schedule, input, output);
            }
            Pattern::Scatter { root } | Pattern::Scatterv { root, .. } if off_root => {
                schedule.receive(root, output);
            }
            Pattern::Scatter { .. } => direct::deal(schedule, place, &even(input), output),
            Pattern::Scatterv { counts, .. } => {
                direct::deal(schedule, place, &counted(input, counts), output)
            }

            Pattern::Allgather | Pattern::Split => self.allgather(&even(output)),
            Pattern::Allgatherv { counts } => self.allgather(&counted(output, counts)),

            Pattern::Alltoall if relays_blocks => {
                doubling::alltoall(schedule, place, &even(input), &even(output))
            }
            Pattern::Alltoall => direct::alltoall(schedule, place, &even(input), &even(output)),
            Pattern::Alltoallv { input_counts, output_counts } => {
                direct::alltoall(
                    schedule,
                    place,
                    &counted(input, input_counts),
                    &counted(output, output_counts),
                );
            }
        }
    }

    fn broadcast(&mut self, root: usize) {
        let (shape, mut segments) = self.tree_for_output();
        if self.place.size == 2 {
            // Nobody passes anything on, so there is nothing to overlap.
            segments.count = 1;
        }
        Tree::new(shape, self.place, root).broadcast(&mut self.schedule, segments);
    }

    fn reduce(&mut self, root: usize) {
        let (shape, segments) = self.tree_for_output();
        Tree::new(shape, self.place, root).reduce(&mut self.schedule, segments);
    }

    fn allreduce(&mut self) {
        if self.output.len <= self.tuning.tiny_bytes && self.place.size > 4 {
            // Up and down a wide tree takes no more rounds than doubling, and far fewer messages.
            let (tree, (_, whole)) =
                (Tree::new(Shape::Nomial { radix: 8 }, self.place, 0), self.tree_for_output());
            tree.reduce(&mut self.schedule, whole);
            tree.broadcast(&mut self.schedule, whole);
        } else if self.output.len <= self.tuning.small_bytes {
            doubling::allreduce(&mut self.schedule, self.place, self.output);
        } else if self.tuning.fills_ring(self.place.size, self.output.len) {
            let blocks = Blocks::even(self.output, self.place.size, self.unit_bytes);
            ring::Reduction::new(self.place, &blocks, self.unit_bytes, self.tuning.segment_bytes)
                .allreduce(&mut self.schedule);
        } else {
            self.reduce(0);
            self.broadcast(0);
        }
    }

    fn reduce_scatter(&mut self) {
        let Self { place, input, output, unit_bytes, .. } = *self;
        if input.len <= self.tuning.small_bytes && place.size > 3 {
            let totals = self.schedule.scratch(input.len);
            self.schedule.copy(input, totals);
            doubling::allreduce(&mut self.schedule, place, totals);
            self.schedule.copy(totals.part(place.rank, place.size, unit_bytes), output);
        } else {
            let blocks = Blocks::even(input, place.size, unit_bytes);
            ring::Reduction::new(place, &blocks, unit_bytes, self.tuning.segment_bytes)
                .reduce_scatter(&mut self.schedule, output);
        }
    }

    fn allgather(&mut self, output: &Blocks) {
        // With three ranks or fewer the ring has no more rounds, and it copies less.
        if output.whole.len <= self.tuning.segment_bytes && self.place.size > 3 {
            doubling::allgather(&mut self.schedule, self.place, self.input, output);
        } else {
            ring::allgather(&mut self.schedule, self.place, self.input, output);
        }
    }

    /// The tree for a broadcast or a reduction of the output, and the segments that it moves.
    fn tree_for_output(&self) -> (Shape, Segments) {
        let Self { tuning, output: data, unit_bytes, .. } = *self;
        let count = data.len.div_ceil(tuning.segment_bytes).max(1);
        let shape = if count == 1 {
            Shape::Nomial { radix: 2 }
        } else if count + 2 >= self.place.size {
            // A chain takes `count + size - 2` segment times, and a binary tree a little over `2 * count`.
            Shape::Regular { children: 1 }
        } else {
            Shape::Regular { children: 2 }
        };
        (shape, Segments { data, count, unit_bytes })
    }
}

impl Tuning {
    /// Whether equal blocks are better bundled and relayed than sent one by one.
    fn relays(&self, size: usize, block_bytes: usize) -> bool {
        size > self.few_ranks && block_bytes <= self.tiny_bytes && block_bytes * size <= self.segment_bytes
    }

    /// Whether a ring's blocks would be long enough to be worth a round each.
    fn fills_ring(&self, size: usize, len_bytes: usize) -> bool {
        len_bytes / size >= self.small_bytes / self.few_ranks
    }
}
