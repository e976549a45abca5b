//! Works out from the environment which launcher started this process, and what it says about the job.
//!
//! Every value comes from one launcher's variables. Where several have left theirs, [`nesting`] chooses.

mod family;
mod nesting;

use std::os::fd::RawFd;

use ringway_protocol::Rank;

use self::family::{Family, Place};
use self::nesting::{Ancestry, System};
use super::StartupError;
use super::rendezvous::{Attempt, Identity, Role, Root, Site};
use crate::config::{MAX_RANKS, Settings};

/// Slurm numbers the steps that `srun` did not start, such as a batch script, from here up.
const SLURM_FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// This process's place in its job.
#[derive(Debug, PartialEq)]
pub(super) struct Launcher {
    pub(super) name: &'static str,
    pub(super) rank: Rank,
    pub(super) size: u32,
    /// The local rank and the local size, if the launcher gives both.
    pub(super) local: Option<(usize, usize)>,
    pub(super) exchange: Exchange,
}

/// How the ranks learn each other's addresses.
#[derive(Debug, PartialEq)]
pub(super) enum Exchange {
    /// There is nobody else.
    Alone,
    /// Through one of the ranks.
    Rendezvous {
        root: Root,
        job: Identity,
    },
    /// By PMI-1, on an inherited socket.
    Pmi(RawFd),
    Pmix,
}

impl Exchange {
    pub(super) fn root(&self) -> Option<&Root> {
        if let Self::Rendezvous { root, .. } = self { Some(root) } else { None }
    }
}

impl Launcher {
    pub(super) fn detect(settings: &Settings) -> Result<Self, StartupError> {
        let lookup = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        Environment { settings, lookup: &lookup }.detect(&System)
    }
}

struct Environment<'a> {
    settings: &'a Settings,
    lookup: &'a dyn Fn(&str) -> Option<String>,
}

/// A number, and the variable to blame for it.
#[derive(Clone, Copy)]
struct Number {
    variable: &'static str,
    value: usize,
}

impl Environment<'_> {
    fn detect(&self, ancestry: &dyn Ancestry) -> Result<Launcher, StartupError> {
        match nesting::innermost(self, ancestry)? {
            Some(Family::Manual) => self.manual(),
            Some(Family::Torch) => self.torchrun(),
            Some(Family::OpenMpi) => self.open_mpi(),
            Some(Family::Pmi) if self.has("PMI_FD") || self.has("PMI_RANK") => self.hydra(),
            Some(Family::Pmi) => Err(StartupError::environment(
                "PMI_PORT",
                "is set in place of PMI_FD: start mpiexec without -pmi-port",
            )),
            Some(Family::Slurm) => self.slurm(),
            Some(Family::OtherPmix) => Err(StartupError::environment(
                "PMIX_RANK",
                "is set, but by neither mpirun nor srun: set RINGWAY_RANK, RINGWAY_SIZE and RINGWAY_ROOT",
            )),
            None if self.settings.root.is_some() => self.manual(),
            None => Ok(Launcher { name: "none", rank: 0, size: 1, local: None, exchange: Exchange::Alone }),
        }
    }

    fn manual(&self) -> Result<Launcher, StartupError> {
        let (name, Place { rank, size }) = self.manual_place()?;
        self.launcher(name, (rank, size), None, Identity::default(), |_| Err(needed("RINGWAY_ROOT")))
    }

    fn manual_place(&self) -> Result<(&'static str, Place), StartupError> {
        let size = self.settings.size.ok_or_else(|| needed("RINGWAY_SIZE"))?;
        let (name, rank) = match self.settings.rank {
            Some(value) => ("manual", Number { variable: "RINGWAY_RANK", value }),
            None if self.has("JOB_COMPLETION_INDEX") => ("Kubernetes", self.number("JOB_COMPLETION_INDEX")?),
            None if size == 1 => ("manual", Number { variable: "RINGWAY_RANK", value: 0 }),
            None => return Err(needed("RINGWAY_RANK")),
        };
        Ok((name, Place { rank, size: Number { variable: "RINGWAY_SIZE", value: size } }))
    }

    fn torchrun(&self) -> Result<Launcher, StartupError> {
        let world = (self.number("RANK")?, self.number("WORLD_SIZE")?);
        let local = self.pair("LOCAL_RANK", "LOCAL_WORLD_SIZE")?;
        let one_host = local.is_some_and(|(_, local_size)| local_size.value == world.1.value);
        let mut job = self.identity(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]);
        let restarts =
            self.get("TORCHELASTIC_RESTART_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
        if one_host {
            job.name += &format!("restarts={restarts};");
        } else {
            let local_rank = self.number("LOCAL_RANK").map_or(0, |rank| rank.value);
            job.attempt = Attempt { node: world.0.value.saturating_sub(local_rank) as Rank, restarts };
        }
        self.launcher("torchrun", world, local, job, |job| {
            let (site, host) = match one_host {
                true => (Site::ThisHost, "localhost".to_owned()),
                false => (Site::MasterAddr, self.text("MASTER_ADDR")?),
            };
            let torch_port = self.get("MASTER_PORT").and_then(|port| port.parse().ok());
            let root = Root::derive(site, &host, &job.name, self.settings.ports.clone(), torch_port)?;
            Ok(Exchange::Rendezvous { root, job })
        })
    }

    fn open_mpi(&self) -> Result<Launcher, StartupError> {
        let world = (self.number("OMPI_COMM_WORLD_RANK")?, self.number("OMPI_COMM_WORLD_SIZE")?);
        let local = self.pair("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")?;
        self.launcher("Open MPI", world, local, self.identity(&["PMIX_NAMESPACE"]), |_| self.pmix(world.0))
    }

    fn hydra(&self) -> Result<Launcher, StartupError> {
        let world = (self.number("PMI_RANK")?, self.number("PMI_SIZE")?);
        let local = self.pair("MPI_LOCALRANKID", "MPI_LOCALNRANKS")?;
        let name = if local.is_none() && self.in_slurm_step() { "Slurm" } else { "Hydra" };
        self.launcher(name, world, local, Identity::default(), |_| {
            let fd = self.number("PMI_FD")?.value;
            RawFd::try_from(fd)
                .map(Exchange::Pmi)
                .map_err(|_| StartupError::environment("PMI_FD", format!("= {fd} is not a descriptor")))
        })
    }

    fn slurm(&self) -> Result<Launcher, StartupError> {
        let world = (self.number("SLURM_PROCID")?, self.number("SLURM_STEP_NUM_TASKS")?);
        let job = self.identity(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]);
        self.launcher("Slurm", world, None, job, |job| {
            if self.has("PMIX_RANK") {
                return self.pmix(world.0);
            }
            let nodes = self.text("SLURM_STEP_NODELIST")?;
            let first = first_node(&nodes).ok_or_else(|| {
                StartupError::environment("SLURM_STEP_NODELIST", format!("= {nodes:?} is not a node list"))
            })?;
            let (site, host) = match first == nodes {
                true => (Site::ThisHost, "localhost"),
                false => (Site::FirstNode(self.slurm_role(&first, world.0)), first.as_str()),
            };
            let root = Root::derive(site, host, &job.name, self.settings.ports.clone(), None)?;
            Ok(Exchange::Rendezvous { root, job })
        })
    }

    /// The first task on the list's first node serves the rendezvous. It need not be rank 0: the list of a
    /// heterogeneous step is sorted by name, and `--distribution=arbitrary` puts ranks anywhere.
    fn slurm_role(&self, first_node: &str, rank: Number) -> Role {
        let serves = match self.get("SLURMD_NODENAME") {
            Some(node) => node == first_node && self.get("SLURM_LOCALID").is_none_or(|task| task == "0"),
            None => rank.value == 0,
        };
        if serves { Role::Server } else { Role::Client }
    }

    fn in_slurm_step(&self) -> bool {
        let step = self.get("SLURM_STEP_ID").and_then(|step| step.parse::<u32>().ok());
        self.has("SLURM_STEP_NUM_TASKS") && step.is_none_or(|step| step < SLURM_FIRST_SPECIAL_STEP)
    }

    fn pmix(&self, rank: Number) -> Result<Exchange, StartupError> {
        let pmix_rank = self.number("PMIX_RANK")?.value;
        if pmix_rank != rank.value {
            let problem = format!("= {pmix_rank} contradicts {} = {}", rank.variable, rank.value);
            return Err(StartupError::environment("PMIX_RANK", problem));
        }
        Ok(Exchange::Pmix)
    }

    /// Checks the numbers, and lets the `root` setting replace the launcher's `own_exchange`.
    fn launcher(
        &self,
        name: &'static str,
        (rank, size): (Number, Number),
        local: Option<(Number, Number)>,
        mut job: Identity,
        own_exchange: impl FnOnce(Identity) -> Result<Exchange, StartupError>,
    ) -> Result<Launcher, StartupError> {
        if !(1..=MAX_RANKS).contains(&size.value) {
            let problem = format!("= {} must be from 1 to {MAX_RANKS}", size.value);
            return Err(StartupError::environment(size.variable, problem));
        }
        check_below(rank, size)?;
        if let Some((local_rank, local_size)) = local {
            check_below(local_rank, local_size)?;
        }
        job.name.extend(self.settings.job.as_deref());
        let exchange = match &self.settings.root {
            _ if size.value == 1 => Exchange::Alone,
            Some(root) => Exchange::Rendezvous { root: Root::parse(root)?, job },
            None => own_exchange(job)?,
        };
        let local = local.map(|(rank, size)| (rank.value, size.value));
        Ok(Launcher { name, rank: rank.value as Rank, size: size.value as u32, local, exchange })
    }

    fn identity(&self, variables: &[&str]) -> Identity {
        let name = variables.iter().map(|name| format!("{name}={};", self.get(name).unwrap_or_default()));
        Identity { name: name.collect(), attempt: Attempt::default() }
    }

    fn pair(&self, rank: &'static str, size: &'static str) -> Result<Option<(Number, Number)>, StartupError> {
        (self.has(rank) && self.has(size)).then(|| Ok((self.number(rank)?, self.number(size)?))).transpose()
    }

    fn number(&self, variable: &'static str) -> Result<Number, StartupError> {
        let text = self.text(variable)?;
        let malformed = |_| StartupError::environment(variable, format!("= {text:?} is not a whole number"));
        Ok(Number { variable, value: text.parse().map_err(malformed)? })
    }

    fn text(&self, variable: &str) -> Result<String, StartupError> {
        self.get(variable).ok_or_else(|| {
            StartupError::environment(variable, "is not set, though other variables of its launcher are")
        })
    }

    fn has(&self, variable: &str) -> bool {
        self.get(variable).is_some()
    }

    /// An empty variable counts as unset, since that is how job templates leave one out.
    fn get(&self, variable: &str) -> Option<String> {
        (self.lookup)(variable).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}

fn needed(variable: &str) -> StartupError {
    StartupError::environment(variable, "is not set: manual start-up needs `rank`, `size` and `root`")
}

fn check_below(rank: Number, size: Number) -> Result<(), StartupError> {
    if rank.value < size.value {
        return Ok(());
    }
    let problem = format!("= {} must be less than {} = {}", rank.value, size.variable, size.value);
    Err(StartupError::environment(rank.variable, problem))
}

/// Expands the first name of a compressed list such as `rack[1-2]n[01-03,07],login`.
fn first_node(list: &str) -> Option<String> {
    let mut name = String::new();
    let mut rest = list;
    loop {
        let (plain, tail) = rest.split_at(rest.find([',', '[', ']']).unwrap_or(rest.len()));
        name.push_str(plain);
        let Some(bracketed) = tail.strip_prefix('[') else {
            return (!name.is_empty() && !tail.starts_with(']')).then_some(name);
        };
        let (ranges, after) = bracketed.split_once(']')?;
        name.push_str(ranges.split([',', '-']).next().filter(|first| first.parse::<u64>().is_ok())?);
        rest = after;
    }
}

#[cfg(test)]
mod tests;
