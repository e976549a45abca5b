//! For the commands that run as a job: how they start themselves on other hosts, and get their ranks' results back.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use ringway::{Config, Engine};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Installation;
use crate::run::{Binding, Cluster, HostArgs, HostList, Launch, Policy, Program, Site};

#[derive(clap::Args)]
pub(crate) struct MemberArgs {
    #[command(flatten)]
    hosts: HostArgs,
    /// Given to the ranks that this command starts on other hosts
    #[arg(long, hide = true)]
    results_to: Option<PathBuf>,
}

/// A picture that is yet to be drawn.
pub(crate) struct PlotFile<'a>(&'a Path);

impl MemberArgs {
    /// The hosts on which this process is to start the ranks.
    pub(crate) fn hosts(&self) -> Result<Option<HostList>> {
        let hosts = if self.results_to.is_none() { self.hosts.read()? } else { None };
        ensure!(
            hosts.is_none() || Engine::job_size(&Config::from_env()?)? == 1,
            "a launcher has started this process as a rank already; leave out either the launcher or the hosts"
        );
        Ok(hosts)
    }

    /// Where a rank writes what the command that started it is waiting for.
    pub(crate) fn results_to(&self) -> Option<&Path> {
        self.results_to.as_deref()
    }
}

impl Installation {
    /// This command again, as a rank.
    pub(crate) fn as_rank(&self, binding: Binding) -> Program {
        // An option that is added must not be taken for an operand.
        Program::new(self.command(self.arguments.iter().filter(|&word| word != "--")), binding)
    }

    /// Runs this command again on these hosts. Gives the job's exit code, and what its ranks wrote as their results.
    pub(crate) fn run_on(&self, cluster: Cluster, policy: Policy) -> Result<(u8, String)> {
        let mut file =
            File::from(memfd_create("results", MemfdFlags::CLOEXEC).context("cannot make a memory file")?);
        let site = Site::Hosts(cluster.with_results(file.try_clone()?));
        let code = Launch { program: self.as_rank(Binding::None), site, policy }.run(self)?;
        let mut results = String::new();
        file.rewind()
            .and_then(|()| file.read_to_string(&mut results))
            .context("cannot read the ranks' results")?;
        Ok((code, results))
    }
}

impl<'a> PlotFile<'a> {
    /// Refuses a name that promises another format. One with no extension, such as `/dev/stdout`, promises none.
    pub(crate) fn parser() -> impl TypedValueParser<Value = PathBuf> {
        PathBufValueParser::new().try_map(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match name.rsplit_once('.') {
                Some((stem, extension)) if !extension.eq_ignore_ascii_case("svg") => {
                    Err(format!("plots are drawn only as SVG; name the file {stem}.svg"))
                }
                _ => Ok(path),
            }
        })
    }

    /// Better to fail now than after a long measurement. An earlier plot stays until there is a new one.
    pub(crate) fn open(path: &'a Path) -> Result<Self> {
        let plot = Self(path);
        OpenOptions::new().create(true).append(true).open(path).with_context(|| plot.failure())?;
        Ok(plot)
    }

    pub(crate) fn write(&self, svg: &str) -> Result<()> {
        fs::write(self.0, svg).with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write the plot to {:?}", self.0)
    }
}
