//! From a survey to the nodes and links that stand out, each with its likely cause.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::survey::{Link, Node, Survey, Typical, median};
use crate::text::{count_of, grouped};

/// A link is slow below this share of the typical rate.
const SLOW_BELOW: f64 = 0.7;

/// Latency stands out if it is both so many times the typical one, and so much longer. Another switch or two adds less.
const LATE_FACTOR: f64 = 3.0;
const LATE_MARGIN_US: f64 = 200.0;

/// Fewer lost packets than this may be chance.
const LEAST_LOST: u64 = 3;

/// A node, or with a `peer` the link between two.
#[derive(Debug, Serialize)]
pub(super) struct Suspect {
    pub(super) rank: usize,
    host: String,
    pub(super) peer: Option<usize>,
    pub(super) findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) cause: Cause,
    pub(super) text: String,
}

/// The worst come first. A fault of one kind on a pair hides those of the later kinds, which it may well have caused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    Dead,
    Broken,
    PathMtu,
    Loss,
    Slow,
    Latency,
    Mtu,
    Differs,
}

/// Whether a second look could clear a link, or confirm what the first has only hinted at.
pub(super) fn is_doubtful(link: &Link, typical: Typical) -> bool {
    link.failure.is_none()
        && !link.is_black_hole
        && (link.lost > 0 || is_slow(link, typical) || is_late(link, typical))
}

/// Worst first.
pub(super) fn suspects(survey: &Survey) -> Vec<Suspect> {
    let dead = survey.nodes.iter().enumerate().filter_map(|(rank, node)| Some((rank, node.failure.clone()?)));
    let dead = dead.map(|(rank, text)| ((rank, None), Finding { cause: Cause::Dead, text }));
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (place, finding) in dead.chain(faulty_links(survey)).chain(odd_nodes(survey)) {
        found.entry(place).or_default().push(finding);
    }
    let describe = |((rank, peer), findings): ((usize, _), _)| Suspect {
        rank,
        host: survey.nodes[rank].host.clone(),
        peer,
        findings,
    };
    let mut suspects: Vec<_> = found.into_iter().map(describe).collect();
    suspects.sort_by_key(|suspect| (suspect.findings[0].cause, suspect.peer.is_some()));
    suspects
}

/// A rank, and the peer if it is a link.
type Place = (usize, Option<usize>);

fn is_slow(link: &Link, typical: Typical) -> bool {
    !link.is_local
        && link.mbit_per_s.zip(typical.mbit_per_s).is_some_and(|(own, usual)| own < SLOW_BELOW * usual)
}

fn is_late(link: &Link, typical: Typical) -> bool {
    !link.is_local
        && link.latency_us.zip(typical.latency_us).is_some_and(|(own, usual)| own > late_above_us(usual))
}

pub(super) fn late_above_us(typical_us: f64) -> f64 {
    (LATE_FACTOR * typical_us).max(typical_us + LATE_MARGIN_US)
}

fn fault(link: &Link, survey: &Survey) -> Option<Cause> {
    let card_mtu = [link.from, link.to]
        .map(|rank| Some(survey.nodes[rank].card.as_ref()?.mtu))
        .into_iter()
        .min()
        .flatten();
    match () {
        _ if link.failure.is_some() => Some(Cause::Broken),
        _ if link.is_black_hole || link.path_mtu.is_some_and(|path| Some(path) < card_mtu) => {
            Some(Cause::PathMtu)
        }
        _ if link.is_crowded => None,
        _ if link.lost >= LEAST_LOST => Some(Cause::Loss),
        _ if is_slow(link, survey.typical) => Some(Cause::Slow),
        _ => is_late(link, survey.typical).then_some(Cause::Latency),
    }
}

fn faulty_links(survey: &Survey) -> Vec<(Place, Finding)> {
    let is_alive = |rank: usize| survey.nodes[rank].failure.is_none();
    let links = survey.links.iter().filter(|link| is_alive(link.from) && is_alive(link.to));
    let mut by_cause = BTreeMap::<Cause, Vec<&Link>>::new();
    links.for_each(|link| {
        fault(link, survey).into_iter().for_each(|cause| by_cause.entry(cause).or_default().push(link))
    });
    let (mut explained, mut findings) = (BTreeSet::new(), Vec::new());
    for (cause, mut links) in by_cause {
        links.retain(|link| !explained.contains(&link.pair()));
        explained.extend(links.iter().map(|link| link.pair()));
        let describe = |(place, links): (Place, Vec<&Link>)| {
            (place, Finding { cause, text: describe(cause, place, &links, survey) })
        };
        findings.extend(attribute(links).into_iter().map(describe));
    }
    findings
}

/// Blames the node that has the most faulty links, again and again. A fault that no two peers share is the link's own.
fn attribute(links: Vec<&Link>) -> Vec<(Place, Vec<&Link>)> {
    let mut by_node = BTreeMap::<usize, BTreeMap<usize, Vec<&Link>>>::new();
    for link in links {
        for (rank, peer) in [(link.from, link.to), (link.to, link.from)] {
            by_node.entry(rank).or_default().entry(peer).or_default().push(link);
        }
    }
    let mut blamed = Vec::new();
    while let Some((&rank, _)) =
        by_node.iter().filter(|(_, peers)| !peers.is_empty()).max_by_key(|(_, peers)| peers.len())
    {
        let peers = by_node.remove(&rank).expect("it has just been found");
        peers.keys().for_each(|peer| _ = by_node.get_mut(peer).map(|others| others.remove(&rank)));
        let is_node = peers.len() > 1;
        let links: Vec<_> = peers.into_values().flatten().collect();
        blamed.push((if is_node { (rank, None) } else { (links[0].to, Some(links[0].from)) }, links));
    }
    blamed
}

fn describe(cause: Cause, (rank, peer): Place, links: &[&Link], survey: &Survey) -> String {
    let peers: BTreeSet<_> = links.iter().map(|link| link.from + link.to - rank).collect();
    let whom = peer.map_or(count_of(peers.len(), "peer"), |peer| survey.name(peer));
    let (receives, sends) =
        (links.iter().any(|link| link.to == rank), links.iter().any(|link| link.from == rank));
    let direction = match (receives, sends) {
        (true, true) => format!("to and from {whom}"),
        (true, false) => format!("from {whom}"),
        _ => format!("to {whom}"),
    };
    let middle = |of: fn(&Link) -> Option<f64>| {
        grouped(median(links.iter().filter_map(|&link| of(link))).unwrap_or(0.0), 0)
    };
    let typical = |value: Option<f64>| grouped(value.unwrap_or(0.0), 0);
    match cause {
        Cause::Broken => {
            let reason = links[0].failure.as_deref().unwrap_or_default();
            format!("traffic {direction} fails ({reason}). Look at firewalls and routes")
        }
        Cause::PathMtu => {
            let effect = match links.iter().any(|link| link.is_black_hole) {
                true => "are dropped, which stalls every large message",
                false => "are refused by a router",
            };
            let mtu = links.iter().filter_map(|link| link.path_mtu).max().unwrap_or(0);
            let card = survey.nodes[rank]
                .card
                .as_ref()
                .map_or(String::new(), |card| format!(", though its card has {}", card.mtu));
            format!(
                "packets {direction} of more than about {mtu} bytes {effect}. The path's MTU is too small{card}: look at its switch port"
            )
        }
        Cause::Loss => {
            let [lost, probes] = [|link: &&Link| link.lost, |link: &&Link| link.probes]
                .map(|of| links.iter().map(of).sum::<u64>());
            let percent = 100.0 * lost as f64 / probes.max(1) as f64;
            format!(
                "packet loss of {percent:.2}% {direction}, with no other traffic. Look at its cable, card and switch port"
            )
        }
        Cause::Slow => {
            let verb = if receives == sends {
                "receives and sends"
            } else if receives {
                "receives"
            } else {
                "sends"
            };
            format!(
                "it {verb} slowly: {} Mbit/s {direction}, where {} is typical. Look for a link at a lower speed, a rate limit or a busy CPU",
                middle(|link| link.mbit_per_s),
                typical(survey.typical.mbit_per_s)
            )
        }
        _ => format!(
            "latency of {} µs {direction}, where {} is typical. Look for a longer route, or interrupt coalescing",
            middle(|link| link.latency_us),
            typical(survey.typical.latency_us)
        ),
    }
}

/// Nodes of which some fact is not what it is on most.
fn odd_nodes(survey: &Survey) -> Vec<(Place, Finding)> {
    let unlike_most = |cause, what: &str, value_of: &dyn Fn(&Node) -> Option<String>| {
        let values: Vec<_> =
            survey.living().filter_map(|(rank, node)| Some((rank, value_of(node)?))).collect();
        let mut counts = BTreeMap::<&str, usize>::new();
        values.iter().for_each(|(_, value)| *counts.entry(value).or_default() += 1);
        // Of values that are equally common, the lowest rank's wins.
        let Some((_, usual)) = values.iter().rev().max_by_key(|(_, value)| counts[value.as_str()]) else {
            return Vec::new();
        };
        let others = count_of(counts[usual.as_str()], "other node");
        let finding =
            |value| Finding { cause, text: format!("{what} is {value} here, but {usual} on {others}") };
        values
            .iter()
            .filter(|(_, value)| value != usual)
            .map(|(rank, value)| ((*rank, None), finding(value)))
            .collect()
    };
    let mut findings = unlike_most(Cause::Mtu, "the MTU", &|node| Some(node.card.as_ref()?.mtu.to_string()));
    let speed = |node: &Node| Some(format!("{} Mbit/s", node.card.as_ref()?.speed_mbit?));
    findings.extend(unlike_most(Cause::Differs, "the card's speed", &speed));
    for name in survey.nodes.iter().flat_map(|node| node.facts.keys()).collect::<BTreeSet<_>>() {
        findings.extend(unlike_most(Cause::Differs, &name.replacen('.', " ", 1), &|node| {
            node.facts.get(name).cloned()
        }));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::card::Card;

    fn judged(
        size: usize,
        spoil_link: impl Fn(&mut Link),
        spoil_node: impl Fn(usize, &mut Node),
    ) -> Vec<(Place, Vec<Cause>)> {
        let card = Some(Card {
            name: "eth0".to_owned(),
            address: [10, 0, 0, 1].into(),
            mtu: 1500,
            speed_mbit: None,
        });
        let node =
            Node { card, facts: [("kernel.release".to_owned(), "6.1".to_owned())].into(), ..Node::default() };
        let mut survey = Survey { nodes: vec![node; size], ..Survey::default() };
        survey.nodes.iter_mut().enumerate().for_each(|(rank, node)| spoil_node(rank, node));
        for (from, to) in
            (0..size * size).map(|index| (index / size, index % size)).filter(|(from, to)| from != to)
        {
            let mbit_per_s = Some(900.0 + (from * to % 50) as f64);
            let mut link = Link {
                from,
                to,
                mbit_per_s,
                latency_us: Some(30.0),
                probes: 1500,
                path_mtu: Some(1500),
                ..Link::default()
            };
            spoil_link(&mut link);
            survey.links.push(link);
        }
        survey.typical = Typical::of(survey.links.iter());
        let causes = |suspect: &Suspect| suspect.findings.iter().map(|finding| finding.cause).collect();
        suspects(&survey).iter().map(|suspect| ((suspect.rank, suspect.peer), causes(suspect))).collect()
    }

    fn slow(size: usize, is_slow: impl Fn(usize, usize) -> bool) -> Vec<Place> {
        let spoil = |link: &mut Link| {
            link.mbit_per_s = link.mbit_per_s.map(|it| if is_slow(link.from, link.to) { 300.0 } else { it })
        };
        judged(size, spoil, |_, _| {}).into_iter().map(|(place, _)| place).collect()
    }

    #[test]
    fn a_node_is_blamed_for_its_links_and_a_lone_link_for_itself() {
        assert_eq!(slow(8, |_, _| false), []);
        assert_eq!(slow(8, |_, to| to == 0), [(0, None)]);
        assert_eq!(slow(3, |from, to| from == 1 || to == 1), [(1, None)]);
        assert_eq!(slow(8, |from, to| to == 2 || from == 5), [(2, None), (5, None)]);
        assert_eq!(slow(8, |from, to| to == 2 || (from, to) == (6, 4)), [(2, None), (4, Some(6))]);
        assert_eq!(slow(2, |_, to| to == 0), [(0, Some(1))]);
    }

    #[test]
    fn loss_explains_the_slowness_that_comes_with_it() {
        let spoil = |link: &mut Link| {
            link.lost = if link.to == 3 { 15 } else { u64::from(link.from == 0) };
            link.mbit_per_s = Some(if link.to == 3 || link.from == 3 { 100.0 } else { 900.0 });
        };
        assert_eq!(judged(8, spoil, |_, _| {}), [((3, None), vec![Cause::Loss])]);
    }

    #[test]
    fn the_peers_of_a_dead_node_are_not_blamed_for_it() {
        let spoil = |link: &mut Link| link.failure = (link.to == 1).then(String::new);
        let found = judged(4, spoil, |rank, node| node.failure = (rank == 1).then(String::new));
        assert_eq!(found, [((1, None), vec![Cause::Dead])]);
    }

    #[test]
    fn a_node_that_is_unlike_most_is_named_once_with_each_difference() {
        let spoil = |rank, node: &mut Node| {
            if rank == 0 {
                node.card.as_mut().unwrap().mtu = 9000;
                node.facts.insert("kernel.release".to_owned(), "5.4".to_owned());
            }
        };
        assert_eq!(judged(3, |_| {}, spoil), [((0, None), vec![Cause::Mtu, Cause::Differs])]);
    }
}
