//! The hosts of a job, and what is taken along to them.

use std::ffi::OsString;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result};
use ringway::units::parse_duration;
use ringway::{Config, Origin};
use serde::{Deserialize, Serialize};

use super::wire::{Setup, Welcome};
use crate::run::{Allotment, Program};

/// These decide which program and libraries a command stands for. The rest of the environment may hold secrets that are no
/// business of the hosts.
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];

pub(crate) struct Cluster {
    pub(super) hosts: Vec<Allotment>,
    root: Option<String>,
    config: Config,
    variables: Vec<(OsString, OsString)>,
    /// For one of our own commands: where the results of its ranks go.
    pub(super) results: Option<File>,
    /// A host that has not answered by then is left out, and an [`Absent`] is added to the results.
    pub(super) leave_out_after: Option<Duration>,
}

/// A line of JSON about a host that was left out.
#[derive(Serialize, Deserialize)]
pub(crate) struct Absent {
    /// Its place in the list.
    pub(crate) absent: usize,
    pub(crate) reason: String,
}

impl Cluster {
    pub(crate) fn new(hosts: Vec<Allotment>, root: Option<String>, exports: &[OsString]) -> Result<Self> {
        let config = Config::from_env()?;
        let is_wanted = |name: &OsString| {
            let is_ours = name.as_encoded_bytes().starts_with(b"RINGWAY_") && name != "RINGWAY_CONFIG";
            is_ours || SEARCH_PATHS.iter().any(|path| name == path)
        };
        let mut variables: Vec<_> = env::vars_os().filter(|(name, _)| is_wanted(name)).collect();
        // The file of settings may exist only here.
        let from_file =
            config.settings().into_iter().filter(|setting| matches!(setting.origin, Origin::File { .. }));
        variables.extend(from_file.map(|setting| {
            (format!("RINGWAY_{}", setting.name.to_uppercase()).into(), setting.value.into())
        }));
        for name in exports {
            let value =
                env::var_os(name).with_context(|| format!("--export {name:?}: no variable has that name"))?;
            variables.push((name.clone(), value));
        }
        Ok(Self { hosts, root, config, variables, results: None, leave_out_after: None })
    }

    /// For one of our own commands. Its ranks get the option `--results-to`, and what they write there is added to `results`.
    pub(crate) fn with_results(self, results: File) -> Self {
        Self { results: Some(results), ..self }
    }

    pub(crate) fn leaving_out_hosts_after(self, patience: Duration) -> Self {
        Self { leave_out_after: Some(patience), ..self }
    }

    pub(super) fn setup(&self, program: Program) -> Result<Setup> {
        let ports = crate::setting(&self.config, "ports");
        let directory = working_directory().context("cannot find the working directory")?;
        let terminal = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|_| !program.label);
        Ok(Setup {
            terminal: terminal.map(|size| (size.ws_row, size.ws_col)),
            program,
            variables: self
                .variables
                .iter()
                .cloned()
                .chain([("PWD".into(), directory.clone().into())])
                .collect(),
            directory: directory.into(),
            is_own_command: self.results.is_some(),
            port: ports.and_then(|ports| ports.split(['-', ':']).next()?.trim().parse().ok()).unwrap_or(0),
            patience: self.duration("peer_timeout").map(|patience| patience.max(Duration::from_secs(2))),
        })
    }

    /// How long a host has to answer.
    pub(super) fn start_timeout(&self) -> Option<Duration> {
        self.leave_out_after.or(self.duration("start_timeout"))
    }

    /// Where the ranks meet, given the first host's name and every host's welcome.
    ///
    /// That name may be one that only the user's ssh knows, so an address that ssh has used is better. If the first host was
    /// reached over loopback, it is this machine, which the others have seen as their caller.
    pub(super) fn root(&self, first_host: &str, welcomes: &[Welcome]) -> String {
        let (first, name) = (&welcomes[0], first_host.rsplit('@').next().unwrap_or(first_host));
        let seen = first.own_address.or(welcomes.iter().find_map(|welcome| welcome.callers_address));
        let address =
            seen.or(name.parse::<IpAddr>().ok()).map(|ip| SocketAddr::new(ip, first.port).to_string());
        self.root.clone().or(address).unwrap_or_else(|| format!("{name}:{}", first.port))
    }

    fn duration(&self, name: &str) -> Option<Duration> {
        let setting = self.config.settings().into_iter().find(|setting| setting.name == name)?;
        parse_duration(&setting.value)
    }
}

/// By the name that the shell has for it, since a link such as `/home` may lead elsewhere on another host.
fn working_directory() -> io::Result<PathBuf> {
    let real = env::current_dir()?;
    let named = env::var_os("PWD").map(PathBuf::from);
    Ok(named
        .filter(|named| named.is_absolute() && named.canonicalize().is_ok_and(|it| it == real))
        .unwrap_or(real))
}
