//! Moves bytes for Ringway, and knows nothing of tags or ranks.
//!
//! This crate serves the `ringway` crate, and its interface may change with any release.

pub mod placement;
pub mod probe;
mod route;
pub mod tcp;

pub use route::Route;
pub use tcp::TcpOptions;
