//! What has become of each rank, and from that, which failure came first.
//!
//! The first rank to exit is often not the first to fail: the one that failed may still be tidying up when a
//! peer, told that it has left, gives up too.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::Signal;

/// The exit code for a host that cannot be reached.
pub(super) const UNREACHABLE: u8 = 255;

pub(super) struct History {
    ranks: Vec<Record>,
    exits: Vec<(usize, ExitStatus)>,
    /// Counts the events that order the ranks.
    clock: u64,
    /// The most engines that any rank has started.
    most_joins: u32,
}

#[derive(Clone, Default)]
struct Record {
    joins: u32,
    /// When it left the job without closing, or else when it failed.
    gave_up_at: Option<u64>,
    /// The peers that had left, and about which its application got an error, in order.
    peers_left: Vec<usize>,
    /// The same, once it had begun to close. They may have left because it did.
    undelivered_to: Vec<usize>,
    /// Whether it is among another rank's `peers_left`.
    was_missed: bool,
    /// The last signal that was meant to end it.
    ended_by: Option<Signal>,
    status: Option<ExitStatus>,
    is_announced: bool,
}

impl History {
    pub(super) fn new(size: usize) -> Self {
        Self { ranks: vec![Record::default(); size], exits: Vec::new(), clock: 0, most_joins: 0 }
    }

    pub(super) fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The rank has started an engine, so what happened to its earlier ones is forgotten.
    pub(super) fn note_joined(&mut self, rank: usize) {
        let record = &mut self.ranks[rank];
        record.joins += 1;
        self.most_joins = self.most_joins.max(record.joins);
        if record.status.is_none() {
            *record = Record { joins: record.joins, ended_by: record.ended_by, ..Record::default() };
        }
    }

    /// `None` stands for every other rank.
    pub(super) fn note_peer_left(&mut self, rank: usize, peer: Option<usize>) {
        let size = self.size();
        let peers = peer.map_or(0..size, |peer| peer..size.min(peer.saturating_add(1)));
        for peer in peers.filter(|&peer| peer != rank) {
            self.ranks[rank].peers_left.push(peer);
            self.ranks[peer].was_missed = true;
        }
    }

    pub(super) fn note_undelivered(&mut self, rank: usize, peer: usize) {
        if peer < self.size() {
            self.ranks[rank].undelivered_to.push(peer);
        }
    }

    pub(super) fn note_gave_up(&mut self, rank: usize) {
        self.clock += 1;
        self.ranks[rank].gave_up_at.get_or_insert(self.clock);
    }

    pub(super) fn note_signal(&mut self, rank: usize, signal: Signal) {
        self.ranks[rank].ended_by = Some(signal);
    }

    pub(super) fn note_exit(&mut self, rank: usize, status: ExitStatus) {
        self.ranks[rank].status = Some(status);
        self.exits.push((rank, status));
        if !status.success() {
            self.note_gave_up(rank);
        }
    }

    /// The rank's host is out of reach, and the user knows. It counts as a failure, with the status that ssh gives for that.
    pub(super) fn note_lost(&mut self, rank: usize) {
        self.note_exit(rank, ExitStatus::from_raw(i32::from(UNREACHABLE) << 8));
        self.ranks[rank].is_announced = true;
    }

    pub(super) fn was_signalled(&self, rank: usize) -> bool {
        self.ranks[rank].ended_by.is_some()
    }

    /// Whether this rank is joining a job that no other rank has finished joining.
    pub(super) fn joins_a_new_job(&self, rank: usize) -> bool {
        self.ranks[rank].joins == self.most_joins
    }

    /// The ranks that have exited, and so will be missing from any new job. The first is why the rest gave up.
    pub(super) fn absentees(&self) -> impl Iterator<Item = (usize, ExitStatus)> {
        self.exits.iter().copied()
    }

    /// The ranks that left the job before the first known failure and still run, since one of them may turn out to
    /// be its cause. `None` until a rank has failed other than by our signals.
    pub(super) fn suspects(&self) -> Option<Vec<usize>> {
        let mut order = self.causes_first();
        order.retain(|&rank| !self.was_signalled(rank));
        order.truncate(order.iter().position(|&rank| self.ranks[rank].failure().is_some())?);
        order.retain(|&rank| self.ranks[rank].status.is_none());
        Some(order)
    }

    /// Describes each failure once, with its rank, causes first. It leaves out the ranks that our signals have ended.
    pub(super) fn announce_failures(&mut self) -> Vec<(usize, String)> {
        let mut lines = Vec::new();
        for rank in self.causes_first() {
            let record = &self.ranks[rank];
            let Some(status) = record.failure().filter(|_| !record.is_announced && !record.is_our_doing())
            else {
                continue;
            };
            let announced = record.peers_left.iter().find(|&&peer| self.ranks[peer].is_announced);
            let line = match (announced, &record.peers_left[..]) {
                (Some(peer), _) => format!("rank {rank} then failed ({status}), having lost rank {peer}"),
                (None, [peer]) => format!("rank {rank} failed ({status}) after rank {peer} had left the job"),
                (None, _) => format!("rank {rank} failed ({status})"),
            };
            lines.push((rank, line));
            self.ranks[rank].is_announced = true;
        }
        lines
    }

    /// The exit code of the first failure, as a shell gives it.
    pub(super) fn exit_code(&self) -> u8 {
        let mut order = self.causes_first();
        order.sort_by_key(|&rank| self.was_signalled(rank));
        let first = order.into_iter().find_map(|rank| self.ranks[rank].failure());
        first.map_or(0, |status| {
            status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
        })
    }

    /// The ranks that gave up, in the order in which they did, but each after the ranks that it had lost.
    fn causes_first(&self) -> Vec<usize> {
        let mut gave_up: Vec<_> =
            (0..self.size()).filter(|&rank| self.ranks[rank].gave_up_at.is_some()).collect();
        gave_up.sort_by_key(|&rank| self.ranks[rank].gave_up_at);
        let (mut order, mut seen) = (Vec::new(), vec![false; self.size()]);
        gave_up.into_iter().for_each(|rank| self.add_after_its_causes(rank, &mut seen, &mut order));
        order
    }

    fn add_after_its_causes(&self, rank: usize, seen: &mut [bool], order: &mut Vec<usize>) {
        if !std::mem::replace(&mut seen[rank], true) {
            self.ranks[rank].causes().for_each(|peer| self.add_after_its_causes(peer, seen, order));
            order.push(rank);
        }
    }
}

impl Record {
    fn causes(&self) -> impl Iterator<Item = usize> {
        self.peers_left.iter().chain(self.undelivered_to.iter().filter(|_| !self.was_missed)).copied()
    }

    fn failure(&self) -> Option<ExitStatus> {
        self.status.filter(|status| !status.success())
    }

    fn is_our_doing(&self) -> bool {
        let died_of = self.status.and_then(|status| status.signal());
        self.ended_by.is_some_and(|signal| signal == Signal::KILL || died_of == Some(signal.as_raw()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(history: &mut History, rank: usize, code: i32) {
        history.note_exit(rank, ExitStatus::from_raw(code << 8));
    }

    #[test]
    fn a_failure_is_traced_through_the_ranks_that_passed_it_on() {
        let mut history = History::new(4);
        history.note_peer_left(0, Some(1));
        exit(&mut history, 0, 1);
        history.note_peer_left(1, Some(2));
        assert_eq!(history.suspects(), Some(vec![2, 1]));
        exit(&mut history, 2, 7);
        assert_eq!((history.suspects(), history.exit_code()), (Some(vec![]), 7));
        assert_eq!(history.announce_failures()[0].1, "rank 2 failed (exit status: 7)");
        assert!(history.announce_failures().is_empty());
    }

    #[test]
    fn ranks_that_lose_each_other_still_have_a_first_failure() {
        let mut history = History::new(2);
        for rank in 0..2 {
            history.note_peer_left(rank, Some(1 - rank));
            exit(&mut history, rank, 3);
        }
        assert_eq!((history.suspects(), history.exit_code()), (Some(vec![]), 3));
    }

    #[test]
    fn a_rank_that_closed_first_does_not_blame_the_peer_that_followed_it() {
        let mut history = History::new(2);
        history.note_peer_left(1, Some(0));
        history.note_undelivered(0, 1);
        exit(&mut history, 0, 7);
        exit(&mut history, 1, 1);
        assert_eq!(history.exit_code(), 7);
    }

    #[test]
    fn a_rank_that_comes_late_is_told_of_the_first_to_exit() {
        let mut history = History::new(3);
        exit(&mut history, 2, 0);
        exit(&mut history, 0, 1);
        assert_eq!(history.absentees().next().map(|(rank, _)| rank), Some(2));
    }

    #[test]
    fn a_rank_that_recovered_with_a_new_engine_is_no_suspect() {
        let mut history = History::new(2);
        history.note_gave_up(1);
        history.note_joined(1);
        exit(&mut history, 0, 1);
        assert_eq!(history.suspects(), Some(vec![]));
    }
}
