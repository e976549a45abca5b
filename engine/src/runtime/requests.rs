//! The table of requests, and the rule that makes buffers safe: a request is done only when it has an outcome
//! and no [`Pin`], and its memory is touched only under the lock or through a pin.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::task::Waker;

use ringway_protocol::collective::CallId;
use ringway_protocol::{Arrival, ClaimId, Class, Envelope, Failure, Rank, RequestId, Ticket};
use ringway_transport::Region;
use slab::Slab;
use smallvec::SmallVec;

use super::Chore;
use super::meter::{Meter, Note};

/// How many undelivered messages `close` lists. It counts them all.
const MAX_LISTED_UNDELIVERED: usize = 100;

pub(super) type Chores = SmallVec<[Chore; 4]>;

#[derive(Default)]
pub(crate) struct Requests {
    slots: Slab<Slot>,
    posted_count: u32,
    done_count: u64,
    /// Requests whose payload is on bulk lanes.
    streaming_count: usize,
    undelivered: Undelivered,
    pub(super) meter: Meter,
    /// Messages whose matched probes were dropped.
    pub(super) unwanted: Vec<ClaimId>,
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
    pins: u32,
    streaming: bool,
    outcome: Option<Result<Arrival, Failure>>,
    /// Its place in the order of completion, once it is done.
    done_number: Option<u64>,
    watcher: Watcher,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// A send to this rank.
    Send(Rank, Arrival),
    Receive,
    /// A receive that allocates an array of this element to fit.
    ReceiveToFit(Layout),
    /// A whole collective. Its messages are requests of their own.
    Collective,
}

/// What a request yields besides its outcome.
#[derive(Default)]
pub(crate) enum Gain {
    #[default]
    Nothing,
    Claim(ClaimId),
    Array(Array),
}

/// Zeroed memory from the global allocator.
pub(crate) struct Array {
    memory: Region,
    layout: Layout,
}

enum Watcher {
    Nobody,
    Waker(Waker),
    /// The handle was dropped, and left the buffer here.
    Orphan(Box<dyn Send>),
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
    pub(crate) outcome: Result<Arrival, Failure>,
    pub(crate) gain: Gain,
    /// The length of its buffer.
    pub(crate) capacity_bytes: usize,
}

/// Failed sends whose outcome nobody took.
#[derive(Default)]
pub(crate) struct Undelivered {
    pub(crate) count: u64,
    pub(crate) listed: Vec<(Rank, Envelope, Failure)>,
}

impl Requests {
    #[inline]
    pub(super) fn insert(&mut self, role: Role, memory: Region) -> RequestId {
        self.posted_count = self.posted_count.wrapping_add(1);
        let index = u32::try_from(self.slots.vacant_key()).expect("fewer than 2^32 requests");
        let id = RequestId(u64::from(self.posted_count) << 32 | u64::from(index));
        self.slots.insert(Slot {
            id,
            role,
            note: Note::default(),
            memory,
            ticket: Ticket::default(),
            gain: Gain::Nothing,
            pins: 0,
            streaming: false,
            outcome: None,
            done_number: None,
            watcher: Watcher::Nobody,
        });
        id
    }

    pub(crate) fn contains(&self, id: RequestId) -> bool {
        self.slots.get(index(id)).is_some_and(|slot| slot.id == id)
    }

    /// No fewer than the most requests that it has held at once.
    pub(super) fn capacity(&self) -> usize {
        self.slots.capacity()
    }

    /// The requests that are not done, in no particular order.
    pub(super) fn pending(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().take(self.slots.len()).map(|(_, slot)| slot).filter(|slot| !slot.is_done())
    }

    #[inline]
    pub(super) fn slot(&mut self, id: RequestId) -> &mut Slot {
        self.slots.get_mut(index(id)).filter(|slot| slot.id == id).expect("the request is in the table")
    }

    #[inline]
    pub(super) fn pin(&mut self, id: RequestId) -> Pin {
        let slot = self.slot(id);
        assert!(slot.done_number.is_none(), "a request that is done has no memory");
        slot.pins += 1;
        Pin { id, memory: slot.memory }
    }

    #[inline]
    pub(super) fn unpin(&mut self, pin: Pin, chores: &mut Chores) {
        self.slot(pin.id).pins -= 1;
        self.publish_if_done(pin.id, chores);
    }

    #[inline]
    pub(super) fn conclude(&mut self, id: RequestId, outcome: Result<Arrival, Failure>, chores: &mut Chores) {
        assert!(self.slot(id).outcome.replace(outcome).is_none(), "a request ends once");
        self.publish_if_done(id, chores);
    }

    #[inline]
    pub(super) fn conclude_send(&mut self, id: RequestId, outcome: Result<(), Failure>, chores: &mut Chores) {
        let Role::Send(_, sent) = self.slot(id).role else { unreachable!("only sends are sent") };
        self.conclude(id, outcome.map(|()| sent), chores);
    }

    pub(super) fn mark_streaming(&mut self, id: RequestId) {
        if !std::mem::replace(&mut self.slot(id).streaming, true) {
            self.streaming_count += 1;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn is_at_most_one(&self) -> bool {
        self.slots.len() <= 1
    }

    pub(super) fn any_streaming(&self) -> bool {
        self.streaming_count > 0
    }

    /// The request's place in the order of completion. If it has none yet, `waker` is woken when it does.
    #[inline]
    pub(super) fn watch(&mut self, id: RequestId, waker: Option<Waker>, chores: &mut Chores) -> Option<u64> {
        let slot = self.slot(id);
        let unused = match waker {
            Some(waker) if slot.done_number.is_none() => {
                std::mem::replace(&mut slot.watcher, Watcher::Waker(waker))
            }
            Some(waker) => Watcher::Waker(waker),
            None => Watcher::Nobody,
        };
        // Even dropping a waker may run the application's code.
        if let Watcher::Waker(waker) = unused {
            chores.push(Chore::Forget(waker));
        }
        slot.done_number
    }

    /// Makes a request that was just submitted a step of a collective.
    pub(super) fn report_to_collective(&mut self, id: RequestId, call: CallId) {
        self.slot(id).watcher = Watcher::Collective(call);
    }

    /// The outcome of a request that is done, and the length of its buffer.
    pub(crate) fn peek(&mut self, id: RequestId) -> (Result<Arrival, Failure>, usize) {
        let slot = self.slot(id);
        (slot.outcome.clone().expect("a request that is done has an outcome"), slot.memory.len())
    }

    /// Takes a request out of the table if it is done.
    #[inline]
    pub(super) fn take(&mut self, id: RequestId) -> Option<Ended> {
        self.slot(id).done_number?;
        let Slot { outcome, gain, memory, .. } = self.slots.remove(index(id));
        Some(Ended {
            outcome: outcome.expect("a request that is done has an outcome"),
            gain,
            capacity_bytes: memory.len(),
        })
    }

    /// Keeps the buffer of a request whose handle is gone, until the request is done.
    pub(super) fn abandon(&mut self, id: RequestId, buffer: Box<dyn Send>, chores: &mut Chores) {
        let slot = self.slot(id);
        if let Watcher::Waker(waker) = std::mem::replace(&mut slot.watcher, Watcher::Orphan(buffer)) {
            chores.push(Chore::Forget(waker));
        }
        if slot.done_number.is_some() {
            self.bury(id, chores);
        }
    }

    /// The failed sends whose handles were dropped, or have not been waited for.
    pub(crate) fn take_undelivered(&mut self) -> Undelivered {
        let mut undelivered = std::mem::take(&mut self.undelivered);
        self.slots.iter().for_each(|(_, slot)| undelivered.note(slot));
        undelivered
    }

    fn publish_if_done(&mut self, id: RequestId, chores: &mut Chores) {
        let slot = &mut self.slots[index(id)];
        if slot.pins > 0 || slot.outcome.is_none() {
            return;
        }
        self.done_count += 1;
        self.streaming_count -= usize::from(slot.streaming);
        slot.done_number = Some(self.done_count);
        slot.outcome.iter().for_each(|outcome| self.meter.done(id, &slot.role, slot.note, outcome));
        if matches!(slot.watcher, Watcher::Orphan(_)) {
            self.bury(id, chores);
        } else if let Watcher::Collective(call) = slot.watcher {
            self.done_for_collectives.push_back((call, id));
        } else if let Watcher::Waker(waker) = std::mem::replace(&mut slot.watcher, Watcher::Nobody) {
            chores.push(Chore::Wake(waker));
        }
    }

    fn bury(&mut self, id: RequestId, chores: &mut Chores) {
        let slot = self.slots.remove(index(id));
        self.undelivered.note(&slot);
        match slot.gain {
            Gain::Nothing => {}
            Gain::Claim(claim) => self.unwanted.push(claim),
            Gain::Array(array) => chores.push(Chore::Drop(Box::new(array))),
        }
        if let Watcher::Orphan(buffer) = slot.watcher {
            chores.push(Chore::Drop(buffer));
        }
    }
}

impl Slot {
    pub(super) fn is_done(&self) -> bool {
        self.done_number.is_some()
    }
}

impl Undelivered {
    fn note(&mut self, slot: &Slot) {
        let (Role::Send(dest, sent), Some(Err(failure))) = (slot.role, &slot.outcome) else { return };
        if *failure != Failure::Cancelled && sent.envelope.context.class() == Class::User {
            self.count += 1;
            if self.listed.len() < MAX_LISTED_UNDELIVERED {
                self.listed.push((dest, sent.envelope, failure.clone()));
            }
        }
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

impl Array {
    /// The fewest elements that hold `len_bytes`, unless the allocator refuses.
    pub(super) fn zeroed(element: Layout, len_bytes: u64) -> Option<Array> {
        let size = usize::try_from(len_bytes).ok()?.checked_next_multiple_of(element.size())?;
        let layout = Layout::from_size_align(size, element.align()).ok()?;
        if size == 0 {
            return Some(Array { memory: Region::EMPTY, layout });
        }
        // SAFETY: the size is not zero.
        let address = unsafe { std::alloc::alloc_zeroed(layout) };
        (!address.is_null()).then(|| Array { memory: Region::new(address, size), layout })
    }

    pub(super) fn memory(&self) -> Region {
        self.memory
    }

    pub(crate) fn into_vec<T: bytemuck::Pod>(mut self) -> Vec<T> {
        let memory = std::mem::replace(&mut self.memory, Region::EMPTY);
        if memory.is_empty() {
            return Vec::new();
        }
        let len = memory.len() / size_of::<T>();
        assert_eq!(Layout::array::<T>(len), Ok(self.layout), "the array was made for this element");
        // SAFETY: the global allocator gave this memory for that very layout, and any bytes are a `T`.
        unsafe { Vec::from_raw_parts(memory.address().cast(), len, len) }
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        if !self.memory.is_empty() {
            // SAFETY: it was allocated with this layout, and `into_vec` has not taken it.
            unsafe { std::alloc::dealloc(self.memory.address(), self.layout) };
        }
    }
}

fn index(id: RequestId) -> usize {
    id.0 as u32 as usize
}
