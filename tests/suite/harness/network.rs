//! Private networks for tests.

use std::process::Command;
use std::time::Duration;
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

/// Adds an nftables rule for the packets that arrive in this thread's network, which must be a private one.
pub fn filter(rule: &str) {
    nft(&format!("{FILTER_CHAIN}; add rule inet test arrivals {rule}"));
}

/// Undoes every [`filter`].
pub fn stop_filtering() {
    nft("delete table inet test");
}

/// Drops the TCP packets that fit this nftables `condition`. The kernel ends that on time, however busy we are.
pub fn outage(condition: &str, duration: Duration) {
    nft(&format!(
        "{FILTER_CHAIN}; add set inet test cut {{ type inet_proto; flags timeout; }}
         add element inet test cut {{ tcp timeout {}ms }}
         add rule inet test arrivals {condition} meta l4proto @cut drop",
        duration.as_millis()
    ));
}

const FILTER_CHAIN: &str =
    "add table inet test; add chain inet test arrivals { type filter hook input priority 0; }";

fn nft(commands: &str) {
    let output = Command::new("nft").arg(commands).output().expect("nft starts");
    assert!(output.status.success(), "{commands}: {}", String::from_utf8_lossy(&output.stderr));
}
