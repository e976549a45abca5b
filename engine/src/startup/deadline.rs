//! The time that start-up may take, and blocking socket I/O that keeps to it.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags, recv, send};

/// Longer waits are cut to this, so that adding one to the clock cannot overflow.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Clone, Copy, Debug)]
pub(super) struct Deadline {
    began: Instant,
    ends: Instant,
}

impl Deadline {
    pub(super) fn after(duration: Duration) -> Self {
        let began = Instant::now();
        Self { began, ends: began + duration.min(LONGEST) }
    }

    pub(super) fn remaining(self) -> Duration {
        self.ends.saturating_duration_since(Instant::now())
    }

    pub(super) fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }

    pub(super) fn elapsed(self) -> Duration {
        self.began.elapsed()
    }

    /// Makes the deadline pass within `duration` from now.
    pub(super) fn shorten(&mut self, duration: Duration) {
        self.ends = self.ends.min(Self::after(duration).ends);
    }
}

/// A socket whose waits end at a deadline. It sets no option on the socket, which may be a launcher's.
pub(super) struct Timed<S> {
    pub(super) socket: S,
    pub(super) deadline: Deadline,
}

impl<S: AsFd> Timed<S> {
    fn when_ready(
        &self,
        ready: PollFlags,
        mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(self.socket.as_fd()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Ok(result?),
            }
            let mut watched = [PollFd::new(&self.socket, ready)];
            if retry_on_intr(|| poll(&mut watched, Some(&timespec(self.deadline.remaining()))))? == 0 {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl<S: AsFd> Read for Timed<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |socket| Ok(recv(socket, &mut *buffer, RecvFlags::DONTWAIT)?.0))
    }
}

impl<S: AsFd> Write for Timed<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |socket| {
            send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Converts a wait that is no longer than a deadline's.
pub(super) fn timespec(wait: Duration) -> Timespec {
    Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos() as _ }
}
