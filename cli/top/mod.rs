//! `ringway top`: a live table of this host's ranks.

mod rows;
mod screen;
mod table;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;

use self::rows::Sample;
use self::screen::Screen;
use crate::stats::{ask_all, listeners_on_host};

const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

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

    /// Print the table once, and leave
    #[arg(long)]
    once: bool,
}

pub(crate) fn main(Args { interval, once }: Args) -> Result<u8> {
    let mut before = sample()?;
    if once || !io::stdout().is_terminal() {
        std::thread::sleep(if before.is_empty() { Duration::ZERO } else { interval });
        for line in table::lines(&rows::compare(&before, &sample()?), None) {
            writeln!(io::stdout(), "{line}")?;
        }
        return Ok(0);
    }
    let (screen, mut rows) = (Screen::open()?, rows::compare(&before, &before));
    let mut pause = interval.min(FIRST_INTERVAL);
    while screen.show(pause, |size| table::lines(&rows, Some(size)))? {
        let now = sample()?;
        (rows, pause) = (rows::compare(&before, &now), interval);
        before = now;
    }
    Ok(0)
}

fn sample() -> Result<Sample> {
    let listeners = listeners_on_host()?;
    let answers = ask_all(&listeners, ANSWER_TIMEOUT).into_iter();
    Ok(listeners.into_iter().zip(answers.map(|answer| answer.map(|answer| answer.stats))).collect())
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let interval =
        crate::parse_seconds(text).filter(|interval| (0.1..=3600.0).contains(&interval.as_secs_f64()));
    interval.ok_or("expected a number of seconds from 0.1 to 3600")
}
