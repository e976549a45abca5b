//! All ranks of one job on one clock.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::clocks::{self, Alignment};
use super::file::TraceFile;
use super::message::seconds;
use super::rank::{Rank, Ranks};

pub(super) struct Job {
    pub(super) name: String,
    pub(super) size: u32,
    pub(super) ranks: Ranks,
    pub(super) clocks: Vec<Alignment>,
    /// The time of the last record. The job starts at zero.
    pub(super) end: i64,
    /// Warnings about files or records that are missing.
    pub(super) notes: Vec<String>,
}

impl Job {
    /// The job of this name, or else the latest in the folder.
    pub(super) fn load(folder: &Path, name: Option<&str>) -> Result<Job> {
        let mut notes = Vec::new();
        let files = choose(open_all(folder, &mut notes)?, name, &mut notes)?;
        let (name, size) = (files[0].header.job.clone(), files[0].header.size);
        let mut ranks = Ranks::new();
        for file in files {
            let (rank, path) = (file.header.rank, file.path.clone());
            if ranks.contains_key(&rank) {
                notes.push(format!("{} is left out: it is a second file of rank {rank}", path.display()));
                continue;
            }
            let (surveyed, result) = Rank::survey(file);
            notes.extend(result.err().map(|error| format!("{}: {error:#}", path.display())));
            ranks.insert(rank, surveyed);
        }
        let clocks = clocks::align(&mut ranks);
        let end = ranks.values().map(|rank| rank.end).max().unwrap_or(0);
        let mut job = Job { name, size, ranks, clocks, end, notes };
        job.note_gaps();
        Ok(job)
    }

    /// Whether a rank's file has every record from this time on.
    pub(super) fn is_whole(&self, rank: u32, since: i64) -> bool {
        self.ranks.get(&rank).is_some_and(|rank| since >= rank.whole_since)
    }

    fn note_gaps(&mut self) {
        let missing = (0..self.size).filter(|rank| !self.ranks.contains_key(rank));
        if let Some(ranks) = list(missing, (self.size as usize).saturating_sub(self.ranks.len())) {
            self.notes.push(format!("there is no trace of {ranks}; copy each host's files into this folder"));
        }
        let unfinished: Vec<_> = self.ranks.values().filter(|rank| !rank.has_closed).collect();
        if let Some(ranks) = list(unfinished.iter().map(|rank| rank.header().rank), unfinished.len()) {
            let first_end = seconds(unfinished.iter().map(|rank| rank.end).min().unwrap_or(0));
            self.notes.push(format!(
                "{ranks} did not close (killed, or still running); whole up to {first_end:.3} s"
            ));
        }
        for rank in self.ranks.values().filter(|rank| rank.dropped_records > 0) {
            let (rank, records) = (rank.header().rank, rank.dropped_records);
            self.notes.push(format!("rank {rank} dropped {records} records, as its disk was slow or full"));
        }
    }
}

/// Gives at least one file.
fn open_all(folder: &Path, notes: &mut Vec<String>) -> Result<Vec<TraceFile>> {
    let list =
        || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<BTreeSet<_>>>();
    let paths = list().with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let mut files = Vec::new();
    for path in paths.iter().filter(|path| path.extension().is_some_and(|extension| extension == "trace")) {
        match TraceFile::open(path) {
            Ok(file) => files.push(file),
            Err(error) => notes.push(format!("{} is left out: {error:#}", path.display())),
        }
    }
    match (files.is_empty(), notes.first()) {
        (false, _) => Ok(files),
        (true, Some(note)) => bail!("no trace can be read: {}", note.escape_debug()),
        (true, None) => bail!("{0} holds no traces; run the job with RINGWAY_TRACE={0}", folder.display()),
    }
}

/// Keeps the files of one job, and at least one.
fn choose(mut files: Vec<TraceFile>, name: Option<&str>, notes: &mut Vec<String>) -> Result<Vec<TraceFile>> {
    files.sort_by_key(|file| std::cmp::Reverse(file.header.origin_unix_ns));
    let jobs: BTreeSet<_> = files.iter().map(|file| file.header.job.escape_debug().to_string()).collect();
    let (count, jobs) = (jobs.len(), Vec::from_iter(jobs).join(", "));
    if name.is_none() && count > 1 {
        notes.push(format!("this is the latest of {count} jobs in the folder; --job takes one of {jobs}"));
    }
    let name = name.unwrap_or(&files[0].header.job).to_owned();
    files.retain(|file| file.header.job == name);
    if files.is_empty() {
        bail!("the folder has no job {name}, only {jobs}");
    }
    Ok(files)
}

/// Names the first few of `count` ranks.
fn list(ranks: impl Iterator<Item = u32>, count: usize) -> Option<String> {
    const MOST: usize = 8;
    let named = ranks.take(MOST).map(|rank| rank.to_string()).collect::<Vec<_>>().join(", ");
    match count {
        0 => None,
        1 => Some(format!("rank {named}")),
        2..=MOST => Some(format!("ranks {named}")),
        _ => Some(format!("ranks {named} and {} more", count - MOST)),
    }
}
