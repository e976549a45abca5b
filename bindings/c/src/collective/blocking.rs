//! The collectives that wait.

use std::ffi::{c_int, c_void};

use super::elements::{ringway_op, ringway_type};
use super::requests::*;
use crate::comm::ringway_comm;
use crate::error::ringway_code;
use crate::request::blocking;

/// Returns once every rank has called it.
///
/// Every rank of a communicator makes the same collectives in the same order, in either form. One whose
/// arguments are refused counts in that order too, and fails on the ranks that depend on it. Counts are in
/// elements. Blocks lie in rank order with no gaps, and an input must not overlap its output.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_barrier(comm: *mut ringway_comm) -> ringway_code {
    blocking(None, |request| ringway_ibarrier(comm, request))
}

/// Copies the root's `count` elements to every rank. The root's are only read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_broadcast(
    comm: *mut ringway_comm,
    root: c_int,
    data: *mut c_void,
    count: usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_ibroadcast(comm, root, data, count, element, request) })
}

/// Puts every rank's `count` elements in the root's `output`, in rank order. Other ranks' `output` is not
/// used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_gather(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_igather(comm, root, input, output, count, element, request) })
}

/// Like ringway_gather(), with `counts[i]` elements from rank i. Only the root reads `counts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_gatherv(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    count: usize,
    output: *mut c_void,
    counts: *const usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe {
        ringway_igatherv(comm, root, input, count, output, counts, element, request)
    })
}

/// Gives each rank its `count` elements of the root's `input`. Other ranks' `input` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_scatter(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_iscatter(comm, root, input, output, count, element, request) })
}

/// Like ringway_scatter(), with `counts[i]` elements for rank i. Only the root reads `counts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_scatterv(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    counts: *const usize,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe {
        ringway_iscatterv(comm, root, input, counts, output, count, element, request)
    })
}

/// Puts every rank's `count` elements in every rank's `output`, in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_allgather(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_iallgather(comm, input, output, count, element, request) })
}

/// Like ringway_allgather(), with `counts[i]` elements from rank i.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_allgatherv(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_iallgatherv(comm, input, output, counts, element, request) })
}

/// Block j of rank i's `input` becomes block i of rank j's `output`. A block has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_alltoall(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_ialltoall(comm, input, output, count, element, request) })
}

/// Like ringway_alltoall(), with a count for each block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_alltoallv(
    comm: *mut ringway_comm,
    input: *const c_void,
    input_counts: *const usize,
    output: *mut c_void,
    output_counts: *const usize,
    element: ringway_type,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe {
        ringway_ialltoallv(comm, input, input_counts, output, output_counts, element, request)
    })
}

/// Combines all ranks' `data` into the root's. Other ranks' is only read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_reduce(
    comm: *mut ringway_comm,
    root: c_int,
    data: *mut c_void,
    count: usize,
    element: ringway_type,
    op: ringway_op,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_ireduce(comm, root, data, count, element, op, request) })
}

/// Combines all ranks' `data` into every rank's. A float result has the same bits on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_allreduce(
    comm: *mut ringway_comm,
    data: *mut c_void,
    count: usize,
    element: ringway_type,
    op: ringway_op,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe { ringway_iallreduce(comm, data, count, element, op, request) })
}

/// Combines all ranks' `input`, and gives each rank its block of `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_reduce_scatter(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    op: ringway_op,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    blocking(None, |request| unsafe {
        ringway_ireduce_scatter(comm, input, output, count, element, op, request)
    })
}
