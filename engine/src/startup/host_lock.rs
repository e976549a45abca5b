//! A named lock that any number of this host's processes may own at once, and whose owners others can find.
//!
//! It is a listening abstract Unix socket, so it needs no file, and is released however its owner ends.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;

use ringway_supervision::processes::peer_of;
use ringway_transport::Unshared;
use rustix::process::{Pid, geteuid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::deadline::{Deadline, Timed};
use super::random;

/// Each search for an owner leaves a connection that is never accepted, so this bounds the number of searches.
const BACKLOG: i32 = 4096;

/// A child process does not inherit it.
#[derive(Debug)]
pub(super) struct HostLock {
    _listener: Unshared<Socket>,
}

pub(super) struct Owner {
    pub(super) process: Pid,
    /// It is reset when the lock is released.
    connection: Socket,
}

impl HostLock {
    /// Gives nothing where a sandbox refuses the socket.
    pub(super) fn acquire(name: &str) -> Option<Self> {
        // The address ends at random, so that there can be several, and no other user can take it first.
        let address = format!("\0{}{}", prefix(name), hex::encode(random::<8>().ok()?));
        let listener = Unshared::open(|| Socket::new(Domain::UNIX, Type::STREAM, None)).ok()?;
        listener.bind(&SockAddr::unix(address).ok()?).ok()?;
        listener.listen(BACKLOG).ok()?;
        Some(Self { _listener: listener })
    }

    /// This user's processes that own it.
    pub(super) fn owners(name: &str) -> impl Iterator<Item = Owner> {
        let (prefix, table) = (prefix(name), fs::read("/proc/thread-self/net/unix").unwrap_or_default());
        let table = String::from_utf8_lossy(&table);
        let addresses = table.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
        // The table repeats an address for every connection that was ever made to it.
        let ours: BTreeSet<_> =
            addresses.filter(|address| address.starts_with(&prefix)).map(str::to_owned).collect();
        ours.into_iter().filter_map(|address| Owner::at(&address))
    }
}

impl Owner {
    pub(super) fn await_release(self, deadline: Deadline) {
        let _ = Timed { socket: self.connection, deadline }.read(&mut [0]);
    }

    fn at(address: &str) -> Option<Self> {
        let connection = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
        connection.connect(&SockAddr::unix(format!("\0{address}")).ok()?).ok()?;
        let peer = peer_of(&connection).filter(|peer| peer.uid == geteuid().as_raw())?;
        Some(Self { process: Pid::from_raw(peer.pid)?, connection })
    }
}

fn prefix(name: &str) -> String {
    format!("ringway-lock.{}.", &blake3::hash(name.as_bytes()).to_hex()[..32])
}
