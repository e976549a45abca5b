//! The ranks that are this process's children.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result};
use ringway_supervision::Absence;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::engines::Engines;
use super::guard::Guard;
use super::output::{Copying, Labelling};
use super::pipes::Pipes;
use super::ranks::{EngineId, News, OrphanPolicy, Ranks};
use super::signals::{Delivery, group_of};
use super::starter::Starter;
use super::{orphans, say};

pub(super) struct LocalRanks {
    starter: Starter,
    engines: Engines,
    /// The launcher's process group, in which the ranks start.
    group: libc::pid_t,
    running: HashMap<Pid, usize>,
    failures: Vec<News>,
    output: Output,
}

enum Output {
    /// The ranks share our standard output and error.
    Direct,
    Piped(Pipes),
    Labelling(Labelling),
}

impl LocalRanks {
    pub(super) fn new(starter: Starter, guard: &Guard) -> Result<Self> {
        orphans::adopt()?;
        let engines =
            Engines::listen(&starter.address(), starter.meeting().ranks.start).map_err(|error| {
                let twice = if error.kind() == ErrorKind::AddrInUse {
                    "; these ranks may have been started already"
                } else {
                    ""
                };
                anyhow::anyhow!("cannot listen for the ranks' reports: {error}{twice}")
            })?;
        Ok(Self {
            output: if starter.program().label { Output::Piped(Pipes::default()) } else { Output::Direct },
            engines,
            starter,
            group: group_of(guard.launcher()),
            running: HashMap::new(),
            failures: Vec::new(),
        })
    }

    /// Without an `output`, the rank shares our standard output and error.
    pub(super) fn spawn(&mut self, rank: usize, streams: io::Result<(Stdio, Option<[OwnedFd; 2]>)>) {
        match streams.and_then(|(input, output)| self.starter.start(rank, input, output)) {
            Ok(pid) => _ = self.running.insert(pid, rank),
            Err(error) => self.failures.push(News::CannotStart {
                rank,
                message: format!(
                    "cannot start {:?} as rank {rank}: {error}",
                    self.starter.program().command[0]
                ),
                code: if error.kind() == ErrorKind::NotFound { 127 } else { 126 },
            }),
        }
    }

    /// Does to the ranks' process group what a terminal would, but spares this process and the launcher.
    pub(super) fn signal_group(&self, signal: Signal) {
        orphans::signal_descendants(signal, |pid| group_of(pid) == self.group);
    }

    pub(super) fn end_orphans(&self, OrphanPolicy { grace, group_has_term }: OrphanPolicy) {
        orphans::end(&[], grace, |pid| group_has_term && group_of(pid) == self.group);
    }
}

impl Ranks for LocalRanks {
    fn job_size(&self) -> usize {
        self.starter.meeting().size
    }

    fn own(&self) -> Range<usize> {
        self.starter.meeting().ranks.clone()
    }

    fn start(&mut self, rank: usize) {
        let output = match &mut self.output {
            Output::Piped(pipes) => pipes.add_rank(rank, true, None).map(Some),
            _ => Ok(None),
        };
        self.spawn(
            rank,
            output.map(|output| (if rank == 0 { Stdio::inherit() } else { Stdio::null() }, output)),
        );
    }

    fn begin(&mut self) -> Result<()> {
        if let Output::Piped(pipes) = std::mem::replace(&mut self.output, Output::Direct) {
            self.output =
                Output::Labelling(Labelling::start(pipes).context("cannot label the ranks' output")?);
        }
        Ok(())
    }

    fn news(&mut self) -> Vec<News> {
        let mut exits = Vec::new();
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            exits.extend(
                self.running
                    .remove(&pid)
                    .map(|rank| News::Exited(rank, ExitStatus::from_raw(status.as_raw()))),
            );
        }
        // Whatever a rank reported, it did so before it exited.
        self.failures.drain(..).chain(self.engines.read()).chain(exits).collect()
    }

    fn signal(&mut self, rank: usize, signal: Signal) {
        for (&pid, _) in self.running.iter().filter(|&(_, &running)| running == rank) {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn deliver(&mut self, Delivery { signal, group_has_it }: Delivery) {
        let lacks_it = |pid| !group_has_it || group_of(pid) != self.group;
        if matches!(signal, Signal::TSTP | Signal::STOP | Signal::CONT) {
            // A wrapper passes none of these on to the program.
            return orphans::signal_descendants(signal, lacks_it);
        }
        for &pid in self.running.keys().filter(|&&pid| lacks_it(pid)) {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn tell(&mut self, engine: EngineId, absence: Absence) {
        self.engines.tell(engine, &absence);
    }

    fn say(&self, message: fmt::Arguments) {
        say(message);
    }

    fn finish(&mut self, orphans: OrphanPolicy) -> Result<Option<Copying>> {
        self.end_orphans(orphans);
        match std::mem::replace(&mut self.output, Output::Direct) {
            Output::Labelling(labelling) => Ok(Some(labelling.close()?)),
            _ => Ok(None),
        }
    }
}

impl AsFd for LocalRanks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engines.as_fd()
    }
}
