//! Prints the header of the ABI that its argument names: `mpich` or `standard`.

use ringway_mpi_table::Abi;

fn main() -> Result<(), &'static str> {
    let abi = match std::env::args().nth(1).as_deref() {
        Some("mpich") => Abi::Mpich,
        Some("standard") => Abi::Standard,
        _ => return Err("expected mpich or standard"),
    };
    print!("{}", abi.header());
    Ok(())
}
