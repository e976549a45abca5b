//! Algorithms in which each block goes straight to the rank that needs it.
//!
//! Empty blocks are sent too. Only then can a receiver tell that its sender counted differently.

use super::layout::{Blocks, Place};
use super::{Schedule, Span};

/// The root's part in a gather.
pub(super) fn collect(schedule: &mut Schedule, place: Place, input: Span, output: &Blocks) {
    for from in (1..place.size).map(|distance| place.ahead(distance)) {
        schedule.receive(from, output.of(from));
    }
    schedule.copy(input, output.of(place.rank));
}

/// The root's part in a scatter.
pub(super) fn deal(schedule: &mut Schedule, place: Place, input: &Blocks, output: Span) {
    for to in (1..place.size).map(|distance| place.ahead(distance)) {
        schedule.send(to, input.of(to));
    }
    schedule.copy(input.of(place.rank), output);
}

/// Every rank starts with a different partner, so that they do not all converge on one.
pub(super) fn alltoall(schedule: &mut Schedule, place: Place, input: &Blocks, output: &Blocks) {
    for distance in 1..place.size {
        let (from, to) = (place.behind(distance), place.ahead(distance));
        schedule.receive(from, output.of(from));
        schedule.send(to, input.of(to));
    }
    schedule.copy(input.of(place.rank), output.of(place.rank));
}
