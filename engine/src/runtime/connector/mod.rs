//! Opening lanes, on the first progress thread. A connection is a [`Greeting`] until its handshake is over.

mod answer;
mod clock;
mod dial;
mod greeting;
mod itinerary;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_protocol::handshake::Credentials;
use ringway_protocol::{DialFailure, Map, Rank, Stall};
use ringway_transport::{Backend, Listener, Route, Socket};
use slab::Slab;

use self::answer::Door;
use self::clock::{MAX_STEP, RunningClock};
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
    clock: RunningClock,
    dials: Slab<Dial>,
    dials_by_peer: Map<Rank, Vec<usize>>,
    dial_timers: BTreeSet<(Duration, usize)>,
    /// Those at which a rank of this job has answered.
    working_addresses: BTreeSet<IpAddr>,
    greetings: Slab<Greeting>,
    /// The greetings that we answer, each with the time when it came.
    unproven: BTreeSet<(Duration, usize)>,
    stopping: bool,
}

impl Connector {
    pub(super) fn new(Doorway { credentials, listeners, routes }: Doorway) -> Connector {
        Connector {
            credentials,
            routes,
            doors: listeners.into_iter().map(Door::new).enumerate().collect(),
            clock: RunningClock::default(),
            dials: Slab::new(),
            dials_by_peer: Map::default(),
            dial_timers: BTreeSet::new(),
            working_addresses: BTreeSet::new(),
            greetings: Slab::new(),
            unproven: BTreeSet::new(),
            stopping: false,
        }
    }

    /// Does what is due, and returns when to call it again.
    pub(super) fn run_timers(
        &mut self,
        now: Instant,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> Option<Instant> {
        let running = self.clock.read(now);
        let for_dials = self.run_dial_timers(running, core, backend);
        let next = for_dials.into_iter().chain(self.run_door_timers(running, core, backend)).min()?;
        Some(now + next.saturating_sub(running).min(MAX_STEP))
    }

    /// A control lane has stalled, or the dial for one.
    pub(super) fn handle_stall(&mut self, peer: Rank, stall: Stall, core: &Core, backend: &mut dyn Backend) {
        let address = core.state.lock().control_address(peer);
        match (stall, address) {
            (Stall::Doubtful, _) => self.probe(peer, address, core, backend),
            (Stall::Fatal(timeout), Some(_)) => core.with(|state| state.time_out_link(peer, timeout)),
            (Stall::Fatal(_), None) => self.time_out_dial(peer, core, backend),
        }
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
        for key in self.greetings.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.drop_greeting(key, backend);
        }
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

    fn now(&mut self, core: &Core) -> Duration {
        self.clock.read(core.network.now())
    }

    /// Ends a greeting that has a poll.
    fn drop_greeting(&mut self, key: usize, backend: &mut dyn Backend) {
        match std::mem::replace(&mut self.greetings[key].side, Side::Dropped) {
            Side::Dropped => return,
            Side::Answering { since, .. } => _ = self.unproven.remove(&(since, key)),
            Side::Dialing { .. } => {}
        }
        backend.cancel(Owner::Greeting(key).token());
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
