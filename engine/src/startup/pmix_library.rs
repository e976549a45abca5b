//! Finds and loads the PMIx library that goes with the launcher.

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use ringway_supervision::processes::ancestors;
use rustix::process::{Pid, getpid};

pub(super) const NAME: &str = "libpmix.so.2";
/// An Open MPI 4 that was built with its own PMIx has no such library: the code is in this plug-in.
const PLUG_IN: &str = "mca_pmix_pmix3x.so";
/// Some builds of the plug-in put this before the name of every function.
const PLUG_IN_PREFIX: &str = "OPAL_MCA_PMIX3X_";

/// It is never unloaded.
pub(super) struct PmixLibrary(ManuallyDrop<Library>);

impl PmixLibrary {
    pub(super) fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading runs the initialisers of the launcher's own library, as any MPI program does.
        let open =
            |path: PathBuf, flags| unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL | flags) };
        // A process must have one copy, so one that MPI has loaded comes first.
        let library = open(NAME.into(), libc::RTLD_NOLOAD)
            .or_else(|error| launchers_copies().find_map(|path| open(path, 0).ok()).ok_or(error))
            .or_else(|_| open(NAME.into(), 0))?;
        Ok(Self(ManuallyDrop::new(library)))
    }

    /// # Safety
    ///
    /// `F` must be the type of a pointer to this function.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, libloading::Error> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let find = |name: &str| unsafe { self.0.get::<F>(name.as_bytes()).map(|symbol| *symbol) };
        find(name).or_else(|error| find(&format!("{PLUG_IN_PREFIX}{name}")).map_err(|_| error))
    }
}

/// Where a launcher with a prefix of its own keeps the library: by its variables, or as it maps the file.
fn launchers_copies() -> impl Iterator<Item = PathBuf> {
    let folders = [("OMPI_LIBDIR_LOC", ""), ("PMIX_PREFIX", "lib"), ("OPAL_PREFIX", "lib")];
    let named = folders
        .into_iter()
        .filter_map(|(variable, folder)| Some(PathBuf::from(env::var_os(variable)?).join(folder)))
        .flat_map(|folder| [folder.join(NAME), folder.join("openmpi").join(PLUG_IN)]);
    named.chain(ancestors(getpid()).filter_map(mapped_by)).filter(|path| path.is_absolute())
}

fn mapped_by(process: Pid) -> Option<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", process.as_raw_nonzero())).ok()?;
    let line = maps.lines().find(|line| line.contains(NAME) || line.ends_with(PLUG_IN))?;
    Some(line[line.find('/')?..].into())
}
