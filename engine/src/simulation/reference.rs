//! The judge of a history: a matcher with unbounded queues, and the reasons for which a request may fail.
//!
//! Which source a wildcard gets is the engine's choice. Given that choice, MPI's rules leave only one message.

use ringway_protocol::ENTRY_BYTES;

use super::cluster::{Cluster, Harm};
use super::history::{Call, End, Exit, History, Record, Wish};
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
            takers: &takers,
            messages: select(&|record| matches!(record.call, Call::Send { dest, .. } if dest == rank)),
            requests: select(&|record| record.rank == rank && !matches!(record.call, Call::Send { .. })),
        };
        judge.requests.iter().for_each(|&request| judge.check_request(request));
        judge.messages.iter().for_each(|&message| judge.check_send(message));
        judge.check_ceiling(cluster.setup.tuning.limits.memory_budget_bytes);
    }
}

/// Judges what one rank received.
struct Judge<'a> {
    rank: usize,
    records: &'a [Record],
    exits: &'a [Exit],
    harm: &'a Harm,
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
        for &earlier in self.messages.iter().take_while(|&&earlier| earlier != message) {
            let other = &self.records[earlier];
            if other.rank == sent.rank && self.fits(earlier, request) {
                let was_gone = match self.takers[earlier] {
                    Some(taker) => self.records[taker].posted < free_from,
                    None => self.may_vanish(earlier, record.ended),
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
        let is_gone =
            |rank: usize| rank != self.rank && (self.exits[rank].is_over || self.harm.dead.contains(&rank));
        let is_hopeless = match wish.source {
            Some(source) => is_gone(source),
            None => self.exits.len() > 1 && self.others().all(is_gone),
        };
        self.require(!is_hopeless, "it waits for a rank that is gone", &[request]);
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
                let is_cancelled = sent.withdrawn.is_some() && taker.is_none();
                self.require(!is_matched && !is_hopeless && !is_cancelled, "it never ended", &[message]);
            }
            End::Unknown => {}
        }
    }

    /// With the network empty, a message whose send is over and that nothing has taken is in this rank's memory.
    fn check_ceiling(&self, budget_bytes: u64) {
        let cost = |&message: &usize| match self.records[message] {
            Record { call: Call::Send { len_bytes, .. }, end: End::With(_) | End::Unknown, .. }
                if self.takers[message].is_none() && !self.may_vanish(message, u64::MAX) =>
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
            Error::PeerClosed { rank } => peer == Some(rank) && self.is_closing(rank),
            Error::NoPeers => {
                peer.is_none() && self.others().all(|rank| self.is_closing(rank) || self.is_hurt(own, rank))
            }
            Error::PeerLost { rank, ref reason } => {
                // Of a rank that was gone before first contact, nobody can say how it went.
                let was_never_met =
                    ["cannot be reached", "before first contact"].iter().any(|text| reason.contains(text));
                let is_unwitnessed = peer == Some(rank) && self.is_closing(rank) && was_never_met;
                // Nor can whoever takes over the watch from a dead rank, if that had no time to say.
                let was_hearsay = was_never_met || reason.contains("reported");
                let is_orphan = was_hearsay
                    && self.is_closing(rank)
                    && (0..self.exits.len()).any(|other| self.is_dead(other));
                peer.is_none_or(|peer| peer == rank)
                    && (self.is_hurt(own, rank) || is_unwitnessed || is_orphan)
            }
            _ => false,
        }
    }

    /// The messages that fit a request, that no older one took, and that cannot have vanished.
    fn available(&self, request: usize) -> impl Iterator<Item = usize> {
        self.messages.iter().copied().filter(move |&message| {
            self.fits(message, request)
                && self.takers[message]
                    .is_none_or(|taker| self.records[taker].posted > self.records[request].posted)
                && !self.may_vanish(message, u64::MAX)
        })
    }

    /// Whether a message had a right to disappear before this moment.
    fn may_vanish(&self, message: usize, moment: u64) -> bool {
        let sent = &self.records[message];
        let is_before = |event: Option<u64>| event.is_some_and(|event| event < moment);
        let may_have_failed = matches!(sent.end, End::Failed(_) | End::Unknown);
        self.is_hurt(sent.rank, self.rank)
            || is_before(self.exits[self.rank].began)
            || may_have_failed
                && (is_before(sent.withdrawn)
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
        self.harm.dead.contains(&rank) || self.exits[rank].is_hasty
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
