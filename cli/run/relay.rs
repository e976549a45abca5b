//! The launcher's work while the job runs: passing signals to the keeper, so that each reaches a rank once.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};
use rustix::termios::tcgetpgrp;

use super::signals::{Delivery, ENDING, Inbox, PASSING, Received, group_of, pending_in};

/// Copies of a signal that come within this time are one: `timeout` signals us, and then our group.
const MERGE_WITHIN: Duration = Duration::from_millis(50);

pub(super) struct Relay<'a> {
    inbox: &'a Inbox,
    witness: Witness,
}

impl<'a> Relay<'a> {
    /// Must come before the first rank starts.
    pub(super) fn new(inbox: &'a Inbox) -> Self {
        Self { inbox, witness: Witness::start() }
    }

    /// Waits for signals, for a second at most, and passes them on.
    pub(super) fn turn(&mut self, keeper: Pid) {
        self.inbox.wait(None, Some(Duration::from_secs(1)));
        self.inbox.clear_wake_ups();
        if let Some(received) = self.inbox.take(Signal::TSTP) {
            self.suspend(keeper, matches!(received, Received::Typed(_)));
        }
        let pending = || self.inbox.pending(ENDING.into_iter().chain(PASSING));
        if pending().is_empty() {
            return;
        }
        thread::sleep(MERGE_WITHIN);
        for signal in pending() {
            Delivery { signal, group_has_it: self.witness.has_seen(signal) }.relay(keeper);
            // Only now: while it is pending here, the keeper knows that ranks may be dying of it.
            self.inbox.take(signal);
        }
        self.witness = Witness::start();
    }

    /// Stops the job and this process, and resumes the job when this process is resumed.
    fn suspend(&self, keeper: Pid, typed: bool) {
        // The kernel discards TSTP where no shell could resume the job. That suits a key, but not a command.
        let signal = if typed { Signal::TSTP } else { Signal::STOP };
        Delivery { signal, group_has_it: typed }.relay(keeper);
        if self.inbox.take(Signal::CONT).is_none() {
            if typed {
                self.inbox.submit_to(signal);
            } else {
                let _ = kill_process(getpid(), signal);
            }
        }
        Delivery { signal: Signal::CONT, group_has_it: false }.relay(keeper);
    }
}

/// An idle process in our group. Nothing in a signal says whether it was sent to this process or to its
/// group, but in the second case it is also pending in the witness, which inherits our blocked signals.
///
/// It runs `cat`, so that a signal sent to every process named `ringway` misses it, as it misses the ranks.
struct Witness(Option<Child>);

impl Witness {
    fn start() -> Self {
        Self(
            Command::new("cat")
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .ok(),
        )
    }

    fn has_seen(&self, signal: Signal) -> bool {
        match &self.0 {
            Some(child) => !pending_in(Pid::from_child(child), [signal]).is_empty(),
            None => matches!(signal, Signal::INT | Signal::QUIT) && is_in_foreground(),
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

fn is_in_foreground() -> bool {
    let foreground = File::open("/dev/tty").ok().and_then(|terminal| tcgetpgrp(terminal).ok());
    foreground.is_some_and(|group| group.as_raw_nonzero().get() == group_of(getpid()))
}
