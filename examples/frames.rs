//! A master decodes image frames and deals them to workers, whose time goes to library code that never
//! calls Ringway. The next frame arrives, and the last result leaves, while a worker computes.
//!
//!     cargo build --release --bin ringway --example frames
//!     target/release/ringway run -n 3 -- target/release/examples/frames [FOLDER | COUNT]
//!
//! It takes the PNG and JPEG files in FOLDER, or generates COUNT frames.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use image::imageops::{self, FilterType};
use image::{ImageFormat, Rgb, RgbImage};
use ringway::{Comm, Config, Engine, Source, Tag};

const MASTER: usize = 0;
/// A frame's tag is its width and height, so that the pixels travel as the decoder left them.
const NO_MORE_FRAMES: u64 = 0;
/// One to work on, and one on its way.
const FRAMES_PER_WORKER: usize = 2;

fn main() -> Result<()> {
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    ensure!(world.size() > 1, "this needs a master and workers: start it with `ringway run -n 3 --`");
    if world.rank() == MASTER {
        master(&world, frames(env::args_os().nth(1).unwrap_or("32".into()).as_ref())?)?;
    } else {
        worker(&world)?;
    }
    Ok(engine.close()?)
}

/// The library call. It knows nothing of Ringway.
fn thumbnail(frame: &RgbImage) -> Vec<u8> {
    imageops::resize(frame, 160, 90, FilterType::CatmullRom).into_raw()
}

fn worker(world: &Comm) -> Result<()> {
    let (mut frames, mut waited, mut worked) = (0, Duration::ZERO, Duration::ZERO);
    let mut next = world.irecv_vec::<u8>(MASTER, Tag::Any);
    loop {
        let start = Instant::now();
        let arrived = next.wait()?;
        if arrived.status.tag == NO_MORE_FRAMES {
            break;
        }
        if frames > 0 {
            waited += start.elapsed();
        }
        next = world.irecv_vec(MASTER, Tag::Any);

        let start = Instant::now();
        let (width, height) = ((arrived.status.tag >> 32) as u32, arrived.status.tag as u32);
        let frame =
            RgbImage::from_raw(width, height, arrived.buffer).context("a frame has too few pixels")?;
        // A send that is dropped carries on, and `close` waits for it.
        drop(world.isend(MASTER, checksum(&frame), thumbnail(&frame)));
        worked += start.elapsed();
        frames += 1;
    }
    println!(
        "worker {}: {frames} frames, {worked:.1?} computing, {waited:.1?} waiting between them",
        world.rank()
    );
    Ok(())
}

fn master(world: &Comm, frames: impl Iterator<Item = Result<RgbImage>>) -> Result<()> {
    let start = Instant::now();
    let mut owed: Vec<VecDeque<Expected>> = (0..world.size()).map(|_| VecDeque::new()).collect();
    let (mut count, mut bytes) = (0, 0);
    for frame in frames {
        let frame = frame?;
        let idlest = (1..world.size()).min_by_key(|&worker| owed[worker].len());
        let worker = match idlest.filter(|&worker| owed[worker].len() < FRAMES_PER_WORKER) {
            Some(worker) => worker,
            None => collect(world, &mut owed)?,
        };
        // Doing every frame's work again would leave the workers nothing to show.
        let thumbnail = (count == 0).then(|| thumbnail(&frame));
        owed[worker].push_back(Expected { checksum: checksum(&frame), thumbnail });
        count += 1;
        bytes += frame.len();
        let shape = u64::from(frame.width()) << 32 | u64::from(frame.height());
        // It travels while the next frame is decoded.
        drop(world.isend(worker, shape, frame.into_raw()));
    }
    while owed.iter().any(|results| !results.is_empty()) {
        collect(world, &mut owed)?;
    }
    for worker in 1..world.size() {
        world.send::<u8>(worker, NO_MORE_FRAMES, &[])?;
    }
    println!("master: {count} frames, {:.1} MB, all checked, in {:.1?}", bytes as f64 / 1e6, start.elapsed());
    Ok(())
}

/// What the master knows of a result before it comes.
struct Expected {
    /// Of the frame. The worker sends that of the frame it got as the result's tag.
    checksum: u64,
    thumbnail: Option<Vec<u8>>,
}

/// Takes a result from whichever worker has one first, checks it, and gives that worker.
fn collect(world: &Comm, owed: &mut [VecDeque<Expected>]) -> Result<usize> {
    let result = world.recv_vec::<u8>(Source::Any, Tag::Any)?;
    let worker = result.status.source;
    let expected = owed[worker].pop_front().context("a result that nobody asked for")?;
    ensure!(result.status.tag == expected.checksum, "worker {worker} got a changed frame");
    ensure!(
        expected.thumbnail.is_none_or(|ours| ours == result.buffer),
        "worker {worker} sent a wrong result"
    );
    Ok(worker)
}

fn checksum(pixels: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(pixels);
    hasher.finish()
}

/// Each frame is decoded, or generated, only when it is asked for.
fn frames(source: &Path) -> Result<Box<dyn Iterator<Item = Result<RgbImage>>>> {
    if !source.is_dir()
        && let Some(count) = source.to_str().and_then(|text| text.parse().ok())
    {
        return Ok(Box::new((0..count).map(|number| Ok(generate(number)))));
    }
    let mut paths = Vec::new();
    for entry in fs::read_dir(source).with_context(|| format!("cannot read the folder {source:?}"))? {
        paths.push(entry?.path());
    }
    paths.retain(|path| ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled()));
    paths.sort();
    ensure!(!paths.is_empty(), "{source:?} holds no PNG or JPEG files");
    let decode = |path: PathBuf| image::open(&path).with_context(|| format!("cannot decode {path:?}"));
    Ok(Box::new(paths.into_iter().map(move |path| Ok(decode(path)?.into_rgb8()))))
}

/// Rings that spread as the frames go by: 2.8 MB each.
fn generate(number: u32) -> RgbImage {
    RgbImage::from_fn(1280, 720, |x, y| {
        let ring = (x.abs_diff(640).pow(2) + y.abs_diff(360).pow(2)) / 256;
        Rgb([ring.wrapping_sub(number.wrapping_mul(8)) as u8, (x / 5) as u8, (y / 3) as u8])
    })
}
