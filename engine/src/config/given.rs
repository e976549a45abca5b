//! A setting's value as text, and where that came from.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;

use super::{ConfigError, Entry, Quoted, format_size, values};

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A configuration file.
    #[non_exhaustive]
    File {
        /// The file, as it was named.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// The environment variable of this name.
    Variable(String),
    /// The program, through [`Config`](crate::Config).
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}, line {line}", Quoted::whole(&path.to_string_lossy())),
            Self::Variable(name) => f.write_str(&Quoted::whole(name)),
            Self::Code => f.write_str("the program"),
        }
    }
}

/// A value before it is parsed. It may be the secret, so it has no `Debug`.
#[derive(Clone)]
pub(super) struct Given {
    pub(super) text: OsString,
    pub(super) origin: Origin,
}

impl Given {
    const MAX_BYTES: usize = 16 << 10;

    pub(super) fn parse<T>(
        &self,
        entry: &Entry,
        parser: fn(&str) -> values::Parsed<T>,
    ) -> Result<T, ConfigError> {
        let parsed = match self.text.to_str().map(str::trim) {
            None => Err("it is not UTF-8 text".to_owned()),
            Some(text) if text.len() > Self::MAX_BYTES => {
                Err(format!("a value may be {} long at most", format_size(Self::MAX_BYTES as u64)))
            }
            Some(text) => parser(text),
        };
        parsed.map_err(|reason| ConfigError::bad_value(entry, self, reason))
    }

    /// The only way from a value to anything that is displayed.
    pub(super) fn shown(&self, entry: &Entry) -> String {
        let hidden = entry.name == "secret" && self.origin != Origin::Default;
        let text = if hidden { OsStr::new("(hidden)") } else { &self.text };
        text.to_string_lossy().trim().to_owned()
    }
}
