//! Gives the shared library its soname.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // It does not follow the version: a new soname would make every program link again. `install` names it too.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libringway.so.0");
    // Progress threads would outlive their code if `dlclose` unmapped it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
