//! Opening lanes, on the first progress thread. A connection is a [`Handshake`] until both ends have proved who they are.

mod answer;
mod clock;
mod dial;
mod handshake;
mod routes;
mod sharing;

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringway_protocol::handshake::Credentials;
use ringway_protocol::{Map, Rank, Stall};
use ringway_transport::{Backend, Listener, Route};
use slab::Slab;

use self::answer::Acceptor;
use self::clock::{MAX_STEP, RunningClock};
use self::dial::Dial;
use self::handshake::{Handshake, Side};
use super::driver::Owner;
use super::tcp::stall;
use crate::runtime::Runtime;

/// The routes to a rank for one of its lanes, best first.
pub(crate) type Routes = Box<dyn Fn(Rank, usize) -> Vec<Route> + Send>;

/// How this rank reaches others and is reached.
pub(crate) struct ConnectorSetup {
    pub(crate) credentials: Credentials,
    pub(crate) listeners: Vec<Box<dyn Listener>>,
    /// A shared route is added to these for a neighbour.
    pub(crate) routes: Routes,
}

pub(super) struct Connector {
    credentials: Credentials,
    routes: Routes,
    acceptors: Slab<Acceptor>,
    clock: RunningClock,
    dials: Slab<Dial>,
    dials_by_peer: Map<Rank, Vec<usize>>,
    dial_timers: BTreeSet<(Duration, usize)>,
    /// Those at which a rank of this job has answered.
    working_addresses: BTreeSet<IpAddr>,
    handshakes: Slab<Handshake>,
    /// The handshakes that we answer, each with the time when it came.
    unproven: BTreeSet<(Duration, usize)>,
    stopping: bool,
}

impl Connector {
    pub(super) fn new(ConnectorSetup { credentials, listeners, routes }: ConnectorSetup) -> Connector {
        Connector {
            credentials,
            routes,
            acceptors: listeners.into_iter().map(Acceptor::new).enumerate().collect(),
            clock: RunningClock::default(),
            dials: Slab::new(),
            dials_by_peer: Map::default(),
            dial_timers: BTreeSet::new(),
            working_addresses: BTreeSet::new(),
            handshakes: Slab::new(),
            unproven: BTreeSet::new(),
            stopping: false,
        }
    }

    /// Does what is due, and returns when to call it again.
    pub(super) fn run_timers(
        &mut self,
        now: Instant,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> Option<Instant> {
        let running = self.clock.read(now);
        let for_dials = self.run_dial_timers(running, runtime, backend);
        let next = for_dials.into_iter().chain(self.run_acceptor_timers(running, runtime, backend)).min()?;
        Some(now + next.saturating_sub(running).min(MAX_STEP))
    }

    /// A control connection has stalled, or the dial for one.
    pub(super) fn handle_stall(
        &mut self,
        peer: Rank,
        stall: Stall,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let address = stall::control_address(&mut runtime.lock().port(), peer);
        match (stall, address) {
            (Stall::Doubtful, _) => self.probe(peer, address, runtime, backend),
            (Stall::Fatal(timeout), Some(_)) => stall::time_out(&mut runtime.lock().port(), peer, timeout),
            (Stall::Fatal(_), None) => self.time_out_dial(peer, runtime, backend),
        }
    }

    /// A handshake's poll has ended.
    pub(super) fn handle_handshake(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) {
        if let Side::Dropped = self.handshakes[key].side {
            self.handshakes.remove(key);
        } else {
            self.advance(key, runtime, backend);
        }
    }

    pub(super) fn stop(&mut self, backend: &mut dyn Backend) {
        self.stopping = true;
        for key in self.handshakes.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.drop_handshake(key, backend);
        }
        self.close_acceptors(backend);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.acceptors.is_empty() && self.handshakes.is_empty()
    }

    /// Takes a handshake that has no poll as far as it will go. It then has a poll, or is gone.
    fn advance(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) {
        let would_block = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        loop {
            let Handshake { stream, side } = &mut self.handshakes[key];
            let goes_on = match side {
                &mut Side::Dialing { dial, route, ref mut dialer } => match dialer.advance(stream) {
                    Err(error) if would_block(&error) => break,
                    reply => self.handle_reply(key, dial, route, reply, runtime, backend),
                },
                Side::Answering { answerer, .. } => match answerer.advance(stream) {
                    Err(error) if would_block(&error) => break,
                    answer => self.handle_answer(key, answer, runtime, backend),
                },
                Side::Sharing { .. } => match self.advance_exchange(key, runtime, backend) {
                    true => break,
                    false => false,
                },
                Side::Dropped => unreachable!("a dropped handshake has a poll"),
            };
            if !goes_on {
                return;
            }
        }
        // SAFETY: a handshake with a poll keeps its socket until the poll has ended.
        unsafe { backend.submit(Owner::Handshake(key).token(), self.handshakes[key].stream.poll()) }
    }

    fn now(&mut self, runtime: &Runtime) -> Duration {
        self.clock.read(runtime.network().now())
    }

    /// Ends a handshake that has a poll.
    fn drop_handshake(&mut self, key: usize, backend: &mut dyn Backend) {
        match std::mem::replace(&mut self.handshakes[key].side, Side::Dropped) {
            Side::Dropped => return,
            Side::Answering { since, .. } => _ = self.unproven.remove(&(since, key)),
            Side::Dialing { .. } | Side::Sharing { .. } => {}
        }
        backend.cancel(Owner::Handshake(key).token());
    }
}

/// Says how many descriptors this process may have, and how many it could need.
fn descriptor_shortage(runtime: &Runtime) -> String {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    format!(
        "rank {} has reached its limit of {limit} open descriptors; {}",
        runtime.tuning().rank,
        descriptor_need(runtime)
    )
}

fn descriptor_need(runtime: &Runtime) -> String {
    let tuning = runtime.tuning();
    let need = (tuning.size as usize - 1) * (1 + 2 * tuning.bulk_lanes) + 8 + 4 * tuning.progress_threads;
    format!(
        "talking to every rank needs up to {need} besides the program's own, so raise `ulimit -n` (RLIMIT_NOFILE)"
    )
}
