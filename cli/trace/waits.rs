//! Dividing each wait among its causes.
//!
//! A request is waited for from when the program first asks for its outcome until it is done, so a transfer that
//! ends behind a computation costs nothing. Waits that overlap count once.

use std::collections::BTreeMap;

use serde::Serialize;

use super::culprits::{self, Culprit, Culprits};
use super::job::Job;
use super::merge::OpenTimes;
use super::message::{Message, NEVER, Outcome, Request, Send, Span, seconds};
use super::steps::Steps;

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

/// Adds up the waits inside a window.
pub(super) struct Waits<'a> {
    job: &'a Job,
    window: Span,
    /// By rank, cause and peer.
    accounts: BTreeMap<(u32, Cause, Option<u32>), Account>,
    /// By rank and cause, so that waits for several peers at once count once.
    for_any_peer: BTreeMap<(u32, Cause), Steps>,
    culprits: Culprits,
}

/// A request's life in stages, each with the time at which it ends.
type Stages = [(Cause, i64); 4];

/// The waits of one rank for one peer and cause.
#[derive(Default)]
struct Account {
    spans: Steps,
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

impl<'a> Waits<'a> {
    pub(super) fn new(job: &'a Job, window: Span) -> Waits<'a> {
        Waits {
            job,
            window,
            accounts: BTreeMap::new(),
            for_any_peer: BTreeMap::new(),
            culprits: Culprits::default(),
        }
    }

    pub(super) fn add(&mut self, message: &Message) {
        let counts = |request: &Request| request.awaited != NEVER && request.outcome != Outcome::Unknown;
        if let Some((sender, send)) = message.sent().filter(|(_, send)| counts(&send.request)) {
            self.book(
                sender,
                Some(send.peer),
                send.peer,
                &send.request,
                stages_of_send(self.job, message, sender, send),
            );
        }
        if let Some(receive) = message.receive.filter(|receive| counts(&receive.request)) {
            self.book(
                message.receiver,
                receive.source,
                message.receiver,
                &receive.request,
                stages_of_receive(self.job, message),
            );
        }
    }

    pub(super) fn summarise(&mut self, open: &OpenTimes) {
        let window = [self.window.from, self.window.to];
        let by_peer = self.accounts.iter_mut().map(|(&(rank, ..), account)| (rank, &mut account.spans));
        for (rank, spans) in
            by_peer.chain(self.for_any_peer.iter_mut().map(|(&(rank, _), spans)| (rank, spans)))
        {
            spans.summarise([open.of(rank), &window]);
        }
    }

    /// The waits, longest first, the seconds that each cause has cost all ranks together, and the ranks at which it began.
    pub(super) fn finish(self) -> (Vec<Wait>, BTreeMap<Cause, f64>, Vec<Culprit>) {
        let describe = |((rank, cause, peer), Account { spans, requests, longest })| Wait {
            rank,
            peer,
            cause,
            waiting_s: seconds(spans.covered_ns()),
            requests,
            longest_s: seconds(longest.0),
            longest_at_s: seconds(longest.1),
        };
        let mut waits: Vec<_> = self.accounts.into_iter().map(describe).collect();
        waits.sort_by(|a, b| b.waiting_s.total_cmp(&a.waiting_s));
        let mut totals = BTreeMap::from(Cause::ALL.map(|cause| (cause, 0.0)));
        for ((_, cause), spans) in self.for_any_peer {
            *totals.entry(cause).or_default() += seconds(spans.covered_ns());
        }
        (waits, totals, self.culprits.finish(self.job))
    }

    fn book(&mut self, rank: u32, peer: Option<u32>, receiver: u32, request: &Request, stages: Stages) {
        let mut from = request.awaited.max(self.window.from);
        for (cause, end) in stages {
            let to = end.min(request.done).min(self.window.to);
            if from < to {
                self.accounts.entry((rank, cause, peer)).or_default().add(Span { from, to });
                self.for_any_peer.entry((rank, cause)).or_default().add(Span { from, to });
                let mover = match cause {
                    Cause::Network => Some(None),
                    Cause::NoCredit => Some(Some(receiver)),
                    Cause::LateSender | Cause::LateReceiver => peer.map(Some),
                };
                if let Some(peer) = mover {
                    let call = request.subject.is_collective.then_some(request.subject);
                    let wait = culprits::Wait { to, from, rank, peer, call };
                    if to == self.window.to || (to == request.done && request.outcome == Outcome::Pending) {
                        self.culprits.add_unfinished(wait);
                    } else {
                        self.culprits.add(wait);
                    }
                }
                from = to;
            }
        }
    }
}

fn stages_of_send(job: &Job, message: &Message, sender: u32, send: &Send) -> Stages {
    let receive_posted = match (message.arrival, message.receive) {
        _ if send.is_eager => 0,
        (_, Some(receive)) => receive.request.posted,
        (Some(arrival), None) if job.is_whole(send.peer, arrival.time) => NEVER,
        // The receiver's side is missing. If the send never ended, its receive is the likeliest reason.
        _ if send.request.outcome != Outcome::Succeeded => NEVER,
        _ => 0,
    };
    [
        (Cause::Network, job.ranks[&sender].opened(send.peer)),
        (Cause::NoCredit, send.departed),
        (Cause::LateReceiver, receive_posted),
        (Cause::Network, NEVER),
    ]
}

fn stages_of_receive(job: &Job, message: &Message) -> Stages {
    let (posted, connected, departed) = match (message.sent(), message.arrival) {
        (Some((sender, send)), _) => {
            (send.request.posted, job.ranks[&sender].opened(send.peer), send.departed)
        }
        (None, Some(arrival)) => (arrival.time, 0, 0),
        (None, None) => (NEVER, 0, 0),
    };
    [
        (Cause::LateSender, posted),
        (Cause::Network, connected),
        (Cause::NoCredit, departed),
        (Cause::Network, NEVER),
    ]
}

impl Account {
    fn add(&mut self, span: Span) {
        self.requests += 1;
        self.longest = self.longest.max((span.to - span.from, span.from));
        self.spans.add(span);
    }
}
