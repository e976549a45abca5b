//! `ringway stats`: prints the statistics of a running rank, or of its whole job.

pub(crate) mod holdups;
mod job;
mod overview;
mod query;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) use self::job::{HasLeft, Job};
use self::overview::Overview;
pub(crate) use self::query::{Listener, ask_all, listeners_on_host};
use crate::text::printable;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Print the queues and counters of a running rank
///
/// A thread of the engine answers, so it works while the program computes or hangs. The rank must be
/// this user's, on this host. `ringway top` lists the ranks with their process ids.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The rank's process id
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: u32,

    /// Show every rank of its job, on all hosts, and what holds the job up
    #[arg(long)]
    job: bool,

    /// Print one JSON object, on one line, for each engine in the process
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(Args { pid, job, json }: Args) -> Result<u8> {
    let listeners = query::listeners_of(pid)?;
    if job {
        for listener in listeners {
            let job = Job::of(listener, ANSWER_TIMEOUT).with_context(|| {
                format!("process {pid} cannot say where its job is, but any other rank can")
            })?;
            let overview = Overview::take(&job);
            io::stdout().write_all(if json { overview.to_json() } else { overview.to_text() }.as_bytes())?;
        }
        return Ok(0);
    }
    for answer in ask_all(&listeners, ANSWER_TIMEOUT) {
        let answer = answer.with_context(|| format!("process {pid}"))?;
        // The line is passed on as it came, since a newer engine may know more fields than this command.
        let text = if json { answer.line } else { answer.stats.to_string() };
        for line in text.lines() {
            writeln!(io::stdout(), "{}", printable(line))?;
        }
    }
    Ok(0)
}
