//! `ringway mpi`: runs a program that was built for another MPI on Ringway's.

mod check;
mod libraries;
mod program;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

pub(crate) use self::libraries::Libraries;
use self::program::Program;

/// Run one rank of an MPI program on Ringway, under any launcher
///
/// The program must be built for MPICH's ABI or for MPI 5.0's standard one. It may also be a script, or a Python program that
/// uses mpi4py. On one machine, `ringway run --mpi` starts all the ranks.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run nothing, but list the calls that the program and its libraries import and Ringway lacks. Exit with 1 if there are any
    #[arg(long)]
    check: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn main(args: Args, libraries: &Libraries) -> Result<u8> {
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    if args.check {
        return check::main(&Program::find(program)?, libraries);
    }
    let error = Command::new(program).args(arguments).envs([environment(program, libraries)?]).exec();
    Err(error).with_context(|| format!("cannot start {program:?}"))
}

/// The variable that makes `program` run on Ringway.
pub(crate) fn environment(program: &OsString, libraries: &Libraries) -> Result<(&'static str, OsString)> {
    let variable = libraries.variable()?;
    // Starting it will say what is wrong with a program that cannot be read.
    Program::find(program).map_or(Ok(()), |program| program.refuse_own_mpi())?;
    Ok(variable)
}
