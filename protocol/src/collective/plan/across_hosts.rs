//! Algorithms for ranks on several hosts, some of which have more than one. Each host has a delegate, and only the
//! delegates use the network. So data crosses a host's link as often as it would with one rank there.

use super::{Planner, WIDE_TREE, shape};
use crate::collective::hosts::Team;
use crate::collective::layout::{Blocks, Place, Segments};
use crate::collective::tree::{PIPELINE_DEPTH, Tree};
use crate::collective::{Hosts, Schedule, Span, doubling};

/// While one slice of an allreduce is on the network, the host reduces the next and hands out the one before. The
/// delegate begins that so many slices later, when it no longer has to wait for the network to do so.
const LAG_SLICES: usize = 2;

/// Enough for the pipelines of all three at once.
const ALLREDUCE_WINDOW: usize = 4 * PIPELINE_DEPTH;

impl Planner<'_> {
    pub(super) fn barrier_across(&mut self, hosts: &Hosts) {
        let within = Tree::of_team(WIDE_TREE, &hosts.neighbours(self.place.rank, 0));
        within.arrive(&mut self.schedule);
        if let Some(delegates) = hosts.delegates(self.place.rank, 0) {
            self.among(&delegates, |planner| doubling::barrier(&mut planner.schedule, planner.place));
        }
        within.release(&mut self.schedule);
    }

    pub(super) fn reduce_across(&mut self, hosts: &Hosts, root: usize) {
        let segments = self.half_segments(self.input.len);
        let tree = self.tree_across(hosts, root, self.input.len, segments);
        tree.reduce(&mut self.schedule, self.input, self.output, segments);
    }

    /// Each slice is reduced to the delegate, goes through an allreduce of the delegates, and is broadcast in the host.
    pub(super) fn allreduce_across(&mut self, hosts: &Hosts) {
        let Self { place, input, output, .. } = *self;
        let (neighbours, delegates) = (hosts.neighbours(place.rank, 0), hosts.delegates(place.rank, 0));
        // A slice fills the delegates' ring once.
        let slice_bytes = hosts.count() * PIPELINE_DEPTH * self.tuning.segment_bytes;
        let slices = Segments::new(output.len, slice_bytes, self.unit_bytes);
        let longest_bytes = slices.longest_bytes(output.len);
        let segments = self.half_segments(longest_bytes);
        let within =
            Tree::of_team(self.shape_in_host(neighbours.place(), longest_bytes, segments), &neighbours);
        for index in 0..slices.count + LAG_SLICES {
            let current =
                (index < slices.count).then(|| [input, output].map(|whole| slices.of(whole, index)));
            if let Some([own, total]) = current {
                self.schedule.reuse_scratch();
                within.reduce(&mut self.schedule, own, total, segments);
            }
            if let Some(finished) = index.checked_sub(LAG_SLICES) {
                within.broadcast(&mut self.schedule, slices.of(output, finished), segments);
            }
            if let (Some(delegates), Some([_, total])) = (&delegates, current) {
                self.among(delegates, |planner| planner.allreduce_in_place(total));
            }
        }
        self.schedule.window = self.schedule.window.max(ALLREDUCE_WINDOW);
    }

    /// A tree of the delegates, from each of which hangs a tree of its host.
    pub(super) fn tree_across(
        &self,
        hosts: &Hosts,
        root: usize,
        len_bytes: usize,
        segments: Segments,
    ) -> Tree {
        let neighbours = hosts.neighbours(self.place.rank, root);
        let mut tree =
            Tree::of_team(self.shape_in_host(neighbours.place(), len_bytes, segments), &neighbours);
        if let Some(delegates) = hosts.delegates(self.place.rank, root) {
            tree.join(Tree::of_team(shape(delegates.place(), segments), &delegates));
        }
        tree
    }

    /// Has `lay_out` pass these blocks round a ring, in an order that enters each host once.
    pub(super) fn round_ring(
        &mut self,
        blocks: &Blocks,
        lay_out: impl FnOnce(&mut Schedule, Place, &Blocks),
    ) {
        match self.several_hosts().map(|hosts| hosts.in_turn(self.place.rank)) {
            Some(ring) => self
                .among(&ring, |planner| lay_out(&mut planner.schedule, planner.place, &ring.blocks(blocks))),
            None => lay_out(&mut self.schedule, self.place, blocks),
        }
    }

    /// Has `plan` add steps as if the team were the communicator, with a host for each rank.
    fn among(&mut self, team: &Team, plan: impl FnOnce(&mut Self)) {
        let (first, Self { place, hosts, input, output, .. }) = (self.schedule.steps.len(), &*self);
        let saved = (*place, *hosts, *input, *output);
        (self.place, self.hosts) = (team.place(), None);
        plan(self);
        self.schedule.translate(first, team);
        (self.place, self.hosts, self.input, self.output) = saved;
    }

    fn allreduce_in_place(&mut self, data: Span) {
        (self.input, self.output) = (data, data);
        self.allreduce();
    }

    /// A delegate takes part in two reductions at once, and with these needs no more scratch memory for that.
    fn half_segments(&self, len_bytes: usize) -> Segments {
        Segments::new(len_bytes, self.tuning.segment_bytes / 2, self.unit_bytes)
    }
}
