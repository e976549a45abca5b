//! Settings: gathered as text from a file, variables and code, then checked against one table.

mod cores;
mod environment;
mod error;
mod file;
mod given;
mod names;
mod resolved;
mod table;
#[cfg(test)]
mod tests;
mod units;
mod values;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use ringway_transport::shielded;

#[cfg(feature = "hwloc")]
pub(crate) use cores::Part;
pub(crate) use cores::{Cores, Place};
pub use error::ConfigError;
use error::Quoted;
use given::Given;
pub use given::Origin;
use table::{Entry, TABLE};
pub(crate) use table::{MAX_RANKS, Settings};
pub(crate) use units::{format_duration, format_size};
pub use values::{Backend, ZeroCopy};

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
    given: BTreeMap<&'static str, Given>,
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
        let entry = names::find(name).ok_or_else(|| ConfigError::unknown_name(name, &Origin::Code))?;
        self.insert_checked(entry, Given { text: text.into(), origin: Origin::Code })?;
        Ok(self)
    }

    /// Sets a setting by name, from a number. A duration is in seconds, and a size in bytes.
    ///
    /// # Errors
    ///
    /// If there is no such setting, or the value is not allowed.
    pub fn set_number(self, name: &str, number: f64) -> Result<Self, ConfigError> {
        match names::find(name) {
            Some(entry) if entry.is_duration => self.set(name, &format!("{}s", (number * 1e9).round() / 1e9)),
            _ => self.set(name, &number.to_string()),
        }
    }

    /// Every setting, with its value and where that came from.
    pub fn settings(&self) -> Vec<Setting> {
        let describe = |entry: &Entry| {
            let given = self.given(entry);
            Setting { name: entry.name, value: Quoted::whole(&given.shown(entry)), origin: given.origin }
        };
        TABLE.iter().map(describe).collect()
    }

    /// Parses every value, and checks them against each other and against this machine's kernel.
    pub(crate) fn resolve(&self) -> Result<Settings, ConfigError> {
        let settings = Settings::parse(self)?;
        settings.check_ranks()?;
        settings.check_tcp()?;
        Ok(settings)
    }

    /// Puts the setting that `error` refuses back to its default, and says whether that changed anything.
    pub(crate) fn forget(&mut self, error: &ConfigError) -> bool {
        error.setting().and_then(|name| self.given.remove(name)).is_some()
    }

    fn given(&self, entry: &Entry) -> Given {
        let default = || Given { text: entry.default.into(), origin: Origin::Default };
        self.given.get(entry.name).cloned().unwrap_or_else(default)
    }

    fn insert_checked(&mut self, entry: &'static Entry, given: Given) -> Result<(), ConfigError> {
        given.parse(entry, entry.check)?;
        self.given.insert(entry.name, given);
        Ok(())
    }

    fn with(mut self, name: &'static str, text: impl Into<OsString>) -> Self {
        self.given.insert(name, Given { text: text.into(), origin: Origin::Code });
        self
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

/// What a file and the variables hold, read to the end past any errors.
#[derive(Default)]
pub(crate) struct Gathered {
    /// The values that are allowed.
    pub(crate) config: Config,
    pub(crate) errors: Vec<ConfigError>,
    /// `RINGWAY_*` variables that resemble no setting.
    pub(crate) ignored: Vec<String>,
}

impl Gathered {
    fn into_result(self) -> Result<Config, ConfigError> {
        for variable in &self.ignored {
            shielded(|| tracing::info!(variable, "ignoring a variable that is not a setting"));
        }
        self.errors.into_iter().next().map_or(Ok(self.config), Err)
    }
}
