//! Runs programs, the `ringway` command above all, under a deadline.

use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::{env, thread};

use rustix::process::{Pid, kill_process};

use super::{PATIENCE, Signal};

/// The `ringway` command with these space-separated arguments, ready to spawn and [`finish`].
pub fn ringway(arguments: &str) -> Command {
    let mut command = without_settings(Command::new(env!("CARGO_BIN_EXE_ringway")));
    command
        .args(arguments.split_whitespace())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// How a program ended.
#[derive(Debug)]
pub struct Ended {
    /// None if a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Waits until the child has ended and its output is closed. One that hangs is killed, and the test fails.
#[track_caller]
pub fn finish(child: Child) -> Ended {
    let pid = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = receiver.recv_timeout(PATIENCE) else {
        let _ = kill_process(pid, Signal::KILL);
        panic!("still running after {PATIENCE:?}: {:?}", receiver.recv_timeout(PATIENCE / 10));
    };
    let output = output.expect("the child's output can be read");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ended { code: output.status.code(), stdout, stderr }
}

/// Keeps the settings in the developer's shell out of a test.
pub(super) fn without_settings(mut command: Command) -> Command {
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RINGWAY_")) {
        command.env_remove(name);
    }
    command
}
