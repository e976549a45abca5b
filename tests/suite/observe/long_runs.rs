//! `ringway trace` on a run that is too long to hold in memory. The files are made here, from the documented
//! format, since a real job would take minutes and could not give exact figures.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::assert_says;
use crate::harness::{self, finish};

const ROUNDS: u64 = 60_000;
const ROUND_NS: u64 = 1000;

/// Keeping every message takes about twice as much.
const DATA_LIMIT_KIB: u32 = 12 << 10;

const SEND: u8 = 1;
const RECEIVE: u8 = 2;
const DEPARTED: u8 = 3;
const ARRIVED: u8 = 4;
const MATCHED: u8 = 5;
const AWAITED: u8 = 6;
const DONE: u8 = 7;

/// A file of format 1.
#[derive(Default)]
struct Trace {
    blocks: Vec<u8>,
    records: u64,
}

impl Trace {
    /// Each record is its kind, the nanoseconds since the one before, and its fields.
    fn block(&mut self, time_ns: u64, records: &[(u8, u64, &[u64])]) {
        let mut body = Vec::new();
        for &(kind, delay_ns, fields) in records {
            body.push((fields.len() as u8) << 5 | kind);
            for mut number in [delay_ns].into_iter().chain(fields.iter().copied()) {
                while number >= 0x80 {
                    body.push(number as u8 | 0x80);
                    number >>= 7;
                }
                body.push(number as u8);
            }
        }
        let sizes = (records.len() as u64) << 32 | body.len() as u64;
        self.blocks.extend([sizes, self.records, time_ns].map(u64::to_le_bytes).as_flattened());
        self.blocks.extend(body);
        self.records += records.len() as u64;
    }

    fn save(self, folder: &Path, rank: usize) {
        let header = json!({
            "job": "long", "rank": rank, "size": 2, "host": "a", "clock": "one", "origin_ns": 0, "origin_unix_ns": 0
        });
        let header = format!("ringway trace 1\n{header}\n").into_bytes();
        fs::write(folder.join(format!("long-rank-{rank}.trace")), [header, self.blocks].concat()).unwrap();
    }
}

/// In each round rank 1 waits 100 ns for a late sender, and rank 0 cancels a second message. For the middle half of
/// the run rank 1 also waits for a receive that nothing matches, and a message from the start is never received.
fn write_long_run(folder: &Path) {
    let (mut sender, mut receiver) = (Trace::default(), Trace::default());
    sender.block(0, &[(SEND, 0, &[0, 1, 0, 9, 8]), (DEPARTED, 0, &[0, 1, 0]), (DONE, 0, &[0, 0])]);
    receiver.block(0, &[(ARRIVED, 0, &[0, 1, 0, 9, 8, 0])]);
    for round in 0..ROUNDS {
        let (time_ns, taken, cancelled) = (round * ROUND_NS, 2 * round + 2, 2 * round + 3);
        if round == ROUNDS / 4 {
            receiver.block(time_ns, &[(RECEIVE, 0, &[1, 0, 0, 5, 0]), (AWAITED, 0, &[1])]);
        } else if round == ROUNDS / 4 * 3 {
            receiver.block(time_ns, &[(DONE, 0, &[1, 1])]);
        }
        sender.block(
            time_ns,
            &[
                (SEND, 100, &[0, 1, 0, 7, 8]),
                (DEPARTED, 0, &[0, taken, 0]),
                (DONE, 10, &[0, 0]),
                (SEND, 300, &[0, 1, 0, 8, 8]),
                (DEPARTED, 0, &[0, cancelled, 1]),
                (DONE, 300, &[0, 1]),
            ],
        );
        receiver.block(
            time_ns,
            &[
                (RECEIVE, 0, &[0, 0, 0, 7, 0]),
                (AWAITED, 0, &[0]),
                (ARRIVED, 150, &[0, taken, 0, 7, 8, 0]),
                (MATCHED, 0, &[0, 0, taken]),
                (DONE, 0, &[0, 0]),
                (ARRIVED, 300, &[0, cancelled, 0, 8, 8, 1]),
            ],
        );
    }
    sender.save(folder, 0);
    receiver.save(folder, 1);
}

/// The messages, those received, and the microseconds lost to a late sender and to the network.
fn figures(folder: &Path, options: &str) -> Value {
    let script = format!(r#"ulimit -d {DATA_LIMIT_KIB}; exec "$0" trace --json "$1" {options}"#);
    let mut shell = Command::new("sh");
    shell.args(["-ec", &script, env!("CARGO_BIN_EXE_ringway")]).arg(folder);
    let ended = finish(shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    assert!(ended.code == Some(0) && ended.stderr.is_empty(), "{ended:?}");
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    let micros = |cause: &str| (report["waiting_s"][cause].as_f64().unwrap() * 1e6).round() as u64;
    json!([report["messages"], report["received_messages"], micros("late_sender"), micros("network")])
}

#[test]
fn a_long_run_is_reported_exactly_in_little_memory() {
    let folder = harness::scratch();
    write_long_run(&folder);
    symlink("/dev/null", folder.join("timeline.json")).unwrap();
    assert_eq!(figures(&folder, ""), json!([120_001, 60_000, 30_000 + 3000, 3000]));
    assert_says(&fs::read_to_string(folder.join("in-flight.svg")).unwrap(), "rank 1, peak 2");
}

#[test]
fn a_window_of_a_long_run_is_reported_exactly_in_little_memory() {
    let folder = harness::scratch();
    write_long_run(&folder);
    assert_eq!(
        figures(&folder, "--from 0.01 --to 0.02 --limit 10"),
        json!([20_000, 10_000, 5000 + 500, 500])
    );
}
