//! `ringway stats`: prints a running rank's statistics.

mod query;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) use self::query::{Listener, ask_all, listeners_on_host};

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

    /// Print one JSON object, on one line, for each engine in the process
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(Args { pid, json }: Args) -> Result<u8> {
    for answer in ask_all(&query::listeners_of(pid)?, ANSWER_TIMEOUT) {
        let answer = answer.with_context(|| format!("process {pid}"))?;
        // The line is passed on as it came, since a newer engine may know more fields than this command.
        let text = if json { answer.line } else { answer.stats.to_string() };
        for line in text.lines() {
            writeln!(io::stdout(), "{}", line.replace(char::is_control, " "))?;
        }
    }
    Ok(0)
}
