//! The launcher's work while the job runs: passing signals to the supervisor, so that each reaches a rank once.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};
use rustix::termios::tcgetpgrp;

use super::signals::{Delivery, ENDING, PASSING, Received, SignalQueue, group_of, pending_in};

/// Copies of a signal that come within this time are one: `timeout` signals us, and then our group.
const MERGE_WITHIN: Duration = Duration::from_millis(50);

pub(super) struct Relay<'a> {
    signal_queue: &'a SignalQueue,
    witness: Witness,
}

impl<'a> Relay<'a> {
    /// Must come before the first rank starts.
    pub(super) fn new(signal_queue: &'a SignalQueue) -> Self {
        Self { signal_queue, witness: Witness::start() }
    }

    /// Waits for signals, for a second at most, and passes them on.
    pub(super) fn poll(&mut self, supervisor: Pid) {
        self.signal_queue.wait([], Some(Duration::from_secs(1)));
        self.signal_queue.clear_wake_ups();
        if let Some(received) = self.signal_queue.take(Signal::TSTP) {
            self.suspend(supervisor, matches!(received, Received::Typed(_)));
        }
        let pending = || self.signal_queue.pending(ENDING.into_iter().chain(PASSING));
        if pending().is_empty() {
            return;
        }
        thread::sleep(MERGE_WITHIN);
        for signal in pending() {
            Delivery { signal, group_has_it: self.witness.has_seen(signal) }.relay(supervisor);
            // It is taken only after it has been relayed. While it is pending here, the supervisor can see that it
            // may be the cause of a rank's exit.
            self.signal_queue.take(signal);
        }
        self.witness = Witness::start();
    }

    /// Stops the job and this process, and resumes the job when this process is resumed.
    fn suspend(&self, supervisor: Pid, typed: bool) {
        // The kernel discards TSTP where no shell could resume the job. That is right for Ctrl-Z, but a TSTP
        // that was sent with `kill` must always stop the job.
        let signal = if typed { Signal::TSTP } else { Signal::STOP };
        Delivery { signal, group_has_it: typed }.relay(supervisor);
        if self.signal_queue.take(Signal::CONT).is_none() {
            if typed {
                self.signal_queue.submit_to(signal);
            } else {
                let _ = kill_process(getpid(), signal);
            }
        }
        Delivery { signal: Signal::CONT, group_has_it: false }.relay(supervisor);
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
