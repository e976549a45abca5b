//! The table behind every handle. A handle is a place in it and a serial number, dressed as a pointer so that
//! C checks its type. It is never dereferenced, so no value of it can do harm.
//!
//! One lock guards the table, for a few instructions at a time. No engine call is made under it, and no
//! object is dropped, so it never waits for another lock and can be held across a `fork`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use ringway::{Comm, Config, Error, Message};
use slab::Slab;

use crate::error::ringway_code::{RINGWAY_ERROR_HANDLE, RINGWAY_ERROR_SYSTEM};
use crate::error::{Failure, Result};
use crate::job::Job;
use crate::queue::Queue;
use crate::request::Pending;

/// The rest is the serial number, which repeats after 2^36 handles.
const INDEX_BITS: u32 = 28;
const INDEX_MASK: usize = (1 << INDEX_BITS) - 1;

static TABLE: Mutex<Table> =
    Mutex::new(Table { slots: Slab::new(), issued: 0, forks: 0, allocations: BTreeMap::new() });

thread_local! {
    /// The lock, held across a fork by the thread that forks.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Table>>>> = const { Cell::new(None) };
}

pub(crate) struct Table {
    slots: Slab<Slot>,
    issued: usize,
    /// How many forks lie between the first process and this one.
    forks: u32,
    /// The owners of the memory that C has to free, by its address.
    pub(crate) allocations: BTreeMap<usize, Box<dyn Send>>,
}

struct Slot {
    handle: usize,
    forks: u32,
    object: Object,
}

pub(crate) enum Object {
    Config(Config),
    /// The world has the job too.
    Comm(Comm, Option<Arc<Job>>),
    Message(Box<Message>),
    Request(Pending),
    Queue(Arc<Queue>),
}

/// A type that handles point to, as far as C knows.
pub(crate) trait Kind {
    const NAME: &'static str;
    type Contents<'a>;
    fn open(object: &mut Object) -> Option<Self::Contents<'_>>;
}

#[inline]
pub(crate) fn table() -> MutexGuard<'static, Table> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the library is never unloaded, and the child's handler neither blocks nor allocates.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a handle for an object.
#[inline]
pub(crate) fn issue<K: Kind>(object: Object) -> Result<*mut K> {
    let mut table = table();
    let index = table.slots.vacant_key();
    if index >= INDEX_MASK {
        return Err(Failure::new(
            RINGWAY_ERROR_SYSTEM,
            format_args!("{index} handles are the most there can be"),
        ));
    }
    table.issued += 1;
    let (handle, forks) = (table.issued << INDEX_BITS | (index + 1), table.forks);
    table.slots.insert(Slot { handle, forks, object });
    Ok(std::ptr::without_provenance_mut(handle))
}

/// Makes a handle stale, and gives its object.
pub(crate) fn revoke<K: Kind>(handle: *mut K) -> Result<Object> {
    table().remove(handle)
}

impl Table {
    #[inline]
    pub(crate) fn get<K: Kind>(&mut self, handle: *mut K) -> Result<K::Contents<'_>> {
        let invalid =
            |how| Failure::new(RINGWAY_ERROR_HANDLE, format_args!("the {} handle is {how}", K::NAME));
        let slot = self.slots.get_mut(index(handle)).filter(|slot| slot.handle == handle.addr());
        let Some(slot) = slot else {
            return Err(invalid(if handle.is_null() { "null" } else { "stale, or never was one" }));
        };
        // Settings are plain data. All else has locks, which threads that the child lacks may hold.
        if slot.forks != self.forks && !matches!(slot.object, Object::Config(_)) {
            return Err(Error::Forked.into());
        }
        K::open(&mut slot.object).ok_or_else(|| invalid("of another kind"))
    }

    /// The object must not be dropped while the table is locked.
    #[inline]
    pub(crate) fn remove<K: Kind>(&mut self, handle: *mut K) -> Result<Object> {
        self.get(handle)?;
        Ok(self.slots.remove(index(handle)).object)
    }
}

fn index<K>(handle: *mut K) -> usize {
    (handle.addr() & INDEX_MASK).wrapping_sub(1)
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(TABLE.lock().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    if let Some(mut table) = HELD.take().map(ManuallyDrop::into_inner) {
        table.forks += 1;
    }
}
