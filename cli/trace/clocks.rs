//! Putting every host's times on one clock, from the frames that passed between them.
//!
//! No frame arrives before it leaves, so frames one way bound the offset of two clocks from above, and frames the
//! other way from below. The estimate lies midway, and is wrong by half the quickest round trip at most. Where no
//! fixed offset fits, the clocks drift, and the rate that leaves the widest gap is taken. Hosts are then linked to
//! the first by the tightest of those estimates.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::merge::{self, Event};
use super::message::{Message, NEVER};
use super::rank::Ranks;

/// Of the frames that leave within this time, only the quickest matters.
const BUCKET_NS: i64 = 50_000_000;

/// So many of the latest buckets are kept whatever they hold, since quicker frames may yet fall into them.
const RECENT_BUCKETS: usize = 32;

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

/// Turns the times in one rank's file into the job's.
#[derive(Clone, Copy)]
pub(super) struct Retiming {
    /// The file's origin on its clock.
    start_ns: i64,
    conversion: Conversion,
    /// When the job started, on the first clock.
    zero_ns: f64,
}

/// The frames from one clock to another that can bound their offset.
#[derive(Default)]
struct Crossings {
    /// When they left and when they arrived, each on the clock of that end, by bucket.
    quickest: BTreeMap<i64, (i64, i64)>,
    /// How many were left by the last pruning.
    pruned: usize,
}

/// Moves every rank to one clock, on which the first of them starts at zero. A clock is named by the lowest rank
/// that has it, and counts from that rank's origin.
pub(super) fn align(ranks: &mut Ranks) -> Vec<Alignment> {
    let mut names = BTreeMap::new();
    let clock_of: BTreeMap<u32, u32> = (ranks.iter())
        .map(|(&rank, file)| {
            (rank, file.header().clock.as_ref().map_or(rank, |name| *names.entry(name).or_insert(rank)))
        })
        .collect();
    let origin = |rank: u32| ranks[&rank].header().origin_ns as i64;
    let starts: BTreeMap<u32, i64> =
        clock_of.iter().map(|(&rank, &clock)| (rank, origin(rank) - origin(clock))).collect();
    let conversions = link(ranks, &clock_of, &crossings(ranks, &clock_of, &starts));

    let first = *clock_of.keys().next().expect("a job has a rank");
    let describe = |(&clock, conversion): (&u32, &Conversion)| Alignment {
        host: ranks[&clock].header().host.clone(),
        first_rank: clock,
        offset_s: ((origin(clock) - origin(first)) as f64 - conversion.shift_ns) / 1e9,
        drift_ppm: (1.0 / conversion.rate - 1.0) * 1e6,
        error_s: conversion.error_ns.map(|error_ns| error_ns / 1e9),
    };
    let alignments = conversions.iter().skip(1).map(describe).collect();

    let common = |rank: u32, time: i64| conversions[&clock_of[&rank]].apply((starts[&rank] + time) as f64);
    let zero_ns = starts.keys().map(|&rank| common(rank, 0)).fold(f64::MAX, f64::min);
    for (rank, file) in ranks {
        file.retime(Retiming { start_ns: starts[rank], conversion: conversions[&clock_of[rank]], zero_ns });
    }
    alignments
}

/// By the clocks of sender and receiver.
fn crossings(
    ranks: &Ranks,
    clock_of: &BTreeMap<u32, u32>,
    starts: &BTreeMap<u32, i64>,
) -> BTreeMap<(u32, u32), Crossings> {
    let mut all = BTreeMap::<_, Crossings>::new();
    if clock_of.values().min() == clock_of.values().max() {
        return all;
    }
    // Ranks start together, so their files' own times are near enough for reading them side by side.
    merge::run(ranks, NEVER, |event| {
        let (sender, receiver, left, came) = match event {
            Event::Beacon { sender, receiver, left, came } => (sender, receiver, left, came),
            Event::Message(&Message { send: Some(send), arrival: Some(arrival), receiver, .. }) => {
                (arrival.source, receiver, send.departed, arrival.time)
            }
            _ => return,
        };
        let clocks = (clock_of[&sender], clock_of[&receiver]);
        if clocks.0 != clocks.1 && left != NEVER {
            all.entry(clocks).or_default().add(starts[&sender] + left, starts[&receiver] + came);
        }
    });
    all
}

/// A conversion from each clock to the first, along the path that has the least error.
fn link(
    ranks: &Ranks,
    clock_of: &BTreeMap<u32, u32>,
    crossings: &BTreeMap<(u32, u32), Crossings>,
) -> BTreeMap<u32, Conversion> {
    let clocks: BTreeSet<u32> = clock_of.values().copied().collect();
    let wall_ns = |clock: u32| i128::from(ranks[&clock].header().origin_unix_ns);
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
    if out.quickest.is_empty() || back.quickest.is_empty() {
        return None;
    }
    let bounds = |rate: f64| {
        let shift = |near: i64, far: i64| near as f64 - rate * far as f64;
        let least = out.quickest.values().map(|&(left, came)| shift(left, came)).fold(f64::MIN, f64::max);
        let most = back.quickest.values().map(|&(left, came)| shift(came, left)).fold(f64::MAX, f64::min);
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

impl Retiming {
    pub(super) const NONE: Retiming = Retiming {
        start_ns: 0,
        conversion: Conversion { rate: 1.0, shift_ns: 0.0, error_ns: None },
        zero_ns: 0.0,
    };

    pub(super) fn apply(&self, time_ns: i64) -> i64 {
        ((self.conversion.apply((self.start_ns + time_ns) as f64) - self.zero_ns) as i64).clamp(0, 1 << 61)
    }
}

impl Crossings {
    fn add(&mut self, left: i64, came: i64) {
        let best = self.quickest.entry(left / BUCKET_NS).or_insert((left, came));
        if (came - left, left) < (best.1 - best.0, best.0) {
            *best = (left, came);
        }
        if self.quickest.len() > 2 * self.pruned.max(RECENT_BUCKETS) {
            self.prune();
        }
    }

    /// Whatever the clocks' rates, the tightest bound comes from a frame on the lower convex hull.
    fn prune(&mut self) {
        let slope_order = |a: (i64, i64), b: (i64, i64), c: (i64, i64)| {
            (i128::from(b.1 - a.1) * i128::from(c.0 - a.0))
                .cmp(&(i128::from(c.1 - a.1) * i128::from(b.0 - a.0)))
        };
        let mut frames = std::mem::take(&mut self.quickest).into_values();
        let (mut hull, old) = (Vec::new(), frames.len() - RECENT_BUCKETS);
        for frame in frames.by_ref().take(old) {
            while matches!(hull[..], [.., before, last] if slope_order(before, last, frame).is_ge()) {
                hull.pop();
            }
            hull.push(frame);
        }
        self.quickest = hull.into_iter().chain(frames).map(|frame| (frame.0 / BUCKET_NS, frame)).collect();
        self.pruned = self.quickest.len();
    }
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
            let (mut out, mut back) = (Crossings::default(), Crossings::default());
            for (time, delay) in (0..600).map(|n| (n * 1_000_000_000, 20_000 + n * 37 % 100 * 20_000)) {
                out.add(time, far(time + delay));
                back.add(far(time), time + delay);
            }
            assert!(out.quickest.len() < 150);
            let conversion = fit(&out, &back).unwrap();
            for time in [0, 300_000_000_000, 600_000_000_000] {
                assert!((conversion.apply(far(time) as f64) - time as f64).abs() < 20_000.0, "drift {drift}");
            }
        }
    }
}
