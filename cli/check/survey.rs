//! What a check has found out, before anybody judges it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::card::Card;
use crate::run::Absent;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Survey {
    /// By rank.
    pub(super) nodes: Vec<Node>,
    /// One for each direction that was measured.
    pub(super) links: Vec<Link>,
    pub(super) typical: Typical,
    pub(super) seconds: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Node {
    /// Empty if it is not known.
    pub(super) host: String,
    /// The one by which it reaches the others.
    pub(super) card: Option<Card>,
    /// What should be the same on every node, by names such as `kernel.release`.
    pub(super) facts: BTreeMap<String, String>,
    /// Why it took no part, or dropped out.
    pub(super) failure: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Link {
    pub(super) from: usize,
    pub(super) to: usize,
    /// Both ranks are on one host.
    pub(super) is_local: bool,
    pub(super) mbit_per_s: Option<f64>,
    /// The median of half a round trip.
    pub(super) latency_us: Option<f64>,
    /// Packets sent one at a time, which no queue has a reason to drop, and those of them that were lost.
    pub(super) probes: u64,
    pub(super) lost: u64,
    /// Segments sent again at full speed, where a queue may well overflow.
    pub(super) retransmits: u64,
    /// About the largest packet that arrives.
    pub(super) path_mtu: Option<u32>,
    /// Larger ones are dropped without a word, so that TCP stalls.
    pub(super) is_black_hole: bool,
    /// It looked bad only beside other pairs, and both of its nodes have done well alone.
    pub(super) is_crowded: bool,
    pub(super) failure: Option<String>,
}

/// What a sound link shows while all the nodes are busy.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Typical {
    pub(super) mbit_per_s: Option<f64>,
    pub(super) latency_us: Option<f64>,
}

impl Survey {
    /// Nothing could be measured, for want of these ranks.
    pub(super) fn without(size: usize, ranks: &[usize], reason: &str) -> Survey {
        let node =
            |rank| Node { failure: ranks.contains(&rank).then(|| reason.to_owned()), ..Node::default() };
        Survey { nodes: (0..size).map(node).collect(), ..Survey::default() }
    }

    /// Renumbers the nodes by their place among the `hosts` that the user has listed, of which the `absent` had no rank.
    pub(super) fn among(mut self, hosts: &[String], absent: &[Absent]) -> Survey {
        let mut nodes: Vec<_> =
            hosts.iter().map(|host| Node { host: host.clone(), ..Node::default() }).collect();
        for Absent { absent, reason } in absent {
            nodes[*absent].failure = Some(format!("nothing could be started there: {reason}"));
        }
        let places: Vec<_> = (0..nodes.len()).filter(|&place| nodes[place].failure.is_none()).collect();
        for (node, &place) in self.nodes.into_iter().zip(&places) {
            nodes[place] = Node { host: hosts[place].clone(), ..node };
        }
        self.links.iter_mut().for_each(|link| (link.from, link.to) = (places[link.from], places[link.to]));
        Survey { nodes, ..self }
    }

    pub(super) fn living(&self) -> impl Iterator<Item = (usize, &Node)> + Clone {
        self.nodes.iter().enumerate().filter(|(_, node)| node.failure.is_none())
    }

    /// As in `rank 3 (node3)`.
    pub(super) fn name(&self, rank: usize) -> String {
        match self.nodes[rank].host.as_str() {
            "" => format!("rank {rank}"),
            host => format!("rank {rank} ({host})"),
        }
    }
}

impl Link {
    pub(super) fn pair(&self) -> (usize, usize) {
        (self.from.min(self.to), self.from.max(self.to))
    }

    pub(super) fn lost_percent(&self) -> Option<f64> {
        (self.probes > 0).then(|| 100.0 * self.lost as f64 / self.probes as f64)
    }

    /// Takes in a second measurement, for which less else was going on.
    pub(super) fn update(&mut self, again: Link) {
        let best = |a: Option<f64>, b, better: fn(f64, f64) -> f64| a.into_iter().chain(b).reduce(better);
        *self = Link {
            mbit_per_s: best(self.mbit_per_s, again.mbit_per_s, f64::max),
            latency_us: best(self.latency_us, again.latency_us, f64::min),
            ..again
        };
    }
}

impl Typical {
    /// Takes the better quartile, since one bad node of three spoils most of the links.
    pub(super) fn of<'a>(links: impl Iterator<Item = &'a Link> + Clone) -> Typical {
        let between_hosts = links.filter(|link| !link.is_local);
        Typical {
            mbit_per_s: quantile(between_hosts.clone().filter_map(|link| link.mbit_per_s), 0.75),
            latency_us: quantile(between_hosts.filter_map(|link| link.latency_us), 0.25),
        }
    }
}

pub(super) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

fn quantile(values: impl Iterator<Item = f64>, fraction: f64) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    let index = (fraction * values.len().checked_sub(1)? as f64).round() as usize;
    Some(*values.select_nth_unstable_by(index, f64::total_cmp).1)
}
