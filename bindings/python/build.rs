//! Builds the MPI libraries for the wheel to carry. Cargo cannot yet depend on a shared library, so this runs it again.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_MPI").is_none() {
        return;
    }
    for source in
        ["bindings/mpi", "engine/src", "protocol/src", "supervision/src", "transport/src", "Cargo.lock"]
    {
        println!("cargo::rerun-if-changed=../../{source}");
    }
    let variable = |name| env::var(name).expect("Cargo sets it");
    let (out, profile, platform) =
        (PathBuf::from(variable("OUT_DIR")), variable("PROFILE"), variable("TARGET"));
    // The Cargo that runs this has locked its own folder.
    let target = out.ancestors().nth(3).expect("it lies in the profile's folder").join("mpi");
    let names = ["loader", "mpich", "standard"];
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--target", &platform, "--target-dir"])
        .arg(&target)
        .args((profile == "release").then_some("--release"))
        .args(env::var_os("CARGO_FEATURE_HWLOC").map(|_| "--features=ringway/hwloc"))
        .args(names.map(|name| format!("--package=ringway-mpi-{name}")))
        .status();
    assert!(status.expect("Cargo can be run").success(), "the MPI libraries could not be built");
    for file in names.map(|name| format!("libringway_mpi_{name}.so")) {
        fs::copy(target.join(&platform).join(&profile).join(&file), out.join(&file))
            .expect("it has been built");
    }
}
