//! Communicators.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ringway::{Engine, raw};

use crate::arguments::{self, const_array, output, required};
use crate::error::{Failure, Result, guard, ringway_code};
use crate::handles::{Kind, Table};
use crate::memory::give_text;
use crate::request::{Destination, blocking, ringway_request};
use crate::request_handles::Issuer;

pub(crate) static COMMS: Table<ringway_comm, Communicator> = Table::new(Kind::Communicator);

/// A group of ranks, with a space of tags of its own.
pub struct ringway_comm;

/// This process's rank, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_rank(
    comm: *mut ringway_comm,
    rank: Option<&mut MaybeUninit<c_int>>,
) -> ringway_code {
    guard(|| {
        required("rank", rank)?.write(COMMS.get(comm)?.raw.rank() as c_int);
        Ok(())
    })
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_size(
    comm: *mut ringway_comm,
    size: Option<&mut MaybeUninit<c_int>>,
) -> ringway_code {
    guard(|| {
        required("size", size)?.write(COMMS.get(comm)?.raw.size() as c_int);
        Ok(())
    })
}

/// The same ranks, with messages and collectives that never meet the original's. It does not wait: every
/// rank's first duplicate of a communicator is one communicator, every rank's second is another, and so on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_comm_dup(
    comm: *mut ringway_comm,
    duplicate: Option<&mut MaybeUninit<*mut ringway_comm>>,
) -> ringway_code {
    guard(|| {
        let (duplicate, comm) = (output("duplicate", duplicate)?, COMMS.get(comm)?);
        *duplicate = COMMS.insert(Communicator::derived(comm.raw.dup()?, &comm.issuer))?;
        Ok(())
    })
}

/// A communicator of `count` ranks of `comm`, in which `ranks[i]` has rank i. Only those ranks call this, each
/// with the same list, which names no rank twice.
///
/// It sends nothing and does not wait, so the survivors of a lost rank can use it to go on with collectives.
/// Every member's first call with a list gives one communicator, every member's second another, and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_comm_subgroup(
    comm: *mut ringway_comm,
    count: usize,
    ranks: *const c_int,
    subgroup: Option<&mut MaybeUninit<*mut ringway_comm>>,
) -> ringway_code {
    guard(|| {
        let (subgroup, comm) = (output("subgroup", subgroup)?, COMMS.get(comm)?);
        // SAFETY: the caller vouches for the array.
        let ranks = unsafe { const_array("ranks", ranks, count)? };
        let ranks = ranks.iter().map(|&rank| arguments::rank("rank", rank)).collect::<Result<Vec<_>>>()?;
        *subgroup = COMMS.insert(Communicator::derived(comm.raw.subgroup(&ranks, 0)?, &comm.issuer))?;
        Ok(())
    })
}

/// A communicator of the ranks that give the same `color`, in the order of their keys and then of their
/// ranks. It is a collective.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_comm_split(
    comm: *mut ringway_comm,
    color: u64,
    key: i64,
    part: Option<&mut MaybeUninit<*mut ringway_comm>>,
) -> ringway_code {
    let part = part.map_or(std::ptr::null_mut(), |part| part.as_mut_ptr());
    // SAFETY: `part` outlives the wait.
    blocking(None, |request| unsafe { ringway_comm_isplit(comm, color, key, part, request) })
}

/// Starts a ringway_comm_split(). The call that ends the request writes `*part`, which must live until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_comm_isplit(
    comm: *mut ringway_comm,
    color: u64,
    key: i64,
    part: *mut *mut ringway_comm,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (request, part) = (output("request", request), unsafe { Destination::new("part", part) });
        let comm = COMMS.get(comm)?;
        let checked = request.and_then(|request| Ok((request, part?)));
        let (request, part) = checked.inspect_err(|_| comm.raw.refuse_collective())?;
        // SAFETY: a split uses none of C's memory.
        *request = part.attach(&comm, unsafe { comm.raw.isplit(color, key)? })?;
        Ok(())
    })
}

/// Releases any communicator but the world, which ringway_close() releases. Its requests carry on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_comm_free(comm: *mut ringway_comm) -> ringway_code {
    guard(|| {
        if COMMS.get(comm)?.engine.is_some() {
            return Err(Failure::argument("the world is released by ringway_close"));
        }
        COMMS.remove(comm).map(drop)
    })
}

/// What this rank has done so far, on all communicators, as JSON. Release the text with ringway_free().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_stats_json(
    comm: *mut ringway_comm,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> ringway_code {
    guard(|| {
        let json = output("json", json)?;
        *json = give_text(ringway::Comm::from(COMMS.get(comm)?.raw.clone()).stats().to_json());
        Ok(())
    })
}

/// What a communicator's handle stands for.
pub(crate) struct Communicator {
    pub(crate) raw: raw::Comm,
    pub(crate) issuer: Arc<Issuer>,
    /// Only the world has this. Closing takes the engine out of it.
    engine: Option<Mutex<Option<Engine>>>,
}

impl Communicator {
    pub(crate) fn world(engine: Engine) -> Communicator {
        let raw = engine.world().as_raw().clone();
        Communicator { issuer: Issuer::new(raw.requests()), raw, engine: Some(Mutex::new(Some(engine))) }
    }

    pub(crate) fn derived(raw: raw::Comm, issuer: &Arc<Issuer>) -> Communicator {
        Communicator { raw, issuer: issuer.clone(), engine: None }
    }

    /// The world's engine. For any other communicator, this is an error.
    pub(crate) fn engine(&self) -> Result<MutexGuard<'_, Option<Engine>>> {
        let Some(engine) = &self.engine else {
            return Err(Failure::argument("this call takes the world, not a duplicate or a part of it"));
        };
        Ok(engine.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
