//! Joining a job, and leaving it.

use std::time::Duration;
use std::{fmt, io};

use ringway_protocol::Endpoint;
use ringway_transport::{Pool, shielded};

use super::launch::{Launched, launch};
use crate::config::Settings;
use crate::groups::GroupKey;
use crate::placement::ComputeCpus;
use crate::runtime::{Runtime, is_in_callback};
use crate::startup::{self, Job};
use crate::{Comm, Config, Error, Result, Stats, log, raw};

/// With `peer_timeout` off, how long a closing rank looks for another that will tell others of its close.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(30);

/// One rank of a job: its progress threads and its connections.
///
/// A rank that has done its work calls [`close`](Self::close). Dropping the engine, as a `?` or a panic does, is an
/// [`abort`](Self::abort): it waits for nothing, and its peers see this rank as lost.
pub struct Engine {
    world: Comm,
    /// Taken when it closes.
    launched: Option<Launched>,
}

impl Engine {
    /// Joins the job that the launcher or the settings describe, and waits for all of its ranks. With neither,
    /// this is rank 0 of 1.
    pub fn start(config: Config) -> Result<Engine> {
        Engine::start_binding(config, |_, _| Ok(()))
    }

    /// Like [`start`](Self::start), for a program that binds itself to CPUs where its launcher has not.
    ///
    /// `bind` is called once the ranks have met and before any thread starts, with this rank's number among those that share its
    /// kernel, and their count. The calling thread's affinity after that is the allocation that `cores` goes by.
    pub fn start_binding(
        config: Config,
        bind: impl FnOnce(usize, usize) -> io::Result<()>,
    ) -> Result<Engine> {
        let settings = config.resolve().inspect(log::install)?;
        let job = startup::join(&settings)?;
        let (local_rank, local_size) = job.directory.local_place(job.rank);
        bind(local_rank, local_size).map_err(|error| Error::system("bind the rank", error))?;
        Engine::run(&settings, job)
    }

    /// Joins a job as `rank` of `size` through the caller's own allgather, whatever launcher started it.
    ///
    /// `allgather(own, all)` must fill `all` with every rank's `own`, in the order of the ranks, as one
    /// `MPI_Allgather` of bytes does. Every rank's `own` has the same length. It carries the job's secret.
    ///
    /// It is called exactly once, unless `rank` and `size` themselves are wrong. A rank with a bad setting calls
    /// it too, so that the others fail instead of waiting. `start_timeout` cannot interrupt it.
    ///
    /// ```
    /// use ringway::{Config, Engine};
    ///
    /// let engine = Engine::start_with(Config::from_env()?, 0, 1, |own, all| {
    ///     all.copy_from_slice(own); // What an allgather among one rank comes to.
    ///     Ok::<_, std::convert::Infallible>(())
    /// })?;
    /// assert_eq!(engine.world().size(), 1);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn start_with<E: fmt::Display>(
        config: Config,
        rank: usize,
        size: usize,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> std::result::Result<(), E>,
    ) -> Result<Engine> {
        let allgather =
            Box::new(|own: &[u8], all: &mut [u8]| allgather(own, all).map_err(|error| error.to_string()));
        let (settings, job) = startup::join_with(
            config.resolve().inspect(log::install).map_err(Error::from),
            rank,
            size,
            allgather,
        )?;
        Engine::run(&settings, job)
    }

    /// The number of ranks in the job that [`start`](Self::start) would join. It starts nothing.
    ///
    /// A program that can launch its own ranks learns from it whether a launcher has done so already.
    ///
    /// # Errors
    ///
    /// If a setting is not allowed, or the launcher's variables are incomplete or contradict each other.
    pub fn job_size(config: &Config) -> Result<usize> {
        Ok(startup::job_size(&config.resolve()?)? as usize)
    }

    /// The communicator of all ranks.
    pub fn world(&self) -> Comm {
        self.world.clone()
    }

    /// Pins the calling thread as the setting `compute_cores` says. Starting the engine has done that for its own thread, so
    /// this is for a program that computes on another.
    pub fn pin_calling_thread(&self) -> Result<()> {
        let compute = self.launched.as_ref().and_then(|launched| launched.compute.as_ref());
        compute
            .map_or(Ok(()), ComputeCpus::apply)
            .map_err(|error| Error::system("follow compute_cores", error))
    }

    /// What the engine has done so far.
    pub fn stats(&self) -> Stats {
        self.world.stats()
    }

    /// Leaves the job.
    ///
    /// It withdraws this rank's receives and tells its peers at once. Their unmatched sends to it fail, and so do
    /// their receives that none of its remaining messages fits. It then waits for its own sends for as long as
    /// their peers live. If any send failed whose request was dropped or has not been waited for, or a peer was lost
    /// meanwhile with messages on their way to it, it returns [`Error::Undelivered`].
    ///
    /// A collective that has only sends left counts as those sends. One that still has to receive is withdrawn,
    /// and fails on the ranks that depend on this one. Any that fails with something left to send is reported
    /// as a send is, as one message.
    pub fn close(mut self) -> Result<()> {
        self.shut_down(None)
    }

    /// Like [`close`](Self::close), but once the time is up it fails what is left. Peers that it had not
    /// finished with see this rank as lost, and if it had sent them anything it returns [`Error::Undelivered`].
    pub fn close_timeout(mut self, timeout: Duration) -> Result<()> {
        self.shut_down(Some(timeout))
    }

    /// Leaves the job at once, as a rank that has failed: its requests fail, and its peers see it as lost.
    pub fn abort(self) {
        drop(self);
    }

    pub(super) fn pool(&self) -> Result<&Pool> {
        self.runtime()?;
        Ok(&self.launched.as_ref().ok_or(Error::Closed)?.pool)
    }

    fn run(settings: &Settings, job: Job) -> Result<Engine> {
        let engine = Engine::introduce(launch(settings, job)?, settings.start_timeout)?;
        // Only now, so that none of the engine's threads inherits it.
        engine.pin_calling_thread().map(|()| engine)
    }

    /// An engine whose progress threads the simulator runs.
    #[cfg(test)]
    pub(crate) fn simulated(runtime: std::sync::Arc<Runtime>) -> Engine {
        Engine::introduce(Launched::new(runtime, Pool::new(Default::default())), Duration::MAX)
            .expect("it is not forked")
    }

    fn introduce(launched: Launched, timeout: Duration) -> Result<Engine> {
        let group = launched.runtime.lock().world();
        let world =
            raw::Comm::adopt(raw::Requests::new(launched.runtime.clone()), GroupKey::WORLD, group).into();
        let engine = Engine { world, launched: Some(launched) };
        await_lanes(engine.runtime()?, Some(timeout), Endpoint::is_introduced);
        Ok(engine)
    }

    fn runtime(&self) -> Result<&Runtime> {
        Ok(self.world.raw.requests().runtime()?)
    }

    fn shut_down(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Some(mut launched) = self.launched.take() else { return Ok(()) };
        let Ok(runtime) = self.runtime() else {
            // The threads are the parent's.
            std::mem::forget(launched);
            return Err(Error::Forked);
        };
        if is_in_callback() {
            // A waker or a dropped buffer owned the engine. This thread would wait for itself.
            let mut engine = Engine { world: self.world(), launched: Some(launched) };
            let closing = std::thread::Builder::new().spawn(move || engine.shut_down(timeout));
            return closing.map(drop).map_err(|error| Error::system("start a thread to close on", error));
        }
        let start = runtime.network().now();
        let time_left = || timeout.map(|timeout| timeout.saturating_sub(runtime.network().now() - start));
        runtime.membership().begin_close();
        runtime.lock().close();
        // The lanes end only after the handover, and so need some of the time.
        let patience = runtime.tuning().peer_timeout.unwrap_or(HANDOVER_PATIENCE);
        await_lanes(
            runtime,
            Some(time_left().map_or(patience, |left| patience.min(left / 2))),
            Endpoint::is_finished,
        );
        runtime.lock().give_up_handover();
        await_lanes(runtime, time_left(), Endpoint::is_finished);
        launched.stop();
        shielded(|| tracing::info!(rank = self.world.rank(), "engine closed"));
        let undelivered = runtime.lock().take_undelivered();
        runtime.membership().end(undelivered.is_empty());
        undelivered.into_result(|failure| self.world.raw.requests().error(self.world.raw.group(), failure, 0))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let (Some(_), Ok(runtime)) = (&self.launched, self.runtime()) {
            runtime.membership().begin_abort();
            shielded(|| tracing::warn!(rank = self.world.rank(), "engine ends without a close"));
            runtime.lock().abort();
        }
        // A rank that has failed knows that not everything was delivered.
        let _ = self.shut_down(None);
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("world", &self.world).finish_non_exhaustive()
    }
}

fn await_lanes(runtime: &Runtime, timeout: Option<Duration>, has_reached: fn(&Endpoint) -> bool) {
    runtime.lock().poll(timeout, |core, interest| has_reached(core.watch_lanes(interest)));
}
