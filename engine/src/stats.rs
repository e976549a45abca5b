//! A snapshot of what an engine has done.

use serde::Serialize;

use crate::{Backend, Comm};

/// What an engine has done so far.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// `uring` or `epoll`.
    pub backend: String,
    /// Why the backend is not the ring, if the setting was `auto`.
    pub fallback_reason: Option<String>,
    /// The CPUs that the progress threads are pinned to.
    pub pinned_cpus: Vec<usize>,
    /// Bulk bytes sent by the ring's zero-copy send.
    pub zero_copy_bytes: u64,
    /// Those of them that came from registered buffers.
    pub registered_bytes: u64,
    /// Bulk bytes sent by lending their pages.
    pub lent_bytes: u64,
    /// Bulk bytes sent by copying.
    pub copied_bytes: u64,
    /// Connections that were dropped because they did not prove that they belong to the job.
    pub refused_connections: u64,
}

impl Comm {
    /// What this communicator's engine has done so far, on all communicators. Empty in a forked child.
    pub fn stats(&self) -> Stats {
        let Ok(core) = self.group.core() else { return Stats::default() };
        core.inspect(|state| {
            let on_ring = state.threads.iter().all(|thread| thread.backend == Backend::Uring);
            Stats {
                backend: if on_ring { "uring" } else { "epoll" }.to_owned(),
                fallback_reason: state.threads.iter().find_map(|thread| thread.fallback_reason.clone()),
                pinned_cpus: state.threads.iter().filter_map(|thread| thread.cpu).collect(),
                zero_copy_bytes: state.counters.zero_copy_bytes,
                registered_bytes: state.counters.registered_bytes,
                lent_bytes: state.counters.lent_bytes,
                copied_bytes: state.counters.copied_bytes,
                refused_connections: state.counters.refused_connections,
            }
        })
    }
}
