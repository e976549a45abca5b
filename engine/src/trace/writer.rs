//! The thread that writes a rank's trace, so that a slow or full disk never holds up a message or ends the job.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use ringway_protocol::{Map, Rank};
use ringway_transport::{shielded, thread};
use rustix::time::{ClockId, clock_gettime};

use super::Recorder;
use super::blocks::{Block, Blocks};
use super::file::TraceFile;
use super::format::VERSION;
use crate::runtime::Runtime;
use crate::stderr;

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

struct WriterThread {
    runtime: Arc<Runtime>,
    file: TraceFile,
    has_failed: bool,
    dropped_records: Arc<AtomicU64>,
    /// What the trace has reported of each peer so far.
    retransmits: Map<Rank, u64>,
}

impl Writer {
    /// Must come before the progress threads start, since frames are counted from the first. A rank that cannot
    /// be traced still works, so a failure is only reported.
    pub(crate) fn start(folder: &Path, job_name: [u8; 4], runtime: &Arc<Runtime>) -> Option<Writer> {
        let (rank, size, job) = (runtime.tuning().rank, runtime.tuning().size, hex::encode(job_name));
        let path = folder.join(format!("{job}-rank-{rank}.trace"));
        let (origin, origin_ns) = origin(runtime);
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
        let file = TraceFile::new(path, format!("ringway trace {VERSION}\n{header}\n"));

        let (stop, queue) = sync_channel(QUEUED_BLOCKS);
        let dropped_records = Arc::<AtomicU64>::default();
        let blocks = Blocks::new(stop.clone(), dropped_records.clone());
        let recorder = Box::new(Recorder::new(rank, size, runtime.network().clone(), origin, blocks));
        runtime.inspect(|core| core.meter().replace_recorder(Some(recorder)));
        let mut writer = WriterThread {
            runtime: runtime.clone(),
            file,
            has_failed: false,
            dropped_records,
            retransmits: Map::default(),
        };
        let (tell, told) = sync_channel(1);
        let body = move || {
            if let Err(error) = writer.file.create() {
                writer.report_once(&error);
            }
            let _ = tell.send(());
            writer.run(&queue);
        };
        match thread::spawn_quiet("ringway-trace".to_owned(), body) {
            Ok(thread) => {
                // A rank that has started has a file, however soon it is killed.
                let _ = told.recv();
                Some(Writer { stop, thread: Some(thread) })
            }
            Err(error) => {
                runtime.inspect(|core| core.meter().replace_recorder(None));
                report(&format!(
                    "rank {rank} goes on without a trace, since it cannot start a thread: {error}"
                ));
                None
            }
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.stop.send(None);
        self.thread.take().map(JoinHandle::join);
    }
}

impl WriterThread {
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
                self.runtime.inspect(|core| core.meter().trace(|trace| trace.flush(periods == 0)));
            }
        }
        self.note_retransmits();
        let last = self
            .runtime
            .inspect(|core| core.meter().replace_recorder(None))
            .map(|recorder| recorder.finish());
        queue.try_iter().flatten().chain(last).for_each(|block| self.write(&block));
        match self.dropped_records.load(Ordering::Relaxed) {
            records @ 1.. if !self.has_failed => {
                shielded(|| tracing::warn!(records, "the trace could not keep up, and lacks some records"))
            }
            _ => {}
        }
    }

    fn note_retransmits(&mut self) {
        for (peer, health, _) in crate::stats::lane_health(&self.runtime) {
            let known = self.retransmits.entry(peer).or_default();
            if health.retransmits > *known {
                let segments = health.retransmits - std::mem::replace(known, health.retransmits);
                self.runtime.inspect(|core| core.meter().trace(|trace| trace.retransmitted(peer, segments)));
            }
        }
    }

    fn write(&mut self, block: &Block) {
        if let Err(error) = self.file.append(&block.bytes) {
            self.report_once(&error);
            self.dropped_records.fetch_add(block.records.into(), Ordering::Relaxed);
        }
    }

    fn report_once(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let (rank, path) = (self.runtime.tuning().rank, self.file.path().display());
            report(&format!(
                "cannot write the trace {path}: {error}; rank {rank} goes on, and drops its records until it can"
            ));
        }
    }
}

/// Logs a failure, or prints it if logging is off, so that it is never missed.
fn report(failure: &str) {
    shielded(|| {
        if tracing::event_enabled!(tracing::Level::WARN) {
            tracing::warn!("{failure}");
        } else {
            stderr::write(&format!("ringway: {failure}\n"));
        }
    });
}

/// One moment, on the engine's clock and as `CLOCK_MONOTONIC` counts it. It reads both several times, and
/// keeps the pair of readings that lie closest together.
fn origin(runtime: &Runtime) -> (Instant, u64) {
    let tries = [(); 8]
        .map(|()| (runtime.network().now(), clock_gettime(ClockId::Monotonic), runtime.network().now()));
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
