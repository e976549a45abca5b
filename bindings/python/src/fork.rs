//! Tells a forked child from its parent. A child must not touch the locks that it inherits: the threads that
//! held them are gone.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Failure;

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process in which a handle was made.
#[derive(Clone, Copy)]
pub(crate) struct Birthplace(u64);

impl Birthplace {
    pub(crate) fn here() -> Birthplace {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler only counts, and Python never unloads an extension module.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Birthplace(FORKS.load(Ordering::Relaxed))
    }

    /// Fails in a forked child.
    pub(crate) fn check(self) -> Result<(), Failure> {
        if FORKS.load(Ordering::Relaxed) == self.0 { Ok(()) } else { Err(ringway::Error::Forked.into()) }
    }
}
