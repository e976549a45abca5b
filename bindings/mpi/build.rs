//! Generates one ABI's constants and exported functions.

use std::path::PathBuf;
use std::{env, fs};

use ringway_mpi_table::Abi;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let abi = if env!("CARGO_PKG_NAME").ends_with("mpich") { Abi::Mpich } else { Abi::Standard };
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    fs::write(out.join("constants.rs"), abi.rust_constants()).expect("Cargo's folder is writable");
    fs::write(out.join("exports.rs"), abi.rust_exports()).expect("Cargo's folder is writable");
    println!("cargo::rustc-check-cfg=cfg(mpich)");
    if abi == Abi::Mpich {
        println!("cargo::rustc-cfg=mpich");
    }
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{}", abi.soname());
    // Progress threads would outlive their code if `dlclose` unmapped it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
