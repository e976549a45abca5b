//! The error for a setting that cannot be used.

use std::fmt;

/// A setting that cannot be used. The message names it, where it came from and what is allowed, and
/// never holds the secret.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{what}: {reason}")]
pub struct ConfigError {
    pub(super) setting: Option<&'static str>,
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
}

/// A user's text for a message: in quotes, escaped, and cut short at its first line or a screen's width.
pub(super) fn quoted(text: &str) -> String {
    let start: String = text.chars().take_while(|&character| character != '\n').take(80).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// All of a user's text, without quotes, and safe to print on a terminal.
pub(super) fn escaped(text: &str) -> String {
    let escape = |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}
