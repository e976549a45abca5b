//! A message's life: its send, the arrival of its envelope, and its receive.

use std::fmt;

use ringway::trace_format::Outcome as Recorded;

use serde::{Serialize, Serializer};

use super::rows::SHARED_ROW;

/// The time of what never happened. Times are in nanoseconds.
pub(super) const NEVER: i64 = i64::MAX;

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) from: i64,
    pub(super) to: i64,
}

/// A part is missing if it never happened, or if no file has it. A send and a receive are only joined by an
/// arrival.
#[derive(Clone, Copy)]
pub(super) struct Message {
    /// `None` for a receive from any source that nothing matched.
    pub(super) sender: Option<u32>,
    pub(super) receiver: u32,
    pub(super) send: Option<Send>,
    pub(super) arrival: Option<Arrival>,
    pub(super) receive: Option<Receive>,
}

/// What sends and receives have in common.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) posted: i64,
    /// When the program first waited for it or tested it, if it was not done by then.
    pub(super) awaited: i64,
    /// The end of the rank's trace, if it was still pending.
    pub(super) done: i64,
    pub(super) subject: Subject,
    pub(super) outcome: Outcome,
    /// Where the timeline draws it.
    pub(super) row: u8,
}

#[derive(Clone, Copy)]
pub(super) struct Send {
    pub(super) request: Request,
    /// How many sends its rank had posted before.
    pub(super) index: u64,
    pub(super) peer: u32,
    pub(super) bytes: u64,
    pub(super) departed: i64,
    /// Its envelope's number on the lane, from 1.
    pub(super) number: u64,
    pub(super) is_eager: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Receive {
    pub(super) request: Request,
    /// `None` while it takes any.
    pub(super) source: Option<u32>,
    /// The number of the envelope that it matched, or zero.
    pub(super) number: u64,
    pub(super) is_probe: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) source: u32,
    pub(super) number: u64,
    pub(super) time: i64,
    pub(super) subject: Subject,
    pub(super) bytes: u64,
    /// An offer that is declined stays with its sender, and comes again under another number.
    pub(super) is_offer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Subject {
    communicator: u32,
    pub(super) is_collective: bool,
    any_tag: bool,
    tag: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Succeeded,
    Failed(Recorded),
    Pending,
    /// Its end may be among the dropped records.
    Unknown,
}

impl Message {
    /// Adds what the rank at the other end knows.
    pub(super) fn with(self, other: Message) -> Message {
        Message {
            send: self.send.or(other.send),
            arrival: self.arrival.or(other.arrival),
            receive: self.receive.or(other.receive),
            ..self
        }
    }

    /// The send, and the rank that posted it.
    pub(super) fn sent(&self) -> Option<(u32, &Send)> {
        self.sender.zip(self.send.as_ref())
    }

    /// Every time at which something happened to it.
    pub(super) fn times(&self) -> impl Iterator<Item = i64> + use<> {
        let requests = [self.send.map(|send| send.request), self.receive.map(|receive| receive.request)];
        let requests = requests
            .into_iter()
            .flatten()
            .flat_map(|request| [request.posted, request.awaited, request.done]);
        let envelope =
            self.send.map(|send| send.departed).into_iter().chain(self.arrival.map(|arrival| arrival.time));
        requests.chain(envelope).filter(|&time| time != NEVER)
    }
}

impl Request {
    pub(super) fn new(posted: i64, subject: Subject, row: u8) -> Request {
        // The engine itself waits for each step of a collective.
        let awaited = if subject.is_collective { posted } else { NEVER };
        Request { posted, awaited, done: posted, subject, outcome: Outcome::Unknown, row }
    }

    pub(super) fn span(&self) -> Span {
        Span { from: self.posted, to: self.done }
    }

    /// What the timeline draws. It is never empty, since an arrow needs a slice.
    pub(super) fn slice(&self) -> Span {
        let done = if self.row == SHARED_ROW { self.posted } else { self.done };
        Span { from: self.posted, to: done.max(self.posted + 1) }
    }
}

impl Span {
    pub(super) fn contains(self, time: i64) -> bool {
        (self.from..=self.to).contains(&time)
    }

    /// What two spans share, if anything.
    pub(super) fn within(self, other: Span) -> Option<Span> {
        Some(Span { from: self.from.max(other.from), to: self.to.min(other.to) })
            .filter(|span| span.from <= span.to)
    }
}

impl Subject {
    pub(super) fn new(context: u64, tag: u64, any_tag: bool) -> Subject {
        Subject { communicator: (context >> 32) as u32, is_collective: context & 1 == 1, any_tag, tag }
    }
}

/// With the keys that the statistics use.
impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Subject { communicator, is_collective, any_tag, tag } = *self;
        let tag = (!any_tag).then_some(tag);
        serde_json::json!({ "tag": tag, "communicator": communicator, "collective": is_collective })
            .serialize(serializer)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Subject { any_tag: true, .. } => f.write_str("any tag")?,
            Subject { is_collective: true, tag, .. } => write!(f, "collective call {tag}")?,
            Subject { tag, .. } => write!(f, "tag {tag}")?,
        }
        if self.communicator != 0 {
            write!(f, " of communicator {:08x}", self.communicator)?;
        }
        Ok(())
    }
}

impl Outcome {
    pub(super) const CANCELLED: Outcome = Outcome::Failed(Recorded::Cancelled);
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Outcome::Succeeded => "done",
            &Outcome::CANCELLED => "cancelled",
            Outcome::Failed(Recorded::Closed) => "closed",
            Outcome::Failed(Recorded::PeerClosed) => "peer closed",
            Outcome::Failed(Recorded::PeerLost) => "peer lost",
            Outcome::Failed(Recorded::Truncated) => "truncated",
            Outcome::Failed(_) => "failed",
            Outcome::Pending => "pending",
            Outcome::Unknown => "unknown",
        })
    }
}

pub(super) fn seconds(time: i64) -> f64 {
    time as f64 / 1e9
}
