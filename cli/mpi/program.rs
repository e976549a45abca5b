//! What a program's file, or a library's, says about its use of MPI.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSymbol, ReadCache};

/// Its symbols that have to do with MPI.
pub(super) struct Program {
    path: PathBuf,
    imported: BTreeSet<String>,
    defined: BTreeSet<String>,
}

impl Program {
    /// It looks on the `PATH` as a shell does.
    pub(super) fn find(name: &OsStr) -> Result<Program> {
        let folders =
            env::var_os("PATH").filter(|_| !name.as_encoded_bytes().contains(&b'/')).unwrap_or_default();
        let found = env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file());
        Program::read(Path::new(".").join(found.unwrap_or_else(|| name.into())))
    }

    pub(super) fn read(path: PathBuf) -> Result<Program> {
        let cache = ReadCache::new(File::open(&path).with_context(|| format!("cannot read {path:?}"))?);
        let file = object::File::parse(&cache)
            .with_context(|| format!("{path:?} is not a compiled program or library"))?;
        let (mut imported, mut defined) = (BTreeSet::new(), BTreeSet::new());
        for symbol in file.dynamic_symbols().chain(file.symbols().filter(|symbol| !symbol.is_undefined())) {
            if let Some(name) = symbol.name().ok().filter(|name| is_of_mpi(name)) {
                if symbol.is_undefined() { &mut imported } else { &mut defined }.insert(name.to_owned());
            }
        }
        Ok(Program { path, imported, defined })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn imported(&self) -> impl Iterator<Item = &String> {
        self.imported.iter()
    }

    pub(super) fn defines(&self, name: &str) -> bool {
        self.defined.contains(name)
    }

    /// A profiler defines `MPI_Init` too, but only a whole MPI defines the name that it passes the call on to.
    pub(super) fn refuse_own_mpi(&self) -> Result<()> {
        ensure!(
            !self.defines("PMPI_Init"),
            "{:?} has another MPI linked into it, which cannot be replaced: link it with a shared library",
            self.path
        );
        Ok(())
    }
}

fn is_of_mpi(symbol: &str) -> bool {
    symbol.trim_start_matches(['P', 'p']).get(..3).is_some_and(|start| start.eq_ignore_ascii_case("mpi"))
}
