//! `--label`: copies the ranks' output to ours in whole lines, each with its rank in front.
//!
//! A thread does the copying, so that a reader that stalls holds up the ranks' output and nothing else.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

/// A longer line is broken, which bounds the memory that a rank can take up here.
const MAX_LINE_BYTES: usize = 4 << 20;
const READ_BYTES: usize = 64 << 10;
const STDOUT: usize = 0;
const STDERR: usize = 1;

/// The pipes of the ranks that have been started.
#[derive(Default)]
pub(super) struct Labeller {
    sources: Vec<Source>,
}

/// The thread at work.
pub(super) struct Copying {
    /// Gives whether all output was written, or else was not wanted.
    thread: JoinHandle<bool>,
    /// Reaches its end when the thread does.
    finished: PipeReader,
    stderr: File,
}

struct Source {
    pipe: PipeReader,
    stream: usize,
    label: String,
    unfinished_line: Vec<u8>,
}

/// Our own standard output and error. Each is given up at its first error.
struct Streams {
    files: [Option<File>; 2],
    lost_output: bool,
}

impl Labeller {
    /// Makes a rank's standard output and error.
    pub(super) fn add(&mut self, rank: usize) -> io::Result<[PipeWriter; 2]> {
        let label = format!("[{rank}] ");
        Ok([self.add_source(STDOUT, label.clone())?, self.add_source(STDERR, label)?])
    }

    /// From here on, this process's standard error goes through the thread too. So a message about a rank
    /// splits no line, and follows what that rank wrote.
    pub(super) fn start(mut self) -> io::Result<Copying> {
        let copy = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map(File::from);
        let (stdout, stderr) = (copy(io::stdout().as_fd())?, copy(io::stderr().as_fd())?);
        let streams = Streams { files: [Some(stdout), Some(stderr.try_clone()?)], lost_output: false };
        let own = self.add_source(STDERR, String::new())?;
        let own_source = self.sources.pop().expect("it was just added");
        let (finished, running) = io::pipe()?;
        let thread = thread::Builder::new().spawn(move || {
            let _running = running;
            self.copy(own_source, streams)
        })?;
        rustix::stdio::dup2_stderr(own)?;
        Ok(Copying { thread, finished, stderr })
    }

    fn add_source(&mut self, stream: usize, label: String) -> io::Result<PipeWriter> {
        let (pipe, writer) = io::pipe()?;
        self.sources.push(Source { pipe, stream, label, unfinished_line: Vec::new() });
        Ok(writer)
    }

    /// Runs until our `own` standard error is closed.
    fn copy(mut self, mut own: Source, mut streams: Streams) -> bool {
        loop {
            let pipes = [&own].into_iter().chain(&self.sources).map(|source| &source.pipe);
            let mut polled: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
            let _ = poll(&mut polled, None);
            let ready: Vec<_> = polled.iter().map(|pipe| !pipe.revents().is_empty()).collect();
            let own_bytes = ready[0].then(|| own.waiting_bytes());
            let mut ready = ready[1..].iter();
            // Closing a pipe is how a rank learns that nobody reads its output any more.
            self.sources.retain_mut(|source| {
                let is_open = match (ready.next() == Some(&true)).then(|| source.waiting_bytes()) {
                    Some(len_bytes) => len_bytes > 0 && source.copy(len_bytes, &mut streams),
                    None => true,
                };
                if !is_open || own_bytes == Some(0) {
                    source.finish(&mut streams);
                }
                is_open && streams.files[source.stream].is_some()
            });
            match own_bytes {
                Some(0) => return !streams.lost_output,
                Some(len_bytes) => _ = own.copy(len_bytes, &mut streams),
                None => {}
            }
        }
    }
}

impl Copying {
    /// Lets the thread end, once it has copied what the ranks have written so far.
    pub(super) fn close(&self) -> io::Result<()> {
        Ok(rustix::stdio::dup2_stderr(&self.stderr)?)
    }

    pub(super) fn is_finished(&self) -> bool {
        let mut polled = [PollFd::new(&self.finished, PollFlags::IN)];
        poll(&mut polled, Some(&Default::default())) == Ok(1)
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

impl Source {
    /// If the pipe is readable and this is zero, every writer has closed it.
    fn waiting_bytes(&self) -> usize {
        ioctl_fionread(&self.pipe).unwrap_or(0) as usize
    }

    /// Takes bytes that are waiting, and writes the lines that they complete. Gives whether it could read.
    fn copy(&mut self, mut len_bytes: usize, streams: &mut Streams) -> bool {
        while len_bytes > 0 {
            let mut chunk = vec![0; len_bytes.min(READ_BYTES)];
            if self.pipe.read_exact(&mut chunk).is_err() {
                return false;
            }
            len_bytes -= chunk.len();
            let mut lines = Vec::new();
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                let text = piece.strip_suffix(b"\n");
                if self.unfinished_line.len() + text.unwrap_or(piece).len() > MAX_LINE_BYTES {
                    self.end_line(&mut lines);
                }
                self.unfinished_line.extend(text.unwrap_or(piece));
                if text.is_some() {
                    self.end_line(&mut lines);
                }
            }
            self.unfinished_line.shrink_to(READ_BYTES.max(2 * self.unfinished_line.len()));
            streams.write(self.stream, &lines);
        }
        true
    }

    /// Writes a last line that has no newline.
    fn finish(&mut self, streams: &mut Streams) {
        if !self.unfinished_line.is_empty() {
            let mut line = Vec::new();
            self.end_line(&mut line);
            streams.write(self.stream, &line);
        }
    }

    fn end_line(&mut self, lines: &mut Vec<u8>) {
        lines.extend(self.label.as_bytes());
        lines.append(&mut self.unfinished_line);
        lines.push(b'\n');
    }
}

impl Streams {
    fn write(&mut self, stream: usize, bytes: &[u8]) {
        let Some(Err(error)) = self.files[stream].as_ref().map(|file| write_all(file, bytes)) else { return };
        self.files[stream] = None;
        // A reader such as `head` has seen enough, which is no news to the user.
        if error.kind() != ErrorKind::BrokenPipe {
            self.lost_output = true;
            self.write(STDERR, format!("ringway: cannot write the ranks' output: {error}\n").as_bytes());
        }
    }
}

/// Another program that shares the file may have made it non-blocking.
fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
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
