//! Follows each wait back to the rank at which the delay began.
//!
//! When a rank waits for a peer, the peer is late for one of two reasons. Since the two last met, it has either waited more
//! than the rank has, or worked more. The first part of the wait is passed on to whoever caused the peer's latest waits, and
//! the rest is the peer's own. Waits are taken in the order in which they ended, so the peer's have been traced already.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashMap;
use serde::Serialize;

use super::delays::Delays;
use super::job::Job;
use super::message::{Span, Subject, seconds};

/// Waits come only roughly in the order of their ends, and this many are held back to sort them.
const HELD_WAITS: usize = 1 << 15;

/// How many origins a stall is divided among, and how many shares of its past stalls a rank remembers.
const MOST_ORIGINS: usize = 8;
const REMEMBERED_SHARES: usize = 32;

/// A rank that the others waited for, directly or through others.
#[derive(Serialize)]
pub(super) struct Culprit {
    pub(super) rank: u32,
    pub(super) host: Option<String>,
    /// What it cost all ranks together.
    pub(super) waiting_s: f64,
    /// That as a share of all waiting.
    pub(super) share: f64,
    /// How often it was late, for how long in all, and for how long at most.
    pub(super) times: u64,
    pub(super) late_s: f64,
    pub(super) longest_s: f64,
}

/// One rank's wait for one cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Wait {
    pub(super) to: i64,
    pub(super) from: i64,
    pub(super) rank: u32,
    /// The rank whose move it waited for, or `None` for the network.
    pub(super) peer: Option<u32>,
    /// The collective call that it is a step of.
    pub(super) call: Option<Subject>,
}

/// Nanoseconds of waiting, and the rank at which they began. `None` is the network.
type Share = (Option<u32>, i64);

#[derive(Default)]
pub(super) struct Culprits {
    held: BinaryHeap<Reverse<Wait>>,
    /// By rank: those that outlast the trace or the window, whose ends say nothing of their order.
    unfinished: BTreeMap<u32, BTreeMap<Option<u32>, Wait>>,
    accounts: HashMap<u32, Account>,
    /// For each pair, how much more its higher rank had waited than its lower when one last waited for the other.
    meetings: HashMap<(u32, u32), i64>,
    /// By origin.
    blame_ns: BTreeMap<Option<u32>, i64>,
    delays: HashMap<u32, Delays>,
}

/// One rank's waiting so far.
#[derive(Default)]
struct Account {
    total_ns: i64,
    /// The latest come last.
    past: Vec<Share>,
    stall: Stall,
}

/// Waits that overlap, or belong to one collective call. The last to end takes the blame for all, since the rank would
/// have gained nothing if the others had been shorter.
#[derive(Default)]
struct Stall {
    from: i64,
    to: i64,
    call: Option<Subject>,
    shares: Vec<Share>,
}

impl Culprits {
    pub(super) fn add(&mut self, wait: Wait) {
        self.held.push(Reverse(wait));
        if self.held.len() > HELD_WAITS {
            self.held.pop().into_iter().for_each(|Reverse(oldest)| self.book(oldest));
        }
    }

    pub(super) fn add_unfinished(&mut self, wait: Wait) {
        let known = self.unfinished.entry(wait.rank).or_default().entry(wait.peer).or_insert(wait);
        known.from = known.from.min(wait.from);
    }

    /// Worst first.
    pub(super) fn finish(mut self, job: &Job) -> Vec<Culprit> {
        self.book_rest();
        let all_ns: i64 = self.blame_ns.values().sum();
        let describe = |(origin, waiting_ns): (Option<u32>, i64)| {
            let rank = origin.filter(|_| waiting_ns > 0)?;
            let (times, late_ns, longest_ns) = self.delays.remove(&rank).unwrap_or_default().finish();
            Some(Culprit {
                rank,
                host: job.ranks.get(&rank).map(|file| file.header().host.clone()),
                waiting_s: seconds(waiting_ns),
                share: waiting_ns as f64 / all_ns as f64,
                times,
                late_s: seconds(late_ns),
                longest_s: seconds(longest_ns),
            })
        };
        let mut culprits: Vec<_> = self.blame_ns.into_iter().filter_map(describe).collect();
        culprits.sort_by(|a, b| b.waiting_s.total_cmp(&a.waiting_s));
        culprits
    }

    fn book_rest(&mut self) {
        while let Some(Reverse(wait)) = self.held.pop() {
            self.book(wait);
        }
        // Each rank's unfinished waits come after those of the ranks that it waits for.
        let mut stack: Vec<(u32, Option<Vec<Wait>>)> =
            self.unfinished.keys().map(|&rank| (rank, None)).collect();
        while let Some((rank, ready)) = stack.pop() {
            if let Some(mut waits) = ready {
                waits.sort_by_key(|wait| Reverse(wait.from));
                waits.into_iter().for_each(|wait| self.book(wait));
            } else if let Some(waits) = self.unfinished.remove(&rank) {
                stack.push((rank, Some(waits.values().copied().collect())));
                stack.extend(waits.into_keys().flatten().map(|peer| (peer, None)));
            }
        }
    }

    fn book(&mut self, wait: Wait) {
        let account = self.accounts.entry(wait.rank).or_default();
        let Some((waited_ns, withdrawn)) = account.extend_stall(wait) else { return };
        withdrawn.into_iter().for_each(|(origin, ns)| *self.blame_ns.entry(origin).or_default() -= ns);
        let shares = match wait.peer {
            Some(peer) => self.divide(wait, peer, waited_ns),
            None => vec![(None, waited_ns)],
        };
        let account = self.accounts.entry(wait.rank).or_default();
        for (origin, ns) in shares {
            *self.blame_ns.entry(origin).or_default() += ns;
            add_share(&mut account.stall.shares, (origin, ns));
            account.total_ns += ns;
        }
        if let Some(peer) = wait.peer {
            let pair = (wait.rank.min(peer), wait.rank.max(peer));
            self.meetings.insert(pair, self.total_ns(pair.1) - self.total_ns(pair.0));
        }
    }

    /// Divides a wait between the peer and those that had kept the peer waiting.
    fn divide(&mut self, wait: Wait, peer: u32, waited_ns: i64) -> Vec<Share> {
        let at_meeting = self.meetings.get(&(wait.rank.min(peer), wait.rank.max(peer))).copied().unwrap_or(0);
        let lead_then = if peer > wait.rank { at_meeting } else { -at_meeting };
        let inherited_ns = (self.total_ns(peer) - self.total_ns(wait.rank) - lead_then).clamp(0, waited_ns);
        let mut shares = self.accounts.get(&peer).map_or(Vec::new(), |account| account.latest(inherited_ns));
        // A delay that has come full circle, as in a ring, would otherwise go round for ever in the name of its first rank.
        shares.retain(|&(origin, _)| origin != Some(wait.rank));
        let own_ns = waited_ns - total(&shares);
        if own_ns > waited_ns / 2 {
            self.delays.entry(peer).or_default().add(Span { from: wait.to - own_ns, to: wait.to });
        }
        add_share(&mut shares, (Some(peer), own_ns));
        shares
    }

    fn total_ns(&self, rank: u32) -> i64 {
        self.accounts.get(&rank).map_or(0, |account| account.total_ns)
    }
}

impl Account {
    /// Makes the wait the end of the current stall, or of a new one. Gives how much waiting it is to account for, and the
    /// shares of earlier waits that it takes over. Gives nothing for a wait that others have outlasted.
    fn extend_stall(&mut self, wait: Wait) -> Option<(i64, Vec<Share>)> {
        let stall = &mut self.stall;
        if wait.to < stall.to {
            return None;
        }
        let new_ns = wait.to - wait.from.max(stall.to);
        let is_same_call = wait.call.is_some() && wait.call == stall.call;
        let from = if is_same_call { stall.from } else { wait.from.max(stall.from) };
        if wait.peer.is_none() && (is_same_call || from <= stall.to) {
            stall.to = wait.to;
            return Some((new_ns, Vec::new()));
        }
        let overlap = (stall.to - from).max(0) as f64 / (stall.to - stall.from).max(1) as f64;
        let ended =
            std::mem::replace(stall, Stall { from, to: wait.to, call: wait.call, shares: Vec::new() });
        let mut withdrawn = Vec::new();
        for (origin, ns) in ended.shares {
            let taken_ns = (ns as f64 * overlap) as i64;
            withdrawn.push((origin, taken_ns));
            self.remember((origin, ns - taken_ns));
        }
        self.total_ns -= total(&withdrawn);
        Some((new_ns + total(&withdrawn), withdrawn))
    }

    fn remember(&mut self, (origin, ns): Share) {
        match self.past.last_mut() {
            _ if ns == 0 => {}
            Some(last) if last.0 == origin => last.1 += ns,
            _ => self.past.push((origin, ns)),
        }
        if self.past.len() > REMEMBERED_SHARES {
            let least = (0..self.past.len()).min_by_key(|&index| self.past[index].1);
            self.past.remove(least.expect("it is not empty"));
        }
    }

    /// The origins of this much of its latest waiting. The current stall gives of each of its shares alike.
    fn latest(&self, wanted_ns: i64) -> Vec<Share> {
        let fraction = (wanted_ns as f64 / total(&self.stall.shares).max(1) as f64).min(1.0);
        let current =
            self.stall.shares.iter().map(|&(origin, ns)| (origin, (ns as f64 * fraction).ceil() as i64));
        let (mut shares, mut left_ns) = (Vec::new(), wanted_ns);
        for (origin, ns) in current.chain(self.past.iter().rev().copied()) {
            if left_ns == 0 {
                break;
            }
            add_share(&mut shares, (origin, ns.min(left_ns)));
            left_ns -= ns.min(left_ns);
        }
        shares
    }
}

/// Keeps the list short, by giving its least share to its greatest.
fn add_share(shares: &mut Vec<Share>, (origin, ns): Share) {
    match shares.iter_mut().find(|share| share.0 == origin) {
        Some(share) => share.1 += ns,
        None if ns > 0 => shares.push((origin, ns)),
        None => {}
    }
    if shares.len() > MOST_ORIGINS {
        shares.sort_by_key(|share| Reverse(share.1));
        shares[0].1 += shares.pop().expect("it is not empty").1;
    }
}

fn total(shares: &[Share]) -> i64 {
    shares.iter().map(|share| share.1).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs ranks that each work, send to their peers, and then wait for all of those, for 50 steps. Gives each rank's share of
    /// the blame, in percent.
    fn blame(work: &[i64], peers_in_turn: impl Fn(usize, usize) -> Vec<Vec<usize>>) -> Vec<i64> {
        let (mut culprits, mut now) = (Culprits::default(), vec![0; work.len()]);
        for step in 0..50 {
            now.iter_mut().zip(work).for_each(|(now, work)| *now += work * 1000);
            for turn in 0..peers_in_turn(0, step).len() {
                let sent = now.clone();
                for rank in 0..work.len() {
                    let call = (turn > 0).then(|| Subject::new(1, step as u64, false));
                    for &peer in
                        peers_in_turn(rank, step)[turn].iter().filter(|&&peer| sent[peer] > sent[rank])
                    {
                        let (from, to) = (sent[rank], sent[peer]);
                        culprits.add(Wait { to, from, rank: rank as u32, peer: Some(peer as u32), call });
                        now[rank] = now[rank].max(to);
                    }
                    now[rank] += 1;
                }
            }
        }
        culprits.book_rest();
        let all_ns: i64 = culprits.blame_ns.values().sum();
        (0..work.len() as u32)
            .map(|rank| 100 * culprits.blame_ns.get(&Some(rank)).unwrap_or(&0) / all_ns)
            .collect()
    }

    fn stencil(rank: usize, has_allreduce: bool) -> Vec<Vec<usize>> {
        let doubling = [1, 2, 4].map(|bit| if has_allreduce { vec![rank ^ bit] } else { Vec::new() });
        [vec![(rank + 1) % 8, (rank + 7) % 8]].into_iter().chain(doubling).collect()
    }

    #[test]
    fn the_slow_rank_of_a_stencil_gets_the_blame_however_often_there_is_an_allreduce() {
        for every in [1, 3, 10, 100] {
            let shares = blame(&[10, 10, 10, 10, 10, 12, 10, 10], |rank, step| {
                stencil(rank, step % every == every - 1)
            });
            assert!(shares[5] >= 95, "every {every}: {shares:?}");
        }
    }

    #[test]
    fn of_two_slow_ranks_the_slower_comes_first() {
        for (slow, slower) in [(1, 6), (6, 1), (0, 1), (3, 0)] {
            let mut work = [10; 8];
            (work[slow], work[slower]) = (38, 40);
            let shares = blame(&work, |rank, _| stencil(rank, true));
            assert!(shares[slower] > 50, "{slow} and {slower}: {shares:?}");
        }
    }

    #[test]
    fn a_pipeline_blames_its_slow_stage_and_not_each_rank_that_hands_the_delay_on() {
        let shares = blame(&[10, 8, 8, 8, 8, 8], |rank, _| vec![rank.checked_sub(1).into_iter().collect()]);
        assert!(shares[0] >= 95, "{shares:?}");
    }

    #[test]
    fn the_waits_of_a_hung_job_lead_to_the_rank_that_does_not_wait() {
        let mut culprits = Culprits::default();
        for (rank, peer) in [(3, 0), (0, 2), (2, 1), (4, 3)] {
            culprits.add_unfinished(Wait {
                to: 1000 - i64::from(peer),
                from: 0,
                rank,
                peer: Some(peer),
                call: None,
            });
        }
        culprits.book_rest();
        assert!(culprits.blame_ns[&Some(1)] > 3950, "{:?}", culprits.blame_ns);
    }
}
