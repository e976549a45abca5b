//! Receives signals as events, with no handlers, and carries them from the launcher to the supervisor.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{fs, io, ptr};

use libc::{c_int, sigset_t};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal};

/// Those that end the job, and then those that only pass through to the ranks.
pub(super) const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
pub(super) const PASSING: [Signal; 2] = [Signal::USR1, Signal::USR2];

/// Holds back the signals that concern the job until they are asked for.
pub(super) struct SignalQueue {
    watched: sigset_t,
    /// Readable while a watched signal is pending.
    doorbell: OwnedFd,
    original: Mask,
}

/// A set of blocked signals.
#[derive(Clone, Copy)]
pub(super) struct Mask(sigset_t);

/// A signal that is meant for the ranks.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) signal: Signal,
    /// It was sent to the launcher's whole process group, whose members must not get it again: a second
    /// Ctrl-C would cut a rank's clean-up short.
    pub(super) group_has_it: bool,
}

pub(super) enum Received {
    /// From [`Delivery::relay`].
    Relayed(Delivery),
    /// From a terminal, which signals its whole foreground group.
    Typed(Signal),
    Sent(Signal),
}

impl SignalQueue {
    pub(super) fn open() -> io::Result<Self> {
        // SAFETY: the default action needs no handler. If SIGCHLD were ignored, the kernel would discard the
        // children's exit statuses.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        let signals = ENDING.into_iter().chain(PASSING).chain([Signal::CHILD, Signal::TSTP, Signal::CONT]);
        let numbers = signals.map(Signal::as_raw).filter(|&number| !is_ignored(number));
        let watched = set_of(numbers.chain([libc::SIGRTMIN()]));
        // SAFETY: the set is initialised.
        let doorbell = unsafe { libc::signalfd(-1, &watched, libc::SFD_CLOEXEC) };
        if doorbell < 0 {
            return Err(io::Error::last_os_error());
        }
        let mut original = set_of([]);
        // SAFETY: both sets are initialised, and the descriptor is new, so nothing else owns it.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &watched, &mut original);
            Ok(Self { watched, doorbell: OwnedFd::from_raw_fd(doorbell), original: Mask(original) })
        }
    }

    /// What was blocked before, which is what the ranks should start with.
    pub(super) fn original_mask(&self) -> Mask {
        self.original
    }

    /// Sleeps until a signal is pending, one of the `others` is readable, or the time is up.
    pub(super) fn wait<'a>(
        &'a self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        timeout: Option<Duration>,
    ) {
        let watched = others.into_iter().chain([self.doorbell.as_fd()]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut watched, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
    }

    /// Takes any pending signal.
    pub(super) fn next(&self) -> Option<Received> {
        take_from(&self.watched)
    }

    /// Takes every pending signal, and gives one of them that ends the job.
    pub(super) fn take_ending(&self) -> Option<Signal> {
        let signals = std::iter::from_fn(|| self.next()).map(|received| match received {
            Received::Relayed(Delivery { signal, .. }) | Received::Typed(signal) | Received::Sent(signal) => {
                signal
            }
        });
        signals.filter(|signal| ENDING.contains(signal)).last()
    }

    /// Takes this signal, if it is pending.
    pub(super) fn take(&self, signal: Signal) -> Option<Received> {
        take_from(&set_of([signal.as_raw()]))
    }

    /// Those of `signals` that are pending. They stay so.
    pub(super) fn pending(&self, signals: impl IntoIterator<Item = Signal>) -> Vec<Signal> {
        let mut set = set_of([]);
        // SAFETY: the set is initialised, and valid for writing.
        unsafe {
            libc::sigpending(&mut set);
            signals.into_iter().filter(|signal| libc::sigismember(&set, signal.as_raw()) == 1).collect()
        }
    }

    /// Drops the pending signals that only serve to end a [`wait`](Self::wait).
    pub(super) fn clear_wake_ups(&self) {
        while take_from(&set_of([libc::SIGCHLD, libc::SIGCONT, libc::SIGRTMIN()])).is_some() {}
    }

    /// Lets this process take the signal's own action, and returns when that is over.
    pub(super) fn submit_to(&self, signal: Signal) {
        let set = set_of([signal.as_raw()]);
        // SAFETY: the set is initialised, and the old one is not asked for.
        unsafe {
            libc::raise(signal.as_raw());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        }
    }
}

impl Drop for SignalQueue {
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
    /// Hands it to another process's queue. Real-time signals keep their order, and are never merged.
    pub(super) fn relay(self, to: Pid) {
        let value = libc::sigval { sival_ptr: ptr::without_provenance_mut(self.pack()) };
        // SAFETY: the value is only copied.
        unsafe { libc::sigqueue(to.as_raw_nonzero().get(), libc::SIGRTMIN(), value) };
    }

    pub(super) fn pack(self) -> usize {
        (self.signal.as_raw() as usize) << 1 | usize::from(self.group_has_it)
    }

    pub(super) fn unpack(packed: usize) -> Option<Self> {
        Some(Self { signal: Signal::from_named_raw((packed >> 1) as c_int)?, group_has_it: packed & 1 == 1 })
    }
}

/// Keeps the signals that concern the job from this process and the programs that it becomes, or gives them their default
/// actions back. Ignoring them is not enough, since an ssh that shares a connection installs handlers in any case.
///
/// It is safe to call between `fork` and `exec`.
pub(super) fn set_shielded(is_shielded: bool) {
    let numbers = || ENDING.into_iter().chain(PASSING).chain([Signal::TSTP]).map(Signal::as_raw);
    // SAFETY: neither action has a handler, the set is initialised, and the old one is not asked for.
    unsafe {
        numbers().for_each(|number| _ = libc::signal(number, libc::SIG_IGN));
        let change = if is_shielded { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK };
        libc::pthread_sigmask(change, &set_of(numbers()), ptr::null_mut());
        if !is_shielded {
            numbers().for_each(|number| _ = libc::signal(number, libc::SIG_DFL));
        }
    }
}

/// Those of `signals` that a process has been sent, and has not taken yet.
pub(super) fn pending_in(process: Pid, signals: impl IntoIterator<Item = Signal>) -> Vec<Signal> {
    let status = fs::read(format!("/proc/{}/status", process.as_raw_nonzero())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
    let bits = field.and_then(|digits| u128::from_str_radix(digits.trim(), 16).ok()).unwrap_or(0);
    signals.into_iter().filter(|signal| bits >> (signal.as_raw() - 1) & 1 == 1).collect()
}

/// A process's group. It is 0 if that lies outside our namespace, which rustix's type cannot hold.
pub(super) fn group_of(process: Pid) -> libc::pid_t {
    // SAFETY: the call takes no pointers.
    unsafe { libc::getpgid(process.as_raw_nonzero().get()) }
}

fn take_from(set: &sigset_t) -> Option<Received> {
    let mut info = MaybeUninit::zeroed();
    // SAFETY: the pointers are valid, and all zeroes is a valid `siginfo_t`.
    let (number, info) = unsafe {
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        (libc::sigtimedwait(set, info.as_mut_ptr(), &at_once), info.assume_init())
    };
    if number == libc::SIGRTMIN() {
        // SAFETY: every member of the union is plain data, and all of it is initialised.
        return Delivery::unpack(unsafe { info.si_value() }.sival_ptr.addr()).map(Received::Relayed);
    }
    let signal = Signal::from_named_raw(number)?;
    Some(if info.si_code == libc::SI_KERNEL { Received::Typed(signal) } else { Received::Sent(signal) })
}

fn set_of(numbers: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: the set is valid for writing, and `sigemptyset` initialises it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for number in numbers {
            libc::sigaddset(set.as_mut_ptr(), number);
        }
        set.assume_init()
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
