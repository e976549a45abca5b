//! Finds a setting by its name, and guesses what a mistyped name meant.

use super::{ConfigError, Entry, Origin, TABLE, quoted};

pub(super) fn all() -> impl Iterator<Item = &'static str> {
    TABLE.iter().map(|entry| entry.name)
}

/// Letter case and the kind of separator do not matter: `Peer-Timeout` is `peer_timeout`. The error leaves the
/// value out, since the name may be a misspelling of `secret`.
pub(super) fn find(name: &str, origin: &Origin) -> Result<&'static Entry, ConfigError> {
    let typed = squash(name);
    TABLE.iter().find(|entry| squash(entry.name) == typed).ok_or_else(|| {
        let advice = match closest(typed.strip_prefix("ringway").unwrap_or(&typed), all()) {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("the settings are {}", all().collect::<Vec<_>>().join(", ")),
        };
        ConfigError::new(format!("{} (from {origin}) is not a setting", quoted(name)), advice)
    })
}

/// The candidate that is a typing error or two away from `name`, or else has it as one of its words.
pub(super) fn closest<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = squash(name);
    let distance = |candidate: &str| {
        let wanted = squash(candidate);
        let most = if wanted.len() <= 5 { 1 } else { 2 };
        let distance =
            (typed.len().abs_diff(wanted.len()) <= most).then(|| strsim::osa_distance(&typed, &wanted));
        let as_a_word = candidate.split('_').any(|word| word == typed).then_some(usize::MAX);
        distance.filter(|&distance| distance <= most).or(as_a_word)
    };
    candidates.filter_map(|candidate| Some((distance(candidate)?, candidate))).min().map(|(_, name)| name)
}

fn squash(name: &str) -> String {
    name.trim().replace(['_', '-', ' '], "").to_ascii_lowercase()
}
