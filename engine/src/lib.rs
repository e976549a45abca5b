//! Tagged messages that move while the application computes.

mod config;
mod placement;

pub use config::{Backend, Config, ConfigError, Origin, Setting, ZeroCopy};
