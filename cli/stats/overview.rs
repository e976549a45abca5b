//! What `ringway stats --job` prints: why the job is stuck, if it is, and a row for each rank.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use indicatif::BinaryBytes;
use ringway::{PeerStats, Stats};
use serde_json::{Value, json};

use super::holdups::{self, Holdup, Observed};
use super::job::Job;
use super::query::Answer;
use crate::text::{count_of, printable, table};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// A rank that moves no message between two looks this far apart may be stuck.
const BETWEEN_LOOKS: Duration = Duration::from_millis(300);

const HEADINGS: [&str; 10] = [
    "rank",
    "host",
    "pid",
    "sent",
    "received",
    "queued",
    "unexpected",
    "budget used",
    "retrans",
    "longest wait",
];

pub(super) struct Overview<'a> {
    job: &'a Job,
    answers: Vec<Result<Answer>>,
    holdups: Vec<Holdup>,
}

impl<'a> Overview<'a> {
    pub(super) fn take(job: &'a Job) -> Self {
        let before = job.ask_all(ANSWER_TIMEOUT);
        thread::sleep(BETWEEN_LOOKS);
        let answers = job.ask_all(ANSWER_TIMEOUT);
        let observed: Vec<_> = (before.iter().zip(&answers).enumerate())
            .map(|(rank, (before, now))| Observed {
                host: job.host(rank),
                before: before.as_ref().ok().map(|answer| &answer.stats),
                now: now.as_ref().map(|answer| &answer.stats),
            })
            .collect();
        Self { job, holdups: holdups::find(&observed), answers }
    }

    pub(super) fn to_json(&self) -> String {
        let describe = |(rank, answer): (usize, &Result<Answer>)| match answer {
            Ok(answer) => serde_json::from_str(&answer.line).expect("it has been parsed before"),
            Err(error) => json!({ "rank": rank, "host": self.job.host(rank), "error": error.to_string() }),
        };
        let ranks: Vec<Value> = self.answers.iter().enumerate().map(describe).collect();
        json!({ "job": self.job.name(), "size": ranks.len(), "holdups": self.holdups, "ranks": ranks })
            .to_string()
            + "\n"
    }

    pub(super) fn to_text(&self) -> String {
        let size = self.answers.len();
        let hosts: HashSet<_> = (0..size).map(|rank| self.job.host(rank)).collect();
        let mut text = format!(
            "Job {}: {} on {}\n",
            self.job.name(),
            count_of(size, "rank"),
            count_of(hosts.len(), "host")
        );
        if self.holdups.is_empty() {
            text += "No rank holds up the others.\n";
        }
        text.extend(self.holdups.iter().map(|holdup| printable(&holdup.text) + ".\n"));
        let row = |(rank, answer): (usize, &Result<Answer>)| {
            let mut cells = vec![rank.to_string(), self.job.host(rank).to_owned()];
            match answer {
                Ok(answer) => cells.extend(figures(&answer.stats)),
                Err(error) => {
                    cells.extend(["-"; 7].map(str::to_owned).into_iter().chain([error.to_string()]))
                }
            }
            cells
        };
        let rows =
            [HEADINGS.map(str::to_owned).into()].into_iter().chain(self.answers.iter().enumerate().map(row));
        text + "\n" + &table(&rows.collect::<Vec<_>>())
    }
}

fn figures(stats: &Stats) -> [String; 8] {
    let total = |of: fn(&PeerStats) -> u64| stats.peers.iter().map(of).sum::<u64>().to_string();
    let wait = stats.awaited_requests.first().or(holdups::long_transfer(stats));
    [
        stats.pid.to_string(),
        total(|peer| peer.sent_messages + peer.collective_sent_messages),
        total(|peer| peer.received_messages + peer.collective_received_messages),
        total(|peer| peer.queued_send_messages),
        total(|peer| peer.unexpected_messages),
        BinaryBytes(stats.budget_used_bytes).to_string(),
        total(|peer| peer.retransmits),
        wait.map_or(String::new(), |request| format!("{:.1} s, {request}", request.age_us as f64 / 1e6)),
    ]
}
