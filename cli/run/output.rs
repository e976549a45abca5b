//! Writes the ranks' output to ours, where they cannot do that themselves.
//!
//! A thread does the writing, so that a reader that stalls holds up the ranks' output and nothing else.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::pipes::{Pipes, Sink, Source};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Stream {
    Output,
    Error,
    /// What a rank of one of our own commands has for the command that started it.
    Results,
}

/// Our own files, one for each stream. Each is given up at its first error.
pub(super) struct Streams {
    files: [Option<File>; 3],
    lost_output: bool,
}

/// The thread at work.
pub(super) struct Copying {
    /// Gives whether all output was written, or else was not wanted.
    thread: JoinHandle<bool>,
    /// Reaches its end when the thread does.
    finished: PipeReader,
}

/// The copying of this host's labelled output. Meanwhile this process's standard error goes through the thread too. So a
/// message about a rank splits no line, and follows what that rank wrote.
pub(super) struct Labelling {
    copying: Copying,
    stderr: File,
}

impl Labelling {
    pub(super) fn start(mut pipes: Pipes) -> io::Result<Self> {
        let stderr = duplicate(io::stderr())?;
        let (mut own, writer) = Source::new(Stream::Error, Some(String::new()))?;
        let copying = Copying::start(None, move |streams| {
            loop {
                let watched = [own.as_fd()].into_iter().chain(pipes.descriptors());
                let mut polled: Vec<_> =
                    watched.map(|pipe| PollFd::from_borrowed_fd(pipe, PollFlags::IN)).collect();
                let _ = poll(&mut polled, None);
                let mut own_lines = Vec::new();
                let is_open = own.copy(&mut own_lines);
                pipes.copy(None, streams);
                streams.write(Stream::Error, own_lines);
                if !is_open {
                    return pipes.finish(streams);
                }
            }
        })?;
        rustix::stdio::dup2_stderr(writer)?;
        Ok(Self { copying, stderr })
    }

    /// Lets the thread end, once it has copied what the ranks have written so far.
    pub(super) fn close(self) -> io::Result<Copying> {
        rustix::stdio::dup2_stderr(&self.stderr)?;
        Ok(self.copying)
    }
}

impl Copying {
    pub(super) fn start(
        results: Option<File>,
        copy: impl FnOnce(&mut Streams) + Send + 'static,
    ) -> io::Result<Self> {
        let files = [Some(duplicate(io::stdout())?), Some(duplicate(io::stderr())?), results];
        let (finished, running) = io::pipe()?;
        let thread = thread::Builder::new().spawn(move || {
            let (_running, mut streams) = (running, Streams { files, lost_output: false });
            copy(&mut streams);
            !streams.lost_output
        })?;
        Ok(Self { thread, finished })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.wait(Duration::ZERO)
    }

    /// Gives whether it has finished within this time.
    pub(super) fn wait(&self, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(&self.finished, PollFlags::IN)], timeout.try_into().ok().as_ref()) == Ok(1)
    }

    /// Gives whether all output was written, or else was not wanted.
    pub(super) fn join(self) -> bool {
        self.thread.join().unwrap_or(false)
    }
}

/// Readable when it has finished.
impl AsFd for Copying {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.finished.as_fd()
    }
}

impl Streams {
    /// Some output will never come.
    pub(super) fn note_loss(&mut self) {
        self.lost_output = true;
    }
}

impl Sink for Streams {
    fn write(&mut self, stream: Stream, bytes: Vec<u8>) {
        let file = &mut self.files[stream as usize];
        let Some(Err(error)) = file.as_ref().map(|file| write_all(file, &bytes)) else { return };
        *file = None;
        // A reader such as `head` has seen enough, which is no news to the user.
        if error.kind() != ErrorKind::BrokenPipe {
            self.note_loss();
            self.write(Stream::Error, format!("ringway: cannot write the ranks' output: {error}\n").into());
        }
    }

    fn is_open(&self, stream: Stream) -> bool {
        self.files[stream as usize].is_some()
    }
}

pub(super) fn duplicate(descriptor: impl AsFd) -> io::Result<File> {
    descriptor.as_fd().try_clone_to_owned().map(File::from)
}

/// Another program that shares the file may have made it non-blocking.
pub(super) fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(len_bytes) => bytes = &bytes[len_bytes..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                retry_on_intr(|| poll(&mut [PollFd::new(file, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
