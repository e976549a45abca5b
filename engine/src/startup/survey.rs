//! What start-up would do in this environment, found without contacting another rank.

use super::interfaces::Interfaces;
use super::joining::{self, JoiningRank};
use super::launcher::{Exchange, Launcher};
use super::{StartupError, pmi, pmix, rank_lock};
use crate::config::Settings;
use crate::parallelism::Cards;

/// The launcher that started this process.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    /// `none`, `manual`, `Kubernetes`, `torchrun`, `Open MPI`, `Hydra` or `Slurm`.
    pub(crate) launcher: &'static str,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The local rank and the local size, unless they are known only after the exchange.
    pub(crate) local: Option<(usize, usize)>,
    /// How addresses would be exchanged, in words.
    pub(crate) exchange: String,
}

pub(crate) fn launch(settings: &Settings) -> Result<Launch, StartupError> {
    let Launcher { name, rank, size, local, exchange } = Launcher::detect(settings)?;
    let exchange = match exchange {
        Exchange::Alone => "none: the only rank".to_owned(),
        Exchange::Rendezvous { root, .. } => format!("rendezvous at {root}"),
        Exchange::Pmi(fd) => format!("PMI-1 on descriptor {fd}"),
        Exchange::Pmix => "PMIx".to_owned(),
    };
    let local = settings.local_rank.zip(settings.local_size).or(local);
    Ok(Launch { launcher: name, rank: rank as usize, size: size as usize, local, exchange })
}

/// Takes each step of start-up that needs no other rank and uses nothing up. Gives the rest, in words.
pub(crate) fn try_out(settings: &Settings) -> Result<&'static str, StartupError> {
    let launcher = Launcher::detect(settings)?;
    rank_lock::take(&launcher, settings, false)?;
    let Launcher { rank, size, local, exchange, .. } = launcher;
    JoiningRank::new(settings, rank, size, local, exchange.root())?;
    match exchange {
        Exchange::Alone => Ok("nothing"),
        Exchange::Rendezvous { root, .. } => {
            joining::secret(settings)?;
            root.try_out(rank).map(|()| "reaching the other ranks")
        }
        Exchange::Pmi(fd) => {
            pmi::check(fd).map(|()| "speaking to the launcher, and reaching the other ranks")
        }
        Exchange::Pmix => {
            pmix::check_library().map(|()| "speaking to the launcher, and reaching the other ranks")
        }
    }
}

/// The names and addresses, as in `("eth0", "10.0.0.1/24")`, offered to other hosts, best first.
pub(crate) fn interfaces(settings: &Settings) -> Result<Vec<(String, String)>, StartupError> {
    let chosen = Interfaces::discover(&settings.interface)?.chosen;
    Ok(chosen.into_iter().map(|(link, _)| (link.name, link.subnet.to_string())).collect())
}

/// The cards that a job of several hosts would use.
pub(crate) fn cards(settings: &Settings) -> Cards {
    Interfaces::discover(&settings.interface).map_or(Cards::default(), |interfaces| interfaces.cards())
}
