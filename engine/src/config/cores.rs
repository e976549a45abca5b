//! The grammar of the settings `cores` and `compute_cores`.

use std::ops::RangeInclusive;

use ringway_transport::placement::CpuList;

use super::values::Parsed;
use crate::units::parse_whole;

/// Where one kind of thread of a machine's ranks runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cores {
    /// One place, which the local ranks divide among themselves.
    Shared(Place),
    /// A place for each local rank, in order.
    PerLocalRank(Vec<Place>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Inside the rank's allocation.
    Auto,
    /// Wherever the scheduler likes.
    Unpinned,
    /// These CPUs, in the order written.
    Cpus(Vec<RangeInclusive<usize>>),
    /// In one part of the machine, with memory to match.
    Near(Part),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// The CPUs of a NUMA node.
    Numa(usize),
    /// The CPUs that share a level 3 cache.
    L3(usize),
    /// The CPUs nearest to a network interface.
    Nic(String),
}

pub(super) fn parse(text: &str) -> Parsed<Cores> {
    let cores = if text.contains(';') {
        text.split_terminator(';').map(place).collect::<Option<_>>().map(Cores::PerLocalRank)
    } else {
        place(text).map(Cores::Shared)
    };
    cores.ok_or_else(|| {
        format!(
            "expected auto, none, CPUs below {} such as 2,3 or 4-7, numa:N, l3:N or nic:NAME; \
             or one of those for each local rank, separated by semicolons",
            CpuList::CAPACITY
        )
    })
}

fn place(text: &str) -> Option<Place> {
    let (kind, argument) =
        text.split_once(':').map_or((text, None), |(kind, rest)| (kind, Some(rest.trim())));
    match (kind.trim().to_ascii_lowercase().as_str(), argument) {
        ("auto", None) => Some(Place::Auto),
        ("none" | "off", None) => Some(Place::Unpinned),
        ("numa", Some(node)) => parse_whole(node).map(Part::Numa).map(Place::Near),
        ("l3", Some(cache)) => parse_whole(cache).map(Part::L3).map(Place::Near),
        ("nic", Some(name)) => {
            let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_graphic() && c != ',');
            plain.then(|| Place::Near(Part::Nic(name.to_owned())))
        }
        (list, None) if !list.is_empty() => {
            list.split_terminator(',').map(cpu_range).collect::<Option<_>>().map(Place::Cpus)
        }
        _ => None,
    }
}

fn cpu_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (parse_whole(first)?, parse_whole(last)?);
    (first <= last && last < CpuList::CAPACITY).then_some(first..=last)
}
