//! Sending without a copy where the ring's zero-copy send would make one: `vmsplice` puts references to the
//! pages into a pipe, and `splice` moves them on to the socket.
//!
//! `splice` can raise SIGPIPE, so only threads that block it may lend.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::Errno;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice};

use crate::{Region, Unshared};

/// With a pipe smaller than the last of these, copying is faster.
const PIPE_SIZES_BYTES: [usize; 2] = [1 << 20, 256 << 10];

/// Pipes count against a quota per user, so sockets share them, and an idle rank closes them.
const MAX_SPARE_PIPES: usize = 2;

/// Lends one byte to a pipe, to learn whether this process can lend at all.
pub fn probe_lending() -> io::Result<()> {
    let pipe = Pipes::default().take()?;
    // SAFETY: the write end of a pipe only reads the byte, which is static.
    unsafe { vmsplice(&*pipe.input, &[IoSliceRaw::from_slice(b"x")], SpliceFlags::NONBLOCK) }?;
    Ok(())
}

/// Empty pipes.
#[derive(Default)]
pub(super) struct Pipes(Mutex<Vec<Pipe>>);

struct Pipe {
    output: Unshared<OwnedFd>,
    input: Unshared<OwnedFd>,
}

/// One socket's lending. It has a pipe only while the socket has not taken all that is in it.
pub(super) struct Lender {
    pipes: Arc<Pipes>,
    loaded: Option<(Pipe, usize)>,
}

impl Lender {
    pub(super) fn new(pipes: Arc<Pipes>) -> Lender {
        Lender { pipes, loaded: None }
    }

    /// # Safety
    /// The region must be readable during the call.
    pub(super) unsafe fn lend(&mut self, socket: BorrowedFd, region: Region) -> io::Result<usize> {
        let (pipe, loaded_bytes) = match self.loaded.take() {
            Some(loaded) => loaded,
            None => {
                let pipe = self.pipes.take()?;
                // SAFETY: the caller vouches for the region, and the write end of a pipe only reads it.
                let loaded_bytes = unsafe {
                    let pages =
                        IoSliceRaw::from_slice(std::slice::from_raw_parts(region.address(), region.len()));
                    vmsplice(&*pipe.input, &[pages], SpliceFlags::NONBLOCK)
                };
                match loaded_bytes {
                    Ok(loaded_bytes) => (pipe, loaded_bytes),
                    Err(errno) => {
                        self.pipes.put(pipe);
                        return Err(errno.into());
                    }
                }
            }
        };
        let more = if loaded_bytes < region.len() { SpliceFlags::MORE } else { SpliceFlags::empty() };
        let moved = splice(&*pipe.output, None, socket, None, loaded_bytes, SpliceFlags::NONBLOCK | more);
        match moved {
            Ok(moved_bytes) if moved_bytes == loaded_bytes => self.pipes.put(pipe),
            Ok(_) | Err(Errno::AGAIN) => self.loaded = Some((pipe, loaded_bytes - moved.unwrap_or(0))),
            // What the pipe holds will go in another way, so it is closed.
            Err(_) => {}
        }
        Ok(moved?)
    }
}

impl Pipes {
    pub(super) fn close_all(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    fn take(&self) -> io::Result<Pipe> {
        if let Some(pipe) = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop() {
            return Ok(pipe);
        }
        let open =
            || pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).map(|(output, input)| vec![output, input]);
        let [output, input] = Unshared::open_several(open)?.try_into().expect("a pipe has two ends");
        let [large, small] = PIPE_SIZES_BYTES;
        fcntl_setpipe_size(&*input, large).or_else(|_| fcntl_setpipe_size(&*input, small))?;
        Ok(Pipe { output, input })
    }

    fn put(&self, pipe: Pipe) {
        let mut spare = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.len() < MAX_SPARE_PIPES {
            spare.push(pipe);
        }
    }
}
