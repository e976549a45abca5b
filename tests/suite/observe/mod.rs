//! Jobs that are slow or stuck for a known cause, and what the statistics, `top` and traces say of them.

mod files;
mod job;
mod lanes;
mod long_runs;
mod outside;
mod refused;
mod stats;
mod traces;

use std::path::{Path, PathBuf};

use ringway::{Comm, PeerStats};
use serde_json::Value;

use crate::harness::{self, Ended, Job, finish, ringway};

fn run(arguments: &str) -> Ended {
    finish(ringway(arguments).spawn().unwrap())
}

#[track_caller]
fn json(arguments: &str) -> Value {
    let ended = run(arguments);
    assert_eq!(ended.code, Some(0), "{ended:?}");
    serde_json::from_str(&ended.stdout).unwrap()
}

fn peer(world: &Comm, rank: usize) -> PeerStats {
    world.stats().peers.into_iter().find(|peer| peer.rank == rank).unwrap_or_default()
}

/// A job that runs once, and the folder of its traces.
fn traced(size: usize) -> (Job, PathBuf) {
    let folder = harness::scratch().join("traces");
    (
        Job::new(size).set("backend", "auto").set("shared_memory", "auto").set("trace", folder.display()),
        folder,
    )
}

#[track_caller]
fn report(folder: &Path) -> Value {
    json(&format!("trace --json {}", folder.display()))
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "expected \"{words}\" in:\n{text}");
}
