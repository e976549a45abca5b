//! `ringway run`: starts the ranks of a job, here or through ssh, and leaves no process behind.
//!
//! One supervisor decides when and how the job ends. Its ranks are either its own children (`local`), or those of an agent on
//! each host (`remote`).

mod binding;
mod engines;
mod guard;
mod history;
mod hosts;
mod joins;
mod local;
mod orphans;
mod output;
mod pipes;
mod ranks;
mod relay;
mod remote;
mod signals;
mod starter;
mod supervisor;

use std::ffi::OsString;
use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use ringway::Config;

pub(crate) use binding::Binding;
pub(crate) use hosts::{Allotment, HostArgs, HostList};
use local::LocalRanks;
use remote::RemoteRanks;
pub(crate) use remote::{Absent, Cluster, agent};
pub(crate) use starter::Program;
use starter::{Meeting, Starter};

use crate::Installation;

/// Far more than one machine can usefully run, and few enough that a typing error does no harm.
const MOST_RANKS_HERE: usize = 4096;
const MOST_RANKS: usize = 1 << 16;

const GRACE_S: u32 = 5;

/// Start the ranks of a job, on this machine or on several through ssh
///
/// Rank 0 reads standard input, and all share standard output and error.
/// When a rank fails the others are ended, and the exit status is that of the rank that failed first
/// (128 + N for signal N). Signals such as Ctrl-C are passed on. No process of the job outlives this command.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("several").args(["hosts", "hostfile", "nodes"]))]
pub(crate) struct Args {
    /// How many ranks the job has, over all hosts [default with --hosts or --hostfile: one for each slot]
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count(), required_unless_present = "host_list")]
    ranks: Option<usize>,
    #[command(flatten)]
    hosts: HostArgs,
    /// Start only this node's block of a job of so many nodes. Run the same on each, with its own --node-rank
    #[arg(long, value_name = "N", value_parser = rank_count(), requires_all = ["node_rank", "root"])]
    nodes: Option<usize>,
    /// This node's number, from 0
    #[arg(long, value_name = "N", requires = "nodes")]
    node_rank: Option<usize>,
    /// Where the ranks meet: the first node, and a free port there
    #[arg(long, value_name = "HOST:PORT", requires = "several")]
    root: Option<String>,
    /// Take this variable along to the hosts too, beside the settings, PATH, LD_LIBRARY_PATH and PYTHONPATH
    #[arg(short = 'x', long, value_name = "NAME", requires = "host_list")]
    export: Vec<OsString>,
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
    #[arg(long, value_name = "SECONDS", default_value_t = GRACE_S)]
    grace: u32,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A job to start.
pub(crate) struct Launch {
    pub(crate) program: Program,
    pub(crate) site: Site,
    pub(crate) policy: Policy,
}

/// Where a job's ranks run.
pub(crate) enum Site {
    /// So many, all on this machine.
    Here(usize),
    /// Some on this machine. Somebody else starts the rest.
    Node(Meeting),
    Hosts(Cluster),
}

/// How a job ends.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    keep_going: bool,
    grace: Duration,
    /// The grace period begins when rank 0 has exited, or all ranks but one have.
    ends_with_leader: bool,
}

pub(crate) fn main(args: Args, installation: &Installation) -> Result<u8> {
    let site = site(&args)?;
    let program = Program { is_mpi: args.mpi, label: args.label, ..Program::new(args.command, args.bind) };
    let policy = Policy {
        keep_going: args.keep_going,
        grace: Duration::from_secs(args.grace.into()),
        ..Policy::default()
    };
    Launch { program, site, policy }.run(installation)
}

fn site(args: &Args) -> Result<Site> {
    if let Some(root) = &args.root {
        _ = Config::default().set("root", root).context("--root")?;
    }
    if let Some(hosts) = args.hosts.read()? {
        let size = args.ranks.unwrap_or(hosts.slots());
        check_size(size)?;
        return Ok(Site::Hosts(Cluster::new(hosts.deal(size)?, args.root.clone(), &args.export)?));
    }
    let size = args.ranks.expect("it is required without hosts");
    check_size(size)?;
    let (nodes, node) = (args.nodes.unwrap_or(1), args.node_rank.unwrap_or(0));
    ensure!(node < nodes, "--node-rank {node}: with --nodes {nodes}, it must be from 0 to {}", nodes - 1);
    ensure!(nodes <= size, "-n {size} is the size of the whole job, and too few for --nodes {nodes}");
    ensure!(
        size.div_ceil(nodes) <= MOST_RANKS_HERE,
        "-n {size}: a host may have {MOST_RANKS_HERE} ranks at most"
    );
    let Some(root) = args.root.clone() else { return Ok(Site::Here(size)) };
    let first = hosts::blocks(size, nodes).take(node).sum();
    let ranks = first..hosts::blocks(size, nodes).take(node + 1).sum();
    // Every node needs the same secret, so it is the user's. Without the variable, the ranks have a setting or the key file.
    Ok(Site::Node(Meeting { root, secret: std::env::var("RINGWAY_SECRET").ok(), size, ranks }))
}

/// Refuses to replace the size of a job that the user has described by hand, perhaps one of several machines.
fn check_size(ranks: usize) -> Result<()> {
    // The ranks report what is wrong with the settings, if they use them at all.
    let size = crate::setting(&Config::from_env().unwrap_or_default(), "size");
    match size.and_then(|size| size.replace('_', "").parse::<usize>().ok()) {
        Some(size) if size != ranks && !engines::is_supervised() => bail!(
            "-n {ranks} contradicts the setting `size` (RINGWAY_SIZE), which is {size}. -n is the size of the \
             whole job: unset it, or start each rank yourself with its RINGWAY_RANK"
        ),
        _ => Ok(()),
    }
}

pub(crate) fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MOST_RANKS as u64).into()
}

impl Launch {
    /// Runs the job to its end, and gives its exit code.
    pub(crate) fn run(self, installation: &Installation) -> Result<u8> {
        let Self { program, site, policy } = self;
        guard::run(|guard| {
            let (meeting, _reservation) = match site {
                Site::Hosts(cluster) => {
                    return match RemoteRanks::connect(cluster, program, installation, guard)? {
                        Ok(ranks) => supervisor::run(ranks, policy, guard),
                        Err(code) => Ok(code),
                    };
                }
                Site::Node(meeting) => (meeting, None),
                Site::Here(size) => {
                    Meeting::on_loopback(size).map(|(meeting, port)| (meeting, Some(port)))?
                }
            };
            let starter = Starter::new(program, meeting, &installation.libraries, guard.original_mask())?;
            supervisor::run(LocalRanks::new(starter, guard)?, policy, guard)
        })
    }
}

impl Policy {
    /// For a job whose rank 0 deals with failures, and may leave a rank behind that will never exit.
    pub(crate) fn outliving_failures(linger: Duration) -> Self {
        Self { keep_going: true, grace: linger, ends_with_leader: true }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self { keep_going: false, grace: Duration::from_secs(GRACE_S.into()), ends_with_leader: false }
    }
}

/// Writes a line in one piece, so that the ranks' output cannot split it. Nobody may be listening any more.
fn say(message: fmt::Arguments) {
    let _ = io::stderr().write_all(format!("ringway: {message}\n").as_bytes());
}
