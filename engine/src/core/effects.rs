//! Carrying out the endpoint's actions as it gives them.
//!
//! Each place in the endpoint gives one known kind of action, and [`Effects::push`] is inlined there. So a frame goes
//! straight to its lane, and no queue lies in a message's way.

use std::alloc::Layout;
use std::collections::VecDeque;

use ringway_protocol::collective::{CallId, Notice};
use ringway_protocol::{Action, Arrival, ClaimId, Failure, Frame, LaneLimits, Rank, RequestId, Sink};
use ringway_transport::Region;

use crate::collective::LocalStep;
use crate::lane::{Senders, Urgency};
use crate::peers::Peers;
use crate::progress::{Waiters, Work};
use crate::requests::{Array, CopySource, LocalCopy, Owner, Product, Requests, Role, Undelivered};
use crate::stats::{LaneKind, Meter, Sent};

/// The parts of the core that the endpoint's actions change.
pub(super) struct Effects {
    pub(super) requests: Requests,
    pub(super) peers: Peers,
    pub(super) senders: Senders,
    pub(super) waiters: Waiters,
    pub(super) meter: Meter,
    pub(super) undelivered: Undelivered,
    /// What is left to do before the lock is given up.
    pub(super) events: VecDeque<Event>,
    /// What is left to do after that.
    pub(super) work: Work,
    /// That of the frames which the current call into the endpoint transmits.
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

impl Sink for Effects {
    #[inline(always)]
    fn push(&mut self, action: Action) {
        #[cfg(test)]
        crate::simulation::narrate(format_args!("{action:?}"));
        match action {
            Action::TransmitLast(peer, frame, send) => self.transmit_last(peer, &frame, send),
            Action::Transmit(peer, frame) => self.transmit_bare(peer, &frame),
            Action::Matching(ref step) => self.meter.trace(|trace| trace.matching(*step)),
            Action::Deliver(receive, message, payload) => LocalCopy::start(
                CopySource::Buffered(payload),
                receive,
                message,
                &mut self.requests,
                &mut self.work,
            ),
            action => self.apply_rare(action),
        }
    }

    #[inline(always)]
    fn transmit_last(&mut self, peer: Rank, frame: &Frame, send: RequestId) {
        #[cfg(test)]
        crate::simulation::narrate(format_args!("{send:?} leaves for {peer} with {frame:?}"));
        // The trace gets a copy. If it took the frame's address, the frame could not stay in registers.
        self.meter.trace(|trace| trace.frame_sent(peer, &{ *frame }, Some(send)));
        let (lane, traffic) =
            self.peers.lane_and_traffic(peer).expect("the endpoint only transmits on open lanes");
        let mut request = self.requests.entry(send);
        let payload = request.slot().memory().first(frame.payload_bytes() as usize);
        let way = if lane.kind() == LaneKind::Tcp { Sent::Control } else { Sent::SharedRing };
        self.meter.ways().count_sent(way, payload.len() as u64);
        // SAFETY: the send has no outcome, so it keeps its memory.
        if !unsafe { self.senders.write_at_once(lane, frame, payload) } {
            self.senders.queue(lane, frame, Some(request.pin()), self.urgency);
        } else if let Some(slot) = request.succeed() {
            self.meter.handle_sent(slot, traffic);
            self.waiters.wake(*slot.waiters(), &mut self.work);
        }
    }

    #[inline(always)]
    fn paces_receives(&self, peer: Rank) -> bool {
        self.senders.may_pace_receives() && self.limits(peer).paced_receive_bytes != u64::MAX
    }

    #[inline(always)]
    fn limits(&self, peer: Rank) -> LaneLimits {
        self.senders.limits(self.peers.lane(peer))
    }

    fn make_keeper(&mut self, message: &Arrival) -> Option<RequestId> {
        let array = Array::zeroed(Layout::new::<u8>(), message.envelope.len_bytes)?;
        let slot = self.requests.insert(Owner::Keeper, Role::Receive, Some(message.source), Region::EMPTY);
        slot.adopt_array(array);
        Some(slot.id())
    }
}

impl Effects {
    /// Notes that progress threads move this request's payload.
    pub(super) fn mark_chunked(&mut self, id: RequestId, peer: Rank) {
        if self.requests.slot(id).mark_chunked(peer) {
            self.peers.begin_chunked_transfer(peer);
        }
    }

    /// Copies a whole payload into its receive's buffer, and lets the receive succeed.
    ///
    /// # Safety
    /// The payload must be readable.
    #[inline(always)]
    pub(super) unsafe fn deliver(&mut self, receive: RequestId, message: Arrival, payload: Region) {
        let mut request = self.requests.entry(receive);
        request.slot().set_message(message);
        // SAFETY: the receive has no outcome, so it keeps its memory, and the caller vouches for the payload.
        unsafe { request.slot().memory().copy_forward(payload) };
        if let Some(slot) = request.succeed() {
            self.meter.handle_received(slot, self.peers.traffic_mut(message.source));
            self.waiters.wake(*slot.waiters(), &mut self.work);
        }
    }

    #[inline(never)]
    fn transmit_bare(&mut self, peer: Rank, frame: &Frame) {
        self.meter.trace(|trace| trace.frame_sent(peer, frame, None));
        let lane = self.peers.lane_mut(peer).expect("the endpoint only transmits on open lanes");
        // SAFETY: it names no memory.
        if !unsafe { self.senders.write_at_once(lane, frame, Region::EMPTY) } {
            self.senders.queue(lane, frame, None, self.urgency);
        }
    }

    #[inline(never)]
    fn apply_rare(&mut self, action: Action) {
        match action {
            Action::Connect(peer) => self.senders.connect(peer, &mut self.work),
            Action::Stream(peer, send) => {
                let lane = self.peers.lane_mut(peer).expect("chunks are cleared on an open lane");
                if self.senders.send_chunks(lane, &mut self.work) {
                    self.mark_chunked(send, peer);
                }
            }
            Action::AwaitTurn(turn, len_bytes) => self.senders.await_turn(turn, len_bytes, &mut self.work),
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
                LocalCopy::start(from, receive, arrival, &mut self.requests, &mut self.work);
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
            slot.set_message(message);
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
        self.meter.handle_lane_ended(peer, failure, lane.as_ref(), traffic, &mut self.work);
        self.senders.disconnect(peer, lane, failure, &mut self.requests, &mut self.work);
        self.events.push_back(Event::LaneChanged);
    }
}
