//! `ringway bench`: the reference workloads, written against the public interface alone.
//!
//! `benches/scenarios.c` does the same work with MPI, so a change to a workload here belongs there too.

mod agreement;
mod meter;
mod plan;
mod plot;
mod report;
mod setup;
mod sweep;
mod trial;
mod workloads;

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use ringway::{Config, Engine};

use crate::Installation;
use crate::member::{MemberArgs, PlotFile};
use crate::run::{self, Binding, Cluster, HostList, Launch, Policy, Program, Site};
use plan::Plan;
use report::Report;
use sweep::Sweep;
use trial::Team;
use workloads::{Buffers, Polling, Workload};

/// Measure latency, bandwidth, overlap and CPU cost
///
/// With no workload, it runs a quick set. It starts its own ranks on this machine or on --hosts, unless a launcher or
/// RINGWAY_RANK and RINGWAY_SIZE have made it a rank of a job.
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
    /// Run for this long, and print a line each second
    #[arg(long, value_name = "N", requires = "workload", conflicts_with = "count", value_parser = parse_seconds)]
    seconds: Option<u32>,
    #[command(flatten)]
    member: MemberArgs,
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
    /// For stream: each rank of the first half sends to one of the second, all at once, and the figures are their sum
    #[arg(long, requires = "workload")]
    pairs: bool,
    /// For latency: poll for each message with this call, and never wait
    #[arg(long, value_enum, value_name = "CALL", requires = "workload")]
    polling: Option<Polling>,
    /// Which CPUs each rank gets [default: core on this machine, share on --hosts, and under a launcher what that has chosen]
    #[arg(long, value_enum)]
    bind: Option<Binding>,
    /// Given to the ranks that this command starts on this machine
    #[arg(long, hide = true)]
    bound: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Draw the figures against the message size, the depth or the time, as SVG
    #[arg(long, value_name = "FILE.svg", requires = "workload", value_parser = PlotFile::parser())]
    plot: Option<PathBuf>,
}

pub(crate) fn main(args: Args, installation: &Installation) -> Result<u8> {
    let config = Config::from_env()?;
    // The settings have the last word on where the measuring thread runs.
    let by_default = |binding| crate::setting(&config, "compute_cores").is_none().then_some(binding);
    if let Some(hosts) = args.member.hosts()? {
        return start_on(&hosts, &args, installation);
    }
    // Only the engine knows every launcher, so it says whether this process is one rank of several.
    if Engine::job_size(&config)? == 1 {
        return start_here(
            args.bind.or(by_default(Binding::Core)).unwrap_or(Binding::None),
            &args,
            installation,
        );
    }
    let binding =
        args.bind.or(args.member.results_to().and(by_default(Binding::Share))).filter(|_| !args.bound);
    let engine =
        Engine::start_binding(config, |rank, size| binding.map_or(Ok(()), |it| it.apply(rank, size)))?;
    if let Err(error) = measure(&engine, &args) {
        // Say it before the engine is dropped: that fails the other ranks, and the launcher then ends this one.
        return Ok(crate::complain(error.context(format!("rank {}", engine.world().rank()))));
    }
    engine.close()?;
    Ok(0)
}

fn start_here(binding: Binding, args: &Args, installation: &Installation) -> Result<u8> {
    let plan = Plan::new(args)?;
    let ranks = args.ranks.unwrap_or(plan.ranks().default);
    let mut program = Program { bound_ranks: plan.busy_ranks(ranks)?, ..installation.as_rank(binding) };
    program.command.push("--bound".into());
    Launch { program, site: Site::Here(ranks), policy: Policy::default() }.run(installation)
}

fn start_on(hosts: &HostList, args: &Args, installation: &Installation) -> Result<u8> {
    let (plan, one_each) = (Plan::new(args)?, hosts.one_rank_each()?);
    let allotments = match args.ranks {
        // However many slots the first host has, a pair is to span two.
        None if plan.ranks().most == 2 && one_each.len() > 1 => one_each,
        ranks => hosts.deal(ranks.unwrap_or(hosts.slots().max(plan.ranks().fewest)))?,
    };
    plan.busy_ranks(allotments.iter().map(|host| host.ranks).sum())?;
    let plot = args.plot.as_deref().map(PlotFile::open).transpose()?;
    let (code, svg) = installation.run_on(Cluster::new(allotments, None, &[])?, Policy::default())?;
    plot.filter(|_| code == 0).map_or(Ok(()), |plot| plot.write(&svg)).map(|()| code)
}

fn measure(engine: &Engine, args: &Args) -> Result<()> {
    let world = engine.world();
    agreement::check(&world, args)?;
    let (plan, ranks) = (Plan::new(args)?, args.ranks.unwrap_or(world.size()));
    ensure!(ranks == world.size(), "--ranks {ranks}: the launcher started {} ranks", world.size());
    let report = Mutex::new((world.rank() == 0).then(|| Report::new(&plan, args)).transpose()?);
    let lock = || report.lock().expect("no thread has panicked");
    let add = |record| lock().as_mut().map_or(Ok(()), |report| report.add(record));
    let team = Team::assemble(engine, plan.busy_ranks(world.size())?, &add)?;
    if team.is_busy() {
        for (number, case) in plan.cases().iter().enumerate() {
            lock().iter().for_each(|report| report.begin(number, case));
            team.measure(case)?;
        }
    }
    team.dismiss()?;
    lock().take().map_or(Ok(()), Report::finish)
}

fn parse_seconds(text: &str) -> Result<u32, &'static str> {
    let seconds = crate::parse_seconds(text).map(|time| time.as_secs_f64().ceil());
    let seconds = seconds.filter(|seconds| (1.0..=1e6).contains(seconds));
    seconds.map(|seconds| seconds as u32).ok_or("expected a number of seconds, from 1 to 1000000")
}
