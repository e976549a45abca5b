//! The header in the repository is the one that the sources generate.

use std::path::Path;
use std::{env, fs};

const PREAMBLE: &str = concat!(
    "\n#if SIZE_MAX < UINT64_MAX\n#error \"Ringway needs a 64-bit target\"\n#endif\n",
    "\n/** The version of this header. ringway_version() gives the library's. */",
    "\n#define RINGWAY_VERSION \"",
    env!("CARGO_PKG_VERSION"),
    "\"\n#define RINGWAY_VERSION_MAJOR ",
    env!("CARGO_PKG_VERSION_MAJOR"),
    "\n#define RINGWAY_VERSION_MINOR ",
    env!("CARGO_PKG_VERSION_MINOR"),
    "\n#define RINGWAY_VERSION_PATCH ",
    env!("CARGO_PKG_VERSION_PATCH"),
    r"

/* GCC accepts a cast to void only for the standard attribute. __extension__ allows that before C23. */
#if defined(__GNUC__) && !defined(__clang__) && defined(__has_c_attribute) && !defined(__cplusplus)
#if __has_c_attribute(__nodiscard__)
#define RINGWAY_NODISCARD __extension__ [[__nodiscard__]]
#endif
#elif defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 7 && defined(__cplusplus)
#define RINGWAY_NODISCARD [[nodiscard]]
#endif
#ifndef RINGWAY_NODISCARD
#define RINGWAY_NODISCARD __attribute__((__warn_unused_result__))
#endif",
);

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    config.after_includes = Some(PREAMBLE.to_owned());
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    let generated = String::from_utf8(generated).unwrap();
    // cbindgen can mark all functions or single ones, but not those of one return type.
    let generated = generated.replace("\nenum ringway_code ", "\nRINGWAY_NODISCARD\nenum ringway_code ");

    let path = root.join("include/ringway.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let kept = fs::read_to_string(&path).unwrap();
    let difference = kept.lines().zip(generated.lines()).find(|(kept, generated)| kept != generated);
    assert!(kept == generated, "{difference:#?}\nto regenerate it: UPDATE_HEADER=1 cargo test -p ringway-c");
}
