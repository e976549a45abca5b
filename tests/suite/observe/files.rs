//! Trace files that are cut short, damaged, missing or mixed, and folders that cannot take them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use ringway::Comm;
use rustix::process::{Rlimit, getrlimit, setrlimit};

use super::{assert_says, json, report, run, traced};
use crate::harness::{self, Resource, eventually};

fn exchange(world: &Comm, count: u64) {
    let other = 1 - world.rank();
    (0..count).for_each(|tag| _ = world.sendrecv(other, tag, &[0u8], other, tag, &mut [0u8]).unwrap());
}

fn file_of(folder: &Path, rank: usize) -> PathBuf {
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_str().unwrap().ends_with(&format!("rank-{rank}.trace"))).unwrap()
}

/// Version 0.1.0 wrote these files, and `reports.jsonl` from them. The job had three clocks, a small budget,
/// collectives, probes, cancels, and messages and a receive that never matched.
fn stored_traces() -> (PathBuf, String) {
    let (stored, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/observe/format-1"), harness::scratch());
    for entry in fs::read_dir(&stored).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    (folder, fs::read_to_string(stored.join("reports.jsonl")).unwrap())
}

#[test]
fn stored_traces_of_format_1_give_the_same_reports() {
    let (folder, expected) = stored_traces();
    for (window, expected) in ["", "--from 0.2 --to 0.4"].into_iter().zip(expected.lines()) {
        let mut report = super::json(&format!("trace --json {} {window}", folder.display()));
        // That version had only TCP, and did not report lanes.
        let lanes = report.as_object_mut().unwrap().remove("lanes").unwrap();
        assert_eq!(lanes[1], serde_json::json!({ "rank": 1, "shared_memory": [], "tcp": [0, 2] }));
        // Nor did it follow waits to their origin.
        assert!(report.as_object_mut().unwrap().remove("culprits").unwrap()[0]["rank"].is_u64());
        assert_eq!(report, expected.parse::<serde_json::Value>().unwrap());
    }
}

#[test]
fn a_report_is_printed_though_its_pictures_cannot_be_written() {
    let (folder, _) = stored_traces();
    let (timeline, plot) = (folder.join("timeline.json"), folder.join("in-flight.svg"));
    let script = r#"ulimit -f 1; exec "$0" trace "$1""#;
    let limited = Command::new("sh")
        .args(["-ec", script, env!("CARGO_BIN_EXE_ringway")])
        .arg(&folder)
        .output()
        .unwrap();
    assert!(limited.status.success() && !timeline.exists() && !plot.exists(), "{limited:?}");
    assert_says(&String::from_utf8_lossy(&limited.stdout), "Worst pairs");

    symlink("/dev/full", &timeline).unwrap();
    let ended = run(&format!("trace {}", folder.display()));
    assert_eq!(ended.code, Some(0), "{ended:?}");
    assert_says(&ended.stderr, "timeline.json: No space left");
    assert_says(&ended.stdout, &format!("Wrote {}\n", plot.display()));
}

#[test]
fn a_cut_or_damaged_file_gives_what_it_can_and_never_a_crash() {
    let (job, folder) = traced(2);
    job.run(|world| exchange(world, 20));
    let (path, command) = (file_of(&folder, 1), format!("trace {}", folder.display()));
    let whole = fs::read(&path).unwrap();
    for position in (0..whole.len()).step_by(whole.len() / 25) {
        let mut damaged = whole.clone();
        damaged[position..].iter_mut().take(9).for_each(|byte| *byte = 0xff);
        for bytes in [&whole[..position], &damaged] {
            fs::write(&path, bytes).unwrap();
            let ended = run(&command);
            assert_eq!(ended.code, Some(0), "at byte {position}: {ended:?}");
        }
    }
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    assert_eq!(report(&folder)["received_messages"], 40);
    assert_says(&run(&command).stdout, "rank 1 did not close");

    fs::write(&path, "ringway trace 2\n{}\n").unwrap();
    let text = run(&command).stdout;
    assert_says(&text, "its format is version 2");
    assert_says(&text, "there is no trace of rank 1");
}

#[test]
fn a_folder_without_traces_is_an_error_that_says_what_to_do() {
    let empty = run(&format!("trace {}", harness::scratch().display()));
    assert_eq!(empty.code, Some(1));
    assert_says(&empty.stderr, "holds no traces; run the job with RINGWAY_TRACE=");
    assert_says(&run("trace /no/such/folder").stderr, "cannot read the folder /no/such/folder");
}

#[test]
fn a_second_job_keeps_the_first_one_and_is_the_one_reported() {
    let (job, folder) = traced(2);
    let first = job.run(|world| {
        exchange(world, 1);
        println!("{}", world.stats().job);
    });
    job.run(|world| exchange(world, 2));
    assert_eq!(report(&folder)["messages"], 4);
    assert_eq!(json(&format!("trace --json {} --job {}", folder.display(), first[0]))["messages"], 2);
}

#[test]
fn records_that_the_disk_refuses_are_counted_and_the_job_goes_on() {
    let (job, folder) = traced(1);
    job.run(|world| {
        let limit = getrlimit(Resource::Fsize);
        let dropped = || world.stats().trace_dropped_records.unwrap();
        let to_itself = |tag| _ = world.sendrecv(0, tag, &[0u8], 0, tag, &mut [0u8]).unwrap();
        setrlimit(Resource::Fsize, Rlimit { current: Some(1), ..limit }).unwrap();
        (0..5000).for_each(to_itself);
        eventually("a block is refused", || dropped() > 0);
        setrlimit(Resource::Fsize, limit).unwrap();
        eventually("the file and the engine agree", || report(&folder)["dropped_records"] == dropped());
        (0..10).for_each(to_itself);
    });
    let report = report(&folder);
    assert!((10..5010).contains(&report["received_messages"].as_u64().unwrap()), "{report}");
    assert_eq!(report["unmatched"], serde_json::json!([]));
    assert_says(&run(&format!("trace {}", folder.display())).stdout, "rank 0 dropped");
}
