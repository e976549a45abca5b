//! The connections over which the ranks' engines report to the supervisor.

use std::collections::HashMap;
use std::env;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ringway_supervision::processes::{ancestors, peer_of};
use ringway_supervision::{Absence, address, receive_packet, send_packet};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Pid, geteuid, getpid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::ranks::{EngineId, News};
use super::{MOST_RANKS_HERE, say};

const LISTENER: u64 = 0;

pub(super) struct Engines {
    poller: OwnedFd,
    /// It is closed if a connection cannot be taken. From then on, some ranks' reports are missing.
    listener: Option<Socket>,
    connections: HashMap<u64, Socket>,
    last_key: u64,
    first_rank: usize,
}

impl Engines {
    pub(super) fn listen(address: &SockAddr, first_rank: usize) -> io::Result<Self> {
        let listener = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        listener.bind(address)?;
        listener.listen(MOST_RANKS_HERE as i32)?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&poller, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        Ok(Self {
            poller,
            listener: Some(listener),
            connections: HashMap::new(),
            last_key: LISTENER,
            first_rank,
        })
    }

    /// Everything that has been reported so far.
    pub(super) fn read(&mut self) -> Vec<News> {
        let mut news = Vec::new();
        // The first round finds the new connections, and the second what they have sent.
        for _ in 0..2 {
            let mut events = Vec::with_capacity(self.connections.len() + 1);
            let _ = epoll::wait(&self.poller, spare_capacity(&mut events), Some(&Timespec::default()));
            for key in events.iter().map(|event| event.data.u64()) {
                if key != LISTENER {
                    self.read_from(key, &mut news);
                } else if let Err(error) = self.accept() {
                    say(format_args!("cannot hear from every rank, so the wrong one may be blamed: {error}"));
                    self.listener = None;
                    news.push(News::Deaf);
                }
            }
        }
        news
    }

    pub(super) fn tell(&self, (_, key): EngineId, absence: &Absence) {
        self.connections.get(&key).into_iter().for_each(|socket| send_packet(socket, absence));
    }

    fn read_from(&mut self, key: u64, news: &mut Vec<News>) {
        while let Some(socket) = self.connections.get(&key) {
            match receive_packet(socket) {
                Ok(None) => return,
                Ok(Some(report)) => news.push(News::Reported((self.first_rank, key), report)),
                Err(_) => {
                    // A rank that is just being started may hold a copy of the descriptor.
                    let _ = epoll::delete(&self.poller, socket);
                    self.connections.remove(&key);
                    news.push(News::Disconnected((self.first_rank, key)));
                }
            }
        }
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
                self.connections.insert(self.last_key, socket);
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

/// Whether this process's variables come from a `ringway run` that is still running.
pub(super) fn is_supervised() -> bool {
    let [root, secret, rank, local_rank] = ["ROOT", "SECRET", "RANK", "LOCAL_RANK"]
        .map(|name| env::var(format!("RINGWAY_{name}")).unwrap_or_default());
    let first_rank = rank.parse().unwrap_or(0usize).saturating_sub(local_rank.parse().unwrap_or(0));
    let connected = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
        .and_then(|socket| socket.connect(&address(&root, secret.as_bytes(), first_rank)));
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
