//! The ranks that have registered at the rendezvous, and what their connections showed about the network.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use ringway_protocol::Rank;

use super::Attempt;
use super::message::{Absent, MAX_NAMED};
use crate::startup::deadline::Deadline;
use crate::startup::rank_info::{HostId, RankInfo};
use crate::startup::roster::{Roster, Seed};

pub(super) struct Registry {
    size: u32,
    entries: BTreeMap<Rank, Entry>,
    /// The highest restart count seen from each node.
    restarts: HashMap<(HostId, Rank), u32>,
    /// The addresses that carried a connection between two hosts.
    proven: HashSet<IpAddr>,
}

pub(super) struct Entry {
    pub(super) info: RankInfo,
    pub(super) attempt: Attempt,
    pub(super) deadline: Deadline,
}

/// What became of a registration.
pub(super) enum Admission {
    /// These ranks belonged to an earlier attempt on the same node, and were removed.
    Admitted {
        superseded: Vec<Rank>,
    },
    Superseded,
    RankTaken,
}

impl Registry {
    pub(super) fn new(size: u32) -> Self {
        Self { size, entries: BTreeMap::new(), restarts: HashMap::new(), proven: HashSet::new() }
    }

    /// A process may register again, which replaces its entry.
    pub(super) fn admit(&mut self, rank: Rank, entry: Entry) -> Admission {
        let node = entry.node();
        let known_restarts = self.restarts.get(&node).copied().unwrap_or(entry.attempt.restarts);
        let superseded = match entry.attempt.restarts.cmp(&known_restarts) {
            Ordering::Less => return Admission::Superseded,
            Ordering::Equal => Vec::new(),
            Ordering::Greater => {
                self.entries.iter().filter(|(_, old)| old.node() == node).map(|(&rank, _)| rank).collect()
            }
        };
        if self.is_taken(rank, &entry.info) && !superseded.contains(&rank) {
            return Admission::RankTaken;
        }
        superseded.iter().for_each(|&rank| self.remove(rank));
        self.restarts.insert(node, entry.attempt.restarts);
        self.entries.insert(rank, entry);
        Admission::Admitted { superseded }
    }

    pub(super) fn remove(&mut self, rank: Rank) {
        self.entries.remove(&rank);
    }

    /// Notes that `ip` has carried a connection between two hosts. Gives whether that was not known before.
    pub(super) fn prove(&mut self, ip: IpAddr) -> bool {
        self.proven.insert(ip)
    }

    /// Whether another process than the owner of `info` has registered as `rank`.
    pub(super) fn is_taken(&self, rank: Rank, info: &RankInfo) -> bool {
        self.entries.get(&rank).is_some_and(|known| !known.info.is_same_process(info))
    }

    pub(super) fn is_complete(&self) -> bool {
        self.entries.len() == self.size as usize
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Deadline> {
        self.entries.values().map(|entry| entry.deadline)
    }

    pub(super) fn absent(&self) -> Absent {
        let after_each = [0].into_iter().chain(self.entries.keys().map(|rank| rank + 1));
        let next = self.entries.keys().chain([&self.size]);
        let gaps = after_each.zip(next).flat_map(|(from, &next)| from..next);
        Absent { count: self.size - self.entries.len() as u32, lowest: gaps.take(MAX_NAMED).collect() }
    }

    /// Every rank must have registered.
    pub(super) fn roster(&self, seed: Seed) -> Roster {
        let infos = self.entries.values().map(|entry| {
            let mut info = entry.info.clone();
            for address in &mut info.host.addresses {
                address.proven = self.proven.contains(&address.ip);
            }
            info
        });
        Roster::new(seed, infos)
    }
}

impl Entry {
    fn node(&self) -> (HostId, Rank) {
        (self.info.host.id, self.attempt.node)
    }
}
