//! Starting a thread that takes none of the application's signals, and runs promptly when woken.

use std::io;
use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

/// The shortest time slice that the scheduler grants.
const SLICE_NS: u64 = 100_000;

/// Starts a thread with every signal blocked, so that the application's handlers never run on it and a SIGPIPE that
/// it causes goes nowhere.
pub fn spawn_quiet(name: String, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is initialised by the call that first takes it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = Builder::new().name(name).spawn(body);
    // SAFETY: `before` was filled in above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned
}

/// Asks for time slices of 0.1 ms for the calling thread. From Linux 6.12 such a thread preempts a computing one
/// when it wakes, instead of waiting milliseconds for the CPU. That needs no privilege, and its share of the CPU
/// is unchanged.
pub fn prefer_short_slices() {
    // SAFETY: all zeroes is a valid `sched_attr`, and both calls are given its true size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes) as libc::c_uint;
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
