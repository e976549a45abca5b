//! Carrying out the endpoint's actions as it gives them.
//!
//! Each place in the endpoint gives one known kind of action, and [`Effects::push`] is inlined there. So a frame goes
//! straight to its lane, and no queue lies in a message's way.

use std::collections::VecDeque;

use ringway_protocol::collective::{CallId, Notice};
use ringway_protocol::{Action, Arrival, ClaimId, Failure, Frame, LaneLimits, Rank, RequestId, Sink};

use crate::collective::LocalStep;
use crate::lane::{Senders, Urgency};
use crate::peers::Peers;
use crate::progress::Work;
use crate::requests::{Array, CopySource, LocalCopy, Pin, Product, Requests, Role, Undelivered};
use crate::stats::Meter;

/// The parts of the core that the endpoint's actions change.
pub(super) struct Effects<'a> {
    pub(super) requests: &'a mut Requests,
    pub(super) peers: &'a mut Peers,
    pub(super) senders: &'a mut Senders,
    pub(super) meter: &'a mut Meter,
    pub(super) undelivered: &'a mut Undelivered,
    pub(super) events: &'a mut VecDeque<Event>,
    pub(super) work: &'a mut Work,
    pub(super) urgency: Urgency,
}

/// A rare effect that needs the endpoint or the collectives, and so waits until the call into those has returned.
pub(super) enum Event {
    /// A receive that allocates to fit now has a buffer of so many bytes, or could get none.
    ReceiveClaimed(ClaimId, Option<(RequestId, u64)>),
    Notified(Rank, CallId, Notice),
    PassOn(RequestId, Option<(RequestId, Arrival)>),
    StepForCaller(Box<LocalStep>),
    LaneChanged,
}

impl Sink for Effects<'_> {
    #[inline(always)]
    fn push(&mut self, action: Action) {
        #[cfg(test)]
        crate::simulation::narrate(format_args!("{action:?}"));
        match action {
            Action::TransmitLast(peer, frame, send) => self.transmit_last(peer, &frame, send),
            Action::Transmit(peer, frame) => self.transmit_bare(peer, &frame),
            Action::Matching(ref step) => self.meter.trace(|trace| trace.matching(*step)),
            Action::Deliver(receive, message, payload) => {
                LocalCopy::start(CopySource::Buffered(payload), receive, message, self.requests, self.work)
            }
            action => self.apply_rare(action),
        }
    }

    #[inline(always)]
    fn transmit_last(&mut self, peer: Rank, frame: &Frame, send: RequestId) {
        #[cfg(test)]
        crate::simulation::narrate(format_args!("{send:?} leaves for {peer} with {frame:?}"));
        let pin = self.requests.pin(send);
        self.transmit(peer, frame, Some(pin));
    }

    #[inline(always)]
    fn limits(&self, peer: Rank) -> LaneLimits {
        self.senders.limits(self.peers.lane(peer))
    }
}

impl Effects<'_> {
    /// Notes that progress threads move this request's payload.
    pub(super) fn mark_chunked(&mut self, id: RequestId, peer: Rank) {
        if self.requests.slot(id).mark_chunked(peer) {
            self.peers.begin_chunked_transfer(peer);
        }
    }

    #[inline(always)]
    fn transmit(&mut self, peer: Rank, frame: &Frame, send: Option<Pin>) {
        let id = send.as_ref().map(Pin::id);
        // The trace gets a copy. If it took the frame's address, the frame could not stay in registers.
        self.meter.trace(|trace| trace.frame_sent(peer, &{ *frame }, id));
        let lane = self.peers.lane_mut(peer).expect("the endpoint only transmits on open lanes");
        self.senders.transmit(lane, frame, send, self.urgency, self.requests);
    }

    #[inline(never)]
    fn transmit_bare(&mut self, peer: Rank, frame: &Frame) {
        self.transmit(peer, frame, None);
    }

    #[inline(never)]
    fn apply_rare(&mut self, action: Action) {
        match action {
            Action::Connect(peer) => self.senders.connect(peer, self.work),
            Action::Stream(peer, send) => {
                let lane = self.peers.lane_mut(peer).expect("chunks are cleared on an open lane");
                if self.senders.send_chunks(lane, self.work) {
                    self.mark_chunked(send, peer);
                }
            }
            Action::AwaitTurn(turn, len_bytes) => self.senders.await_turn(turn, len_bytes, self.work),
            Action::TurnEnded(turn) => self.senders.end_turn(turn),
            Action::LaneWord(peer, word) => {
                self.peers.lane_mut(peer).into_iter().for_each(|lane| self.senders.handle_word(lane, word))
            }
            Action::HangUp(peer) => {
                self.senders.hang_up(self.peers.lane_mut(peer).expect("the endpoint hangs up on open lanes"))
            }
            Action::Disconnect(peer, failure) => self.disconnect(peer, &failure),
            Action::CopyLocal { send, receive, arrival } => {
                let from = CopySource::Send(self.requests.pin(send));
                LocalCopy::start(from, receive, arrival, self.requests, self.work);
            }
            Action::Matched(receive, message) => self.requests.slot(receive).set_message(message),
            Action::Claimed(request, message, claim) => self.handle_claimed(request, message, claim),
            Action::Received(request, message) => self.requests.conclude(request, Ok(message)),
            Action::Sent(send) => self.requests.succeed(send),
            Action::Discarded(send) if self.requests.slot(send).role() == Role::MatchedSend => {
                let peer = self.requests.slot(send).peer().expect("a send has a peer");
                self.requests.fail(send, Failure::Discarded(peer));
            }
            // It succeeds, as it would have done had it left eagerly.
            Action::Skipped(send) | Action::Discarded(send) => {
                *self.requests.slot(send).extras().product() = Product::Discarded;
                self.requests.succeed(send);
            }
            Action::TookNotice(request, context) => {
                *self.requests.slot(request).extras().product() = Product::Notice(context)
            }
            Action::Failed(request, failure) => self.requests.fail(request, failure),
            Action::PassOn(detached, successor) => self.events.push_back(Event::PassOn(detached, successor)),
            Action::Notified(peer, call, notice) => {
                self.events.push_back(Event::Notified(peer, call, notice))
            }
            Action::TransmitLast(..) | Action::Transmit(..) | Action::Matching(_) | Action::Deliver(..) => {
                unreachable!("these are not rare")
            }
        }
    }

    fn handle_claimed(&mut self, request: RequestId, message: Arrival, claim: ClaimId) {
        let (slot, len_bytes) = (self.requests.slot(request), message.envelope.len_bytes);
        let &mut Product::ArrayOf(element) = slot.extras().product() else {
            *slot.extras().product() = Product::Claim(Some(claim));
            return self.requests.conclude(request, Ok(message));
        };
        let into = Array::zeroed(element, len_bytes).map(|array| {
            slot.adopt_array(array);
            (request, len_bytes)
        });
        if into.is_none() {
            self.requests.fail(request, Failure::NoMemory(message));
        }
        self.events.push_back(Event::ReceiveClaimed(claim, into));
    }

    fn disconnect(&mut self, peer: Rank, failure: &Failure) {
        // The lane is asked first, since ending its connections clears their counters.
        let lane = self.peers.replace_lane(peer, None);
        let traffic = self.peers.traffic_mut(peer);
        if let Some(lane) = lane.as_ref().filter(|_| traffic.has_sent()) {
            self.undelivered.note_lane_ended(peer, failure, || lane.has_unacked_messages());
        }
        self.meter.handle_lane_ended(peer, failure, lane.as_ref(), traffic, self.work);
        self.senders.disconnect(peer, lane, failure, self.requests, self.work);
        self.events.push_back(Event::LaneChanged);
    }
}
