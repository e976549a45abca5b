//! A rank's end of its connection to `ringway run`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use ringway_supervision::{Absence, Report, address, receive_packet, send_packet};
use ringway_transport::Unshared;
use socket2::{Domain, SockAddr, Socket, Type};

use super::StartupError;
use super::deadline::Deadline;
use crate::config::Settings;

#[derive(Debug)]
pub(super) struct Supervisor(Unshared<Socket>);

impl Supervisor {
    /// Gives nothing unless `ringway run` started this job.
    pub(super) fn connect(settings: &Settings, deadline: Deadline) -> Option<Self> {
        let (root, secret) =
            (settings.root.as_ref()?, settings.secret.as_ref().map_or(&[][..], |s| s.as_bytes()));
        let first_here = settings.rank?.saturating_sub(settings.local_rank.unwrap_or(0));
        // A wrapper may have changed the local rank, and in a job of one host it is not needed.
        // The launcher of one node does not know a secret that is in the file of settings.
        let places = [(secret, first_here), (secret, 0), (&[], first_here)];
        places
            .into_iter()
            .find_map(|(secret, first)| Self::connect_to(&address(root, secret, first), deadline))
    }

    fn connect_to(address: &SockAddr, deadline: Deadline) -> Option<Self> {
        let socket = Unshared::open(|| Socket::new(Domain::UNIX, Type::SEQPACKET, None)).ok()?;
        // This bounds the wait for room in the listener's backlog.
        socket.set_write_timeout(Some(deadline.remaining())).ok()?;
        loop {
            match socket.connect(address) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                connected => return connected.ok().map(|()| Self(socket)),
            }
        }
    }

    pub(super) fn tell(&self, report: Report) {
        send_packet(self, &report);
    }

    /// Fails if a rank that start-up waits for has exited. The descriptor becomes readable when one does.
    pub(super) fn check(&self) -> Result<(), StartupError> {
        match receive_packet(self) {
            Ok(Some(Absence { rank, status })) => {
                Err(StartupError::Exchange(format!("rank {rank} exited before it joined the job ({status})")))
            }
            Ok(None) | Err(_) => Ok(()),
        }
    }
}

impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
