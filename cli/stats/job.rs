//! Asking every rank of a job for its statistics, on whatever host it runs.
//!
//! One rank of this host says where the others listen, and hands out a pass. This process then dials them itself, so the job
//! spends no descriptors on it and needs no other port.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Context, Result, anyhow, bail};
use ringway_protocol::Rank;
use ringway_protocol::handshake::{Caller, Credentials, Dialer, Purpose, Reply};
use ringway_supervision::inquiry::Contacts;
use socket2::{Domain, Socket, Type};

use super::query::{Answer, Listener, ask_all, read_line};

/// How many ranks are asked at once. Each takes a thread and a descriptor.
const AT_ONCE: usize = 128;

pub(crate) struct Job {
    name: String,
    /// The rank that gave the contacts. It is asked directly, since a rank that is alone has no port.
    local: Listener,
    contacts: Contacts,
    credentials: Credentials,
    /// For each rank, the route that has worked.
    known_routes: Vec<AtomicUsize>,
}

/// A rank's port is closed.
#[derive(Debug)]
pub(crate) struct HasLeft;

impl Job {
    pub(crate) fn of(local: Listener, timeout: Duration) -> Result<Job> {
        let contacts = local.contacts(timeout)?;
        let credentials =
            Credentials::from_pass(&contacts.pass).context("it is of another version of Ringway")?;
        let name = format!("{:08x}", u32::from_be_bytes(credentials.job_name()));
        let known_routes = contacts.ranks.iter().map(|_| AtomicUsize::new(0)).collect();
        Ok(Job { name, local, contacts, credentials, known_routes })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn local(&self) -> &Listener {
        &self.local
    }

    pub(crate) fn host(&self, rank: usize) -> &str {
        &self.contacts.ranks[rank].host
    }

    /// An answer for each rank, in order.
    pub(crate) fn ask_all(&self, timeout: Duration) -> Vec<Result<Answer>> {
        let (next, size) = (AtomicUsize::new(0), self.contacts.ranks.len());
        let work = || {
            let ranks = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            ranks
                .take_while(|&rank| rank < size)
                .map(|rank| (rank, self.ask(rank, timeout)))
                .collect::<Vec<_>>()
        };
        let mut answers = thread::scope(|scope| {
            let helpers: Vec<_> = (1..size.min(AT_ONCE))
                .map_while(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            let mut answers = work();
            answers
                .extend(helpers.into_iter().flat_map(|helper| helper.join().expect("asking does not panic")));
            answers
        });
        answers.sort_by_key(|&(rank, _)| rank);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    fn ask(&self, rank: usize, timeout: Duration) -> Result<Answer> {
        if rank == self.contacts.rank {
            return ask_all(slice::from_ref(&self.local), timeout).remove(0);
        }
        let routes = &self.contacts.ranks[rank].routes;
        let first = self.known_routes[rank].load(Ordering::Relaxed);
        let mut first_error = None;
        for index in (first..routes.len()).chain(0..first) {
            match self.ask_at(rank, routes[index], timeout) {
                Ok(answer) => {
                    self.known_routes[rank].store(index, Ordering::Relaxed);
                    return Ok(answer);
                }
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("it has no address")))
    }

    fn ask_at(&self, rank: usize, route: (SocketAddr, Option<IpAddr>), timeout: Duration) -> Result<Answer> {
        let mut socket = connect(route, timeout).map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => anyhow!(HasLeft),
            _ => anyhow!("it cannot be reached at {}: {error}", route.0),
        })?;
        let is_silent = || anyhow!("it does not answer, as when it is stopped");
        let caller = Caller { rank: self.contacts.rank as Rank, purpose: Purpose::Stats };
        let mut dialer = Dialer::new(&self.credentials, caller, rank as Rank, crate::random()?);
        loop {
            match dialer.advance(&mut socket) {
                Ok(Reply::Challenged) => {}
                Ok(Reply::Concluded(_)) => break,
                Ok(Reply::Refused(refusal)) => bail!("{}: {refusal}", route.0),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(is_silent()),
                Err(error) => bail!("{}: {error}", route.0),
            }
        }
        Answer::parse(read_line(&socket, Instant::now() + timeout)?.ok_or_else(is_silent)?)
    }
}

impl std::fmt::Display for HasLeft {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it has closed or exited")
    }
}

fn connect((remote, local): (SocketAddr, Option<IpAddr>), timeout: Duration) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(remote), Type::STREAM, None)?;
    if let Some(local) = local {
        socket.bind(&SocketAddr::new(local, 0).into())?;
    }
    socket.connect_timeout(&remote.into(), timeout)?;
    socket.set_read_timeout(Some(timeout))?;
    Ok(socket)
}
