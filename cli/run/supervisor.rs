//! The ranks' parent: watches them, passes signals on, and decides when and how the job ends.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::engines::Engines;
use super::history::History;
use super::labels::{Copying, Labeller};
use super::ranks::Starter;
use super::signals::{Delivery, ENDING, Received, SignalQueue, group_of, pending_in};
use super::{Launch, orphans, say};

/// How soon to look again while the launcher has a signal that it has yet to pass on.
const RELAY_PAUSE: Duration = Duration::from_millis(10);

/// Runs the job in this process, a fresh child of `launcher`, and gives its exit code.
pub(super) fn run(launch: &Launch, launcher: Pid, signal_queue: &SignalQueue) -> Result<u8> {
    orphans::adopt()?;
    // The launcher's death wakes us just as a rank's does.
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    let starter = Starter::new(launch, signal_queue.original_mask())?;
    let mut job = Job {
        launch,
        launcher,
        signal_queue,
        group: group_of(launcher),
        engines: Engines::listen(&starter.address()).context("cannot listen for the ranks' reports")?,
        history: History::new(launch.ranks),
        running: HashMap::new(),
        exited: Vec::new(),
        phase: Phase::Running,
        interrupted_by: None,
        first_failure: None,
        has_named_an_absentee: false,
    };
    let mut labeller = launch.label.then(Labeller::default);
    let failure_to_start = job.start(&starter, labeller.as_mut());
    // The ranks stay in the launcher's process group, where the terminal reaches them. We leave it, to
    // survive a SIGKILL for the whole group.
    let _ = process::setsid();
    let copying = labeller.map(Labeller::start).transpose().inspect_err(|_| job.kill());
    job.supervise();
    job.end_orphans();
    let copying = copying.context("cannot label the ranks' output")?;
    let is_output_whole = copying.map_or(Ok(true), |copying| job.finish_output(copying))?;
    Ok(failure_to_start.unwrap_or(job.history.exit_code()).max(u8::from(!is_output_whole)))
}

struct Job<'a> {
    launch: &'a Launch,
    launcher: Pid,
    signal_queue: &'a SignalQueue,
    /// The launcher's process group, in which the ranks start.
    group: libc::pid_t,
    engines: Engines,
    history: History,
    running: HashMap<Pid, usize>,
    /// Reaped, but not yet in the history: a signal that the launcher has not yet relayed may be their cause.
    exited: Vec<(usize, ExitStatus)>,
    phase: Phase,
    /// The first signal by which the user asked for the end.
    interrupted_by: Option<Delivery>,
    /// When a rank was first seen to fail. The ranks that left before it have the grace period to exit.
    first_failure: Option<Instant>,
    has_named_an_absentee: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// Every rank has been asked to end.
    Ending {
        since: Instant,
    },
    Killed,
}

impl Job<'_> {
    /// Gives the code that a shell would, if the program cannot be started.
    fn start(&mut self, starter: &Starter, mut labeller: Option<&mut Labeller>) -> Option<u8> {
        for rank in 0..self.launch.ranks {
            let output = labeller.as_mut().map(|labeller| labeller.add(rank)).transpose();
            let pid = match output.and_then(|output| starter.start(rank, output)) {
                Ok(pid) => pid,
                Err(error) => {
                    say(format_args!("cannot start {:?} as rank {rank}: {error}", self.launch.program));
                    self.kill();
                    return Some(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
                }
            };
            self.running.insert(pid, rank);
            // We are still in the group, and a Ctrl-C typed just now may have missed the rank that was starting.
            if let Some(signal) = self.take_signals() {
                let _ = process::kill_process(pid, signal);
                break;
            }
            if self.phase != Phase::Running || self.is_abandoned() {
                break;
            }
        }
        None
    }

    fn supervise(&mut self) {
        loop {
            self.reap();
            // In this order: a signal stays pending in the launcher until it has been relayed.
            let is_relay_due = !self.exited.is_empty() && !pending_in(self.launcher, ENDING).is_empty();
            self.take_signals();
            // The signal of a rank's exit may have been among those taken.
            if self.reap() {
                continue;
            }
            // Whatever a rank reported, it did so before it exited.
            self.engines.read_into(&mut self.history);
            let mut time_for_suspects = None;
            if !is_relay_due || self.phase == Phase::Killed {
                self.exited.drain(..).for_each(|(rank, status)| self.history.note_exit(rank, status));
                time_for_suspects = self.handle_failures();
                self.handle_absentees();
            }
            if self.running.is_empty() && self.exited.is_empty() {
                return;
            }
            if self.is_abandoned() {
                self.kill();
            } else if self.time_to_kill() == Some(Duration::ZERO) {
                say(format_args!("killing the ranks that have not ended after {:?}", self.launch.grace));
                self.kill();
            }
            let timeouts = [is_relay_due.then_some(RELAY_PAUSE), self.time_to_kill(), time_for_suspects];
            self.signal_queue.wait(Some(self.engines.as_fd()), timeouts.into_iter().flatten().min());
        }
    }

    /// Gives whether any rank had exited.
    fn reap(&mut self) -> bool {
        let before = self.exited.len();
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.exited
                .extend(self.running.remove(&pid).map(|rank| (rank, ExitStatus::from_raw(status.as_raw()))));
        }
        // Of ranks that ended together, one that crashed is likelier the cause than one that gave up.
        self.exited.sort_by_key(|(_, status)| status.signal().is_none());
        self.exited.len() > before
    }

    /// Gives how long ranks that may have failed first still have to exit.
    fn handle_failures(&mut self) -> Option<Duration> {
        if let Some(mut suspects) = self.history.suspects() {
            let since = *self.first_failure.get_or_insert_with(Instant::now);
            let ends_the_job = !self.launch.keep_going && self.phase == Phase::Running;
            if since.elapsed() >= self.launch.grace {
                if let Some(rank) = suspects.first().filter(|_| ends_the_job) {
                    let grace = self.launch.grace;
                    say(format_args!(
                        "rank {rank} left the job first, but has not exited after {grace:?}: a longer --grace \
                         may let it say why"
                    ));
                }
                suspects.clear();
            }
            if ends_the_job {
                self.end_all_but(&suspects);
            }
            if !suspects.is_empty() {
                return Some(self.grace_left(since));
            }
        }
        self.history.announce_failures().iter().for_each(|line| say(format_args!("{line}")));
        None
    }

    fn end_all_but(&mut self, suspects: &[usize]) {
        for (&pid, &rank) in &self.running {
            if !suspects.contains(&rank) && !self.history.was_signalled(rank) {
                self.history.note_signal(rank, Signal::TERM);
                // A stopped rank would not act on the signal.
                let _ = [Signal::TERM, Signal::CONT].map(|signal| process::kill_process(pid, signal));
            }
        }
        if suspects.is_empty() {
            self.phase = Phase::Ending { since: Instant::now() };
        }
    }

    fn handle_absentees(&mut self) {
        if self.phase == Phase::Running
            && self.engines.are_joining()
            && let Some(rank) = self.engines.refuse_hopeless_joins(&self.history)
            && !std::mem::replace(&mut self.has_named_an_absentee, true)
        {
            say(format_args!("rank {rank} exited before it joined the job, so the others cannot start"));
        }
    }

    /// Gives a signal to end the job that has reached this process, and that the launcher has yet to relay.
    fn take_signals(&mut self) -> Option<Signal> {
        let mut ending = None;
        while let Some(received) = self.signal_queue.next() {
            match received {
                Received::Relayed(delivery) => self.pass_on(delivery),
                Received::Typed(signal) => ending = ending.or(ENDING.contains(&signal).then_some(signal)),
                Received::Sent(signal) if signal == Signal::CHILD || self.is_abandoned() => {}
                // Only the launcher can tell whether the ranks have it too.
                Received::Sent(signal) => {
                    let _ = process::kill_process(self.launcher, signal);
                    ending = ending.or(ENDING.contains(&signal).then_some(signal));
                }
            }
        }
        ending
    }

    fn pass_on(&mut self, delivery: Delivery) {
        let Delivery { signal, group_has_it } = delivery;
        let group = self.group;
        let lacks_it = |pid| !group_has_it || group_of(pid) != group;
        if matches!(signal, Signal::TSTP | Signal::STOP | Signal::CONT) {
            // A wrapper passes none of these on to the program.
            return orphans::signal_descendants(signal, lacks_it);
        }
        for &pid in self.running.keys().filter(|&&pid| lacks_it(pid)) {
            let _ = process::kill_process(pid, signal);
        }
        if !ENDING.contains(&signal) {
            return;
        }
        self.interrupted_by.get_or_insert(delivery);
        match self.phase {
            Phase::Running => {
                let dying = self.exited.iter().map(|(rank, _)| rank).filter(|_| group_has_it);
                self.running.values().chain(dying).for_each(|&rank| self.history.note_signal(rank, signal));
                self.phase = Phase::Ending { since: Instant::now() };
                // A stopped rank would not act on the signal.
                self.running.keys().for_each(|&pid| _ = process::kill_process(pid, Signal::CONT));
            }
            // The user has typed Ctrl-C again, and does not want to wait.
            _ if group_has_it && matches!(signal, Signal::INT | Signal::QUIT) => self.kill(),
            _ => {}
        }
    }

    fn kill(&mut self) {
        for (&pid, &rank) in &self.running {
            self.history.note_signal(rank, Signal::KILL);
            let _ = process::kill_process(pid, Signal::KILL);
        }
        self.phase = Phase::Killed;
    }

    fn end_orphans(&self) {
        let grace = if self.phase == Phase::Killed { Duration::ZERO } else { self.launch.grace };
        let group_has_term =
            matches!(self.interrupted_by, Some(Delivery { signal: Signal::TERM, group_has_it: true }));
        orphans::end(&[], grace, |pid| group_has_term && group_of(pid) == self.group);
    }

    /// Waits for the reader to take the last lines, and gives whether it did. Once the user has asked for the
    /// end, the reader has only the grace period.
    fn finish_output(&mut self, copying: Copying) -> Result<bool> {
        copying.close()?;
        let mut asked_at = None;
        while !copying.is_finished() {
            let left =
                self.interrupted_by.map(|_| self.grace_left(*asked_at.get_or_insert_with(Instant::now)));
            if left == Some(Duration::ZERO) || self.is_abandoned() {
                return Ok(false);
            }
            self.signal_queue.wait(Some(copying.as_fd()), left);
            self.take_signals();
        }
        Ok(copying.join())
    }

    fn is_abandoned(&self) -> bool {
        process::getppid() != Some(self.launcher)
    }

    fn time_to_kill(&self) -> Option<Duration> {
        match self.phase {
            Phase::Ending { since } => Some(self.grace_left(since)),
            Phase::Running | Phase::Killed => None,
        }
    }

    fn grace_left(&self, since: Instant) -> Duration {
        self.launch.grace.saturating_sub(since.elapsed())
    }
}
