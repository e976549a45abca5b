//! Carries a pickle and its out-of-band buffers as one message, with no copy of any large part.
//!
//! A head travels under the user's tag, so objects match in order like other messages. It holds a mark, a
//! number that the sender never uses again, a count of parts, and the pickle unless that is large and is the
//! first part. The parts travel on the communicator's companion with that number as their tag, where no
//! receive of the user's can take them and no other object's can come between them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use ringway::{Comm, Completed, Error, Source, Tag};

use crate::buffer::Export;
use crate::error::Failure;
use crate::memory::Memory;
use crate::operation::{Ending, Operation, Pace, Step, Yield};
use crate::request::Status;

const MARK: [u8; 8] = *b"\x89RWPKL1\n";
const HEAD_BYTES: usize = 24;

/// Bounds the receives that one head can cause.
pub(crate) const MAX_PARTS: usize = 1 << 16;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Sending {
    head: Step<Vec<u8>>,
    /// The head's, once that has ended, with what has become of the parts since.
    outcome: Option<Result<Status, Error>>,
    parts: VecDeque<Step<Export>>,
    /// The part whose failure is the outcome.
    failed: Option<Step<Export>>,
}

pub(crate) struct Receiving {
    companion: Comm,
    head: Step<Vec<u8>>,
    /// Once the head has come.
    status: Option<Status>,
    awaited: VecDeque<Step<Vec<u8>>>,
    arrived: Vec<Memory>,
}

impl Sending {
    /// `inline` is the pickle, or empty if that is the first of `parts`.
    pub(crate) fn start(
        [comm, companion]: [&Comm; 2],
        dest: usize,
        tag: u64,
        inline: &[u8],
        parts: Vec<Export>,
    ) -> Sending {
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        let head = [&MARK, &number.to_le_bytes(), &(parts.len() as u64).to_le_bytes(), inline].concat();
        let head = comm.isend(dest, tag, head);
        let parts = parts.into_iter().map(|part| Step::new(companion.isend(dest, number, part))).collect();
        Sending { head: Step::new(head), outcome: None, parts, failed: None }
    }
}

impl Operation for Sending {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        if self.outcome.is_none() {
            let outcome = self.head.advance(pace)?.map(|done| without_head(done.status));
            if outcome.is_err() {
                self.parts.iter().for_each(Step::cancel);
            }
            self.outcome = Some(outcome);
        }
        let outcome = self.outcome.as_mut()?;
        while let Some(part) = self.parts.front_mut() {
            match (part.advance(pace)?, &mut *outcome) {
                (Ok(done), Ok(status)) => status.bytes += done.status.bytes,
                (Err(error), Ok(_)) => {
                    (*outcome, self.failed) = (Err(error), self.parts.pop_front());
                    continue;
                }
                // One object is one failure.
                (_, Err(_)) => part.acknowledge(),
            }
            self.parts.pop_front();
        }
        Some(outcome.clone().map(|status| (status, Yield::Nothing)).map_err(Failure::from))
    }

    fn cancel(&mut self) {
        self.head.cancel();
    }

    fn acknowledge(&mut self) {
        self.head.acknowledge();
        self.failed.iter_mut().for_each(Step::acknowledge);
    }
}

impl Receiving {
    pub(crate) fn start([comm, companion]: [&Comm; 2], source: Source, tag: Tag) -> Receiving {
        let head = Step::new(comm.irecv_vec(source, tag));
        Receiving {
            companion: companion.clone(),
            head,
            status: None,
            awaited: VecDeque::new(),
            arrived: Vec::new(),
        }
    }

    fn open(&mut self, Completed { buffer: head, status, .. }: Completed<Vec<u8>>) -> Result<(), Failure> {
        let (number, count) = parse(&head).ok_or(Failure::NotAnObject(status))?;
        self.awaited =
            (0..count).map(|_| Step::new(self.companion.irecv_vec(status.source, number))).collect();
        self.arrived.extend((head.len() > HEAD_BYTES).then(|| Memory::new(head, HEAD_BYTES)));
        self.status = Some(without_head(status));
        Ok(())
    }
}

impl Operation for Receiving {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        if self.status.is_none()
            && let Err(failure) =
                self.head.advance(pace)?.map_err(Failure::from).and_then(|head| self.open(head))
        {
            return Some(Err(failure));
        }
        let status = self.status.as_mut()?;
        while let Some(part) = self.awaited.front_mut() {
            match part.advance(pace)? {
                Ok(done) => {
                    status.bytes += done.status.bytes;
                    self.arrived.push(Memory::new(done.buffer, 0));
                }
                Err(error) => return Some(Err(error.into())),
            }
            self.awaited.pop_front();
        }
        Some(Ok((*status, Yield::Pickle(std::mem::take(&mut self.arrived)))))
    }

    fn cancel(&mut self) {
        self.head.cancel();
    }

    /// The engine keeps no books on receives.
    fn acknowledge(&mut self) {}
}

/// The tag of the parts, and their count.
fn parse(head: &[u8]) -> Option<(u64, u64)> {
    let (number, rest) = head.strip_prefix(&MARK)?.split_first_chunk()?;
    let (count, inline) = rest.split_first_chunk()?;
    let count = u64::from_le_bytes(*count);
    (u64::from(inline.is_empty())..=MAX_PARTS as u64)
        .contains(&count)
        .then_some((u64::from_le_bytes(*number), count))
}

fn without_head(status: ringway::Status) -> Status {
    Status { bytes: status.bytes - HEAD_BYTES as u64, ..status.into() }
}
