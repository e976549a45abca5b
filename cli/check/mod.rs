//! `ringway check`: measures between all the nodes of a job, and names those that stand out.
//!
//! Rank 0 conducts the rounds and gathers a [`Survey`]. Judging it needs no network, so with `--hosts` that happens where the
//! user is.

mod channel;
mod conductor;
mod facts;
mod judge;
mod pair;
mod path;
mod plot;
mod report;
mod survey;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringway::diagnosis::{Diagnosis, Reading};
use ringway::{Config, Engine, Error, StartupError};

use self::survey::Survey;
use crate::Installation;
use crate::member::{MemberArgs, PlotFile};
use crate::run::{Absent, Cluster, HostList, Policy};

/// What the ranks use where the user has set nothing. A check should not wait as long as a job does for a dead node, and ranks
/// that share a host should still use the network, on whatever CPU is free.
const SETTINGS: [(&str, &str); 4] =
    [("start_timeout", "30s"), ("peer_timeout", "10s"), ("shared_memory", "off"), ("cores", "none")];

const SSH_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a rank may outlive rank 0, or all the others.
const LINGER: Duration = Duration::from_secs(25);

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Measure between the nodes, and name those that stand out
///
/// Run it with --hosts, or under any launcher with one rank on each node. Every pair of nodes is measured both ways, in
/// rounds of disjoint pairs that take about a second each. The exit code is 0 if all is well, and otherwise 1.
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    member: MemberArgs,
    /// Give each node only so many partners, to be quick on a large cluster [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    rounds: Option<u32>,
    /// Print one JSON object, on one line
    #[arg(long)]
    json: bool,
    /// Draw bandwidth, latency and loss between the nodes, as SVG
    #[arg(long, value_name = "FILE.svg", value_parser = PlotFile::parser())]
    plot: Option<PathBuf>,
}

pub(crate) fn main(args: Args, installation: &Installation) -> Result<u8> {
    match args.member.hosts()? {
        Some(hosts) => start_on(&hosts, &args, installation),
        None => take_part(&args),
    }
}

fn start_on(hosts: &HostList, args: &Args, installation: &Installation) -> Result<u8> {
    let hosts = hosts.one_rank_each()?;
    ensure!(hosts.len() > 1, "a check needs at least two hosts");
    args.plot.as_deref().map(PlotFile::open).transpose()?;
    let names: Vec<_> = hosts.iter().map(|allotment| allotment.host.clone()).collect();
    let cluster = Cluster::new(hosts, None, &[])?.leaving_out_hosts_after(SSH_TIMEOUT);
    let (code, results) = installation.run_on(cluster, Policy::outliving_failures(LINGER))?;

    let absent: Vec<Absent> = results.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    // Rank 1 reports too if it is cut off from rank 0, which is believed if it still has company.
    let surveys = results.lines().filter_map(|line| serde_json::from_str::<Survey>(line).ok());
    let survey = match surveys
        .max_by_key(|survey| (survey.living().nth(1).is_some(), survey.nodes[0].failure.is_none()))
    {
        Some(survey) => survey,
        None if absent.len() == names.len() => Survey::default(),
        // The ranks have said why.
        None => return Ok(code.max(1)),
    };
    present(&survey.among(&names, &absent), args)
}

fn take_part(args: &Args) -> Result<u8> {
    let users = Config::from_env()?;
    let size = Engine::job_size(&users)?;
    ensure!(
        size > 1 || args.member.results_to().is_some(),
        "a check needs at least two nodes: give it --hosts a,b, or start it under a launcher with a rank on each node"
    );
    let facts = facts::gather(&users);
    crate::raise_descriptor_limit();
    let mut defaults = SETTINGS.into_iter().filter(|(name, _)| crate::setting(&users, name).is_none());
    let config = defaults.try_fold(users.clone(), |config, (name, value)| config.set(name, value))?;
    let engine = match Engine::start(config) {
        Err(Error::Startup(error)) => return report_absentees(error, size, &users, args),
        started => started?,
    };
    let code = conductor::take_part(&engine.world(), facts, args.rounds, |survey| deliver(survey, args));
    // What could not be delivered is among the findings.
    let _ = engine.close_timeout(CLOSE_TIMEOUT);
    code
}

/// The job cannot start without them, so that is all there is to find. The lowest rank that has come says it.
fn report_absentees(error: StartupError, size: usize, config: &Config, args: &Args) -> Result<u8> {
    let StartupError::Missing { ranks, waited, detail, .. } = &error else { return Err(error.into()) };
    let speaker = (0..size).find(|rank| !ranks.contains(rank)).map(|rank| Reading::Number(rank as u64));
    let own =
        Diagnosis::of(config).findings.into_iter().find(|it| (it.section, it.name) == ("launcher", "rank"));
    if own.map(|finding| finding.value) != speaker {
        return Err(error.into());
    }
    deliver(&Survey::without(size, ranks, &format!("it did not join within {waited:.0?}{detail}")), args)
}

fn deliver(survey: &Survey, args: &Args) -> Result<u8> {
    match args.member.results_to() {
        Some(path) => fs::write(path, serde_json::to_string(survey)? + "\n")
            .map(|()| 0)
            .context("cannot pass the results on"),
        None => present(survey, args),
    }
}

/// Gives the exit code.
fn present(survey: &Survey, args: &Args) -> Result<u8> {
    let suspects = judge::suspects(survey);
    let text =
        if args.json { report::to_json(survey, &suspects) } else { report::to_text(survey, &suspects) };
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()?;
    if let Some(path) = &args.plot {
        PlotFile::open(path)?.write(&plot::draw(survey, &suspects)?)?;
    }
    Ok(u8::from(!suspects.is_empty()))
}
