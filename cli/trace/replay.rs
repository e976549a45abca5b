//! Replays one rank's records. It keeps the requests and envelopes that are not finished, and hands each on as
//! soon as the file has no more to say of it.

use foldhash::HashMap;

use super::message::{Arrival, NEVER, Outcome, Receive, Request, Send};
use super::rank::Rank;
use super::record::Record;
use super::rows::Rows;

/// What one rank knows of a message.
pub(super) enum Half {
    Send(Send),
    /// The envelope of this number to this peer was an offer, and its send has left again under another.
    Declined {
        peer: u32,
        number: u64,
    },
    /// With the envelope that it took, if the file has that.
    Receive(Receive, Option<Arrival>),
    /// An envelope that no receive in the file takes.
    Unmatched(Arrival),
}

pub(super) struct Replay<'a> {
    rank: &'a Rank,
    /// The requests that are not done, by their ids.
    open: HashMap<u64, Open>,
    /// By source and number.
    unmatched: HashMap<(u32, u64), Arrival>,
    /// The number of a source's latest envelope, if that is an offer.
    offers: HashMap<u32, u64>,
    sends: u64,
    send_rows: Rows,
    receive_rows: Rows,
}

enum Open {
    Send(Send),
    Receive(Receive, Option<Arrival>),
}

impl<'a> Replay<'a> {
    pub(super) fn new(rank: &'a Rank) -> Replay<'a> {
        let (open, unmatched, offers, send_rows, receive_rows) = Default::default();
        Replay { rank, open, unmatched, offers, sends: 0, send_rows, receive_rows }
    }

    /// Adds to `finished`. A record about a request whose posting was dropped is skipped.
    pub(super) fn apply(&mut self, time: i64, record: Record, finished: &mut Vec<Half>) {
        match record {
            Record::Send { id, peer, subject, bytes } => {
                let (request, index) = (Request::new(time, subject, self.send_rows.take(time)), self.sends);
                self.sends += 1;
                let send = Send { request, index, peer, bytes, departed: NEVER, number: 0, is_eager: false };
                finished.extend(self.open.insert(id, Open::Send(send)).map(|stale| self.finish(stale)));
            }
            Record::Receive { id, source, subject, is_probe } => {
                let request = Request::new(time, subject, self.receive_rows.take(time));
                let receive = Open::Receive(Receive { request, source, number: 0, is_probe }, None);
                finished.extend(self.open.insert(id, receive).map(|stale| self.finish(stale)));
            }
            Record::Departed { id, number, is_eager } => {
                if let Some(Open::Send(send)) = self.open.get_mut(&id) {
                    if send.number != 0 {
                        finished.push(Half::Declined { peer: send.peer, number: send.number });
                    }
                    (send.departed, send.number, send.is_eager) = (time, number, is_eager);
                }
            }
            Record::Arrived { source, number, subject, bytes, is_offer } => {
                // An offer is matched at once or never.
                let offer =
                    if is_offer { self.offers.insert(source, number) } else { self.offers.remove(&source) };
                finished.extend(offer.and_then(|offer| self.withdraw(source, offer)));
                self.unmatched
                    .insert((source, number), Arrival { source, number, time, subject, bytes, is_offer });
            }
            Record::Matched { id, source, number } => finished.extend(self.pair(id, source, number)),
            Record::Awaited { id } => {
                if let Some(request) = self.open.get_mut(&id).map(Open::request) {
                    request.awaited = request.awaited.min(time);
                }
            }
            Record::Done { id, outcome } => {
                finished.extend(self.open.remove(&id).map(|open| self.end(open, time, outcome)));
            }
            Record::Gap { .. } => {
                self.end_all(time, Outcome::Unknown, finished);
                let lanes = &self.rank.lanes;
                let never_matched = self.unmatched.extract_if(|(source, number), _| {
                    lanes.get(source).is_none_or(|lane| !lane.matched_after_gap.contains(*number))
                });
                finished.extend(never_matched.map(|(_, arrival)| Half::Unmatched(arrival)));
            }
            Record::End => {
                self.end_all(time, Outcome::Pending, finished);
                finished.extend(std::mem::take(&mut self.unmatched).into_values().map(Half::Unmatched));
            }
            _ => {}
        }
    }

    /// Removes an envelope that is known never to match.
    pub(super) fn withdraw(&mut self, source: u32, number: u64) -> Option<Half> {
        self.unmatched.remove(&(source, number)).map(Half::Unmatched)
    }

    /// All that is not finished, as it stands.
    pub(super) fn unfinished(&self) -> impl Iterator<Item = Half> {
        let unmatched = self.unmatched.values().copied().map(Half::Unmatched);
        self.open.values().map(Open::half).chain(unmatched)
    }

    fn pair(&mut self, id: u64, source: u32, number: u64) -> Option<Half> {
        let arrival = self.unmatched.remove(&(source, number));
        let Some(Open::Receive(receive, taken)) = self.open.get_mut(&id) else {
            // Its receive is unknown, so the envelope is passed over like a declined offer.
            return arrival.map(|arrival| Half::Unmatched(Arrival { is_offer: true, ..arrival }));
        };
        receive.request.subject = arrival.map_or(receive.request.subject, |arrival| arrival.subject);
        (receive.source, receive.number, *taken) = (Some(source), number, arrival);
        None
    }

    fn end_all(&mut self, time: i64, outcome: Outcome, finished: &mut Vec<Half>) {
        let open = std::mem::take(&mut self.open);
        finished.extend(open.into_values().map(|open| self.end(open, time, outcome)));
    }

    fn end(&mut self, mut open: Open, time: i64, outcome: Outcome) -> Half {
        let request = open.request();
        (request.done, request.outcome) = (time, outcome);
        self.finish(open)
    }

    fn finish(&mut self, open: Open) -> Half {
        match &open {
            Open::Send(send) => self.send_rows.release(&send.request),
            Open::Receive(receive, _) => self.receive_rows.release(&receive.request),
        }
        open.half()
    }
}

impl Open {
    fn request(&mut self) -> &mut Request {
        match self {
            Open::Send(send) => &mut send.request,
            Open::Receive(receive, _) => &mut receive.request,
        }
    }

    fn half(&self) -> Half {
        match *self {
            Open::Send(send) => Half::Send(send),
            Open::Receive(receive, arrival) => Half::Receive(receive, arrival),
        }
    }
}
