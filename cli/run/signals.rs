//! Receives signals as events, with no handlers.

use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};
use rustix::process::{Pid, Signal, kill_process};

/// Holds back the signals that concern the job until they are asked for.
pub(super) struct Inbox {
    watched: sigset_t,
    original: Mask,
}

/// A set of blocked signals.
#[derive(Clone, Copy)]
pub(super) struct Mask(sigset_t);

/// A signal that is meant for the ranks.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) signal: Signal,
    /// A terminal signals its whole foreground group. A second Ctrl-C from us would cut a rank's clean-up short.
    pub(super) ranks_have_it: bool,
}

impl Inbox {
    pub(super) fn open() -> Self {
        let (mut watched, mut original) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are valid for writing and start out zeroed, and the signal numbers are valid.
        unsafe {
            // If SIGCHLD were ignored, the kernel would discard the children's exit statuses.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            libc::sigemptyset(watched.as_mut_ptr());
            for signal in [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
                if !is_ignored(signal) {
                    libc::sigaddset(watched.as_mut_ptr(), signal);
                }
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, watched.as_ptr(), original.as_mut_ptr());
            Self { watched: watched.assume_init(), original: Mask(original.assume_init()) }
        }
    }

    /// What was blocked before, which is what the ranks should start with.
    pub(super) fn original_mask(&self) -> Mask {
        self.original
    }

    /// Sleeps until a signal comes. Gives nothing if a child has ended or the time is up.
    pub(super) fn next(&self, timeout: Option<Duration>) -> Option<Delivery> {
        let timeout = timeout
            .map(|left| libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ });
        let mut info = MaybeUninit::zeroed();
        // SAFETY: the pointers are valid or, for the timeout, null; all zeroes is a valid `siginfo_t`.
        let (number, info) = unsafe {
            let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
            (libc::sigtimedwait(&self.watched, info.as_mut_ptr(), timeout), info.assume_init())
        };
        let signal = Signal::from_named_raw(number).filter(|&signal| signal != Signal::CHILD)?;
        let typed =
            matches!(number, SIGINT | SIGQUIT) && matches!(info.si_code, libc::SI_KERNEL | libc::SI_QUEUE);
        Some(Delivery { signal, ranks_have_it: typed })
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.original.install();
    }
}

impl Mask {
    /// Safe to call between `fork` and `exec`.
    pub(super) fn install(&self) {
        // SAFETY: the set is initialised, and the old one is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

impl Delivery {
    pub(super) fn ends_the_job(self) -> bool {
        !matches!(self.signal, Signal::USR1 | Signal::USR2)
    }

    /// Hands the signal to another process's inbox. Queueing it is how `ranks_have_it` travels along.
    pub(super) fn relay(self, to: Pid) {
        if self.ranks_have_it {
            let no_value = libc::sigval { sival_ptr: ptr::null_mut() };
            // SAFETY: the value is only copied.
            unsafe { libc::sigqueue(to.as_raw_nonzero().get(), self.signal.as_raw(), no_value) };
        } else {
            let _ = kill_process(to, self.signal);
        }
    }
}

/// The kernel queues a blocked signal even if it is ignored, which would defeat `nohup`.
fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes the old one, and all zeroes is a valid action.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
