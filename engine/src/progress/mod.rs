//! Making progress: the one loop that polls the lanes, the callers that wait in it, and the progress threads.

mod poll;
mod signal;
#[cfg(test)]
mod tests;
mod thread;
mod waiters;
mod work;

pub(crate) use self::signal::Signal;
pub(crate) use self::thread::ProgressThread;
pub(crate) use self::waiters::{Interest, Poller, Round, WaiterSet, Waiters};
pub(crate) use self::work::{Chore, Chores, FIRST_THREAD, Order, Work};
