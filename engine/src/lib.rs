//! Tagged messages that move while the application computes.

mod config;
mod placement;
mod startup;

pub use config::{Backend, Config, ConfigError, Origin, Setting, ZeroCopy};
pub use startup::StartupError;
