//! Private networks for tests.

use std::process::Command;
use std::{io, panic, thread};

use super::{skip, test_name};

/// Calls `body` on a thread in a fresh network namespace, which the processes that it starts inherit.
/// `link_options` are those of `benches/on-link`. Without the privilege for it, the test is skipped.
///
/// For a job use [`Job::on_link`](super::Job::on_link), and call [`scratch`](super::scratch) beforehand.
pub fn in_namespace(link_options: &str, body: impl FnOnce() + Send) {
    let enter = || {
        // SAFETY: a new network namespace affects only the sockets that this thread makes from now on.
        if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
            return skip(&format!("it needs root for a network namespace: {}", io::Error::last_os_error()));
        }
        let set_up = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/on-link"))
            .env("ON_LINK_INSIDE", "1")
            .args(link_options.split_whitespace())
            .args(["--", "true"])
            .output()
            .expect("benches/on-link starts");
        assert!(set_up.status.success(), "on-link failed: {}", String::from_utf8_lossy(&set_up.stderr));
        body();
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name(test_name()).spawn_scoped(scope, enter).expect("a thread");
        thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
    });
}
