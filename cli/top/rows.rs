//! From two samples of every rank to its rates, and to who holds up whom.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use ringway::{LaneKind, PeerState, PeerStats, PendingRequest, Stats, WaitingFor};

use super::sample::{Sample, Who};
use crate::stats::HasLeft;
use crate::stats::holdups::{LONG_US, long_transfer};

/// A sender that lacks credit for this share of the time runs at its receiver's pace.
const THROTTLED: f64 = 0.25;

pub(super) struct Row {
    pub(super) who: Who,
    pub(super) pid: Option<u32>,
    /// `None` if it did not answer.
    pub(super) figures: Option<Figures>,
    pub(super) is_culprit: bool,
    pub(super) remark: String,
}

/// Rates are per second, and include collectives.
pub(super) struct Figures {
    pub(super) job: String,
    pub(super) rank: usize,
    /// Its open lanes: shared memory, then TCP.
    pub(super) lanes: [u64; 2],
    pub(super) sent_messages: f64,
    pub(super) sent_bytes: f64,
    pub(super) received_messages: f64,
    pub(super) received_bytes: f64,
    pub(super) retransmits: f64,
    pub(super) queued: u64,
    pub(super) backlog: u64,
}

/// The signs that one rank delays the others.
#[derive(Clone, Copy, Default)]
struct Blame {
    /// Messages for it that it has not matched: those that have arrived, and those that it has no room for.
    backlog: u64,
    /// Ranks that have waited long for it.
    waiters: usize,
    /// Ranks that it has throttled since the last sample.
    throttled: usize,
}

/// In the order of job and rank, after those of which neither is known.
pub(super) fn compare(before: &Sample, now: &Sample) -> Vec<Row> {
    let (blame_before, blame) = (blame(before, before), blame(before, now));
    let row = |(who, answer): (&Who, &Result<Stats>)| match answer {
        Err(error) => Row {
            who: who.clone(),
            pid: if let Who::Local(listener) = who { Some(listener.pid) } else { None },
            figures: None,
            is_culprit: !error.is::<HasLeft>(),
            remark: error.to_string(),
        },
        Ok(stats) => {
            let key = (stats.job.as_str(), stats.rank);
            let figures = Figures::between(earlier(before, who, stats), stats, blame[&key].backlog);
            let had_backlog = blame_before.get(&key).is_some_and(|blame| blame.backlog > 0);
            let (is_culprit, remark) = judge(stats, &figures, had_backlog, blame[&key]);
            Row { who: who.clone(), pid: Some(stats.pid), figures: Some(figures), is_culprit, remark }
        }
    };
    let mut rows: Vec<_> = now.iter().map(row).collect();
    rows.sort_by_cached_key(|row| row.place().map(|(job, rank)| (job.to_owned(), rank)));
    rows
}

impl Row {
    /// Its job and rank.
    pub(super) fn place(&self) -> Option<(&str, usize)> {
        match &self.who {
            Who::Member { job, rank, .. } => Some((job, *rank)),
            Who::Local(_) => self.figures.as_ref().map(|figures| (figures.job.as_str(), figures.rank)),
        }
    }
}

impl Figures {
    fn between(earlier: &Stats, now: &Stats, backlog: u64) -> Figures {
        let seconds = now.uptime_us.saturating_sub(earlier.uptime_us).max(1) as f64 / 1e6;
        let rate =
            |of: fn(&PeerStats) -> u64| total(now, of).saturating_sub(total(earlier, of)) as f64 / seconds;
        Figures {
            job: now.job.clone(),
            rank: now.rank,
            lanes: [LaneKind::SharedMemory, LaneKind::Tcp].map(|kind| {
                now.peers
                    .iter()
                    .filter(|peer| peer.lane == Some(kind) && peer.state == PeerState::Connected)
                    .count() as u64
            }),
            sent_messages: rate(|peer| peer.sent_messages + peer.collective_sent_messages),
            sent_bytes: rate(|peer| peer.sent_bytes + peer.collective_sent_bytes),
            received_messages: rate(|peer| peer.received_messages + peer.collective_received_messages),
            received_bytes: rate(|peer| peer.received_bytes + peer.collective_received_bytes),
            retransmits: rate(|peer| peer.retransmits),
            queued: total(now, |peer| peer.queued_send_messages),
            backlog,
        }
    }
}

/// A rank that is new is compared with itself.
fn earlier<'a>(before: &'a Sample, who: &Who, now: &'a Stats) -> &'a Stats {
    before.get(who).and_then(|answer| answer.as_ref().ok()).unwrap_or(now)
}

fn blame<'a>(before: &Sample, now: &'a Sample) -> HashMap<(&'a str, usize), Blame> {
    let mut blame = HashMap::<_, Blame>::new();
    for (who, stats) in now.iter().filter_map(|(who, answer)| Some((who, answer.as_ref().ok()?))) {
        let (job, earlier) = (stats.job.as_str(), earlier(before, who, stats));
        let interval_us = stats.uptime_us.saturating_sub(earlier.uptime_us);
        blame.entry((job, stats.rank)).or_default().backlog += total(stats, |peer| peer.unexpected_messages);
        for peer in &stats.peers {
            let claim = blame.entry((job, peer.rank)).or_default();
            claim.backlog += peer.held_send_messages;
            let place = earlier.peers.binary_search_by_key(&peer.rank, |peer| peer.rank);
            let stalled_us = peer
                .credit_stall_us
                .saturating_sub(place.map_or(0, |place| earlier.peers[place].credit_stall_us));
            claim.throttled += usize::from(stalled_us as f64 > THROTTLED * interval_us as f64);
            // A long transfer is not its peer's fault.
            let mut waits = long_waits(stats).filter(|request| request.waiting_for != WaitingFor::Network);
            claim.waiters += usize::from(waits.any(|request| request.peer == Some(peer.rank)));
        }
    }
    blame
}

/// Whether the rank holds up others, and what there is to say of it.
fn judge(stats: &Stats, figures: &Figures, had_backlog: bool, blame: Blame) -> (bool, String) {
    let Blame { waiters, throttled, .. } = blame;
    let behind_s = figures.backlog as f64 / figures.received_messages;
    let is_behind = had_backlog && behind_s * 1e6 >= LONG_US as f64;
    // A rank that waits for another only passes the delay on.
    let wait = long_waits(stats).next();
    let lost = stats.peers.iter().find(|peer| peer.lost_reason.is_some());
    match (wait, lost) {
        _ if is_behind && behind_s.is_finite() => (true, format!("{behind_s:.1} s behind")),
        (Some(request), _) if is_behind => (true, format!("stuck, {}", describe(request))),
        (Some(request), _) => (false, describe(request)),
        _ if is_behind => (true, "not receiving".to_owned()),
        _ if had_backlog && throttled == 1 => (true, "slows 1 sender".to_owned()),
        _ if had_backlog && throttled > 1 => (true, format!("slows {throttled} senders")),
        _ if waiters == 1 => (true, "1 rank waits for it".to_owned()),
        _ if waiters > 1 => (true, format!("{waiters} ranks wait for it")),
        (_, Some(peer)) => (false, format!("has lost rank {}", peer.rank)),
        _ => (false, String::new()),
    }
}

fn describe(request: &PendingRequest) -> String {
    let peer = request.peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}"));
    let age = Duration::from_micros(request.age_us).as_secs_f64();
    match request.waiting_for {
        WaitingFor::Sender => format!("{age:.1} s for {peer} to send"),
        WaitingFor::Receiver => format!("{age:.1} s for {peer} to receive"),
        WaitingFor::Credit => format!("{age:.1} s for credit from {peer}"),
        _ => format!("{age:.1} s for the network to {peer}"),
    }
}

fn long_waits(stats: &Stats) -> impl Iterator<Item = &PendingRequest> {
    stats.awaited_requests.iter().filter(|request| request.age_us >= LONG_US).chain(long_transfer(stats))
}

fn total(stats: &Stats, of: fn(&PeerStats) -> u64) -> u64 {
    stats.peers.iter().map(of).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_receiver_that_works_fast_is_still_marked_if_its_sender_lacks_credit() {
        let sample = |uptime_us: u64, credit_stall_us: u64| {
            let peers = [
                json!({ "rank": 1, "unexpected_messages": 500, "received_messages": uptime_us }),
                json!({ "rank": 0, "credit_stall_us": credit_stall_us }),
            ];
            let stats = |(rank, peer)| {
                let stats = json!({ "rank": rank, "uptime_us": uptime_us, "peers": [peer] });
                (
                    Who::Member { job: String::new(), rank, host: String::new() },
                    Ok(serde_json::from_value(stats).unwrap()),
                )
            };
            (0..).zip(peers).map(stats).collect::<Sample>()
        };
        let marks = |stalled_us: u64| {
            let rows = compare(&sample(5_000_000, 3_000_000), &sample(6_000_000, 3_000_000 + stalled_us));
            rows.iter().map(|row| row.is_culprit).collect::<Vec<_>>()
        };
        assert_eq!([marks(900_000), marks(10_000)], [[true, false], [false, false]]);
    }
}
