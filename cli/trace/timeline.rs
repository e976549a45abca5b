//! The timeline, in the Trace Event format that Perfetto opens.
//!
//! Each rank is a process. Each request is a slice from its posting until it is done, and an arrow runs from a
//! send to the part of its receive in which the message was there.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::{self, Write};

use foldhash::HashSet;

use super::job::Job;
use super::message::{Arrival, Message, NEVER, Receive, Request, Send, Span};
use super::rank;
use super::record::Record;
use super::rows::SHARED_ROW;

/// Writes each message as it comes, since the format lets events be in any order.
pub(super) struct Timeline<W> {
    out: W,
    window: Span,
    /// Arrows are numbered by their send's place among those of all ranks.
    first_arrow: BTreeMap<u32, u64>,
    named_tracks: HashSet<Track>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Track {
    pid: u64,
    tid: u64,
}

/// Each has its own rows.
#[derive(Clone, Copy)]
enum Group {
    Sends,
    Receives,
}

/// The start of `window`, up to where it would hold more than `limit` sends.
pub(super) fn first_messages(job: &Job, window: Span, limit: usize) -> Span {
    if job.ranks.values().map(|rank| rank.sends).sum::<u64>() <= limit as u64 {
        return window;
    }
    let mut records = rank::interleave(&job.ranks).take_while(|&(_, time, _)| time <= window.to).peekable();
    let mut pending = HashSet::default();
    while let Some((rank, _, record)) = records.next_if(|&(_, time, _)| time < window.from) {
        match record {
            Record::Send { id, .. } => _ = pending.insert((rank, id)),
            Record::Done { id, .. } => _ = pending.remove(&(rank, id)),
            Record::Gap { .. } | Record::End => pending.retain(|&(sender, _)| sender != rank),
            _ => {}
        }
    }
    let Some(room) = limit.checked_sub(pending.len()) else { return Span { to: window.from, ..window } };
    let too_many = records.filter(|(.., record)| matches!(record, Record::Send { .. })).nth(room);
    too_many.map_or(window, |(_, time, _)| Span { to: (time - 1).max(window.from), ..window })
}

impl<W: Write> Timeline<W> {
    pub(super) fn begin(job: &Job, window: Span, mut out: W) -> io::Result<Timeline<W>> {
        let (mut separator, mut first_arrow, mut arrows) = ("", BTreeMap::new(), 0);
        out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        for (&rank, file) in &job.ranks {
            let (pid, name) =
                (pid(rank), serde_json::Value::from(format!("rank {rank} on {}", file.header().host)));
            write!(
                out,
                "{separator}\n{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{pid},\"args\":{{\"name\":{name}}}}}"
            )?;
            first_arrow.insert(rank, arrows);
            (separator, arrows) = (",", arrows + file.sends);
        }
        Ok(Timeline { out, window, first_arrow, named_tracks: HashSet::default() })
    }

    pub(super) fn add(&mut self, message: &Message) -> io::Result<()> {
        let window = self.window;
        let shown = |request: &Request| request.span().within(window).is_some();
        // An arrow has both its ends or neither.
        let mut arrow = None;
        if let Some((sender, send)) = message.sent().filter(|(_, send)| shown(&send.request)) {
            arrow = message.receive.map(|_| self.first_arrow[&sender] + send.index);
            self.send(sender, send, arrow)?;
        }
        match &message.receive {
            Some(receive) if arrow.is_some() || shown(&receive.request) => {
                self.receive(message.receiver, receive, message.arrival, arrow)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn add_retransmits(
        &mut self,
        rank: u32,
        time: i64,
        peer: u32,
        segments: u64,
    ) -> io::Result<()> {
        if !self.window.contains(time) {
            return Ok(());
        }
        let pid = pid(rank);
        write!(self.out, ",\n{{\"ph\":\"i\",\"s\":\"p\",\"name\":\"retransmits to {peer}\",\"pid\":{pid},")?;
        write!(self.out, r#""ts":{},"args":{{"segments":{segments}}}}}"#, Micros(time))
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()
    }

    fn send(&mut self, rank: u32, send: &Send, arrow: Option<u64>) -> io::Result<()> {
        let track = self.track(rank, Group::Sends, send.request.row)?;
        self.slice(track, format_args!("send to {}", send.peer), &send.request)?;
        write!(self.out, r#","bytes":{}"#, send.bytes)?;
        if send.departed != NEVER && send.departed > send.request.posted {
            write!(self.out, r#","held_us":{}"#, Micros(send.departed - send.request.posted))?;
        }
        self.out.write_all(b"}}")?;
        arrow.map_or(Ok(()), |id| self.arrow(track, r#""s""#, id, send.request.posted))
    }

    fn receive(
        &mut self,
        rank: u32,
        receive: &Receive,
        arrival: Option<Arrival>,
        arrow: Option<u64>,
    ) -> io::Result<()> {
        let track = self.track(rank, Group::Receives, receive.request.row)?;
        let verb = if receive.is_probe { "probe" } else { "receive" };
        let source = receive.source.map_or("any".to_owned(), |source| source.to_string());
        self.slice(track, format_args!("{verb} from {source}"), &receive.request)?;
        let Some(arrival) = arrival else { return self.out.write_all(b"}}") };
        write!(self.out, r#","bytes":{},"arrived_us":{}}}}}"#, arrival.bytes, Micros(arrival.time))?;
        let span = receive.request.slice();
        let there = arrival.time.clamp(span.from, span.to - 1);
        let (ts, dur) = (Micros(there), Micros(span.to - there));
        write!(self.out, ",\n{{\"ph\":\"X\",\"name\":\"matched\",{track},\"ts\":{ts},\"dur\":{dur}}}")?;
        arrow.map_or(Ok(()), |id| self.arrow(track, r#""f","bp":"e""#, id, there))
    }

    /// Names it when it is first used.
    fn track(&mut self, rank: u32, group: Group, row: u8) -> io::Result<Track> {
        let track = Track { pid: pid(rank), tid: pid(rank) * 1000 + group as u64 * 500 + u64::from(row) };
        if self.named_tracks.insert(track) {
            let (more, name) =
                (if row == SHARED_ROW { "more " } else { "" }, ["sends", "receives"][group as usize]);
            write!(
                self.out,
                ",\n{{\"ph\":\"M\",\"name\":\"thread_name\",{track},\"args\":{{\"name\":\"{more}{name}\"}}}}"
            )?;
        }
        Ok(track)
    }

    /// Leaves the event's arguments open for more.
    fn slice(&mut self, track: Track, name: fmt::Arguments, request: &Request) -> io::Result<()> {
        let (out, span) = (&mut self.out, request.slice());
        let (ts, dur) = (Micros(span.from), Micros(span.to - span.from));
        write!(out, ",\n{{\"ph\":\"X\",\"name\":\"{name}\",{track},\"ts\":{ts},\"dur\":{dur},")?;
        write!(out, r#""args":{{"subject":"{}","outcome":"{}""#, request.subject, request.outcome)?;
        if span.to < request.done {
            write!(out, r#","took_us":{}"#, Micros(request.done - request.posted))?;
        }
        if request.awaited < request.done {
            write!(out, r#","waited_us":{}"#, Micros(request.done - request.awaited))?;
        }
        Ok(())
    }

    fn arrow(&mut self, track: Track, phase: &str, id: u64, time: i64) -> io::Result<()> {
        write!(
            self.out,
            ",\n{{\"ph\":{phase},\"name\":\"message\",\"cat\":\"message\",\"id\":{id},{track},\"ts\":{}}}",
            Micros(time)
        )
    }
}

/// Perfetto takes process 0 for the kernel's idle task.
fn pid(rank: u32) -> u64 {
    u64::from(rank) + 1
}

impl Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#""pid":{},"tid":{}"#, self.pid, self.tid)
    }
}

/// Nanoseconds, not below zero, written as microseconds.
struct Micros(i64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
