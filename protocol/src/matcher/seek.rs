//! The receiver's side of seek: telling blocked senders which of the messages that they hold are wanted.
//!
//! A sender offers the earliest held message that fits any subject it has been told. So if a receive's
//! subject was known to it then, no earlier held message fits that receive, and taking the offer keeps the
//! order of an unbounded matcher. Epochs, which count `Seek` frames, say what it had been told.
//!
//! Offers come in runs, each the earliest after those before it. Once one is declined, so is the rest of its run.
//!
//! A sender that has drained its backlog is often blocked again soon, and would then have to be told everything anew.
//! So it is kept informed for as long as that costs less.

use std::collections::{BTreeSet, VecDeque};

use crate::action::SinkExt;
use crate::peers::Peers;
use crate::{Arrival, Class, Envelope, Frame, Map, Pattern, Rank, Set, Sink, Subject};

/// How many patterns of unsuccessful non-blocking probes are remembered, and how many offers for each peer.
const MAX_PROBED: usize = 1024;

/// The seeks of one class. What each sender has been told is a [`SeekState`] in the peer table.
pub(super) struct Seeks {
    class: Class,
    /// The senders that are told what is wanted: the blocked ones, and those that have drained lately.
    informed: BTreeSet<Rank>,
    /// How many of them have drained.
    drained_count: usize,
    /// How many requests have ended while any had. Each may have cost a `Seek` and a `Forget` in vain.
    upkeep: usize,
    /// The patterns of non-blocking probes that found nothing. They stay sought, so that a later probe can succeed.
    probed: Set<Pattern>,
    probed_by_age: VecDeque<Pattern>,
}

/// What one sender has been told in one class, and what it has offered.
#[derive(Default)]
pub(crate) struct SeekState {
    /// `Seek` frames sent to it, over all the times that it has been blocked.
    epoch: u64,
    informed: Option<Box<InformedSender>>,
}

#[derive(Default)]
struct InformedSender {
    /// The subjects that it has been told, each with the epoch that told it.
    told: Map<Subject, u64>,
    /// Held messages that it offered to probes, and still has: the earliest for each subject.
    offered: Map<Subject, Envelope>,
    /// Whether its latest offer was accepted.
    accepted: bool,
    /// It holds nothing at present.
    is_drained: bool,
    /// Once it is closing: the told subjects for which it has no message left.
    exhausted: Option<Set<Subject>>,
}

impl Seeks {
    pub(super) fn new(class: Class) -> Seeks {
        Seeks {
            class,
            informed: BTreeSet::new(),
            drained_count: 0,
            upkeep: 0,
            probed: Set::default(),
            probed_by_age: VecDeque::new(),
        }
    }

    /// Whether there is no sender to tell anything.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.informed.is_empty()
    }

    /// Notes that a peer holds messages, and returns whether it must be told everything that is wanted.
    pub(super) fn handle_held(&mut self, peer: Rank, peers: &mut Peers) -> bool {
        let sender = peers[peer].seek_state_mut(self.class).informed.get_or_insert_default();
        sender.offered.clear();
        if std::mem::take(&mut sender.is_drained) {
            self.uncount_drained();
        }
        self.informed.insert(peer)
    }

    pub(super) fn handle_drained(&mut self, peer: Rank, peers: &mut Peers) {
        if let Some(sender) = &mut peers[peer].seek_state_mut(self.class).informed {
            sender.offered.clear();
            self.drained_count += usize::from(!std::mem::replace(&mut sender.is_drained, true));
        }
    }

    /// A request has ended, and so many are still posted. Stops informing the drained senders once that has cost as
    /// much as it would to tell them of all those requests again.
    pub(super) fn count_upkeep(&mut self, posted: usize, peers: &mut Peers, sink: &mut impl Sink) {
        self.upkeep += usize::from(self.drained_count > 0);
        if self.upkeep > posted + self.probed.len() {
            (self.upkeep, self.drained_count) = (0, 0);
            self.informed.retain(|&peer| {
                let drained =
                    peers[peer].seek_state_mut(self.class).informed.take_if(|sender| sender.is_drained);
                if drained.is_some() {
                    sink.transmit(peer, Frame::ForgetAll { class: self.class });
                }
                drained.is_none()
            });
        }
    }

    /// No more messages are expected from the peer.
    pub(super) fn remove(&mut self, peer: Rank, peers: &mut Peers) {
        self.informed.remove(&peer);
        if std::mem::take(peers[peer].seek_state_mut(self.class))
            .informed
            .is_some_and(|sender| sender.is_drained)
        {
            self.uncount_drained();
        }
    }

    /// The peers that hold messages now.
    pub(super) fn blocked_senders(&self, peers: &Peers) -> impl Iterator<Item = Rank> {
        let is_blocked = |&peer: &Rank| {
            peers[peer].seek_state(self.class).informed.as_ref().is_some_and(|sender| !sender.is_drained)
        };
        self.informed.iter().copied().filter(is_blocked)
    }

    /// Tells a pattern's subject to every informed sender that the pattern admits.
    #[inline(never)]
    pub(super) fn seek(&self, pattern: Pattern, peers: &mut Peers, sink: &mut impl Sink) {
        let subject = pattern.subject;
        for peer in self.informed_for(&pattern) {
            let SeekState { epoch, informed: Some(sender) } = peers[peer].seek_state_mut(self.class) else {
                continue;
            };
            sender.told.entry(subject).or_insert_with(|| {
                sink.transmit(peer, Frame::Seek { subject });
                *epoch += 1;
                *epoch
            });
        }
    }

    /// Takes a pattern's subject back, from each sender for which no probe and nothing `is_posted` still wants it.
    pub(super) fn forget(
        &self,
        pattern: Pattern,
        is_posted: impl Fn(&Pattern) -> bool,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        let subject = pattern.subject;
        let is_wanted = |source| {
            let pattern = Pattern { source, subject };
            is_posted(&pattern) || self.probed.contains(&pattern)
        };
        for peer in self.informed_for(&pattern) {
            let Some(sender) = &mut peers[peer].seek_state_mut(self.class).informed else { continue };
            if !is_wanted(Some(peer)) && !is_wanted(None) && sender.told.remove(&subject).is_some() {
                sender.exhausted.iter_mut().for_each(|exhausted| _ = exhausted.remove(&subject));
                sink.transmit(peer, Frame::Forget { subject });
            }
        }
    }

    /// Keeps seeking a non-blocking probe's pattern until a message fits it. Returns the oldest such pattern, if that
    /// had to make room.
    pub(super) fn add_probed(
        &mut self,
        pattern: Pattern,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Option<Pattern> {
        if !self.probed.insert(pattern) {
            return None;
        }
        self.probed_by_age.push_back(pattern);
        self.seek(pattern, peers, sink);
        if self.probed_by_age.len() <= MAX_PROBED {
            return None;
        }
        self.probed_by_age.pop_front().filter(|oldest| self.probed.remove(oldest))
    }

    pub(super) fn remove_probed(&mut self, pattern: &Pattern) {
        self.probed.remove(pattern);
    }

    pub(super) fn probed(&self) -> impl Iterator<Item = Pattern> {
        self.probed.iter().copied()
    }

    /// The held messages that have been offered for this pattern's subject, by the senders that it admits.
    pub(super) fn offered(&self, pattern: Pattern, peers: &Peers) -> impl Iterator<Item = Arrival> {
        self.informed_for(&pattern).filter_map(move |peer| {
            let sender = peers[peer].seek_state(self.class).informed.as_ref()?;
            Some(Arrival::unnumbered(peer, *sender.offered.get(&pattern.subject)?))
        })
    }

    fn informed_for<'a>(&'a self, pattern: &Pattern) -> impl Iterator<Item = Rank> + use<'a> {
        self.informed.range(pattern.source.map_or(0..=Rank::MAX, |peer| peer..=peer)).copied()
    }

    fn uncount_drained(&mut self) {
        self.drained_count -= 1;
        if self.drained_count == 0 {
            self.upkeep = 0;
        }
    }
}

impl SeekState {
    /// The sender will send no more than it holds now.
    pub(crate) fn handle_closing(&mut self) {
        if let Some(sender) = &mut self.informed {
            sender.exhausted.get_or_insert_default();
        }
    }

    pub(super) fn handle_none_left(&mut self, subject: Subject) {
        if let Some(sender) = self.informed.as_mut().filter(|sender| sender.told.contains_key(&subject)) {
            sender.exhausted.get_or_insert_default().insert(subject);
        }
    }

    /// Whether the sender is closing, and may still hold a message that fits.
    pub(super) fn may_have_left_over(&self, subject: &Subject) -> bool {
        let Some(sender) = self.informed.as_ref().filter(|sender| !sender.is_drained) else { return false };
        sender.exhausted.as_ref().is_some_and(|exhausted| !exhausted.contains(subject))
    }

    /// Whether an offer may be considered. It counts as declined until it is accepted.
    pub(super) fn begin_offer(&mut self, follows: bool) -> bool {
        self.informed.as_mut().is_some_and(|sender| std::mem::take(&mut sender.accepted) || !follows)
    }

    pub(super) fn accept_offer(&mut self, envelope: Envelope) {
        self.informed.as_mut().expect("the offer has begun").accepted = true;
        self.forget_offered(envelope);
    }

    /// Whether the sender knew of a subject, without a break since, when it made an offer in `epoch`.
    pub(super) fn knew(&self, subject: &Subject, epoch: u64) -> bool {
        self.informed.as_ref().and_then(|sender| sender.told.get(subject)).is_some_and(|&told| told <= epoch)
    }

    /// Remembers a declined offer, for non-blocking probes of this subject.
    pub(super) fn note_offered(&mut self, subject: Subject, envelope: Envelope) {
        let Some(sender) = &mut self.informed else { return };
        if sender.offered.len() >= MAX_PROBED {
            sender.offered.clear();
        }
        sender.offered.insert(subject, envelope);
    }

    /// A message has left the sender. Forgets the offers that may have been of this message.
    #[inline(always)]
    pub(super) fn forget_offered(&mut self, envelope: Envelope) {
        if let Some(sender) = &mut self.informed {
            sender.forget_offered(envelope);
        }
    }
}

impl InformedSender {
    #[inline(never)]
    fn forget_offered(&mut self, envelope: Envelope) {
        for subject in envelope.subjects() {
            if self.offered.get(&subject).is_some_and(|offered| offered.tag == envelope.tag) {
                self.offered.remove(&subject);
            }
        }
    }
}
