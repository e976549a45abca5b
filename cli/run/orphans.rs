//! Finds and ends what the ranks leave behind.

use std::collections::HashSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions};

/// From now on, a descendant whose parent dies becomes this process's child.
pub(super) fn adopt() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphaned processes")
}

/// This process's children. Only it can reap them, so their ids cannot pass to a stranger meanwhile.
pub(super) fn children() -> Vec<Pid> {
    let me = process::getpid();
    let all = fs::read_dir("/proc").into_iter().flatten().flatten();
    all.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|&pid| parent_of(pid) == Some(me))
        .collect()
}

/// Ends every child but those `spared`, then the children that they leave, and so on.
pub(super) fn end(spared: &[Pid], grace: Duration) {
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
            } else if asked.insert(child) {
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

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    // The fields are "pid (name) state parent", and the name may hold any bytes.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    Pid::from_raw(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()?)
}
