//! This rank's place in a job, and how it leaves.
//!
//! A call of `close` is a clean close, and so is an exit with status 0. Any other end is a loss. Python tells
//! nobody the status, so a rank that is still a member leaves in a handler that the C library gives it to.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::{Arc, Mutex, Once, OnceLock};

use pyo3::prelude::*;
use ringway::raw::ForkGeneration;
use ringway::{Comm, Engine, Error};

use crate::background::BackgroundCall;
use crate::error::exception;
use crate::export::release_finished;
use crate::lock;

/// The memberships that the exit must end. Before the exit it is locked only under the GIL, so a fork finds it free.
static CURRENT: Mutex<Vec<Arc<Membership>>> = Mutex::new(Vec::new());

pub(crate) struct Membership {
    pub(crate) world: Comm,
    /// Taken in order to leave.
    engine: Mutex<Option<Engine>>,
    leaving: OnceLock<BackgroundCall<ringway::Result<()>>>,
    generation: ForkGeneration,
}

unsafe extern "C" {
    /// glibc's `atexit` with the status. The `libc` crate lacks it.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

impl Membership {
    pub(crate) fn new(engine: Engine) -> Arc<Membership> {
        let (world, generation) = (engine.world(), ForkGeneration::current());
        Arc::new(Membership { world, engine: Mutex::new(Some(engine)), leaving: OnceLock::new(), generation })
    }

    /// Keeps it until it has left, or the process exits.
    pub(crate) fn keep_until_exit(self: &Arc<Self>, _: Python<'_>) {
        static HANDLER: Once = Once::new();
        // SAFETY: Python never unloads an extension module, and the handler ignores its argument.
        HANDLER.call_once(|| _ = unsafe { on_exit(leave_all, std::ptr::null_mut()) });
        lock(&CURRENT).push(self.clone());
    }

    pub(crate) fn with_engine<T>(
        &self,
        call: impl FnOnce(&Engine) -> ringway::Result<T>,
    ) -> ringway::Result<T> {
        lock(&self.engine).as_ref().map_or(Err(Error::Closed), call)
    }

    /// Leaves in this way, or goes on waiting for an earlier call that was interrupted.
    pub(crate) fn leave(
        self: &Arc<Self>,
        py: Python<'_>,
        how: impl FnOnce(Engine) -> ringway::Result<()> + Send + 'static,
    ) -> PyResult<()> {
        // This takes the engine and stores the call without releasing the GIL, so other threads find one or the other.
        self.begin_leaving(how)?;
        let result = self.leaving.get().map_or(Ok(&Ok(())), |leaving| leaving.wait(py))?;
        lock(&CURRENT).retain(|other| !Arc::ptr_eq(other, self));
        release_finished(py);
        result.clone().map_err(exception)
    }

    /// Leaves as a rank that has failed, unless a close has begun.
    pub(crate) fn abort(self: &Arc<Self>, py: Python<'_>) -> PyResult<()> {
        if self.leaving.get().is_some() { Ok(()) } else { self.leave(py, abort) }
    }

    fn begin_leaving(
        &self,
        how: impl FnOnce(Engine) -> ringway::Result<()> + Send + 'static,
    ) -> std::io::Result<()> {
        let engine = lock(&self.engine).take();
        if let Some(engine) = engine {
            let _ = self.leaving.set(BackgroundCall::spawn("ringway-close", move || how(engine))?);
        }
        Ok(())
    }

    /// The work is done on another thread, since this one has lost its thread-local variables.
    fn leave_at_exit(&self, status: c_int) {
        if self.generation.is_forked() || (status != 0 && self.leaving.get().is_some()) {
            return;
        }
        let complaint = match self.begin_leaving(if status == 0 { Engine::close } else { abort }) {
            Ok(()) => self
                .leaving
                .get()
                .and_then(BackgroundCall::join)
                .and_then(|left| left.as_ref().err())
                .map(Error::to_string),
            Err(error) => Some(format!("cannot start a thread to close on: {error}")),
        };
        if let Some(complaint) = complaint {
            let line = format!("ringway: rank {}: {complaint}\n", self.world.rank());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

fn abort(engine: Engine) -> ringway::Result<()> {
    engine.abort();
    Ok(())
}

/// The interpreter is gone by now. The buffers of sends are not: their exports were never released.
extern "C" fn leave_all(status: c_int, _: *mut c_void) {
    let current = lock(&CURRENT).clone();
    current.iter().rev().for_each(|membership| membership.leave_at_exit(status));
}
