//! The families of variables that launchers set, and how each is recognised.

use std::fmt;

use super::{Environment, Number};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Family {
    /// The settings `rank` and `size`, as `ringway run` and a Kubernetes Job give them.
    Manual,
    /// Hydra, or `srun --mpi=pmi2`.
    Pmi,
    /// torchrun, or a script or pod that sets `RANK` and `WORLD_SIZE` as it does.
    Torch,
    OpenMpi,
    Slurm,
    /// A PMIx server that is not supported.
    OtherPmix,
}

/// The rank and the size that a family gives this process.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) rank: Number,
    pub(super) size: Number,
}

impl Family {
    /// In the order in which they usually nest, innermost first.
    pub(super) const ALL: [Self; 6] =
        [Self::Manual, Self::Pmi, Self::Torch, Self::OpenMpi, Self::Slurm, Self::OtherPmix];

    pub(super) fn is_present(self, env: &Environment<'_>) -> bool {
        match self {
            Self::Manual => env.settings.rank.is_some() || env.settings.size.is_some(),
            Self::Pmi => {
                env.has("PMI_FD")
                    || (env.has("PMI_RANK") && !env.in_slurm_step())
                    || (env.has("PMI_PORT") && env.has("PMI_ID"))
            }
            Self::Torch => env.has("TORCHELASTIC_RUN_ID") || (env.has("RANK") && env.has("WORLD_SIZE")),
            Self::OpenMpi => env.has("OMPI_COMM_WORLD_RANK") || env.has("OMPI_COMM_WORLD_SIZE"),
            Self::Slurm => env.in_slurm_step(),
            Self::OtherPmix => env.has("PMIX_RANK") && !Self::OpenMpi.is_present(env) && !env.in_slurm_step(),
        }
    }

    /// The variables of which a launcher changes at least one for each process that it starts.
    pub(super) fn variables(self) -> &'static [&'static str] {
        match self {
            Self::Manual => &["RINGWAY_RANK", "RINGWAY_SIZE"],
            Self::Pmi => &["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT"],
            Self::Torch => &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
            Self::OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_ess_base_jobid"],
            Self::Slurm => &["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"],
            Self::OtherPmix => &["PMIX_RANK", "PMIX_NAMESPACE"],
        }
    }

    /// Gives `None` if a variable is missing or malformed, which matters only if the family is chosen.
    pub(super) fn place(self, env: &Environment<'_>) -> Option<Place> {
        let (rank, size) = match self {
            Self::Manual => return env.manual_place().ok().map(|(_, place)| place),
            Self::OtherPmix => return None,
            _ => (self.variables()[0], self.variables()[1]),
        };
        Some(Place { rank: env.number(rank).ok()?, size: env.number(size).ok()? })
    }
}

impl Place {
    pub(super) fn agrees_with(self, other: Self) -> bool {
        (self.rank.value, self.size.value) == (other.rank.value, other.size.value)
    }

    pub(super) fn is_alone(self) -> bool {
        self.size.value == 1
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, size } = self;
        write!(f, "{} = {} and {} = {}", rank.variable, rank.value, size.variable, size.value)
    }
}
