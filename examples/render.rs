//! For each frame, rank 0 broadcasts the camera, and every rank renders one strip and sends it back. On
//! ordinary TCP, one lost packet would stall such a frame for 200 ms.
//!
//!     cargo build --release --bin ringway --example render
//!     target/release/ringway run -n 37 -- target/release/examples/render [FRAMES]
//!
//! To experiment with TCP, set `RINGWAY_RTO_MIN`, `RINGWAY_NAGLE` or `RINGWAY_SEND_BUFFER`.

use std::env;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ringway::{Config, Engine, Op};

const DISPLAY: usize = 0;
const STRIP_PIXELS: usize = 1024;

fn main() -> Result<()> {
    let frames =
        env::args().nth(1).map_or(Ok(300u32), |text| text.parse()).context("FRAMES must be a number")?;
    let engine = Engine::start(Config::from_env()?)?;
    let world = engine.world();
    let is_display = world.rank() == DISPLAY;

    let mut camera = [0f32; 2];
    let mut strip = vec![0u8; STRIP_PIXELS];
    // Only the root of a gather needs room for the result.
    let mut screen = vec![0u8; if is_display { STRIP_PIXELS * world.size() } else { 0 }];
    let mut expected = screen.clone();
    let mut frame_times = Vec::new();
    for frame in 0..frames {
        let start = Instant::now();
        if is_display {
            camera = [frame as f32 * 3.0, 1.0 + frame as f32 / 100.0];
        }
        world.broadcast(DISPLAY, &mut camera)?;
        render(camera, world.rank() * STRIP_PIXELS, &mut strip);
        world.gather(DISPLAY, &strip, &mut screen)?;
        frame_times.push(start.elapsed());

        render(camera, 0, &mut expected);
        ensure!(screen == expected, "frame {frame} is wrong");
    }

    // Each rank knows only of the packets that it had to send again itself.
    let mut retransmits = [engine.stats().peers.iter().map(|peer| peer.retransmits).sum::<u64>()];
    world.reduce(DISPLAY, &mut retransmits, Op::Sum)?;
    frame_times.sort();
    if is_display && let Some(worst) = frame_times.last() {
        println!("render: {frames} frames on {} ranks, all checked", world.size());
        println!("median {:.1?}, worst {worst:.1?}", frame_times[frame_times.len() / 2]);
        println!("{} packets were retransmitted", retransmits[0]);
    }
    Ok(engine.close()?)
}

/// Draws the pixels from number `first` on: stripes that pan and zoom.
fn render([pan, zoom]: [f32; 2], first: usize, pixels: &mut [u8]) {
    for (number, pixel) in (first..).zip(pixels) {
        *pixel = ((number as f32 + pan) / zoom) as u32 as u8;
    }
}
