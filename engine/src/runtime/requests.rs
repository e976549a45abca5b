//! The table of requests, and the rule that makes buffers safe: a request is done only when it has an outcome
//! and no [`Pin`], and its memory is touched only under the lock or through a pin.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::task::Waker;

use ringway_protocol::collective::CallId;
use ringway_protocol::{Arrival, ClaimId, Context, Envelope, Failure, Rank, RequestId, Ticket};
use ringway_transport::Region;
use smallvec::SmallVec;

use super::Chore;
use super::array::Array;
use super::meter::{Meter, Note};
use super::undelivered::Undelivered;

pub(super) type Chores = SmallVec<[Chore; 4]>;

#[derive(Default)]
pub(crate) struct Requests {
    /// A slot is filled and emptied in place: a slab would copy the whole of it in and out for each message.
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    posted_count: u32,
    done_count: u64,
    /// Requests whose payload is on bulk lanes.
    streaming_count: usize,
    pub(super) undelivered: Undelivered,
    pub(super) meter: Meter,
    /// Dropped receives that are done, and whose messages are to be passed on.
    pub(super) done_for_passing_on: Vec<RequestId>,
    /// Requests that are done, and whose collectives have yet to hear of it.
    pub(super) done_for_collectives: VecDeque<(CallId, RequestId)>,
}

pub(super) struct Slot {
    pub(super) id: RequestId,
    pub(super) role: Role,
    pub(super) note: Note,
    pub(super) memory: Region,
    pub(super) ticket: Ticket,
    pub(super) gain: Gain,
    /// For a send that did not leave at once: whether it is synchronous, or a collective's.
    pub(super) needs_match: bool,
    /// A send's message from the start, a receive's once it is matched, and any other's once it has succeeded.
    pub(super) message: Arrival,
    pub(super) failure: Option<Box<Failure>>,
    stage: Stage,
    pins: u32,
    streaming: bool,
    watcher: Watcher,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Vacant,
    Running,
    /// It has its outcome, and a pin.
    Concluded,
    /// With its place in the order of completion.
    Done(u64),
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// A send to this rank.
    Send(Rank),
    Receive,
    /// A receive that allocates an array of this element to fit.
    ReceiveToFit(Layout),
    /// A whole collective. Its messages are requests of their own.
    Collective,
    /// A collective that has failed with the slot's message still to send to this rank.
    Unsent(Rank),
}

/// What a request yields besides its outcome.
#[derive(Default)]
pub(crate) enum Gain {
    #[default]
    Nothing,
    Claim(ClaimId),
    Array(Array),
    /// The news that a send's receiver discarded the message unread.
    Skipped,
    /// Its failure is news that this context is told once, and that nobody has looked at.
    Notice(Context),
}

enum Watcher {
    Nobody,
    Waker(Waker),
    /// The handle was dropped, and left the buffer here.
    Orphan(Box<dyn Send>),
    /// The handle was dropped, and another receive waits for its message.
    Successor,
    /// It is a step of this collective.
    Collective(CallId),
}

/// Keeps a request from being done, and so keeps its memory valid. It must be given back to `unpin`.
#[must_use]
pub(super) struct Pin {
    id: RequestId,
    memory: Region,
}

/// A request that has been taken out of the table.
pub(crate) struct Ended {
    pub(crate) outcome: Result<Arrival, Box<Failure>>,
    pub(crate) gain: Gain,
    /// The length of its buffer.
    pub(crate) capacity_bytes: usize,
}

impl Requests {
    /// The new request's slot.
    #[inline(always)]
    pub(super) fn insert(&mut self, role: Role, memory: Region) -> &mut Slot {
        self.posted_count = self.posted_count.wrapping_add(1);
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        slot.id = RequestId(u64::from(self.posted_count) << 32 | u64::from(index));
        (slot.role, slot.memory, slot.stage) = (role, memory, Stage::Running);
        (slot.note, slot.ticket) = Default::default();
        slot
    }

    pub(crate) fn contains(&self, id: RequestId) -> bool {
        self.slots.get(index(id)).is_some_and(|slot| slot.is(id))
    }

    /// The most requests that it has held at once.
    pub(super) fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// The requests that are not done, in no particular order.
    pub(super) fn pending(&self) -> impl Iterator<Item = &Slot> {
        self.occupied().filter(|slot| !slot.is_done())
    }

    #[inline(always)]
    pub(super) fn slot(&mut self, id: RequestId) -> &mut Slot {
        self.slots.get_mut(index(id)).filter(|slot| slot.is(id)).expect("the request is in the table")
    }

    #[inline(always)]
    pub(super) fn pin(&mut self, id: RequestId) -> Pin {
        let slot = self.slot(id);
        assert!(!slot.is_done(), "a request that is done has no memory");
        slot.pins += 1;
        Pin { id, memory: slot.memory }
    }

    #[inline]
    pub(super) fn unpin(&mut self, pin: Pin, chores: &mut Chores) {
        self.slot(pin.id).pins -= 1;
        self.publish_if_done(pin.id, chores);
    }

    #[inline(always)]
    pub(super) fn conclude(&mut self, id: RequestId, outcome: Result<Arrival, Failure>, chores: &mut Chores) {
        let slot = self.slot(id);
        slot.conclude();
        match outcome {
            Ok(message) => slot.message = message,
            Err(failure) => slot.failure = Some(Box::new(failure)),
        }
        self.publish_if_done(id, chores);
    }

    /// A send has succeeded.
    #[inline]
    pub(super) fn conclude_send(&mut self, id: RequestId, chores: &mut Chores) {
        self.slot(id).conclude();
        self.publish_if_done(id, chores);
    }

    /// A send has succeeded with the end of this use of its memory.
    #[inline]
    pub(super) fn finish_send(&mut self, pin: Pin, chores: &mut Chores) {
        self.slot(pin.id).pins -= 1;
        self.conclude_send(pin.id, chores);
    }

    pub(super) fn mark_streaming(&mut self, id: RequestId) {
        if !std::mem::replace(&mut self.slot(id).streaming, true) {
            self.streaming_count += 1;
        }
    }

    /// How many are not done.
    pub(super) fn pending_count(&self) -> u32 {
        self.posted_count.wrapping_sub(self.done_count as u32)
    }

    pub(super) fn any_streaming(&self) -> bool {
        self.streaming_count > 0
    }

    /// The request's place in the order of completion. If it has none yet, `waker` is woken when it does.
    #[inline(always)]
    pub(super) fn watch(&mut self, id: RequestId, waker: Option<Waker>, chores: &mut Chores) -> Option<u64> {
        let slot = self.slot(id);
        let unused = match waker {
            Some(waker) if !slot.is_done() => std::mem::replace(&mut slot.watcher, Watcher::Waker(waker)),
            Some(waker) => Watcher::Waker(waker),
            None => return slot.done_number(),
        };
        // Even dropping a waker may run the application's code.
        if let Watcher::Waker(waker) = unused {
            chores.push(Chore::Forget(waker));
        }
        slot.done_number()
    }

    /// Makes a request that was just submitted a step of a collective.
    pub(super) fn report_to_collective(&mut self, id: RequestId, call: CallId) {
        self.slot(id).watcher = Watcher::Collective(call);
    }

    /// Has a dropped receive join `done_for_passing_on` once it is done.
    pub(super) fn report_for_passing_on(&mut self, id: RequestId) {
        match self.slot(id) {
            slot if slot.is_done() => self.done_for_passing_on.push(id),
            slot => slot.watcher = Watcher::Successor,
        }
    }

    /// Enters a receive that has succeeded with this message, in this memory.
    pub(super) fn insert_received(
        &mut self,
        arrival: Arrival,
        memory: Region,
        chores: &mut Chores,
    ) -> RequestId {
        let id = self.insert(Role::Receive, memory).id;
        self.conclude(id, Ok(arrival), chores);
        id
    }

    /// Nobody is to hear when this request is done.
    pub(super) fn unwatch(&mut self, id: RequestId, chores: &mut Chores) {
        if let Watcher::Waker(waker) = std::mem::replace(&mut self.slot(id).watcher, Watcher::Nobody) {
            chores.push(Chore::Forget(waker));
        }
    }

    /// The outcome of a request that is done, and the length of its buffer.
    pub(crate) fn peek(&mut self, id: RequestId) -> (Result<Arrival, Failure>, usize) {
        let slot = self.slot(id);
        assert!(slot.is_done(), "only a request that is done has an outcome");
        (slot.failure.as_deref().cloned().map_or(Ok(slot.message), Err), slot.memory.len())
    }

    /// Takes a request out of the table if it is done.
    #[inline(always)]
    pub(super) fn take(&mut self, id: RequestId) -> Option<Ended> {
        self.slot(id).done_number()?;
        let slot = self.vacate(id);
        Some(Ended {
            outcome: slot.failure.take().map_or(Ok(slot.message), Err),
            gain: std::mem::take(&mut slot.gain),
            capacity_bytes: slot.memory.len(),
        })
    }

    /// The same, if it has succeeded and yields nothing.
    #[inline(always)]
    pub(crate) fn take_success(&mut self, id: RequestId) -> Option<Arrival> {
        let slot = self.slot(id);
        let is_plain = slot.is_done() && slot.failure.is_none() && matches!(slot.gain, Gain::Nothing);
        is_plain.then(|| self.vacate(id).message)
    }

    /// Keeps the buffer of a request that nobody watches, until the request is done.
    pub(super) fn abandon(&mut self, id: RequestId, buffer: Box<dyn Send>, chores: &mut Chores) {
        let slot = self.slot(id);
        if slot.is_done() {
            self.bury(id, buffer, chores);
        } else {
            slot.watcher = Watcher::Orphan(buffer);
        }
    }

    /// The failed sends whose handles were dropped, or have not been waited for.
    pub(crate) fn take_undelivered(&mut self) -> Undelivered {
        let mut undelivered = std::mem::take(&mut self.undelivered);
        self.occupied().for_each(|slot| undelivered.note(slot));
        undelivered
    }

    fn occupied(&self) -> impl Iterator<Item = &Slot> {
        self.slots
            .iter()
            .filter(|slot| slot.stage != Stage::Vacant)
            .take(self.slots.len() - self.vacant.len())
    }

    /// The caller must take the slot's failure and gain.
    #[inline]
    fn vacate(&mut self, id: RequestId) -> &mut Slot {
        self.vacant.push(index(id) as u32);
        let slot = &mut self.slots[index(id)];
        slot.stage = Stage::Vacant;
        slot
    }

    /// Adds a vacant slot, and returns its index.
    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push(Slot {
            id: RequestId(0),
            role: Role::Receive,
            note: Note::default(),
            memory: Region::EMPTY,
            ticket: Ticket::default(),
            gain: Gain::Nothing,
            needs_match: false,
            message: Arrival::unnumbered(0, Envelope::new(Context::WORLD, 0, 0)),
            failure: None,
            stage: Stage::Vacant,
            pins: 0,
            streaming: false,
            watcher: Watcher::Nobody,
        });
        u32::try_from(self.slots.len() - 1).expect("fewer than 2^32 requests")
    }

    #[inline(always)]
    fn publish_if_done(&mut self, id: RequestId, chores: &mut Chores) {
        let slot = &mut self.slots[index(id)];
        if slot.pins > 0 || slot.stage != Stage::Concluded {
            return;
        }
        self.done_count += 1;
        self.streaming_count -= usize::from(std::mem::take(&mut slot.streaming));
        slot.stage = Stage::Done(self.done_count);
        self.meter.done(slot);
        if !matches!(slot.watcher, Watcher::Nobody) {
            self.tell_watcher(id, chores);
        }
    }

    #[inline(never)]
    fn tell_watcher(&mut self, id: RequestId, chores: &mut Chores) {
        match std::mem::replace(&mut self.slot(id).watcher, Watcher::Nobody) {
            Watcher::Nobody => {}
            Watcher::Waker(waker) => chores.push(Chore::Wake(waker)),
            Watcher::Orphan(buffer) => self.bury(id, buffer, chores),
            Watcher::Successor => self.done_for_passing_on.push(id),
            Watcher::Collective(call) => self.done_for_collectives.push_back((call, id)),
        }
    }

    fn bury(&mut self, id: RequestId, buffer: Box<dyn Send>, chores: &mut Chores) {
        self.undelivered.note(&self.slots[index(id)]);
        if let Gain::Array(array) = self.take(id).expect("it is done").gain {
            chores.push(Chore::Drop(Box::new(array)));
        }
        chores.push(Chore::Drop(buffer));
    }
}

impl Slot {
    #[inline]
    pub(super) fn is_done(&self) -> bool {
        self.done_number().is_some()
    }

    #[inline]
    fn is(&self, id: RequestId) -> bool {
        self.id == id && self.stage != Stage::Vacant
    }

    #[inline]
    fn done_number(&self) -> Option<u64> {
        match self.stage {
            Stage::Done(number) => Some(number),
            _ => None,
        }
    }

    #[inline]
    fn conclude(&mut self) {
        assert!(self.stage == Stage::Running, "a request ends once");
        self.stage = Stage::Concluded;
    }
}

impl Pin {
    pub(super) fn id(&self) -> RequestId {
        self.id
    }

    pub(super) fn memory(&self) -> Region {
        self.memory
    }
}

#[inline]
fn index(id: RequestId) -> usize {
    id.0 as u32 as usize
}
