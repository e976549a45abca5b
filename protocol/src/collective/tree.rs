//! Algorithms that move data down a tree from its root, or up to it.

use super::hosts::Team;
use super::layout::{Blocks, Place, Segments};
use super::{Schedule, Span, Step};

/// How many segments of a pipeline travel at once on one edge. One more would only share the link;
/// one fewer would leave it idle while the next segment is announced and cleared.
pub(super) const PIPELINE_DEPTH: usize = 2;

/// In every shape, a subtree is a run of consecutive ranks, counted from the root, that begins with its own top.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// Every rank that has the data passes it to `radix - 1` more in each round. Radix 2 is the
    /// binomial tree.
    Nomial { radix: usize },
    /// Every rank has one child at most.
    Chain,
    /// Every rank has two children at most.
    Binary,
}

/// One rank's neighbours in a tree.
pub(super) struct Tree {
    rank: usize,
    parent: Option<usize>,
    /// The nearest come first, and their subtrees tend to be the shallowest.
    children: Vec<usize>,
    /// Whether a reduction must keep the values of lower ranks on the left.
    in_rank_order: bool,
}

impl Shape {
    /// The parent and the children of a node, in a tree of `size` nodes whose root is node 0.
    fn neighbours(self, node: usize, size: usize) -> (Option<usize>, Vec<usize>) {
        match self {
            Shape::Nomial { radix } => {
                let (mut stride, mut children) = (1, Vec::new());
                while stride < size && node.is_multiple_of(stride * radix) {
                    children.extend((1..radix).map(|nth| node + nth * stride).filter(|&child| child < size));
                    stride *= radix;
                }
                ((node != 0).then(|| node - node % (stride * radix)), children)
            }
            Shape::Chain => (node.checked_sub(1), (node + 1..size).take(1).collect()),
            Shape::Binary => {
                let (mut parent, mut subtree) = (None, 0..size);
                loop {
                    let middle = subtree.start + 1 + (subtree.len() - 1) / 2;
                    let halves = [subtree.start + 1..middle, middle..subtree.end];
                    let Some(half) = halves.iter().find(|half| half.contains(&node)) else {
                        return (parent, halves.into_iter().filter_map(|mut half| half.next()).collect());
                    };
                    (parent, subtree) = (Some(subtree.start), half.clone());
                }
            }
        }
    }
}

impl Tree {
    /// One tree over all ranks, which are counted from the root and wrap round after the last.
    pub(super) fn new(shape: Shape, place: Place, root: usize) -> Self {
        let (parent, mut children) = shape.neighbours(place.behind(root), place.size);
        let rank_of = |node: usize| (node + root) % place.size;
        children.iter_mut().for_each(|child| *child = rank_of(*child));
        Self { rank: place.rank, parent: parent.map(rank_of), children, in_rank_order: false }
    }

    /// A tree over a team, whose root is the first member.
    pub(super) fn of_team(shape: Shape, team: &Team) -> Self {
        let Place { rank: node, size } = team.place();
        let (parent, mut children) = shape.neighbours(node, size);
        children.iter_mut().for_each(|child| *child = team.rank_of(*child));
        let parent = parent.map(|parent| team.rank_of(parent));
        Self { rank: team.rank_of(node), parent, children, in_rank_order: false }
    }

    /// At the root of this tree: hangs it into another, of which this rank is a node too.
    pub(super) fn join(&mut self, upper: Tree) {
        self.parent = upper.parent;
        self.children.extend(upper.children);
    }

    /// A tree for an operation that does not commute, in which no subtree wraps round. The ranks below the root form a
    /// tree of their own under rank 0, which is the root's last child.
    pub(super) fn in_rank_order(shape: Shape, Place { rank, size }: Place, root: usize) -> Self {
        let ranks = if rank < root { 0..root } else { root..size };
        let (parent, mut children) = shape.neighbours(rank - ranks.start, ranks.len());
        children.iter_mut().for_each(|child| *child += ranks.start);
        if rank == root && root != 0 {
            children.push(0);
        }
        let parent = parent.map(|node| node + ranks.start).or((rank != root).then_some(root));
        Self { rank, parent, children, in_rank_order: true }
    }

    /// Tells the parent once all ranks below have come here.
    pub(super) fn arrive(&self, schedule: &mut Schedule) {
        let nothing = schedule.scratch(0);
        self.children.iter().for_each(|&child| schedule.receive(child, nothing));
        schedule.steps.push(Step::AwaitReceives);
        self.parent.into_iter().for_each(|parent| schedule.send(parent, nothing));
    }

    /// Tells the children once the root has come here.
    pub(super) fn release(&self, schedule: &mut Schedule) {
        let nothing = schedule.scratch(0);
        self.parent.into_iter().for_each(|parent| schedule.receive(parent, nothing));
        schedule.steps.push(Step::AwaitReceives);
        self.children.iter().rev().for_each(|&child| schedule.send(child, nothing));
    }

    /// Passes each segment on as soon as it has arrived, first to the child with the most ranks below it.
    pub(super) fn broadcast(&self, schedule: &mut Schedule, data: Span, segments: Segments) {
        if segments.count > 1 {
            schedule.window = PIPELINE_DEPTH * self.children.len().max(1);
        }
        for (expected, arrived) in pipeline(segments.count) {
            if let (Some(parent), Some(index)) = (self.parent, expected) {
                schedule.receive(parent, segments.of(data, index));
            }
            if let Some(index) = arrived {
                self.children.iter().rev().for_each(|&child| schedule.send(child, segments.of(data, index)));
            }
        }
    }

    /// Combines each segment with the children's, in a fixed order, and passes it up. Only the root's
    /// output is written.
    pub(super) fn reduce(&self, schedule: &mut Schedule, input: Span, output: Span, segments: Segments) {
        let fan = self.children.len();
        if segments.count > 1 {
            schedule.window = PIPELINE_DEPTH * fan.max(1);
        }
        // Beside those that are arriving, one segment may still be on its way up.
        let (slots, slot_bytes) = (segments.count.min(PIPELINE_DEPTH + 1), segments.longest_bytes(input.len));
        let scratch = schedule.scratch(slots * fan * slot_bytes);
        let slot = |index: usize, nth_child: usize| {
            let start = (index % slots * fan + nth_child) * slot_bytes;
            scratch.slice(start..start + segments.of(input, index).len)
        };
        for (expected, arrived) in pipeline(segments.count) {
            if let Some(index) = expected {
                for (nth_child, &child) in self.children.iter().enumerate() {
                    schedule.receive(child, slot(index, nth_child));
                }
            }
            let Some(index) = arrived else { continue };
            let mut total = segments.of(input, index);
            for (nth_child, &child) in self.children.iter().enumerate() {
                let (incoming, is_first) = (slot(index, nth_child), nth_child == 0);
                // The total moves to the child's slot if it must be the left operand, or may not be written.
                if self.in_rank_order && child > self.rank || is_first && self.parent.is_some() {
                    schedule.combine(total, incoming);
                    total = incoming;
                    continue;
                }
                if is_first {
                    schedule.copy(total, segments.of(output, index));
                    total = segments.of(output, index);
                }
                schedule.combine(incoming, total);
            }
            match self.parent {
                Some(parent) => schedule.send(parent, total),
                None => schedule.copy(total, segments.of(output, index)),
            }
        }
    }
}

/// The steps of a pipeline: a segment to start receiving, and an earlier one to work on.
fn pipeline(count: usize) -> impl Iterator<Item = (Option<usize>, Option<usize>)> {
    let lag = PIPELINE_DEPTH - 1;
    (0..count + lag).map(move |index| ((index < count).then_some(index), index.checked_sub(lag)))
}

/// One rank's subtree of the binomial tree, for moving equal blocks. Its ranks are consecutive, so
/// their blocks are one run of bytes, which it keeps in scratch memory with its own block first.
pub(super) struct Subtree {
    tree: Tree,
    place: Place,
    block_bytes: usize,
    blocks: Span,
}

impl Subtree {
    pub(super) fn new(schedule: &mut Schedule, place: Place, root: usize, block_bytes: usize) -> Self {
        let node = place.behind(root);
        let ranks = if node == 0 { place.size } else { (place.size - node).min(1 << node.trailing_zeros()) };
        let tree = Tree::new(Shape::Nomial { radix: 2 }, place, root);
        Self { tree, place, block_bytes, blocks: schedule.scratch(ranks * block_bytes) }
    }

    pub(super) fn gather(&self, schedule: &mut Schedule, input: Span, output: &Blocks) {
        self.tree.children.iter().for_each(|&child| schedule.receive(child, self.blocks_of(child)));
        if let Some(parent) = self.tree.parent {
            schedule.copy(input, self.blocks.slice(0..self.block_bytes));
            schedule.send(parent, self.blocks);
        } else {
            schedule.copy(input, output.of(self.place.rank));
            self.others_in(output).into_iter().for_each(|(target, source)| schedule.copy(source, target));
        }
    }

    pub(super) fn scatter(&self, schedule: &mut Schedule, input: &Blocks, output: Span) {
        let own = if let Some(parent) = self.tree.parent {
            schedule.receive(parent, self.blocks);
            self.blocks.slice(0..self.block_bytes)
        } else {
            self.others_in(input).into_iter().for_each(|(source, target)| schedule.copy(source, target));
            input.of(self.place.rank)
        };
        self.tree.children.iter().rev().for_each(|&child| schedule.send(child, self.blocks_of(child)));
        schedule.copy(own, output);
    }

    /// A child that is `n` ranks ahead heads a subtree of `n` ranks, or of all that remain.
    fn blocks_of(&self, child: usize) -> Span {
        let start = Place { rank: child, ..self.place }.behind(self.place.rank) * self.block_bytes;
        self.blocks.slice(start..self.blocks.len.min(2 * start))
    }

    /// At the root, pairs the other ranks' blocks in the caller's buffer with their places in scratch memory.
    fn others_in(&self, buffer: &Blocks) -> Vec<(Span, Span)> {
        buffer.paired_with(self.blocks.slice(self.block_bytes..self.blocks.len), self.place.others())
    }
}
