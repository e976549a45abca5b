//! Settings: gathered as text from a file, variables and code, then checked against one table.

mod cores;
mod environment;
mod error;
mod file;
mod names;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

#[cfg(feature = "hwloc")]
pub(crate) use cores::Part;
pub(crate) use cores::{Cores, Place};
pub(crate) use environment::Gathered;
pub use error::ConfigError;
use error::{escaped, quoted};
use table::{Entry, TABLE};
pub(crate) use table::{MAX_RANKS, Settings};
use values::Parsed;
pub use values::{Backend, SharedMemory, ZeroCopy};

pub(crate) use crate::units::{format_duration, format_size};

const MAX_VALUE_BYTES: usize = 16 << 10;

/// The settings that an engine starts with.
///
/// [`Config::from_env`] reads the user's file and variables; [`Config::default`] reads neither. Each
/// setting has a method of its own name, which overrides both. Values given to those methods are
/// checked when the engine starts.
///
/// ```
/// use std::time::Duration;
///
/// let config = ringway::Config::from_env()?
///     .memory_budget(64 << 20)
///     .peer_timeout(Duration::from_secs(5))
///     .set("spin", "20us")?;
/// # Ok::<(), ringway::ConfigError>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    /// The values before they are parsed. One may be the secret, so only `Config::shown` displays them.
    given: BTreeMap<&'static str, (OsString, Origin)>,
}

/// One setting as it stands, from [`Config::settings`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its name in a file and in [`Config::set`].
    pub name: &'static str,
    /// Its value as it was given, with control characters escaped. A secret reads `(hidden)`.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
}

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
    /// The program, through [`Config`].
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}, line {line}", escaped(&path.to_string_lossy())),
            Self::Variable(name) => f.write_str(&escaped(name)),
            Self::Code => f.write_str("the program"),
        }
    }
}

impl Config {
    /// Reads the file that `RINGWAY_CONFIG` names, if any, and then the `RINGWAY_*` variables.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, a value is not allowed, or a name looks mistyped.
    pub fn from_env() -> Result<Self, ConfigError> {
        Gathered::from_env().into_result()
    }

    /// Reads a TOML file of settings, and no variables.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, a value is not allowed, or a name is unknown.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let mut gathered = Gathered::default();
        gathered.read_file(path.as_ref());
        gathered.into_result()
    }

    /// Sets a setting by name, from the text that its variable would hold.
    ///
    /// # Errors
    ///
    /// If there is no such setting, or the value is not allowed.
    pub fn set(mut self, name: &str, text: &str) -> Result<Self, ConfigError> {
        self.insert(names::find(name, &Origin::Code)?, text.into(), Origin::Code)?;
        Ok(self)
    }

    /// Sets a setting by name, from a number. A duration is in seconds, and a size in bytes.
    ///
    /// # Errors
    ///
    /// If there is no such setting, or the value is not allowed.
    pub fn set_number(self, name: &str, number: f64) -> Result<Self, ConfigError> {
        let is_duration = names::find(name, &Origin::Code)?.is_duration;
        let text =
            if is_duration { format!("{}s", (number * 1e9).round() / 1e9) } else { number.to_string() };
        self.set(name, &text)
    }

    /// Every setting, with its value and where that came from.
    pub fn settings(&self) -> Vec<Setting> {
        let describe = |name| Setting { name, value: escaped(&self.shown(name)), origin: self.get(name).1 };
        names::all().map(describe).collect()
    }

    /// Puts the setting that `error` refuses back to its default, and says whether that changed anything.
    pub(crate) fn forget(&mut self, error: &ConfigError) -> bool {
        error.setting().and_then(|name| self.given.remove(name)).is_some()
    }

    /// The text of a setting, by its name in the table, and where that came from.
    fn get(&self, name: &str) -> (OsString, Origin) {
        let entry = TABLE.iter().find(|entry| entry.name == name).expect("the name is in the table");
        self.given.get(name).cloned().unwrap_or((entry.default.into(), Origin::Default))
    }

    fn shown(&self, name: &str) -> String {
        let is_hidden = name == "secret" && self.given.contains_key(name);
        if is_hidden { "(hidden)".to_owned() } else { self.get(name).0.to_string_lossy().trim().to_owned() }
    }

    /// Changes nothing if the value is not allowed.
    fn insert(&mut self, entry: &Entry, text: OsString, origin: Origin) -> Result<(), ConfigError> {
        let mut new = Config { given: [(entry.name, (text, origin))].into() };
        new.parse_one(entry.name, entry.check).map(|()| self.given.append(&mut new.given))
    }

    fn parse_one<T>(&self, name: &'static str, parser: impl Fn(&str) -> Parsed<T>) -> Result<T, ConfigError> {
        let parsed = match self.get(name).0.to_str().map(str::trim) {
            None => Err("it is not UTF-8 text".to_owned()),
            Some(text) if text.len() <= MAX_VALUE_BYTES => parser(text),
            Some(_) => Err(format!("a value may be {} long at most", format_size(MAX_VALUE_BYTES as u64))),
        };
        parsed.map_err(|reason| self.refuse(name, reason))
    }

    fn refuse(&self, name: &'static str, reason: impl fmt::Display) -> ConfigError {
        let origin =
            self.given.get(name).map_or("the default".to_owned(), |(_, origin)| format!("from {origin}"));
        let what = format!("{name} = {} ({origin})", quoted(&self.shown(name)));
        ConfigError { setting: Some(name), ..ConfigError::new(what, reason) }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Config");
        for setting in self.settings().iter().filter(|setting| setting.origin != Origin::Default) {
            fields.field(setting.name, &format_args!("{}", setting.value));
        }
        fields.finish_non_exhaustive()
    }
}
