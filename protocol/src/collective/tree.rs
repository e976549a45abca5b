//! Algorithms that move data down a tree from its root, or up to it.

use super::layout::{Blocks, Place};
use super::{Schedule, Span};

/// How many segments of a pipeline travel at once on one edge. One more would only share the link;
/// one fewer would leave it idle while the next segment is announced and cleared.
pub(super) const PIPELINE_DEPTH: usize = 2;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// Every rank that has the data passes it to `radix - 1` more in each round. Radix 2 is the
    /// binomial tree.
    Nomial { radix: usize },
    /// Every rank has this many children at most. With one, it is a chain.
    Regular { children: usize },
}

/// One rank's neighbours in a tree.
pub(super) struct Tree {
    parent: Option<usize>,
    /// Those with the deepest subtrees come first.
    children: Vec<usize>,
}

/// A buffer that moves through a tree in this many nearly equal parts.
#[derive(Clone, Copy)]
pub(super) struct Segments {
    pub(super) data: Span,
    pub(super) count: usize,
    pub(super) unit_bytes: usize,
}

impl Tree {
    pub(super) fn new(shape: Shape, place: Place, root: usize) -> Self {
        // Nodes are numbered from the root.
        let (node, size) = (place.behind(root), place.size);
        let rank_of = |node: usize| (node + root) % size;
        let mut children = Vec::new();
        let parent = match shape {
            Shape::Nomial { radix } => {
                let mut stride = 1;
                while stride < size && node.is_multiple_of(stride * radix) {
                    let nodes = (1..radix).rev().map(|nth| node + nth * stride);
                    children.extend(nodes.filter(|&child| child < size).map(rank_of));
                    stride *= radix;
                }
                children.reverse();
                node - node % (stride * radix)
            }
            Shape::Regular { children: fan } => {
                children.extend((node * fan + 1..size).take(fan).map(rank_of));
                node.saturating_sub(1) / fan
            }
        };
        Self { parent: (node != 0).then(|| rank_of(parent)), children }
    }

    /// Passes each segment on as soon as it has arrived.
    pub(super) fn broadcast(&self, schedule: &mut Schedule, segments: Segments) {
        if segments.count > 1 {
            schedule.window = PIPELINE_DEPTH * self.children.len().max(1);
        }
        for (expected, arrived) in pipeline(segments.count) {
            if let (Some(parent), Some(index)) = (self.parent, expected) {
                schedule.receive(parent, segments.nth(index));
            }
            if let Some(index) = arrived {
                self.children.iter().for_each(|&child| schedule.send(child, segments.nth(index)));
            }
        }
    }

    /// Combines each segment with the children's, in a fixed order, and passes it up. Only the root's
    /// data is written.
    pub(super) fn reduce(&self, schedule: &mut Schedule, segments: Segments) {
        let fan = self.children.len();
        if segments.count > 1 {
            schedule.window = PIPELINE_DEPTH * fan.max(1);
        }
        // Beside those that are arriving, one segment may still be on its way up.
        let (slots, slot_bytes) = (segments.count.min(PIPELINE_DEPTH + 1), segments.nth(0).len);
        let scratch = schedule.scratch(slots * fan * slot_bytes);
        let slot = |index: usize, nth_child: usize| {
            let start = (index % slots * fan + nth_child) * slot_bytes;
            scratch.slice(start..start + segments.nth(index).len)
        };
        for (expected, arrived) in pipeline(segments.count) {
            if let Some(index) = expected {
                // Shallow subtrees are ready first.
                for (nth_child, &child) in self.children.iter().rev().enumerate() {
                    schedule.receive(child, slot(index, nth_child));
                }
            }
            let Some(index) = arrived else { continue };
            let mut total = segments.nth(index);
            for nth_child in 0..fan {
                if nth_child == 0 && self.parent.is_some() {
                    schedule.combine(total, slot(index, 0));
                    total = slot(index, 0);
                } else {
                    schedule.combine(slot(index, nth_child), total);
                }
            }
            if let Some(parent) = self.parent {
                schedule.send(parent, total);
            }
        }
    }
}

impl Segments {
    fn nth(self, index: usize) -> Span {
        self.data.part(index, self.count, self.unit_bytes)
    }
}

/// The turns of a pipeline: a segment to start receiving, and an earlier one to work on.
fn pipeline(count: usize) -> impl Iterator<Item = (Option<usize>, Option<usize>)> {
    let lag = PIPELINE_DEPTH - 1;
    (0..count + lag).map(move |turn| ((turn < count).then_some(turn), turn.checked_sub(lag)))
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

    pub(super) fn gather(&self, schedule: &mut Schedule, input: Span, output: Span) {
        self.tree.children.iter().rev().for_each(|&child| schedule.receive(child, self.blocks_of(child)));
        schedule.copy(input, self.blocks.slice(0..self.block_bytes));
        match self.tree.parent {
            Some(parent) => schedule.send(parent, self.blocks),
            None => self.beside(output).into_iter().for_each(|(output, own)| schedule.copy(own, output)),
        }
    }

    pub(super) fn scatter(&self, schedule: &mut Schedule, input: Span, output: Span) {
        match self.tree.parent {
            Some(parent) => schedule.receive(parent, self.blocks),
            None => self.beside(input).into_iter().for_each(|(input, own)| schedule.copy(input, own)),
        }
        self.tree.children.iter().for_each(|&child| schedule.send(child, self.blocks_of(child)));
        schedule.copy(self.blocks.slice(0..self.block_bytes), output);
    }

    /// A child that is `n` ranks ahead heads a subtree of `n` ranks, or of all that remain.
    fn blocks_of(&self, child: usize) -> Span {
        let start = Place { rank: child, ..self.place }.behind(self.place.rank) * self.block_bytes;
        self.blocks.slice(start..self.blocks.len.min(2 * start))
    }

    fn beside(&self, in_rank_order: Span) -> [(Span, Span); 2] {
        Blocks::even(in_rank_order, self.place.size, 1).beside_rotated(self.blocks, self.place.rank)
    }
}
