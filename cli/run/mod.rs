//! `ringway run`: starts the ranks of a job on this machine, and leaves no process behind.
//!
//! A process cannot tidy up after its own SIGKILL, so there are two. The launcher, which the user started,
//! forks a supervisor and passes signals to it. The supervisor is the ranks' parent, and adopts their orphans.
//! Whichever of the two dies, the other ends the job.

mod binding;
mod engines;
mod history;
mod labels;
mod orphans;
mod ranks;
mod relay;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;
use std::{fmt, panic};

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use ringway::Config;
use rustix::process::{self, Pid, WaitOptions};

pub(crate) use binding::Binding;
use relay::Relay;
use signals::SignalQueue;

use crate::mpi;

/// Far more than one machine can usefully run, and few enough that a typing error does no harm.
const MOST_RANKS: u64 = 4096;

/// Start the ranks of a job on this machine
///
/// The ranks meet over loopback. Rank 0 reads standard input, and all share standard output and error.
/// When a rank fails the others are ended, and the exit status is that of the rank that failed first
/// (128 + N for signal N). Signals such as Ctrl-C are passed on. No process of the job outlives this command.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    ranks: usize,
    /// Run a program that was built for another MPI on Ringway's, as `ringway mpi` does
    #[arg(long)]
    mpi: bool,
    /// Let the other ranks outlive one that fails
    #[arg(long)]
    keep_going: bool,
    /// Keep the ranks' lines of output whole, and begin each with its rank
    #[arg(long)]
    label: bool,
    /// Which CPUs each rank gets. With more ranks than CPUs, none is bound
    #[arg(long, value_enum, default_value = "share")]
    bind: Binding,
    /// How long a rank that has given up has to exit, and a process that was asked to end before it is killed
    #[arg(long, value_name = "SECONDS", default_value_t = Launch::GRACE_S)]
    grace: u32,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn main(args: Args, libraries: &mpi::Libraries) -> Result<u8> {
    check_size(args.ranks)?;
    let launch = Launch {
        variable: args.mpi.then(|| mpi::environment(&args.command[0], libraries)).transpose()?,
        label: args.label,
        keep_going: args.keep_going,
        grace: Duration::from_secs(args.grace.into()),
        ..Launch::new(args.command[0].clone(), args.command, args.ranks)
    };
    launch.bind(args.bind, args.ranks)?.run()
}

/// Refuses to replace the size of a job that the user has described by hand, perhaps one of several machines.
fn check_size(ranks: usize) -> Result<()> {
    // The ranks report what is wrong with the settings, if they use them at all.
    let settings = Config::from_env().map(|config| config.settings()).unwrap_or_default();
    let size = settings.iter().find(|setting| setting.name == "size");
    match size.and_then(|size| size.value.replace('_', "").parse::<usize>().ok()) {
        Some(size) if size != ranks && !engines::is_supervised() => bail!(
            "-n {ranks} contradicts the setting `size` (RINGWAY_SIZE), which is {size}. `ringway run` starts a \
             whole job on this machine: unset it, or start each rank yourself with its RINGWAY_RANK"
        ),
        _ => Ok(()),
    }
}

pub(crate) fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MOST_RANKS).into()
}

/// A job to start on this machine.
pub(crate) struct Launch {
    program: OsString,
    /// The first is the name that the program sees as its own.
    arguments: Vec<OsString>,
    /// One more for the ranks' environment.
    variable: Option<(&'static str, OsString)>,
    ranks: usize,
    /// The CPUs of the first ranks. The rest are not bound.
    cpus: Vec<Vec<usize>>,
    keep_going: bool,
    label: bool,
    grace: Duration,
}

impl Launch {
    const GRACE_S: u32 = 5;

    pub(crate) fn new(program: OsString, arguments: Vec<OsString>, ranks: usize) -> Self {
        let grace = Duration::from_secs(Self::GRACE_S.into());
        Self {
            program,
            arguments,
            variable: None,
            ranks,
            cpus: Vec::new(),
            keep_going: false,
            label: false,
            grace,
        }
    }

    /// Divides the CPUs among the first `ranks` ranks.
    pub(crate) fn bind(self, binding: Binding, ranks: usize) -> Result<Self> {
        Ok(Self { cpus: binding.plan(ranks).context("cannot read this process's CPUs")?, ..self })
    }

    /// Runs the job to its end, and gives its exit code.
    pub(crate) fn run(&self) -> Result<u8> {
        let signal_queue = SignalQueue::open().context("cannot watch for signals")?;
        let launcher = process::getpid();
        // A shell that ran `exec` may have left children here, which are no part of the job.
        let bystanders = orphans::children();
        orphans::adopt()?;
        let mut relay = Relay::new(&signal_queue);
        // SAFETY: the process has no other threads (see `crate::main`), so the child may do anything.
        let forked = unsafe { libc::fork() };
        if forked < 0 {
            return Err(io::Error::last_os_error()).context("cannot fork");
        }
        let Some(supervisor) = Pid::from_raw(forked) else { self.become_supervisor(launcher, &signal_queue) };

        let status = loop {
            if let Some((_, status)) = process::waitpid(Some(supervisor), WaitOptions::NOHANG)? {
                break status;
            }
            relay.poll(supervisor);
        };
        drop(relay);
        match status.exit_status() {
            Some(code) => Ok(code as u8),
            None => {
                orphans::end(&bystanders, Duration::ZERO, |_| false);
                bail!("the process that supervised the ranks was killed, so the job was ended")
            }
        }
    }

    fn become_supervisor(&self, launcher: Pid, signal_queue: &SignalQueue) -> ! {
        let supervise = || {
            supervisor::run(self, launcher, signal_queue).unwrap_or_else(|error| {
                say(format_args!("{error:#}"));
                1
            })
        };
        let code = panic::catch_unwind(supervise).unwrap_or(101);
        // SAFETY: always sound. Returning instead would run the caller's remaining code a second time.
        unsafe { libc::_exit(code.into()) }
    }
}

/// Writes a line in one piece, so that the ranks' output cannot split it. Nobody may be listening any more.
fn say(message: fmt::Arguments) {
    let _ = io::stderr().write_all(format!("ringway: {message}\n").as_bytes());
}
