//! Algorithms for small data, in which the distance between partners doubles with each round.

use super::layout::{Blocks, Place};
use super::{Schedule, Span, Step};

/// The dissemination barrier: after round `k`, a rank has heard indirectly from the `2^k` behind it.
pub(super) fn barrier(schedule: &mut Schedule, place: Place) {
    let nothing = schedule.scratch(0);
    for distance in place.doubling_distances() {
        schedule.receive(place.behind(distance), nothing);
        schedule.send(place.ahead(distance), nothing);
        schedule.steps.push(Step::AwaitReceives);
    }
}

/// Recursive doubling among a power of two of the ranks. To get down to that number, some of the lowest ranks form
/// pairs, in which the odd one works for both. Each partial result covers consecutive ranks.
///
/// Partners combine the same two values, and must get the same bits. With `in_rank_order` both put the lower ranks'
/// value on the left. Without it the operation must commute to the bit, and a copy is saved.
pub(super) fn allreduce(
    schedule: &mut Schedule,
    place: Place,
    input: Span,
    output: Span,
    in_rank_order: bool,
) {
    let Place { rank, size } = place;
    let workers = 1 << size.ilog2();
    let pairs = size - workers;
    let is_paired = rank < 2 * pairs;
    if is_paired && rank.is_multiple_of(2) {
        schedule.send(rank + 1, input);
        schedule.receive(rank + 1, output);
        return;
    }
    let (mut total, mut incoming) = (output, schedule.scratch(output.len));
    schedule.copy(input, total);
    if is_paired {
        schedule.receive(rank - 1, incoming);
        schedule.combine(incoming, total);
    }
    let worker = if is_paired { rank / 2 } else { rank - pairs };
    for distance in (Place { rank: worker, size: workers }).doubling_distances() {
        let other = worker ^ distance;
        let partner = if other < pairs { 2 * other + 1 } else { other + pairs };
        schedule.receive(partner, incoming);
        schedule.send(partner, total);
        if in_rank_order && partner > rank {
            std::mem::swap(&mut total, &mut incoming);
        }
        schedule.combine(incoming, total);
    }
    if is_paired {
        schedule.send(rank - 1, total);
    }
    schedule.copy(total, output);
}

/// Bruck's allgather. A rank keeps the blocks in scratch memory starting with its own, so what it has
/// so far is always one run of bytes.
pub(super) fn allgather(schedule: &mut Schedule, place: Place, input: Span, output: &Blocks) {
    let rotated = schedule.scratch(output.total_bytes());
    let bytes_in_first =
        |blocks: usize| (0..blocks).map(|index| output.of(place.ahead(index)).len).sum::<usize>();
    schedule.copy(input, rotated.slice(0..input.len));
    for distance in place.doubling_distances() {
        let blocks = distance.min(place.size - distance);
        let missing = bytes_in_first(distance)..bytes_in_first(distance + blocks);
        schedule.receive(place.ahead(distance), rotated.slice(missing));
        schedule.send(place.behind(distance), rotated.slice(0..bytes_in_first(blocks)));
    }
    schedule.copy(input, output.of(place.rank));
    for (target, source) in output.paired_with(rotated.slice(input.len..rotated.len), place.others()) {
        schedule.copy(source, target);
    }
}

/// Bruck's alltoall. A block that must travel `n` ranks ahead makes one hop for each bit set in `n`.
pub(super) fn alltoall(schedule: &mut Schedule, place: Place, input: &Blocks, output: &Blocks) {
    let block_bytes = input.of(0).len;
    let nth = |span: Span, index: usize| span.slice(index * block_bytes..(index + 1) * block_bytes);
    let outgoing = schedule.scratch(place.size / 2 * block_bytes);
    let incoming = schedule.scratch(outgoing.len);
    // A block's `offset` is the distance from its sender to its receiver, and a rank has one block of each offset at any
    // time. Between hops, that is kept in the part of the output where this rank's own block of that offset belongs.
    let kept = |offset: usize| output.of(place.behind(offset));
    schedule.copy(input.of(place.rank), kept(0));
    for distance in place.doubling_distances() {
        let hopping = || (1..place.size).filter(|offset| offset & distance != 0).enumerate();
        let packed = 0..hopping().count() * block_bytes;
        schedule.receive(place.behind(distance), incoming.slice(packed.clone()));
        for (index, offset) in hopping() {
            let is_first_hop = offset.is_multiple_of(distance);
            let source = if is_first_hop { input.of(place.ahead(offset)) } else { kept(offset) };
            schedule.copy(source, nth(outgoing, index));
        }
        schedule.send(place.ahead(distance), outgoing.slice(packed));
        for (index, offset) in hopping() {
            schedule.copy(nth(incoming, index), kept(offset));
        }
    }
}
