//! How many progress threads and bulk lanes a rank has, where the settings leave that to the engine.

use crate::config::Settings;

/// One lane on one thread stops near 40 Gbit/s, and slower processors sooner.
const LANE_MBIT: u32 = 25_000;
const MAX_LANES: usize = 16;

/// The network cards that lead to other hosts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cards {
    pub(crate) count: usize,
    /// Their speeds together, or 0 if the driver does not say.
    pub(crate) speed_mbit: u32,
}

/// The CPUs that a rank can count on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CpuShare {
    /// How many progress threads can have one each.
    pub(crate) for_threads: usize,
    /// Whether the application's thread has another.
    pub(crate) has_one_for_caller: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Parallelism {
    pub(crate) progress_threads: usize,
    pub(crate) bulk_lanes: usize,
    /// A caller that waits takes over a lane that its progress thread cannot keep up with.
    pub(crate) callers_help: bool,
    pub(crate) reason: String,
}

impl Parallelism {
    pub(crate) fn choose(settings: &Settings, cards: Cards, cpus: CpuShare) -> Parallelism {
        let to_fill = (cards.speed_mbit.div_ceil(LANE_MBIT) as usize).max(cards.count).clamp(1, MAX_LANES);
        let progress_threads = settings
            .progress_threads
            .unwrap_or(settings.bulk_lanes.unwrap_or(to_fill).min(cpus.for_threads).max(1));
        // More lanes than there are CPUs to copy from them gain nothing, unless each has a card of its own.
        let copiers = progress_threads + usize::from(cpus.has_one_for_caller);
        let bulk_lanes = settings.bulk_lanes.unwrap_or(to_fill.min(copiers.max(cards.count)));
        let network = match cards {
            _ if settings.bulk_lanes.is_some() => format!("bulk_lanes = {bulk_lanes}"),
            Cards { count: 0, .. } => "no card leads to another host".to_owned(),
            Cards { count: 1, speed_mbit: 0 } => "the card's speed is not known".to_owned(),
            Cards { count, speed_mbit: 0 } => format!("there are {count} cards of unknown speed"),
            Cards { speed_mbit, .. } => {
                format!("{} Gbit/s takes {}", f64::from(speed_mbit) / 1000.0, count_of(to_fill, "lane"))
            }
        };
        let machine = match settings.progress_threads {
            Some(threads) => format!("progress_threads = {threads}"),
            None => format!("this rank has {} to spare", count_of(cpus.for_threads, "CPU")),
        };
        let reason = format!("{network}, and {machine}");
        Parallelism { progress_threads, bulk_lanes, callers_help: cpus.has_one_for_caller, reason }
    }
}

fn count_of(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    /// The threads and lanes of a rank that has so many CPUs to spare, and one more for itself.
    fn choice(config: Config, count: usize, gbit: u32, for_threads: usize) -> (usize, usize) {
        let cpus = CpuShare { for_threads, has_one_for_caller: for_threads > 0 };
        let cards = Cards { count, speed_mbit: gbit * 1000 };
        let chosen = Parallelism::choose(&config.resolve().unwrap(), cards, cpus);
        (chosen.progress_threads, chosen.bulk_lanes)
    }

    #[test]
    fn a_faster_card_gets_more_lanes_as_far_as_there_are_cpus_to_copy() {
        let auto = |gbit, for_threads| choice(Config::default(), 1, gbit, for_threads);
        assert_eq!([0, 1, 25, 40, 100, 800].map(|gbit| auto(gbit, 32).1), [1, 1, 1, 2, 4, 16]);
        assert_eq!([0, 1, 2, 32].map(|cpus| auto(100, cpus)), [(1, 1), (1, 2), (2, 3), (4, 4)]);
    }

    #[test]
    fn every_listed_card_gets_a_lane() {
        assert_eq!(choice(Config::default(), 3, 3, 0), (1, 3));
    }

    #[test]
    fn a_setting_stands_and_the_other_follows_it() {
        assert_eq!(choice(Config::default().bulk_lanes(3), 1, 1, 8), (3, 3));
        assert_eq!(choice(Config::default().progress_threads(1), 1, 400, 8), (1, 2));
        assert_eq!(choice(Config::default().progress_threads(5).bulk_lanes(1), 1, 400, 0), (5, 1));
    }
}
