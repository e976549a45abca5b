//! Runs a closure as the ranks of a job, each in a process of its own.
//!
//! ```text
//! #[test]
//! fn a_byte_arrives() {
//!     Job::new(2).set("spin", "0").run(|world| match world.rank() {
//!         0 => _ = world.send(1, 7, &[42u8]).unwrap(),
//!         _ => assert_eq!(world.recv_vec::<u8>(0, 7).unwrap().buffer, [42]),
//!     });
//! }
//! ```
//!
//! [`Job::run`] starts and closes the engine around the closure. Under [`Job::run_processes`] the closure
//! does that itself, with [`start`].
//!
//! A rank is this test binary, started again for the one test. So whatever a test does before a job, each
//! rank of that job does too, earlier jobs excepted: keep it cheap, and the same every time.

mod command;
pub mod heap;
mod job;
mod network;
mod payload;
pub mod process;
mod rank;
mod supervisor;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, io, thread};

pub use command::{Ended, finish, ringway};
pub use job::Job;
pub use network::{filter, in_namespace, outage, stop_filtering};
pub use payload::{assert_pattern, bulk_bytes, exchange, pattern, recv_pattern};
pub use rank::{announce, meet, pid_of, shares_memory, signal, start, wait_for};
pub use rustix::process::{Resource, Signal};

/// How long anything may take before it counts as a hang. Generous, since the machine may be very busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

const SCRATCH_VARIABLE: &str = "SUITE_SCRATCH";

/// A folder that this test and all its ranks share. It is removed when the test ends.
pub fn scratch() -> PathBuf {
    thread_local! {
        static FOLDER: tempfile::TempDir = tempfile::tempdir().expect("a temporary folder");
    }
    env::var_os(SCRATCH_VARIABLE).map_or_else(|| FOLDER.with(|folder| folder.path().into()), PathBuf::from)
}

/// Says that this test cannot run here, which under `CI=true` is a failure. Use it as `return skip("...")`.
pub fn skip(reason: &str) {
    assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "this test must run in CI, but {reason}");
    // The test runner would swallow `eprintln!`, because the test passes.
    let _ = writeln!(io::stderr(), "SKIPPED {}: {reason}", test_name());
}

/// Polls until `condition` holds, and fails if it never does.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// The test runner names each test's thread after it.
fn test_name() -> String {
    thread::current().name().expect("the harness is used on the test's own thread").to_owned()
}
