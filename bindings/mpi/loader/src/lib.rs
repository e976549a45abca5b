//! An auditor for the dynamic linker (see `rtld-audit(7)`), which `ringway mpi` names in `LD_AUDIT`.
//!
//! The linker asks it before it looks for any library, so it beats a program's run path, and sees `dlopen` and the programs
//! that a script starts. A process that loads no MPI is left as it is.

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::io::{self, Write};

/// The name is the one that was asked for, before any search.
const LA_SER_ORIG: c_uint = 1;

#[unsafe(no_mangle)]
extern "C" fn la_version(_: c_uint) -> c_uint {
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn la_objsearch(name: *const c_char, _: *mut usize, stage: c_uint) -> *const c_char {
    // SAFETY: the linker gives a C string.
    let path = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let file = path.rsplit('/').next().unwrap_or_default();
    let Some((stem, version)) = file.split_once(".so").filter(|_| stage == LA_SER_ORIG) else { return name };
    // Cray names its library for the compiler, as in `libmpi_gnu_91`.
    let compiler = stem.strip_prefix("libmpi_").and_then(|rest| rest.split('_').next());
    let is_mpi = matches!(stem, "libmpi" | "libmpich")
        || matches!(compiler, Some("aocc" | "cray" | "gnu" | "intel" | "nvidia"));
    match (stem, version.split('.').nth(1)) {
        (_, None | Some("12")) if is_mpi => beside_this(c"libringway_mpi_mpich.so"),
        ("libmpi_abi", None | Some("0" | "1")) => beside_this(c"libringway_mpi_standard.so"),
        _ if is_mpi || matches!(stem, "libmpi_abi" | "libmpi_ibm") => refuse(file),
        _ => name,
    }
}

/// The linker may keep the path, so it is never freed.
fn beside_this(file: &CStr) -> *const c_char {
    // SAFETY: all zeroes is a valid `Dl_info`, and for an address in this library the call fills in its path.
    let own = unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        assert_ne!(libc::dladdr(la_version as *const c_void, &mut library), 0);
        CStr::from_ptr(library.dli_fname).to_bytes()
    };
    let folder = &own[..own.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)];
    CString::new([folder, file.to_bytes()].concat()).expect("it is made of C strings").into_raw()
}

/// Gives a path that cannot exist, so that the linker fails as it does for a library that is missing.
fn refuse(file: &str) -> *const c_char {
    let message = format!(
        "ringway: the program needs {file:?}, whose ABI Ringway does not have (libmpi.so.40 is Open MPI's). Use a build \
         for MPICH or for the standard ABI, or compile it with Ringway's mpicc\n"
    );
    let _ = io::stderr().write_all(message.as_bytes());
    CString::new(format!("/dev/null/{file}")).expect("it is made of a C string").into_raw()
}
