//! What one rank's records add up to: its sends, its receives, and the envelopes that reached it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Serialize, Serializer};

use super::file::Header;

/// The time of what never happened. Times are in nanoseconds.
pub(super) const NEVER: i64 = i64::MAX;

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) from: i64,
    pub(super) to: i64,
}

pub(super) struct Life {
    pub(super) header: Header,
    /// Both in the order of posting.
    pub(super) sends: Vec<Send>,
    pub(super) receives: Vec<Receive>,
    pub(super) lanes: BTreeMap<u32, Lane>,
    /// When, to whom, and how many segments.
    pub(super) retransmits: Vec<(i64, u32, u64)>,
    pub(super) dropped_records: u64,
    /// Every record after this is in the file.
    pub(super) whole_since: i64,
    pub(super) end: i64,
    pub(super) has_closed: bool,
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
}

pub(super) struct Send {
    pub(super) request: Request,
    pub(super) peer: u32,
    pub(super) bytes: u64,
    pub(super) departed: i64,
    /// Its envelope's number on the lane, from 1.
    pub(super) number: u64,
    pub(super) is_eager: bool,
}

pub(super) struct Receive {
    pub(super) request: Request,
    /// `None` while it takes any.
    pub(super) source: Option<u32>,
    /// The number of the envelope that it matched, or zero.
    pub(super) number: u64,
    pub(super) is_probe: bool,
}

/// The control lane to one peer. Numbered entries are in rising order.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) opened: i64,
    pub(super) arrivals: Vec<Arrival>,
    pub(super) beacons_sent: Vec<(u64, i64)>,
    pub(super) beacons_heard: Vec<(u64, i64)>,
}

pub(super) struct Arrival {
    pub(super) number: u64,
    pub(super) time: i64,
    pub(super) subject: Subject,
    pub(super) bytes: u64,
    /// An offer that is declined stays with its sender, and comes again under another number.
    pub(super) is_offer: bool,
    /// Places in this rank's receives and in the sender's sends.
    pub(super) receive: Option<u32>,
    pub(super) send: Option<u32>,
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
    Failed(u8),
    Pending,
    /// Its end may be among the dropped records.
    Unknown,
}

impl Life {
    pub(super) fn arrival(&self, source: u32, number: u64) -> Option<&Arrival> {
        let arrivals = &self.lanes.get(&source)?.arrivals;
        Some(&arrivals[place(arrivals, number, |arrival| arrival.number)?])
    }

    pub(super) fn arrival_mut(&mut self, source: u32, number: u64) -> Option<&mut Arrival> {
        let arrivals = &mut self.lanes.get_mut(&source)?.arrivals;
        place(arrivals, number, |arrival| arrival.number).map(|index| &mut arrivals[index])
    }

    /// Moves every time to another clock.
    pub(super) fn retime(&mut self, convert: impl Fn(i64) -> i64) {
        let shift = |time: &mut i64| *time = if *time == NEVER { NEVER } else { convert(*time) };
        let sends = self.sends.iter_mut().map(|send| {
            shift(&mut send.departed);
            &mut send.request
        });
        for request in sends.chain(self.receives.iter_mut().map(|receive| &mut receive.request)) {
            [&mut request.posted, &mut request.awaited, &mut request.done].into_iter().for_each(shift);
        }
        for lane in self.lanes.values_mut() {
            shift(&mut lane.opened);
            lane.arrivals.iter_mut().for_each(|arrival| shift(&mut arrival.time));
            lane.beacons_sent.iter_mut().chain(&mut lane.beacons_heard).for_each(|(_, time)| shift(time));
        }
        self.retransmits.iter_mut().for_each(|(time, ..)| shift(time));
        [&mut self.whole_since, &mut self.end].into_iter().for_each(shift);
    }
}

impl Request {
    pub(super) fn span(&self) -> Span {
        Span { from: self.posted, to: self.done }
    }
}

impl Span {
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

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Outcome::Succeeded => "done",
            Outcome::Failed(1) => "cancelled",
            Outcome::Failed(2) => "closed",
            Outcome::Failed(3) => "peer closed",
            Outcome::Failed(4) => "peer lost",
            Outcome::Failed(5) => "truncated",
            Outcome::Failed(_) => "failed",
            Outcome::Pending => "pending",
            Outcome::Unknown => "unknown",
        })
    }
}

/// Finds an entry by its number, at once if none before it was dropped.
pub(super) fn place<T>(entries: &[T], number: u64, number_of: impl Fn(&T) -> u64) -> Option<usize> {
    let guess = usize::try_from(number.checked_sub(1)?).ok()?;
    match entries.get(guess) {
        Some(entry) if number_of(entry) == number => Some(guess),
        _ => entries.binary_search_by_key(&number, number_of).ok(),
    }
}

pub(super) fn seconds(time: i64) -> f64 {
    time as f64 / 1e9
}
