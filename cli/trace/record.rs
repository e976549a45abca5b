//! The records of a trace, with their fields named.

use ringway::LaneKind;
use ringway::trace_format::{self, ANY_SOURCE, ANY_TAG, Kind, Manner, PROBE};

use super::message::{Outcome, Subject};

/// An `id` names a request until it is done.
#[derive(Clone, Copy)]
pub(super) enum Record {
    Send {
        id: u64,
        peer: u32,
        subject: Subject,
        bytes: u64,
    },
    Receive {
        id: u64,
        source: Option<u32>,
        subject: Subject,
        is_probe: bool,
    },
    Departed {
        id: u64,
        number: u64,
        is_eager: bool,
    },
    Arrived {
        source: u32,
        number: u64,
        subject: Subject,
        bytes: u64,
        is_offer: bool,
    },
    Matched {
        id: u64,
        source: u32,
        number: u64,
    },
    Awaited {
        id: u64,
    },
    Done {
        id: u64,
        outcome: Outcome,
    },
    LinkOpened {
        peer: u32,
        kind: LaneKind,
    },
    BeaconSent {
        peer: u32,
        number: u64,
    },
    BeaconHeard {
        peer: u32,
        number: u64,
    },
    Retransmits {
        peer: u32,
        segments: u64,
    },
    /// Also any kind that this command does not know.
    Alive,
    Closed,
    /// Not in the file: so many records were dropped here.
    Gap {
        records: u64,
    },
    /// Not in the file: nothing follows.
    End,
}

impl Record {
    /// The fields that it lacks in the file are zero.
    pub(super) fn new(kind: u8, fields: [u64; 7]) -> Record {
        let Some(kind) = Kind::from_number(kind.into()) else { return Record::Alive };
        match (kind, fields) {
            (Kind::Send, [id, peer, context, tag, bytes, ..]) => {
                Record::Send { id, peer: peer as u32, subject: Subject::new(context, tag, false), bytes }
            }
            (Kind::Receive, [id, source, context, tag, flags, ..]) => Record::Receive {
                id,
                source: (flags & ANY_SOURCE == 0).then_some(source as u32),
                subject: Subject::new(context, tag, flags & ANY_TAG != 0),
                is_probe: flags & PROBE != 0,
            },
            (Kind::Departed, [id, number, manner, ..]) => {
                Record::Departed { id, number, is_eager: manner == Manner::Eager as u64 }
            }
            (Kind::Arrived, [source, number, context, tag, bytes, manner, _]) => {
                let subject = Subject::new(context, tag, false);
                Record::Arrived {
                    source: source as u32,
                    number,
                    subject,
                    bytes,
                    is_offer: manner == Manner::Offered as u64,
                }
            }
            (Kind::Matched, [id, source, number, ..]) => {
                Record::Matched { id, source: source as u32, number }
            }
            (Kind::Awaited, [id, ..]) => Record::Awaited { id },
            (Kind::Done, [id, code, ..]) => {
                let outcome = match trace_format::Outcome::from_number(code) {
                    Some(trace_format::Outcome::Succeeded) => Outcome::Succeeded,
                    failure => Outcome::Failed(failure.unwrap_or(trace_format::Outcome::Failed)),
                };
                Record::Done { id, outcome }
            }
            (Kind::LinkOpened, [peer, is_shared, ..]) => {
                let kind = if is_shared == 1 { LaneKind::SharedMemory } else { LaneKind::Tcp };
                Record::LinkOpened { peer: peer as u32, kind }
            }
            (Kind::BeaconSent, [peer, number, ..]) => Record::BeaconSent { peer: peer as u32, number },
            (Kind::BeaconHeard, [peer, number, ..]) => Record::BeaconHeard { peer: peer as u32, number },
            (Kind::Retransmits, [peer, segments, ..]) => Record::Retransmits { peer: peer as u32, segments },
            (Kind::Closed, _) => Record::Closed,
            _ => Record::Alive,
        }
    }
}
