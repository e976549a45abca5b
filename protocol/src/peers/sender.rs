//! The sends to one peer. Each departs eagerly or by an announcement, as credit allows, and until then waits in the
//! backlog of its class.

use super::backlog::Backlog;
use super::credit::{Departure, SendCredit};
use super::outgoing::Outgoing;
use crate::action::SinkExt;
use crate::budget::Piggyback;
use crate::class::PerClass;
use crate::{Class, Envelope, Failure, Frame, Rank, RequestId, SendProgress, Sink, Violation};

/// A send that has not departed.
#[derive(Clone, Copy)]
pub(crate) struct PendingSend {
    pub(crate) request: RequestId,
    pub(crate) envelope: Envelope,
    /// It succeeds only once it is matched.
    pub(crate) synchronous: bool,
}

impl PendingSend {
    /// Whether its payload may leave before it is matched, on a lane with this eager limit.
    #[inline(always)]
    pub(crate) fn may_be_eager(&self, eager_bytes: u64) -> bool {
        !self.synchronous && self.envelope.len_bytes <= eager_bytes
    }
}

/// The fields that an eager message touches come first.
#[repr(C)]
pub(crate) struct Sender {
    peer: Rank,
    /// Whether each backlog has any send, so that an eager message need not look there.
    has_backlog: PerClass<bool>,
    credit: PerClass<SendCredit>,
    outgoing: Outgoing,
    backlogs: PerClass<Backlog>,
}

impl Sender {
    pub(super) fn new(peer: Rank) -> Sender {
        Sender {
            peer,
            has_backlog: PerClass::default(),
            credit: PerClass::default(),
            outgoing: Outgoing::new(peer),
            backlogs: PerClass::from_fn(|class| Backlog::new(peer, class)),
        }
    }

    /// The sends that have been announced.
    pub(crate) fn outgoing(&self) -> &Outgoing {
        &self.outgoing
    }

    pub(crate) fn outgoing_mut(&mut self) -> &mut Outgoing {
        &mut self.outgoing
    }

    /// Whether any send has not departed.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.has_backlog.iter().any(|&has_backlog| has_backlog)
    }

    pub(crate) fn backlog_len(&self, class: Class) -> usize {
        self.backlogs[class].len()
    }

    /// How many subjects the peer seeks.
    pub(crate) fn sought_count(&self) -> usize {
        self.backlogs.iter().map(Backlog::sought_count).sum()
    }

    pub(crate) fn progress(&self, request: RequestId, class: Class, held: Option<u32>) -> SendProgress {
        if held.is_some_and(|index| self.backlogs[class].contains(index, request)) {
            SendProgress::Held
        } else if self.outgoing.is_unmatched(request) {
            SendProgress::Unmatched
        } else {
            SendProgress::Moving
        }
    }

    /// Sends a message, or keeps it in the backlog under the returned index.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        send: PendingSend,
        mut grants: Piggyback<'_>,
        sink: &mut impl Sink,
    ) -> Option<u32> {
        let class = send.envelope.context.class();
        if !self.has_backlog[class] {
            self.credit[class].forget_refusal();
            if let Departure::Eager | Departure::Announce = self.depart(send, &mut grants, sink) {
                return None;
            }
        }
        let index = self.backlogs[class].push(send, sink);
        self.advance(class, &mut grants, sink);
        Some(index)
    }

    pub(super) fn cancel(
        &mut self,
        request: RequestId,
        class: Class,
        held: Option<u32>,
        mut grants: Piggyback<'_>,
        sink: &mut impl Sink,
    ) {
        if held.is_some_and(|index| self.backlogs[class].cancel(index, request, sink)) {
            self.advance(class, &mut grants, sink);
        } else {
            self.outgoing.revoke(request, sink);
        }
    }

    /// Handles a frame from the receiver of these sends.
    pub(super) fn handle_frame(
        &mut self,
        frame: Frame,
        mut grants: Piggyback<'_>,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let class = match frame {
            Frame::Clear { id, up_to_bytes } => return self.outgoing.handle_clear(id, up_to_bytes, sink),
            Frame::Skip { id } => return self.outgoing.handle_skip(id, sink),
            Frame::Discard { id } => return self.outgoing.handle_discard(id, sink),
            Frame::Read { id } => return self.outgoing.handle_read(id, sink),
            Frame::Resend { id, offset_bytes, len_bytes } => {
                let range = offset_bytes..offset_bytes.saturating_add(len_bytes.into());
                return self.outgoing.handle_resend(id, range, sink);
            }
            Frame::Revoked { id } => return self.outgoing.handle_revoked(id, sink),
            Frame::Grant { class, credit_bytes } => {
                self.credit[class].handle_grant(credit_bytes);
                class
            }
            Frame::Supply { class, credit_bytes, advice } => {
                let is_paced = sink.limits(self.peer).paced_send_bytes != u64::MAX;
                self.credit[class].handle_supply(credit_bytes, advice, is_paced);
                class
            }
            Frame::Recall { class, keep_bytes } => {
                let credit_bytes = self.credit[class].surrender(keep_bytes);
                sink.transmit(self.peer, Frame::Return { class, credit_bytes });
                class
            }
            Frame::Dropped { context } => {
                self.backlogs[context.class()].handle_dropped(context, sink);
                context.class()
            }
            Frame::Seek { subject } => {
                self.backlogs[subject.context.class()].handle_seek(subject)?;
                subject.context.class()
            }
            Frame::Forget { subject } => {
                self.backlogs[subject.context.class()].handle_forget(subject);
                subject.context.class()
            }
            Frame::ForgetAll { class } => {
                self.backlogs[class].handle_forget_all();
                class
            }
            Frame::Answer { class, accepted } => {
                self.backlogs[class].handle_answer(accepted, &mut self.outgoing, sink)?;
                class
            }
            _ => unreachable!("{frame:?} is not for a sender"),
        };
        self.advance(class, &mut grants, sink);
        Ok(())
    }

    /// Sends `Closing`, with what the receiver must know of the messages that are still held.
    pub(super) fn say_closing(&mut self, mut grants: Piggyback<'_>, sink: &mut impl Sink) {
        self.backlogs.iter_mut().for_each(|backlog| backlog.close(sink));
        sink.transmit(self.peer, Frame::Closing);
        for class in Class::ALL {
            self.advance(class, &mut grants, sink);
        }
    }

    /// Fails the sends that the receiver has not matched, and forgets its credit.
    pub(super) fn fail_unmatched(&mut self, failure: &Failure, sink: &mut impl Sink) {
        self.backlogs.iter_mut().for_each(|backlog| backlog.fail(failure, sink));
        (self.has_backlog, self.credit) = Default::default();
        self.outgoing.fail_unmatched(failure, sink);
    }

    pub(super) fn fail_all(&mut self, failure: &Failure, sink: &mut impl Sink) {
        self.fail_unmatched(failure, sink);
        self.outgoing.fail_all(failure, sink);
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_backlog() && self.outgoing.is_empty()
    }

    /// Must follow every change to the backlog or the credit of a class.
    #[inline(never)]
    fn advance(&mut self, class: Class, grants: &mut Piggyback<'_>, sink: &mut impl Sink) {
        // A message that departed while offers are out might overtake an offered one.
        if !self.backlogs[class].has_offers_out() {
            self.send_backlog(class, grants, sink);
        }
        self.backlogs[class].report_exhausted(sink);
        self.has_backlog[class] = !self.backlogs[class].is_empty();
    }

    /// Sends from the front of a backlog for as long as credit lasts, and holds the rest.
    fn send_backlog(&mut self, class: Class, grants: &mut Piggyback<'_>, sink: &mut impl Sink) {
        while let Some((index, send)) = self.backlogs[class].first() {
            match self.depart(send, grants, sink) {
                Departure::Eager | Departure::Announce => self.backlogs[class].remove(index),
                Departure::Ask(_) | Departure::Wait => return,
                Departure::Hold => return self.backlogs[class].hold(sink),
            };
        }
        if let credit_bytes @ 1.. = self.credit[class].surrender_earmarked() {
            sink.transmit(self.peer, Frame::Return { class, credit_bytes });
        }
        self.backlogs[class].report_drained(sink);
    }

    /// Sends a message if credit allows, or asks for more. This is the only way for an eager message to leave.
    #[inline(always)]
    fn depart(&mut self, send: PendingSend, grants: &mut Piggyback<'_>, sink: &mut impl Sink) -> Departure {
        let (PendingSend { request, envelope, .. }, limits) = (send, sink.limits(self.peer));
        let class = envelope.context.class();
        let eager_bytes = send.may_be_eager(limits.eager_bytes).then_some(envelope.len_bytes);
        let needs_turn = eager_bytes.is_some_and(|len_bytes| len_bytes >= limits.paced_send_bytes);
        let departure = self.credit[class].spend(eager_bytes, needs_turn);
        match departure {
            Departure::Eager => {
                grants.grant_if_due(self.peer, class, sink);
                sink.transmit_last(self.peer, &Frame::Eager { envelope }, request);
            }
            Departure::Announce => {
                self.outgoing.insert(request, envelope.len_bytes);
                sink.transmit(self.peer, Frame::Announce { id: request, envelope });
            }
            Departure::Ask(payload_bytes) => sink.transmit(self.peer, Frame::Want { class, payload_bytes }),
            Departure::Wait | Departure::Hold => {}
        }
        departure
    }
}
