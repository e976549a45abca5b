//! Where Ringway's MPI libraries are.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const LOADER: &str = "libringway_mpi_loader.so";
const MPICH: &str = "libringway_mpi_mpich.so";
const STANDARD: &str = "libringway_mpi_standard.so";

/// The folders that may hold them.
pub(crate) struct Libraries(Vec<PathBuf>);

impl Libraries {
    /// In `folder`, or else beside this command, as Cargo builds them, or in the `lib` of its prefix.
    pub(crate) fn new(folder: Option<&Path>) -> Libraries {
        let own = env::current_exe().unwrap_or_default();
        let near =
            [own.parent().map(Path::to_owned), own.ancestors().nth(2).map(|prefix| prefix.join("lib"))];
        Libraries(folder.map_or(near.into_iter().flatten().collect(), |folder| vec![folder.to_owned()]))
    }

    /// What makes the dynamic linker choose them.
    pub(super) fn variable(&self) -> Result<(&'static str, OsString)> {
        let (loader, earlier) = (self.folder()?.join(LOADER), env::var_os("LD_AUDIT").unwrap_or_default());
        let others =
            env::split_paths(&earlier).filter(|other| other.file_name().is_some_and(|name| name != LOADER));
        let list = env::join_paths([loader.clone()].into_iter().chain(others));
        Ok(("LD_AUDIT", list.with_context(|| format!("the dynamic linker cannot be given {loader:?}"))?))
    }

    /// The one with MPICH's ABI, which has every call that the other has.
    pub(super) fn mpich(&self) -> Result<PathBuf> {
        Ok(self.folder()?.join(MPICH))
    }

    pub(super) fn is_one(path: &Path) -> bool {
        path.file_name().is_some_and(|name| name == MPICH || name == STANDARD)
    }

    fn folder(&self) -> Result<&PathBuf> {
        self.0.iter().find(|folder| [LOADER, MPICH, STANDARD].iter().all(|file| folder.join(file).is_file())).with_context(|| {
            format!(
                "the MPI libraries are not in {:?}. In Ringway's source, run `bindings/mpi/install --prefix P` and then \
                 use P/bin/ringway. The Python package has them too",
                self.0
            )
        })
    }
}
