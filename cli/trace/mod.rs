//! `ringway trace`: merges the ranks' traces into a timeline, a plot and an account of the waiting.
//!
//! No file is held in memory. Each is first surveyed alone (`rank`). Then all are read side by side (`merge`): once
//! to compare their clocks if those differ, and once for the outputs.

mod clocks;
mod culprits;
mod delays;
mod file;
mod in_flight;
mod job;
mod merge;
mod message;
mod numbers;
mod rank;
mod record;
mod replay;
mod report;
mod rows;
mod steps;
mod timeline;
mod waits;

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::in_flight::InFlight;
use self::job::Job;
use self::merge::Event;
use self::message::{NEVER, Span, seconds};
use self::report::Tally;
use self::timeline::Timeline;

/// Name the rank that a traced job waited for, and show where its waiting time went
///
/// Run the job with RINGWAY_TRACE=DIR first, and gather every host's files in that folder. This writes
/// DIR/timeline.json, for https://ui.perfetto.dev, and DIR/in-flight.svg.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder of the ranks' traces
    dir: PathBuf,

    /// Which job, if the folder holds several [default: the latest]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,

    /// Leave out what came before this time, counted from the job's start
    #[arg(long, value_name = "SECONDS", value_parser = parse_time)]
    from: Option<i64>,

    /// Leave out what came after this time
    #[arg(long, value_name = "SECONDS", value_parser = parse_time)]
    to: Option<i64>,

    /// The most messages in the timeline. Each takes about 700 bytes, and a browser must hold them all
    #[arg(long, value_name = "MESSAGES", default_value_t = 200_000)]
    limit: usize,

    /// Print the whole report as one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<u8> {
    let (from, to) = (args.from.unwrap_or(0), args.to.unwrap_or(NEVER));
    ensure!(from < to, "--from must be less than --to");
    let mut job = Job::load(&args.dir, args.job.as_deref())?;
    ensure!(from <= job.end, "--from is after the end of the trace, at {:.6} s", seconds(job.end));
    let window = Span { from, to: to.min(job.end) };

    let drawn = timeline::first_messages(&job, window, args.limit);
    if drawn.to < window.to {
        job.notes.push(format!(
            "the timeline stops at {:.6} s, after {} messages; --from, --to and --limit choose others",
            seconds(drawn.to),
            args.limit
        ));
    }

    // SAFETY: it installs no handler. A write past the limit on file size then fails, instead of ending the
    // process.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let (timeline_path, plot_path) = (args.dir.join("timeline.json"), args.dir.join("in-flight.svg"));
    let (mut tally, mut in_flight) = (Tally::new(&job, window), InFlight::new(&job, window));
    let mut timeline = File::create(&timeline_path)
        .and_then(|file| Timeline::begin(&job, drawn, BufWriter::with_capacity(1 << 20, file)));
    merge::run(&job.ranks, in_flight.end(), |event| match event {
        Event::Message(message) => {
            tally.add(message);
            in_flight.add(message);
            unless_failed(&mut timeline, |timeline| timeline.add(message));
        }
        Event::Retransmits { rank, time, peer, segments } => {
            tally.add_retransmits(rank, time, peer, segments);
            unless_failed(&mut timeline, |timeline| timeline.add_retransmits(rank, time, peer, segments));
        }
        Event::Checkpoint(open) => {
            tally.summarise(open);
            in_flight.summarise(open);
        }
        Event::Beacon { .. } => {}
    });
    let pictures = [
        kept(&timeline_path, timeline.and_then(Timeline::finish)),
        kept(&plot_path, fs::write(&plot_path, in_flight.draw()?)),
    ];

    let (report, mut out) = (tally.finish(), BufWriter::new(io::stdout().lock()));
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        let written = pictures.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let text = if written.is_empty() { report.to_string() } else { format!("{report}\nWrote {written}") };
        for line in text.lines() {
            writeln!(out, "{}", crate::text::printable(line))?;
        }
    }
    out.flush()?;
    Ok(0)
}

/// Keeps the first error in place of the output.
fn unless_failed<T>(output: &mut io::Result<T>, write: impl FnOnce(&mut T) -> io::Result<()>) {
    if let Ok(Err(error)) = output.as_mut().map(write) {
        *output = Err(error);
    }
}

/// The picture's name, if it was written. The report does not depend on it, so a failure is only printed.
fn kept(path: &Path, written: io::Result<()>) -> Option<String> {
    let Err(error) = written else { return Some(path.display().to_string()) };
    // Part of a picture is of no use, and takes room that a running job's traces need.
    if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
        && path.is_file()
    {
        let _ = fs::remove_file(path);
    }
    let _ = writeln!(io::stderr(), "ringway: cannot write {}: {error}", path.display());
    None
}

fn parse_time(text: &str) -> Result<i64, &'static str> {
    let time = crate::parse_seconds(text).filter(|time| time.as_secs() < 1_000_000_000);
    time.map(|time| time.as_nanos() as i64).ok_or("expected a number of seconds, such as 1.25")
}
