//! Clients pour 25-byte operations on a server that starts late. Each operation is simply sent by itself:
//! Ringway batches a burst, and holds the clients back once the server's memory budget is spent.
//!
//!     cargo build --release --bin ringway --example flood
//!     target/release/ringway run -n 3 -- target/release/examples/flood [OPERATIONS]
//!
//! While it runs, `ringway top` shows the same queues from outside.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ringway::{Comm, Config, Engine, Source};

const SERVER: usize = 0;
const OPERATION: u64 = 0;
/// A client's own requests are its own memory, so it keeps only this many in flight.
const WINDOW: usize = 1024;

type Operation = [u8; 25];

fn main() -> Result<()> {
    let count = env::args().nth(1).map_or(Ok(1_000_000), |text| text.parse());
    let count = count.context("OPERATIONS must be a number")?;
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    ensure!(world.size() > 1, "this needs a server and clients: start it with `ringway run -n 3 --`");
    if world.rank() == SERVER {
        thread::sleep(Duration::from_millis(500));
        println!("after half a second of doing something else:\n{}", engine.stats());
        serve(&world, count)?;
    } else {
        pour(&world, count)?;
    }
    Ok(engine.close()?)
}

/// A kind, a key and a value.
fn operation(client: usize, number: u64) -> Operation {
    let mut operation = [client as u8; 25];
    operation[1..9].copy_from_slice(&number.to_le_bytes());
    operation
}

fn pour(world: &Comm, count: u64) -> Result<()> {
    let mut in_flight = VecDeque::new();
    for number in 0..count {
        in_flight.push_back(world.isend(SERVER, OPERATION, operation(world.rank(), number).to_vec()));
        if in_flight.len() == WINDOW {
            // This is where a slow server slows the client down.
            for request in in_flight.drain(..WINDOW / 2) {
                request.wait()?;
            }
        }
    }
    in_flight.into_iter().try_for_each(|request| request.wait().map(drop))?;
    Ok(())
}

fn serve(world: &Comm, count: u64) -> Result<()> {
    let (start, total) = (Instant::now(), count * (world.size() as u64 - 1));
    let mut applied = vec![0; world.size()];
    for _ in 0..total {
        let mut received: Operation = [0; 25];
        let client = world.recv(Source::Any, OPERATION, &mut received)?.source;
        ensure!(
            received == operation(client, applied[client]),
            "an operation of rank {client} is out of order"
        );
        applied[client] += 1;
    }
    println!("flood: {total} operations, all checked, in {:.1?}", start.elapsed());
    Ok(())
}
