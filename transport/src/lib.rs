//! Moves bytes for Ringway, and knows nothing of tags or ranks.
//!
//! This crate serves the `ringway` crate, and its interface may change with any release.

mod route;

pub use route::Route;
