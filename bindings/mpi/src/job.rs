//! The life of this rank: joining the job, leaving it, and ending it after an error.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use ringway::{Config, Engine, Origin, raw};

use crate::abi::{THREAD_FUNNELED, THREAD_MULTIPLE, THREAD_SERIALIZED, THREAD_SINGLE};
use crate::arguments::{Out, Unused};
use crate::attributes::Cached;
use crate::comm::Comm;
use crate::errors::Result;
use crate::lock;
use crate::requests::orphans;
use crate::watchdog::Watchdog;

/// Programs written for MPI count on more small sends being buffered than the engine's own default holds. One sender gets
/// a little over half of it.
const MEMORY_BUDGET_BYTES: u64 = 48 << 20;

/// How long a rank that fails because another has gone leaves it to the launcher to report that one.
const WAIT_FOR_THE_CAUSE: Duration = Duration::from_secs(1);

static JOB: OnceLock<Job> = OnceLock::new();
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

pub(crate) struct Job {
    world: Arc<Comm>,
    alone: Arc<Comm>,
    /// The parent of the communicators that are made from groups alone.
    root: raw::Comm,
    /// Taken by `MPI_Finalize`.
    engine: Mutex<Option<(Watchdog, Engine)>>,
    main_thread: ThreadId,
    thread_level: i32,
}

impl Job {
    /// The job, between `MPI_Init` and `MPI_Finalize`.
    #[inline(always)]
    pub(crate) fn get() -> Result<&'static Job> {
        ensure!(!IS_FINALIZED.load(Ordering::Relaxed), ERR_OTHER, "it is called after MPI_Finalize");
        JOB.get().ok_or_else(|| error!(ERR_OTHER, "it is called before MPI_Init"))
    }

    #[inline(always)]
    pub(crate) fn world(&self) -> &Arc<Comm> {
        &self.world
    }

    pub(crate) fn alone(&self) -> &Arc<Comm> {
        &self.alone
    }

    pub(crate) fn root(&self) -> &raw::Comm {
        &self.root
    }

    #[inline(always)]
    pub(crate) fn requests(&self) -> &raw::Requests {
        self.root.requests()
    }

    pub(crate) fn thread_level(&self) -> i32 {
        self.thread_level
    }

    fn start(thread_level: i32) -> Result<Job> {
        let mut config = Config::from_env().map_err(ringway::Error::from)?;
        if config
            .settings()
            .iter()
            .any(|setting| setting.name == "memory_budget" && setting.origin == Origin::Default)
        {
            config = config.memory_budget(MEMORY_BUDGET_BYTES);
        }
        let engine = Engine::start(config)?;
        let all = engine.world().as_raw().clone();
        let (root, alone) = (all.dup()?, all.subgroup(&[all.rank()], 0)?);
        let [world, alone] = Comm::predefined_pair(all, alone)?;
        let engine = Mutex::new(Some((Watchdog::start(engine.world(), world.clone())?, engine)));
        Ok(Job { world, alone, root, engine, main_thread: thread::current().id(), thread_level })
    }
}

pub(crate) fn init(_: Unused, _: Unused) -> Result<()> {
    begin(THREAD_SINGLE)
}

/// The library is the same at every level.
pub(crate) fn init_thread(_: Unused, _: Unused, required: i32, provided: Out<i32>) -> Result<()> {
    let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE];
    let level = levels.into_iter().find(|&level| level >= required).unwrap_or(THREAD_MULTIPLE);
    begin(level).map(|()| provided.set(level))
}

fn begin(thread_level: i32) -> Result<()> {
    ensure!(!HAS_BEGUN.swap(true, Ordering::Relaxed), ERR_OTHER, "MPI has been initialised before");
    #[cfg(mpich)]
    crate::abi::prepare_wrappers();
    let _ = JOB.set(Job::start(thread_level)?);
    Ok(())
}

pub(crate) fn initialized(flag: Out<i32>) -> Result<()> {
    flag.set(JOB.get().is_some().into());
    Ok(())
}

pub(crate) fn finalize() -> Result<()> {
    let job = Job::get()?;
    job.alone.delete_attributes()?;
    job.world.delete_attributes()?;
    // No rank closes while another may still wait for it, probe it, or cancel a send to it.
    orphans::settle(&job.root.clone().into())?;
    IS_FINALIZED.store(true, Ordering::Relaxed);
    let Some((watchdog, engine)) = lock(&job.engine).take() else { return Ok(()) };
    drop(watchdog);
    match engine.close() {
        // The program has left sends that nothing receives, which other libraries pass over too.
        Err(error @ ringway::Error::Undelivered { .. }) => say(&format!("MPI_Finalize: {error}")),
        result => result?,
    }
    Ok(())
}

pub(crate) fn finalized(flag: Out<i32>) -> Result<()> {
    flag.set(IS_FINALIZED.load(Ordering::Relaxed).into());
    Ok(())
}

pub(crate) fn query_thread(provided: Out<i32>) -> Result<()> {
    Job::get().map(|job| provided.set(job.thread_level))
}

pub(crate) fn is_thread_main(flag: Out<i32>) -> Result<()> {
    Job::get().map(|job| flag.set((job.main_thread == thread::current().id()).into()))
}

pub(crate) fn abort(_: Unused, code: i32) -> Result<()> {
    say(&format!("MPI_Abort was called with code {code}"));
    // A launcher would take 0 for success, and let the other ranks go on.
    end((code as u8).max(1))
}

/// Ends the job after an error. If that `is_consequence` of another rank's end, the job ends with that rank's status.
pub(crate) fn fail(message: &str, is_consequence: bool) -> ! {
    if is_consequence {
        flush_streams();
        thread::sleep(WAIT_FOR_THE_CAUSE);
    }
    say(message);
    end(1)
}

/// Writes a line to standard error in one piece, after what the application has written so far.
pub(crate) fn say(message: &str) {
    flush_streams();
    let rank = JOB.get().map_or(String::new(), |job| format!("rank {}: ", job.root.rank()));
    let _ = io::stderr().write_all(format!("ringway: {rank}{message}\n").as_bytes());
}

fn flush_streams() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: the C library keeps the stream. Flushing every stream would wait for a thread that reads from one.
    unsafe { libc::fflush(stdout) };
}

fn end(status: u8) -> ! {
    JOB.get().inspect(|job| job.requests().abort_job(status));
    // SAFETY: always sound. The application's exit handlers might call MPI, and wait for ranks that are gone.
    unsafe { libc::_exit(status.into()) }
}
