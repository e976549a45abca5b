//! The backend: operations complete in any order, and releases come late.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::devices::Descriptor;
use super::kernel::{Kernel, NetworkEvent, Object};
use super::tcp::SendMode;
use crate::{Backend, Completion, Event, Handle, Operation, Region, Token};

pub(super) struct Driver {
    pub(super) queue: Descriptor,
    pub(super) has_zero_copy: bool,
}

/// What the kernel keeps for one backend.
#[derive(Default)]
pub(super) struct Queue {
    pending: Vec<Pending>,
    released: Vec<Release>,
    zero_copy_sends: u64,
}

struct Pending {
    token: Token,
    operation: Operation,
    state: OperationState,
}

#[derive(Clone, Copy, PartialEq)]
enum OperationState {
    Fresh,
    Waiting,
    Cancelled,
}

/// Names one zero-copy send.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Release {
    pub(super) queue: usize,
    number: u64,
    owner: u32,
    detail: u32,
}

impl Backend for Driver {
    unsafe fn submit(&mut self, token: Token, operation: Operation) {
        assert!(
            self.has_zero_copy || !matches!(operation, Operation::SendZeroCopy(..)),
            "it has no zero-copy"
        );
        let mut kernel = self.queue.world.kernel();
        let pending = &mut kernel.queue(self.queue.handle).pending;
        let clashes = |other: &Pending| other.token == token || handle(other.operation) == handle(operation);
        assert!(
            !pending.iter().any(clashes),
            "two operations share {token:?} or the handle of {operation:?}"
        );
        pending.push(Pending { token, operation, state: OperationState::Fresh });
    }

    fn cancel(&mut self, token: Token) {
        let mut kernel = self.queue.world.kernel();
        let pending = &mut kernel.queue(self.queue.handle).pending;
        if let Some(pending) = pending.iter_mut().find(|pending| pending.token == token) {
            pending.state = OperationState::Cancelled;
        }
    }

    fn wait(&mut self, timeout: Option<Duration>, completions: &mut Vec<Completion>) -> io::Result<()> {
        let Descriptor { world, host, handle } = &self.queue;
        let before = completions.len();
        world.wait_for(*host, timeout, |kernel| {
            kernel.collect(*handle, completions);
            completions.len() > before
        });
        world.kernel().rng.shuffle(&mut completions[before..]);
        Ok(())
    }

    fn has_zero_copy(&self) -> bool {
        self.has_zero_copy
    }
}

impl Queue {
    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    pub(super) fn regions(&self) -> impl Iterator<Item = Region> {
        self.pending.iter().flat_map(|pending| match pending.operation {
            Operation::Readable(_) | Operation::Writable(_) => [Region::EMPTY; 2],
            Operation::Recv { regions, .. } => regions,
            Operation::Send(_, region) | Operation::SendZeroCopy(_, region, _) => [region, Region::EMPTY],
        })
    }
}

impl Kernel {
    pub(super) fn schedule_release(&mut self, release: Release) {
        let at = self.now + self.up_to(self.conditions.release_delay);
        self.schedule(at, NetworkEvent::Release(release));
    }

    pub(super) fn release(&mut self, release: Release) {
        self.queue(release.queue).released.push(release);
        self.mark_changed(release.queue);
    }

    fn queue(&mut self, handle: usize) -> &mut Queue {
        let Object::Queue(queue) = &mut self.entries[handle].object else { panic!("{handle} is no backend") };
        queue
    }

    fn collect(&mut self, queue: usize, completions: &mut Vec<Completion>) {
        while let Some(release) = self.queue(queue).released.pop() {
            self.pinned.retain(|&(pinned, _)| pinned != release);
            let (token, copied) = (Token { owner: release.owner, detail: release.detail }, self.chance(10));
            completions.push(Completion { token, event: Event::Released { copied } });
        }
        let mut pending = std::mem::take(&mut self.queue(queue).pending);
        pending.retain_mut(|pending| {
            let Some(event) = self.attempt(queue, pending) else { return true };
            completions.push(Completion { token: pending.token, event });
            false
        });
        self.queue(queue).pending = pending;
    }

    fn attempt(&mut self, queue: usize, pending: &mut Pending) -> Option<Event> {
        let done = |result| Some(Event::Done { result, release_follows: false });
        let (operation, state) =
            (pending.operation, std::mem::replace(&mut pending.state, OperationState::Waiting));
        let socket = handle(operation).0 as usize;
        let is_ready = match operation {
            Operation::Readable(handle) | Operation::Recv { socket: handle, .. } => self.is_readable(handle),
            _ => matches!(self.object(handle(operation)), Object::Socket(_)) && self.is_writable(socket),
        };
        if state == OperationState::Cancelled && (!is_ready || self.rng.bool()) {
            return done(Err(io::Error::from_raw_os_error(libc::ECANCELED)));
        }
        if !is_ready
            && (state != OperationState::Fresh
                || matches!(operation, Operation::Recv { wait_first: true, .. }))
        {
            return None;
        }
        // SAFETY: `submit`'s caller vouches for the regions until the operation's last completion.
        let result = unsafe {
            match operation {
                Operation::Readable(_) | Operation::Writable(_) => return done(Ok(0)).filter(|_| is_ready),
                Operation::Recv { regions, .. } => self.recv(socket, &regions),
                Operation::Send(_, region) => self.send(socket, &[region], SendMode::Copy),
                Operation::SendZeroCopy(_, region, _) if is_ready => {
                    return Some(self.send_zero_copy(queue, pending.token, socket, region));
                }
                Operation::SendZeroCopy(..) => return None,
            }
        };
        let blocks = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        if blocks && !self.chance(self.conditions.refusal_percent) { None } else { done(result) }
    }

    /// # Safety
    /// The region must be readable until the release, if one follows.
    unsafe fn send_zero_copy(&mut self, queue: usize, token: Token, socket: usize, region: Region) -> Event {
        let sends = &mut self.queue(queue).zero_copy_sends;
        *sends += 1;
        let release = Release { queue, number: *sends, owner: token.owner, detail: token.detail };
        let result = if self.chance(self.conditions.refusal_percent) {
            self.tally.memory_refusals += 1;
            Err(io::Error::from_raw_os_error(libc::ENOMEM))
        } else {
            // SAFETY: the caller vouches for the region.
            unsafe { self.send(socket, &[region], SendMode::Pin(release)) }
        };
        // Kernels differ in whether a send that failed has a release.
        let release_follows = result.is_ok() || self.rng.bool();
        if release_follows {
            self.pinned.push((release, region));
            if result.is_err() {
                self.schedule_release(release);
            }
        }
        Event::Done { result, release_follows }
    }
}

fn handle(operation: Operation) -> Handle {
    match operation {
        Operation::Readable(handle)
        | Operation::Writable(handle)
        | Operation::Recv { socket: handle, .. }
        | Operation::Send(handle, _)
        | Operation::SendZeroCopy(handle, ..) => handle,
    }
}
