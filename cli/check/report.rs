//! What `ringway check` prints: a row for each node, and then the verdict.

use serde_json::json;

use super::judge::Suspect;
use super::survey::{Link, Survey, median};
use crate::text::{count_of, grouped, printable, table};

const HEADINGS: [&str; 8] =
    ["rank", "host", "sends (Mbit/s)", "receives (Mbit/s)", "latency (µs)", "lost (%)", "retrans", "card"];

pub(super) fn to_json(survey: &Survey, suspects: &[Suspect]) -> String {
    let mut nodes = json!(survey.nodes);
    (0..survey.nodes.len()).for_each(|rank| nodes[rank]["rank"] = rank.into());
    let Survey { links, typical, seconds, .. } = survey;
    let report = json!({
        "ok": suspects.is_empty(),
        "suspects": suspects,
        "version": env!("CARGO_PKG_VERSION"),
        "seconds": seconds,
        "typical": typical,
        "nodes": nodes,
        "links": links,
    });
    format!("{report}\n")
}

pub(super) fn to_text(survey: &Survey, suspects: &[Suspect]) -> String {
    let mut lines = Vec::new();
    if !survey.links.is_empty() {
        let mut links = vec![[Vec::new(), Vec::new()]; survey.nodes.len()];
        for link in &survey.links {
            links[link.from][0].push(link);
            links[link.to][1].push(link);
        }
        let rows = links.iter().enumerate().map(|(rank, [outgoing, incoming])| {
            let is_suspect = suspects.iter().any(|suspect| (suspect.rank, suspect.peer) == (rank, None));
            row(survey, rank, is_suspect, outgoing, incoming)
        });
        let rows: Vec<_> = [HEADINGS.map(str::to_owned).into()].into_iter().chain(rows).collect();
        lines.extend(table(&rows).lines().map(str::to_owned).chain([String::new()]));
    }
    lines.push(summary(survey));
    if survey.links.iter().any(|link| link.is_crowded) {
        lines.push(
            "Some pairs are slow only beside others, so they share a bottleneck such as an uplink."
                .to_owned(),
        );
    }
    lines.push(verdict(suspects));
    for suspect in suspects {
        lines.push(match suspect.peer {
            Some(peer) => {
                format!("  the link between {} and {}", survey.name(suspect.rank), survey.name(peer))
            }
            None => format!("  {}", survey.name(suspect.rank)),
        });
        let subject = suspect.peer.map_or(String::new(), |_| format!("rank {}: ", suspect.rank));
        lines.extend(suspect.findings.iter().map(|finding| format!("    {subject}{}.", finding.text)));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// What was measured, in one sentence.
pub(super) fn summary(survey: &Survey) -> String {
    let nodes = count_of(survey.nodes.len(), "node");
    if survey.links.is_empty() {
        return format!("Nothing could be measured between the {nodes}.");
    }
    let measured = format!(
        "Measured {} of {nodes} in {:.0} s",
        count_of(survey.links.len() / 2, "pair"),
        survey.seconds
    );
    match survey.typical.mbit_per_s.zip(survey.typical.latency_us) {
        Some((rate, latency)) => {
            format!("{measured}: typically {} Mbit/s and {} µs.", grouped(rate, 0), grouped(latency, 0))
        }
        None if survey.links.iter().all(|link| link.is_local) => {
            format!("{measured}. All ranks are on one host, so their speeds are not judged.")
        }
        None => format!("{measured}."),
    }
}

pub(super) fn verdict(suspects: &[Suspect]) -> String {
    let links = suspects.iter().filter(|suspect| suspect.peer.is_some()).count();
    let counts =
        [(suspects.len() - links, "node"), (links, "link")].into_iter().filter(|&(count, _)| count > 0);
    let what = counts.map(|(count, noun)| count_of(count, noun)).collect::<Vec<_>>().join(" and ");
    match suspects.len() {
        0 => "All is well: no node or link stands out.".to_owned(),
        1 => format!("{what} stands out:"),
        _ => format!("{what} stand out:"),
    }
}

/// Each figure is the median over the node's links, or else their sum.
fn row(
    survey: &Survey,
    rank: usize,
    is_suspect: bool,
    outgoing: &[&Link],
    incoming: &[&Link],
) -> Vec<String> {
    let (node, shown) = (&survey.nodes[rank], |value: Option<f64>, decimals| {
        value.map_or("-".to_owned(), |it| grouped(it, decimals))
    });
    let middle = |links: &[&Link], of: fn(&Link) -> Option<f64>| {
        shown(median(links.iter().filter_map(|&link| of(link))), 0)
    };
    let total =
        |of: fn(&Link) -> u64| outgoing.iter().chain(incoming).map(|&link| of(link)).sum::<u64>() as f64;
    let probes = Some(total(|link| link.probes)).filter(|&probes| probes > 0.0);
    vec![
        format!("{}{rank}", if is_suspect { "> " } else { "" }),
        node.host.clone(),
        middle(outgoing, |link| link.mbit_per_s),
        middle(incoming, |link| link.mbit_per_s),
        middle(outgoing, |link| link.latency_us),
        shown(probes.map(|probes| 100.0 * total(|link| link.lost) / probes), 2),
        shown(probes.map(|_| total(|link| link.retransmits)), 0),
        node.card.as_ref().map_or(String::new(), ToString::to_string),
    ]
}
