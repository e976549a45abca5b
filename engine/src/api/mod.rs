//! The public interface: safe, typed handles on [`raw`](crate::raw) requests.

mod buffer;
mod collective;
mod comm;
mod engine;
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
pub use self::many::{wait_all, wait_any, wait_any_timeout};
pub use self::pool::PoolBuffer;
pub(crate) use self::pool::is_untyped;
pub use self::probe::Message;
pub use self::queue::CompletionQueue;
pub use self::request::{AnyBuffer, Canceller, Completed, Failed, Outcome, Request};
pub use self::scope::Scope;
