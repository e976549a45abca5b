//! What the applications of a job asked for and were told, as seen from outside the engines.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::buffer::{is_blank, payload};
use super::{narrate, threads};
use crate::{Error, Status};

/// Clones share it.
#[derive(Clone)]
pub(super) struct History(pub(super) Rc<RefCell<Annals>>);

pub(super) struct Annals {
    /// A send's index is its message's number.
    pub(super) records: Vec<Record>,
    /// By rank.
    pub(super) exits: Vec<Exit>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Exit {
    /// The moment before it began to leave.
    pub(super) began: Option<u64>,
    pub(super) is_over: bool,
    pub(super) way: Way,
}

/// How a rank leaves its job. All but a plain close may look like a death.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Way {
    #[default]
    Close,
    CloseWithin(Duration),
    /// It drops its engine, as a `?` does.
    Drop,
}

/// One request. Its times are [moments](threads::moment).
#[derive(Debug)]
pub(super) struct Record {
    pub(super) rank: usize,
    pub(super) comm: usize,
    pub(super) call: Call,
    /// When it took effect.
    pub(super) posted: u64,
    /// No later than its first cancel.
    pub(super) withdrawn: Option<u64>,
    /// No earlier than its end, if that has been seen.
    pub(super) ended: u64,
    pub(super) end: End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Send {
        dest: usize,
        tag: u64,
        len_bytes: usize,
        synchronous: bool,
    },
    Receive(Wish),
    /// `is_held` lasts until the message is fetched or dropped.
    Claim {
        wish: Wish,
        is_held: bool,
    },
    Probe(Wish),
    /// Receives the claimed message with this number.
    Fetch(usize),
}

/// A source and a tag, or any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Wish {
    pub(super) source: Option<usize>,
    pub(super) tag: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum End {
    Pending,
    /// It sent, took or saw the message with this number.
    With(usize),
    Failed(Error),
    /// Its handle was dropped, and its buffer does not tell. Or it was a probe that found nothing.
    Unknown,
}

impl History {
    pub(super) fn new(size: usize) -> History {
        History(Rc::new(RefCell::new(Annals { records: Vec::new(), exits: vec![Exit::default(); size] })))
    }

    /// Records a call that this thread is about to make.
    pub(super) fn begin(&self, rank: usize, comm: usize, call: Call) -> usize {
        let records = &mut self.0.borrow_mut().records;
        let (history, index) = (self.clone(), records.len());
        records.push(Record {
            rank,
            comm,
            call,
            posted: u64::MAX,
            withdrawn: None,
            ended: u64::MAX,
            end: End::Pending,
        });
        threads::at_next_lock(move || history.change(index, |record| record.posted = threads::moment()));
        index
    }

    /// The nearest length that no other message of this route and tag has, so that a status names one message.
    pub(super) fn unique_len(&self, [source, dest, comm]: [usize; 3], tag: u64, len_bytes: usize) -> usize {
        let is_free = |&len_bytes: &usize| self.find([source, dest, comm], tag, len_bytes).is_none();
        (len_bytes..).find(is_free).expect("lengths do not run out")
    }

    pub(super) fn withdraw(&self, index: usize) {
        self.change(index, |record| record.withdrawn = record.withdrawn.or(Some(threads::moment())));
    }

    pub(super) fn release_claim(&self, index: usize) -> usize {
        let record = &mut self.0.borrow_mut().records[index];
        let (Call::Claim { is_held, .. }, End::With(message)) = (&mut record.call, &record.end) else {
            unreachable!("{record:?} claimed nothing")
        };
        *is_held = false;
        *message
    }

    /// Records an outcome, and checks the status and a receive's buffer against what was sent.
    pub(super) fn finish(&self, index: usize, outcome: Result<Status, Error>, filled: Option<&[u8]>) {
        let Record { rank, comm, call, .. } = self.0.borrow().records[index];
        let identify = |source, tag, len_bytes: u64| {
            let dest = if let Call::Send { dest, .. } = call { dest } else { rank };
            let found = self.find([source, dest, comm], tag, len_bytes as usize);
            found.unwrap_or_else(|| panic!("request {index} names a message that nobody sent: {outcome:?}"))
        };
        let end = match outcome {
            Ok(Status { source, tag, bytes }) => {
                let message = identify(source, tag, bytes);
                let holds_it = filled.is_none_or(|filled| holds(filled, message, bytes as usize));
                assert!(holds_it, "request {index} succeeded with other bytes than message {message} has");
                End::With(message)
            }
            Err(Error::Truncated { rank: source, tag, length, .. }) => {
                let filled = filled.expect("only a receive is truncated");
                assert!(
                    is_blank(filled) && filled.len() < length as usize,
                    "request {index} was wrongly truncated"
                );
                End::With(identify(source, tag, length))
            }
            Err(ref error) => {
                let may_hold_part = matches!(error, Error::PeerLost { .. } | Error::Closed);
                assert!(
                    may_hold_part || filled.is_none_or(is_blank),
                    "request {index} has bytes, but {error}"
                );
                End::Failed(error.clone())
            }
        };
        self.end(index, threads::moment(), end);
    }

    /// Works out from its buffer what became of a request whose handle was dropped.
    pub(super) fn finish_abandoned(&self, index: usize, moment: u64, contents: &[u8]) {
        let annals = self.0.borrow();
        let Record { rank, call, .. } = annals.records[index];
        let is_there = |(message, record): (usize, &Record)| matches!(record.call, Call::Send { dest, len_bytes, .. } if dest == rank && holds(contents, message, len_bytes));
        let end = match call {
            Call::Send { .. } => End::Unknown,
            _ => annals.records.iter().enumerate().position(is_there).map_or(End::Unknown, End::With),
        };
        drop(annals);
        self.end(index, moment, end);
    }

    pub(super) fn end(&self, index: usize, moment: u64, end: End) {
        self.change(index, |record| {
            assert_eq!(record.end, End::Pending, "request {index} ended twice");
            (record.ended, record.end) = (moment, end);
        });
    }

    pub(super) fn change_exit(&self, rank: usize, change: impl FnOnce(&mut Exit)) {
        let exit = &mut self.0.borrow_mut().exits[rank];
        change(exit);
        narrate(format_args!("rank {rank}: {exit:?}"));
    }

    fn change(&self, index: usize, change: impl FnOnce(&mut Record)) {
        let record = &mut self.0.borrow_mut().records[index];
        change(record);
        narrate(format_args!("request {index}: {record:?}"));
    }

    fn find(&self, route: [usize; 3], wanted_tag: u64, wanted_bytes: usize) -> Option<usize> {
        self.0.borrow().records.iter().position(|record| {
            matches!(record.call, Call::Send { dest, tag, len_bytes, .. }
                if len_bytes == wanted_bytes && tag == wanted_tag && [record.rank, dest, record.comm] == route)
        })
    }
}

fn holds(buffer: &[u8], message: usize, len_bytes: usize) -> bool {
    buffer
        .split_at_checked(len_bytes)
        .is_some_and(|(start, rest)| start == payload(message, len_bytes) && is_blank(rest))
}
