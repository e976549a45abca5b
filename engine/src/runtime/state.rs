//! The state under the engine's lock, and how the endpoint's actions change it.

use std::sync::Arc;
use std::task::Waker;

use ringway_protocol::{Action, Arrival, ClaimId, Failure, Map, Rank, RequestId};
use ringway_transport::{Network, WayPolicy};

use super::array::Array;
use super::driver::Driver;
use super::dropped::DroppedReceives;
use super::lease::Lease;
use super::link::{Link, Urgency};
use super::mail::{FIRST_THREAD, Mailbox, Order};
use super::requests::{Chores, Gain, Pin, Requests, Role};
use super::wait::Habits;
use super::{Chore, CopySource, LongCopy, Tuning};
use crate::collective::Collectives;

/// A longer copy is made with the lock free.
pub(super) const LOCKED_COPY_BYTES: u64 = 16 << 10;

pub(crate) struct State {
    pub(crate) endpoint: Driver,
    pub(crate) requests: Requests,
    pub(crate) counters: Counters,
    pub(crate) threads: Vec<ThreadReport>,
    /// Woken when a link opens or ends.
    pub(crate) link_watcher: Option<Waker>,
    pub(super) network: Arc<dyn Network>,
    pub(super) links: Map<Rank, Link>,
    /// Links to write before the lock is given up for good, and those that may wait.
    pub(super) due: Vec<Rank>,
    pub(super) deferred: Vec<Rank>,
    /// Counts the waits that end bursts of sends.
    pub(super) waits: u64,
    /// A waiting caller may copy a payload that a bulk lane would have sent without a copy.
    pub(super) may_inline: bool,
    pub(super) memory_budget_bytes: u64,
    pub(super) bulk_lanes: usize,
    pub(super) lease: Lease,
    pub(super) habits: Habits,
    pub(super) mail: Vec<Mailbox>,
    pub(super) chores: Chores,
    pub(super) collectives: Option<Box<Collectives>>,
    pub(super) dropped_receives: DroppedReceives,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub(crate) zero_copy_bytes: u64,
    pub(crate) registered_bytes: u64,
    pub(crate) lent_bytes: u64,
    pub(crate) copied_bytes: u64,
    pub(crate) refused_connections: u64,
}

/// What a progress thread has found when it starts.
#[derive(Clone, Debug)]
pub(crate) struct ThreadReport {
    pub(crate) backend: crate::Backend,
    /// Why it is not the ring, when that was wanted.
    pub(crate) fallback_reason: Option<String>,
    pub(crate) cpu: Option<usize>,
}

impl State {
    pub(super) fn new(endpoint: Driver, network: Arc<dyn Network>, tuning: &Tuning) -> State {
        State {
            endpoint,
            requests: Requests::default(),
            counters: Counters::default(),
            threads: Vec::new(),
            link_watcher: None,
            network,
            links: Map::default(),
            due: Vec::new(),
            deferred: Vec::new(),
            waits: 0,
            may_inline: tuning.way_policy != WayPolicy::Always,
            memory_budget_bytes: tuning.limits.memory_budget_bytes,
            bulk_lanes: tuning.bulk_lanes,
            lease: Lease::default(),
            habits: Habits::default(),
            mail: (0..tuning.progress_threads).map(|_| Mailbox::default()).collect(),
            chores: Chores::new(),
            collectives: Some(Box::default()),
            dropped_receives: DroppedReceives::default(),
        }
    }

    /// Must follow every call into the endpoint, before the lock is given up.
    #[inline]
    pub(super) fn apply_actions(&mut self) {
        self.apply_actions_with(Urgency::Now);
    }

    #[inline]
    pub(super) fn apply_actions_with(&mut self, urgency: Urgency) {
        self.note_matching();
        // Most calls find nothing, and this much is inlined.
        let requests = &self.requests;
        if self.endpoint.has_actions()
            || !requests.done_for_collectives.is_empty()
            || !requests.done_for_passing_on.is_empty()
        {
            self.drain_actions(urgency);
        }
    }

    #[inline(never)]
    fn drain_actions(&mut self, urgency: Urgency) {
        loop {
            if let Some(action) = self.endpoint.poll_action() {
                self.apply(action, urgency);
            } else if let Some((call, transfer)) = self.requests.done_for_collectives.pop_front() {
                self.handle_transfer_done(call, transfer);
            } else if let Some(dropped) = self.requests.done_for_passing_on.pop() {
                self.finish_passing_on(dropped);
            } else if std::mem::take(&mut self.endpoint.needs_ticks) {
                self.order(FIRST_THREAD, Order::StartPaceTicks);
            } else {
                return;
            }
        }
    }

    /// Gives a request its outcome and its last use of memory together.
    #[inline]
    pub(super) fn finish_pinned(&mut self, pin: Pin, outcome: Result<Arrival, Failure>) {
        self.requests.conclude(pin.id(), outcome, &mut self.chores);
        self.requests.unpin(pin, &mut self.chores);
    }

    pub(super) fn end_copy(&mut self, LongCopy { from, to, arrival }: LongCopy) {
        self.finish_pinned(to, Ok(arrival));
        match from {
            CopySource::Buffered(_) => {}
            CopySource::Send(pin) => self.finish_pinned(pin, Ok(arrival)),
            CopySource::Dropped(_, owner) => self.chores.push(Chore::Drop(owner)),
        }
    }

    pub(super) fn wake_link_watcher(&mut self) {
        self.chores.extend(self.link_watcher.take().map(Chore::Wake));
    }

    fn apply(&mut self, action: Action, urgency: Urgency) {
        #[cfg(test)]
        crate::simulation::narrate(format_args!("{action:?}"));
        match action {
            Action::Connect(peer) => self.order(FIRST_THREAD, Order::DialControl(peer)),
            Action::Transmit(peer, frame) => self.transmit(peer, frame, None, urgency),
            Action::TransmitLast(peer, frame, send) => {
                let pin = self.requests.pin(send);
                self.transmit(peer, frame, Some(pin), urgency);
            }
            Action::Stream(peer, send) => {
                self.requests.mark_streaming(send);
                self.stream(peer);
            }
            Action::Notified(peer, call, notice) => {
                self.with_collectives(|all, host| all.handle_notice(peer, call, notice, host))
            }
            Action::AwaitTurn(..) | Action::TurnEnded(_) | Action::LaneWord(..) | Action::Matching(_) => {
                unreachable!("the driver takes these")
            }
            Action::HangUp(peer) => self.hang_up(peer),
            Action::Disconnect(peer, failure) => self.disconnect(peer, &failure),
            Action::Deliver(receive, arrival, payload) => {
                self.copy(CopySource::Buffered(payload), receive, arrival)
            }
            Action::CopyLocal { send, receive, arrival } => {
                let from = CopySource::Send(self.requests.pin(send));
                self.copy(from, receive, arrival);
            }
            Action::Matched(receive, arrival) => self.requests.slot(receive).message = arrival,
            Action::PassOn(dropped, successor) => self.handle_pass_on(dropped, successor),
            Action::Claimed(request, arrival, claim) => self.handle_claimed(request, arrival, claim),
            Action::Received(request, arrival) => {
                self.requests.conclude(request, Ok(arrival), &mut self.chores)
            }
            Action::Sent(request) => self.requests.conclude_send(request, &mut self.chores),
            Action::Skipped(request) => {
                self.requests.slot(request).gain = Gain::Skipped;
                self.requests.conclude_send(request, &mut self.chores)
            }
            Action::TookNotice(request, context) => self.requests.slot(request).gain = Gain::Notice(context),
            Action::Discarded(request) => self.handle_discarded(request),
            Action::Failed(request, failure) => {
                self.requests.conclude(request, Err(failure), &mut self.chores)
            }
        }
    }

    fn disconnect(&mut self, peer: Rank, failure: &Failure) {
        self.note_unconfirmed(peer, failure);
        self.note_link_ended(peer, failure);
        self.close_link(peer, failure);
        self.order_all(|| Order::Disconnect(peer));
        self.wake_link_watcher();
    }

    pub(super) fn copy(&mut self, from: CopySource, receive: RequestId, arrival: Arrival) {
        self.requests.slot(receive).message = arrival;
        let copy = LongCopy { from, to: self.requests.pin(receive), arrival };
        if arrival.envelope.len_bytes > LOCKED_COPY_BYTES {
            self.chores.push(Chore::Copy(Box::new(copy)));
        } else {
            copy.perform();
            self.end_copy(copy);
        }
    }

    /// A send succeeds, as it would have done had it left eagerly, unless its success would prove a match.
    fn handle_discarded(&mut self, send: RequestId) {
        let slot = self.requests.slot(send);
        match slot.role {
            Role::Send(peer) if slot.needs_match => {
                self.requests.conclude(send, Err(Failure::Discarded(peer)), &mut self.chores)
            }
            _ => {
                slot.gain = Gain::Skipped;
                self.requests.conclude_send(send, &mut self.chores);
            }
        }
    }

    fn handle_claimed(&mut self, request: RequestId, arrival: Arrival, claim: ClaimId) {
        let slot = self.requests.slot(request);
        let Role::ReceiveToFit(element) = slot.role else {
            slot.gain = Gain::Claim(claim);
            return self.requests.conclude(request, Ok(arrival), &mut self.chores);
        };
        if let Some(array) = Array::zeroed(element, arrival.envelope.len_bytes) {
            (slot.memory, slot.gain) = (array.memory(), Gain::Array(array));
            self.endpoint.receive_claimed(claim, Some((request, arrival.envelope.len_bytes)));
        } else {
            self.endpoint.receive_claimed(claim, None);
            self.requests.conclude(request, Err(Failure::NoMemory(arrival)), &mut self.chores);
        }
    }
}
