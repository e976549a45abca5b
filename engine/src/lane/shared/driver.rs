//! The first progress thread's part in the shared lanes: it watches their sockets, and polls when no caller does.

use std::sync::Arc;

use ringway_protocol::{Rank, Stall};
use ringway_transport::{Backend, Operation};
use slab::Slab;

use super::{Link, Receivers, Senders};
use crate::lane::driver::Owner;
use crate::runtime::Runtime;

#[derive(Default)]
pub(crate) struct Driver {
    /// The backend has a poll of each one's socket.
    links: Slab<Arc<Link>>,
    /// It should poll the rings.
    is_due: bool,
    is_stopping: bool,
}

impl Driver {
    pub(crate) fn watch(&mut self, link: Arc<Link>, backend: &mut dyn Backend) {
        let key = self.links.insert(link);
        self.is_due = true;
        self.poll_socket(key, backend);
    }

    /// The poll of a socket has ended.
    pub(crate) fn handle(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) {
        if self.is_stopping || receivers(runtime).handle_socket(runtime, &self.links[key]) {
            self.links.remove(key);
        } else {
            self.is_due = true;
            self.poll_socket(key, backend);
        }
    }

    /// A shared lane has no network that could fail, so there is nothing to probe.
    pub(crate) fn handle_stall(peer: Rank, stall: Stall, runtime: &Runtime) {
        if let Stall::Fatal(_) = stall {
            let reason = "it did not answer within peer_timeout: the process may be stopped, or short of CPU or memory";
            runtime.lock().port().handle_broken(peer, reason);
        }
    }

    pub(crate) fn call(&mut self) {
        self.is_due = true;
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_due
    }

    pub(crate) fn advance(&mut self, runtime: &Runtime) {
        self.is_due = self.is_due && !self.is_stopping && attend(runtime);
    }

    pub(crate) fn stop(&mut self, runtime: &Runtime, backend: &mut dyn Backend) {
        self.is_stopping = true;
        self.links.iter().for_each(|(key, _)| backend.cancel(Owner::Link(key).token()));
        runtime.receivers().shared().into_iter().for_each(|receivers| receivers.close_all(runtime));
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.links.is_empty()
    }

    fn poll_socket(&self, key: usize, backend: &mut dyn Backend) {
        // SAFETY: the link is removed only when this poll has ended.
        unsafe {
            backend.submit(Owner::Link(key).token(), Operation::Readable(self.links[key].socket().handle()))
        };
    }
}

/// Runs one round, unless a caller polls. Returns whether another is due, and otherwise leaves the doorbells armed.
fn attend(runtime: &Runtime) -> bool {
    let mut core = runtime.lock();
    if !core.port().parts().senders.shared().attention().begin_thread() {
        return false;
    }
    Senders::cut_chunks(&mut core.port());
    core.unlock();
    receivers(runtime).poll(&mut core, 1);
    core.relock();
    // A leader that has just fallen asleep must not depend on this thread, which may be about to run a hook.
    if core.port().parts().senders.has_transfers() {
        core.wake_leader();
    }
    core.unlock();
    core.relock();
    let awaits_eager = core.awaits_eager();
    let mut port = core.port();
    let senders = port.parts().senders.shared();
    if senders.has_transfers() {
        return true;
    }
    let listens = senders.attention().end_thread(awaits_eager);
    core.unlock();
    receivers(runtime).has_missed(listens)
}

fn receivers(runtime: &Runtime) -> &Receivers {
    runtime.receivers().shared().expect("this rank has neighbours")
}
