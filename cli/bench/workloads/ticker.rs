//! Takes a reading of a stream each second, while the stream runs without a break.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::bench::meter::Stopwatch;

/// What one rank has done in some time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Reading {
    /// The messages that it has received.
    pub(super) received: f64,
    pub(super) wall_s: f64,
    pub(super) cpu_s: f64,
}

/// What a stream tells its ticker.
#[derive(Default)]
pub(super) struct Progress {
    received: AtomicU64,
    has_failed: AtomicBool,
    /// The first message starts the ticker, and a second stops it.
    switch: Option<mpsc::Sender<()>>,
}

/// Runs `stream`, and calls `record` for each of its first `seconds`.
pub(super) fn run(
    seconds: u32,
    record: impl Fn(u32, Reading) -> Result<()> + Send,
    stream: impl FnOnce(&Progress) -> Result<Reading>,
) -> Result<Reading> {
    if seconds == 0 {
        return stream(&Progress::default());
    }
    let ((switch, switched), (sender, readings)) = (mpsc::channel(), mpsc::channel());
    let progress = &Progress { switch: Some(switch.clone()), ..Progress::default() };
    thread::scope(|scope| {
        // Recording waits for the other ranks, which must not delay a reading.
        let recorder = scope.spawn(move || {
            let outcome = readings.iter().try_for_each(|(second, reading)| record(second, reading));
            outcome.inspect_err(|_| progress.has_failed.store(true, Ordering::Relaxed))
        });
        scope.spawn(move || {
            switched.recv().ok()?;
            let (start, stopwatch, mut before) = (Instant::now(), Stopwatch::start(), Reading::default());
            for second in 1..=seconds {
                let left = Duration::from_secs(second.into()).saturating_sub(start.elapsed());
                switched.recv_timeout(left).err().filter(|error| *error == RecvTimeoutError::Timeout)?;
                let now = progress.read(&stopwatch);
                sender.send((second, now.since(std::mem::replace(&mut before, now)))).ok()?;
            }
            Some(())
        });
        let total = stream(progress).inspect_err(|_| _ = [(); 2].map(|()| switch.send(())));
        recorder.join().expect("recording does not panic").and(total)
    })
}

impl Progress {
    pub(super) fn start(&self) {
        self.switch.iter().for_each(|switch| _ = switch.send(()));
    }

    /// Fails if nothing is recorded any more.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.has_failed.load(Ordering::Relaxed), "the seconds cannot be recorded");
        Ok(())
    }

    pub(super) fn count_received(&self, messages: usize) {
        self.received.fetch_add(messages as u64, Ordering::Relaxed);
    }

    pub(super) fn read(&self, since: &Stopwatch) -> Reading {
        Reading {
            received: self.received.load(Ordering::Relaxed) as f64,
            wall_s: since.wall_s(),
            cpu_s: since.cpu_s(),
        }
    }
}

impl Reading {
    fn since(self, before: Reading) -> Reading {
        Reading {
            received: self.received - before.received,
            wall_s: self.wall_s - before.wall_s,
            cpu_s: self.cpu_s - before.cpu_s,
        }
    }
}
