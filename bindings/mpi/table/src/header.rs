//! The C headers: `mpi.h` for MPICH's ABI, and `mpi_abi.h` for the standard one.

use crate::calls::{self, Call, HANDLES};
use crate::{Abi, constants};

pub(crate) fn source(abi: Abi) -> String {
    let own = if abi == Abi::Mpich { include_str!("mpich.h") } else { include_str!("standard.h") };
    let handle = |(word, name): (&str, &str)| match abi {
        Abi::Mpich if word == "file" => format!("typedef struct ADIOI_FileD *{name};\n"),
        Abi::Mpich => format!("typedef int {name};\n"),
        Abi::Standard => format!("typedef struct MPI_ABI_{} *{name};\n", &name["MPI_".len()..]),
    };
    let header = include_str!("frame.h")
        .replace("@HANDLES@\n", &HANDLES.map(handle).concat())
        .replace("@ABI@\n", own)
        .replace(
            "@CONSTANTS@\n",
            &constants::all(abi).filter_map(|constant| constant.to_c()).collect::<String>(),
        )
        .replace(
            "@CALLS@\n",
            &calls::all(abi).iter().filter(|call| !call.is_private).map(prototypes).collect::<String>(),
        );
    match abi {
        Abi::Mpich => format!("#ifdef MPI_ABI\n#include \"mpi_abi.h\"\n#else\n{header}#endif\n"),
        Abi::Standard => header,
    }
}

fn prototypes(call: &Call) -> String {
    let mut types: Vec<&str> =
        call.parameters().map(|kind| &*kind.c).chain(call.is_variadic.then_some("...")).collect();
    types.extend(types.is_empty().then_some("void"));
    let (result, types) = (call.result.as_ref().map_or("int", |result| &result.c), types.join(", "));
    call.names().iter().map(|name| format!("{result} {name}({types});\n")).collect()
}
