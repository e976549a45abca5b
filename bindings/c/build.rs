//! Gives the shared library its soname.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libringway.so.{}", env!("CARGO_PKG_VERSION_MAJOR"));
    // Progress threads would outlive their code if `dlclose` unmapped it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
