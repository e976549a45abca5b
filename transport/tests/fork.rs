//! What a forked child inherits.

use std::{fs, thread};

use rustix::process::{Pid, WaitOptions, waitpid};

fn count_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_child_keeps_no_pipe_that_another_thread_was_opening_at_the_fork() {
    let before = count_descriptors();
    // SAFETY: the child ends in `_exit`, and glibc's allocator is usable after a fork.
    let child_is_clean = |_| match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => {
            waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
        }
        // SAFETY: it only ends the process.
        None => unsafe { libc::_exit((count_descriptors() != before).into()) },
    };
    // This installs the handlers for a fork.
    ringway_transport::probe_lending().unwrap();
    thread::scope(|scope| {
        let forks = scope.spawn(|| assert!((0..300).all(child_is_clean)));
        while !forks.is_finished() {
            ringway_transport::probe_lending().unwrap();
        }
    });
}
