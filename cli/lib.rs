//! The `ringway` command: launches, benchmarks and diagnoses Ringway jobs.
//!
//! This is a library only so that the Python package can offer the same command. It has no stable interface;
//! programs use the `ringway` crate.

mod bench;
mod card;
mod check;
mod doctor;
mod member;
mod mpi;
mod payload;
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
use ringway::{Config, Origin};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Where the command is, if it is part of the Python package and no executable of its own.
pub struct Package<'a> {
    /// The words that start it.
    pub command: Vec<OsString>,
    /// The folder of the MPI libraries.
    pub mpi_folder: &'a Path,
}

/// This command as it is installed, and as it was called.
struct Installation {
    command: Vec<OsString>,
    arguments: Vec<OsString>,
    libraries: mpi::Libraries,
}

/// Runs a command line, whose first word is the program's name, and gives the exit code.
///
/// It must be all that the process does: it forks, takes over signals, and may start itself again as the ranks of a job.
pub fn main(words: Vec<OsString>, package: Option<Package<'_>>) -> u8 {
    let code = match Command::try_parse_from(&words) {
        Ok(command) => command.execute(&Installation::new(package, words)).unwrap_or_else(complain),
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
    Check(check::Args),
    Bench(bench::Args),
    Stats(stats::Args),
    Top(top::Args),
    Trace(trace::Args),
    /// One host's part of `ringway run --hosts`
    #[command(hide = true)]
    Agent,
}

impl Command {
    fn execute(self, installation: &Installation) -> anyhow::Result<u8> {
        match self {
            Self::Run(args) => run::main(args, installation),
            Self::Mpi(args) => mpi::main(args, &installation.libraries),
            Self::Doctor(args) => doctor::main(args),
            Self::Check(args) => check::main(args, installation),
            Self::Bench(args) => bench::main(args, installation),
            Self::Stats(args) => stats::main(args),
            Self::Top(args) => top::main(args),
            Self::Trace(args) => trace::main(args),
            Self::Agent => run::agent::main(installation),
        }
    }
}

impl Installation {
    fn new(package: Option<Package<'_>>, words: Vec<OsString>) -> Self {
        Self {
            libraries: mpi::Libraries::new(package.as_ref().map(|package| package.mpi_folder)),
            command: match package {
                Some(package) => package.command,
                None => vec![std::env::current_exe().map_or(words[0].clone(), Into::into)],
            },
            arguments: words[1..].to_vec(),
        }
    }

    /// The words that start this command with these arguments.
    fn command(&self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Vec<OsString> {
        self.command.iter().cloned().chain(arguments.into_iter().map(Into::into)).collect()
    }
}

/// The text of a setting, unless it is left to its default.
fn setting(config: &Config, name: &str) -> Option<String> {
    let mut given = config.settings().into_iter().filter(|setting| setting.origin != Origin::Default);
    given.find(|setting| setting.name == name).map(|setting| setting.value)
}

/// Lets this process open as many descriptors as it may, and gives the limit that the user had set.
fn raise_descriptor_limit() -> Rlimit {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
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
