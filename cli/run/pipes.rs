//! Takes the ranks' output from pipes: as it comes, or for `--label` in whole lines, each with its rank in front.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionread;

use super::output::Stream;

/// A longer line is broken, which bounds the memory that a rank can take up here.
const MAX_LINE_BYTES: usize = 4 << 20;
const READ_BYTES: usize = 64 << 10;

/// Where the output goes.
pub(super) trait Sink {
    fn write(&mut self, stream: Stream, bytes: Vec<u8>);
    /// Whether anybody still reads it.
    fn is_open(&self, stream: Stream) -> bool;
}

#[derive(Default)]
pub(super) struct Pipes(Vec<Source>);

pub(super) struct Source {
    pipe: PipeReader,
    stream: Stream,
    rank: Option<usize>,
    /// With one, only whole lines are passed on.
    label: Option<String>,
    unfinished_line: Vec<u8>,
}

impl Pipes {
    /// Makes a rank's standard output and error.
    pub(super) fn add_rank(&mut self, rank: usize, label: bool) -> io::Result<[PipeWriter; 2]> {
        let mut add = |stream| {
            let (source, writer) = Source::new(stream, label.then(|| format!("[{rank}] ")))?;
            self.add(Source { rank: Some(rank), ..source });
            io::Result::Ok(writer)
        };
        Ok([add(Stream::Output)?, add(Stream::Error)?])
    }

    pub(super) fn add(&mut self, source: Source) {
        self.0.push(source);
    }

    /// One of them is readable when there is something to copy.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd)
    }

    /// Passes on what waits in the pipes, or only in those of one rank.
    pub(super) fn copy(&mut self, only_rank: Option<usize>, sink: &mut impl Sink) {
        let mut polled: Vec<_> = self.0.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
        let _ = poll(&mut polled, Some(&Default::default()));
        let mut ready = Vec::from_iter(polled.iter().map(|pipe| !pipe.revents().is_empty())).into_iter();
        // Closing a pipe is how a rank learns that nobody reads its output any more.
        self.0.retain_mut(|source| {
            let is_due = ready.next() == Some(true) && only_rank.is_none_or(|rank| source.rank == Some(rank));
            (!is_due || source.copy(source.waiting_bytes(), sink)) && sink.is_open(source.stream)
        });
    }

    /// Passes on all that has been written so far.
    pub(super) fn finish(mut self, sink: &mut impl Sink) {
        self.copy(None, sink);
        self.0.iter_mut().for_each(|source| source.finish(sink));
    }
}

impl Source {
    pub(super) fn new(stream: Stream, label: Option<String>) -> io::Result<(Self, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        Ok((Self { pipe, stream, rank: None, label, unfinished_line: Vec::new() }, writer))
    }

    /// If the pipe is readable and this is zero, every writer has closed it.
    pub(super) fn waiting_bytes(&self) -> usize {
        ioctl_fionread(&self.pipe).unwrap_or(0) as usize
    }

    /// Takes the bytes that wait in a readable pipe, and passes them on. Gives whether more may come.
    pub(super) fn copy(&mut self, mut len_bytes: usize, sink: &mut impl Sink) -> bool {
        if len_bytes == 0 {
            self.finish(sink);
            return false;
        }
        while len_bytes > 0 {
            let mut chunk = vec![0; len_bytes.min(READ_BYTES)];
            if self.pipe.read_exact(&mut chunk).is_err() {
                return false;
            }
            len_bytes -= chunk.len();
            let bytes = if self.label.is_some() { self.complete_lines(&chunk) } else { chunk };
            if !bytes.is_empty() {
                sink.write(self.stream, bytes);
            }
        }
        true
    }

    fn complete_lines(&mut self, chunk: &[u8]) -> Vec<u8> {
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
        lines
    }

    /// Writes a last line that has no newline.
    fn finish(&mut self, sink: &mut impl Sink) {
        if !self.unfinished_line.is_empty() {
            let mut line = Vec::new();
            self.end_line(&mut line);
            sink.write(self.stream, line);
        }
    }

    fn end_line(&mut self, lines: &mut Vec<u8>) {
        lines.extend(self.label.as_deref().unwrap_or("").as_bytes());
        lines.append(&mut self.unfinished_line);
        lines.push(b'\n');
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}
