//! Reads a file with tokio-uring and streams it to another rank, awaiting Ringway's requests on the same
//! runtime. Both libraries take a buffer and give it back, so the blocks pass between them uncopied.
//!
//!     cargo build --release --bin ringway --example tokio_uring_file
//!     target/release/ringway run -n 2 -- target/release/examples/tokio_uring_file FILE

use std::env;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ringway::{Comm, Config, Engine, Tag};
use tokio_uring::fs::File;

const BLOCK_BYTES: usize = 1 << 20;
const BLOCK: u64 = 1;
const CHECKSUM: u64 = 2;

fn main() -> Result<()> {
    let path = env::args_os().nth(1).context("name a file to send")?;
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    ensure!(world.size() == 2, "this needs two ranks: start it with `ringway run -n 2 --`");
    let runtime = tokio_uring::Runtime::new(&tokio_uring::builder()).context("tokio-uring needs io_uring")?;
    if world.rank() == 0 {
        runtime.block_on(send(&world, path.as_ref()))?;
    } else {
        runtime.block_on(receive(&world))?;
    }
    Ok(engine.close()?)
}

async fn send(world: &Comm, path: &Path) -> Result<()> {
    let file = File::open(path).await.with_context(|| format!("cannot open {path:?}"))?;
    let (mut offset, mut hasher) = (0, DefaultHasher::new());
    let mut block = Vec::with_capacity(BLOCK_BYTES);
    let mut in_flight = None;
    loop {
        // The last block travels while this one is read.
        let (read, filled) = file.read_at(block, offset).await;
        if read.with_context(|| format!("cannot read {path:?}"))? == 0 {
            break;
        }
        offset += filled.len() as u64;
        hasher.write(&filled);
        block = match in_flight.replace(world.isend(1, BLOCK, filled)) {
            Some(request) => request.await?.buffer,
            None => Vec::with_capacity(BLOCK_BYTES),
        };
        block.clear();
    }
    if let Some(request) = in_flight {
        request.await?;
    }
    world.isend(1, CHECKSUM, hasher.finish().to_le_bytes().to_vec()).await?;
    Ok(file.close().await?)
}

async fn receive(world: &Comm) -> Result<()> {
    let (mut total, mut hasher) = (0, DefaultHasher::new());
    let mut buffer = vec![0u8; BLOCK_BYTES];
    loop {
        let done = world.irecv(0, Tag::Any, buffer).await?;
        let message = &done.buffer[..done.status.bytes as usize];
        if done.status.tag == CHECKSUM {
            ensure!(message == hasher.finish().to_le_bytes(), "the file arrived changed");
            println!("received {total} bytes, and the checksum agrees");
            return Ok(());
        }
        hasher.write(message);
        total += message.len();
        buffer = done.buffer;
    }
}
