//! Finds a setting by its name, and guesses what a mistyped name meant.

use super::{Entry, TABLE};

pub(super) fn all() -> impl Iterator<Item = &'static str> {
    TABLE.iter().map(|entry| entry.name)
}

/// Letter case and the kind of separator do not matter: `Peer-Timeout` is `peer_timeout`.
pub(super) fn find(name: &str) -> Option<&'static Entry> {
    let name = squash(name);
    TABLE.iter().find(|entry| squash(entry.name) == name)
}

pub(super) fn suggest(name: &str) -> Option<&'static str> {
    let typed = squash(name);
    closest(typed.strip_prefix("ringway").unwrap_or(&typed), all())
}

/// The candidate that is a slip or two away from `name`, or else has it as one of its words.
pub(super) fn closest<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = squash(name);
    let distance = |candidate: &str| {
        let wanted = squash(candidate);
        let slips = if wanted.len() <= 5 { 1 } else { 2 };
        let comparable = typed.len().abs_diff(wanted.len()) <= slips;
        comparable
            .then(|| strsim::osa_distance(&typed, &wanted))
            .filter(|&distance| distance <= slips)
            .or_else(|| candidate.split('_').any(|word| word == typed).then_some(usize::MAX))
    };
    candidates.filter_map(|candidate| Some((distance(candidate)?, candidate))).min().map(|(_, name)| name)
}

fn squash(name: &str) -> String {
    name.trim().replace(['_', '-', ' '], "").to_ascii_lowercase()
}
