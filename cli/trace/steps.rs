//! How many spans cover each moment, kept in little memory however many there are and in whatever order they come.
//!
//! A span is added only when it ends, so a long one, such as a receive that was posted at the start, changes the
//! count far in the past. But the times at which the unfinished spans began are known, and few. A later span covers
//! either all or none of the stretch between two such times. So the past can be kept as one summary for each
//! stretch, and the results are still exact.

use super::message::Span;

#[derive(Default)]
pub(super) struct Steps {
    stretches: Vec<Stretch>,
    /// How many were left by the last summary.
    summarised: usize,
}

/// A span includes both of its ends, so at one time the count rises before it falls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Step(i64);

/// Consecutive steps. Counts are relative to the one before the first, and are those after each step.
#[derive(Clone, Copy)]
struct Stretch {
    first: Step,
    last: Step,
    rise: i64,
    highest: i64,
    lowest: i64,
    /// How long the count was at its lowest, between the first step and the last.
    lowest_ns: i64,
}

impl Steps {
    pub(super) fn add(&mut self, span: Span) {
        self.stretches.push(Stretch::of(Step::up(span.from), 1));
        self.stretches.push(Stretch::of(Step::down(span.to), -1));
    }

    /// `kept` are lists of rising times. From here on, a span's ends and the limits given to [`Steps::peaks`] must
    /// be among them, or later than all so far.
    pub(super) fn summarise(&mut self, kept: [&[i64]; 2]) {
        if self.stretches.len() <= 2 * self.summarised {
            return;
        }
        let keeps_any = |from: i64, to: i64| {
            kept.iter().any(|times| {
                times.get(times.partition_point(|&time| time < from)).is_some_and(|&time| time <= to)
            })
        };
        self.sort();
        self.stretches.dedup_by(|next, stretch| {
            let joins = stretch.first == next.last || !keeps_any(stretch.first.time(), next.last.time());
            if joins {
                *stretch = stretch.then(*next);
            }
            joins
        });
        self.summarised = self.stretches.len();
        self.stretches.shrink_to(2 * self.summarised);
    }

    /// For how long the count was above zero.
    pub(super) fn covered_ns(mut self) -> i64 {
        self.sort();
        let all = self.stretches.into_iter().reduce(Stretch::then);
        all.map_or(0, |all| all.last.time() - all.first.time() - all.lowest_ns)
    }

    /// The highest count up to each of these rising limits, since the one before.
    pub(super) fn peaks(mut self, limits: &[i64]) -> Vec<u64> {
        self.sort();
        let (mut stretches, mut count) = (self.stretches.into_iter().peekable(), 0);
        let peak_until = |&limit: &i64| {
            let mut peak = count;
            while let Some(stretch) = stretches.next_if(|stretch| stretch.first <= Step::up(limit)) {
                (peak, count) = (peak.max(count + stretch.highest), count + stretch.rise);
            }
            peak as u64
        };
        limits.iter().map(peak_until).collect()
    }

    fn sort(&mut self) {
        self.stretches.sort_unstable_by_key(|stretch| stretch.first.0);
    }
}

impl Step {
    fn up(time: i64) -> Step {
        Step(2 * time)
    }

    fn down(time: i64) -> Step {
        Step(2 * time + 1)
    }

    fn time(self) -> i64 {
        self.0 >> 1
    }
}

impl Stretch {
    fn of(step: Step, rise: i64) -> Stretch {
        Stretch { first: step, last: step, rise, highest: rise, lowest: rise, lowest_ns: 0 }
    }

    fn then(self, next: Stretch) -> Stretch {
        let lowest = self.lowest.min(self.rise + next.lowest);
        let if_lowest = |count: i64, time_ns: i64| if count == lowest { time_ns } else { 0 };
        Stretch {
            first: self.first,
            last: next.last,
            rise: self.rise + next.rise,
            highest: self.highest.max(self.rise + next.highest),
            lowest,
            lowest_ns: if_lowest(self.lowest, self.lowest_ns)
                + if_lowest(self.rise, next.first.time() - self.last.time())
                + if_lowest(self.rise + next.lowest, next.lowest_ns),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(spans: &[(i64, i64)]) -> Steps {
        let mut steps = Steps::default();
        spans.iter().for_each(|&(from, to)| steps.add(Span { from, to }));
        steps
    }

    #[test]
    fn a_brief_peak_is_kept_and_spans_in_turn_do_not_add_up() {
        let spans = [(10, 13), (11, 13), (12, 13), (110, 120), (130, 140), (150, 350)];
        assert_eq!(steps(&spans).peaks(&[100, 200, 300, 400, 500]), [3, 1, 1, 1, 0]);
        assert_eq!(steps(&spans).covered_ns(), 223);
    }

    #[test]
    fn a_span_that_comes_late_counts_as_if_nothing_had_been_summarised() {
        let early = Vec::from_iter((0..1000).map(|index| (10 * index, 10 * index + index % 23)));
        let (late, limits) = ([(2005, 4000), (4000, 7777)], [3000, 6000, 20_000]);
        let summarised = || {
            let mut steps = steps(&early);
            steps.summarise([&[2005, 4000, 7777], &limits]);
            assert!(steps.stretches.len() < 20);
            late.iter().for_each(|&(from, to)| steps.add(Span { from, to }));
            steps
        };
        let whole = || steps(&[&early[..], &late].concat());
        assert_eq!(summarised().covered_ns(), whole().covered_ns());
        assert_eq!(summarised().peaks(&limits), whole().peaks(&limits));
    }
}
