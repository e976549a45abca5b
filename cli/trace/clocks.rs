//! Putting every host's times on one clock, from the frames that passed between them.
//!
//! No frame arrives before it leaves, so frames one way bound the offset of two clocks from above, and frames the
//! other way from below. The estimate lies midway, and is wrong by half the quickest round trip at most. Where no
//! fixed offset fits, the clocks drift, and the rate that leaves the widest gap is taken. Hosts are then linked to
//! the first by the tightest of those estimates.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::life::{Life, place};

/// Of the frames that leave within this time, only the quickest matters.
const BUCKET_NS: i64 = 50_000_000;

/// Twice the most that Linux lets time synchronisation change a clock's rate by.
const MAX_DRIFT: f64 = 1e-3;

/// How one clock, other than the first rank's, was corrected.
#[derive(Serialize)]
pub(super) struct Alignment {
    pub(super) host: String,
    pub(super) first_rank: u32,
    /// How far it was ahead of the first rank's.
    pub(super) offset_s: f64,
    pub(super) drift_ppm: f64,
    /// The most that this can be wrong by. `None` if no frames link the two, and their wall clocks were trusted.
    pub(super) error_s: Option<f64>,
}

/// Turns one clock's time into another's.
#[derive(Clone, Copy)]
struct Conversion {
    rate: f64,
    shift_ns: f64,
    error_ns: Option<f64>,
}

/// When frames left and when they arrived, each on the clock of that end, by bucket.
type Crossings = BTreeMap<i64, (i64, i64)>;

/// Moves every rank to one clock, on which the first of them starts at zero. A clock is named by the lowest rank
/// that has it, and counts from that rank's origin.
pub(super) fn align(ranks: &mut BTreeMap<u32, Life>) -> Vec<Alignment> {
    let mut names = BTreeMap::new();
    let clock_of: BTreeMap<u32, u32> = (ranks.iter())
        .map(|(&rank, life)| {
            (rank, life.header.clock.as_ref().map_or(rank, |name| *names.entry(name).or_insert(rank)))
        })
        .collect();
    let origin = |rank: u32| ranks[&rank].header.origin_ns as i64;
    let starts: BTreeMap<u32, i64> =
        clock_of.iter().map(|(&rank, &clock)| (rank, origin(rank) - origin(clock))).collect();
    let conversions = link(ranks, &clock_of, &crossings(ranks, &clock_of, &starts));

    let first = *clock_of.keys().next().expect("a job has a rank");
    let describe = |(&clock, conversion): (&u32, &Conversion)| Alignment {
        host: ranks[&clock].header.host.clone(),
        first_rank: clock,
        offset_s: ((origin(clock) - origin(first)) as f64 - conversion.shift_ns) / 1e9,
        drift_ppm: (1.0 / conversion.rate - 1.0) * 1e6,
        error_s: conversion.error_ns.map(|error_ns| error_ns / 1e9),
    };
    let alignments = conversions.iter().skip(1).map(describe).collect();

    let common = |rank: u32, time: i64| conversions[&clock_of[&rank]].apply((starts[&rank] + time) as f64);
    let zero = starts.keys().map(|&rank| common(rank, 0)).fold(f64::MAX, f64::min);
    for (rank, life) in ranks {
        let (conversion, start) = (conversions[&clock_of[rank]], starts[rank]);
        life.retime(|time| ((conversion.apply((start + time) as f64) - zero) as i64).clamp(0, 1 << 61));
    }
    alignments
}

/// By the clocks of sender and receiver.
fn crossings(
    ranks: &BTreeMap<u32, Life>,
    clock_of: &BTreeMap<u32, u32>,
    starts: &BTreeMap<u32, i64>,
) -> BTreeMap<(u32, u32), Crossings> {
    let mut all = BTreeMap::<_, Crossings>::new();
    for (to, receiver) in ranks {
        for (from, lane) in &receiver.lanes {
            let Some(sender) = ranks.get(from).filter(|_| clock_of[from] != clock_of[to]) else { continue };
            let sent = sender.lanes.get(to).map_or(&[][..], |lane| &lane.beacons_sent);
            let beacons = (lane.beacons_heard.iter()).filter_map(|&(number, heard)| {
                Some((sent[place(sent, number, |beacon| beacon.0)?].1, heard))
            });
            let envelopes = (lane.arrivals.iter())
                .filter_map(|arrival| Some((sender.sends[arrival.send? as usize].departed, arrival.time)));
            let (crossings, starts) =
                (all.entry((clock_of[from], clock_of[to])).or_default(), (starts[from], starts[to]));
            for (left, came) in
                beacons.chain(envelopes).map(|(left, came)| (starts.0 + left, starts.1 + came))
            {
                let best = crossings.entry(left / BUCKET_NS).or_insert((left, came));
                if came - left < best.1 - best.0 {
                    *best = (left, came);
                }
            }
        }
    }
    all
}

/// A conversion from each clock to the first, along the path that has the least error.
fn link(
    ranks: &BTreeMap<u32, Life>,
    clock_of: &BTreeMap<u32, u32>,
    crossings: &BTreeMap<(u32, u32), Crossings>,
) -> BTreeMap<u32, Conversion> {
    let clocks: BTreeSet<u32> = clock_of.values().copied().collect();
    let wall_ns = |clock: u32| i128::from(ranks[&clock].header.origin_unix_ns);
    let (mut done, first) = (BTreeMap::new(), *clocks.first().expect("a job has a rank"));
    for &root in &clocks {
        let (shift_ns, error_ns) = ((wall_ns(root) - wall_ns(first)) as f64, (root == first).then_some(0.0));
        let mut frontier = BTreeMap::from([((0, root), Conversion { rate: 1.0, shift_ns, error_ns })]);
        while let Some(((distance, clock), conversion)) = frontier.pop_first() {
            if done.contains_key(&clock) {
                continue;
            }
            done.insert(clock, conversion);
            let unlinked =
                crossings.range((clock, 0)..=(clock, u32::MAX)).filter(|(key, _)| !done.contains_key(&key.1));
            for (&(_, other), out) in unlinked {
                if let Some(step) = crossings.get(&(other, clock)).and_then(|back| fit(out, back)) {
                    let distance = u64::saturating_add(distance, step.error_ns.unwrap_or(0.0) as u64);
                    frontier.insert((distance, other), step.then(conversion));
                }
            }
        }
    }
    done
}

/// The conversion from the far clock to the near one, given frames `out` from the near one and `back`.
fn fit(out: &Crossings, back: &Crossings) -> Option<Conversion> {
    if out.is_empty() || back.is_empty() {
        return None;
    }
    let bounds = |rate: f64| {
        let shift = |near: i64, far: i64| near as f64 - rate * far as f64;
        let least = out.values().map(|&(left, came)| shift(left, came)).fold(f64::MIN, f64::max);
        let most = back.values().map(|&(left, came)| shift(came, left)).fold(f64::MAX, f64::min);
        (least, most)
    };
    let gap = |rate| bounds(rate).1 - bounds(rate).0;
    let mut rate = 1.0;
    if gap(rate) < 0.0 {
        // The gap is concave in the rate.
        let (mut low, mut high) = (1.0 - MAX_DRIFT, 1.0 + MAX_DRIFT);
        for _ in 0..60 {
            let third = (high - low) / 3.0;
            if gap(low + third) < gap(high - third) { low += third } else { high -= third }
        }
        rate = low;
    }
    let (least, most) = bounds(rate);
    Some(Conversion { rate, shift_ns: least.midpoint(most), error_ns: Some((most - least).abs() / 2.0) })
}

impl Conversion {
    fn apply(self, time_ns: f64) -> f64 {
        self.rate * time_ns + self.shift_ns
    }

    fn then(self, next: Conversion) -> Conversion {
        let error_ns = self.error_ns.zip(next.error_ns).map(|(own, next)| own + next);
        Conversion { rate: self.rate * next.rate, shift_ns: next.apply(self.shift_ns), error_ns }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offset_and_drift_are_found_to_within_the_quickest_delay() {
        for drift in [0.0, 40e-6, -300e-6] {
            let far = |near: i64| (near as f64 * (1.0 + drift)) as i64 - 7_000_000_000;
            // A frame each way every second for ten minutes, which takes from 20 us to 2 ms.
            let frames = || (0..600i64).map(|n| (n, n * 1_000_000_000, 20_000 + n * 37 % 100 * 20_000));
            let out = frames().map(|(n, time, delay)| (n, (time, far(time + delay)))).collect();
            let back = frames().map(|(n, time, delay)| (n, (far(time), time + delay))).collect();
            let conversion = fit(&out, &back).unwrap();
            for time in [0, 300_000_000_000, 600_000_000_000] {
                assert!((conversion.apply(far(time) as f64) - time as f64).abs() < 20_000.0, "drift {drift}");
            }
        }
    }
}
