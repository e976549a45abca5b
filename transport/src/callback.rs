//! Running the application's code: wakers, destructors, and the subscriber behind every `tracing` event.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs the application's code. Its panic has been reported by the hook, and must not unwind through a
/// thread that other requests depend on.
pub fn shielded(foreign: impl FnOnce()) {
    let outer = IN_CALLBACK.replace(true);
    if let Err(payload) = catch_unwind(AssertUnwindSafe(foreign)) {
        // Dropping the payload could panic in turn.
        std::mem::forget(payload);
    }
    IN_CALLBACK.set(outer);
}

/// Whether this thread is inside [`shielded`].
pub fn is_shielded() -> bool {
    IN_CALLBACK.get()
}
