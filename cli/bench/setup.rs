//! What a measurement was made on: hosts, cards, cores, lanes and ways of sending.

use std::collections::BTreeSet;
use std::iter;

use ringway::{LaneKind, Stats};
use ringway_transport::placement::CpuList;
use serde::{Deserialize, Serialize};

use crate::card::Card;
use crate::text::{name_ranks, printable, ranges};

/// A way of sending is named if it carried this share of the bytes.
const LEAST_SHARE: f64 = 0.1;

/// How many groups of ranks the text describes.
const SHOWN_PLACES: usize = 8;

const WAYS: [&str; 6] = ["zero-copy", "lent", "copied", "eager", "ring", "fetched"];

/// One rank's part of a setup.
#[derive(Serialize, Deserialize)]
pub(super) struct Observation {
    place: Place,
    lanes: Vec<LaneKind>,
    counters: Counters,
}

/// What a rank has sent, in each of the [`WAYS`], and how many segments twice.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Counters {
    bytes: [u64; WAYS.len()],
    retransmits: u64,
}

#[derive(Serialize, Deserialize)]
struct Place {
    rank: usize,
    host: String,
    /// The one that leads to other hosts, or else loopback. Shared memory takes none.
    card: Option<Card>,
    backend: String,
    /// Where the measuring thread may run, and where the progress threads are pinned.
    cores: String,
    progress_cores: Vec<usize>,
}

#[derive(Serialize)]
pub(super) struct Setup {
    version: &'static str,
    hosts: Vec<String>,
    lanes: Vec<LaneKind>,
    pub(super) way: String,
    pub(super) retransmits: u64,
    places: Vec<Place>,
}

impl Counters {
    pub(super) fn of(stats: &Stats) -> Self {
        let bytes = [
            stats.zero_copy_bytes,
            stats.lent_bytes,
            stats.copied_bytes.saturating_sub(stats.control_bytes),
            stats.control_bytes,
            stats.shared_sent_ring_bytes,
            stats.shared_lent_bytes,
        ];
        Self { bytes, retransmits: stats.peers.iter().map(|peer| peer.retransmits).sum() }
    }
}

impl Observation {
    /// Covers the time since `earlier`, and the lanes to the ranks that `is_measured`.
    pub(super) fn new(stats: Stats, earlier: Counters, is_measured: impl Fn(usize) -> bool) -> Self {
        let (now, peers) = (Counters::of(&stats), stats.peers.iter().filter(|peer| is_measured(peer.rank)));
        let card = Card::leading_to(peers.clone());
        Self {
            lanes: distinct(peers.filter_map(|peer| peer.lane)),
            counters: Counters {
                bytes: std::array::from_fn(|way| now.bytes[way].saturating_sub(earlier.bytes[way])),
                retransmits: now.retransmits.saturating_sub(earlier.retransmits),
            },
            place: Place {
                rank: stats.rank,
                host: stats.host,
                card,
                backend: stats.backend,
                cores: CpuList::of_calling_thread().unwrap_or_default().to_string(),
                progress_cores: stats.pinned_cpus,
            },
        }
    }
}

impl Setup {
    pub(super) fn new(ranks: Vec<Observation>) -> Self {
        let bytes = |way: usize| ranks.iter().map(|rank| rank.counters.bytes[way] as f64).sum::<f64>();
        let all_bytes: f64 = (0..WAYS.len()).map(bytes).sum();
        let ways: Vec<_> = (0..WAYS.len())
            .filter(|&way| bytes(way) > LEAST_SHARE * all_bytes)
            .map(|way| WAYS[way])
            .collect();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            hosts: distinct(ranks.iter().map(|rank| rank.place.host.clone())),
            lanes: distinct(ranks.iter().flat_map(|rank| rank.lanes.clone())),
            way: if ways.is_empty() { "none".to_owned() } else { ways.join("+") },
            retransmits: ranks.iter().map(|rank| rank.counters.retransmits).sum(),
            places: ranks.into_iter().map(|rank| rank.place).collect(),
        }
    }

    pub(super) fn is_one_host(&self) -> bool {
        self.places.iter().all(|place| place.card.as_ref().is_none_or(|card| card.address.is_loopback()))
    }

    /// Describes several measurements of one job, in a few lines.
    pub(super) fn describe(setups: &[&Setup]) -> Vec<String> {
        let last = setups[setups.len() - 1];
        let lanes =
            last.lanes.iter().map(|&lane| if lane == LaneKind::Tcp { "TCP" } else { "shared memory" });
        let first_line = format!(
            "Ringway {} over {}; ways of sending: {}; segments sent again: {}",
            last.version,
            lanes.collect::<Vec<_>>().join(" and "),
            distinct(setups.iter().flat_map(|setup| setup.way.split('+'))).join(", "),
            setups.iter().map(|setup| setup.retransmits).sum::<u64>()
        );
        // A pair gets a line for each rank, and a larger job one for each host.
        let groups: Vec<_> = last
            .places
            .chunk_by(|a, b| last.places.len() > 2 && (&a.host, &a.card) == (&b.host, &b.card))
            .collect();
        let more =
            (groups.len() > SHOWN_PLACES).then(|| format!("and {} more hosts", groups.len() - SHOWN_PLACES));
        iter::once(first_line)
            .chain(groups.into_iter().take(SHOWN_PLACES).map(describe_group))
            .chain(more)
            .collect()
    }
}

fn describe_group(places: &[Place]) -> String {
    let Place { host, card, backend, .. } = &places[0];
    let ranks = name_ranks(&Vec::from_iter(places.iter().map(|place| place.rank)));
    let card = card.as_ref().map_or(String::new(), |card| format!(" ({card})"));
    let cores = distinct(places.iter().map(|place| place.cores.as_str())).join(";");
    let pinned: BTreeSet<_> = places.iter().flat_map(|place| place.progress_cores.clone()).collect();
    let progress =
        if pinned.is_empty() { "not pinned".to_owned() } else { format!("on CPU {}", ranges(pinned)) };
    printable(&format!("{ranks} on {host}{card}: measuring on CPU {cores}, {backend} {progress}"))
}

/// In the order of their first appearance.
fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut found = Vec::new();
    for item in items {
        if !found.contains(&item) {
            found.push(item);
        }
    }
    found
}
