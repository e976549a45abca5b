//! The public interface: safe handles on the runtime.

mod buffer;
mod collective;
mod comm;
mod engine;
mod envelope;
mod group;
mod launch;
mod many;
mod pool;
mod probe;
mod queue;
mod request;
mod scope;

pub use self::buffer::{RecvBuffer, SendBuffer};
pub use self::collective::Split;
pub use self::comm::Comm;
pub use self::engine::Engine;
pub use self::envelope::{NULL_RANK, Source, Status, Tag};
pub use self::many::{wait_all, wait_any, wait_any_timeout};
pub use self::pool::PoolBuffer;
pub use self::probe::Message;
pub use self::queue::CompletionQueue;
pub use self::request::{AnyBuffer, Canceller, Completed, Failed, Outcome, Request};
pub use self::scope::Scope;

/// The time by which a timeout ends, or none if that is beyond the clock's range.
fn deadline_after(timeout: std::time::Duration) -> Option<std::time::Instant> {
    #[cfg(not(test))]
    let now = std::time::Instant::now();
    #[cfg(test)]
    let now = crate::simulation::threads::now();
    now.checked_add(timeout)
}
