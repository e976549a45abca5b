//! Turning a job that has been joined into a running core with its progress threads.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use ringway_transport::placement::{Machine, Seat};
use ringway_transport::{Epoll, Pool, RingFeatures, SystemNetwork, Uring, shielded, thread};

use crate::config::Settings;
use crate::runtime::Limits;
use crate::runtime::{Core, Doorway, Progress, ThreadReport, Tuning};
use crate::startup::Job;
use crate::stats::Server;
use crate::trace::Writer;
use crate::{Backend, Error, Result, placement};

/// Small enough that transfers take turns within milliseconds, and that a few fit a locked-memory limit.
const CHUNK_BYTES: u32 = 1 << 20;

pub(super) struct Launched {
    pub(super) core: Arc<Core>,
    pub(super) pool: Pool,
    pub(super) threads: Vec<JoinHandle<()>>,
    /// Each ends when it is dropped.
    observers: (Option<Server>, Option<Writer>),
}

pub(super) fn launch(settings: &Settings, job: Job) -> Result<Launched> {
    let seats = placement::plan(settings, job.local_rank, job.local_size)?;
    let cannot_open = |error| Error::system("open the engine's descriptors", error);
    let network = SystemNetwork::new(settings.tcp()).map_err(cannot_open)?;
    let job_name = job.credentials.job_name();
    let listeners = job.listeners.into_iter().map(|listener| network.adopt(listener));
    let directory = Arc::new(job.directory);
    let for_losses = directory.clone();
    let mut doorway = Some(Doorway {
        credentials: job.credentials,
        listeners: listeners.collect::<Result<_, _>>().map_err(cannot_open)?,
        routes: Box::new(move |peer, lane| directory.routes(peer, lane)),
    });
    let crowded = Machine::detect().is_ok_and(|machine| job.local_size > machine.limit.len());
    let tuning = Tuning { crowded, ..tuning(settings, job.rank, job.size) };
    let mut core = Core::new(tuning, Arc::new(network)).map_err(cannot_open)?;
    core.membership = job.membership;
    let core = Arc::new(core);
    core.with(|state| state.counters.refused_connections = job.refused_connections);
    core.with(|state| state.endpoint.set_whereabouts(move |peer| for_losses.whereabouts(peer)));
    core.with(|state| state.name_job(job_name));
    let writer = settings.trace.as_ref().and_then(|folder| Writer::start(folder, job_name, &core));
    let mut launched = Launched { observers: (None, writer), ..Launched::new(core, seats[0].clone()) };
    for seat in seats {
        if let Err(error) = launched.spawn(settings, seat, doorway.take()) {
            launched.stop();
            return Err(error);
        }
    }
    launched.observers.0 = Server::start(&launched.core, settings.dump_signal);
    shielded(|| {
        tracing::info!(rank = job.rank, size = job.size, job = hex::encode(job_name), "engine started")
    });
    Ok(launched)
}

impl Launched {
    /// With no threads yet, and a pool near this seat.
    pub(super) fn new(core: Arc<Core>, seat: Seat) -> Launched {
        Launched { core, pool: Pool::new(seat), threads: Vec::new(), observers: (None, None) }
    }

    /// Drops every link that is left, and waits until the kernel is done with every buffer.
    pub(super) fn stop(&mut self) {
        self.core.with(|state| state.stop());
        for thread in self.threads.drain(..) {
            thread.join().expect("a progress thread aborts rather than unwinds");
        }
        self.observers = (None, None);
    }

    fn spawn(&mut self, settings: &Settings, seat: Seat, doorway: Option<Doorway>) -> Result<()> {
        let (core, pool, index, settings) =
            (self.core.clone(), self.pool.clone(), self.threads.len(), settings.clone());
        let (tell, told) = mpsc::sync_channel(1);
        let body = move || match settle_in(&settings, &seat, pool) {
            Ok((backend, report)) => {
                core.with(|state| state.threads.push(report));
                let _ = tell.send(Ok(()));
                drop((tell, settings));
                Progress::new(core, index, backend, doorway).run();
            }
            Err(error) => drop(tell.send(Err(error))),
        };
        let thread = thread::spawn_quiet(format!("ringway-{index}"), body);
        self.threads.push(thread.map_err(|error| Error::system("start a progress thread", error))?);
        told.recv().expect("the thread reports before it ends")
    }
}

/// Pins the calling thread, and opens its backend.
fn settle_in(
    settings: &Settings,
    seat: &Seat,
    pool: Pool,
) -> Result<(Box<dyn ringway_transport::Backend>, ThreadReport)> {
    seat.take().map_err(|error| settings.refuse("cores", error))?;
    thread::prefer_short_slices();
    let report = |backend, fallback_reason| ThreadReport { backend, fallback_reason, cpu: seat.cpu };
    let mut fallback_reason = None;
    if settings.backend != Backend::Epoll {
        match Uring::new(RingFeatures::ALL, pool) {
            Ok(ring) => return Ok((Box::new(ring), report(Backend::Uring, None))),
            Err(error) => fallback_reason = Some(format!("io_uring is not available: {error}")),
        }
    }
    if let Some(reason) = &fallback_reason {
        if settings.backend == Backend::Uring {
            return Err(settings.refuse("backend", reason).into());
        }
        shielded(|| tracing::info!("using epoll, since {reason}"));
    }
    let epoll = Epoll::new().map_err(|error| Error::system("open an epoll descriptor", error))?;
    Ok((Box::new(epoll), report(Backend::Epoll, fallback_reason)))
}

fn tuning(settings: &Settings, rank: u32, size: u32) -> Tuning {
    Tuning {
        rank,
        size,
        limits: Limits {
            memory_budget_bytes: settings.memory_budget,
            eager_limit_bytes: settings.eager_limit,
        },
        spin: settings.spin,
        crowded: false,
        peer_timeout: settings.peer_timeout,
        progress_threads: settings.progress_threads,
        bulk_lanes: settings.bulk_lanes,
        chunk_bytes: CHUNK_BYTES,
        thresholds: Default::default(),
        way_policy: settings.way_policy(),
    }
}
