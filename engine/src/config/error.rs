//! The error for a setting that cannot be used.

use std::fmt;

use super::{Entry, Given, Origin, names};

/// A setting that cannot be used. The message names it, where it came from and what is allowed, and
/// never holds the secret.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{what}: {reason}")]
pub struct ConfigError {
    setting: Option<&'static str>,
    pub(crate) what: String,
    pub(crate) reason: String,
}

impl ConfigError {
    /// The setting whose value was refused, unless the fault is an unknown name or a whole file.
    pub fn setting(&self) -> Option<&str> {
        self.setting
    }

    pub(super) fn new(what: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self { setting: None, what: what.to_string(), reason: reason.to_string() }
    }

    pub(super) fn bad_value(entry: &Entry, given: &Given, reason: impl fmt::Display) -> Self {
        let (name, value) = (entry.name, given.shown(entry));
        let what = match &given.origin {
            Origin::Default => format!("{name} = {} (the default)", Quoted(&value)),
            origin => format!("{name} = {} (from {origin})", Quoted(&value)),
        };
        Self { setting: Some(name), ..Self::new(what, reason) }
    }

    /// The value is left out: the name may be a misspelling of `secret`.
    pub(super) fn unknown_name(name: &str, origin: &Origin) -> Self {
        let what = format!("{} (from {origin}) is not a setting", Quoted(name));
        match names::suggest(name) {
            Some(meant) => Self::new(what, format!("did you mean {meant}?")),
            None => {
                Self::new(what, format!("the settings are {}", names::all().collect::<Vec<_>>().join(", ")))
            }
        }
    }
}

/// A user's text inside a message: quoted, escaped, and cut short at its first line or a screen's width.
pub(super) struct Quoted<'a>(pub(super) &'a str);

impl Quoted<'_> {
    /// All of `text`, without quotes, and safe to print on a terminal.
    pub(super) fn whole(text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for character in text.chars() {
            match character {
                '"' | '\'' | '\\' => escaped.push(character),
                _ => escaped.extend(character.escape_debug()),
            }
        }
        escaped
    }
}

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start: String = self.0.chars().take_while(|&character| character != '\n').take(80).collect();
        write!(f, "{start:?}{}", if start.len() < self.0.len() { "..." } else { "" })
    }
}
