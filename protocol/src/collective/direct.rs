//! Algorithms in which each block goes straight to the rank that needs it.
//!
//! Empty blocks are sent too. Only then can a receiver tell that its sender counted differently.

use super::layout::{Blocks, Place, Segments};
use super::{Schedule, Span};

/// The root's part in a gather.
pub(super) fn gather(schedule: &mut Schedule, place: Place, input: Span, output: &Blocks) {
    place.others().for_each(|from| schedule.receive(from, output.of(from)));
    schedule.copy(input, output.of(place.rank));
}

/// The root's part in a scatter.
pub(super) fn scatter(schedule: &mut Schedule, place: Place, input: &Blocks, output: Span) {
    place.others().for_each(|to| schedule.send(to, input.of(to)));
    schedule.copy(input.of(place.rank), output);
}

/// Exchanges blocks with one partner after another.
pub(super) fn alltoall(schedule: &mut Schedule, place: Place, input: &Blocks, output: &Blocks) {
    for partner in partners(place) {
        schedule.receive(partner, output.of(partner));
        schedule.send(partner, input.of(partner));
    }
    schedule.copy(input.of(place.rank), output.of(place.rank));
}

/// The same messages as [`alltoall`], so the two can meet. Each block is sent from a copy, which frees its place for
/// the one that arrives. The copies reuse `scratch_bytes` of memory, or the longest block's length if that is more.
pub(super) fn alltoall_in_place(
    schedule: &mut Schedule,
    place: Place,
    blocks: &Blocks,
    scratch_bytes: usize,
) {
    let lengths = || place.others().map(|partner| blocks.of(partner).len);
    let copies = schedule.scratch(scratch_bytes.clamp(lengths().max().unwrap_or(0), lengths().sum()));
    let mut end = 0;
    for partner in partners(place) {
        let block = blocks.of(partner);
        end = if end + block.len <= copies.len { end + block.len } else { block.len };
        let copy = copies.slice(end - block.len..end);
        schedule.copy(block, copy);
        schedule.receive(partner, block);
        schedule.send(partner, copy);
    }
}

/// In round `k`, ranks whose numbers add up to `k` are partners. So they never all converge on one rank.
fn partners(Place { rank, size }: Place) -> impl Iterator<Item = usize> {
    (0..size).map(move |round| (round + size - rank) % size).filter(move |&partner| partner != rank)
}

/// A reduce-scatter in rank order. A rank hears from the ranks below it in descending order, and then from those above
/// it in descending order. It combines each group apart, and joins the two at the end.
pub(super) fn reduce_scatter(
    schedule: &mut Schedule,
    place: Place,
    input: &Blocks,
    output: Span,
    segments: Segments,
) {
    let slots = [(); 2].map(|()| schedule.scratch(segments.longest_bytes(output.len)));
    let last = place.size - 1;
    for index in 0..segments.count {
        let lower = segments.of(output, index);
        let [upper, spare] = slots.map(|slot| slot.slice(0..lower.len));
        schedule.copy(segments.of(input.of(place.rank), index), lower);
        for distance in 1..place.size {
            let (from, to) = (place.behind(distance), place.ahead(distance));
            schedule.receive(from, if from == last { upper } else { spare });
            schedule.send(to, segments.of(input.of(to), index));
            if from != last {
                schedule.combine(spare, if from < place.rank { lower } else { upper });
            }
        }
        if place.rank != last {
            schedule.combine(lower, upper);
            schedule.copy(upper, lower);
        }
    }
}
