//! Replays one rank's records into its [`Life`]. `docs/trace-format.md` numbers their kinds and fields.

use super::file::{Entry, Header, TraceFile};
use super::life::{Arrival, Lane, Life, NEVER, Outcome, Receive, Request, Send, Subject};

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
}
