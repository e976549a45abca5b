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

/// Recursive doubling among a power of two of the ranks. Each of the others leaves its work to one of those.
///
/// Partners combine the same two values, and every operation is commutative to the bit, so all ranks
/// reach the same result.
pub(super) fn allreduce(schedule: &mut Schedule, place: Place, data: Span) {
    let Place { rank, size } = place;
    let core = 1 << size.ilog2();
    if rank >= core {
        schedule.send(rank - core, data);
        schedule.receive(rank - core, data);
        return;
    }
    let incoming = schedule.scratch(data.len);
    let guest = Some(rank + core).filter(|&guest| guest < size);
    if let Some(guest) = guest {
        schedule.receive(guest, incoming);
        schedule.combine(incoming, data);
    }
    for distance in (Place { rank, size: core }).doubling_distances() {
        schedule.receive(rank ^ distance, incoming);
        schedule.send(rank ^ distance, data);
        schedule.combine(incoming, data);
    }
    if let Some(guest) = guest {
        schedule.send(guest, data);
    }
}

/// Bruck's allgather. A rank keeps the blocks in scratch memory starting with its own, so what it has
/// so far is always one run of bytes.
pub(super) fn allgather(schedule: &mut Schedule, place: Place, input: Span, output: &Blocks) {
    let rotated = schedule.scratch(output.whole.len);
    let bytes_in_first =
        |blocks: usize| (0..blocks).map(|index| output.of(place.ahead(index)).len).sum::<usize>();
    schedule.copy(input, rotated.slice(0..input.len));
    for distance in place.doubling_distances() {
        let blocks = distance.min(place.size - distance);
        let missing = bytes_in_first(distance)..bytes_in_first(distance + blocks);
        schedule.receive(place.ahead(distance), rotated.slice(missing));
        schedule.send(place.behind(distance), rotated.slice(0..bytes_in_first(blocks)));
    }
    for (target, source) in output.beside_rotated(rotated, place.rank) {
        schedule.copy(source, target);
    }
}

/// Bruck's alltoall. A block that must travel `n` ranks ahead makes one hop for each bit set in `n`.
pub(super) fn alltoall(schedule: &mut Schedule, place: Place, input: &Blocks, output: &Blocks) {
    let block_bytes = input.of(0).len;
    let nth = |span: Span, index: usize| span.slice(index * block_bytes..(index + 1) * block_bytes);
    let outgoing = schedule.scratch(place.size / 2 * block_bytes);
    let incoming = schedule.scratch(outgoing.len);
    // The block with `n` ranks to travel in all rests, between hops, where the last such block belongs.
    let resting = |journey: usize| output.of(place.behind(journey));
    schedule.copy(input.of(place.rank), resting(0));
    for distance in place.doubling_distances() {
        let hopping = || (1..place.size).filter(|journey| journey & distance != 0).enumerate();
        let packed = 0..hopping().count() * block_bytes;
        schedule.receive(place.behind(distance), incoming.slice(packed.clone()));
        for (index, journey) in hopping() {
            let is_first_hop = journey.is_multiple_of(distance);
            let source = if is_first_hop { input.of(place.ahead(journey)) } else { resting(journey) };
            schedule.copy(source, nth(outgoing, index));
        }
        schedule.send(place.ahead(distance), outgoing.slice(packed));
        for (index, journey) in hopping() {
            schedule.copy(nth(incoming, index), resting(journey));
        }
    }
}
