//! 200 searches a second are split over the workers, and one gatherer merges their answers within a budget
//! of 20 ms. It waits for all workers at once, serves them in the order that they answer, and shows who
//! kept it waiting.
//!
//!     cargo build --release --bin ringway --example gather
//!     target/release/ringway run -n 22 -- target/release/examples/gather [JOBS]

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ringway::{Comm, CompletionQueue, Config, Engine, Tag};

const DEALER: usize = 0;
const GATHERER: usize = 1;
const FIRST_WORKER: usize = 2;
const QUERY: u64 = 0;
const PERIOD: Duration = Duration::from_millis(5);
const BUDGET: Duration = Duration::from_millis(20);
/// Each worker scores this many documents per query, which makes an answer of 16 KiB.
const SHARD: u64 = 2048;

fn main() -> Result<()> {
    let jobs = env::args().nth(1).map_or(Ok(400), |text| text.parse()).context("JOBS must be a number")?;
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    ensure!(world.size() > FIRST_WORKER, "this needs three ranks or more: use `ringway run -n 22 --`");
    // After this, all ranks' clocks have started at about the same moment.
    world.barrier()?;
    match world.rank() {
        DEALER => deal(&world, jobs)?,
        GATHERER => gather(&world, jobs)?,
        _ => work(&world, jobs)?,
    }
    Ok(engine.close()?)
}

fn score(query: u64, document: u64) -> u64 {
    (query + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_mul(2 * document + 1)
}

fn deal(world: &Comm, jobs: u32) -> Result<()> {
    let start = Instant::now();
    for job in 0..jobs {
        thread::sleep((PERIOD * job).saturating_sub(start.elapsed()));
        for worker in FIRST_WORKER..world.size() {
            world.send(worker, QUERY, &[u64::from(job)])?;
        }
    }
    Ok(())
}

fn work(world: &Comm, jobs: u32) -> Result<()> {
    let first = (world.rank() - FIRST_WORKER) as u64 * SHARD;
    for _ in 0..jobs {
        let mut query = [0];
        world.recv(DEALER, QUERY, &mut query)?;
        let scores: Vec<u64> = (first..first + SHARD).map(|document| score(query[0], document)).collect();
        // The tag says which job this answers.
        world.send(GATHERER, query[0], &scores)?;
    }
    Ok(())
}

#[derive(Default)]
struct Merge {
    answers: usize,
    best: u64,
}

fn gather(world: &Comm, jobs: u32) -> Result<()> {
    let (start, workers) = (Instant::now(), world.size() - FIRST_WORKER);
    // A queue costs the same however many requests it holds.
    let queue = CompletionQueue::new();
    for worker in (FIRST_WORKER..world.size()).filter(|_| jobs > 0) {
        queue.push(world.irecv(worker, Tag::Any, vec![0u64; SHARD as usize]));
    }
    let mut open: HashMap<u64, Merge> = HashMap::new();
    let (mut results, mut latencies) = (Vec::new(), Vec::new());
    let mut times_last = vec![0; world.size()];
    while let Some((_, outcome)) = queue.wait() {
        let answer = outcome?;
        let (worker, job) = (answer.status.source, answer.status.tag);
        let merge = open.entry(job).or_default();
        merge.answers += 1;
        merge.best = answer.buffer.iter().copied().fold(merge.best, u64::max);
        if merge.answers == workers {
            results.push((job, merge.best));
            latencies.push(start.elapsed().saturating_sub(PERIOD * job as u32));
            times_last[worker] += 1;
            open.remove(&job);
        }
        if job + 1 < u64::from(jobs) {
            queue.push(world.irecv(worker, Tag::Any, answer.buffer));
        }
    }

    ensure!(results.len() == jobs as usize, "some jobs were never completed");
    for (job, best) in results {
        let expected = (0..workers as u64 * SHARD).map(|document| score(job, document)).max();
        ensure!(Some(best) == expected, "job {job} has a wrong result");
    }
    latencies.sort();
    let late = latencies.iter().filter(|&&latency| latency > BUDGET).count();
    println!("gather: {jobs} jobs from {workers} workers, all checked, {late} over {BUDGET:?}");
    if let Some(worst) = latencies.last() {
        let slowest = (FIRST_WORKER..world.size()).max_by_key(|&worker| times_last[worker]).unwrap_or(0);
        println!("median {:.1?}, worst {worst:.1?}", latencies[latencies.len() / 2]);
        println!("rank {slowest} answered last most often: {} times", times_last[slowest]);
        let backlog = world.stats().peak_budget_used_bytes;
        println!("at most {backlog} bytes of answers were queued here; `ringway top` shows them by rank");
    }
    Ok(())
}
