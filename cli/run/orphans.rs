//! Finds the processes that the ranks have started, and ends those that they leave behind.

use std::collections::HashSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use ringway_supervision::processes::{ancestors, parent_of};
use rustix::process::{self, Pid, Signal, WaitOptions};

/// From now on, a descendant whose parent dies becomes this process's child.
pub(super) fn adopt() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphaned processes")
}

/// This process's children. Only it can reap them, so their ids cannot pass to a stranger meanwhile.
pub(super) fn children() -> Vec<Pid> {
    let me = process::getpid();
    processes().filter(|&pid| parent_of(pid) == Some(me)).collect()
}

/// Signals each `chosen` process that descends from this one.
pub(super) fn signal_descendants(signal: Signal, chosen: impl Fn(Pid) -> bool) {
    let me = process::getpid();
    let mut seen = HashSet::new();
    loop {
        let new =
            processes().filter(|&pid| seen.insert(pid) && ancestors(pid).any(|ancestor| ancestor == me));
        let sent = new.filter(|&pid| chosen(pid) && process::kill_process(pid, signal).is_ok()).count();
        // One may have forked just before it stopped. Only STOP is sure to put an end to that.
        if sent == 0 || signal != Signal::STOP {
            return;
        }
    }
}

/// Ends every child but those `spared`, then the children that they leave, and so on.
pub(super) fn end(spared: &[Pid], grace: Duration, was_asked: impl Fn(Pid) -> bool) {
    let start = Instant::now();
    let mut asked = HashSet::new();
    let mut spared = spared.to_vec();
    loop {
        let mut left = children();
        left.retain(|child| !spared.contains(child));
        if left.is_empty() {
            return;
        }
        for child in left {
            let sent = if start.elapsed() >= grace {
                process::kill_process(child, Signal::KILL)
            } else if asked.insert(child) && !was_asked(child) {
                process::kill_process(child, Signal::TERM)
            } else {
                Ok(())
            };
            if let Err(error) = sent {
                super::say(format_args!("cannot end process {}: {error}", child.as_raw_nonzero()));
                spared.push(child);
            }
            let _ = process::waitpid(Some(child), WaitOptions::NOHANG);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
