//! What one rank does in a collective: a list of steps over three buffers of memory.

use std::ops::Range;

use super::Signature;
use super::hosts::Team;

/// The most sends, and the most receives, that a schedule has in flight unless it asks for fewer.
const WIDEST_WINDOW: usize = 64;

/// The longest local step, unless one element is longer. It bounds how long a progress thread is away from its sockets.
const LOCAL_STEP_BYTES: usize = 512 << 10;

/// One rank's part in a collective.
///
/// Steps start in order, and one that touches the memory of an unfinished step waits for it (see
/// [`Cursor`](super::Cursor)). So the list reads as a sequential program, and overlaps by itself. The
/// messages between two ranks are sent and received in the same order, and need only one tag.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub(super) steps: Vec<Step>,
    pub(super) window: usize,
    signature: Signature,
    scratch_bytes: usize,
    /// Where the next piece of scratch memory begins.
    scratch_end: usize,
    /// Local steps are cut at multiples of this.
    unit_bytes: usize,
}

/// One action of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Sends one message.
    Send {
        /// The receiver.
        to: usize,
        /// The payload.
        span: Span,
    },
    /// Receives one message of exactly the span's length.
    Receive {
        /// The sender.
        from: usize,
        /// Where the payload lands.
        span: Span,
    },
    /// Overwrites `target` with `source`. They are of one length, and may overlap.
    Copy {
        /// What is read.
        source: Span,
        /// What is written.
        target: Span,
    },
    /// Reduces `source` into `target`, element by element. They hold the same number of whole elements, and do not
    /// overlap.
    Combine {
        /// The left operand, which is only read.
        source: Span,
        /// The right operand, which takes the result.
        target: Span,
    },
    /// Holds later steps back until every earlier receive has finished.
    AwaitReceives,
}

/// The memory that a schedule works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The caller's buffer that is only read.
    Input,
    /// The caller's buffer that takes the result. If the input overlaps it, this is the memory of both together.
    Output,
    /// Memory of the executor's, [`Schedule::scratch_bytes`] long, with any contents at the start.
    Scratch,
}

/// A range of bytes in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The buffer.
    pub buffer: Buffer,
    /// The offset of the first byte.
    pub start: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Schedule {
    /// What all ranks' calls must agree on.
    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// How much scratch memory the steps use. Its bound does not depend on the data's size, except that it may hold
    /// a few elements however long, and one block of an alltoall in place.
    ///
    /// A reduction's elements lie in it at multiples of their size.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    pub(super) fn new(signature: Signature, unit_bytes: usize) -> Self {
        let steps = Vec::with_capacity(12);
        Self { steps, window: WIDEST_WINDOW, signature, scratch_bytes: 0, scratch_end: 0, unit_bytes }
    }

    pub(super) fn scratch(&mut self, len: usize) -> Span {
        let start = self.scratch_end;
        self.scratch_end += len;
        self.scratch_bytes = self.scratch_bytes.max(self.scratch_end);
        Span { buffer: Buffer::Scratch, start, len }
    }

    /// No later step needs what is in scratch memory now, so that is given out again.
    pub(super) fn reuse_scratch(&mut self) {
        self.scratch_end = 0;
    }

    /// The steps from `first` on name the members of this team. Has them name ranks instead.
    pub(super) fn translate(&mut self, first: usize, team: &Team) {
        for step in &mut self.steps[first..] {
            if let Step::Send { to: peer, .. } | Step::Receive { from: peer, .. } = step {
                *peer = team.rank_of(*peer);
            }
        }
    }

    pub(super) fn send(&mut self, to: usize, span: Span) {
        self.steps.push(Step::Send { to, span });
    }

    pub(super) fn receive(&mut self, from: usize, span: Span) {
        assert!(span.len == 0 || span.buffer != Buffer::Input);
        self.steps.push(Step::Receive { from, span });
    }

    /// It does nothing if the two are the same. They may overlap otherwise only if the target begins first.
    pub(super) fn copy(&mut self, source: Span, target: Span) {
        if source != target {
            assert!(!source.overlaps(target) || target.start < source.start);
            self.push_local(source, target, |source, target| Step::Copy { source, target });
        }
    }

    pub(super) fn combine(&mut self, source: Span, target: Span) {
        assert!(!source.overlaps(target));
        self.push_local(source, target, |source, target| Step::Combine { source, target });
    }

    fn push_local(&mut self, source: Span, target: Span, step: impl Fn(Span, Span) -> Step) {
        assert!(source.len == target.len && (target.len == 0 || target.buffer != Buffer::Input));
        let piece_bytes = (LOCAL_STEP_BYTES / self.unit_bytes).max(1) * self.unit_bytes;
        self.steps.extend((0..source.len).step_by(piece_bytes).map(|start| {
            let piece = start..source.len.min(start + piece_bytes);
            step(source.slice(piece.clone()), target.slice(piece))
        }));
    }
}

impl Step {
    /// The rank at the other end of a send or a receive.
    #[inline]
    pub fn peer(&self) -> Option<usize> {
        match *self {
            Self::Send { to: peer, .. } | Self::Receive { from: peer, .. } => Some(peer),
            _ => None,
        }
    }

    /// Whether one of the two steps writes memory that the other uses.
    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        let meet = |one: Option<Span>, other: Option<Span>| {
            one.zip(other).is_some_and(|(one, other)| one.overlaps(other))
        };
        meet(self.written(), other.written())
            || meet(self.written(), other.read())
            || meet(self.read(), other.written())
    }

    fn read(&self) -> Option<Span> {
        match *self {
            Self::Send { span, .. } => Some(span),
            Self::Copy { source, .. } | Self::Combine { source, .. } => Some(source),
            Self::Receive { .. } | Self::AwaitReceives => None,
        }
    }

    fn written(&self) -> Option<Span> {
        match *self {
            Self::Receive { span, .. } => Some(span),
            Self::Copy { target, .. } | Self::Combine { target, .. } => Some(target),
            Self::Send { .. } | Self::AwaitReceives => None,
        }
    }
}

impl Span {
    /// The part at these offsets from the span's own start.
    pub(super) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { buffer: self.buffer, start: self.start + range.start, len: range.len() }
    }

    /// Part `index` of `parts` nearly equal ones, each made of whole units.
    pub(super) fn part(self, index: usize, parts: usize, unit_bytes: usize) -> Self {
        let units = self.len / unit_bytes;
        let edge = |index: usize| (index * (units / parts) + index.min(units % parts)) * unit_bytes;
        self.slice(edge(index)..edge(index + 1))
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer
            && self.start.max(other.start) < (self.start + self.len).min(other.start + other.len)
    }
}
