//! Completion queues.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use ringway::raw::{self, NotPopped, Requests};

use crate::arguments::{output, required, timeout};
use crate::error::ringway_code::RINGWAY_ERROR_EMPTY;
use crate::error::{Failure, guard, ringway_code};
use crate::handles::{Kind, Table};
use crate::request::{conclude, guard_with_status, ringway_request, ringway_status};
use crate::request_handles::unread;
use crate::wait::with_request;

static QUEUES: Table<ringway_queue, Queue> = Table::new(Kind::Queue);

/// Holds any number of requests, and gives them out as they end. A call costs the same however many it holds.
pub struct ringway_queue;

/// A request that has come out of a queue.
#[repr(C)]
pub struct ringway_completion {
    /// The handle that it had, which is now stale. It is null if no request came out.
    pub request: *mut ringway_request,
    /// What was pushed with it.
    pub context: *mut c_void,
    /// How it ended.
    pub status: ringway_status,
}

/// Makes an empty queue.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_new(queue: Option<&mut MaybeUninit<*mut ringway_queue>>) -> ringway_code {
    guard(|| {
        let queue = output("queue", queue)?;
        *queue = QUEUES.insert(Queue(raw::Queue::new()))?;
        Ok(())
    })
}

/// Gives a request to the queue, with any `context`. Until it comes out, its handle serves only to cancel it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_push(
    queue: *mut ringway_queue,
    request: *mut ringway_request,
    context: *mut c_void,
) -> ringway_code {
    guard(|| {
        let queue = QUEUES.get(queue)?;
        with_request(request, |requests, id| {
            requests.reserve(id)?;
            queue.0.push(requests, id, Pushed { request, context });
            Ok(())
        })
    })
}

/// Takes out a request that has ended, and returns how it ended. If none comes out, it gives
/// RINGWAY_ERROR_TIMEOUT once the time is up, or RINGWAY_ERROR_EMPTY at once if the queue holds none. A
/// timeout of 0 polls the connections once, and never waits.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_wait(
    queue: *mut ringway_queue,
    timeout_ns: i64,
    completion: Option<&mut MaybeUninit<ringway_completion>>,
) -> ringway_code {
    let Some(completion) = completion else { return guard(|| required("completion", None)) };
    let (mut request, mut context) = (null_mut(), null_mut());
    let mut status = MaybeUninit::uninit();
    let code = guard_with_status(Some(&mut status), |status| {
        let (_, mut pushed) =
            QUEUES.get(queue)?.0.pop(timeout(timeout_ns)).map_err(|reason| match reason {
                NotPopped::Empty => Failure::new(RINGWAY_ERROR_EMPTY, "the queue holds no request"),
                NotPopped::TimedOut => Failure::timeout(),
            })?;
        (request, context) = (pushed.request, pushed.context);
        conclude(&mut pushed.request, with_request(request, Requests::wait_reserved)?, status)
    });
    // SAFETY: `guard_with_status` always fills the status.
    completion.write(ringway_completion { request, context, status: unsafe { status.assume_init() } });
    code
}

/// The number of requests that the queue holds, ended or not.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_length(
    queue: *mut ringway_queue,
    length: Option<&mut MaybeUninit<usize>>,
) -> ringway_code {
    guard(|| {
        required("length", length)?.write(QUEUES.get(queue)?.0.len());
        Ok(())
    })
}

/// A descriptor for poll() or epoll, readable while a request is ready to come out. It belongs to the queue:
/// neither read it nor close it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_descriptor(
    queue: *mut ringway_queue,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> ringway_code {
    guard(|| {
        let descriptor = required("descriptor", descriptor)?.write(-1);
        *descriptor = QUEUES.get(queue)?.0.descriptor()?.as_raw_fd();
        Ok(())
    })
}

/// Releases a queue, and its requests as ringway_request_free() does. A wait that is under way keeps it until
/// it returns.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_free(queue: *mut ringway_queue) -> ringway_code {
    guard(|| QUEUES.remove(queue).map(drop))
}

/// Each request in it is reserved, so that no other call can take it.
struct Queue(raw::Queue<Pushed>);

struct Pushed {
    request: *mut ringway_request,
    context: *mut c_void,
}

// SAFETY: neither pointer is ever dereferenced here.
unsafe impl Send for Pushed {}

impl Drop for Queue {
    fn drop(&mut self) {
        for Pushed { request, .. } in self.0.drain() {
            // This fails only if another thread takes the request in between, which releases it too.
            let _ = with_request(request, |requests, id| {
                requests.release(id)?;
                requests.detach(id, unread(request), None)
            });
        }
    }
}
