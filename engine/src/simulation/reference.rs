//! The judge of a history: a matcher with unbounded queues, and the reasons for which a request may fail.
//!
//! Which source a wildcard gets is the engine's choice. Given that choice, MPI's rules leave only one message.

use ringway_protocol::ENTRY_BYTES;

use super::cluster::{Cluster, Harm};
use super::history::{Call, End, Exit, History, Record, Way, Wish};
use crate::Error;

/// Checks the history of a job that has come to rest, and whose finished requests have all been recorded.
pub(super) fn check(history: &History, cluster: &Cluster) {
    let (annals, harm) = (history.0.borrow(), cluster.harm.borrow());
    let mut order: Vec<usize> = (0..annals.records.len()).collect();
    order.sort_by_key(|&index| annals.records[index].posted);
    let mut takers = vec![None; order.len()];
    for (index, record) in annals.records.iter().enumerate() {
        if let (Call::Receive(_) | Call::Claim { .. }, &End::With(message)) = (record.call, &record.end) {
            assert_eq!(takers[message].replace(index), None, "request {index} got message {message} again");
        }
    }
    for rank in 0..annals.exits.len() {
        let select = |wanted: &dyn Fn(&Record) -> bool| -> Vec<usize> {
            order.iter().copied().filter(|&index| wanted(&annals.records[index])).collect()
        };
        let judge = Judge {
            rank,
            records: &annals.records,
            exits: &annals.exits,
            harm: &harm,
            has_dead_route: cluster.setup.has_dead_route,
            takers: &takers,
            messages: select(&|record| matches!(record.call, Call::Send { dest, .. } if dest == rank)),
            requests: select(&|record| record.rank == rank && !matches!(record.call, Call::Send { .. })),
        };
        judge.requests.iter().for_each(|&request| judge.check_request(request));
        judge.messages.iter().for_each(|&message| judge.check_send(message));
        judge.check_ceiling(cluster.setup.tuning.memory_budget_bytes);
    }
}

/// Judges what one rank received.
struct Judge<'a> {
    rank: usize,
    records: &'a [Record],
    exits: &'a [Exit],
    harm: &'a Harm,
    has_dead_route: bool,
    /// By message: the receive or claim that got it.
    takers: &'a [Option<usize>],
    /// The sends to this rank, and its other requests, in the order posted.
    messages: Vec<usize>,
    requests: Vec<usize>,
}

impl Judge<'_> {
    fn check_request(&self, request: usize) {
        let record = &self.records[request];
        let (wish, takes) = match record.call {
            Call::Receive(wish) | Call::Claim { wish, .. } => (wish, true),
            Call::Probe(wish) => (wish, false),
            Call::Fetch(message) => return self.check_fetch(request, message),
            Call::Send { .. } => unreachable!("sends are judged by their destination"),
        };
        match &record.end {
            &End::With(message) => {
                self.require(
                    self.fits(message, request),
                    "it got a message that it does not fit",
                    &[request, message],
                );
                self.check_choice(request, message, takes);
            }
            End::Failed(error) => {
                self.require(
                    self.may_fail(record, wish.source, error),
                    "it had no cause to fail",
                    &[request],
                );
                let gone =
                    matches!(error, Error::PeerClosed { .. } | Error::NoPeers | Error::PeerLost { .. });
                let is_news = wish.source.is_none() && matches!(error, Error::PeerLost { .. });
                let left = self.available(request).find(|&message| {
                    let sent = &self.records[message];
                    sent.rank != self.rank && matches!(sent.end, End::With(_)) && sent.withdrawn.is_none()
                });
                if let (true, false, true, Some(message)) = (gone, is_news, takes, left) {
                    self.refute("it failed although its message was sent", &[request, message]);
                }
            }
            End::Pending => self.check_waiting(request, wish),
            End::Unknown => {}
        }
    }

    /// The message must be the first of its sender's that was free, and no older receive may have wanted it.
    fn check_choice(&self, request: usize, message: usize, takes: bool) {
        let (record, sent) = (&self.records[request], &self.records[message]);
        // While a probe waits, later receives may take messages from under it.
        let free_from = if takes { record.posted } else { record.ended };
        let mut excuses = self.interrupted_receives(request, sent.rank, free_from);
        for &earlier in self.messages.iter().take_while(|&&earlier| earlier != message) {
            let other = &self.records[earlier];
            if other.rank == sent.rank && self.fits(earlier, request) {
                let was_gone = match self.takers[earlier] {
                    Some(taker) => self.records[taker].posted < free_from,
                    None if self.was_taken_back(earlier, record.ended) => true,
                    None => self.use_excuse(&mut excuses, earlier),
                };
                self.require(was_gone, "a message overtook an earlier one", &[request, message, earlier]);
            }
        }
        for &older in self.requests.iter().take_while(|&&older| older != request) {
            let other = &self.records[older];
            let was_waiting = match other.end {
                _ if matches!(other.call, Call::Probe(_)) => false,
                End::Pending => true,
                End::With(taken) => taken == message,
                End::Failed(Error::Cancelled) | End::Unknown => {
                    other.withdrawn.is_some_and(|withdrawn| withdrawn > record.ended) && self.is_intact()
                }
                End::Failed(_) => false,
            };
            let overtook = was_waiting && self.fits(message, older);
            self.require(!overtook, "a request overtook an older receive", &[request, message, older]);
        }
        let was_cancelled = sent.end == End::Failed(Error::Cancelled);
        self.require(!(takes && was_cancelled), "a cancelled message was matched", &[request, message]);
    }

    /// The receives that may have matched a message of the sender's, and were then cut short by a loss or a close.
    /// One that had been seen to fail before `request` was posted is none of them: no message follows a gap.
    fn interrupted_receives(&self, request: usize, sender: usize, posted_before: u64) -> Vec<usize> {
        let was_interrupted = |&other: &usize| {
            let Record { call, posted, ended, ref end, .. } = self.records[other];
            let may_have_matched = match *end {
                End::Failed(Error::PeerLost { rank, .. }) => {
                    rank == sender && ended > self.records[request].posted
                }
                End::Failed(Error::Closed) => true,
                End::Unknown => self.is_hurt(sender, self.rank) || self.is_closing(self.rank),
                _ => false,
            };
            matches!(call, Call::Receive(_)) && posted < posted_before && may_have_matched
        };
        self.requests.iter().copied().filter(was_interrupted).collect()
    }

    /// Strikes off the oldest of these receives that the message fits, since each can account for one message.
    fn use_excuse(&self, receives: &mut Vec<usize>, message: usize) -> bool {
        let found = receives.iter().position(|&receive| self.fits(message, receive));
        found.map(|index| receives.remove(index)).is_some()
    }

    fn check_waiting(&self, request: usize, wish: Wish) {
        let record = &self.records[request];
        self.require(
            record.withdrawn.is_none() && !self.is_closing(self.rank),
            "it was never withdrawn",
            &[request],
        );
        if let Some(message) = self.available(request).find(|&message| self.takers[message].is_none()) {
            self.refute("it waits for a message that was sent", &[request, message]);
        }
        let is_gone = |rank: usize| rank != self.rank && (self.is_closing(rank) || self.is_dead(rank));
        let is_hopeless = match wish.source {
            Some(source) => is_gone(source),
            None => self.exits.len() > 1 && self.others().all(is_gone),
        };
        self.require(!is_hopeless, "it waits for a rank that has begun to leave", &[request]);
        if let (None, &[dead], []) = (wish.source, &self.harm.dead[..], &self.harm.cuts[..])
            && dead != self.rank
            && self.exits.iter().all(|exit| exit.began.is_none())
        {
            let may_have_heard = |&other: &usize| {
                let Record { comm, ref end, .. } = self.records[other];
                comm == record.comm
                    && (*end == End::Unknown
                        || matches!(*end, End::Failed(Error::PeerLost { rank, .. }) if rank == dead))
            };
            self.require(self.requests.iter().any(may_have_heard), "it never heard of a death", &[request]);
        }
    }

    fn check_fetch(&self, request: usize, message: usize) {
        let (record, sent) = (&self.records[request], &self.records[message]);
        let is_sound = match &record.end {
            &End::With(got) => got == message && sent.end != End::Failed(Error::Cancelled),
            End::Failed(Error::Cancelled) => false,
            End::Failed(error) => self.may_fail(record, Some(sent.rank), error),
            End::Pending | End::Unknown => false,
        };
        self.require(is_sound, "a claimed message was not received", &[request, message]);
    }

    fn check_send(&self, message: usize) {
        let sent = &self.records[message];
        let taker = self.takers[message].map(|taker| &self.records[taker]);
        match &sent.end {
            &End::With(named) => {
                self.require(named == message, "its status is another send's", &[message]);
                let is_synchronous = matches!(sent.call, Call::Send { synchronous: true, .. });
                let was_matched =
                    taker.map_or(self.is_hurt(sent.rank, self.rank), |taker| taker.posted < sent.ended);
                self.require(!is_synchronous || was_matched, "it succeeded before its match", &[message]);
            }
            End::Failed(error) => {
                self.require(
                    self.may_fail(sent, Some(self.rank), error),
                    "it had no cause to fail",
                    &[message],
                );
            }
            End::Pending => {
                let is_matched =
                    taker.is_some_and(|taker| !matches!(taker.call, Call::Claim { is_held: true, .. }));
                let is_hopeless = self.is_closing(self.rank)
                    || self.exits[sent.rank].is_over
                    || sent.rank != self.rank && self.harm.dead.contains(&self.rank);
                let is_cancelled = sent.withdrawn.is_some();
                self.require(!is_matched && !is_hopeless && !is_cancelled, "it never ended", &[message]);
            }
            End::Unknown => {}
        }
    }

    /// With the network empty, a message whose send is over and that nothing has taken is in this rank's memory.
    fn check_ceiling(&self, budget_bytes: u64) {
        let cost = |&message: &usize| match self.records[message] {
            Record { call: Call::Send { len_bytes, .. }, end: End::With(_) | End::Unknown, .. }
                if self.takers[message].is_none() && self.must_arrive(message) =>
            {
                len_bytes as u64 + ENTRY_BYTES
            }
            _ => 0,
        };
        let held_bytes: u64 = self.messages.iter().map(cost).sum();
        assert!(
            held_bytes <= budget_bytes,
            "rank {} holds {held_bytes} bytes, over its budget of {budget_bytes}",
            self.rank
        );
    }

    fn may_fail(&self, record: &Record, peer: Option<usize>, error: &Error) -> bool {
        let own = record.rank;
        match *error {
            Error::Cancelled => record.withdrawn.is_some(),
            Error::Closed => self.is_closing(own),
            Error::PeerClosed { rank } => {
                peer == Some(rank) && self.is_closing(rank) && self.exits[rank].way != Way::Drop
            }
            Error::NoPeers => {
                peer.is_none() && self.others().all(|rank| self.is_closing(rank) || self.is_hurt(own, rank))
            }
            Error::PeerLost { rank, ref reason } => {
                // The news of a close dies with the ranks that kept it.
                let was_hearsay = ["cannot be reached", "reported"].iter().any(|text| reason.contains(text));
                let is_forgotten = was_hearsay && self.is_closing(rank) && self.may_lack_witness(rank);
                peer.is_none_or(|peer| peer == rank) && (self.is_hurt(own, rank) || is_forgotten)
            }
            _ => false,
        }
    }

    /// Whether a rank that took over from this one, in the ring of watches, can have died or been cut off. With a
    /// route that is mute, each dial to a rank that is gone may take all the time that there is for finding one.
    fn may_lack_witness(&self, rank: usize) -> bool {
        let size = self.exits.len();
        let mut successors = (1..size).map(|step| (rank + step) % size);
        let first = successors.find(|&next| self.is_dead(next) || !self.is_closing(next));
        first.is_some_and(|next| self.is_dead(next)) || !self.harm.cuts.is_empty() || self.has_dead_route
    }

    /// The messages that fit a request, that no older one took, and that must have arrived.
    fn available(&self, request: usize) -> impl Iterator<Item = usize> {
        self.messages.iter().copied().filter(move |&message| {
            self.fits(message, request)
                && self.takers[message]
                    .is_none_or(|taker| self.records[taker].posted > self.records[request].posted)
                && self.must_arrive(message)
        })
    }

    /// Whether nothing excuses a message for being absent. That is no licence for a later one to take its place.
    fn must_arrive(&self, message: usize) -> bool {
        !self.is_hurt(self.records[message].rank, self.rank)
            && !self.is_closing(self.rank)
            && !self.was_taken_back(message, u64::MAX)
    }

    /// Whether its sender may have cancelled a message before this moment, or posted it too late.
    fn was_taken_back(&self, message: usize, moment: u64) -> bool {
        let sent = &self.records[message];
        matches!(sent.end, End::Failed(_) | End::Unknown)
            && (sent.withdrawn.is_some_and(|withdrawn| withdrawn < moment)
                || self.exits[sent.rank].began.is_some_and(|began| began < sent.posted))
    }

    fn fits(&self, message: usize, request: usize) -> bool {
        let (sent, record) = (&self.records[message], &self.records[request]);
        match (sent.call, record.call) {
            (Call::Send { tag, .. }, Call::Receive(wish) | Call::Claim { wish, .. } | Call::Probe(wish)) => {
                sent.comm == record.comm
                    && wish.source.is_none_or(|source| source == sent.rank)
                    && wish.tag.is_none_or(|wanted| wanted == tag)
            }
            _ => false,
        }
    }

    /// Whether two ranks have an excuse for losing each other.
    fn is_hurt(&self, one: usize, other: usize) -> bool {
        let size = self.exits.len();
        // The news of a cut spreads, and is believed by all that have no link of their own. Neighbours have one.
        let are_neighbours = (one + 1) % size == other || (other + 1) % size == one;
        let is_cut = |cut: &[usize; 2]| !are_neighbours || cut.contains(&one) && cut.contains(&other);
        one != other && (self.is_dead(one) || self.is_dead(other) || self.harm.cuts.iter().any(is_cut))
    }

    /// Whether nothing but a cancel can have ended one of this rank's receives early.
    fn is_intact(&self) -> bool {
        self.exits.iter().all(|exit| exit.began.is_none())
            && self.others().all(|rank| !self.is_hurt(rank, self.rank))
    }

    fn is_dead(&self, rank: usize) -> bool {
        self.harm.dead.contains(&rank) || self.exits[rank].way != Way::Close
    }

    fn is_closing(&self, rank: usize) -> bool {
        self.exits[rank].began.is_some()
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.exits.len()).filter(|&rank| rank != self.rank)
    }

    fn require(&self, holds: bool, otherwise: &str, witnesses: &[usize]) {
        if !holds {
            self.refute(otherwise, witnesses);
        }
    }

    fn refute(&self, what: &str, witnesses: &[usize]) {
        let lines: Vec<_> =
            witnesses.iter().map(|&index| format!("request {index}: {:?}", self.records[index])).collect();
        panic!("{what}:\n{}\n{:?}", lines.join("\n"), self.harm);
    }
}
