//! The thread that writes a rank's trace, so that a slow disk never holds up a message.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use ringway_protocol::{Map, Rank};
use ringway_transport::{Unshared, shielded, thread};
use rustix::time::{ClockId, clock_gettime};

use super::Recorder;
use super::blocks::{Block, Blocks};
use crate::runtime::Core;

const FORMAT_VERSION: u32 = 1;

/// With blocks of 64 KiB, the trace holds 8 MiB at most.
const QUEUED_BLOCKS: usize = 126;

/// A rank that is killed loses at most this much of its trace.
const FLUSH_PERIOD: Duration = Duration::from_millis(100);

/// An idle rank writes the time once in so many periods.
const PERIODS_PER_SIGN_OF_LIFE: u32 = 10;

/// Dropping it completes the file.
pub(crate) struct Writer {
    stop: SyncSender<Option<Block>>,
    thread: Option<JoinHandle<()>>,
}

struct Scribe {
    core: Arc<Core>,
    file: Unshared<File>,
    len_bytes: u64,
    has_failed: bool,
    dropped_records: Arc<AtomicU64>,
    /// What the trace has reported of each peer so far.
    retransmits: Map<Rank, u64>,
}

impl Writer {
    /// Must come before the progress threads start, since frames are counted from the first.
    pub(crate) fn start(folder: &Path, job_name: [u8; 4], core: &Arc<Core>) -> io::Result<Writer> {
        let (rank, size, job) = (core.tuning.rank, core.tuning.size, hex::encode(job_name));
        fs::create_dir_all(folder)?;
        let mut file = Unshared::adopt(File::create_new(folder.join(format!("{job}-rank-{rank}.trace")))?);
        let (origin, origin_ns) = origin(core);
        let header = serde_json::json!({
            "job": job,
            "rank": rank,
            "size": size,
            "host": rustix::system::uname().nodename().to_string_lossy(),
            "pid": std::process::id(),
            "clock": clock_name(),
            "origin_ns": origin_ns,
            "origin_unix_ns": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        });
        let header = format!("ringway trace {FORMAT_VERSION}\n{header}\n");
        file.write_all(header.as_bytes())?;

        let (stop, queue) = sync_channel(QUEUED_BLOCKS);
        let dropped_records = Arc::<AtomicU64>::default();
        let blocks = Blocks::new(stop.clone(), dropped_records.clone());
        let recorder = Box::new(Recorder::new(rank, size, core.network.clone(), origin, blocks));
        core.with(|state| state.replace_recorder(Some(recorder)));
        let scribe = Scribe {
            core: core.clone(),
            file,
            len_bytes: header.len() as u64,
            has_failed: false,
            dropped_records,
            retransmits: Map::default(),
        };
        let thread = thread::spawn_quiet("ringway-trace".to_owned(), move || scribe.run(&queue))?;
        Ok(Writer { stop, thread: Some(thread) })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.stop.send(None);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Scribe {
    fn run(mut self, queue: &Receiver<Option<Block>>) {
        let (mut due, mut periods) = (Instant::now() + FLUSH_PERIOD, 0);
        loop {
            match queue.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Some(block)) => self.write(&block),
                Ok(None) => break,
                Err(_) => {}
            }
            if Instant::now() >= due {
                (due, periods) = (Instant::now() + FLUSH_PERIOD, (periods + 1) % PERIODS_PER_SIGN_OF_LIFE);
                self.note_retransmits();
                self.core.trace(|trace| trace.flush(periods == 0));
            }
        }
        self.note_retransmits();
        let last = self.core.with(|state| state.replace_recorder(None)).map(|recorder| recorder.finish());
        queue.try_iter().flatten().chain(last).for_each(|block| self.write(&block));
        match self.dropped_records.load(Ordering::Relaxed) {
            0 => {}
            records => {
                shielded(|| tracing::warn!(records, "the trace could not keep up, and lacks some records"))
            }
        }
    }

    fn note_retransmits(&mut self) {
        for (peer, health) in self.core.link_health() {
            let known = self.retransmits.entry(peer).or_default();
            if health.retransmits > *known {
                let segments = health.retransmits - std::mem::replace(known, health.retransmits);
                self.core.trace(|trace| trace.retransmitted(peer, segments));
            }
        }
    }

    /// A block that does not fit is cut off again, so the file stays sound and later blocks may still follow.
    fn write(&mut self, block: &Block) {
        let Err(error) = self.file.write_all_at(&block.bytes, self.len_bytes) else {
            return self.len_bytes += block.bytes.len() as u64;
        };
        let _ = self.file.set_len(self.len_bytes);
        self.dropped_records.fetch_add(block.records.into(), Ordering::Relaxed);
        if !std::mem::replace(&mut self.has_failed, true) {
            shielded(|| tracing::warn!(%error, "cannot write the trace"));
        }
    }
}

/// One moment, on the engine's clock and as `CLOCK_MONOTONIC` counts it. Of some tries, the least disturbed.
fn origin(core: &Core) -> (Instant, u64) {
    let tries = [(); 8].map(|()| (core.network.now(), clock_gettime(ClockId::Monotonic), core.network.now()));
    let (before, time, after) =
        tries.into_iter().min_by_key(|&(before, _, after)| after - before).expect("eight");
    (before + (after - before) / 2, time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The same for processes that share `CLOCK_MONOTONIC`: those of one boot and one time namespace.
fn clock_name() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/time").unwrap_or_default();
    Some(format!("{} {}", boot.trim(), namespace.display()))
}
