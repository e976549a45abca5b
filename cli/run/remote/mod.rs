//! Ranks on other hosts. An agent on each, which `ssh` has started, does as the supervisor says and reports what happens.

pub(crate) mod agent;
mod cluster;
mod input;
mod keyboard;
mod link;
mod mailbox;
mod printer;
mod wire;

use std::fmt;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use ringway_supervision::Absence;
use rustix::process::{Pid, Signal};

pub(crate) use self::cluster::{Absent, Cluster};
use self::keyboard::Keyboard;
use self::link::{Dialer, Event};
use self::mailbox::Mailbox;
use self::printer::Printer;
use self::wire::{Order, Outbox, Welcome};
use super::guard::Guard;
use super::history::UNREACHABLE;
use super::output::{Copying, Stream};
use super::ranks::{EngineId, News, OrphanPolicy, Ranks};
use super::signals::Delivery;
use super::starter::{Meeting, Program, draw_secret};
use crate::Installation;

/// How long the last messages have to be printed, when the job cannot start.
const FAREWELL: Duration = Duration::from_secs(2);

pub(super) struct RemoteRanks {
    /// In the order of their ranks.
    hosts: Vec<Host>,
    events: Arc<Mailbox<(usize, Event)>>,
    printer: Printer,
    copying: Option<Copying>,
    input_taken: Option<mpsc::Receiver<()>>,
    launcher: Pid,
}

struct Host {
    name: String,
    agent: Outbox,
    /// Empty if it was left out.
    ranks: Range<usize>,
    is_lost: bool,
}

impl RemoteRanks {
    /// Starts an agent on every host, and waits until all are ready. Gives an exit code if the job cannot start.
    pub(super) fn connect(
        mut cluster: Cluster,
        program: Program,
        installation: &Installation,
        guard: &Guard,
    ) -> Result<Result<Self, u8>> {
        let setup = Arc::new(cluster.setup(program)?);
        let (printer, copying) = Printer::start(cluster.hosts.len() + 1, cluster.results.take())?;
        let (events, (input_taken, taken)) = (Mailbox::new()?, mpsc::channel());
        let dialer = Dialer {
            agent: installation.command(["agent"]),
            setup,
            start_timeout: cluster.start_timeout(),
            mask: guard.original_mask(),
            descriptors: crate::raise_descriptor_limit(),
            printer: printer.clone(),
            events: events.clone(),
            input_taken,
        };
        let keyboard = Keyboard::note(guard.launcher());
        let open = |(number, allotment): (usize, &super::Allotment)| {
            Ok(Host {
                name: allotment.host.clone(),
                agent: dialer.open(number, &allotment.host)?,
                ranks: 0..0,
                is_lost: false,
            })
        };
        let hosts = cluster.hosts.iter().enumerate().map(open).collect::<Result<_>>()?;
        let (copying, input_taken) = (Some(copying), Some(taken));
        let mut ranks = Self { hosts, events, printer, copying, input_taken, launcher: guard.launcher() };
        let welcomes = ranks.await_agents(&cluster, guard);
        if !welcomes.as_ref().is_ok_and(|welcomes| welcomes.iter().all(Option::is_some)) {
            keyboard.iter().for_each(Keyboard::restore_echo);
        }
        match welcomes {
            Ok(welcomes) => ranks.deal(&cluster, welcomes).map(|()| Ok(ranks)),
            Err(code) => {
                // The links that are still open end with this process.
                (0..=ranks.hosts.len()).for_each(|_| ranks.printer.leave());
                ranks.copying.inspect(|copying| _ = copying.wait(FAREWELL));
                Ok(Err(code))
            }
        }
    }

    /// Gives `None` for a host that is left out.
    fn await_agents(&self, cluster: &Cluster, guard: &Guard) -> Result<Vec<Option<Welcome>>, u8> {
        let mut answers: Vec<Option<Option<Welcome>>> = self.hosts.iter().map(|_| None).collect();
        while answers.iter().any(Option::is_none) {
            guard.wait([self.events.as_fd()], None);
            if let Some(signal) = guard.take_end() {
                return Err(128 + signal.as_raw() as u8);
            }
            for (number, event) in self.events.take() {
                match event {
                    Event::Ready(welcome) => answers[number] = Some(Some(welcome)),
                    Event::Broken(reason) if cluster.leave_out_after.is_some() => {
                        let line = serde_json::to_string(&Absent { absent: number, reason })
                            .expect("it is plain data");
                        self.printer.write(Stream::Results, (line + "\n").into(), None);
                        answers[number] = Some(None);
                    }
                    Event::Broken(reason) => {
                        self.say(format_args!("cannot start ranks on {}: {reason}", self.hosts[number].name));
                        return Err(UNREACHABLE);
                    }
                    Event::News(_) => {}
                }
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Tells each agent which ranks are its own, and where they meet.
    fn deal(&mut self, cluster: &Cluster, welcomes: Vec<Option<Welcome>>) -> Result<()> {
        let mut size = 0;
        for ((host, allotment), welcome) in self.hosts.iter_mut().zip(&cluster.hosts).zip(&welcomes) {
            host.ranks = size..size + welcome.as_ref().map_or(0, |_| allotment.ranks);
            size = host.ranks.end;
        }
        if size == 0 {
            return Ok(());
        }
        let root = cluster.root(&self.host_of(0).name, &Vec::from_iter(welcomes.into_iter().flatten()));
        let secret = Some(draw_secret()?);
        for Host { agent, ranks, .. } in &self.hosts {
            agent.send(&Order::Meet(Meeting {
                root: root.clone(),
                secret: secret.clone(),
                size,
                ranks: ranks.clone(),
            }));
        }
        Ok(())
    }

    fn host_of(&self, rank: usize) -> &Host {
        &self.hosts[self.hosts.partition_point(|host| host.ranks.end <= rank)]
    }

    fn order_all(&self, order: &Order) {
        self.hosts.iter().for_each(|host| host.agent.send(order));
    }
}

impl Ranks for RemoteRanks {
    const ENDS_ORPHANS_LATER: bool = true;

    fn job_size(&self) -> usize {
        self.hosts.last().map_or(0, |host| host.ranks.end)
    }

    fn own(&self) -> Range<usize> {
        0..self.job_size()
    }

    fn start(&mut self, rank: usize) {
        match self.host_of(rank) {
            Host { is_lost: true, .. } => self.events.post((0, Event::News(News::Lost(rank..rank + 1)))),
            Host { agent, .. } => agent.send(&Order::Start(rank)),
        }
    }

    fn begin(&mut self) -> Result<()> {
        if let Some(taken) = self.input_taken.take().filter(|_| self.job_size() > 0) {
            input::forward(self.host_of(0).agent.clone(), taken, self.launcher)?;
        }
        Ok(())
    }

    fn news(&mut self) -> Vec<News> {
        let news = self.events.take().into_iter().filter_map(|(number, event)| match event {
            Event::News(news) => Some(news),
            Event::Broken(_) => {
                self.hosts[number].is_lost = true;
                Some(News::Lost(self.hosts[number].ranks.clone()))
            }
            Event::Ready(_) => None,
        });
        news.collect()
    }

    fn signal(&mut self, rank: usize, signal: Signal) {
        self.host_of(rank).agent.send(&Order::Signal { rank, signal: signal.as_raw() });
        if signal == Signal::KILL {
            // An agent that is out of reach would not say so, and kills its ranks in any case.
            self.events.post((0, Event::News(News::Exited(rank, ExitStatus::from_raw(signal.as_raw())))));
        }
    }

    fn deliver(&mut self, delivery: Delivery) {
        self.order_all(&Order::Deliver(delivery.pack()));
    }

    fn tell(&mut self, engine: EngineId, absence: Absence) {
        self.host_of(engine.0).agent.send(&Order::Tell(engine, absence));
    }

    fn say(&self, message: fmt::Arguments) {
        self.printer.say(message);
    }

    fn host(&self, rank: usize) -> Option<&str> {
        Some(&self.host_of(rank).name)
    }

    /// The copying ends when every agent has finished.
    fn finish(&mut self, orphans: OrphanPolicy) -> Result<Option<Copying>> {
        self.order_all(&Order::Finish(orphans));
        self.printer.leave();
        Ok(self.copying.take())
    }
}

impl AsFd for RemoteRanks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
