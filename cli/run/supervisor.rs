//! Watches the ranks, passes signals on, and decides when and how the job ends.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{self, Signal};

use super::Policy;
use super::guard::Guard;
use super::history::History;
use super::joins::Joins;
use super::output::Copying;
use super::ranks::{News, OrphanPolicy, Ranks};
use super::signals::{Delivery, ENDING, Received, pending_in};

/// How soon to look again while the launcher has a signal that it has yet to pass on.
const RELAY_PAUSE: Duration = Duration::from_millis(10);

/// What another host gets beyond its grace period, to say that it has finished.
const FOR_THE_NETWORK: Duration = Duration::from_secs(1);

/// Runs the job to its end, and gives its exit code.
pub(super) fn run(ranks: impl Ranks, policy: Policy, guard: &Guard) -> Result<u8> {
    let mut job = Job {
        policy,
        guard,
        joins: Joins::default(),
        history: History::new(ranks.job_size()),
        ranks,
        running: BTreeSet::new(),
        exited: Vec::new(),
        phase: Phase::Running,
        interrupted_by: None,
        first_failure: None,
        failure_to_start: None,
        has_named_an_absentee: false,
    };
    job.start();
    // The ranks stay in the launcher's process group, where the terminal reaches them. We leave it, to
    // survive a SIGKILL for the whole group.
    let _ = process::setsid();
    let begun = job.ranks.begin().inspect_err(|_| job.kill());
    job.supervise();
    let copying = job.ranks.finish(job.orphan_policy())?;
    begun?;
    let is_output_whole = copying.is_none_or(|copying| job.finish_output(copying));
    Ok(job.failure_to_start.unwrap_or(job.history.exit_code()).max(u8::from(!is_output_whole)))
}

struct Job<'a, R> {
    policy: Policy,
    guard: &'a Guard,
    ranks: R,
    joins: Joins,
    history: History,
    running: BTreeSet<usize>,
    /// Not yet in the history: a signal that the launcher has not yet relayed may be their cause.
    exited: Vec<(usize, ExitStatus)>,
    phase: Phase,
    /// The first signal by which the user asked for the end.
    interrupted_by: Option<Delivery>,
    /// When a rank was first seen to fail. The ranks that left before it have the grace period to exit.
    first_failure: Option<Instant>,
    failure_to_start: Option<u8>,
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

impl<R: Ranks> Job<'_, R> {
    fn start(&mut self) {
        for rank in self.ranks.own() {
            self.ranks.start(rank);
            self.running.insert(rank);
            // We are still in the group, and a Ctrl-C typed just now may have missed the rank that was starting.
            if let Some(signal) = self.take_signals() {
                self.ranks.signal(rank, signal);
                break;
            }
            self.take_news();
            if self.phase != Phase::Running || self.guard.is_abandoned() {
                break;
            }
        }
    }

    fn supervise(&mut self) {
        loop {
            self.take_news();
            // In this order: a signal stays pending in the launcher until it has been relayed.
            let is_relay_due =
                !self.exited.is_empty() && !pending_in(self.guard.launcher(), ENDING).is_empty();
            self.take_signals();
            // The signal of a rank's exit may have been among those taken.
            if self.take_news() {
                continue;
            }
            let mut time_for_suspects = None;
            if !is_relay_due || self.phase == Phase::Killed {
                self.exited.drain(..).for_each(|(rank, status)| self.history.note_exit(rank, status));
                time_for_suspects = self.handle_failures();
                self.handle_absentees();
            }
            if self.running.is_empty() && self.exited.is_empty() {
                return;
            }
            let is_leaderless = self.running.len() == 1 || !self.running.contains(&0);
            if self.policy.ends_with_leader && is_leaderless && self.phase == Phase::Running {
                self.phase = Phase::Ending { since: Instant::now() };
            }
            if self.guard.is_abandoned() {
                self.kill();
            } else if self.time_to_kill() == Some(Duration::ZERO) {
                self.ranks
                    .say(format_args!("killing the ranks that have not ended after {:?}", self.policy.grace));
                self.kill();
            }
            let timeouts = [is_relay_due.then_some(RELAY_PAUSE), self.time_to_kill(), time_for_suspects];
            self.guard.wait([self.ranks.as_fd()], timeouts.into_iter().flatten().min());
        }
    }

    /// Gives whether any rank had exited.
    fn take_news(&mut self) -> bool {
        let before = self.exited.len();
        for news in self.ranks.news() {
            match news {
                News::CannotStart { rank, message, code } => {
                    self.running.remove(&rank);
                    if self.failure_to_start.is_none() {
                        self.failure_to_start = Some(code);
                        self.ranks.say(format_args!("{message}{}", self.whereabouts(rank)));
                        self.kill();
                    }
                }
                News::Reported(engine, report) => self.joins.handle_report(engine, report, &mut self.history),
                News::Disconnected(engine) => self.joins.handle_disconnect(engine, &mut self.history),
                News::Deaf => self.joins.note_deafness(),
                News::Exited(rank, status) => self.exited.extend(self.running.take(&rank).zip(Some(status))),
                News::Lost(ranks) => {
                    ranks
                        .filter(|rank| self.running.remove(rank))
                        .for_each(|rank| self.history.note_lost(rank));
                }
            }
        }
        // Of ranks that ended together, one that crashed is likelier the cause than one that gave up.
        self.exited.sort_by_key(|(_, status)| status.signal().is_none());
        self.exited.len() > before
    }

    /// Gives how long ranks that may have failed first still have to exit.
    fn handle_failures(&mut self) -> Option<Duration> {
        if let Some(mut suspects) = self.history.suspects() {
            // Nothing will be heard of another node's ranks.
            suspects.retain(|rank| self.running.contains(rank));
            let since = *self.first_failure.get_or_insert_with(Instant::now);
            let ends_the_job = !self.policy.keep_going && self.phase == Phase::Running;
            if since.elapsed() >= self.policy.grace {
                if let Some(rank) = suspects.first().filter(|_| ends_the_job) {
                    let grace = self.policy.grace;
                    self.ranks.say(format_args!(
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
        for (rank, line) in self.history.announce_failures() {
            self.ranks.say(format_args!("{line}{}", self.whereabouts(rank)));
        }
        None
    }

    fn end_all_but(&mut self, suspects: &[usize]) {
        for &rank in &self.running {
            if !suspects.contains(&rank) && !self.history.was_signalled(rank) {
                self.history.note_signal(rank, Signal::TERM);
                // A stopped rank would not act on the signal.
                [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| self.ranks.signal(rank, signal));
            }
        }
        if suspects.is_empty() {
            self.phase = Phase::Ending { since: Instant::now() };
        }
    }

    fn handle_absentees(&mut self) {
        if self.phase != Phase::Running {
            return;
        }
        for (engine, absence) in self.joins.hopeless(&self.history) {
            if !std::mem::replace(&mut self.has_named_an_absentee, true) {
                let (rank, place) = (absence.rank, self.whereabouts(absence.rank));
                self.ranks.say(format_args!(
                    "rank {rank} exited before it joined the job, so the others cannot start{place}"
                ));
            }
            self.ranks.tell(engine, absence);
        }
    }

    /// Gives a signal to end the job that has reached this process, and that the launcher has yet to relay.
    fn take_signals(&mut self) -> Option<Signal> {
        let mut ending = None;
        while let Some(received) = self.guard.next() {
            match received {
                Received::Relayed(delivery) => self.pass_on(delivery),
                Received::Typed(signal) => ending = ending.or(ENDING.contains(&signal).then_some(signal)),
                Received::Sent(signal) if signal == Signal::CHILD || self.guard.is_abandoned() => {}
                // Only the launcher can tell whether the ranks have it too.
                Received::Sent(signal) => {
                    let _ = process::kill_process(self.guard.launcher(), signal);
                    ending = ending.or(ENDING.contains(&signal).then_some(signal));
                }
            }
        }
        ending
    }

    fn pass_on(&mut self, delivery: Delivery) {
        let Delivery { signal, group_has_it } = delivery;
        self.ranks.deliver(delivery);
        if !ENDING.contains(&signal) {
            return;
        }
        self.interrupted_by.get_or_insert(delivery);
        match self.phase {
            Phase::Running => {
                let dying = self.exited.iter().map(|(rank, _)| rank).filter(|_| group_has_it);
                self.running.iter().chain(dying).for_each(|&rank| self.history.note_signal(rank, signal));
                self.phase = Phase::Ending { since: Instant::now() };
                // A stopped rank would not act on the signal.
                self.running.iter().for_each(|&rank| self.ranks.signal(rank, Signal::CONT));
            }
            // The user has typed Ctrl-C again, and does not want to wait.
            _ if group_has_it && matches!(signal, Signal::INT | Signal::QUIT) => self.kill(),
            _ => {}
        }
    }

    fn kill(&mut self) {
        for &rank in &self.running {
            self.history.note_signal(rank, Signal::KILL);
            self.ranks.signal(rank, Signal::KILL);
        }
        self.phase = Phase::Killed;
    }

    fn orphan_policy(&self) -> OrphanPolicy {
        OrphanPolicy {
            grace: if self.phase == Phase::Killed { Duration::ZERO } else { self.policy.grace },
            group_has_term: matches!(
                self.interrupted_by,
                Some(Delivery { signal: Signal::TERM, group_has_it: true })
            ),
        }
    }

    /// Waits for the reader to take the last lines, and gives whether it did. Once the user has asked for the
    /// end, the reader has only the grace period.
    fn finish_output(&mut self, copying: Copying) -> bool {
        let for_orphans = R::ENDS_ORPHANS_LATER.then(|| self.orphan_policy().grace + FOR_THE_NETWORK);
        let (patience, mut asked_at) = (self.policy.grace + for_orphans.unwrap_or_default(), None);
        while !copying.is_finished() {
            let left = self
                .interrupted_by
                .map(|_| patience.saturating_sub(asked_at.get_or_insert_with(Instant::now).elapsed()));
            if left == Some(Duration::ZERO) || self.guard.is_abandoned() {
                return false;
            }
            self.guard.wait([copying.as_fd()], left);
            self.take_signals();
        }
        copying.join()
    }

    /// The end of a line about a rank.
    fn whereabouts(&self, rank: usize) -> String {
        self.ranks.host(rank).map_or(String::new(), |host| format!(" (on {host})"))
    }

    fn time_to_kill(&self) -> Option<Duration> {
        match self.phase {
            Phase::Ending { since } => Some(self.grace_left(since)),
            Phase::Running | Phase::Killed => None,
        }
    }

    fn grace_left(&self, since: Instant) -> Duration {
        self.policy.grace.saturating_sub(since.elapsed())
    }
}
