//! Collectives as data. [`Call::plan`] turns one rank's call into a [`Schedule`], a list of sends,
//! receives and local steps, and a [`Cursor`] says which of them may start.
//!
//! Ranks here are numbers within a communicator. `docs/collectives.md` describes each algorithm.

mod call;
mod check;
mod cursor;
mod direct;
mod doubling;
mod dtype;
mod element;
mod hosts;
mod layout;
mod notice;
mod plan;
mod register;
mod ring;
mod scan;
mod schedule;
mod signature;
#[cfg(test)]
mod tests;
mod tree;

pub use call::{Call, OperandOrder, Pattern, SavedCall};
pub use check::CallError;
pub use cursor::{Cursor, StepId};
pub use dtype::Dtype;
pub use element::{ElementType, Op};
pub use hosts::Hosts;
pub use notice::{CallId, Fault, Notice};
pub use plan::Tuning;
pub use register::Register;
pub use schedule::{Buffer, Schedule, Span, Step};
pub use signature::Signature;
