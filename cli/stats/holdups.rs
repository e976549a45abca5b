//! Why a job is stuck: follows each rank's waits to a rank that waits for nobody, or round a cycle.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::BinaryBytes;
use ringway::{PendingRequest, Stats, WaitingFor};
use serde::Serialize;

use super::job::HasLeft;
use crate::text::{count_of, name_ranks};

/// A wait this long is more than a healthy job shows.
pub(crate) const LONG_US: u64 = 250_000;

/// One rank, at two moments.
pub(crate) struct Observed<'a> {
    pub(crate) host: &'a str,
    pub(crate) before: Option<&'a Stats>,
    pub(crate) now: Result<&'a Stats, &'a anyhow::Error>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Holdup {
    kind: Kind,
    /// Those to look at. A cycle has them in the order in which they wait for each other.
    pub(crate) ranks: Vec<usize>,
    /// The other ranks that wait for them, directly or through others.
    waiters: Vec<usize>,
    pub(crate) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    FullBudget,
    WaitedFor,
    Cycle,
    Silent,
}

/// Who waits for whom.
struct Graph<'a> {
    ranks: &'a [Observed<'a>],
    /// For each rank, its long waits, oldest first. A rank that still moves messages has none.
    waits: Vec<Vec<&'a PendingRequest>>,
    /// For each rank, those that wait for it directly.
    waited_by: Vec<Vec<usize>>,
}

/// Takes every rank of a job, in order. Full budgets come first, and then what holds up the most ranks.
pub(crate) fn find(ranks: &[Observed<'_>]) -> Vec<Holdup> {
    let graph = Graph::new(ranks);
    let mut holdups: Vec<_> = (0..ranks.len()).filter_map(|rank| graph.origin(rank)).collect();
    let mut is_explained = vec![false; ranks.len()];
    holdups.iter().flat_map(|holdup| &holdup.waiters).for_each(|&rank| is_explained[rank] = true);
    holdups.extend(graph.cycles(is_explained));
    if holdups.is_empty() {
        holdups.extend(graph.standstill());
    }
    holdups.sort_by_key(|holdup| std::cmp::Reverse(holdup.waiters.len()));
    graph.full_budgets().chain(holdups).collect()
}

/// A request whose bytes have long been on their way.
pub(crate) fn long_transfer(stats: &Stats) -> Option<&PendingRequest> {
    stats
        .oldest_requests
        .iter()
        .find(|request| request.waiting_for == WaitingFor::Network && request.age_us >= LONG_US)
}

impl<'a> Graph<'a> {
    fn new(ranks: &'a [Observed<'a>]) -> Self {
        let waits: Vec<_> = ranks.iter().map(Observed::long_waits).collect();
        let mut waited_by = vec![Vec::new(); ranks.len()];
        // Who waits for any rank waits for the only one that could still send.
        let mut able = (0..ranks.len()).filter(|&rank| waits[rank].is_empty() && !ranks[rank].has_left());
        let only_sender = able.next().filter(|_| able.next().is_none());
        for (rank, requests) in waits.iter().enumerate() {
            let peers = requests.iter().filter_map(|request| request.peer.or(only_sender));
            peers.filter(|&peer| peer < ranks.len()).for_each(|peer| waited_by[peer].push(rank));
        }
        Self { ranks, waits, waited_by }
    }

    /// A rank that waits for nobody, if others wait for it or it does not answer.
    fn origin(&self, rank: usize) -> Option<Holdup> {
        let observed = &self.ranks[rank];
        let is_silent = observed.now.is_err() && !observed.has_left();
        if !self.waits[rank].is_empty() || (self.waited_by[rank].is_empty() && !is_silent) {
            return None;
        }
        let state = match observed.now {
            Err(error) => error.to_string(),
            Ok(_) if observed.has_moved() => "it is busy with other messages".to_owned(),
            Ok(stats) if long_transfer(stats).is_some() => {
                "its transfers are slow, or have stalled".to_owned()
            }
            Ok(_) => "it is in no wait, so it computes or is stuck outside Ringway".to_owned(),
        };
        let (waiters, name) = (self.waiters_of(&[rank]), self.name(rank));
        let (kind, text) = match waiters.len() {
            0 => (Kind::Silent, format!("Nothing is known of {name}: {state}")),
            1 => (Kind::WaitedFor, format!("Rank {} waits for {name}: {state}", waiters[0])),
            count if count == self.ranks.len() - 1 => {
                (Kind::WaitedFor, format!("Everybody waits for {name}: {state}"))
            }
            count => (Kind::WaitedFor, format!("{count} ranks wait for {name}: {state}")),
        };
        Some(Holdup { kind, ranks: vec![rank], waiters, text })
    }

    /// Walks from each rank along its oldest wait for a named peer, until it meets itself or an earlier walk.
    fn cycles(&self, mut is_seen: Vec<bool>) -> Vec<Holdup> {
        let next = |rank: usize| self.waits[rank].iter().find_map(|request| request.peer);
        let mut cycles = Vec::new();
        for start in 0..self.ranks.len() {
            let (mut path, mut at) = (Vec::new(), Some(start));
            while let Some(rank) = at.filter(|&rank| is_seen.get(rank) == Some(&false)) {
                is_seen[rank] = true;
                path.push(rank);
                at = next(rank);
            }
            let Some(first) = path.iter().position(|&rank| Some(rank) == at) else { continue };
            let ranks = path.split_off(first);
            let steps: Vec<_> = ranks.iter().chain(&ranks[..1]).map(|rank| format!("rank {rank}")).collect();
            let text = format!("Likely deadlock: a cycle of waits, {}", steps.join(" -> "));
            cycles.push(Holdup { kind: Kind::Cycle, waiters: self.waiters_of(&ranks), ranks, text });
        }
        cycles
    }

    /// Every rank waits, and all waits end at receives from any source.
    fn standstill(&self) -> Option<Holdup> {
        let all = 0..self.ranks.len();
        let takes_any = |rank: &usize| self.waits[*rank].iter().any(|request| request.peer.is_none());
        let ranks: Vec<_> = all.clone().filter(takes_any).collect();
        if ranks.is_empty()
            || all.into_iter().any(|rank| self.waits[rank].is_empty() && !self.ranks[rank].has_left())
        {
            return None;
        }
        let text =
            format!("Likely deadlock: every rank waits, {} for a message from any other", name_ranks(&ranks));
        Some(Holdup { kind: Kind::Cycle, waiters: self.waiters_of(&ranks), ranks, text })
    }

    fn full_budgets(&self) -> impl Iterator<Item = Holdup> {
        let mut senders = BTreeMap::<usize, Vec<usize>>::new();
        for (sender, requests) in self.waits.iter().enumerate() {
            let held = requests.iter().filter(|request| request.waiting_for == WaitingFor::Credit);
            held.filter_map(|request| request.peer)
                .for_each(|peer| senders.entry(peer).or_default().push(sender));
        }
        senders.into_iter().filter_map(|(rank, waiters)| {
            let stats = self.ranks.get(rank)?.now.ok()?;
            let [used, budget] = [stats.budget_used_bytes, stats.memory_budget_bytes].map(BinaryBytes);
            let mut text = format!(
                "The memory budget of {} is full for {}, with {used} of {budget} used",
                self.name(rank),
                name_ranks(&waiters)
            );
            if let Some(most) = stats.unexpected.first() {
                let messages = count_of(most.messages as usize, "message");
                text += &format!(
                    ": it has not received {messages} from rank {} with tag {}",
                    most.source, most.tag
                );
            }
            Some(Holdup { kind: Kind::FullBudget, ranks: vec![rank], waiters, text })
        })
    }

    fn waiters_of(&self, origins: &[usize]) -> Vec<usize> {
        let (mut found, mut unvisited) = (std::collections::BTreeSet::new(), origins.to_vec());
        while let Some(rank) = unvisited.pop() {
            unvisited.extend(self.waited_by[rank].iter().filter(|&&waiter| found.insert(waiter)));
        }
        origins.iter().for_each(|origin| _ = found.remove(origin));
        found.into_iter().collect()
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.ranks[rank].host)
    }
}

impl<'a> Observed<'a> {
    fn long_waits(&self) -> Vec<&'a PendingRequest> {
        let requests =
            self.now.ok().filter(|_| !self.has_moved()).into_iter().flat_map(|now| &now.awaited_requests);
        requests.filter(|request| request.age_us >= LONG_US).collect()
    }

    fn has_moved(&self) -> bool {
        let messages = |stats: &Stats| -> u64 {
            let of_peer = |peer: &ringway::PeerStats| {
                peer.sent_messages
                    + peer.received_messages
                    + peer.collective_sent_messages
                    + peer.collective_received_messages
            };
            stats.peers.iter().map(of_peer).sum()
        };
        self.before.zip(self.now.ok()).is_some_and(|(before, now)| messages(before) != messages(now))
    }

    fn has_left(&self) -> bool {
        self.now.is_err_and(|error| error.is::<HasLeft>())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each word lists the peers that one rank waits for, with `*` for any and `-` for none.
    fn holdups(waits: &str) -> Vec<(Kind, Vec<usize>, Vec<usize>)> {
        let stats_of = |word: &str| {
            let request =
                |peer: char| json!({ "peer": peer.to_digit(10), "age_us": LONG_US, "waiting_for": "sender" });
            let requests: Vec<_> = word.chars().filter(|&peer| peer != '-').map(request).collect();
            serde_json::from_value(json!({ "awaited_requests": requests })).unwrap()
        };
        let stats: Vec<Stats> = waits.split(' ').map(stats_of).collect();
        let ranks: Vec<_> =
            stats.iter().map(|now| Observed { host: "a", before: None, now: Ok(now) }).collect();
        find(&ranks).into_iter().map(|holdup| (holdup.kind, holdup.ranks, holdup.waiters)).collect()
    }

    #[test]
    fn waits_are_followed_to_the_ranks_that_wait_for_nobody() {
        assert_eq!(holdups("- - -"), []);
        assert_eq!(holdups("1 03 1 -"), [(Kind::WaitedFor, vec![3], vec![0, 1, 2])]);
        assert_eq!(
            holdups("- 0 - 2 3"),
            [(Kind::WaitedFor, vec![2], vec![3, 4]), (Kind::WaitedFor, vec![0], vec![1])]
        );
    }

    #[test]
    fn a_cycle_is_named_in_order_without_the_ranks_that_hang_on_it() {
        assert_eq!(holdups("3 2 3 1 -"), [(Kind::Cycle, vec![3, 1, 2], vec![0])]);
        assert_eq!(holdups("0"), [(Kind::Cycle, vec![0], vec![])]);
    }

    #[test]
    fn a_wait_for_any_rank_counts_only_when_at_most_one_could_send() {
        assert_eq!(holdups("* - -"), []);
        assert_eq!(holdups("* 0 -"), [(Kind::WaitedFor, vec![2], vec![0, 1])]);
        assert_eq!(holdups("* 0 0"), [(Kind::Cycle, vec![0], vec![1, 2])]);
    }
}
