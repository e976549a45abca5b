//! `ringway top`: a live table of this host's ranks, or of their whole jobs.

mod rows;
mod sample;
mod screen;
mod table;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;

use self::sample::Sampler;
use self::screen::Screen;
use self::table::Table;

/// The first rates come sooner than the later ones.
const FIRST_INTERVAL: Duration = Duration::from_millis(300);

/// Watch this host's ranks: rates, backlog and retransmits
///
/// A rank that holds up the others is marked with `>`. Press q to leave. Without a terminal it prints
/// the table once.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Seconds between updates, over which the rates are taken
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_interval)]
    interval: Duration,

    /// Show every rank of the jobs that have a rank here, on all hosts, and what holds them up
    #[arg(long)]
    job: bool,

    /// Print the table once, and leave
    #[arg(long)]
    once: bool,
}

pub(crate) fn main(Args { interval, job, once }: Args) -> Result<u8> {
    let mut sampler = Sampler::new(job);
    let mut before = sampler.sample()?;
    if once || !io::stdout().is_terminal() {
        std::thread::sleep(if before.is_empty() { Duration::ZERO } else { interval });
        for line in Table::new(&before, &sampler.sample()?).lines(None) {
            writeln!(io::stdout(), "{line}")?;
        }
        return Ok(0);
    }
    let (screen, mut table) = (Screen::open()?, Table::new(&before, &before));
    let mut pause = interval.min(FIRST_INTERVAL);
    while screen.show(pause, |size| table.lines(Some(size)))? {
        let now = sampler.sample()?;
        (table, pause) = (Table::new(&before, &now), interval);
        before = now;
    }
    Ok(0)
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let interval =
        crate::parse_seconds(text).filter(|interval| (0.1..=3600.0).contains(&interval.as_secs_f64()));
    interval.ok_or("expected a number of seconds from 0.1 to 3600")
}
