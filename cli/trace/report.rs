//! What `ringway trace` prints.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use indicatif::{BinaryBytes, HumanCount};
use ringway::LaneKind;
use serde::Serialize;

use super::clocks::Alignment;
use super::culprits::Culprit;
use super::job::Job;
use super::merge::OpenTimes;
use super::message::{Message, NEVER, Outcome, Span, Subject, seconds};
use super::waits::{Cause, Wait, Waits};

/// The text lists this many of each kind. The JSON lists all.
const LISTED: usize = 10;

/// The text leaves out a rank that has caused less than this share of the waiting.
const LEAST_SHARE: f64 = 0.01;

#[derive(Serialize)]
pub(super) struct Report<'a> {
    culprits: Vec<Culprit>,
    job: &'a str,
    ranks: u32,
    from_s: f64,
    to_s: f64,
    #[serde(flatten)]
    counts: Counts,
    dropped_records: u64,
    lanes: Vec<Lanes>,
    waiting_s: BTreeMap<Cause, f64>,
    waits: Vec<Wait>,
    retransmits: Vec<Retransmits>,
    unmatched: Vec<Unmatched>,
    clocks: &'a [Alignment],
    notes: &'a [String],
}

/// Adds up what happened inside a window.
pub(super) struct Tally<'a> {
    job: &'a Job,
    window: Span,
    counts: Counts,
    waits: Waits<'a>,
    /// Segments, by rank and peer.
    retransmits: BTreeMap<(u32, u32), u64>,
    /// By rank, kind, source and subject.
    unmatched: BTreeMap<(u32, &'static str, Option<u32>, Subject), u64>,
}

#[derive(Default, Serialize)]
struct Counts {
    /// The application's sends that were posted in that time.
    messages: u64,
    bytes: u64,
    /// Those of them that a receive took.
    received_messages: u64,
    collective_messages: u64,
}

/// The peers that one rank had a lane to, by its kind.
#[derive(Serialize)]
struct Lanes {
    rank: u32,
    shared_memory: Vec<u32>,
    tcp: Vec<u32>,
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

impl<'a> Tally<'a> {
    pub(super) fn new(job: &'a Job, window: Span) -> Tally<'a> {
        let (counts, retransmits, unmatched) = Default::default();
        Tally { job, window, counts, waits: Waits::new(job, window), retransmits, unmatched }
    }

    pub(super) fn add(&mut self, message: &Message) {
        self.waits.add(message);
        if let Some(send) = message.send.filter(|send| self.window.contains(send.request.posted)) {
            let counts = &mut self.counts;
            if send.request.subject.is_collective {
                counts.collective_messages += 1;
            } else {
                (counts.messages, counts.bytes) =
                    (counts.messages + 1, counts.bytes.saturating_add(send.bytes));
                counts.received_messages += u64::from(message.receive.is_some());
            }
        }
        if let Some((kind, subject)) = self.left_unmatched(message) {
            *self.unmatched.entry((message.receiver, kind, message.sender, subject)).or_default() += 1;
        }
    }

    pub(super) fn add_retransmits(&mut self, rank: u32, time: i64, peer: u32, segments: u64) {
        if self.window.contains(time) {
            let total = self.retransmits.entry((rank, peer)).or_default();
            *total = total.saturating_add(segments);
        }
    }

    pub(super) fn summarise(&mut self, open: &OpenTimes) {
        self.waits.summarise(open);
    }

    pub(super) fn finish(self) -> Report<'a> {
        let (job, (waits, waiting_s, culprits)) = (self.job, self.waits.finish());
        let mut retransmits: Vec<_> = self
            .retransmits
            .into_iter()
            .map(|((rank, peer), segments)| Retransmits { rank, peer, segments })
            .collect();
        retransmits.sort_by_key(|entry| Reverse(entry.segments));
        let unmatched =
            |((rank, kind, source, subject), count)| Unmatched { rank, kind, source, subject, count };
        let lanes = job.ranks.iter().map(|(&rank, file)| {
            let [shared_memory, tcp] = [LaneKind::SharedMemory, LaneKind::Tcp].map(|kind| {
                file.lanes.iter().filter(|(_, lane)| lane.kind == Some(kind)).map(|(&peer, _)| peer).collect()
            });
            Lanes { rank, shared_memory, tcp }
        });
        Report {
            culprits,
            lanes: lanes.collect(),
            job: &job.name,
            ranks: job.size,
            from_s: seconds(self.window.from),
            to_s: seconds(self.window.to),
            counts: self.counts,
            dropped_records: job.ranks.values().map(|rank| rank.dropped_records).fold(0, u64::saturating_add),
            waiting_s,
            waits,
            retransmits,
            unmatched: self.unmatched.into_iter().map(unmatched).collect(),
            clocks: &job.clocks,
            notes: &job.notes,
        }
    }

    /// What was cancelled, or withdrawn at a close with nobody waiting, was not meant to match.
    fn left_unmatched(&self, message: &Message) -> Option<(&'static str, Subject)> {
        if let Some(receive) = message.receive {
            let request = receive.request;
            let in_vain = match request.outcome {
                Outcome::Succeeded | Outcome::Unknown => false,
                Outcome::Pending => true,
                Outcome::Failed(_) => request.awaited != NEVER,
            };
            let counts = receive.number == 0 && in_vain && request.span().within(self.window).is_some();
            return counts.then_some(("receive", request.subject));
        }
        let arrival =
            message.arrival.filter(|arrival| !arrival.is_offer && arrival.time <= self.window.to)?;
        let is_cancelled = message.send.is_some_and(|send| send.request.outcome == Outcome::CANCELLED);
        (self.job.is_whole(message.receiver, arrival.time) && !is_cancelled)
            .then_some(("message", arrival.subject))
    }
}

impl Report<'_> {
    fn write_answer(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let has_waited = self.waiting_s.values().any(|&waited| waited > 0.0);
        let Some(worst) = self.culprits.first() else {
            return if has_waited { writeln!(f, "No rank kept another waiting.\n") } else { Ok(()) };
        };
        let network = 1.0 - self.culprits.iter().map(|culprit| culprit.share).sum::<f64>();
        let runner_up = self.culprits.get(1).map_or(0.0, |culprit| culprit.share);
        let opening = if network > worst.share {
            format!(
                "The job waited mostly for the network ({:.0}%), and of its ranks most for",
                100.0 * network
            )
        } else if worst.share < 1.5 * runner_up {
            "The job waited for several ranks alike, and most for".to_owned()
        } else {
            "The job waited for".to_owned()
        };
        let Culprit { rank, host, waiting_s, share, times, late_s, .. } = worst;
        let host = host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
        let times = if *times == 1 { "once".to_owned() } else { format!("{} times", HumanCount(*times)) };
        writeln!(f, "{opening} rank {rank}{host}: {times}, for {} in all.", time(*late_s))?;
        writeln!(
            f,
            "That cost the ranks {} together, which is {:.0}% of their waiting.\n",
            time(*waiting_s),
            100.0 * share
        )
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
        let notable = self.culprits.partition_point(|culprit| culprit.share >= LEAST_SHARE);
        section(f, "Where the waits began", &self.culprits[..notable], |culprit| {
            let Culprit { rank, waiting_s, share, times, longest_s, .. } = *culprit;
            let (waited, times, longest) = (time(waiting_s), HumanCount(times), time(longest_s));
            format!("{waited:>9} {:>4.0}%  rank {rank}: late {times}x, longest {longest}", 100.0 * share)
        })?;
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
        self.write_answer(f)?;
        writeln!(
            f,
            "Job {}, {} ranks, from {:.3} s to {:.3} s",
            self.job, self.ranks, self.from_s, self.to_s
        )?;
        let Counts { messages, bytes, received_messages, collective_messages } = self.counts;
        let counts = [messages, received_messages, collective_messages];
        let ([sent, received, collective], bytes) = (counts.map(HumanCount), BinaryBytes(bytes));
        writeln!(
            f,
            "{sent} messages sent ({bytes}), {received} received, and {collective} more in collectives"
        )?;
        self.write_waits(f)?;
        section(f, "Lanes", &self.lanes, |Lanes { rank, shared_memory, tcp }| {
            format!("rank {rank}: shared memory to {}, TCP to {}", list(shared_memory), list(tcp))
        })?;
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

fn list(ranks: &[u32]) -> String {
    crate::text::ranges(ranks.iter().map(|&rank| rank as usize))
}

fn name(rank: Option<u32>) -> String {
    rank.map_or("any rank".to_owned(), |rank| format!("rank {rank}"))
}

fn time(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    if time.is_zero() { "0".to_owned() } else { format!("{time:.1?}") }
}
