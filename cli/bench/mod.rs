//! `ringway bench`: the reference workloads, written against the public interface alone.
//!
//! `benches/scenarios.c` does the same work with MPI, so a change to a workload here belongs there too.

mod meter;
mod payload;
mod plan;
mod plot;
mod report;
mod sweep;
mod trial;
mod workloads;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use ringway::{Config, Engine};

use crate::run::{self, Binding, Launch};
use plan::Plan;
use report::Report;
use sweep::Sweep;
use trial::Team;
use workloads::{Buffers, Polling, Workload};

/// Measure latency, bandwidth, overlap and CPU cost
///
/// With no workload, it runs a quick set. It starts its own ranks on this machine, unless a launcher or
/// RINGWAY_RANK and RINGWAY_SIZE have made it a rank of a job: that is how to measure between two nodes.
/// Settings come from RINGWAY_ variables, as for any program. Every payload is checked.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure
    #[arg(value_parser = workloads::parser())]
    workload: Option<&'static Workload>,
    /// Message sizes: one (64KiB), a list (25,2500), or a range that doubles (1..64MiB)
    #[arg(long, value_name = "B", requires = "workload", value_parser = Sweep::of_sizes)]
    bytes: Option<Sweep>,
    /// How long to run, in the workload's own unit. Most run for about half a second by default
    #[arg(long, value_name = "N", requires = "workload", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// How many ranks to start. Those that a workload does not use connect to the others, and stay idle
    #[arg(long, value_name = "N", value_parser = run::rank_count())]
    ranks: Option<usize>,
    /// For depth: how many unrelated entries wait in the queue; a list or range too
    #[arg(long, value_name = "N", requires = "workload", value_parser = Sweep::of_depths)]
    depth: Option<Sweep>,
    /// For stream: where the buffers come from
    #[arg(long, value_enum, requires = "workload", default_value = "reused")]
    buffers: Buffers,
    /// For stream: both ranks send at once, and the figures are their sum
    #[arg(long, requires = "workload")]
    both_ways: bool,
    /// For latency: poll for each message with this call, and never wait
    #[arg(long, value_enum, value_name = "CALL", requires = "workload")]
    polling: Option<Polling>,
    /// Which CPUs each rank gets, when this command starts them
    #[arg(long, value_enum, default_value = "core")]
    bind: Binding,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Draw the figures against the message size or the depth, as SVG
    #[arg(long, value_name = "FILE.svg", requires = "workload", value_parser = plot::path_parser())]
    plot: Option<PathBuf>,
}

pub(crate) fn main(args: Args) -> Result<u8> {
    let plan = Plan::new(&args)?;
    let ranks = args.ranks.unwrap_or(plan.default_ranks());
    plan.busy_ranks(ranks)?;

    // Only the engine knows every launcher, so it says whether this process is one rank of several.
    let config = Config::from_env()?;
    if Engine::job_size(&config)? == 1 {
        return own_command_line(ranks)?.bind(args.bind, plan.busy_ranks(ranks)?)?.run();
    }
    let engine = Engine::start(config)?;
    let world = engine.world();
    ensure!(
        args.ranks.is_none_or(|ranks| ranks == world.size()),
        "--ranks {ranks}: the launcher started {} ranks",
        world.size()
    );
    if let Err(error) = measure(&engine, &plan, &args) {
        // Say it before the engine is dropped: that fails the other ranks, and the launcher then ends this one.
        return Ok(crate::complain(error.context(format!("rank {}", world.rank()))));
    }
    engine.close()?;
    Ok(0)
}

fn measure(engine: &Engine, plan: &Plan, args: &Args) -> Result<()> {
    let world = engine.world();
    let mut report = (world.rank() == 0).then(|| Report::new(plan, args)).transpose()?;
    let team = Team::assemble(engine, plan.busy_ranks(world.size())?)?;
    if team.is_busy() {
        for case in plan.cases() {
            report.iter().for_each(|report| report.begin(case));
            let record = team.measure(case)?;
            if let Some(report) = &mut report {
                report.add(record)?;
            }
        }
    }
    team.dismiss()?;
    report.map_or(Ok(()), Report::finish)
}

/// This process's command line as the kernel has it, which under Python begins with the interpreter.
fn own_command_line(ranks: usize) -> Result<Launch> {
    let line = fs::read("/proc/self/cmdline").context("cannot read /proc/self/cmdline to start the ranks")?;
    let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|&byte| byte == 0);
    let arguments = words.map(|word| OsStr::from_bytes(word).to_owned()).collect();
    Ok(Launch::new(env::current_exe()?.into(), arguments, ranks))
}
