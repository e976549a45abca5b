//! The timeline, in the Trace Event format that Perfetto opens.
//!
//! Each rank is a process. Each request is a slice from its posting until it is done, and an arrow runs from a
//! send to the part of its receive in which the message was there.

use std::fmt::{self, Display};
use std::io::{self, Write};

use super::job::Job;
use super::life::{Life, NEVER, Request, Span};

/// Slices of one row must not overlap. Requests beyond this many at once share a last row, as mere marks.
const ROWS: usize = 128;

/// The start of `window`, up to where it would hold more than `limit` sends.
pub(super) fn first_messages(job: &Job, window: Span, limit: usize) -> Span {
    let posted = |life: &Life| {
        let sends = life.sends.iter().filter(|send| send.request.span().within(window).is_some());
        sends.take(limit.saturating_add(1)).map(|send| send.request.posted).collect::<Vec<_>>()
    };
    let mut times: Vec<i64> = job.ranks.values().flat_map(posted).collect();
    if times.len() <= limit {
        return window;
    }
    Span { to: (*times.select_nth_unstable(limit).1 - 1).max(window.from), ..window }
}

pub(super) fn write(job: &Job, window: Span, out: &mut impl Write) -> io::Result<()> {
    let mut separator = "";
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    // Arrows are numbered by their send's place among those of all ranks.
    let firsts = job
        .ranks
        .iter()
        .scan(0, |next, (&rank, life)| Some((rank, std::mem::replace(next, *next + life.sends.len()))));
    let first_arrow: std::collections::BTreeMap<u32, usize> = firsts.collect();
    let shown = |request: &Request| request.span().within(window).is_some();

    for (&rank, life) in &job.ranks {
        // Perfetto takes process 0 for the kernel's idle task.
        let pid = u64::from(rank) + 1;
        let name = serde_json::Value::from(format!("rank {rank} on {}", life.header.host));
        write!(
            out,
            "{separator}\n{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{pid},\"args\":{{\"name\":{name}}}}}"
        )?;
        separator = ",";

        let mut rows = Rows::new(pid, 0, "sends");
        for (index, send) in life.sends.iter().enumerate().filter(|(_, send)| shown(&send.request)) {
            let (track, span) = rows.place(&send.request, out)?;
            slice(out, track, format_args!("send to {}", send.peer), span, &send.request)?;
            write!(out, r#","bytes":{}"#, send.bytes)?;
            if send.departed != NEVER && send.departed > send.request.posted {
                write!(out, r#","held_us":{}"#, Micros(send.departed - send.request.posted))?;
            }
            out.write_all(b"}}")?;
            if let Some((_, Some(_))) = job.fate(rank, send) {
                arrow(out, track, r#""s""#, first_arrow[&rank] + index, span.from)?;
            }
        }

        let mut rows = Rows::new(pid, 1, "receives");
        for receive in &life.receives {
            let origin = job.origin(life, receive);
            // An arrow has both its ends or neither.
            let sent = origin
                .and_then(|(arrival, send)| Some((arrival.send?, send?)))
                .filter(|(_, send)| shown(&send.request));
            if sent.is_none() && !shown(&receive.request) {
                continue;
            }
            let (track, span) = rows.place(&receive.request, out)?;
            let verb = if receive.is_probe { "probe" } else { "receive" };
            let source = receive.source.map_or("any".to_owned(), |source| source.to_string());
            slice(out, track, format_args!("{verb} from {source}"), span, &receive.request)?;
            let Some(((arrival, _), source)) = origin.zip(receive.source) else {
                out.write_all(b"}}")?;
                continue;
            };
            write!(out, r#","bytes":{},"arrived_us":{}}}}}"#, arrival.bytes, Micros(arrival.time))?;
            let there = arrival.time.clamp(span.from, span.to - 1);
            let (ts, dur) = (Micros(there), Micros(span.to - there));
            write!(out, ",\n{{\"ph\":\"X\",\"name\":\"matched\",{track},\"ts\":{ts},\"dur\":{dur}}}")?;
            if let Some((index, _)) = sent {
                arrow(out, track, r#""f","bp":"e""#, first_arrow[&source] + index as usize, there)?;
            }
        }

        for &(time, peer, segments) in
            life.retransmits.iter().filter(|entry| (window.from..=window.to).contains(&entry.0))
        {
            write!(out, ",\n{{\"ph\":\"i\",\"s\":\"p\",\"name\":\"retransmits to {peer}\",\"pid\":{pid},")?;
            write!(out, r#""ts":{},"args":{{"segments":{segments}}}}}"#, Micros(time))?;
        }
    }
    out.write_all(b"\n]}\n")
}

/// Leaves the event's arguments open for more.
fn slice(
    out: &mut impl Write,
    track: Track,
    name: fmt::Arguments,
    span: Span,
    request: &Request,
) -> io::Result<()> {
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

fn arrow(out: &mut impl Write, track: Track, phase: &str, id: usize, time: i64) -> io::Result<()> {
    write!(
        out,
        ",\n{{\"ph\":{phase},\"name\":\"message\",\"cat\":\"message\",\"id\":{id},{track},\"ts\":{}}}",
        Micros(time)
    )
}

/// The rows of one rank's sends, or of its receives.
struct Rows {
    first: Track,
    name: &'static str,
    /// When each is free again.
    free: Vec<i64>,
}

#[derive(Clone, Copy)]
struct Track {
    pid: u64,
    tid: u64,
}

impl Rows {
    fn new(pid: u64, group: u64, name: &'static str) -> Rows {
        Rows { first: Track { pid, tid: pid * 1000 + group * 500 }, name, free: Vec::new() }
    }

    /// Requests must come in the order of posting. The span is never empty, since an arrow needs a slice.
    fn place(&mut self, request: &Request, out: &mut impl Write) -> io::Result<(Track, Span)> {
        let from = request.posted;
        let row = self.free.iter().position(|&free| free < from).unwrap_or(self.free.len().min(ROWS));
        let track = Track { tid: self.first.tid + row as u64, ..self.first };
        if row == self.free.len() {
            self.free.push(0);
            let name = format!("{}{}", if row == ROWS { "more " } else { "" }, self.name);
            write!(
                out,
                ",\n{{\"ph\":\"M\",\"name\":\"thread_name\",{track},\"args\":{{\"name\":\"{name}\"}}}}"
            )?;
        }
        self.free[row] = if row == ROWS { from + 1 } else { request.done.max(from + 1) };
        Ok((track, Span { from, to: self.free[row] }))
    }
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
