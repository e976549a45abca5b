//! The receiver's side of seek: telling peers that hold messages which of them are wanted.
//!
//! A sender offers the earliest held message that fits any subject it has been told. So if a receive's
//! subject was known to it then, no earlier held message fits that receive, and taking the offer keeps the
//! order of an unbounded matcher. Epochs, which count `Seek` frames, say what it had been told.
//!
//! Offers come in runs, each the earliest after those before it. Once one is declined, so is the rest of its run.
//!
//! A sender that has drained its backlog often holds again soon, and would have to be told everything anew. So it
//! is kept up to date for as long as that costs less.

use std::collections::VecDeque;

use crate::action::{Sink, SinkExt};
use crate::{Arrival, Class, Envelope, Frame, Map, Pattern, Rank, Set, Subject};

/// How many patterns of unsuccessful non-blocking probes are remembered, and as many answers per peer.
const MAX_SCOUTS: usize = 1024;

/// The seeks of one class.
#[derive(Default)]
pub(crate) struct Seeks {
    holders: Map<Rank, Holder>,
    /// The holders that hold nothing at present, and how many postings have ended since there were none such.
    drained: Set<Rank>,
    upkeep: usize,
    /// `Seek` frames sent to each peer, over all the times that it has held messages.
    epochs: Map<Rank, u64>,
    /// A non-blocking probe leaves its pattern here, so that a later one can succeed.
    scouts: Set<Pattern>,
    scouts_by_age: VecDeque<Pattern>,
}

#[derive(Default)]
struct Holder {
    /// The subjects that it has been told, each with the epoch that told it.
    told: Map<Subject, u64>,
    /// Held messages that were offered and left: the earliest for each subject.
    sightings: Map<Subject, Envelope>,
    /// Whether its latest offer was accepted.
    accepted: bool,
    /// Once it is closing: the told subjects for which it has no message left.
    exhausted: Option<Set<Subject>>,
}

impl Seeks {
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.holders.is_empty()
    }

    /// Notes that a peer holds messages, and returns whether it must be told everything that is wanted.
    pub(crate) fn handle_held(&mut self, peer: Rank) -> bool {
        let is_new = !self.holders.contains_key(&peer);
        self.holders.entry(peer).or_default().sightings.clear();
        self.undrain(peer);
        is_new
    }

    pub(crate) fn handle_drained(&mut self, peer: Rank) {
        if let Some(holder) = self.holders.get_mut(&peer) {
            holder.sightings.clear();
            self.drained.insert(peer);
        }
    }

    /// A posting has ended, and so many are left. Stops telling the drained holders once that has cost as much as
    /// telling them all of those would.
    pub(crate) fn count_upkeep(&mut self, postings: usize, class: Class, sink: &mut impl Sink) {
        self.upkeep += usize::from(!self.drained.is_empty());
        if self.upkeep > postings + self.scouts.len() {
            self.upkeep = 0;
            for peer in std::mem::take(&mut self.drained) {
                self.holders.remove(&peer);
                sink.transmit(peer, Frame::ForgetAll { class });
            }
        }
    }

    pub(crate) fn remove(&mut self, peer: Rank) {
        self.holders.remove(&peer);
        self.epochs.remove(&peer);
        self.undrain(peer);
    }

    /// The peers that hold messages now.
    pub(crate) fn holding(&self) -> impl Iterator<Item = Rank> {
        self.holders.keys().copied().filter(|peer| !self.drained.contains(peer))
    }

    /// A peer will send no more than it holds now.
    pub(crate) fn handle_closing(&mut self, peer: Rank) {
        if let Some(holder) = self.holders.get_mut(&peer) {
            holder.exhausted.get_or_insert_default();
        }
    }

    pub(crate) fn handle_none_left(&mut self, peer: Rank, subject: Subject) {
        if let Some(holder) = self.holders.get_mut(&peer).filter(|holder| holder.told.contains_key(&subject))
        {
            holder.exhausted.get_or_insert_default().insert(subject);
        }
    }

    /// Whether the peer is closing, and may still hold a message that fits.
    pub(crate) fn may_be_left_at(&self, peer: Rank, subject: &Subject) -> bool {
        let exhausted = self.holders.get(&peer).and_then(|holder| holder.exhausted.as_ref());
        exhausted.is_some_and(|exhausted| !exhausted.contains(subject)) && !self.drained.contains(&peer)
    }

    /// Tells every holder that the pattern admits.
    pub(crate) fn seek(&mut self, pattern: Pattern, sink: &mut impl Sink) {
        let subject = pattern.subject;
        let epochs = &mut self.epochs;
        for_each_holder(&mut self.holders, pattern, |peer, holder| {
            holder.told.entry(subject).or_insert_with(|| {
                sink.transmit(peer, Frame::Seek { subject });
                let epoch = epochs.entry(peer).or_default();
                *epoch += 1;
                *epoch
            });
        });
    }

    /// Takes a pattern back, from the holders for which no scout and nothing `posted` has its subject.
    pub(crate) fn forget(
        &mut self,
        pattern: Pattern,
        posted: impl Fn(&Pattern) -> bool,
        sink: &mut impl Sink,
    ) {
        let subject = pattern.subject;
        let wanted = |source| {
            let pattern = Pattern { source, subject };
            posted(&pattern) || self.scouts.contains(&pattern)
        };
        for_each_holder(&mut self.holders, pattern, |peer, holder| {
            if !wanted(Some(peer)) && !wanted(None) && holder.told.remove(&subject).is_some() {
                holder.exhausted.iter_mut().for_each(|exhausted| _ = exhausted.remove(&subject));
                sink.transmit(peer, Frame::Forget { subject });
            }
        });
    }

    /// Whether an offer may be considered. It counts as declined until it is accepted.
    pub(crate) fn open_offer(&mut self, peer: Rank, follows: bool) -> bool {
        self.holders.get_mut(&peer).is_some_and(|holder| std::mem::take(&mut holder.accepted) || !follows)
    }

    pub(crate) fn accept_offer(&mut self, arrival: &Arrival) {
        self.holders.get_mut(&arrival.source).expect("the offer was opened").accepted = true;
        self.drop_sightings(arrival);
    }

    /// Whether the peer knew of a subject, without a break since, when it made an offer in `epoch`.
    pub(crate) fn knew(&self, peer: Rank, subject: &Subject, epoch: u64) -> bool {
        self.holders.get(&peer).and_then(|holder| holder.told.get(subject)).is_some_and(|&told| told <= epoch)
    }

    /// Keeps seeking a pattern until a message fits it. Returns the scout that had to make room.
    pub(crate) fn scout(&mut self, pattern: Pattern, sink: &mut impl Sink) -> Option<Pattern> {
        if !self.scouts.insert(pattern) {
            return None;
        }
        self.scouts_by_age.push_back(pattern);
        self.seek(pattern, sink);
        if self.scouts_by_age.len() <= MAX_SCOUTS {
            return None;
        }
        self.scouts_by_age.pop_front().filter(|oldest| self.scouts.remove(oldest))
    }

    pub(crate) fn dismiss_scout(&mut self, pattern: &Pattern) {
        self.scouts.remove(pattern);
    }

    pub(crate) fn scouts(&self) -> impl Iterator<Item = Pattern> {
        self.scouts.iter().copied()
    }

    pub(crate) fn record_sighting(&mut self, arrival: &Arrival, subject: Subject) {
        let Some(holder) = self.holders.get_mut(&arrival.source) else { return };
        if holder.sightings.len() >= MAX_SCOUTS {
            holder.sightings.clear();
        }
        holder.sightings.insert(subject, arrival.envelope);
    }

    /// Drops the sightings that a message may have been, now that it has left its sender.
    #[inline]
    pub(crate) fn drop_sightings(&mut self, arrival: &Arrival) {
        if self.is_idle() {
            return;
        }
        let Some(holder) = self.holders.get_mut(&arrival.source) else { return };
        for subject in arrival.envelope.subjects() {
            if holder.sightings.get(&subject).is_some_and(|seen| seen.tag == arrival.envelope.tag) {
                holder.sightings.remove(&subject);
            }
        }
    }

    /// A held message that fits the pattern and is still `available`.
    pub(crate) fn sighting(
        &mut self,
        pattern: Pattern,
        available: impl Fn(&Arrival) -> bool,
    ) -> Option<Arrival> {
        let mut found = None;
        for_each_holder(&mut self.holders, pattern, |source, holder| {
            let seen =
                holder.sightings.get(&pattern.subject).map(|&envelope| Arrival::unnumbered(source, envelope));
            found = found.or(seen.filter(&available));
        });
        found
    }

    fn undrain(&mut self, peer: Rank) {
        if self.drained.remove(&peer) && self.drained.is_empty() {
            self.upkeep = 0;
        }
    }
}

fn for_each_holder(
    holders: &mut Map<Rank, Holder>,
    pattern: Pattern,
    mut visit: impl FnMut(Rank, &mut Holder),
) {
    match pattern.source {
        Some(peer) => holders.get_mut(&peer).into_iter().for_each(|holder| visit(peer, holder)),
        None => holders.iter_mut().for_each(|(&peer, holder)| visit(peer, holder)),
    }
}
