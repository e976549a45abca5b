//! Reads settings from `RINGWAY_*` variables, and from the file that one of them names.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use ringway_transport::shielded;

use super::{Config, ConfigError, Origin, escaped, names};

const PREFIX: &str = "RINGWAY_";
const FILE_VARIABLE: &str = "RINGWAY_CONFIG";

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
    pub(super) fn into_result(self) -> Result<Config, ConfigError> {
        for variable in &self.ignored {
            shielded(|| tracing::info!(variable, "ignoring a variable that is not a setting"));
        }
        self.errors.into_iter().next().map_or(Ok(self.config), Err)
    }

    pub(crate) fn from_env() -> Self {
        Self::from_variables(std::env::vars_os())
    }

    pub(super) fn from_variables(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        // An empty variable counts as unset, which is what `NAME=$UNSET` in a job script means.
        let mut ours: BTreeMap<String, OsString> = variables
            .into_iter()
            .map(|(name, text)| (name.to_string_lossy().into_owned(), text))
            .filter(|(name, text)| {
                name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
                    && !text.as_encoded_bytes().trim_ascii().is_empty()
            })
            .collect();
        let mut gathered = Self::default();
        if let Some(path) = ours.remove(FILE_VARIABLE) {
            gathered.read_file(path.to_str().map_or(Path::new(&path), |path| Path::new(path.trim())));
        }
        for (variable, text) in ours {
            let outcome = gathered.read_variable(variable, text);
            gathered.errors.extend(outcome.err());
        }
        gathered
    }

    fn read_variable(&mut self, variable: String, text: OsString) -> Result<(), ConfigError> {
        // Kubernetes sets RINGWAY_PORT=tcp://... in every pod beside a service named `ringway`.
        let service_link = variable.ends_with("_PORT") && text.as_encoded_bytes().starts_with(b"tcp://");
        let meant = names::closest(&variable[PREFIX.len()..], names::all().chain(["config"]));
        let Some(meant) = meant.filter(|_| !service_link) else {
            // Scripts and module systems keep variables of their own under the same prefix.
            self.ignored.push(escaped(&variable));
            return Ok(());
        };
        let proper = format!("{PREFIX}{}", meant.to_ascii_uppercase());
        if variable != proper {
            let what = format!("the variable {} is not a setting", escaped(&variable));
            return Err(ConfigError::new(what, format!("did you mean {proper}?")));
        }
        let origin = Origin::Variable(variable);
        self.config.insert(names::find(meant, &origin)?, text, origin)
    }
}
