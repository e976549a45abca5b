//! `ringway mpi --check`: the calls that a program imports and Ringway lacks.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, c_char};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{Libraries, Program};

/// MPICH's wrappers for Fortran and C++ import every call, whether or not the program makes it.
const WRAPPERS: [&str; 4] = ["libmpifort.", "libmpichfort.", "libmpicxx.", "libmpichcxx."];

pub(super) fn main(program: &Program, libraries: &Libraries) -> Result<u8> {
    program.refuse_own_mpi()?;
    let (lacking, own) = (lacking(&libraries.mpich()?)?, Program::read(libraries.mpich()?)?);
    let loaded = loaded_by(program.path(), libraries)?;
    let others = loaded.iter().filter(|path| !Libraries::is_one(path)).cloned().map(Program::read);
    let others = others.collect::<Result<Vec<_>>>()?;
    let files: Vec<&Program> = [program].into_iter().chain(&others).collect();
    let mut missing = BTreeSet::new();
    for file in files.iter().filter(|file| !is_wrapper(file.path())) {
        for symbol in file.imported() {
            let is_unknown = || !own.defines(symbol) && !files.iter().any(|file| file.defines(symbol));
            let call = lacking.get(&plain_name(symbol)).or_else(|| is_unknown().then_some(symbol));
            missing.extend(call.map(|call| (call, file.path())));
        }
    }
    let mut out = io::stdout().lock();
    missing.iter().try_for_each(|(call, path)| writeln!(out, "{call} is imported by {path:?}"))?;
    if missing.is_empty() {
        match loaded.len() > others.len() {
            true => writeln!(out, "Ringway has every call that {:?} imports", program.path())?,
            false => writeln!(
                out,
                "{:?} is linked with no MPI. If it loads one later, check what does so",
                program.path()
            )?,
        }
    }
    Ok((!missing.is_empty()).into())
}

/// The calls that only fail, by their [`plain_name`].
fn lacking(library: &Path) -> Result<HashMap<String, String>> {
    // SAFETY: loading the library runs nothing, and its function gives a C string that lives as long as it does.
    let names = unsafe {
        let library = libloading::Library::new(library)?;
        CStr::from_ptr(library.get::<extern "C" fn() -> *const c_char>(b"ringway_mpi_lacking")?())
            .to_str()?
            .to_owned()
    };
    Ok(names
        .split(' ')
        .filter(|name| name.starts_with('M'))
        .map(|name| (plain_name(name), name.to_owned()))
        .collect())
}

/// What C's and Fortran's symbols for one call have in common.
fn plain_name(symbol: &str) -> String {
    let name = symbol.to_lowercase();
    let name = name.trim_start_matches('p').trim_end_matches('_').replace("_f08ts", "").replace("_f08", "");
    name.strip_suffix("_large").or(name.strip_suffix("_cptr")).map_or_else(|| name.clone(), str::to_owned)
}

/// The libraries that it would load at its start, on Ringway.
fn loaded_by(program: &Path, libraries: &Libraries) -> Result<Vec<PathBuf>> {
    let output =
        Command::new("ldd").arg(program).envs([libraries.variable()?]).output().context("cannot run ldd")?;
    let (listing, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{program:?}: {}", errors.trim());
    let path_in = |line: &str| {
        let (name, place) = line.trim().split_once(" => ").unwrap_or(("", line.trim()));
        // The loader puts that before a library that it refuses.
        if let Some(other) = name.strip_prefix("/dev/null/") {
            bail!("{program:?} needs {other:?}, whose ABI Ringway does not have");
        }
        ensure!(place != "not found", "{program:?} needs {name:?}, which the dynamic linker cannot find");
        Ok(place.rsplit_once(" (").map(|(path, _)| PathBuf::from(path)).filter(|path| path.is_file()))
    };
    listing.lines().filter_map(|line| path_in(line).transpose()).collect()
}

fn is_wrapper(path: &Path) -> bool {
    path.file_name().is_some_and(|name| {
        WRAPPERS.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    })
}
