//! A root deals tasks of uneven length to whichever worker is free. It sleeps while it waits, so it needs no
//! core of its own, and if a worker dies or fails, it deals that worker's task again.
//!
//!     cargo build --release --bin ringway --example farm
//!     target/release/ringway run -n 4 --keep-going -- target/release/examples/farm [TASKS]

use std::collections::HashMap;
use std::env;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ringway::{Comm, Config, Engine, Error, Source, Tag};
use rustix::time::{ClockId, clock_gettime};

const ROOT: usize = 0;
const TASK: u64 = 0;
const STOP: u64 = 1;
const RESULT: u64 = 2;
/// Task `n` counts the primes in the `n`-th range of this many numbers.
const RANGE: u64 = 100_000;

fn main() -> Result<()> {
    let tasks = env::args().nth(1).map_or(Ok(100), |text| text.parse()).context("TASKS must be a number")?;
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    ensure!(world.size() > 1, "this needs a root and workers: start it with `ringway run -n 4 --`");
    if world.rank() == ROOT {
        let start = Instant::now();
        let primes = deal(&world, tasks)?;
        let (wall, cpu) = (start.elapsed(), Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?);
        ensure!(primes == sieve(tasks * RANGE), "the workers' count is wrong");
        println!("farm: {primes} primes below {}, all checked", tasks * RANGE);
        println!("it took {wall:.1?}, and the root used {cpu:.1?} of CPU");
    } else {
        work(&world)?;
    }
    Ok(engine.close()?)
}

fn deal(world: &Comm, tasks: u64) -> Result<u64> {
    let mut waiting: Vec<u64> = (0..tasks).collect();
    let mut free: Vec<usize> = (1..world.size()).collect();
    let mut dealt = HashMap::new();
    let mut primes = 0;
    while !waiting.is_empty() || !dealt.is_empty() {
        while let (Some(&worker), Some(&task)) = (free.last(), waiting.last()) {
            free.pop();
            // A send fails only if that worker is gone, and the task then goes to the next.
            if world.send(worker, TASK, &[task]).is_ok() {
                dealt.insert(worker, task);
                waiting.pop();
            }
        }
        let mut count = [0u64];
        match world.recv(Source::Any, RESULT, &mut count) {
            Ok(status) => {
                // If the worker was lost just after answering, its task has been dealt again.
                if dealt.remove(&status.source).is_some() {
                    primes += count[0];
                    free.push(status.source);
                }
            }
            Err(Error::PeerLost { rank, .. }) => {
                eprintln!("worker {rank} is lost; the others carry on");
                waiting.extend(dealt.remove(&rank));
            }
            Err(error) => return Err(error.into()),
        }
    }
    for worker in free {
        // A worker that is lost by now has nothing left to lose.
        let _ = world.send::<u64>(worker, STOP, &[]);
    }
    Ok(primes)
}

fn work(world: &Comm) -> Result<()> {
    let is_prime = |n: u64| n > 1 && (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    let mut task = [0u64];
    while world.recv(ROOT, Tag::Any, &mut task)?.tag != STOP {
        let count = (task[0] * RANGE..(task[0] + 1) * RANGE).filter(|&n| is_prime(n)).count();
        world.send(ROOT, RESULT, &[count as u64])?;
    }
    Ok(())
}

/// The number of primes below `limit`, found another way.
fn sieve(limit: u64) -> u64 {
    let mut is_prime = vec![true; limit as usize];
    for n in 2..=(limit as usize).isqrt() {
        if is_prime[n] {
            is_prime[n * n..].iter_mut().step_by(n).for_each(|multiple| *multiple = false);
        }
    }
    is_prime.iter().skip(2).filter(|&&is_prime| is_prime).count() as u64
}
