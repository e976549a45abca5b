//! Communicators.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;

use ringway::Comm;

use crate::arguments::{output, required};
use crate::collective::take_turn;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::handles::{Kind, Object, issue, revoke, table};
use crate::job::Job;
use crate::memory::give_text;
use crate::request::{Landing, blocking, post, ringway_request};

/// A group of ranks, with a space of tags of its own.
pub struct ringway_comm;

/// This process's rank, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_rank(
    comm: *mut ringway_comm,
    rank: Option<&mut MaybeUninit<c_int>>,
) -> ringway_code {
    guard(|| {
        required("rank", rank)?.write(find(comm)?.rank() as c_int);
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
        required("size", size)?.write(find(comm)?.size() as c_int);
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
        let duplicate = output("duplicate", duplicate)?;
        *duplicate = issue(Object::Comm(find(comm)?.dup()?, None))?;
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
        let (request, landing) = (output("request", request), unsafe { Landing::new("part", part) });
        let comm = find(comm)?;
        let (request, landing) = take_turn(&comm, || Ok((request?, landing?)))?;
        post(comm.isplit(color, key).erase(), Some(landing), request)
    })
}

/// Releases a duplicate or a part. Its requests carry on. The world is released by ringway_close().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_comm_free(comm: *mut ringway_comm) -> ringway_code {
    guard(|| {
        if table().get(comm)?.1.is_some() {
            return Err(Failure::argument("the world is released by ringway_close"));
        }
        revoke(comm).map(drop)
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
        *json = give_text(find(comm)?.stats().to_json());
        Ok(())
    })
}

impl Kind for ringway_comm {
    const NAME: &'static str = "communicator";
    type Contents<'a> = (&'a Comm, Option<&'a Arc<Job>>);

    fn open(object: &mut Object) -> Option<Self::Contents<'_>> {
        if let Object::Comm(comm, job) = object { Some((comm, job.as_ref())) } else { None }
    }
}

#[inline]
pub(crate) fn find(comm: *mut ringway_comm) -> Result<Comm> {
    Ok(table().get(comm)?.0.clone())
}
