//! What one rank's records add up to: its sends, its receives, and the envelopes that reached it.

use std::collections::BTreeMap;
use std::fmt;

use super::file::{Entry, Header, TraceFile};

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

/// Where a request that is not done lies.
#[derive(Clone, Copy)]
enum Open {
    Send(usize),
    Receive(usize),
}

type Opens = foldhash::HashMap<u64, Open>;

impl Life {
    /// Gives what the file holds up to the first error, and that error.
    pub(super) fn read(file: TraceFile) -> (Life, anyhow::Result<()>) {
        let mut life = Life::new(file.header.clone());
        let mut open = Opens::default();
        let result = file.read(|entry| match entry {
            Entry::Record { kind, time_ns, fields } => life.apply(kind, time_ns, fields, &mut open),
            Entry::Gap(records) => {
                life.end_all(&mut open, Outcome::Unknown);
                (life.dropped_records, life.whole_since) = (life.dropped_records + records, NEVER);
            }
        });
        life.end_all(&mut open, Outcome::Pending);
        (life, result)
    }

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

    fn new(header: Header) -> Life {
        let (sends, receives, lanes, retransmits) = Default::default();
        Life {
            header,
            sends,
            receives,
            lanes,
            retransmits,
            dropped_records: 0,
            whole_since: 0,
            end: 0,
            has_closed: false,
        }
    }

    /// A record about a request whose posting was dropped is skipped, as is one of an unknown kind.
    fn apply(&mut self, kind: u8, time: i64, fields: [u64; 7], open: &mut Opens) {
        self.end = self.end.max(time);
        let time = self.end;
        self.whole_since = self.whole_since.min(time);
        match (kind, fields) {
            (1, [id, peer, context, tag, bytes, ..]) => {
                open.insert(id, Open::Send(self.sends.len()));
                let request = Request::new(time, Subject::new(context, tag, false));
                self.sends.push(Send {
                    request,
                    peer: peer as u32,
                    bytes,
                    departed: NEVER,
                    number: 0,
                    is_eager: false,
                });
            }
            (2, [id, source, context, tag, flags, ..]) => {
                open.insert(id, Open::Receive(self.receives.len()));
                let request = Request::new(time, Subject::new(context, tag, flags & 2 != 0));
                let source = (flags & 1 == 0).then_some(source as u32);
                self.receives.push(Receive { request, source, number: 0, is_probe: flags & 4 != 0 });
            }
            (3, [id, number, manner, ..]) => {
                if let Some(&Open::Send(index)) = open.get(&id) {
                    let send = &mut self.sends[index];
                    (send.departed, send.number, send.is_eager) = (time, number, manner == 0);
                }
            }
            (4, [source, number, context, tag, bytes, manner, _]) => {
                let (subject, is_offer) = (Subject::new(context, tag, false), manner == 2);
                let arrival = Arrival { number, time, subject, bytes, is_offer, receive: None, send: None };
                self.lane(source).arrivals.push(arrival);
            }
            (5, [id, source, number, ..]) => self.pair(open.get(&id).copied(), source as u32, number),
            (6, [id, ..]) => {
                if let Some(&place) = open.get(&id) {
                    let request = self.request(place);
                    request.awaited = request.awaited.min(time);
                }
            }
            (7, [id, code, ..]) => {
                let outcome = if code == 0 { Outcome::Succeeded } else { Outcome::Failed(code as u8) };
                open.remove(&id).into_iter().for_each(|place| self.end_request(place, outcome));
            }
            (8, [peer, ..]) => self.lane(peer).opened = time,
            (9, [peer, number, ..]) => self.lane(peer).beacons_sent.push((number, time)),
            (10, [peer, number, ..]) => self.lane(peer).beacons_heard.push((number, time)),
            (11, [peer, segments, ..]) => self.retransmits.push((time, peer as u32, segments)),
            (13, _) => self.has_closed = true,
            _ => {}
        }
    }

    fn pair(&mut self, request: Option<Open>, source: u32, number: u64) {
        let Some(Open::Receive(index)) = request else {
            // Its receive is unknown, so the envelope is passed over like a declined offer.
            return self.arrival_mut(source, number).into_iter().for_each(|arrival| arrival.is_offer = true);
        };
        (self.receives[index].source, self.receives[index].number) = (Some(source), number);
        if let Some(arrival) = self.arrival_mut(source, number) {
            arrival.receive = Some(index as u32);
            self.receives[index].request.subject = arrival.subject;
        }
    }

    fn end_all(&mut self, open: &mut Opens, outcome: Outcome) {
        std::mem::take(open).into_values().for_each(|place| self.end_request(place, outcome));
    }

    fn end_request(&mut self, place: Open, outcome: Outcome) {
        let end = self.end;
        let request = self.request(place);
        (request.done, request.outcome) = (end, outcome);
    }

    fn request(&mut self, place: Open) -> &mut Request {
        match place {
            Open::Send(index) => &mut self.sends[index].request,
            Open::Receive(index) => &mut self.receives[index].request,
        }
    }

    fn lane(&mut self, peer: u64) -> &mut Lane {
        self.lanes.entry(peer as u32).or_default()
    }
}

impl Request {
    fn new(posted: i64, subject: Subject) -> Request {
        // The engine itself waits for each step of a collective.
        let awaited = if subject.is_collective { posted } else { NEVER };
        Request { posted, awaited, done: posted, subject, outcome: Outcome::Unknown }
    }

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
    fn new(context: u64, tag: u64, any_tag: bool) -> Subject {
        Subject { communicator: (context >> 32) as u32, is_collective: context & 1 == 1, any_tag, tag }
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
