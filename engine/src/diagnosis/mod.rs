//! What an engine would do on this machine and in this environment, found without starting one.

mod backend;
mod job;
mod limits;
mod network;
mod shared_memory;

use std::fmt;

use crate::config::{Config, ConfigError, Gathered, Origin, Setting, Settings, format_size};

/// A report on this machine, the launcher and the settings: what `ringway doctor` prints.
///
/// Making one contacts no other rank, and cannot fail: whatever is wrong is among its problems.
///
/// The sections and names of its findings are the keys of `ringway doctor --json`. The wording of its texts may
/// change with any release.
///
/// ```
/// use ringway::{Config, diagnosis::Diagnosis};
///
/// let diagnosis = Diagnosis::of(&Config::default().bulk_lanes(0));
/// assert!(!diagnosis.can_start());
/// for problem in &diagnosis.problems {
///     println!("{}: {}", problem.what, problem.remedy);
/// }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The facts found, with those of one section together.
    pub findings: Vec<Finding>,
    /// Every setting, as the findings assume it. A value that was refused is left out of account.
    pub settings: Vec<Setting>,
    /// What is wrong, errors first.
    pub problems: Vec<Problem>,
}

/// One fact of a [`Diagnosis`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The topic, such as `kernel` or `placement`.
    pub section: &'static str,
    /// The fact's name within its section.
    pub name: &'static str,
    /// What was found.
    pub value: Reading,
}

/// The value of a [`Finding`]. It displays as a person would write it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reading {
    /// Whether something is there.
    Flag(bool),
    /// A count, or the number of a rank, a CPU or a node.
    Number(u64),
    /// A size in bytes.
    Bytes(u64),
    /// A name or an explanation.
    Text(String),
    /// One value for each thread, interface or the like.
    List(Vec<Reading>),
}

/// Something that stops an engine from starting, or slows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// Whether an engine would fail to start. Otherwise this is a warning.
    pub fatal: bool,
    /// What is wrong.
    pub what: String,
    /// What to do about it.
    pub remedy: String,
}

impl Diagnosis {
    /// Examines what [`Config::from_env`] would give, and reports all of its errors rather than the first.
    pub fn from_env() -> Self {
        let Gathered { config, errors, ignored } = Gathered::from_env();
        let mut diagnosis = Self::empty();
        errors.into_iter().for_each(|error| diagnosis.refuse(error));
        for variable in ignored {
            diagnosis.warn(
                format!("the variable {variable} is not a setting, and has no effect"),
                "if it was meant as one, take the name from the list of settings",
            );
        }
        diagnosis.examine(config)
    }

    /// Examines a configuration that the program has built.
    pub fn of(config: &Config) -> Self {
        Self::empty().examine(config.clone())
    }

    /// Whether nothing was found that would stop an engine from starting.
    pub fn can_start(&self) -> bool {
        !self.problems.iter().any(|problem| problem.fatal)
    }

    fn empty() -> Self {
        Self { findings: Vec::new(), settings: Vec::new(), problems: Vec::new() }
    }

    fn examine(mut self, mut config: Config) -> Self {
        let settings = self.usable_part(&mut config);
        self.settings = config.settings();
        self.examine_backend(&settings);
        self.examine_shared_memory(&settings);
        let launch = self.examine_launcher(&settings);
        self.examine_network(&settings);
        let parallelism = self.examine_placement(&settings, launch.as_ref().and_then(|launch| launch.local));
        self.examine_limits(parallelism.bulk_lanes, launch.map_or(1, |launch| launch.size));
        self.problems.sort_by_key(|problem| !problem.fatal);
        self
    }

    /// Reports and drops refused values one by one, so that the rest can still be examined.
    fn usable_part(&mut self, config: &mut Config) -> Settings {
        loop {
            match config.resolve() {
                Ok(settings) => return settings,
                Err(error) => {
                    assert!(config.forget(&error), "a default was refused: {error}");
                    self.refuse(error);
                }
            }
        }
    }

    fn note(&mut self, section: &'static str, name: &'static str, value: Reading) {
        self.findings.push(Finding { section, name, value });
    }

    fn warn(&mut self, what: impl fmt::Display, remedy: impl fmt::Display) {
        self.problems.push(Problem { fatal: false, what: what.to_string(), remedy: remedy.to_string() });
    }

    fn fail(&mut self, what: impl fmt::Display, remedy: impl fmt::Display) {
        self.problems.push(Problem { fatal: true, what: what.to_string(), remedy: remedy.to_string() });
    }

    fn refuse(&mut self, error: ConfigError) {
        self.fail(error.what, error.reason);
    }
}

impl Reading {
    fn text(text: impl fmt::Display) -> Self {
        Self::Text(text.to_string())
    }

    fn number(number: usize) -> Self {
        Self::Number(number as u64)
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => f.write_str(if *flag { "yes" } else { "no" }),
            Self::Number(number) => write!(f, "{number}"),
            Self::Bytes(bytes) => f.write_str(&format_size(*bytes)),
            Self::Text(text) => f.write_str(text),
            Self::List(items) if items.is_empty() => f.write_str("none"),
            Self::List(items) => {
                f.write_str(&items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

/// A number under `/proc/sys`, by its dotted name.
fn sysctl(name: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}
