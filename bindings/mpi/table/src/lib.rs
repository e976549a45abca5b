//! Reads `calls.txt` and `constants.txt`, and generates from them each ABI's constants, exported functions and header.

mod calls;
mod constants;
mod exports;
mod header;

/// A set of values and layouts that programs are compiled against.
#[derive(Clone, Copy, PartialEq)]
pub enum Abi {
    /// MPICH's, which Intel's and Cray's libraries share.
    Mpich,
    /// That of MPI 5.0.
    Standard,
}

impl Abi {
    /// The name by which programs ask for the library.
    pub fn soname(self) -> &'static str {
        match self {
            Abi::Mpich => "libmpi.so.12",
            Abi::Standard => "libmpi_abi.so.1",
        }
    }

    /// Rust source with a constant for each row.
    pub fn rust_constants(self) -> String {
        constants::all(self).map(|constant| constant.to_rust()).collect()
    }

    /// Rust source with every exported function.
    pub fn rust_exports(self) -> String {
        exports::source(&calls::all(self))
    }

    /// The C header.
    pub fn header(self) -> String {
        header::source(self)
    }
}

/// The rows of a table, each with the heading of its section.
fn rows(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let mut section = "";
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(move |line| {
        let heading = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        section = heading.unwrap_or(section);
        heading.is_none().then_some((section, line))
    })
}

/// A name of the table as C has it.
fn full_name(name: &str) -> String {
    if name.starts_with("MPI") { name.to_owned() } else { format!("MPI_{name}") }
}
