//! Dividing each wait among its causes.
//!
//! A request is waited for from when the program first asks for its outcome until it is done, so a transfer that
//! ends behind a computation costs nothing. Waits that overlap count once.

use std::collections::BTreeMap;

use serde::Serialize;

use super::job::Job;
use super::life::{Life, NEVER, Outcome, Receive, Request, Send, Span, seconds};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    LateSender,
    LateReceiver,
    NoCredit,
    Network,
}

/// How long one rank waited for another, for one cause.
#[derive(Serialize)]
pub(super) struct Wait {
    pub(super) rank: u32,
    /// `None` for receives from any source that nothing matched.
    pub(super) peer: Option<u32>,
    pub(super) cause: Cause,
    pub(super) waiting_s: f64,
    pub(super) requests: u64,
    /// The longest for one request, and when it began.
    pub(super) longest_s: f64,
    pub(super) longest_at_s: f64,
}

/// A request's life in stages, each with the time at which it ends.
type Stages = [(Cause, i64); 4];

/// The waits of one rank for one peer and cause.
#[derive(Default)]
struct Account {
    spans: Vec<Span>,
    requests: u64,
    longest: (i64, i64),
}

impl Cause {
    pub(super) const ALL: [Cause; 4] =
        [Cause::LateSender, Cause::LateReceiver, Cause::NoCredit, Cause::Network];

    pub(super) fn name(self) -> &'static str {
        ["late sender", "late receiver", "no credit", "network"][self as usize]
    }
}

/// The waits, longest first, and the seconds that each cause has cost all ranks together.
pub(super) fn divide(job: &Job, window: Span) -> (Vec<Wait>, BTreeMap<Cause, f64>) {
    let (mut waits, mut totals) = (Vec::new(), BTreeMap::from(Cause::ALL.map(|cause| (cause, 0.0))));
    for (&rank, life) in &job.ranks {
        let mut accounts = BTreeMap::<(Cause, Option<u32>), Account>::new();
        let mut book = |request: &Request, peer, stages: Stages| {
            let mut from = request.awaited.max(window.from);
            for (cause, end) in stages {
                let to = end.min(request.done).min(window.to);
                if from < to {
                    accounts.entry((cause, peer)).or_default().add(Span { from, to });
                    from = to;
                }
            }
        };
        let counts = |request: &Request| request.awaited != NEVER && request.outcome != Outcome::Unknown;
        for send in life.sends.iter().filter(|send| counts(&send.request)) {
            book(&send.request, Some(send.peer), stages_of_send(job, life, send));
        }
        for receive in life.receives.iter().filter(|receive| counts(&receive.request)) {
            book(&receive.request, receive.source, stages_of_receive(job, life, receive));
        }
        let mut by_cause = BTreeMap::<Cause, Vec<Span>>::new();
        for ((cause, peer), Account { mut spans, requests, longest }) in accounts {
            let (longest_s, longest_at_s) = (seconds(longest.0), seconds(longest.1));
            waits.push(Wait {
                rank,
                peer,
                cause,
                waiting_s: covered(&mut spans),
                requests,
                longest_s,
                longest_at_s,
            });
            by_cause.entry(cause).or_default().append(&mut spans);
        }
        for (cause, mut spans) in by_cause {
            *totals.entry(cause).or_default() += covered(&mut spans);
        }
    }
    waits.sort_by(|a, b| b.waiting_s.total_cmp(&a.waiting_s));
    (waits, totals)
}

fn stages_of_send(job: &Job, life: &Life, send: &Send) -> Stages {
    let receive_posted = match job.fate(life.header.rank, send) {
        _ if send.is_eager => 0,
        Some((_, Some(receive))) => receive.request.posted,
        Some((arrival, None)) if arrival.time >= job.ranks[&send.peer].whole_since => NEVER,
        // The receiver's side is missing. If the send never ended, its receive is the likeliest reason.
        _ if send.request.outcome != Outcome::Succeeded => NEVER,
        _ => 0,
    };
    [
        (Cause::Network, opened(life, send.peer)),
        (Cause::NoCredit, send.departed),
        (Cause::LateReceiver, receive_posted),
        (Cause::Network, NEVER),
    ]
}

fn stages_of_receive(job: &Job, life: &Life, receive: &Receive) -> Stages {
    let (posted, connected, departed) = match (job.origin(life, receive), receive.source) {
        (Some((_, Some(send))), Some(source)) => {
            (send.request.posted, opened(&job.ranks[&source], life.header.rank), send.departed)
        }
        (Some((arrival, _)), _) => (arrival.time, 0, 0),
        (None, _) => (NEVER, 0, 0),
    };
    [
        (Cause::LateSender, posted),
        (Cause::Network, connected),
        (Cause::NoCredit, departed),
        (Cause::Network, NEVER),
    ]
}

/// When the lane to a peer opened. A send cannot lack credit before that.
fn opened(life: &Life, peer: u32) -> i64 {
    life.lanes.get(&peer).map_or(NEVER, |lane| lane.opened)
}

impl Account {
    fn add(&mut self, span: Span) {
        self.requests += 1;
        self.longest = self.longest.max((span.to - span.from, span.from));
        match self.spans.last_mut() {
            Some(last) if (last.from..=last.to).contains(&span.from) => last.to = last.to.max(span.to),
            _ => self.spans.push(span),
        }
    }
}

/// The seconds that at least one of the spans covers.
fn covered(spans: &mut [Span]) -> f64 {
    spans.sort_by_key(|span| span.from);
    let (mut total, mut reached) = (0, 0);
    for span in spans {
        total += (span.to - span.from.max(reached)).max(0);
        reached = reached.max(span.to);
    }
    seconds(total)
}
