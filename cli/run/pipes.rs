//! Takes the ranks' output from pipes: as it comes, or for `--label` in whole lines, each with its rank in front.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, read};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, Winsize, isatty, tcgetattr, tcsetattr, tcsetwinsize};

use super::output::Stream;

/// A longer line is broken, which bounds the memory that a rank can take up here.
const MAX_LINE_BYTES: usize = 4 << 20;
const READ_BYTES: usize = 64 << 10;

/// The most that a pipe can hold, and so that is taken from one at a time.
const PIPE_BYTES: usize = 1 << 20;

/// What a pipe would have kept whole, and how long the writer has to go on with it.
const MAX_CUT_BYTES: usize = 4096;
const REST_OF_LINE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Where the output goes.
pub(super) trait Sink {
    fn write(&mut self, stream: Stream, bytes: Vec<u8>);
    /// Whether anybody still reads it.
    fn is_open(&self, stream: Stream) -> bool;
}

#[derive(Default)]
pub(super) struct Pipes(Vec<Source>);

pub(super) struct Source {
    /// Reading it never waits.
    pipe: OwnedFd,
    stream: Stream,
    rank: Option<usize>,
    /// With one, only whole lines are passed on.
    label: Option<String>,
    /// Unlike a pipe, it takes part of a write when it is full.
    is_terminal: bool,
    unfinished_line: Vec<u8>,
}

impl Pipes {
    /// Makes a rank's standard output and error. Given the size of a `terminal`, the first is one if that can be had, since
    /// most programs hold back what they print to a pipe.
    pub(super) fn add_rank(
        &mut self,
        rank: usize,
        label: bool,
        terminal: Option<(u16, u16)>,
    ) -> io::Result<[OwnedFd; 2]> {
        let mut add = |stream, ends: Option<(OwnedFd, OwnedFd)>| {
            let (reader, writer) = ends.map_or_else(open_pipe, Ok)?;
            let source = Source::reading(reader, stream, label.then(|| format!("[{rank}] ")))?;
            self.add(Source { rank: Some(rank), ..source });
            io::Result::Ok(writer)
        };
        Ok([
            add(Stream::Output, terminal.and_then(|size| open_terminal(size).ok()))?,
            add(Stream::Error, None)?,
        ])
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
            (!is_due || source.copy(sink)) && sink.is_open(source.stream)
        });
    }

    /// Passes on all that has been written so far.
    pub(super) fn finish(mut self, sink: &mut impl Sink) {
        self.copy(None, sink);
        self.0.iter_mut().for_each(|source| source.finish(sink));
    }
}

impl Source {
    pub(super) fn new(stream: Stream, label: Option<String>) -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = open_pipe()?;
        Ok((Self::reading(reader, stream, label)?, writer))
    }

    fn reading(pipe: OwnedFd, stream: Stream, label: Option<String>) -> io::Result<Self> {
        ioctl_fionbio(&pipe, true)?;
        Ok(Self { is_terminal: isatty(&pipe), pipe, stream, rank: None, label, unfinished_line: Vec::new() })
    }

    /// Takes the bytes that wait, and passes them on. Gives whether more may come.
    pub(super) fn copy(&mut self, sink: &mut impl Sink) -> bool {
        let (mut chunk, mut piece) = (Vec::new(), [0; READ_BYTES]);
        let is_open = loop {
            match read(&self.pipe, &mut piece) {
                Ok(len_bytes @ 1..) => chunk.extend(&piece[..len_bytes]),
                Err(Errno::AGAIN) => break true,
                _ => break false,
            }
            if chunk.len() >= PIPE_BYTES {
                break true;
            }
        };
        let bytes = match self.label {
            Some(_) => self.complete_lines(&chunk),
            None if self.is_terminal => self.mend_cut_line(chunk, is_open),
            None => chunk,
        };
        if !bytes.is_empty() {
            sink.write(self.stream, bytes);
        }
        if !is_open {
            self.finish(sink);
        }
        is_open
    }

    /// Holds back the start of a line if more follows at once, since another rank's output could come between the two.
    fn mend_cut_line(&mut self, chunk: Vec<u8>, is_open: bool) -> Vec<u8> {
        let mut bytes = [std::mem::take(&mut self.unfinished_line), chunk].concat();
        let end = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |place| place + 1);
        if is_open
            && (1..MAX_CUT_BYTES).contains(&(bytes.len() - end))
            && poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(&REST_OF_LINE)) == Ok(1)
        {
            self.unfinished_line = bytes.split_off(end);
        }
        bytes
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
            if self.label.is_some() {
                self.end_line(&mut line)
            } else {
                line.append(&mut self.unfinished_line)
            }
            sink.write(self.stream, line);
        }
    }

    fn end_line(&mut self, lines: &mut Vec<u8>) {
        lines.extend(self.label.as_deref().unwrap_or("").as_bytes());
        lines.append(&mut self.unfinished_line);
        lines.push(b'\n');
    }
}

/// Gives the end to read, and the end to write.
fn open_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

/// The same for a terminal that leaves the bytes as they are.
fn open_terminal((ws_row, ws_col): (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = openpt(flags)?;
    unlockpt(&reader)?;
    let writer = ioctl_tiocgptpeer(&reader, flags)?;
    let mut modes = tcgetattr(&writer)?;
    modes.make_raw();
    tcsetattr(&writer, OptionalActions::Now, &modes)?;
    tcsetwinsize(&writer, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    Ok((reader, writer))
}

/// Holds output back.
impl Sink for Vec<u8> {
    fn write(&mut self, _: Stream, bytes: Vec<u8>) {
        self.extend(bytes);
    }

    fn is_open(&self, _: Stream) -> bool {
        true
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}
