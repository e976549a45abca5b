//! `ringway agent`: one host's part of a job that was started through ssh. It decides nothing, except that it kills its ranks
//! when it has lost the supervisor.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Stdio;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{self, Signal};

use super::mailbox::Mailbox;
use super::wire::{self, GREETING, Inbox, Order, Outbox, Reply, Setup, VERSION, Welcome};
use crate::Installation;
use crate::run::guard::{self, Guard};
use crate::run::local::LocalRanks;
use crate::run::output::{Stream, duplicate, write_all};
use crate::run::pipes::{Pipes, Sink, Source};
use crate::run::ranks::{News, OrphanPolicy, Ranks};
use crate::run::signals::{self, Delivery};
use crate::run::starter::{Meeting, Reservation, Starter};

/// How much output may be on its way.
const WINDOW_BYTES: usize = 1 << 20;

/// The supervisor sends the setup before it has heard from us.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

/// How many ports from the lowest of the setting `ports` are tried for the rendezvous.
const PORT_CHOICES: u16 = 4;

/// `None` says that the supervisor is gone.
type Orders = Mailbox<Option<Order>>;

struct Agent<'a> {
    setup: Setup,
    installation: &'a Installation,
    guard: &'a Guard,
    /// Present once the supervisor has said which are ours.
    ranks: Option<LocalRanks>,
    reservation: Option<Reservation>,
    pipes: Pipes,
    uplink: Uplink,
    input: Option<mpsc::Sender<Vec<u8>>>,
    /// The ranks open it through `/proc`.
    results: Option<OwnedFd>,
}

/// The way to the supervisor.
struct Uplink {
    outbox: Outbox,
    unacknowledged_bytes: usize,
    closed: Vec<Stream>,
}

pub(crate) fn main(installation: &Installation) -> Result<u8> {
    // ssh was started with signals held off and in the terminal's group, and a stand-in for it passes both on.
    signals::set_shielded(false);
    let _ = process::setsid();
    let output = duplicate(io::stdout())?;
    write_all(&output, format!("\n{GREETING}{VERSION}\n").as_bytes())?;
    let mut inbox = Inbox { file: duplicate(io::stdin())?, patience: Some(SETUP_TIMEOUT) };
    let setup: Setup =
        wire::receive(&mut inbox).context("this command is for `ringway run --hosts` to start")?;
    inbox.patience = setup.patience;
    for (name, value) in &setup.variables {
        // SAFETY: the process has no other threads (see `crate::main`).
        unsafe { env::set_var(name, value) };
    }
    guard::run(|guard| {
        let (orders, outbox) = (listen(inbox)?, Outbox::open(output)?);
        let uplink = Uplink { outbox: outbox.clone(), unacknowledged_bytes: 0, closed: Vec::new() };
        let (ranks, reservation, pipes, input, results) = Default::default();
        let mut agent =
            Agent { setup, installation, guard, ranks, reservation, pipes, uplink, input, results };
        let outcome = agent.prepare().and_then(|()| agent.serve(&orders));
        let at_once = OrphanPolicy { grace: Duration::ZERO, group_has_term: false };
        agent.ranks.inspect(|ranks| ranks.end_orphans(at_once));
        match outcome {
            Ok(false) => return Ok(1),
            Ok(true) => outbox.send(&Reply::Finished),
            Err(error) => outbox.send(&Reply::Failed(format!("{error:#}"))),
        }
        // The supervisor hangs up when it has read that.
        while !orders.take().iter().any(Option::is_none) && guard.take_ending().is_none() {
            guard.wait([orders.as_fd()], None);
        }
        Ok(0)
    })
}

fn listen(mut inbox: Inbox) -> io::Result<Arc<Orders>> {
    let orders = Orders::new()?;
    let mailbox = orders.clone();
    thread::Builder::new().spawn(move || {
        while let Ok(order) = wire::receive(&mut inbox) {
            mailbox.post(Some(order));
        }
        mailbox.post(None);
    })?;
    Ok(orders)
}

impl Agent<'_> {
    fn prepare(&mut self) -> Result<()> {
        let Setup { directory, port, .. } = &self.setup;
        if let Err(error) = env::set_current_dir(directory)
            && !self.setup.is_own_command
        {
            bail!("it cannot enter the working directory {directory:?}: {error}");
        }
        let reserve = |port| Reservation::new(Ipv4Addr::UNSPECIFIED, port);
        let reservation = (*port..port.saturating_add(PORT_CHOICES)).find_map(|port| reserve(port).ok());
        let connection = env::var("SSH_CONNECTION").unwrap_or_default();
        let address =
            |field| connection.split(' ').nth(field)?.parse().ok().filter(|ip: &IpAddr| !ip.is_loopback());
        // Only the first host needs a port, and there rank 0 will say that it is taken.
        let port = reservation.as_ref().map_or(*port, Reservation::port);
        self.uplink.outbox.send(&Reply::Ready(Welcome {
            port,
            own_address: address(2),
            callers_address: address(0),
        }));
        self.reservation = reservation;
        Ok(())
    }

    /// Gives whether the supervisor is still there.
    fn serve(&mut self, orders: &Orders) -> Result<bool> {
        loop {
            if let Some(signal) = self.guard.take_end() {
                bail!("its agent was ended by signal {}", signal.as_raw());
            }
            let mut taken = orders.take().into_iter();
            while let Some(order) = taken.next() {
                let Some(order) = order else { return Ok(false) };
                let outcome = self.obey(order);
                if !matches!(outcome, Ok(true)) {
                    taken.for_each(|order| orders.post(order));
                    return outcome.map(|_| true);
                }
            }
            for news in self.ranks.iter_mut().flat_map(Ranks::news) {
                if let News::Exited(rank, _) = news {
                    // Its last words must come before what the supervisor has to say of it.
                    self.pipes.copy(Some(rank), &mut self.uplink);
                }
                self.uplink.outbox.send(&Reply::News(news));
            }
            if self.uplink.has_room() {
                self.pipes.copy(None, &mut self.uplink);
            }
            let pipes = self.pipes.descriptors().filter(|_| self.uplink.has_room());
            self.guard.wait(pipes.chain(self.ranks.as_ref().map(AsFd::as_fd)).chain([orders.as_fd()]), None);
        }
    }

    /// Gives whether there is more to do.
    fn obey(&mut self, order: Order) -> Result<bool> {
        match (order, &mut self.ranks) {
            (Order::Meet(meeting), _) => self.meet(meeting)?,
            (Order::Start(rank), Some(_)) => self.start(rank),
            (Order::Signal { rank, signal }, Some(ranks)) => {
                Signal::from_named_raw(signal).into_iter().for_each(|signal| ranks.signal(rank, signal));
            }
            (Order::Deliver(packed), Some(ranks)) => {
                let mut delivery = Delivery::unpack(packed).context("it was sent an unknown signal")?;
                if delivery.signal == Signal::TSTP {
                    // The kernel discards that here, where no shell could resume the ranks.
                    delivery = Delivery { signal: Signal::STOP, group_has_it: false };
                }
                if delivery.group_has_it {
                    ranks.signal_group(delivery.signal);
                }
                ranks.deliver(delivery);
            }
            (Order::Tell(engine, absence), Some(ranks)) => ranks.tell(engine, absence),
            (Order::Input(bytes), _) if bytes.is_empty() => self.input = None,
            (Order::Input(bytes), _) => _ = self.input.as_ref().map(|input| input.send(bytes)),
            (Order::Credit(bytes), _) => self.uplink.unacknowledged_bytes -= bytes,
            (Order::Close(stream), _) if self.uplink.is_open(stream) => self.uplink.closed.push(stream),
            (Order::Finish(orphans), ranks) => {
                ranks.iter().for_each(|ranks| ranks.end_orphans(orphans));
                std::mem::take(&mut self.pipes).finish(&mut self.uplink);
                return Ok(false);
            }
            _ => {}
        }
        Ok(true)
    }

    fn meet(&mut self, meeting: Meeting) -> Result<()> {
        self.reservation.take_if(|_| meeting.ranks.start != 0);
        let mut program = self.setup.program.clone();
        if self.setup.is_own_command {
            let (source, writer) = Source::new(Stream::Results, None)?;
            program
                .command
                .push(format!("--results-to=/proc/{}/fd/{}", std::process::id(), writer.as_raw_fd()).into());
            self.pipes.add(source);
            self.results = Some(writer);
        }
        let starter =
            Starter::new(program, meeting, &self.installation.libraries, self.guard.original_mask())?;
        self.ranks = Some(LocalRanks::new(starter, self.guard)?);
        Ok(())
    }

    fn start(&mut self, rank: usize) {
        let input = if rank == 0 { self.open_input() } else { Ok(Stdio::null()) };
        let streams = input.and_then(|input| {
            Ok((input, Some(self.pipes.add_rank(rank, self.setup.program.label, self.setup.terminal)?)))
        });
        self.ranks.as_mut().expect("the caller has looked").spawn(rank, streams);
    }

    /// A thread feeds the pipe, since rank 0 may never read it.
    fn open_input(&mut self) -> io::Result<Stdio> {
        let ((reader, mut writer), (sender, pieces)) = (io::pipe()?, mpsc::channel::<Vec<u8>>());
        let outbox = self.uplink.outbox.clone();
        let mut feed =
            move |piece: Vec<u8>| writer.write_all(&piece).map(|()| outbox.send(&Reply::InputTaken));
        thread::Builder::new().spawn(move || pieces.into_iter().try_for_each(&mut feed))?;
        self.input = Some(sender);
        Ok(reader.into())
    }
}

impl Uplink {
    fn has_room(&self) -> bool {
        self.unacknowledged_bytes < WINDOW_BYTES
    }
}

impl Sink for Uplink {
    fn write(&mut self, stream: Stream, bytes: Vec<u8>) {
        self.unacknowledged_bytes += bytes.len();
        self.outbox.send(&Reply::Output(stream, bytes));
    }

    fn is_open(&self, stream: Stream) -> bool {
        !self.closed.contains(&stream)
    }
}
