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

/// Each figure is the median over the node's links, so that one bad peer does not show in every row. Loss and retransmissions are
/// those of the worse direction.
fn row(
    survey: &Survey,
    rank: usize,
    is_suspect: bool,
    outgoing: &[&Link],
    incoming: &[&Link],
) -> Vec<String> {
    let figure = |directions: &[&[&Link]], of: fn(&Link) -> Option<f64>, decimals| {
        let medians = directions.iter().filter_map(|links| median(links.iter().filter_map(|&link| of(link))));
        medians.reduce(f64::max).map_or("-".to_owned(), |value| grouped(value, decimals))
    };
    vec![
        format!("{}{rank}", if is_suspect { "> " } else { "" }),
        survey.nodes[rank].host.clone(),
        figure(&[outgoing], |link| link.mbit_per_s, 0),
        figure(&[incoming], |link| link.mbit_per_s, 0),
        figure(&[outgoing], |link| link.latency_us, 0),
        figure(&[outgoing, incoming], Link::lost_percent, 2),
        figure(&[outgoing, incoming], |link| link.mbit_per_s.and(Some(link.retransmits as f64)), 0),
        survey.nodes[rank].card.as_ref().map_or(String::new(), ToString::to_string),
    ]
}
