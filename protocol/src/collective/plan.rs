//! Chooses the algorithm for a call.
//!
//! The choice depends only on the signature, the number of ranks, and which of them share a host. So all ranks make the
//! same one, and a float reduction associates the same way on every run. Displacements, and whether a rank works in place,
//! change its local steps but never its messages.

mod across_hosts;

use super::layout::{Blocks, Layout, Place, Segments};
use super::scan::Scan;
use super::tree::{Shape, Subtree, Tree};
use super::{Call, CallError, Hosts, OperandOrder, Pattern, Schedule, Span, direct, doubling, ring};

/// A short message through shared memory costs its sender far less than a further round costs everybody.
const WIDE_TREE: Shape = Shape::Nomial { radix: 8 };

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
        let layout = self.check()?;
        // Data that is only moved is cut anywhere, since ranks may describe it as bytes or as records of any size.
        let unit_bytes = if self.pattern.op().is_some() { self.unit_bytes() } else { 1 };
        let mut planner = Planner {
            schedule: Schedule::new(self.signature(&layout), unit_bytes),
            tuning,
            call: self,
            place: Place { rank: self.rank, size: self.size },
            hosts: self.hosts,
            unit_bytes,
            input: layout.input.of(self.rank),
            output: layout.output.of(self.rank),
        };
        planner.plan(&layout);
        Ok(planner.schedule)
    }
}

struct Planner<'a> {
    schedule: Schedule,
    tuning: &'a Tuning,
    call: &'a Call<'a>,
    place: Place,
    hosts: Option<&'a Hosts>,
    unit_bytes: usize,
    /// This rank's own block of each buffer, which is all of a buffer that is not divided.
    input: Span,
    output: Span,
}

impl<'a> Planner<'a> {
    fn plan(&mut self, Layout { input: inputs, output: outputs }: &Layout) {
        let Self { place, input, output, tuning, call, .. } = *self;
        let is_off_root = call.pattern.root() != Some(place.rank);
        let several_hosts = self.several_hosts();
        let schedule = &mut self.schedule;
        match call.pattern {
            Pattern::Broadcast { .. } | Pattern::Exscan { .. } if place.size == 1 => {}
            _ if place.size == 1 => schedule.copy(input, output),
            Pattern::Barrier => match several_hosts {
                Some(hosts) => self.barrier_across(hosts),
                None => doubling::barrier(schedule, place),
            },
            Pattern::Broadcast { root } => self.broadcast(root),
            Pattern::Reduce { root, .. } => self.reduce(root),
            Pattern::Allreduce { .. } => self.allreduce(),
            Pattern::ReduceScatter { .. } | Pattern::ReduceScatterv { .. } => self.reduce_scatter(inputs),
            Pattern::Scan { .. } | Pattern::Exscan { .. } => self.scan(),

            Pattern::Gather { root } if tuning.relays(place.size, input.len) => {
                Subtree::new(schedule, place, root, input.len).gather(schedule, input, outputs);
            }
            Pattern::Gather { root } | Pattern::Gatherv { root, .. } if is_off_root => {
                schedule.send(root, input)
            }
            Pattern::Gather { .. } | Pattern::Gatherv { .. } => {
                direct::gather(schedule, place, input, outputs)
            }

            Pattern::Scatter { root } if tuning.relays(place.size, output.len) => {
                Subtree::new(schedule, place, root, output.len).scatter(schedule, inputs, output);
            }
            Pattern::Scatter { root } | Pattern::Scatterv { root, .. } if is_off_root => {
                schedule.receive(root, output);
            }
            Pattern::Scatter { .. } | Pattern::Scatterv { .. } => {
                direct::scatter(schedule, place, inputs, output)
            }

            Pattern::Allgather | Pattern::Allgatherv { .. } | Pattern::Split => self.allgather(outputs),

            Pattern::Alltoall if tuning.relays(place.size, input.len) => {
                let copies = call.in_place.then(|| self.copy_to_scratch(inputs).1);
                doubling::alltoall(&mut self.schedule, place, copies.as_ref().unwrap_or(inputs), outputs);
            }
            Pattern::Alltoall | Pattern::Alltoallv { .. } if call.in_place => {
                direct::alltoall_in_place(schedule, place, outputs, tuning.segment_bytes);
            }
            Pattern::Alltoall | Pattern::Alltoallv { .. } => {
                direct::alltoall(schedule, place, inputs, outputs)
            }
        }
    }

    fn broadcast(&mut self, root: usize) {
        let mut segments = self.segments(self.output.len);
        let tree = match self.several_hosts() {
            Some(hosts) => self.tree_across(hosts, root, self.output.len, segments),
            None if self.hosts.is_some() => {
                Tree::new(self.shape_in_host(self.place, self.output.len, segments), self.place, root)
            }
            None => Tree::new(shape(self.place, segments), self.place, root),
        };
        if self.place.size == 2 {
            // Nobody passes anything on, so there is nothing to overlap.
            segments.count = 1;
        }
        tree.broadcast(&mut self.schedule, self.output, segments);
    }

    fn reduce(&mut self, root: usize) {
        if let Some(hosts) = self.several_hosts().filter(|_| self.commutes()) {
            return self.reduce_across(hosts, root);
        }
        let segments = self.segments(self.input.len);
        let tree = self.reduction_tree(shape(self.place, segments), root);
        tree.reduce(&mut self.schedule, self.input, self.output, segments);
    }

    fn allreduce(&mut self) {
        let Self { place, input, output, unit_bytes, tuning, call, .. } = *self;
        if let Some(hosts) = self.several_hosts().filter(|_| self.commutes()) {
            self.allreduce_across(hosts);
        } else if output.len <= tuning.tiny_bytes && place.size > 4 {
            // Up and down a wide tree takes no more rounds than doubling, and far fewer messages.
            let (tree, whole) = (self.reduction_tree(WIDE_TREE, 0), self.segments(output.len));
            tree.reduce(&mut self.schedule, input, output, whole);
            tree.broadcast(&mut self.schedule, output, whole);
        } else if output.len <= tuning.small_bytes {
            // A caller's reducer may commute in value but not to the bit, as one that picks between equals does.
            doubling::allreduce(&mut self.schedule, place, input, output, call.reducer.is_some());
        } else if self.commutes() && tuning.fills_ring(place.size, output.len) {
            let [inputs, outputs] =
                [input, output].map(|whole| Blocks::Even { whole, size: place.size, unit_bytes });
            ring::Reduction::new(place, &inputs, self.segments(inputs.longest_bytes()))
                .allreduce(&mut self.schedule, &outputs);
        } else {
            self.reduce(0);
            self.broadcast(0);
        }
    }

    fn reduce_scatter(&mut self, inputs: &Blocks) {
        let Self { place, input, output, call, .. } = *self;
        let segments = self.segments(inputs.longest_bytes());
        // In place, the result goes to the start of the buffer, but only once the blocks there have been sent.
        let mut total = if call.in_place { input } else { output };
        if inputs.total_bytes() <= self.tuning.small_bytes && place.size > 3 {
            let (whole, totals) = self.copy_to_scratch(inputs);
            doubling::allreduce(&mut self.schedule, place, whole, whole, call.reducer.is_some());
            total = totals.of(place.rank);
        } else if self.commutes() {
            self.round_ring(inputs, |schedule, place, inputs| {
                ring::Reduction::new(place, inputs, segments).reduce_scatter(schedule, total)
            });
        } else {
            direct::reduce_scatter(&mut self.schedule, place, inputs, total, segments);
        }
        self.schedule.copy(total, output);
    }

    fn scan(&mut self) {
        let Self { place, input, output, .. } = *self;
        let segments = self.segments(input.len);
        // Each side is the time that an algorithm takes, counted in segments sent.
        let is_chain_faster =
            segments.count + place.size - 2 < segments.count * place.doubling_distances().count();
        let scan = if is_chain_faster { Scan::chain(place) } else { Scan::doubling(place) };
        match self.call.pattern {
            Pattern::Scan { .. } => scan.inclusive(&mut self.schedule, input, output, segments),
            _ => scan.exclusive(&mut self.schedule, input, output, segments),
        }
    }

    fn allgather(&mut self, outputs: &Blocks) {
        // With three ranks or fewer the ring has no more rounds, and it copies less.
        if outputs.total_bytes() <= self.tuning.segment_bytes && self.place.size > 3 {
            doubling::allgather(&mut self.schedule, self.place, self.input, outputs);
        } else {
            let input = self.input;
            self.round_ring(outputs, |schedule, place, outputs| {
                ring::allgather(schedule, place, input, outputs)
            });
        }
    }

    /// Copies all blocks, in rank order and with no gaps. Gives the copy as a whole, and as blocks.
    fn copy_to_scratch(&mut self, blocks: &Blocks) -> (Span, Blocks) {
        let whole = self.schedule.scratch(blocks.total_bytes());
        for (source, target) in blocks.paired_with(whole, 0..self.place.size) {
            self.schedule.copy(source, target);
        }
        (whole, Blocks::packed(whole, blocks.iter().map(|block| block.len)))
    }

    fn commutes(&self) -> bool {
        self.call.reducer != Some(OperandOrder::ByRank)
    }

    fn segments(&self, len_bytes: usize) -> Segments {
        Segments::new(len_bytes, self.tuning.segment_bytes, self.unit_bytes)
    }

    fn reduction_tree(&self, shape: Shape, root: usize) -> Tree {
        if self.commutes() {
            Tree::new(shape, self.place, root)
        } else {
            Tree::in_rank_order(shape, self.place, root)
        }
    }

    /// The same as [`shape`] for ranks that share a host.
    fn shape_in_host(&self, place: Place, len_bytes: usize, segments: Segments) -> Shape {
        if len_bytes <= self.tuning.tiny_bytes { WIDE_TREE } else { shape(place, segments) }
    }

    /// The hosts, if there is more than one and some have more than one rank.
    fn several_hosts(&self) -> Option<&'a Hosts> {
        self.hosts.filter(|hosts| hosts.count() > 1)
    }
}

/// The best tree for a broadcast or a reduction of so many segments.
fn shape(place: Place, Segments { count, .. }: Segments) -> Shape {
    if count == 1 {
        Shape::Nomial { radix: 2 }
    } else if count + 2 >= place.size {
        // A chain takes `count + size - 2` segment times, and a binary tree a little over `2 * count`.
        Shape::Chain
    } else {
        Shape::Binary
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
