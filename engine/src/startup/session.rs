//! Keeps the connection to a launcher that speaks PMI or PMIx until the rank has finished.
//!
//! Such a launcher ends the job when a rank exits without having finalized. So a rank finalizes only at a
//! clean close, or when its process exits with status 0.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use ringway_transport::ForkGeneration;

/// How long a rank that fails because a peer has left puts off its exit. The launcher kills every rank at the
/// first such exit, and the peer, whose error is the cause, may not have printed it yet. The peer's own exit
/// cuts the wait short.
const WAIT_FOR_THE_CAUSE: Duration = Duration::from_secs(5);

/// A launcher that is told to end the job drops what output it has not read yet, so the rank's last words get this long.
const WAIT_FOR_OUTPUT: Duration = Duration::from_millis(50);

/// The last thing that a rank tells its launcher.
pub(super) enum Farewell {
    Finalize,
    /// End the job with this status.
    Abort(u8),
}

type Speaker = Box<dyn FnOnce(Farewell) + Send>;

/// Dropping it leaves the connection open, for the process's exit to decide.
pub(super) struct LauncherSession(Arc<Shared>);

struct Shared {
    generation: ForkGeneration,
    speaker: Mutex<Option<Speaker>>,
    peer_left: AtomicBool,
}

impl LauncherSession {
    pub(super) fn keep(speaker: impl FnOnce(Farewell) + Send + 'static) -> Self {
        let session = Self(Arc::new(Shared {
            generation: ForkGeneration::current(),
            speaker: Mutex::new(Some(Box::new(speaker))),
            peer_left: AtomicBool::new(false),
        }));
        if !call_at_exit(session.0.clone()) {
            // Otherwise the launcher would take a rank that succeeds without closing for one that failed.
            session.finalize();
        }
        session
    }

    pub(super) fn note_peer_left(&self) {
        self.0.peer_left.store(true, Ordering::Relaxed);
    }

    pub(super) fn finalize(&self) {
        self.say(Farewell::Finalize);
    }

    pub(super) fn abort_job(&self, status: u8) {
        thread::sleep(WAIT_FOR_OUTPUT);
        self.say(Farewell::Abort(status));
    }

    fn say(&self, farewell: Farewell) {
        let speaker = self.0.speaker.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(speaker) = speaker {
            speaker(farewell);
        }
    }

    fn handle_exit(&self, status: c_int) {
        static HAS_WAITED: AtomicBool = AtomicBool::new(false);
        if self.0.generation.is_forked() {
            return;
        }
        if status as u8 == 0 {
            self.finalize();
        } else if self.0.peer_left.load(Ordering::Relaxed) && !HAS_WAITED.swap(true, Ordering::Relaxed) {
            // SAFETY: null stands for every stream. `exit` would flush them later, if we lived to see it.
            unsafe { libc::fflush(ptr::null_mut()) };
            thread::sleep(WAIT_FOR_THE_CAUSE);
        }
    }
}

/// Only glibc tells an exit handler the status.
#[cfg(not(target_env = "gnu"))]
fn call_at_exit(_: Arc<Shared>) -> bool {
    false
}

#[cfg(target_env = "gnu")]
fn call_at_exit(shared: Arc<Shared>) -> bool {
    unsafe extern "C" {
        fn on_exit(handler: unsafe extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    unsafe extern "C" fn handler(status: c_int, shared: *mut c_void) {
        // SAFETY: this is the reference that was given to `on_exit`, which calls once. It is never released,
        // since a forked child must not drop its parent's connection.
        mem::ManuallyDrop::new(LauncherSession(unsafe { Arc::from_raw(shared.cast()) })).handle_exit(status);
    }
    // SAFETY: all zeroes is a valid `Dl_info`, and the name that it is given is that of a loaded object.
    // Marking that object keeps the handler's code in place, even if the application unloads this library.
    unsafe {
        let mut object: libc::Dl_info = mem::zeroed();
        if libc::dladdr(handler as *const c_void, &mut object) != 0 {
            libc::dlopen(object.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
        on_exit(handler, Arc::into_raw(shared).cast_mut().cast()) == 0
    }
}
