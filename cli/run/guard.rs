//! Two processes that watch each other, since one cannot tidy up after its own SIGKILL.
//!
//! The launcher, which the user started, forks a supervisor and passes signals to it. The supervisor is the ranks' parent, and
//! adopts their orphans. Whichever of the two dies, the other ends the job.

use std::io;
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::relay::Relay;
use super::signals::SignalQueue;
use super::{orphans, say};

/// The supervisor's signals, and its view of the launcher.
pub(super) struct Guard {
    launcher: Pid,
    signal_queue: SignalQueue,
}

/// Calls `supervise` in a child, and gives its exit code.
pub(super) fn run(supervise: impl FnOnce(&Guard) -> Result<u8>) -> Result<u8> {
    let guard = Guard {
        launcher: process::getpid(),
        signal_queue: SignalQueue::open().context("cannot watch for signals")?,
    };
    // A shell that ran `exec` may have left children here, which are no part of the job.
    let bystanders = orphans::children();
    orphans::adopt()?;
    let mut relay = Relay::new(&guard);
    // SAFETY: the process has no other threads (see `crate::main`), so the child may do anything.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error()).context("cannot fork");
    }
    let Some(supervisor) = Pid::from_raw(forked) else { become_supervisor(|| supervise(&guard)) };

    let status = loop {
        if let Some((_, status)) = process::waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            break status;
        }
        relay.poll(supervisor);
    };
    drop(relay);
    match status.exit_status() {
        Some(code) => Ok(code as u8),
        None => {
            orphans::end(&bystanders, Duration::ZERO, |_| false);
            bail!("the process that supervised the ranks was killed, so the job was ended")
        }
    }
}

fn become_supervisor(supervise: impl FnOnce() -> Result<u8>) -> ! {
    let run = || {
        // The launcher's death wakes us just as a rank's does.
        process::set_parent_process_death_signal(Some(Signal::CHILD))?;
        supervise()
    };
    let code = panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or(Ok(101)).unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        1
    });
    // SAFETY: always sound. Returning instead would run the caller's remaining code a second time.
    unsafe { libc::_exit(code.into()) }
}

impl Guard {
    pub(super) fn launcher(&self) -> Pid {
        self.launcher
    }

    /// Takes every pending signal, and gives one that ends the job. The launcher's death counts as a kill.
    pub(super) fn take_end(&self) -> Option<Signal> {
        self.take_ending().or(self.is_abandoned().then_some(Signal::KILL))
    }

    pub(super) fn is_abandoned(&self) -> bool {
        process::getppid() != Some(self.launcher)
    }
}

impl Deref for Guard {
    type Target = SignalQueue;

    fn deref(&self) -> &SignalQueue {
        &self.signal_queue
    }
}
