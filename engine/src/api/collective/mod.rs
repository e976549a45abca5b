//! The typed forms of the collectives.

mod blocking;
mod derive;
mod requests;

pub use self::derive::Split;
