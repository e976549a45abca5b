//! `ringway trace`: merges the ranks' traces into a timeline, a plot and an account of the waiting.

mod clocks;
mod file;
mod in_flight;
mod job;
mod life;
mod replay;
mod report;
mod timeline;
mod waits;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::job::Job;
use self::life::{NEVER, Span};
use self::report::Report;

/// Show where a traced job's waiting time went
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
    ensure!(from <= job.end, "--from is after the end of the trace, at {:.6} s", life::seconds(job.end));
    let window = Span { from, to: to.min(job.end) };

    let (timeline, plot) = (args.dir.join("timeline.json"), args.dir.join("in-flight.svg"));
    let drawn = timeline::first_messages(&job, window, args.limit);
    if drawn.to < window.to {
        job.notes.push(format!(
            "the timeline stops at {:.6} s, after {} messages; --from, --to and --limit choose others",
            life::seconds(drawn.to),
            args.limit
        ));
    }
    create(&timeline, |out| Ok(timeline::write(&job, drawn, out)?))?;
    create(&plot, |out| Ok(out.write_all(in_flight::draw(&job, window)?.as_bytes())?))?;

    let report = Report::new(&job, window);
    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        for line in format!("{report}\nWrote {} and {}", timeline.display(), plot.display()).lines() {
            writeln!(out, "{}", line.replace(char::is_control, " "))?;
        }
    }
    out.flush()?;
    Ok(0)
}

fn create(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let write = || -> Result<()> {
        let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
        fill(&mut out)?;
        Ok(out.flush()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn parse_time(text: &str) -> Result<i64, &'static str> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| (0.0..1e9).contains(seconds));
    seconds.map(|seconds| (seconds * 1e9) as i64).ok_or("expected a number of seconds, such as 1.25")
}
