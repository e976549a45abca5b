//! The backend for hosts that refuse io_uring: each operation is a non-blocking call, retried on readiness.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::Timespec;

use super::{Backend, Completion, Event, Operation, Token};
use crate::{Unshared, sys};

/// The epoll backend.
pub struct Epoll {
    set: Unshared<OwnedFd>,
    waiting: HashMap<Token, Operation>,
    done: Vec<Completion>,
}

impl Epoll {
    /// An idle backend.
    pub fn new() -> io::Result<Epoll> {
        let set = Unshared::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        Ok(Epoll { set, waiting: HashMap::new(), done: Vec::new() })
    }

    /// Makes the operation's call, and waits for readiness if it would block.
    fn attempt(&mut self, token: Token, operation: Operation) {
        // SAFETY: `submit`'s caller vouches for the regions until the operation completes.
        let result = unsafe {
            match operation {
                Operation::Readable(_) | Operation::Writable(_) => Ok(0),
                Operation::Recv { socket, regions, .. } => sys::recv(socket, &regions),
                Operation::Send(socket, region) => sys::send(socket, &[region], false),
                Operation::SendZeroCopy(..) => Err(io::ErrorKind::Unsupported.into()),
            }
        };
        match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.arm(token, operation),
            result => self.complete(token, result),
        }
    }

    fn arm(&mut self, token: Token, operation: Operation) {
        let (descriptor, interest) = interest(&operation);
        let (data, flags) = (EventData::new_u64(token.pack()), interest | EventFlags::ONESHOT);
        // A descriptor stays in the set, disabled, from its first operation until it is closed.
        let armed = match epoll::modify(&*self.set, descriptor, data, flags) {
            Err(Errno::NOENT) => epoll::add(&*self.set, descriptor, data, flags),
            result => result,
        };
        match armed {
            Ok(()) => drop(self.waiting.insert(token, operation)),
            Err(errno) => self.complete(token, Err(errno.into())),
        }
    }

    fn complete(&mut self, token: Token, result: io::Result<usize>) {
        self.done.push(Completion { token, event: Event::Done { result, release_follows: false } });
    }
}

impl Backend for Epoll {
    unsafe fn submit(&mut self, token: Token, operation: Operation) {
        match operation {
            Operation::Readable(_) | Operation::Writable(_) | Operation::Recv { wait_first: true, .. } => {
                self.arm(token, operation);
            }
            _ => self.attempt(token, operation),
        }
    }

    fn cancel(&mut self, token: Token) {
        if let Some(operation) = self.waiting.remove(&token) {
            let _ = epoll::delete(&*self.set, interest(&operation).0);
            self.complete(token, Err(Errno::CANCELED.into()));
        }
    }

    fn wait(&mut self, timeout: Option<Duration>, completions: &mut Vec<Completion>) -> io::Result<()> {
        let timeout = if self.done.is_empty() { timeout } else { Some(Duration::ZERO) };
        let mut events = [MaybeUninit::uninit(); 64];
        let events = match epoll::wait(&*self.set, &mut events, epoll_timeout(timeout).as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => &mut [],
            Err(errno) => return Err(errno.into()),
        };
        for &mut epoll::Event { data, .. } in events {
            let token = Token::unpack(data.u64());
            if let Some(operation) = self.waiting.remove(&token) {
                self.attempt(token, operation);
            }
        }
        completions.append(&mut self.done);
        Ok(())
    }

    fn has_zero_copy(&self) -> bool {
        false
    }
}

/// Caps a timeout at what every kernel's `epoll_wait` takes. It is rounded up to milliseconds there.
pub(crate) fn epoll_timeout(timeout: Option<Duration>) -> Option<Timespec> {
    timeout.and_then(|timeout| timeout.min(Duration::from_secs(86_400)).try_into().ok())
}

fn interest(operation: &Operation) -> (BorrowedFd<'_>, EventFlags) {
    let (handle, flags) = match *operation {
        Operation::Readable(handle) | Operation::Recv { socket: handle, .. } => (handle, EventFlags::IN),
        Operation::Writable(handle) | Operation::Send(handle, _) | Operation::SendZeroCopy(handle, ..) => {
            (handle, EventFlags::OUT)
        }
    };
    // SAFETY: `submit`'s caller keeps the handle open until the operation completes.
    (unsafe { BorrowedFd::borrow_raw(handle.0) }, flags)
}
