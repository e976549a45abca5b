//! A simulated job: starting its engines, striking it with faults, and waiting for it to come to rest.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ringway_protocol::TICKS_PER_TIMEOUT;
use ringway_protocol::collective::Hosts;
use ringway_protocol::handshake::Credentials;
use ringway_transport::Listener;
use ringway_transport::sim::{FaultSign, Tally, World};

use super::buffer::Arena;
use super::setup::{Fault, PEER_TIMEOUT, Setup};
use super::threads::{self, Channel, Joiner};
use super::{chance, is_replay, narrate};
use crate::Engine;
use crate::lane::{ConnectorSetup, Neighbourhood};
use crate::progress::ProgressThread;
use crate::runtime::Runtime;
use crate::tuning::Tuning;

/// Longer than any delay that the network or the engine has, timeouts and heartbeats aside.
const LULL: Duration = Duration::from_millis(600);

const MAX_STALL: Duration = Duration::from_secs(3);
const MAX_OUTAGE: Duration = Duration::from_secs(PEER_TIMEOUT.as_secs() * 4 / 5);

pub(super) struct Cluster {
    pub(super) setup: Setup,
    pub(super) arena: Arena,
    pub(super) harm: RefCell<Harm>,
    world: World,
    rng: RefCell<Rng>,
    credentials: Credentials,
    /// Like the real start-up, it opens every listener before any engine runs.
    listeners: RefCell<Vec<Option<Box<dyn Listener>>>>,
    started: Cell<usize>,
    faults: RefCell<Vec<Fault>>,
    striking: RefCell<Vec<Joiner<()>>>,
}

/// The lasting damage so far.
#[derive(Debug, Default)]
pub(super) struct Harm {
    /// The threads of a dead rank run on, cut off from all others, so that they clean up.
    pub(super) dead: Vec<usize>,
    pub(super) cuts: Vec<[usize; 2]>,
    is_silent: bool,
}

/// What a simulation did. A seed always gives the same.
#[derive(Debug, PartialEq)]
pub(super) struct Summary {
    pub(super) tally: Tally,
    turns_digest: u64,
}

impl Cluster {
    /// Runs a script, which must drop every engine and handle, and checks that nothing is left behind.
    pub(super) fn simulate(
        setup: Setup,
        rng: &mut Rng,
        script: impl FnOnce(&Rc<Cluster>) + 'static,
    ) -> Summary {
        if is_replay() {
            println!("{setup:?}");
        }
        let park = |host, until| threads::park(Channel::Host(host), until);
        // SAFETY: scripts send from the arena, which outlives every thread.
        let world = unsafe { World::new(rng.u64(..), setup.size(), setup.conditions, park) };
        let cluster = Rc::new(Cluster {
            arena: Arena::new(world.clone()),
            harm: RefCell::default(),
            world: world.clone(),
            rng: RefCell::new(rng.fork()),
            credentials: Credentials::new(b"secret", b"job"),
            listeners: RefCell::new((0..setup.size()).map(|host| Some(world.listen(host))).collect()),
            started: Cell::new(0),
            faults: RefCell::new(setup.faults.clone()),
            striking: RefCell::default(),
            setup,
        });
        let shared = cluster.clone();
        let turns_digest = threads::run(&world, rng.fork(), move || script(&shared));
        assert_eq!(world.leaks(), [""; 0], "every engine has ended, so nothing may be open");
        cluster.arena.check();
        Summary { tally: world.tally(), turns_digest }
    }

    /// Starts every rank's engine, each in its own time, and runs `body` with it on that rank.
    pub(super) fn on_every_rank<T: 'static>(
        self: &Rc<Self>,
        body: impl Fn(Engine, Rng) -> T + 'static,
    ) -> Vec<T> {
        let body = Rc::new(body);
        let start = |rank| {
            let (cluster, body) = (self.clone(), body.clone());
            threads::spawn("rank", Some(rank), move || {
                cluster.linger();
                body(cluster.start(rank), cluster.fork_rng())
            })
        };
        let ranks: Vec<_> = (0..self.setup.size()).map(start).collect();
        ranks.into_iter().map(Joiner::join).collect()
    }

    pub(super) fn tally(&self) -> Tally {
        self.world.tally()
    }

    pub(super) fn fork_rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }

    /// A time from nothing to a few round trips.
    pub(super) fn draw_delay(&self) -> Duration {
        let longest = self.setup.conditions.latency * 16 + Duration::from_micros(500);
        let mut rng = self.rng.borrow_mut();
        longest.mul_f64(rng.f64()) / (1 << rng.u32(..8))
    }

    /// Stands for the application's own work.
    pub(super) fn linger(&self) {
        threads::sleep(self.draw_delay());
    }

    /// With this chance in percent, the setup's next fault strikes soon. None does until all ranks have started.
    pub(super) fn tempt_fate(self: &Rc<Self>, percent: u8) {
        if self.started.get() == self.setup.size()
            && chance(&mut self.rng.borrow_mut(), percent)
            && let Some(fault) = self.faults.borrow_mut().pop()
        {
            let cluster = self.clone();
            self.striking.borrow_mut().push(threads::spawn("fault", None, move || cluster.strike(fault)));
        }
    }

    pub(super) fn kill(&self, victim: usize, sign: FaultSign) {
        self.harm.borrow_mut().dead.push(victim);
        self.world.kill(victim, sign);
    }

    /// Waits until the faults are over, their timeouts have run out and the network is silent.
    pub(super) fn settle(&self) {
        self.striking.take().into_iter().for_each(Joiner::join);
        self.await_silence();
        if !self.harm.borrow().cuts.is_empty() {
            // A sender finds out only at its next check that a bulk lane has lost what the kernel had taken.
            threads::sleep(PEER_TIMEOUT / TICKS_PER_TIMEOUT);
            self.await_silence();
        }
        if self.harm.borrow().is_silent {
            // The watch on a dead rank may pass to another that is dead too, and an outage prolongs a stall.
            let timeouts = self.harm.borrow().dead.len().max(1) as u32;
            threads::sleep(timeouts * PEER_TIMEOUT * 3 / 2);
            self.await_silence();
        }
    }

    fn await_silence(&self) {
        loop {
            let before = self.world.tally();
            threads::sleep(LULL);
            if self.world.tally() == before && !self.world.is_retrying() {
                return;
            }
        }
    }

    fn start(&self, rank: usize) -> Engine {
        let Setup { ref tuning, same_host, has_dead_route, has_zero_copy, .. } = self.setup;
        let nowhere = has_dead_route.then(|| World::route(self.setup.size(), same_host));
        let hosts = self.setup.hosts.clone();
        // If that fails, its neighbours' dials are turned away.
        let neighbourhood = (self.setup.neighbours(rank)).and_then(|ranks| {
            Neighbourhood::new(self.world.sharing(rank), ranks, false, self.setup.shared_sizes).ok()
        });
        let mut connector = Some(ConnectorSetup {
            credentials: self.credentials.clone(),
            listeners: self.listeners.borrow_mut()[rank].take().into_iter().collect(),
            routes: Box::new(move |peer, _| {
                let nowhere = nowhere.filter(|_| hosts[peer as usize] != hosts[rank]);
                nowhere.into_iter().chain([World::route(peer as usize, same_host)]).collect()
            }),
        });
        let runtime = Runtime::new(
            Tuning { rank: rank as u32, hosts: Hosts::new(&self.setup.hosts), ..tuning.clone() },
            self.world.network(rank),
            neighbourhood,
            Default::default(),
        );
        let runtime = Arc::new(runtime.expect("a simulated host has room"));
        for thread in 0..tuning.progress_threads {
            let (runtime, backend, connector) =
                (runtime.clone(), self.world.backend(rank, has_zero_copy), connector.take());
            threads::spawn("progress", Some(rank), move || {
                // Not `run`, which aborts the process on a panic.
                let mut progress = ProgressThread::new(runtime, thread, backend, connector);
                while !progress.is_finished() {
                    progress.run_once().expect("a simulated backend does not fail");
                }
            });
        }
        let engine = Engine::simulated(runtime);
        self.started.update(|started| started + 1);
        engine
    }

    fn strike(&self, fault: Fault) {
        self.linger();
        let mut rng = self.fork_rng();
        let victim = rng.usize(..self.setup.size());
        narrate(format_args!("{fault:?}, for rank {victim} if it needs one"));
        self.harm.borrow_mut().is_silent |=
            matches!(fault, Fault::Kill(FaultSign::Silent) | Fault::Cut(FaultSign::Silent));
        match fault {
            Fault::Stall => {
                let duration = MAX_STALL / (1 << rng.u32(..12));
                threads::freeze(victim, duration);
                threads::sleep(duration);
            }
            Fault::Outage => {
                let duration = MAX_OUTAGE / (1 << rng.u32(..8).saturating_sub(3));
                self.world.isolate(victim, duration);
                threads::sleep(duration);
            }
            Fault::Suspension => {
                (0..self.setup.size()).for_each(|rank| threads::freeze(rank, 2 * PEER_TIMEOUT));
                threads::sleep(2 * PEER_TIMEOUT);
            }
            Fault::Kill(sign) => self.kill(victim, sign),
            Fault::Cut(sign) => self.harm.borrow_mut().cuts.extend(self.world.cut(sign)),
        }
    }
}
