//! The endpoint with a sink that queues its actions, and with the pacer.

use std::collections::VecDeque;

use ringway_protocol::collective::{CallId, Notice};
use ringway_protocol::*;

use super::pacer::{PACED_BYTES, Pacer};

const CONGESTED: u8 = 0;
const PACE_ON: u8 = 1;
const PACE_OFF: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) memory_budget_bytes: u64,
    pub(crate) eager_limit_bytes: u64,
}

pub(crate) struct Driver {
    endpoint: Endpoint,
    queue: Queue,
    size: u32,
    paces_peers: bool,
    pub(super) needs_ticks: bool,
}

#[derive(Default)]
struct Queue {
    actions: VecDeque<Action>,
    journal: Option<VecDeque<Matching>>,
    pacing: VecDeque<Action>,
    pacer: Pacer,
    paced_by: Set<Rank>,
    eager_bytes: u64,
    attended: bool,
}

impl Sink for Queue {
    #[inline(always)]
    fn push(&mut self, action: Action) {
        match action {
            Action::Matching(step) => self.journal.iter_mut().for_each(|steps| steps.push_back(step)),
            Action::LaneWord(peer, PACE_ON) => _ = self.paced_by.insert(peer),
            Action::LaneWord(peer, PACE_OFF) => _ = self.paced_by.remove(&peer),
            Action::AwaitTurn(..) | Action::TurnEnded(_) | Action::LaneWord(..) => {
                self.pacing.push_back(action)
            }
            _ => self.actions.push_back(action),
        }
    }

    #[inline]
    fn limits(&self, peer: Rank) -> LaneLimits {
        LaneLimits {
            eager_bytes: self.eager_bytes,
            inline_bytes: 16 << 10,
            lone_inline_bytes: if self.attended { 2 << 20 } else { 16 << 10 },
            paced_send_bytes: if self.paced_by.contains(&peer) { PACED_BYTES } else { u64::MAX },
            paced_receive_bytes: if self.pacer.is_on() { PACED_BYTES } else { u64::MAX },
        }
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        pub(crate) fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.call(|endpoint, queue| endpoint.$name($($argument,)* queue))
        }
    )*};
}

impl Driver {
    pub(super) fn new(rank: Rank, size: u32, limits: Limits) -> Driver {
        let mut endpoint = Endpoint::new(rank, size, limits.memory_budget_bytes);
        let mut queue = Queue { eager_bytes: limits.eager_limit_bytes, ..Queue::default() };
        endpoint.start(&mut queue);
        Driver { endpoint, queue, size, paces_peers: false, needs_ticks: false }
    }

    forward! {
        send(id: RequestId, peer: Rank, envelope: Envelope, sync: bool, copy: impl FnOnce() -> Vec<u8>) -> Ticket;
        receive(id: RequestId, pattern: Pattern, intent: Intent) -> Ticket;
        try_probe(pattern: Pattern) -> Result<Option<Arrival>, Failure>;
        receive_claimed(claim: ClaimId, into: Option<(RequestId, u64)>);
        unclaim(claim: ClaimId);
        pass_on(id: RequestId, arrival: Arrival);
        withdraw(id: RequestId, ticket: Ticket);
        cancel(id: RequestId, ticket: Ticket);
        handle_frame(peer: Rank, frame: Frame) -> Result<Landing, Violation>;
        handle_buffered(arrival: Arrival, payload: Vec<u8>);
        handle_chunk_received(peer: Rank, chunk: &Chunk);
        handle_chunk_sent(peer: Rank, chunk: &Chunk);
        handle_gap(gap: &Arrival);
        handle_dial_failed(peer: Rank, failure: DialFailure);
        handle_broken(peer: Rank, reason: &str);
        handle_tick() -> Vec<(Rank, Stall)>;
        close();
        abort();
        give_up_handover();
        drop_context(context: Context);
        notify(peer: Rank, call: CallId, notice: Notice);
        notify_group(context: Context, failure: Failure);
        discard_stale(is_over: impl Fn(CallId) -> bool);
        send_inline(peer: Rank);
    }

    pub(super) fn handle_connected(&mut self, peer: Rank) {
        self.endpoint.handle_connected(peer, &mut self.queue);
        if self.paces_peers {
            self.endpoint.tell_lane(peer, PACE_ON, &mut self.queue);
        }
    }

    pub(super) fn handle_packet_loss(&mut self, peer: Rank) {
        self.endpoint.tell_lane(peer, CONGESTED, &mut self.queue);
    }

    pub(super) fn handle_pace_tick(&mut self) -> bool {
        let goes_on = self.queue.pacer.handle_tick();
        self.deal_turns();
        goes_on
    }

    pub(super) fn set_attended(&mut self, attended: bool) {
        self.queue.attended = attended;
    }

    pub(super) fn keep_journal(&mut self, keep: bool) {
        self.queue.journal = keep.then(VecDeque::new);
    }

    pub(super) fn poll_matching(&mut self) -> Option<Matching> {
        self.queue.journal.as_mut()?.pop_front()
    }

    pub(super) fn has_actions(&self) -> bool {
        !self.queue.actions.is_empty() || self.needs_ticks
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.queue.actions.pop_front()
    }

    #[inline]
    fn call<T>(&mut self, call: impl FnOnce(&mut Endpoint, &mut Queue) -> T) -> T {
        let result = call(&mut self.endpoint, &mut self.queue);
        while let Some(action) = self.queue.pacing.pop_front() {
            let pacer = &mut self.queue.pacer;
            match action {
                Action::AwaitTurn(turn, len_bytes) => self.needs_ticks |= pacer.claim(turn, len_bytes),
                Action::TurnEnded(turn) => _ = pacer.end_turn(turn),
                Action::LaneWord(peer, CONGESTED) => pacer.handle_loss(peer),
                _ => {}
            }
            self.deal_turns();
        }
        result
    }

    fn deal_turns(&mut self) {
        if std::mem::replace(&mut self.paces_peers, self.queue.pacer.is_on()) != self.paces_peers {
            let word = if self.paces_peers { PACE_ON } else { PACE_OFF };
            (0..self.size).for_each(|peer| self.endpoint.tell_lane(peer, word, &mut self.queue));
        }
        while let Some((turn, len_bytes)) = self.queue.pacer.poll_turn() {
            if !self.endpoint.give_turn(turn, len_bytes, &mut self.queue) {
                self.queue.pacer.end_turn(turn);
            }
        }
    }
}

impl std::ops::Deref for Driver {
    type Target = Endpoint;
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl std::ops::DerefMut for Driver {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}
