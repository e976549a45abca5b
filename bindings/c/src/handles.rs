//! The tables behind the handles of configs, communicators, messages and queues.
//!
//! A handle is a number, which has a pointer's type only so that C's compiler tells the kinds apart. It is never
//! dereferenced, so no value of it can do harm. From the highest bit down, it holds:
//!
//! | bits | field |
//! |---|---|
//! | 6 | zeroes, which tell it from a [request's handle](crate::request_handles) |
//! | 3 | its [`Kind`] |
//! | 31 | a serial number, which tells it from earlier handles of the same slot |
//! | 24 | the index of its slot |
//!
//! Looking a handle up takes no lock, and keeps its object alive even if another thread frees the handle meanwhile.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use arc_swap::{ArcSwapOption, Guard};
use ringway::Error;
use ringway::raw::{ForkGeneration, ForkSafeMutex, RequestId};

use crate::error::ringway_code::{RINGWAY_ERROR_HANDLE, RINGWAY_ERROR_SYSTEM};
use crate::error::{Failure, Result};
use crate::request_handles::Engines;

const INDEX_BITS: u32 = 24;
const KIND_SHIFT: u32 = RequestId::BITS - 3;

/// What a handle stands for. None is 0, so that an address is never taken for a handle.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Config = 1,
    Communicator,
    Message,
    Queue,
}

/// The objects of type `T` that C knows by a `*mut H`.
pub(crate) struct Table<H, T> {
    kind: Kind,
    slots: boxcar::Vec<ArcSwapOption<Entry<T>>>,
    /// Locked while a slot is filled or emptied. No object is dropped meanwhile.
    vacancies: LazyLock<ForkSafeMutex<Vacancies>>,
    handles: PhantomData<H>,
}

/// An object, and the handle that it was given.
struct Entry<T> {
    handle: usize,
    generation: ForkGeneration,
    object: T,
}

/// An object that has been looked up.
pub(crate) struct Found<T>(Guard<Option<Arc<Entry<T>>>>);

#[derive(Default)]
struct Vacancies {
    indices: Vec<usize>,
    last_serial: usize,
}

impl<H, T> Table<H, T> {
    pub(crate) const fn new(kind: Kind) -> Table<H, T> {
        let vacancies: LazyLock<_> = LazyLock::new(|| ForkSafeMutex::new(Vacancies::default()));
        Table { kind, slots: boxcar::Vec::new(), vacancies, handles: PhantomData }
    }

    /// Makes a handle for an object.
    pub(crate) fn insert(&self, object: T) -> Result<*mut H> {
        let mut vacancies = self.vacancies.lock();
        if vacancies.indices.is_empty() && self.slots.count() == 1 << INDEX_BITS {
            let message = format!("there can be at most {} {} handles", 1 << INDEX_BITS, self.kind.name());
            return Err(Failure::new(RINGWAY_ERROR_SYSTEM, message));
        }
        let index = vacancies.indices.pop().unwrap_or_else(|| self.slots.push(ArcSwapOption::empty()));
        vacancies.last_serial = (vacancies.last_serial + 1) % (1 << (KIND_SHIFT - INDEX_BITS));
        let handle = (self.kind as usize) << KIND_SHIFT | vacancies.last_serial << INDEX_BITS | index;
        self.slots[index].store(Some(Arc::new(Entry {
            handle,
            generation: ForkGeneration::current(),
            object,
        })));
        Ok(std::ptr::without_provenance_mut(handle))
    }

    #[inline]
    pub(crate) fn get(&self, handle: *mut H) -> Result<Found<T>> {
        let found = self.slots.get(index(handle.addr())).map(|slot| slot.load());
        let Some(found) = found else { return Err(invalid(Some(self.kind), handle.addr())) };
        match &*found {
            Some(entry) if entry.handle == handle.addr() => {
                // A config is plain data. The others have locks, which a thread of the parent may have held.
                if entry.generation.is_forked() && self.kind != Kind::Config {
                    return Err(Error::Forked.into());
                }
                Ok(Found(found))
            }
            _ => Err(invalid(Some(self.kind), handle.addr())),
        }
    }

    /// Makes a handle stale, and gives its object. Other threads may still be using that.
    pub(crate) fn remove(&self, handle: *mut H) -> Result<Found<T>> {
        let (found, index) = (self.get(handle)?, index(handle.addr()));
        let mut vacancies = self.vacancies.lock();
        let previous = self.slots[index].compare_and_swap(&*found.0, None);
        let is_ours = previous.as_ref().is_some_and(|entry| entry.handle == handle.addr());
        if is_ours {
            vacancies.indices.push(index);
        }
        drop(vacancies);
        // Otherwise another thread has removed it first.
        if is_ours { Ok(found) } else { Err(invalid(Some(self.kind), handle.addr())) }
    }
}

impl<T> Deref for Found<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.as_ref().expect("an empty slot is never found").object
    }
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Kind::Config => "config",
            Kind::Communicator => "communicator",
            Kind::Message => "message",
            Kind::Queue => "queue",
        }
    }
}

/// Says what is wrong with a handle that was not found. `wanted` is `None` for a request.
#[cold]
pub(crate) fn invalid(wanted: Option<Kind>, handle: usize) -> Failure {
    let kinds = [Kind::Config, Kind::Communicator, Kind::Message, Kind::Queue];
    let is_of_another_kind = match kinds.into_iter().find(|&kind| kind as usize == handle >> KIND_SHIFT) {
        Some(kind) => Some(kind) != wanted,
        None => wanted.is_some() && Engines::now().has_request(handle),
    };
    let fault = match handle {
        0 => "null",
        _ if is_of_another_kind => "of another kind",
        _ => "stale, or never was one",
    };
    let name = wanted.map_or("request", Kind::name);
    Failure::new(RINGWAY_ERROR_HANDLE, format_args!("the {name} handle is {fault}"))
}

fn index(handle: usize) -> usize {
    handle % (1 << INDEX_BITS)
}
