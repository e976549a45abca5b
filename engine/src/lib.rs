//! Tagged messages that move while the application computes.

mod config;
mod diagnosis;
mod placement;
mod startup;

pub use config::{Backend, Config, ConfigError, Origin, Setting, ZeroCopy};
pub use diagnosis::{Diagnosis, Finding, Problem, Reading};
pub use startup::StartupError;
