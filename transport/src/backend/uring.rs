//! The io_uring backend. One thread makes it, submits to it and sleeps in it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, Probe, cqueue, opcode, squeue};

use super::registered::Registered;
use super::{Backend, Completion, Event, Operation, Token};
use crate::{Pool, Region, Unshared, sys};

/// Small, because a ring's memory counts against the locked-memory limit. Submissions beyond it queue.
const ENTRIES: u32 = 64;

const CANCEL: Token = Token { owner: u32::MAX, detail: 0 };

// Flags that the io-uring crate does not name.
const POLL_FIRST: u16 = 1;
const REPORT_USAGE: u16 = 8;
const USAGE_COPIED: u32 = 1 << 31;

/// The optional features of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RingFeatures {
    /// Completions are processed only when the thread asks for them (Linux 6.1).
    pub deferred_task_work: bool,
    /// The zero-copy send, with its report of whether it copied (6.2).
    pub zero_copy_send: bool,
    /// Buffers can be registered one at a time (5.19).
    pub registered_buffers: bool,
    /// Sleeping in the ring does not count as waiting for I/O (6.15).
    pub no_iowait: bool,
}

impl RingFeatures {
    /// Every feature.
    pub const ALL: RingFeatures = RingFeatures {
        deferred_task_work: true,
        zero_copy_send: true,
        registered_buffers: true,
        no_iowait: true,
    };
    /// The oldest ring that is used at all (5.11).
    pub const NONE: RingFeatures = RingFeatures {
        deferred_task_work: false,
        zero_copy_send: false,
        registered_buffers: false,
        no_iowait: false,
    };
}

/// The io_uring backend.
pub struct Uring {
    ring: Unshared<IoUring>,
    features: RingFeatures,
    /// Entries that did not fit in the submission queue.
    overflow: VecDeque<squeue::Entry>,
    /// Headers of unfinished receives, by token. The kernel writes to one when its receive ends, so it must
    /// stay in place until the completion. Boxed, since entries point at them.
    headers: HashMap<u64, Box<MessageHeader>>,
    registered: Registered,
    /// Requests die with the thread that submitted them, so the ring stays on its thread.
    _pinned: PhantomData<*const ()>,
}

struct MessageHeader {
    header: libc::msghdr,
    regions: [Region; 2],
}

impl Uring {
    /// A ring for the calling thread, with those of the `allowed` features that the kernel has.
    pub fn new(allowed: RingFeatures, pool: Pool) -> io::Result<Uring> {
        let build = |deferred: bool| {
            let mut builder = IoUring::builder();
            if deferred {
                builder.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag();
            }
            Unshared::open(|| builder.dontfork().build(ENTRIES))
        };
        let ring = match build(allowed.deferred_task_work) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => build(false),
            result => result,
        }?;
        let params = ring.params();
        if !(params.is_feature_ext_arg() && params.is_feature_nodrop() && params.is_feature_submit_stable()) {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "this kernel's io_uring is older than 5.11",
            ));
        }
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        let features = RingFeatures {
            deferred_task_work: params.is_setup_single_issuer(),
            zero_copy_send: allowed.zero_copy_send && probe.is_supported(opcode::SendZc::CODE),
            registered_buffers: allowed.registered_buffers && Registered::prepare(&ring.submitter()),
            no_iowait: allowed.no_iowait && params.is_feature_no_iowait(),
        };
        pin_workers(&ring);
        let (overflow, headers) = Default::default();
        Ok(Uring {
            ring,
            features,
            overflow,
            headers,
            registered: Registered::new(pool),
            _pinned: PhantomData,
        })
    }

    /// The features in use.
    pub fn features(&self) -> RingFeatures {
        self.features
    }

    fn entry(&mut self, token: Token, operation: Operation) -> squeue::Entry {
        let len = |region: Region| region.len().min(1 << 30) as u32;
        match operation {
            Operation::Readable(handle) => opcode::PollAdd::new(Fd(handle.0), libc::POLLIN as u32).build(),
            Operation::Writable(handle) => opcode::PollAdd::new(Fd(handle.0), libc::POLLOUT as u32).build(),
            Operation::Recv { socket, regions, wait_first } => {
                let Entry::Vacant(place) = self.headers.entry(token.pack()) else {
                    unreachable!("two unfinished receives never share a token")
                };
                let message = place.insert(Box::new(MessageHeader { header: sys::message(&[]), regions }));
                message.header = sys::message(&message.regions);
                // Every kernel with deferred task work has the older flag too.
                let flags = if wait_first && self.features.deferred_task_work { POLL_FIRST } else { 0 };
                opcode::RecvMsg::new(Fd(socket.0), &raw mut message.header).ioprio(flags).build()
            }
            Operation::Send(socket, region) => opcode::Send::new(Fd(socket.0), region.address(), len(region))
                .flags(libc::MSG_NOSIGNAL)
                .build(),
            // Each attempt counts its whole length against the locked-memory limit, so it is told to send all of
            // it.
            Operation::SendZeroCopy(socket, region, index) => {
                opcode::SendZc::new(Fd(socket.0), region.address(), len(region))
                    .flags(libc::MSG_NOSIGNAL | libc::MSG_WAITALL)
                    .buf_index(index)
                    .zc_flags(REPORT_USAGE)
                    .build()
            }
        }
    }

    fn enter(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let mut queue = self.ring.submission();
        while let Some(entry) = self.overflow.front() {
            // SAFETY: `submit`'s caller vouches for the memory, and a header outlives its receive.
            if unsafe { queue.push(entry) }.is_err() {
                break;
            }
            self.overflow.pop_front();
        }
        drop(queue);
        let sleep = self.overflow.is_empty() && timeout != Some(Duration::ZERO);
        let timespec = timeout.map(Timespec::from);
        let arguments =
            timespec.as_ref().map_or(SubmitArgs::new(), |limit| SubmitArgs::new().timespec(limit));
        let flags = if self.features.no_iowait { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        let entered = self.ring.submitter().submit_with_args_and_flags(sleep.into(), &arguments, flags);
        match entered.as_ref().map_err(io::Error::raw_os_error) {
            Ok(_) | Err(Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN | libc::ENOMEM)) => {
                Ok(())
            }
            Err(_) => entered.map(drop),
        }
    }
}

impl Backend for Uring {
    unsafe fn submit(&mut self, token: Token, operation: Operation) {
        let entry = self.entry(token, operation).user_data(token.pack());
        self.overflow.push_back(entry);
    }

    fn cancel(&mut self, token: Token) {
        self.overflow.push_back(opcode::AsyncCancel::new(token.pack()).build().user_data(CANCEL.pack()));
    }

    fn wait(&mut self, timeout: Option<Duration>, completions: &mut Vec<Completion>) -> io::Result<()> {
        self.registered.sweep(&self.ring.submitter());
        self.enter(timeout)?;
        for entry in self.ring.completion() {
            let (token, result) = (Token::unpack(entry.user_data()), entry.result());
            self.headers.remove(&entry.user_data());
            // A notification's result is not an errno, though it can look like one.
            let event = if cqueue::notif(entry.flags()) {
                Event::Released { copied: result as u32 & USAGE_COPIED != 0 }
            } else {
                let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
                Event::Done { result, release_follows: cqueue::more(entry.flags()) }
            };
            if token != CANCEL {
                completions.push(Completion { token, event });
            }
        }
        Ok(())
    }

    fn has_zero_copy(&self) -> bool {
        self.features.zero_copy_send
    }

    fn registered_index(&mut self, region: Region) -> Option<u16> {
        self.features
            .registered_buffers
            .then(|| self.registered.index(&self.ring.submitter(), region))
            .flatten()
    }

    fn unregister_buffers(&mut self) {
        self.registered.clear(&self.ring.submitter());
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        // Closing a ring does not wait for its receives, so the kernel may yet write to their headers.
        self.headers.drain().for_each(std::mem::forget);
    }
}

/// The kernel moves a request that keeps blocking to a worker thread, which would ignore our pinning.
fn pin_workers(ring: &IoUring) {
    // SAFETY: all zeroes is an empty set, and the call writes no more than the size it is given.
    let cpus = unsafe {
        let mut cpus: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&cpus), &mut cpus) == 0).then_some(cpus)
    };
    if let Some(cpus) = cpus {
        // Kernels before 5.14 cannot, and work without.
        let _ = ring.submitter().register_iowq_aff(&cpus);
    }
}
