//! The `ringway` command: launches, benchmarks and diagnoses Ringway jobs.
//!
//! This is a library only so that the Python package can offer the same command. It has no stable interface;
//! programs use the `ringway` crate.

mod bench;
mod doctor;
mod mpi;
mod run;
mod stats;
mod text;
mod top;
mod trace;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use clap::Parser;

/// Runs a command line, whose first word is the program's name, and gives the exit code.
///
/// It must be all that the process does: it forks, takes over signals, and may start the process's own
/// command line again as the ranks of a job. `mpi_folder` has the MPI libraries, if they are not near the executable.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>, mpi_folder: Option<&Path>) -> u8 {
    let code = match Command::try_parse_from(args) {
        Ok(command) => command.execute(&mpi::Libraries::new(mpi_folder)).unwrap_or_else(complain),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { 2 } else { 0 }
        }
    };
    // Under Python, nothing else flushes Rust's buffer.
    let _ = io::stdout().flush();
    code
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeExample;

/// Launch, benchmark and diagnose Ringway jobs
#[derive(Parser)]
#[command(name = "ringway", bin_name = "ringway", version)]
enum Command {
    Run(run::Args),
    Mpi(mpi::Args),
    Doctor(doctor::Args),
    Bench(bench::Args),
    Stats(stats::Args),
    Top(top::Args),
    Trace(trace::Args),
}

impl Command {
    fn execute(self, libraries: &mpi::Libraries) -> anyhow::Result<u8> {
        match self {
            Self::Run(args) => run::main(args, libraries),
            Self::Mpi(args) => mpi::main(args, libraries),
            Self::Doctor(args) => doctor::main(args),
            Self::Bench(args) => bench::main(args),
            Self::Stats(args) => stats::main(args),
            Self::Top(args) => top::main(args),
            Self::Trace(args) => trace::main(args),
        }
    }
}

/// Reads a time on the command line: a number of seconds, or a duration with its unit, as a setting takes it.
fn parse_seconds(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => ringway::units::parse_duration(text),
    }
}

/// Draws bytes from the kernel's generator, which never cuts a request of up to 256 short.
fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

/// Prints an error, and gives the exit status for it.
fn complain(error: anyhow::Error) -> u8 {
    // A reader such as `head` has seen enough, which is no news to the user.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "ringway: {error:#}");
    }
    1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_in_seconds_unless_it_has_a_unit() {
        assert_eq!(["1.5", "1.5s", "1500ms"].map(parse_seconds), [Some(Duration::from_millis(1500)); 3]);
        assert_eq!(["", "-1", "nan", "inf", "1 fortnight"].map(parse_seconds), [None; 5]);
    }
}
