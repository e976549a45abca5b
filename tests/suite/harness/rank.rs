//! A rank's side of a job: taking up its role, and reaching the other ranks without Ringway.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process, ptr};

use ringway::{Config, Engine};
use rustix::process::{DumpableBehavior, Pid, Rlimit};

use super::{Job, Signal, eventually};

pub(super) const FOLDER_VARIABLE: &str = "SUITE_JOB";
pub(super) const RANK_VARIABLE: &str = "SUITE_RANK";

/// Joins the job, with its settings.
pub fn start() -> Engine {
    Engine::start(Config::from_env().expect("valid settings")).expect("the engine starts")
}

/// Whether this run of the job is the one in which all its ranks share memory.
pub fn shares_memory() -> bool {
    env::var("RINGWAY_SHARED_MEMORY").is_ok_and(|mode| mode == "on")
}

/// Tells the ranks of this job that `event` has happened.
pub fn announce(event: &str) {
    fs::write(job_folder().join(format!("event-{event}")), "").expect("the job's folder is writable");
}

/// Blocks until some rank has announced `event`.
#[track_caller]
pub fn wait_for(event: &str) {
    let path = job_folder().join(format!("event-{event}"));
    eventually(&format!("a rank announces \"{event}\""), || path.exists());
}

/// Blocks until `size` ranks, from 0, have come to `event`. Unlike a barrier, it makes no use of the engine.
#[track_caller]
pub fn meet(event: &str, rank: usize, size: usize) {
    announce(&format!("{event}-{rank}"));
    (0..size).for_each(|other| wait_for(&format!("{event}-{other}")));
}

/// The process id of a rank of this job.
pub fn pid_of(rank: usize) -> Pid {
    let path = pid_path(&job_folder(), rank);
    let read = || Pid::from_raw(fs::read_to_string(&path).ok()?.parse().ok()?);
    eventually(&format!("rank {rank} has started"), || read().is_some());
    read().expect("it was there a moment ago")
}

/// Sends a signal to a rank of this job, which may be the caller.
pub fn signal(rank: usize, signal: Signal) {
    if pid_of(rank) == rustix::process::getpid() {
        // Were the signal given to another thread, this one would run on for a while.
        // SAFETY: the call takes no pointers.
        return assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
    }
    rustix::process::kill_process(pid_of(rank), signal).expect("the rank exists");
}

/// Which rank of which job this process was started to be.
pub(super) struct Role {
    pub(super) folder: PathBuf,
    rank: usize,
}

impl Role {
    pub(super) fn of_this_process() -> Option<Self> {
        let folder = env::var_os(FOLDER_VARIABLE)?.into();
        Some(Self { folder, rank: env::var(RANK_VARIABLE).ok()?.parse().ok()? })
    }

    pub(super) fn play(self, job: &Job, body: impl Fn(usize)) -> ! {
        // Until now standard output went nowhere, which keeps the test runner's lines out of the log.
        io::stdout().flush().expect("standard output is open");
        // SAFETY: both descriptors are open, and stay open.
        unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
        for &(resource, value) in &job.limits {
            let limit = Rlimit { current: Some(value), maximum: Some(value) };
            rustix::process::setrlimit(resource, limit).expect("the limit can be set");
        }
        if job.unprivileged && rustix::process::geteuid().is_root() {
            become_user(fs::metadata(&self.folder).expect("the job's folder exists").uid());
        }
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).expect("a valid signal");
        fs::write(pid_path(&self.folder, self.rank), process::id().to_string()).expect("a writable folder");
        let outcome = catch_unwind(AssertUnwindSafe(|| body(self.rank)));
        process::exit(if outcome.is_ok() { 0 } else { 101 })
    }
}

/// Only a rank that reached its closure has this file.
pub(super) fn pid_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.pid"))
}

pub(super) fn log_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.log"))
}

pub(super) fn read_log(folder: &Path, rank: usize) -> String {
    String::from_utf8_lossy(&fs::read(log_path(folder, rank)).unwrap_or_default()).into_owned()
}

fn job_folder() -> PathBuf {
    Role::of_this_process().expect("only a rank may call this").folder
}

/// This happens after `exec`, because the test binary may lie where only root can reach it.
fn become_user(id: u32) {
    // SAFETY: an empty list of groups needs no array, and the other calls take no pointers.
    let failed = unsafe { libc::setgroups(0, ptr::null()) | libc::setgid(id) | libc::setuid(id) } != 0;
    assert!(!failed, "cannot become user {id}: {}", io::Error::last_os_error());
    // A change of user hides /proc/self from the process, which a real user's process can read.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).expect("a valid behaviour");
}
