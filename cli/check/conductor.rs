//! The rounds of a check. Rank 0 says who measures with whom, and the others do as they are told.
//!
//! Every pair is measured once, in rounds of disjoint pairs. Whatever stands out is measured again with only the other doubtful
//! pairs at work, and then alone, so that a busy moment or a shared uplink makes no suspect. No pass has more than four rounds
//! for each node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ringway::Comm;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::judge;
use super::pair::{self, Half, Meter, Task};
use super::survey::{Link, Node, Survey, Typical};
use crate::card::Card;

/// Each task takes the next two tags after these.
const GREETING: u64 = 0;
const CONTROL: u64 = 1;

const GREETING_TIME: Duration = Duration::from_secs(4);

/// How long a rank has to answer, beyond the time for its task.
const SLACK: Duration = Duration::from_secs(5);

/// So many looks that a bad partner has spoilt count as one.
const WHOLE_LOOK: u32 = 2;

type Pair = (usize, usize);

#[derive(Serialize, Deserialize)]
enum Order {
    Introduce { rounds: usize },
    Measure(Task),
    Exit(u8),
}

struct Conductor<'a> {
    world: &'a Comm,
    meter: Meter<'a>,
    nodes: Vec<Node>,
    /// By sender and receiver.
    links: BTreeMap<Pair, Link>,
    last_tag: u64,
    progress: ProgressBar,
}

/// Calls `deliver` on rank 0, or on rank 1 if rank 0 is lost. Gives the exit code that it gave.
pub(super) fn take_part(
    world: &Comm,
    facts: BTreeMap<String, String>,
    rounds: Option<u32>,
    deliver: impl FnOnce(&Survey) -> Result<u8>,
) -> Result<u8> {
    if world.rank() > 0 {
        return follow(world, &facts).or_else(|error| match world.rank() {
            1 => deliver(&Survey::without(world.size(), &[0], &format!("rank 1 has lost it: {error:#}"))),
            _ => Err(error.context("the check cannot go on without rank 0")),
        });
    }
    let rounds = rounds.map_or(usize::MAX, |rounds| rounds as usize).min(all_rounds(world.size()));
    let style = ProgressStyle::with_template("{bar:30} round {pos} of {len}")?;
    let progress = ProgressBar::new(rounds as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let nodes = vec![Node::default(); world.size()];
    let conductor =
        Conductor { world, meter: Meter::new(world), nodes, links: BTreeMap::new(), last_tag: 0, progress };
    let code = deliver(&conductor.survey(facts, rounds));
    // Only now, since a launcher may end the job at the first rank that fails.
    let deadline = Instant::now() + Duration::from_secs(1);
    let exit = Order::Exit(*code.as_ref().unwrap_or(&1));
    (1..world.size()).for_each(|rank| _ = control(world, rank, Some(deadline)).send(&exit));
    code
}

fn follow(world: &Comm, facts: &BTreeMap<String, String>) -> Result<u8> {
    let (conductor, mut meter) = (control(world, 0, None), Meter::new(world));
    loop {
        match conductor.receive()? {
            Order::Introduce { rounds } => conductor.send(&introduce(world, facts.clone(), rounds))?,
            Order::Measure(task) => conductor.send(&meter.measure(task))?,
            Order::Exit(code) => return Ok(code),
        }
    }
}

/// Opens a lane to every partner. A rank with no lane of its own to another would believe a third that has lost it.
fn introduce(world: &Comm, facts: BTreeMap<String, String>, rounds: usize) -> Node {
    let partners = (0..rounds).filter_map(|round| partner(world.rank(), round, world.size()));
    let greetings: Vec<_> = partners.map(|peer| world.isend(peer, GREETING, vec![0u8])).collect();
    let waiter = control(world, 0, Some(Instant::now() + GREETING_TIME));
    greetings.into_iter().for_each(|greeting| _ = waiter.wait(greeting));
    let stats = world.stats();
    Node { host: stats.host, card: Card::leading_to(&stats.peers), facts, ..Node::default() }
}

impl Conductor<'_> {
    fn survey(mut self, facts: BTreeMap<String, String>, rounds: usize) -> Survey {
        let (start, size) = (Instant::now(), self.world.size());
        self.meet(facts, rounds);
        let pairs_of = |round| {
            let pairs = (0..size).filter_map(move |rank| Some((rank, partner(rank, round, size)?)));
            pairs.filter(|(rank, partner)| rank < partner)
        };
        (0..rounds).for_each(|round| self.measure(pairs_of(round).collect(), false));

        let typical = Typical::of(self.links.values());
        let (doubtful, mut lone) = (self.doubtful(typical), BTreeSet::new());
        for round in 0..rounds {
            let pairs: Vec<_> = pairs_of(round).filter(|pair| doubtful.contains(pair)).collect();
            lone.extend(pairs.iter().copied().filter(|_| pairs.len() == 1));
            self.measure(pairs, true);
        }
        self.measure_alone(typical, &lone);
        if size > 2 && self.nodes[1..].iter().all(|node| node.failure.is_some()) {
            self.nodes.iter_mut().for_each(|node| node.failure = None);
            self.nodes[0].failure = Some("it has lost all the others, so it is likely cut off".to_owned());
        }
        Survey {
            nodes: self.nodes,
            links: self.links.into_values().collect(),
            typical,
            seconds: start.elapsed().as_secs_f64(),
        }
    }

    /// Gives the pairs that are still doubtful a round each, worst first, until each of their nodes has had two. The `lone` ones
    /// have had theirs. The rest stay doubtful only if one of their nodes has done badly each time.
    fn measure_alone(&mut self, typical: Typical, lone: &BTreeSet<Pair>) {
        let mut doubtful = Vec::from_iter(self.doubtful(typical));
        let merit = |&(a, b): &Pair| {
            let merit = |link: &Link| (link.lost == 0, link.mbit_per_s.unwrap_or(0.0) as u64);
            merit(&self.links[&(a, b)]).min(merit(&self.links[&(b, a)]))
        };
        doubtful.sort_by_cached_key(merit);
        let (mut looks, mut is_cleared) = (vec![0; self.nodes.len()], vec![false; self.nodes.len()]);
        let (mut passed_over, is_few) = (Vec::new(), doubtful.len() < 3);
        for (a, b) in doubtful {
            if looks[a].min(looks[b]) >= 2 * WHOLE_LOOK && !lone.contains(&(a, b)) {
                passed_over.push((a, b));
                continue;
            }
            // Where a verdict would rest on one pair, two looks may both have met a busy CPU.
            if is_few || !lone.contains(&(a, b)) {
                self.measure(vec![(a, b)], true);
            }
            let is_sound =
                [(a, b), (b, a)].iter().all(|link| !judge::is_doubtful(&self.links[link], typical));
            // A node that has done badly twice explains its partner's bad look, though it may not cost the partner a round for ever.
            let is_known_bad = [b, a].map(|partner| looks[partner] >= 2 * WHOLE_LOOK && !is_cleared[partner]);
            for (rank, is_explained) in [a, b].into_iter().zip(is_known_bad) {
                looks[rank] += if is_explained && !is_sound { 1 } else { WHOLE_LOOK };
                is_cleared[rank] |= is_sound;
            }
        }
        for (a, b) in passed_over.into_iter().filter(|&(a, b)| is_cleared[a] && is_cleared[b]) {
            [(a, b), (b, a)]
                .iter()
                .for_each(|link| self.links.get_mut(link).expect("it was measured").is_crowded = true);
        }
    }

    fn meet(&mut self, facts: BTreeMap<String, String>, rounds: usize) {
        let orders = (1..self.world.size()).map(|rank| (rank, Order::Introduce { rounds }));
        let (own, others) =
            self.ask(orders.collect(), GREETING_TIME, |this| introduce(this.world, facts, rounds));
        others.into_iter().chain([(0, own)]).for_each(|(rank, node)| self.nodes[rank] = node);
    }

    /// One round. The pairs must be disjoint.
    fn measure(&mut self, mut pairs: Vec<Pair>, is_second_look: bool) {
        pairs.retain(|&(a, b)| self.nodes[a].failure.is_none() && self.nodes[b].failure.is_none());
        if pairs.is_empty() {
            return;
        }
        self.progress.inc_length(is_second_look.into());
        self.last_tag += 2;
        let ends = pairs.iter().flat_map(|&(a, b)| [(a, b), (b, a)]);
        let mut tasks: BTreeMap<_, _> = ends
            .map(|(rank, partner)| (rank, Task { tag: self.last_tag, partner, is_second_look }))
            .collect();
        let own = tasks.remove(&0);
        let orders = tasks.into_iter().map(|(rank, task)| (rank, Order::Measure(task))).collect();
        let (own, mut halves) =
            self.ask(orders, pair::TIME_LIMIT, |this| own.map(|task| this.meter.measure(task)));
        halves.extend(own.map(|half| (0, half)));
        for Half { outgoing, .. } in halves.values() {
            let Some(other) = halves.get(&outgoing.to) else { continue };
            let link = Link { mbit_per_s: other.incoming_mbit_per_s, ..outgoing.clone() };
            self.links.entry((link.from, link.to)).or_default().update(link);
        }
        self.progress.inc(1);
    }

    /// Sends the orders, does rank 0's `own` part, and gathers the answers. A rank that gives none has dropped out.
    fn ask<T: serde::de::DeserializeOwned, U>(
        &mut self,
        orders: Vec<(usize, Order)>,
        time: Duration,
        own: impl FnOnce(&mut Self) -> U,
    ) -> (U, BTreeMap<usize, T>) {
        let (world, deadline) = (self.world, Instant::now() + time + SLACK);
        let send =
            |(rank, order): &(usize, Order)| (*rank, control(world, *rank, Some(deadline)).send(order));
        let sent: Vec<_> = orders.iter().map(send).collect();
        let (own, mut answers) = (own(self), BTreeMap::new());
        for (rank, sent) in sent {
            // A rank that has used up the time must not leave none for those after it.
            let deadline = deadline.max(Instant::now() + Duration::from_secs(1));
            match sent.and_then(|()| control(world, rank, Some(deadline)).receive()) {
                Ok(answer) => _ = answers.insert(rank, answer),
                Err(error) => self.nodes[rank].failure = Some(format!("it dropped out: {error:#}")),
            }
        }
        (own, answers)
    }

    fn doubtful(&self, typical: Typical) -> BTreeSet<Pair> {
        self.links.values().filter(|link| judge::is_doubtful(link, typical)).map(Link::pair).collect()
    }
}

fn control(world: &Comm, peer: usize, deadline: Option<Instant>) -> Channel<'_> {
    Channel { world, peer, tag: CONTROL, deadline }
}

fn all_rounds(size: usize) -> usize {
    size.next_multiple_of(2) - 1
}

/// A round robin. Of an odd number of ranks, one sits out each round.
fn partner(rank: usize, round: usize, size: usize) -> Option<usize> {
    let last = all_rounds(size);
    let partner = match rank {
        _ if rank == last => round,
        _ if rank == round => last,
        _ => (2 * round + last - rank) % last,
    };
    (partner < size).then_some(partner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_in_rounds_of_disjoint_pairs() {
        for size in 1..=20 {
            let mut met = BTreeSet::new();
            for (round, rank) in
                (0..all_rounds(size)).flat_map(|round| (0..size).map(move |rank| (round, rank)))
            {
                if let Some(other) = partner(rank, round, size) {
                    assert_eq!(partner(other, round, size), Some(rank));
                    assert!(other != rank && met.insert((rank, other)));
                }
            }
            assert!(met.len() == size * (size - 1) && all_rounds(size) <= size);
        }
    }
}
