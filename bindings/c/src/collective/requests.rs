//! The collectives that give a request.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ringway::raw::{Collective, Operand, Pattern};

use super::elements::{RINGWAY_BYTE, operation, ringway_op, ringway_type};
use super::{Call, start, sum};
use crate::arguments::rank;
use crate::comm::ringway_comm;
use crate::error::ringway_code;
use crate::request::ringway_request;

/// Starts a ringway_barrier().
///
/// A collective advances with no further call, reductions included. Its arrays of counts are read only while
/// it is being started.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_ibarrier(
    comm: *mut ringway_comm,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    let describe = |call: &Call<'_>| Ok(call.in_place(Pattern::Barrier, Operand::empty(call.element)));
    // SAFETY: it names no memory.
    unsafe { start(comm, RINGWAY_BYTE, request, describe) }
}

/// Starts a ringway_broadcast().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_ibroadcast(
    comm: *mut ringway_comm,
    root: c_int,
    data: *mut c_void,
    count: usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let (root, data) = (rank("root", root)?, call.buffer("data", data, count)?);
            Ok(call.in_place(Pattern::Broadcast { root }, data))
        })
    }
}

/// Starts a ringway_gather().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_igather(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let root = rank("root", root)?;
            let total = if call.is(root) { call.for_all(count) } else { 0 };
            let (input, output) =
                (call.buffer("input", input, count)?, call.buffer("output", output, total)?);
            Ok(Collective::new(Pattern::Gather { root }, input, output))
        })
    }
}

/// Starts a ringway_gatherv().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_igatherv(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    count: usize,
    output: *mut c_void,
    counts: *const usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let root = rank("root", root)?;
            let counts = if call.is(root) { call.counts("counts", counts)? } else { &[] };
            let (input, output) =
                (call.buffer("input", input, count)?, call.buffer("output", output, sum(counts))?);
            Ok(Collective::new(Pattern::Gatherv { root, counts }, input, output))
        })
    }
}

/// Starts a ringway_scatter().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_iscatter(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let root = rank("root", root)?;
            let total = if call.is(root) { call.for_all(count) } else { 0 };
            let (input, output) =
                (call.buffer("input", input, total)?, call.buffer("output", output, count)?);
            Ok(Collective::new(Pattern::Scatter { root }, input, output))
        })
    }
}

/// Starts a ringway_scatterv().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_iscatterv(
    comm: *mut ringway_comm,
    root: c_int,
    input: *const c_void,
    counts: *const usize,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let root = rank("root", root)?;
            let counts = if call.is(root) { call.counts("counts", counts)? } else { &[] };
            let (input, output) =
                (call.buffer("input", input, sum(counts))?, call.buffer("output", output, count)?);
            Ok(Collective::new(Pattern::Scatterv { root, counts }, input, output))
        })
    }
}

/// Starts a ringway_allgather().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_iallgather(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let input = call.buffer("input", input, count)?;
            let output = call.buffer("output", output, call.for_all(count))?;
            Ok(Collective::new(Pattern::Allgather, input, output))
        })
    }
}

/// Starts a ringway_allgatherv().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_iallgatherv(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let counts = call.counts("counts", counts)?;
            let input = call.buffer("input", input, counts[call.comm.rank()])?;
            let output = call.buffer("output", output, sum(counts))?;
            Ok(Collective::new(Pattern::Allgatherv { counts }, input, output))
        })
    }
}

/// Starts a ringway_alltoall().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_ialltoall(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let total = call.for_all(count);
            let (input, output) =
                (call.buffer("input", input, total)?, call.buffer("output", output, total)?);
            Ok(Collective::new(Pattern::Alltoall, input, output))
        })
    }
}

/// Starts a ringway_alltoallv().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_ialltoallv(
    comm: *mut ringway_comm,
    input: *const c_void,
    input_counts: *const usize,
    output: *mut c_void,
    output_counts: *const usize,
    element: ringway_type,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let input_counts = call.counts("input_counts", input_counts)?;
            let output_counts = call.counts("output_counts", output_counts)?;
            let input = call.buffer("input", input, sum(input_counts))?;
            let output = call.buffer("output", output, sum(output_counts))?;
            Ok(Collective::new(Pattern::Alltoallv { input_counts, output_counts }, input, output))
        })
    }
}

/// Starts a ringway_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_ireduce(
    comm: *mut ringway_comm,
    root: c_int,
    data: *mut c_void,
    count: usize,
    element: ringway_type,
    op: ringway_op,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let (root, data, op) = (rank("root", root)?, call.buffer("data", data, count)?, operation(op)?);
            Ok(call.in_place(Pattern::Reduce { root, op }, data))
        })
    }
}

/// Starts a ringway_allreduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_iallreduce(
    comm: *mut ringway_comm,
    data: *mut c_void,
    count: usize,
    element: ringway_type,
    op: ringway_op,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let (data, op) = (call.buffer("data", data, count)?, operation(op)?);
            Ok(call.in_place(Pattern::Allreduce { op }, data))
        })
    }
}

/// Starts a ringway_reduce_scatter().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_ireduce_scatter(
    comm: *mut ringway_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: ringway_type,
    op: ringway_op,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_code {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        start(comm, element, request, |call| {
            let input = call.buffer("input", input, call.for_all(count))?;
            let (output, op) = (call.buffer("output", output, count)?, operation(op)?);
            Ok(Collective::new(Pattern::ReduceScatter { op }, input, output))
        })
    }
}
