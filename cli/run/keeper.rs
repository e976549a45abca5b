//! The ranks' parent: watches them, passes signals on, and decides when and how the job ends.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::ranks::Starter;
use super::signals::{Delivery, Inbox};
use super::{Launch, orphans, say};

/// Runs the job in this process, a fresh child of `launcher`, and gives its exit code.
pub(super) fn keep(launch: &Launch, launcher: Pid, inbox: &Inbox) -> Result<u8> {
    orphans::adopt()?;
    // The launcher's death wakes us just as a rank's does.
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    let abandoned = || process::getppid() != Some(launcher);
    let starter = Starter::new(launch, inbox.original_mask())?;

    let mut job = Job { launch, running: HashMap::new(), phase: Phase::Running, exit_code: None };
    for rank in 0..launch.ranks {
        if job.phase != Phase::Running || abandoned() {
            break;
        }
        job.start(&starter, rank);
        // A Ctrl-C typed just now may have missed the rank that was starting.
        if let Some(delivery) = inbox.next(Some(Duration::ZERO)) {
            job.pass_on(Delivery { ranks_have_it: false, ..delivery });
        }
    }
    // The ranks stay in the launcher's process group, where the terminal reaches them. We leave it, to
    // survive a SIGKILL for the whole group.
    let _ = process::setsid();
    loop {
        job.reap();
        if job.running.is_empty() {
            break;
        }
        if abandoned() {
            job.kill();
        } else if job.grace_left() == Some(Duration::ZERO) {
            say(format_args!("killing the ranks that have not ended after {:?}", launch.grace));
            job.kill();
        }
        if let Some(delivery) = inbox.next(job.grace_left()) {
            job.pass_on(delivery);
        }
    }
    orphans::end(&[], if job.phase == Phase::Killed { Duration::ZERO } else { launch.grace });
    Ok(job.exit_code.unwrap_or(0))
}

struct Job<'a> {
    launch: &'a Launch,
    running: HashMap<Pid, usize>,
    phase: Phase,
    /// That of the first failure.
    exit_code: Option<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Ending { signal: Signal, since: Instant },
    Killed,
}

impl Job<'_> {
    fn start(&mut self, starter: &Starter, rank: usize) {
        match starter.start(rank) {
            Ok(pid) => drop(self.running.insert(pid, rank)),
            Err(error) => {
                say(format_args!("cannot start {:?} as rank {rank}: {error}", self.launch.program));
                // The codes that a shell gives.
                self.exit_code = Some(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
                self.kill();
            }
        }
    }

    fn reap(&mut self) {
        let mut failures = Vec::new();
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            failures
                .extend(self.running.remove(&pid).filter(|_| !status.success()).map(|rank| (rank, status)));
        }
        // Of ranks that ended together, one that crashed is likelier the cause than one that gave up.
        failures.sort_by_key(|(_, status)| status.signal().is_none());
        for &(rank, status) in &failures {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            self.exit_code.get_or_insert(code.unwrap_or(1) as u8);
            if !self.is_our_doing(status) {
                say(format_args!("rank {rank} failed ({status})"));
            }
        }
        if !failures.is_empty() && !self.launch.keep_going && self.phase == Phase::Running {
            self.pass_on(Delivery { signal: Signal::TERM, ranks_have_it: false });
        }
    }

    fn is_our_doing(&self, status: ExitStatus) -> bool {
        match self.phase {
            Phase::Running => false,
            Phase::Ending { signal, .. } => status.signal() == Some(signal.as_raw()),
            Phase::Killed => true,
        }
    }

    fn pass_on(&mut self, delivery: Delivery) {
        if !delivery.ranks_have_it {
            self.signal_all(delivery.signal);
        }
        match self.phase {
            Phase::Running if delivery.ends_the_job() => {
                self.phase = Phase::Ending { signal: delivery.signal, since: Instant::now() };
                // A stopped rank would not act on the signal.
                self.signal_all(Signal::CONT);
            }
            // The user has typed Ctrl-C again, and does not want to wait.
            Phase::Ending { .. } if delivery.ranks_have_it => self.kill(),
            _ => {}
        }
    }

    fn kill(&mut self) {
        self.signal_all(Signal::KILL);
        self.phase = Phase::Killed;
    }

    fn signal_all(&self, signal: Signal) {
        for &pid in self.running.keys() {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn grace_left(&self) -> Option<Duration> {
        match self.phase {
            Phase::Ending { since, .. } => Some(self.launch.grace.saturating_sub(since.elapsed())),
            Phase::Running | Phase::Killed => None,
        }
    }
}
