//! Bulk lanes: one-way streams of chunks, each a short header and a payload that is never staged.
//!
//! Both ends carry a `C` of the caller's with each chunk, and give it back once the kernel is done with the
//! chunk's memory.

mod receiver;
mod sender;
mod ways;

pub use self::receiver::BulkReceiver;
pub use self::sender::{BulkSender, Departed};
pub use self::ways::{Way, WayPolicy};

/// A byte that means nothing. It may stand between two chunks, and it is all that a receiver ever sends.
const NUDGE: u8 = 0xff;
