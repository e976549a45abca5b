//! What `ringway trace` prints.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

use super::clocks::Alignment;
use super::job::Job;
use super::life::{Life, NEVER, Outcome, Span, Subject, seconds};
use super::waits::{self, Cause, Wait};

/// The text lists this many of each kind. The JSON lists all.
const LISTED: usize = 10;

#[derive(Serialize)]
pub(super) struct Report<'a> {
    job: &'a str,
    ranks: u32,
    from_s: f64,
    to_s: f64,
    /// The application's sends that were posted in that time.
    messages: u64,
    bytes: u64,
    /// Those of them that a receive took.
    received_messages: u64,
    collective_messages: u64,
    dropped_records: u64,
    waiting_s: BTreeMap<Cause, f64>,
    waits: Vec<Wait>,
    retransmits: Vec<Retransmits>,
    unmatched: Vec<Unmatched>,
    clocks: &'a [Alignment],
    notes: &'a [String],
}

#[derive(Serialize)]
struct Retransmits {
    rank: u32,
    peer: u32,
    segments: u64,
}

/// Receives that got no message, or messages that got no receive, at one rank.
#[derive(Serialize)]
struct Unmatched {
    rank: u32,
    kind: &'static str,
    source: Option<u32>,
    #[serde(flatten)]
    subject: Subject,
    count: u64,
}

impl<'a> Report<'a> {
    pub(super) fn new(job: &'a Job, window: Span) -> Report<'a> {
        let (waits, waiting_s) = waits::divide(job, window);
        let mut report = Report {
            job: &job.name,
            ranks: job.size,
            from_s: seconds(window.from),
            to_s: seconds(window.to),
            messages: 0,
            bytes: 0,
            received_messages: 0,
            collective_messages: 0,
            dropped_records: job.ranks.values().map(|life| life.dropped_records).fold(0, u64::saturating_add),
            waiting_s,
            waits,
            retransmits: Vec::new(),
            unmatched: Vec::new(),
            clocks: &job.clocks,
            notes: &job.notes,
        };
        let inside = |time: i64| (window.from..=window.to).contains(&time);
        for (&rank, life) in &job.ranks {
            for send in life.sends.iter().filter(|send| inside(send.request.posted)) {
                if send.request.subject.is_collective {
                    report.collective_messages += 1;
                } else {
                    (report.messages, report.bytes) =
                        (report.messages + 1, report.bytes.saturating_add(send.bytes));
                    report.received_messages += u64::from(matches!(job.fate(rank, send), Some((_, Some(_)))));
                }
            }
            let mut segments = BTreeMap::<u32, u64>::new();
            for &(_, peer, more) in life.retransmits.iter().filter(|&&(time, ..)| inside(time)) {
                let total = segments.entry(peer).or_default();
                *total = total.saturating_add(more);
            }
            report.retransmits.extend(segments.into_iter().map(|(peer, segments)| Retransmits {
                rank,
                peer,
                segments,
            }));
            report.unmatched.extend(unmatched(job, life, window));
        }
        report.retransmits.sort_by_key(|entry| Reverse(entry.segments));
        report
    }

    fn write_waits(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let total: f64 = self.waiting_s.values().sum();
        if total == 0.0 {
            return writeln!(f, "\nNo rank waited.");
        }
        writeln!(f, "\nWaiting time, over all ranks")?;
        let mut causes: Vec<_> = self.waiting_s.iter().collect();
        causes.sort_by(|a, b| b.1.total_cmp(a.1));
        for (cause, &waited) in causes {
            writeln!(f, "  {:>9} {:>4.0}%  {}", time(waited), 100.0 * waited / total, cause.name())?;
        }
        section(f, "Worst pairs", &self.waits, |wait| {
            let Wait { rank, peer, cause, waiting_s, requests, longest_s, longest_at_s } = *wait;
            let (waited, cause, peer, longest) = (time(waiting_s), cause.name(), name(peer), time(longest_s));
            let (pair, times) = (format!("rank {rank} waited for {peer}"), HumanCount(requests));
            format!("{waited:>9}  {cause:13}  {pair}: {times}x, longest {longest} at {longest_at_s:.3} s")
        })
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Job {}, {} ranks, from {:.3} s to {:.3} s",
            self.job, self.ranks, self.from_s, self.to_s
        )?;
        let counts = [self.messages, self.received_messages, self.collective_messages];
        let ([sent, received, collective], bytes) = (counts.map(HumanCount), BinaryBytes(self.bytes));
        writeln!(
            f,
            "{sent} messages sent ({bytes}), {received} received, and {collective} more in collectives"
        )?;
        self.write_waits(f)?;
        section(f, "Retransmitted segments", &self.retransmits, |Retransmits { rank, peer, segments }| {
            format!("{segments:>9}  from rank {rank} to rank {peer}")
        })?;
        section(f, "Never matched", &self.unmatched, |Unmatched { rank, kind, source, subject, count }| {
            let plural = if *count == 1 { "" } else { "s" };
            format!("{count:>9}  {kind}{plural} at rank {rank}, from {}, {subject}", name(*source))
        })?;
        section(f, "Clocks", self.clocks, |Alignment { host, first_rank, offset_s, drift_ppm, error_s }| {
            let trust = error_s
                .map_or("by its wall clock alone".to_owned(), |error| format!("to within {}", time(error)));
            format!("{host} (rank {first_rank}): offset {offset_s:+.6} s, drift {drift_ppm:+.1} ppm, {trust}")
        })?;
        section(f, "Notes", self.notes, String::clone)
    }
}

/// What was cancelled, or withdrawn at a close with nobody waiting, was not meant to match.
fn unmatched(job: &Job, life: &Life, window: Span) -> impl Iterator<Item = Unmatched> {
    const CANCELLED: Outcome = Outcome::Failed(1);
    let mut counts = BTreeMap::<(&'static str, Option<u32>, Subject), u64>::new();
    for receive in life.receives.iter().filter(|receive| receive.number == 0) {
        let request = &receive.request;
        let in_vain = match request.outcome {
            Outcome::Succeeded | Outcome::Unknown => false,
            Outcome::Pending => true,
            Outcome::Failed(_) => request.awaited != NEVER,
        };
        if in_vain && request.span().within(window).is_some() {
            *counts.entry(("receive", receive.source, request.subject)).or_default() += 1;
        }
    }
    for (&source, lane) in &life.lanes {
        for arrival in lane.arrivals.iter().filter(|arrival| arrival.receive.is_none() && !arrival.is_offer) {
            let outcome = arrival.send.map(|index| job.ranks[&source].sends[index as usize].request.outcome);
            if (life.whole_since..=window.to).contains(&arrival.time) && outcome != Some(CANCELLED) {
                *counts.entry(("message", Some(source), arrival.subject)).or_default() += 1;
            }
        }
    }
    let rank = life.header.rank;
    counts.into_iter().map(move |((kind, source, subject), count)| Unmatched {
        rank,
        kind,
        source,
        subject,
        count,
    })
}

fn section<T>(f: &mut Formatter<'_>, title: &str, entries: &[T], line: impl Fn(&T) -> String) -> fmt::Result {
    if !entries.is_empty() {
        writeln!(f, "\n{title}")?;
    }
    entries.iter().take(LISTED).try_for_each(|entry| writeln!(f, "  {}", line(entry)))?;
    match entries.len().saturating_sub(LISTED) {
        0 => Ok(()),
        more => writeln!(f, "  and {more} more, which --json lists"),
    }
}

fn name(rank: Option<u32>) -> String {
    rank.map_or("any rank".to_owned(), |rank| format!("rank {rank}"))
}

fn time(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    if time.is_zero() { "0".to_owned() } else { format!("{time:.1?}") }
}
