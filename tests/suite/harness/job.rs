//! Describes a job, and decides whether this process supervises it or is one of its ranks.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringway::Comm;

use super::rank::{self, Role};
use super::{PATIENCE, Resource, in_namespace, scratch, skip, supervisor, test_name};

/// A job to run: on each backend and each kind of lane, unless the settings `backend` and `shared_memory` are given.
#[derive(Clone)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pub(super) size: usize,
    pub(super) variables: Vec<(String, String)>,
    pub(super) deadline: Duration,
    pub(super) fates: Vec<Fate>,
    pub(super) unprivileged: bool,
    pub(super) limits: Vec<(Resource, u64)>,
    /// Every third rank has `shared_memory = off`.
    pub(super) is_mixed: bool,
    link: Option<String>,
}

/// How a rank must end.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Succeeds,
    Killed,
    Abandoned,
}

impl Job {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            variables: Vec::new(),
            deadline: PATIENCE,
            fates: vec![Fate::Succeeds; size],
            unprivileged: false,
            limits: Vec::new(),
            is_mixed: false,
            link: None,
        }
    }

    /// Gives every rank a setting, through its `RINGWAY_` variable.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((format!("RINGWAY_{}", name.to_uppercase()), value.to_string()));
        self
    }

    /// For a test of the network.
    pub fn over_tcp(self) -> Self {
        self.set("shared_memory", "off")
    }

    /// Replaces [`PATIENCE`] as the time after which the ranks are killed and the test fails.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// This rank must die of SIGKILL: see [`signal`](super::signal).
    pub fn expect_killed(mut self, rank: usize) -> Self {
        self.fates[rank] = Fate::Killed;
        self
    }

    /// This rank stops or blocks for good. It is killed once the others have finished.
    pub fn expect_stopped(mut self, rank: usize) -> Self {
        self.fates[rank] = Fate::Abandoned;
        self
    }

    /// Runs in a fresh network namespace. `options` are those of `benches/on-link`: none for plain
    /// loopback, or for instance `"--rate 1gbit --loss 5"`. The ranks use TCP.
    pub fn on_link(mut self, options: &str) -> Self {
        self.link = Some(options.to_owned());
        self.over_tcp()
    }

    /// Runs without root's privileges, as a user whose locked memory no other job shares.
    pub fn unprivileged(mut self) -> Self {
        self.unprivileged = true;
        self
    }

    /// Sets a resource limit, soft and hard, in every rank.
    pub fn limit(mut self, resource: Resource, value: u64) -> Self {
        self.limits.push((resource, value));
        self
    }

    /// Calls `body` in each rank's process, between starting the engine and closing it, which must succeed.
    /// Gives what each rank printed.
    pub fn run(&self, body: impl Fn(&Comm)) -> Vec<String> {
        self.run_processes(|_| {
            let engine = super::start();
            body(&engine.world());
            engine.close().expect("the engine closes");
        })
    }

    /// Calls `body` in each rank's process, with the rank's number. Gives what each rank printed.
    pub fn run_processes(&self, body: impl Fn(usize)) -> Vec<String> {
        let mut printed = vec![String::new(); self.size];
        for job in self.variants() {
            let folder = next_folder();
            match Role::of_this_process() {
                Some(role) if role.folder == folder => role.play(&job, &body),
                // An earlier job of the same test. It is over, and its logs are there.
                Some(_) => {}
                None => job.supervise(&folder),
            }
            for (rank, text) in printed.iter_mut().enumerate() {
                text.push_str(&rank::read_log(&folder, rank));
            }
        }
        printed
    }

    pub(super) fn setting(&self, name: &str) -> Option<&str> {
        let wanted = format!("RINGWAY_{}", name.to_uppercase());
        self.variables.iter().rfind(|(name, _)| *name == wanted).map(|(_, value)| value.as_str())
    }

    fn variants(&self) -> Vec<Self> {
        let backends = self.setting("backend").map_or(vec!["uring", "epoll"], |backend| vec![backend]);
        let on_backends = backends.into_iter().map(|backend| self.clone().set("backend", backend));
        if self.size == 1 || self.setting("shared_memory").is_some() {
            return on_backends.collect();
        }
        let shared = on_backends.clone().enumerate().map(|(index, job)| match index {
            1 if self.size > 2 => Job { is_mixed: true, ..job.set("shared_memory", "auto") },
            _ => job.set("shared_memory", "on"),
        });
        on_backends.map(Job::over_tcp).chain(shared).collect()
    }

    fn supervise(&self, folder: &Path) {
        if self.setting("backend") == Some("uring")
            && let Err(error) = io_uring::IoUring::new(2)
        {
            return skip(&format!("io_uring is refused here: {error}"));
        }
        fs::create_dir(folder).expect("a folder for the job");
        let test = test_name();
        let supervise = || supervisor::run(self, &test, folder);
        match &self.link {
            Some(options) => in_namespace(options, supervise),
            None => supervise(),
        }
    }
}

/// Jobs are numbered within their test, which is how a rank recognises its own.
fn next_folder() -> PathBuf {
    thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
    scratch().join(format!("job-{}", JOBS.replace(JOBS.get() + 1)))
}
