//! The table in which every request is made and ended, and the rule that makes buffers safe: a request is done only
//! when it has an outcome and no [`Pin`], and its memory is touched only under the lock or through a pin.

mod array;
mod copy;
mod slot;
mod terms;
mod undelivered;

use std::collections::VecDeque;

use ringway_protocol::{Arrival, Failure, Rank, RequestId};
use ringway_transport::Region;

pub use self::array::Array;
pub(crate) use self::copy::{CopySource, LocalCopy};
pub(crate) use self::slot::{DiscardHook, Extras, Owner, Product, Reservation, Role, Slot};
pub use self::terms::{Attachment, IdError, Unread};
pub(crate) use self::undelivered::Undelivered;
use crate::Error;

/// An id has a slot's index in its low half, and a serial number in its high half. Each uses only so many bits.
pub(crate) const INDEX_BITS: u32 = 28;
pub(crate) const SERIAL_BITS: u32 = 30;

/// The application may have this many requests. The other half of the indices is left for the steps of collectives.
const MAX_REQUESTS: usize = 1 << (INDEX_BITS - 1);

#[derive(Default)]
pub(crate) struct Requests {
    /// A slot is filled and emptied in place: a slab would copy the whole of it in and out for each message.
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    serial: u64,
    posted_count: u64,
    done_count: u64,
    /// Requests with an outcome and no pin, whose owners have yet to hear of it.
    finished: VecDeque<u32>,
}

/// Keeps a request from being done, and so keeps its memory valid. It must be given back to the table.
#[must_use]
pub(crate) struct Pin {
    id: RequestId,
    memory: Region,
}

/// One request that has no outcome yet, found once for several steps.
pub(crate) struct Entry<'a> {
    slot: &'a mut Slot,
    done_count: &'a mut u64,
    finished: &'a mut VecDeque<u32>,
}

impl Requests {
    #[inline]
    pub(crate) fn check_room(&self) -> Result<(), Error> {
        #[cold]
        fn refusal() -> Error {
            Error::InvalidArgument(format!(
                "{MAX_REQUESTS} requests are the most that an engine can hold at once"
            ))
        }
        if self.slots.len() < MAX_REQUESTS || self.slots.len() - self.vacant.len() < MAX_REQUESTS {
            Ok(())
        } else {
            Err(refusal())
        }
    }

    /// Makes a request. `peer` is the rank at its other end, if that is known.
    #[inline(always)]
    pub(crate) fn insert(
        &mut self,
        owner: Owner,
        role: Role,
        peer: Option<Rank>,
        memory: Region,
    ) -> &mut Slot {
        self.posted_count += 1;
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        // It is never 0, so that no id's bits are, and never all ones, which is the id that is always stale.
        self.serial = if self.serial == (1 << SERIAL_BITS) - 2 { 1 } else { self.serial + 1 };
        let slot = &mut self.slots[index as usize];
        slot.occupy(RequestId(self.serial << 32 | u64::from(index)), owner, role, peer, memory);
        slot
    }

    /// Checks an id that the application has given.
    #[inline(always)]
    pub(crate) fn check(&self, id: RequestId) -> Result<(), IdError> {
        let slot = self.slots.get(index(id));
        slot.filter(|slot| slot.is(id) && slot.group().is_some()).map(drop).ok_or(IdError::Stale)
    }

    #[inline(always)]
    pub(crate) fn check_unreserved(&self, id: RequestId) -> Result<(), IdError> {
        self.check(id)?;
        if self.slots[index(id)].reservation() == Reservation::None { Ok(()) } else { Err(IdError::Reserved) }
    }

    #[inline(always)]
    pub(crate) fn slot(&mut self, id: RequestId) -> &mut Slot {
        self.slots.get_mut(index(id)).filter(|slot| slot.is(id)).expect("the request is in the table")
    }

    #[inline(always)]
    pub(crate) fn entry(&mut self, id: RequestId) -> Entry<'_> {
        let slot = self.slots.get_mut(index(id)).filter(|slot| slot.id() == id && !slot.has_outcome());
        Entry {
            slot: slot.expect("the request is pending"),
            done_count: &mut self.done_count,
            finished: &mut self.finished,
        }
    }

    pub(crate) fn get(&self, id: RequestId) -> Option<&Slot> {
        self.slots.get(index(id)).filter(|slot| slot.is(id))
    }

    /// Every request, in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| !slot.is_vacant()).take(self.slots.len() - self.vacant.len())
    }

    /// Whether any request's memory is in use with the lock free. It looks at them all.
    pub(crate) fn has_pins(&self) -> bool {
        self.iter().any(Slot::is_pinned)
    }

    /// The most requests that it has held at once.
    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// How many are not done.
    #[inline]
    pub(crate) fn pending_count(&self) -> u64 {
        self.posted_count - self.done_count
    }

    /// Whether any has yet to get its outcome, or to lose a pin.
    #[inline]
    pub(crate) fn has_running(&self) -> bool {
        self.pending_count() > self.finished.len() as u64
    }

    #[inline(always)]
    pub(crate) fn pin(&mut self, id: RequestId) -> Pin {
        Pin { id, memory: self.slot(id).pin() }
    }

    /// Pins a receive that has matched this message.
    #[inline(always)]
    pub(crate) fn pin_matched(&mut self, id: RequestId, message: Arrival) -> Pin {
        let slot = self.slot(id);
        slot.set_message(message);
        Pin { id, memory: slot.pin() }
    }

    #[inline]
    pub(crate) fn unpin(&mut self, pin: Pin) {
        self.change(pin.id, Slot::unpin);
    }

    /// A request has succeeded, with the message that its slot has.
    #[inline(always)]
    pub(crate) fn succeed(&mut self, id: RequestId) {
        self.change(id, Slot::conclude);
    }

    /// Gives a pin back, and lets its request succeed.
    #[inline(always)]
    pub(crate) fn succeed_pinned(&mut self, pin: Pin) {
        self.change(pin.id, |slot| {
            slot.conclude();
            slot.unpin();
        });
    }

    #[inline(never)]
    pub(crate) fn fail(&mut self, id: RequestId, failure: Failure) {
        self.slot(id).extras().set_failure(failure);
        self.change(id, Slot::conclude);
    }

    pub(crate) fn fail_pinned(&mut self, pin: Pin, failure: Failure) {
        self.fail(pin.id, failure);
        self.unpin(pin);
    }

    #[inline]
    pub(crate) fn conclude(&mut self, id: RequestId, outcome: Result<Arrival, Failure>) {
        match outcome {
            Ok(message) => {
                self.slot(id).set_message(message);
                self.succeed(id);
            }
            Err(failure) => self.fail(id, failure),
        }
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Makes the next request done that has an outcome and no pin. The caller tells its owner.
    #[inline(always)]
    pub(crate) fn poll_finished(&mut self) -> Option<&mut Slot> {
        let slot = &mut self.slots[self.finished.pop_front()? as usize];
        self.done_count += 1;
        slot.mark_done(self.done_count);
        Some(slot)
    }

    /// Takes a request that is done out of the table. Its slot can be read until the next request is made.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: RequestId) -> (&Slot, Option<Box<Extras>>) {
        self.vacant.push(index(id) as u32);
        let slot = self
            .slots
            .get_mut(index(id))
            .filter(|slot| slot.id() == id)
            .expect("the request is in the table");
        let extras = slot.vacate();
        (slot, extras)
    }

    /// Makes a request done and takes it out, if it is the last to have finished and has neither extras nor chunks.
    #[inline(always)]
    pub(crate) fn remove_if_just_succeeded(&mut self, id: RequestId) -> Option<&Slot> {
        let slot = &mut self.slots[index(id)];
        let is_last = self.finished.back() == Some(&(index(id) as u32));
        if !is_last || slot.existing_extras().is_some() || slot.chunked_peer().is_some() {
            return None;
        }
        self.finished.pop_back();
        self.done_count += 1;
        slot.mark_done(self.done_count);
        Some(self.remove(id).0)
    }

    #[inline(always)]
    fn change(&mut self, id: RequestId, change: impl FnOnce(&mut Slot)) {
        let slot = self.slot(id);
        change(slot);
        if slot.is_finished() {
            self.finished.push_back(index(id) as u32);
        }
    }

    /// Adds a vacant slot, and returns its index.
    #[cold]
    fn grow(&mut self) -> u32 {
        assert!(self.slots.len() < 1 << INDEX_BITS, "collectives post fewer than {MAX_REQUESTS} requests");
        self.slots.push(Slot::vacant());
        self.slots.len() as u32 - 1
    }
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub(crate) fn slot(&mut self) -> &mut Slot {
        self.slot
    }

    #[inline(always)]
    pub(crate) fn pin(self) -> Pin {
        Pin { id: self.slot.id(), memory: self.slot.pin() }
    }

    /// Lets it succeed. If it is next in order and there is no more to do for it than to count it and wake its waiters, it
    /// is done at once, and given back for that.
    #[inline(always)]
    pub(crate) fn succeed(self) -> Option<&'a mut Slot> {
        if self.slot.is_plain() && self.finished.is_empty() {
            *self.done_count += 1;
            self.slot.mark_done(*self.done_count);
            return Some(self.slot);
        }
        self.slot.conclude();
        if self.slot.is_finished() {
            self.finished.push_back(index(self.slot.id()) as u32);
        }
        None
    }
}

impl Pin {
    #[inline]
    pub(crate) fn id(&self) -> RequestId {
        self.id
    }

    #[inline]
    pub(crate) fn memory(&self) -> Region {
        self.memory
    }
}

#[inline]
fn index(id: RequestId) -> usize {
    id.0 as u32 as usize
}
