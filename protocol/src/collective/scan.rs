//! Scans: each rank gets the combined values of the ranks up to itself.
//!
//! Whatever a rank receives covers ranks just below those that it has combined so far. So both algorithms keep to
//! rank order, and suit an operation that does not commute.

use super::layout::{Place, Segments};
use super::{Schedule, Span};

/// In one round, the rank that a partial result comes from, and the one that this rank's goes to.
struct Round {
    from: Option<usize>,
    to: Option<usize>,
}

/// One rank's rounds in a scan.
pub(super) struct Scan(Vec<Round>);

impl Scan {
    /// Hillis and Steele's scan: in round `k`, each rank sends what it has to the rank `2^k` above.
    pub(super) fn doubling(place: Place) -> Self {
        Self(place.doubling_distances().map(|distance| Round::at(place, distance)).collect())
    }

    /// Each rank waits for the one below, and then sends to the one above. Segments follow each other up the chain.
    pub(super) fn chain(place: Place) -> Self {
        let Round { from, to } = Round::at(place, 1);
        Self(vec![Round { from, to: None }, Round { from: None, to }])
    }

    /// The output includes this rank's own input.
    pub(super) fn inclusive(&self, schedule: &mut Schedule, input: Span, output: Span, segments: Segments) {
        let scratch = schedule.scratch(segments.longest_bytes(input.len));
        for index in 0..segments.count {
            let partial = segments.of(output, index);
            let incoming = scratch.slice(0..partial.len);
            schedule.copy(segments.of(input, index), partial);
            for round in &self.0 {
                round.exchange(schedule, incoming, partial);
                if round.from.is_some() {
                    schedule.combine(incoming, partial);
                }
            }
        }
    }

    /// The output leaves out this rank's own input. What the rank passes on includes it, and is kept apart.
    pub(super) fn exclusive(&self, schedule: &mut Schedule, input: Span, output: Span, segments: Segments) {
        let Some(first_receive) = self.0.iter().position(|round| round.from.is_some()) else {
            for index in 0..segments.count {
                self.0
                    .iter()
                    .flat_map(|round| round.to)
                    .for_each(|to| schedule.send(to, segments.of(input, index)));
            }
            return;
        };
        let last_send = self.0.iter().rposition(|round| round.to.is_some());
        // With two for partial results, one segment can be prepared while the last is still being sent.
        let [spare, partials @ ..] = [(); 3].map(|()| schedule.scratch(segments.longest_bytes(input.len)));
        for index in 0..segments.count {
            let result = segments.of(output, index);
            let partial = partials[index % 2].slice(0..result.len);
            if last_send.is_some() {
                schedule.copy(segments.of(input, index), partial);
            }
            for (nth, round) in self.0.iter().enumerate() {
                let incoming = if nth == first_receive { result } else { spare.slice(0..result.len) };
                round.exchange(schedule, incoming, partial);
                if round.from.is_some() && last_send.is_some_and(|last| nth < last) {
                    schedule.combine(incoming, partial);
                }
                if round.from.is_some() && nth != first_receive {
                    schedule.combine(incoming, result);
                }
            }
        }
    }
}

impl Round {
    fn at(Place { rank, size }: Place, distance: usize) -> Self {
        Self { from: rank.checked_sub(distance), to: Some(rank + distance).filter(|&to| to < size) }
    }

    fn exchange(&self, schedule: &mut Schedule, incoming: Span, outgoing: Span) {
        self.from.into_iter().for_each(|from| schedule.receive(from, incoming));
        self.to.into_iter().for_each(|to| schedule.send(to, outgoing));
    }
}
