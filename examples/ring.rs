//! Passes a token once round all ranks: the first thing to run under a new launcher or on a new cluster.
//!
//!     cargo build --release --example ring
//!     srun -n 64 target/release/examples/ring
//!
//! The token collects the most descriptors and memory that any rank holds, and rank 0 prints them.

use std::fs;

use anyhow::{Context, Result, ensure};
use ringway::{Config, Engine};

const TOKEN: u64 = 1;

fn main() -> Result<()> {
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    let (rank, size) = (world.rank(), world.size());
    let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);

    let mut token = [0; 3];
    if rank != 0 {
        world.recv(previous, TOKEN, &mut token)?;
    }
    let passing = world.isend(next, TOKEN, stamp(token)?.to_vec());
    if rank == 0 {
        world.recv(previous, TOKEN, &mut token)?;
        let [hops, descriptors, memory_kib] = token;
        ensure!(hops == size as u64, "the token visited {hops} of {size} ranks");
        println!("{hops} ranks, each with at most {descriptors} descriptors and {memory_kib} KiB");
    }
    passing.wait()?;
    Ok(engine.close()?)
}

fn stamp([hops, descriptors, memory_kib]: [u64; 3]) -> Result<[u64; 3]> {
    // The listing has a descriptor of its own.
    let open = fs::read_dir("/proc/self/fd")?.count() as u64 - 1;
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak_kib = peak.context("/proc/self/status has no VmHWM")?.trim().parse()?;
    Ok([hops + 1, descriptors.max(open), memory_kib.max(peak_kib)])
}
