//! Keeps a job busy with mixed sizes, tags, threads and cancels, checks every payload, and reports memory
//! over time. Run it on a new cluster or kernel, or with the settings that you mean to use.
//!
//!     cargo build --release --bin ringway --example soak
//!     target/release/ringway run -n 8 -- target/release/examples/soak [SECONDS [SEED]]
//!
//! Memory is sampled between epochs, when nothing is in flight, so what grows there has been left behind.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use ringway::{Comm, Config, Engine, Error, Request, Source};

const THREADS: u64 = 3;
const ROUNDS_PER_EPOCH: u64 = 8;
const LABELS: u64 = 4;
const MAX_BYTES: usize = 4 << 20;
const REPORTS: u32 = 10;
const REPORT: u64 = u64::MAX;

fn main() -> Result<()> {
    let argument =
        |index, default| env::args().nth(index).map_or(Ok(default), |text: String| text.parse::<u64>());
    let duration = Duration::from_secs(argument(1, 10).context("SECONDS is a whole number")?);
    let seed = argument(2, 1).context("SEED is a whole number")?;
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();

    // Every payload is a piece of this, so making and checking one costs a copy and a comparison.
    let mut dice = Dice(seed);
    let stock: Vec<u8> = (0..MAX_BYTES / 4).flat_map(|_| dice.next().to_le_bytes()).collect();
    let (start, mut tally, mut reports) = (Instant::now(), Tally::default(), 0);
    if world.rank() == 0 {
        println!("seconds    messages        GB     cancels   heap MiB   resident MiB   descriptors");
    }
    for epoch in 0.. {
        tally = run_epoch(&world, &stock, seed, epoch).into_iter().fold(tally, Tally::plus);
        let elapsed = start.elapsed();
        let mut over = [u8::from(elapsed >= duration)];
        drop(world.isend(0, REPORT, sample(tally)?.to_vec()));
        if world.rank() == 0 {
            let [messages, bytes, cancels, heap, resident, descriptors] = combine_samples(&world)?;
            if elapsed >= duration * reports / REPORTS {
                reports = (elapsed.div_duration_f64(duration) * f64::from(REPORTS)).min(1e3) as u32 + 1;
                let (seconds, gb) = (elapsed.as_secs_f64(), bytes as f64 / 1e9);
                let [heap, resident] = [heap, resident].map(|bytes| bytes as f64 / f64::from(1 << 20));
                println!(
                    "{seconds:7.1} {messages:11} {gb:9.2} {cancels:11} {heap:10.2} {resident:14.1} {descriptors:13}"
                );
            }
            (1..world.size()).try_for_each(|rank| world.send(rank, REPORT, &over).map(drop))?;
        } else {
            world.recv(0, REPORT, &mut over)?;
        }
        if over == [1] {
            break;
        }
    }
    let stats = engine.stats();
    engine.close()?;
    if world.rank() == 0 {
        let [zero_copy, lent, copied] =
            [stats.zero_copy_bytes, stats.lent_bytes, stats.copied_bytes].map(|bytes| bytes / 1_000_000);
        println!("over TCP, rank 0 sent {zero_copy} MB by zero-copy, lent {lent} MB and copied {copied} MB");
        println!("every payload was checked; the last three columns are the largest rank's");
    }
    Ok(())
}

/// Fresh threads each time, so that threads come and go as well.
fn run_epoch(world: &Comm, stock: &[u8], seed: u64, epoch: u64) -> Vec<Tally> {
    let play = |number| {
        Round { world, stock, seed, number }.run().unwrap_or_else(|error| {
            // Returning would wait for the other threads, and they for ranks that wait for this one.
            eprintln!("rank {}, round {number}: {error:#}", world.rank());
            std::process::exit(1)
        })
    };
    let work = |thread| {
        let numbers = (0..ROUNDS_PER_EPOCH).map(|step| (epoch * ROUNDS_PER_EPOCH + step) * THREADS + thread);
        numbers.map(play).fold(Tally::default(), Tally::plus)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a thread does not panic")).collect()
    })
}

/// Each rank sends a burst to the rank some places on. Both ends work the burst out from the seed.
struct Round<'a> {
    world: &'a Comm,
    stock: &'a [u8],
    seed: u64,
    number: u64,
}

impl Round<'_> {
    fn run(&self) -> Result<Tally> {
        let (rank, size) = (self.world.rank(), self.world.size());
        let shift = self.dice(0).below(size);
        let (dest, source) = ((rank + shift) % size, (rank + size - shift) % size);
        let (mut whim, mut tally) = (self.dice(1 + size + rank), Tally::default());

        let mut sends = Vec::new();
        for (tag, payload) in self.burst(rank) {
            let send = |buffer, synchronous| match synchronous {
                true => self.world.issend(dest, tag, buffer),
                false => self.world.isend(dest, tag, buffer),
            };
            let request = send(payload.to_vec(), whim.below(8) == 0);
            match whim.below(16) {
                0 => drop(request),
                1 => sends.extend(cancel(request, &mut tally)?.err().map(|buffer| send(buffer, false))),
                _ => sends.push(request),
            }
        }

        // The sort is stable, so each tag's messages are due in the order sent.
        let (mut due, order) = (self.burst(source), whim.next());
        due.sort_by_key(|(tag, _)| (tag ^ order) % LABELS);
        for (tag, payload) in due {
            let from = if whim.below(2) == 0 { Source::Any } else { source.into() };
            let receive = || match whim.below(3) {
                0 => self.world.irecv_vec(from, tag),
                spare_bytes => self.world.irecv(from, tag, vec![0; payload.len() + spare_bytes - 1]),
            };
            let done = receive_despite_cancels(receive, tally.messages % 4 == 0, &mut tally)?;
            let (status, len) = (done.status, payload.len());
            ensure!(
                (status.source, status.tag, status.bytes) == (source, tag, len as u64),
                "got {status:?} in place of {len} bytes from rank {source} with tag {tag}"
            );
            ensure!(done.buffer[..len] == *payload, "the payload of {status:?} arrived changed");
            tally = tally.plus(Tally { messages: 1, bytes: status.bytes, cancels: 0 });
        }
        ringway::wait_all(sends).into_iter().try_for_each(|outcome| outcome.map(drop))?;
        Ok(tally)
    }

    /// The tags and payloads that `sender` sends. Now and then there are enough to use up its credit.
    fn burst(&self, sender: usize) -> Vec<(u64, &[u8])> {
        let mut dice = self.dice(1 + sender);
        let (count, max_bits) =
            if dice.below(64) == 0 { (1500, 12) } else { (dice.below(24), MAX_BYTES.ilog2()) };
        let message = |_| {
            let bits = dice.below(max_bits as usize + 1);
            let len = dice.below((1 << bits) + 1);
            (self.number * LABELS + dice.next() % LABELS, &self.stock[dice.below(MAX_BYTES)..][..len])
        };
        (0..count).map(message).collect()
    }

    fn dice(&self, stream: usize) -> Dice {
        Dice(Dice(Dice(self.seed).next() ^ self.number).next() ^ stream as u64)
    }
}

fn receive_despite_cancels(
    mut receive: impl FnMut() -> Request<Vec<u8>>,
    try_cancel: bool,
    tally: &mut Tally,
) -> Result<ringway::Completed<Vec<u8>>> {
    if try_cancel && let Ok(done) = cancel(receive(), tally)? {
        return Ok(done);
    }
    Ok(receive().wait()?)
}

/// The completion if the cancel came too late, or else the buffer.
fn cancel<B>(request: Request<B>, tally: &mut Tally) -> Result<Result<ringway::Completed<B>, B>> {
    request.cancel();
    match request.wait() {
        Ok(done) => Ok(Ok(done)),
        Err(failed) if failed.error == Error::Cancelled => {
            tally.cancels += 1;
            Ok(Err(failed.buffer))
        }
        Err(failed) => Err(failed.error.into()),
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    messages: u64,
    bytes: u64,
    /// Those that won.
    cancels: u64,
}

impl Tally {
    fn plus(self, other: Tally) -> Tally {
        Tally {
            messages: self.messages + other.messages,
            bytes: self.bytes + other.bytes,
            cancels: self.cancels + other.cancels,
        }
    }
}

/// The tally, then this process's heap bytes, resident bytes and descriptors.
fn sample(tally: Tally) -> Result<[u64; 6]> {
    let statm = fs::read_to_string("/proc/self/statm")?;
    let pages: usize = statm.split(' ').nth(1).context("a short /proc/self/statm")?.parse()?;
    let [heap, resident, descriptors] = [
        HEAP_BYTES.load(Relaxed),
        pages * rustix::param::page_size(),
        fs::read_dir("/proc/self/fd")?.count(),
    ];
    Ok([tally.messages, tally.bytes, tally.cancels, heap as u64, resident as u64, descriptors as u64])
}

/// The sums of all ranks' tallies, and the maxima of the rest.
fn combine_samples(world: &Comm) -> Result<[u64; 6]> {
    let (mut all, mut one) = ([0; 6], [0; 6]);
    for rank in 0..world.size() {
        world.recv(rank, REPORT, &mut one)?;
        all = std::array::from_fn(|at| if at < 3 { all[at] + one[at] } else { all[at].max(one[at]) });
    }
    Ok(all)
}

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }
}

/// Resident memory includes what the allocator keeps for reuse. The bytes in use show a slow leak far sooner.
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.dealloc(address, layout) }
    }
}
