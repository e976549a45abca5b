//! Writing diagnostics to standard error without ending or holding up the program, whatever is behind it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

/// How long a reader may take to make room. A progress thread may be the one that waits.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Texts that were left out since the last one that was written.
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Writes the text in one call, so that those of ranks that share a terminal do not interleave. A text that
/// cannot be written is dropped, and the next one that can be says so.
pub(crate) fn write(text: &str) {
    let dropped = DROPPED.swap(0, Ordering::Relaxed);
    let written = match dropped {
        0 => write_all(text, &PATIENCE),
        _ => {
            let pid = std::process::id();
            let notice = format!("ringway[{pid}]: standard error was full, and lacks {dropped} messages");
            write_all(&format!("{notice}\n{text}"), &AT_ONCE)
        }
    };
    if written.is_err() {
        DROPPED.fetch_add(dropped + 1, Ordering::Relaxed);
    }
}

/// It does not take the lock of `io::stderr`, which a thread of the program may hold while it blocks.
fn write_all(text: &str, patience: &Timespec) -> Result<(), Errno> {
    let (stderr, mut rest) = (io::stderr(), text.as_bytes());
    while !rest.is_empty() {
        if retry_on_intr(|| poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(patience)))? == 0 {
            return Err(Errno::AGAIN);
        }
        match without_signals(|| retry_on_intr(|| rustix::io::write(stderr.as_fd(), rest)))? {
            0 => return Err(Errno::IO),
            len => rest = &rest[len..],
        }
    }
    Ok(())
}

/// A write to a closed pipe raises SIGPIPE, and one past the limit on file size raises SIGXFSZ. Both are fatal by
/// default, and their dispositions are the program's. They go to the thread that wrote, so it blocks them for the
/// call and discards the one that it caused.
fn without_signals(write: impl FnOnce() -> Result<usize, Errno>) -> Result<usize, Errno> {
    let (mut mask, mut pending) = (signal_set(&[]), signal_set(&[]));
    // SAFETY: all three sets are initialised, and outlive the calls.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &signal_set(&[libc::SIGPIPE, libc::SIGXFSZ]), &mut mask);
        libc::sigpending(&mut pending);
    }
    let result = write();
    let raised = match result {
        Err(Errno::PIPE) => Some(libc::SIGPIPE),
        Err(Errno::FBIG) => Some(libc::SIGXFSZ),
        _ => None,
    };
    // SAFETY: the sets are initialised, all zeroes is a valid `timespec`, and the signal's details may be null.
    unsafe {
        // One that was pending before is the program's own.
        if let Some(signal) = raised.filter(|&signal| libc::sigismember(&pending, signal) == 0) {
            libc::sigtimedwait(&signal_set(&[signal]), std::ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
    }
    result
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: a set is plain integers, all of which are initialised above.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}
