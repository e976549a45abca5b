//! Opening lanes, on the first progress thread. A connection is a [`Greeting`] until its handshake is over.

mod answer;
mod dial;
mod greeting;

use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::handshake::{Credentials, Purpose};
use ringway_protocol::{DialFailure, Rank};
use ringway_transport::{Backend, Listener, Route, Socket};
use slab::Slab;

use self::answer::Door;
use self::dial::Dial;
use self::greeting::{Greeting, Side, Step};
use super::Core;
use super::progress::Owner;

/// The routes to a rank for one of its lanes, best first.
pub(crate) type Routes = Box<dyn Fn(Rank, usize) -> Vec<Route> + Send>;

/// How this rank reaches others and is reached.
pub(crate) struct Doorway {
    pub(crate) credentials: Credentials,
    pub(crate) listeners: Vec<Box<dyn Listener>>,
    pub(crate) routes: Routes,
}

pub(super) struct Connector {
    credentials: Credentials,
    routes: Routes,
    doors: Slab<Door>,
    dials: Slab<Dial>,
    greetings: Slab<Greeting>,
    stopping: bool,
}

impl Connector {
    pub(super) fn new(Doorway { credentials, listeners, routes }: Doorway) -> Connector {
        let doors = listeners.into_iter().map(Door::new).enumerate().collect();
        Connector { credentials, routes, doors, dials: Slab::new(), greetings: Slab::new(), stopping: false }
    }

    /// Does what is due, and returns when more will be.
    pub(super) fn run_timers(
        &mut self,
        now: Instant,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> Option<Instant> {
        let for_dials = self.run_dial_timers(now, core, backend);
        for_dials.into_iter().chain(self.run_door_timers(now, core, backend)).min()
    }

    /// A greeting's poll has ended.
    pub(super) fn handle_greeting(&mut self, key: usize, core: &Core, backend: &mut dyn Backend) {
        if let Side::Dropped = self.greetings[key].side {
            self.greetings.remove(key);
        } else {
            self.advance(key, core, backend);
        }
    }

    pub(super) fn stop(&mut self, backend: &mut dyn Backend) {
        self.stopping = true;
        self.dials.clear();
        self.drop_greetings(|_| true, backend);
        self.close_doors(backend);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.doors.is_empty() && self.greetings.is_empty()
    }

    /// Takes a greeting that has no poll as far as it will go. It then has a poll, or is gone.
    fn advance(&mut self, key: usize, core: &Core, backend: &mut dyn Backend) {
        loop {
            let greeting = &mut self.greetings[key];
            let message = match greeting.exchange() {
                Step::Wait(operation) => {
                    // SAFETY: a greeting with a poll keeps its socket until the poll has ended.
                    return unsafe { backend.submit(Owner::Greeting(key).token(), operation) };
                }
                Step::Message(message) => Ok(message),
                Step::Broken(error) => Err(error),
            };
            let goes_on = match greeting.side {
                Side::Dialing { .. } => self.handle_reply(key, message, core, backend),
                _ => self.handle_caller(key, message, core, backend),
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Ends greetings, each of which has a poll.
    fn drop_greetings(&mut self, doomed: impl Fn((usize, &Side)) -> bool, backend: &mut dyn Backend) {
        for (key, greeting) in &mut self.greetings {
            if !matches!(greeting.side, Side::Dropped) && doomed((key, &greeting.side)) {
                greeting.side = Side::Dropped;
                backend.cancel(Owner::Greeting(key).token());
            }
        }
    }

    /// Makes an authenticated connection the control lane, if the endpoint still `wants` it.
    fn open_control(
        &mut self,
        peer: Rank,
        socket: &Arc<dyn Socket>,
        first_bytes: &[u8],
        wants: impl FnOnce(&ringway_protocol::Endpoint) -> bool,
        core: &Core,
    ) -> bool {
        let mut reader = core.reader.lock();
        let mut state = core.state.lock();
        if !wants(&state.endpoint) {
            return false;
        }
        let added = core.network.poller().add(&**socket, peer);
        if let Err(error) = &added {
            let reason = format!("its connection cannot be watched: {error}");
            state.endpoint.handle_dial_failed(peer, DialFailure::Exhausted(reason.into()));
        } else {
            reader.add(peer, socket.clone());
            state.open_link(peer, socket.clone(), first_bytes);
            state.endpoint.handle_connected(peer);
            state.wake_link_watcher();
        }
        drop(reader);
        core.settle(state);
        added.is_ok()
    }

    /// Drops the dials to a peer: those for one purpose, or all.
    pub(super) fn drop_dials(&mut self, peer: Rank, purpose: Option<Purpose>, backend: &mut dyn Backend) {
        let doomed = |dial: &Dial| dial.peer == peer && purpose.is_none_or(|purpose| purpose == dial.purpose);
        let keys: Vec<usize> =
            self.dials.iter().filter(|(_, dial)| doomed(dial)).map(|(key, _)| key).collect();
        for key in keys {
            self.end_dial(key, backend);
        }
    }
}

/// Says how many descriptors this process may have, and how many it could need.
fn descriptor_shortage(core: &Core) -> String {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    format!(
        "rank {} has reached its limit of {limit} open descriptors; {}",
        core.tuning.rank,
        descriptor_need(core)
    )
}

fn descriptor_need(core: &Core) -> String {
    let tuning = &core.tuning;
    let need = (tuning.size as usize - 1) * (1 + 2 * tuning.bulk_lanes) + 8 + 4 * tuning.progress_threads;
    format!(
        "talking to every rank needs up to {need} besides the program's own, so raise `ulimit -n` (RLIMIT_NOFILE)"
    )
}
