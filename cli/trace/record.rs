//! What a trace can say. `docs/trace-format.md` numbers the kinds of record and their fields.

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
        match (kind, fields) {
            (1, [id, peer, context, tag, bytes, ..]) => {
                Record::Send { id, peer: peer as u32, subject: Subject::new(context, tag, false), bytes }
            }
            (2, [id, source, context, tag, flags, ..]) => Record::Receive {
                id,
                source: (flags & 1 == 0).then_some(source as u32),
                subject: Subject::new(context, tag, flags & 2 != 0),
                is_probe: flags & 4 != 0,
            },
            (3, [id, number, manner, ..]) => Record::Departed { id, number, is_eager: manner == 0 },
            (4, [source, number, context, tag, bytes, manner, _]) => {
                let subject = Subject::new(context, tag, false);
                Record::Arrived { source: source as u32, number, subject, bytes, is_offer: manner == 2 }
            }
            (5, [id, source, number, ..]) => Record::Matched { id, source: source as u32, number },
            (6, [id, ..]) => Record::Awaited { id },
            (7, [id, 0, ..]) => Record::Done { id, outcome: Outcome::Succeeded },
            (7, [id, code, ..]) => Record::Done { id, outcome: Outcome::Failed(code as u8) },
            (8, [peer, ..]) => Record::LinkOpened { peer: peer as u32 },
            (9, [peer, number, ..]) => Record::BeaconSent { peer: peer as u32, number },
            (10, [peer, number, ..]) => Record::BeaconHeard { peer: peer as u32, number },
            (11, [peer, segments, ..]) => Record::Retransmits { peer: peer as u32, segments },
            (13, _) => Record::Closed,
            _ => Record::Alive,
        }
    }
}
