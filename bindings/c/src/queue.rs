//! Completion queues.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ringway::{AnyBuffer, CompletionQueue};

use crate::arguments::{output, required, timeout};
use crate::error::ringway_code::RINGWAY_ERROR_EMPTY;
use crate::error::{Failure, Result, guard, ringway_code};
use crate::flight::ending;
use crate::handles::{Kind, Object, issue, revoke, table};
use crate::request::{blank, ringway_request, ringway_status};
use crate::wait::end;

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
        *queue = issue(Object::Queue(Arc::default()))?;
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
        let queue = find(queue)?;
        let lent = table().lend(request)?;
        let lent = lent.erase();
        // Another thread may pop the request at once, and then waits here for its label.
        let mut labels = queue.labels();
        labels.insert(queue.requests.push(lent), Label { request, context });
        Ok(())
    })
}

/// Takes out a request that has ended, and returns how it ended. If none comes out, it gives
/// RINGWAY_ERROR_TIMEOUT once the time is up, or RINGWAY_ERROR_EMPTY at once if the queue holds none. A
/// timeout of 0 never waits.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_wait(
    queue: *mut ringway_queue,
    timeout_ns: i64,
    completion: Option<&mut MaybeUninit<ringway_completion>>,
) -> ringway_code {
    let Some(completion) = completion else { return guard(|| required("completion", None)) };
    let (mut request, mut context) = (null_mut(), null_mut());
    let mut status = MaybeUninit::uninit();
    let code = blank(Some(&mut status), |status| {
        let queue = find(queue)?;
        let timeout = timeout(timeout_ns);
        let popped = match timeout {
            None => queue.requests.wait(),
            Some(Duration::ZERO) => queue.requests.try_pop(),
            Some(timeout) => queue.requests.wait_timeout(timeout),
        };
        let Some((key, outcome)) = popped else {
            if timeout.is_some() && !queue.requests.is_empty() {
                return Err(Failure::timeout());
            }
            return Err(Failure::new(RINGWAY_ERROR_EMPTY, "the queue holds no request"));
        };
        let mut label = queue.labels().remove(&key).expect("each request has a label");
        (request, context) = (label.request, label.context);
        end(&mut label.request, ending(outcome), status)
    });
    // SAFETY: `blank` always fills the status.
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
        required("length", length)?.write(find(queue)?.requests.len());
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
        *descriptor = find(queue)?.requests.descriptor()?.as_raw_fd();
        Ok(())
    })
}

/// Releases a queue, and its requests as ringway_request_free() does. A wait that is under way keeps it until
/// it returns.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_queue_free(queue: *mut ringway_queue) -> ringway_code {
    guard(|| revoke(queue).map(drop))
}

impl Kind for ringway_queue {
    const NAME: &'static str = "queue";
    type Contents<'a> = &'a Arc<Queue>;

    fn open(object: &mut Object) -> Option<&Arc<Queue>> {
        if let Object::Queue(queue) = object { Some(queue) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    requests: CompletionQueue<AnyBuffer>,
    /// By the engine's key.
    labels: Mutex<HashMap<u64, Label>>,
}

/// What C knows a request by.
struct Label {
    request: *mut ringway_request,
    context: *mut c_void,
}

// SAFETY: neither pointer is ever dereferenced here.
unsafe impl Send for Label {}

impl Queue {
    fn labels(&self) -> MutexGuard<'_, HashMap<u64, Label>> {
        self.labels.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        for (_, label) in self.labels().drain() {
            let _pending = table().retire(label.request);
        }
    }
}

fn find(queue: *mut ringway_queue) -> Result<Arc<Queue>> {
    Ok(table().get(queue)?.clone())
}
