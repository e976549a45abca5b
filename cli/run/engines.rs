//! The connections over which the ranks' engines report to the supervisor.

use std::collections::HashMap;
use std::env;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ringway_supervision::processes::{ancestors, peer_of};
use ringway_supervision::{Absence, Report, address, receive_packet, send_packet};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Pid, geteuid, getpid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::history::History;
use super::{MOST_RANKS, say};

const LISTENER: u64 = 0;

pub(super) struct Engines {
    poller: OwnedFd,
    /// It is closed if a connection cannot be taken. From then on, some ranks' reports are missing.
    listener: Option<Socket>,
    connections: HashMap<u64, Connection>,
    last_key: u64,
}

struct Connection {
    socket: Socket,
    /// The rank that it speaks for, and the last step that it reported.
    progress: Option<(usize, Step)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Joining,
    /// It has been told that a rank it waits for has exited.
    Refused,
    Joined,
    Closing,
}

impl Engines {
    pub(super) fn listen(address: &SockAddr) -> io::Result<Self> {
        let listener = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        listener.bind(address)?;
        listener.listen(MOST_RANKS as i32)?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&poller, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        Ok(Self { poller, listener: Some(listener), connections: HashMap::new(), last_key: LISTENER })
    }

    /// Adds to the history everything that has been reported so far.
    pub(super) fn read_into(&mut self, history: &mut History) {
        // The first round finds the new connections, and the second what they have sent.
        for _ in 0..2 {
            let mut events = Vec::with_capacity(self.connections.len() + 1);
            let _ = epoll::wait(&self.poller, spare_capacity(&mut events), Some(&Timespec::default()));
            for key in events.iter().map(|event| event.data.u64()) {
                if let Some(connection) = self.connections.get_mut(&key) {
                    if connection.read_into(history).is_err() {
                        self.connections.remove(&key);
                    }
                } else if let Err(error) = self.accept() {
                    say(format_args!("cannot hear from every rank, so the wrong one may be blamed: {error}"));
                    self.listener = None;
                }
            }
        }
    }

    /// Fails the start of each engine that waits for a rank that has exited. Gives such a rank.
    pub(super) fn refuse_hopeless_joins(&mut self, history: &History) -> Option<usize> {
        self.listener.as_ref()?;
        // A rank's script may have exited, and left the program running in the background.
        let is_connected =
            |rank| self.connections.values().any(|c| c.progress.is_some_and(|(r, _)| r == rank));
        let (absent, status) = history.absentees().find(|&(rank, _)| !is_connected(rank))?;
        let mut refused = false;
        for connection in self.connections.values_mut() {
            if let Some((rank, step @ Step::Joining)) = &mut connection.progress
                && history.joins_a_new_job(*rank)
            {
                send_packet(&connection.socket, &Absence { rank: absent, status: status.to_string() });
                (*step, refused) = (Step::Refused, true);
            }
        }
        refused.then_some(absent)
    }

    /// Whether any engine waits for the other ranks.
    pub(super) fn are_joining(&self) -> bool {
        self.connections.values().any(|connection| matches!(connection.progress, Some((_, Step::Joining))))
    }

    fn accept(&mut self) -> io::Result<()> {
        while let Some(listener) = &self.listener {
            let socket = match listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            };
            if is_ours(&socket) {
                self.last_key += 1;
                epoll::add(&self.poller, &socket, EventData::new_u64(self.last_key), EventFlags::IN)?;
                self.connections.insert(self.last_key, Connection { socket, progress: None });
            }
        }
        Ok(())
    }
}

/// Readable when there is something to read.
impl AsFd for Engines {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Connection {
    /// Fails when the connection has ended.
    fn read_into(&mut self, history: &mut History) -> io::Result<()> {
        loop {
            let report = receive_packet(&self.socket).inspect_err(|_| {
                if let Some((rank, _)) = self.progress.filter(|&(_, step)| step != Step::Closing) {
                    history.note_gave_up(rank);
                }
            })?;
            match (report, &mut self.progress) {
                (None, _) => return Ok(()),
                (Some(Report::Joining { rank, size }), None) if size == history.size() && rank < size => {
                    self.progress = Some((rank, Step::Joining));
                }
                (Some(Report::Joined), Some((rank, step))) => {
                    history.note_joined(*rank);
                    *step = Step::Joined;
                }
                (Some(Report::PeerLeft(peer)), Some((rank, Step::Closing))) => {
                    peer.into_iter().for_each(|peer| history.note_undelivered(*rank, peer));
                }
                (Some(Report::PeerLeft(peer)), Some((rank, _))) => history.note_peer_left(*rank, peer),
                (Some(Report::Closing), Some((_, step))) => *step = Step::Closing,
                (Some(Report::Aborting), Some((rank, _))) => history.note_gave_up(*rank),
                // The program has made a job of its own from our variables.
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
    }
}

/// Whether this process's variables come from a `ringway run` that is still running.
pub(super) fn is_supervised() -> bool {
    let (Ok(root), Ok(secret)) = (env::var("RINGWAY_ROOT"), env::var("RINGWAY_SECRET")) else { return false };
    let connected = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
        .and_then(|socket| socket.connect(&address(&root, secret.as_bytes(), 0)));
    // A full backlog shows a listener too.
    connected.err().is_none_or(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Anyone can connect to an abstract socket. A rank's wrapper may have changed its user.
fn is_ours(socket: &Socket) -> bool {
    let is_descendant = |pid| ancestors(pid).any(|ancestor| ancestor == getpid());
    peer_of(socket).is_some_and(|peer| {
        peer.uid == geteuid().as_raw() || Pid::from_raw(peer.pid).is_some_and(is_descendant)
    })
}
