//! Turning a job that has been joined into a running runtime with its progress threads.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use ringway_transport::placement::{Affinity, Machine};
use ringway_transport::{Epoll, Pool, RingFeatures, SystemNetwork, SystemSharing, Uring, shielded, thread};

use crate::config::Settings;
use crate::lane::{ConnectorSetup, Neighbourhood, Sizes};
use crate::parallelism::Parallelism;
use crate::placement::{ComputeCpus, Plan};
use crate::progress::ProgressThread;
use crate::runtime::Runtime;
use crate::startup::Job;
use crate::startup::neighbours::{Neighbours, required};
use crate::stats::{Server, ThreadReport};
use crate::trace::Writer;
use crate::tuning::Tuning;
use crate::{Backend, Error, Result, placement};

pub(super) struct Launched {
    pub(super) runtime: Arc<Runtime>,
    pub(super) pool: Pool,
    pub(super) threads: Vec<JoinHandle<()>>,
    pub(super) compute: Option<ComputeCpus>,
    /// Each ends when it is dropped.
    observers: (Option<Server>, Option<Writer>),
}

pub(super) fn launch(settings: &Settings, job: Job) -> Result<Launched> {
    ComputeCpus::release();
    let cpus = placement::cpu_share(settings, job.local_rank, job.local_size);
    let parallelism = Parallelism::choose(settings, job.directory.cards(), cpus);
    let Plan { progress: affinities, compute } =
        placement::plan(settings, job.local_rank, job.local_size, parallelism.progress_threads)?;
    let cannot_open = |error| Error::system("open the engine's descriptors", error);
    let network = SystemNetwork::new(settings.tcp()).map_err(cannot_open)?;
    let job_name = job.credentials.job_name();
    let (neighbourhood, pool, refusal) = meet_neighbours(job.neighbours, &affinities[0])?;
    let listeners = job.listeners.into_iter().chain(job.local_listener.filter(|_| neighbourhood.is_some()));
    let listeners = listeners.map(|listener| network.adopt(listener));
    let (hosts, directory) = (job.directory.hosts(), Arc::new(job.directory));
    let (for_losses, for_stats) = (directory.clone(), directory.clone());
    let mut setup = Some(ConnectorSetup {
        credentials: job.credentials.clone(),
        listeners: listeners.collect::<Result<_, _>>().map_err(cannot_open)?,
        routes: Box::new(move |peer, lane| directory.routes(peer, lane)),
    });
    let ranks_per_cpu = Machine::detect().map_or(1, |machine| job.local_size.div_ceil(machine.limit.len()));
    let mut tuning = Tuning::new(settings, &parallelism, job.rank, job.size, hosts, ranks_per_cpu > 1);
    // Ranks that take turns on a CPU may each use as much of it as they would alone. Over TCP, whose polls are system
    // calls, that made a frame of `render` a third longer.
    if neighbourhood.as_ref().is_some_and(|neighbourhood| neighbourhood.seats() == job.size as usize) {
        tuning.spin *= ranks_per_cpu as u32;
    }
    let runtime = Arc::new(
        Runtime::new(tuning, Arc::new(network), neighbourhood, job.membership).map_err(cannot_open)?,
    );
    runtime.inspect(|core| {
        core.set_whereabouts(move |peer| for_losses.whereabouts(peer));
        core.meter().count_refused_connections(job.refused_connections);
        core.meter().describe_job(job_name, for_stats);
        core.meter().note_shared_memory_refusal(refusal);
    });
    let writer = settings.trace.as_ref().and_then(|folder| Writer::start(folder, job_name, &runtime));
    let mut launched = Launched { compute, observers: (None, writer), ..Launched::new(runtime, pool) };
    for affinity in affinities {
        if let Err(error) = launched.spawn(settings, affinity, setup.take()) {
            launched.stop();
            return Err(error);
        }
    }
    launched.observers.0 = Server::start(&launched.runtime, job.credentials, settings.dump_signal);
    shielded(|| {
        tracing::info!(rank = job.rank, size = job.size, job = hex::encode(job_name), "engine started")
    });
    Ok(launched)
}

impl Launched {
    /// With no threads yet.
    pub(super) fn new(runtime: Arc<Runtime>, pool: Pool) -> Launched {
        Launched { runtime, pool, threads: Vec::new(), compute: None, observers: (None, None) }
    }

    /// Drops every link that is left, and waits until the kernel and all threads are done with every buffer.
    pub(super) fn stop(&mut self) {
        self.runtime.lock().stop();
        for thread in self.threads.drain(..) {
            thread.join().expect("a progress thread aborts rather than unwinds");
        }
        // Another caller may be in the middle of a receive, a write or a copy.
        while self.runtime.inspect(|core| core.requests().has_pins()) {
            self.runtime.lock().poll(Some(Duration::from_micros(100)), |_, _| false);
        }
        self.observers = (None, None);
    }

    fn spawn(
        &mut self,
        settings: &Settings,
        affinity: Affinity,
        setup: Option<ConnectorSetup>,
    ) -> Result<()> {
        let (runtime, pool, index, settings) =
            (self.runtime.clone(), self.pool.clone(), self.threads.len(), settings.clone());
        let (tell, told) = mpsc::sync_channel(1);
        let body = move || match settle_in(&settings, &affinity, pool) {
            Ok((backend, report)) => {
                runtime.inspect(|core| core.meter().add_thread(report));
                let _ = tell.send(Ok(()));
                drop((tell, settings));
                ProgressThread::new(runtime, index, backend, setup).run();
            }
            Err(error) => drop(tell.send(Err(error))),
        };
        let thread = thread::spawn_quiet(format!("ringway-{index}"), body);
        self.threads.push(thread.map_err(|error| Error::system("start a progress thread", error))?);
        told.recv().expect("the thread reports before it ends")
    }
}

/// Gives what the shared lanes need, or why there will be none, and a pool on the NUMA node of this affinity.
fn meet_neighbours(
    Neighbours { ranks, is_required, mut refusal }: Neighbours,
    affinity: &Affinity,
) -> Result<(Option<Neighbourhood>, Pool, Option<String>)> {
    if !ranks.is_empty() {
        let pool = Pool::shareable(affinity.clone());
        let neighbourhood = SystemSharing::new(Some(pool.clone()))
            .and_then(|sharing| Neighbourhood::new(Arc::new(sharing), ranks, is_required, Sizes::default()));
        match neighbourhood.map_err(|error| format!("no memory file can be made: {error}")) {
            Ok(neighbourhood) => return Ok((Some(neighbourhood), pool, None)),
            Err(reason) if is_required => return Err(required(&reason).into()),
            Err(reason) => refusal = Some(reason),
        }
    }
    if let Some(reason) = &refusal {
        shielded(|| tracing::info!("using TCP instead of shared memory, since {reason}"));
    }
    Ok((None, Pool::new(affinity.clone()), refusal))
}

/// Pins the calling thread, and opens its backend.
fn settle_in(
    settings: &Settings,
    affinity: &Affinity,
    pool: Pool,
) -> Result<(Box<dyn ringway_transport::Backend>, ThreadReport)> {
    affinity.apply().map_err(|error| settings.refuse("cores", error))?;
    thread::prefer_short_slices();
    let report = |backend, fallback_reason| ThreadReport { backend, fallback_reason, cpu: affinity.cpu };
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
