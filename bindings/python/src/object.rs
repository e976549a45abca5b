//! Carries a pickle and its out-of-band buffers as one message, with no copy of any large part.
//!
//! A head travels under the user's tag, so objects match in order like other messages. It holds a header, and the
//! pickle unless that is large and is the first part. The parts travel on the communicator's companion, where no
//! receive of the user's can take them, each with a tag that its sender never uses again.
//!
//! Where there are parts, all the sends are synchronous. So nothing has left before the head is matched, and a
//! cancel can take everything back.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ringway::{Comm, Completed, Error, NULL_RANK, Source, Tag};

use crate::buffer::Input;
use crate::error::Failure;
use crate::flight::Flight;
use crate::memory::Memory;
use crate::operation::{Ending, Operation, Pace, Single, Step, Yield};
use crate::receive::Unread;
use crate::request::{Request, Status, WhenDropped};

const MARK: [u8; 8] = *b"\x89RWPKL1\n";

/// The mark, the tag of the first part, and the count of parts.
pub(crate) const HEADER_BYTES: usize = 24;

/// Bounds the receives that one head can cause.
pub(crate) const MAX_PARTS: usize = 1 << 16;

/// Other receives take a shorter object, which is always one message, as the bytes that it is.
const LARGE_BYTES: u64 = 1 << 16;

static NEXT_TAG: AtomicU64 = AtomicU64::new(0);

/// A communicator and its companion. They are made and dropped together, so that the parts of an object that
/// nobody will receive are discarded with its head.
pub(crate) struct Comms {
    pub(crate) user: Comm,
    companion: Comm,
}

/// The send of an object that has parts.
struct Sending {
    head: Step<(Vec<u8>, bool)>,
    parts: VecDeque<Step<Input>>,
    /// What it reports if it succeeds.
    status: Status,
    /// The head's, once that has ended, unless a part has failed since.
    outcome: Option<Result<(), Error>>,
    /// The receiver threw the head away unread, as a buffer that is too short does, or a dropped communicator.
    was_discarded: bool,
    /// The part whose failure is the outcome.
    failed: Option<Step<Input>>,
}

pub(crate) struct Receiving {
    comms: Arc<Comms>,
    head: Step<Vec<u8>>,
    /// Once the head has come.
    status: Option<Status>,
    awaited: VecDeque<Step<Vec<u8>>>,
    /// The head, and then the parts.
    arrived: Vec<Unread>,
}

/// What is left of an object whose head some other receive has taken.
pub(crate) struct LargeObject {
    source: usize,
    part_tags: Range<u64>,
}

impl Comms {
    pub(crate) fn new(user: Comm) -> ringway::Result<Arc<Comms>> {
        Ok(Arc::new(Comms { companion: user.companion()?, user }))
    }

    /// `inline` is the pickle, or empty if that is the first of `parts`.
    pub(crate) fn send_object(&self, dest: usize, tag: u64, inline: &[u8], parts: Vec<Input>) -> Request {
        let count = parts.len() as u64;
        let first_tag = NEXT_TAG.fetch_add(count, Ordering::Relaxed);
        let head = [&MARK, &first_tag.to_le_bytes(), &count.to_le_bytes(), inline].concat();
        if parts.is_empty() || dest == NULL_RANK {
            return Request::new(Single::reporting(self.user.isend(dest, tag, head), without_header));
        }
        let send = |(part, tag)| Step::new(self.companion.issend(dest, tag, part));
        let parts_bytes: usize = parts.iter().map(Input::len_bytes).sum();
        let sending = Sending {
            head: Step::new(self.user.issend_noting_discard(dest, tag, head)),
            outcome: None,
            status: Status { source: self.user.rank(), tag, bytes: (inline.len() + parts_bytes) as u64 },
            parts: parts.into_iter().zip(first_tag..).map(send).collect(),
            was_discarded: false,
            failed: None,
        };
        Request::with(sending, WhenDropped::CarryOn).in_background()
    }
}

impl Operation for Sending {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        if self.outcome.is_none() {
            let head = match self.head.advance(pace)? {
                // The caller did not ask for a synchronous send, and any other would have succeeded.
                Err(Error::Discarded { .. }) => {
                    self.head.acknowledge();
                    Ok(true)
                }
                head => head.map(|done| done.buffer.1),
            };
            self.was_discarded = head == Ok(true);
            if head != Ok(false) {
                self.parts.iter().for_each(Step::cancel);
            }
            self.outcome = Some(head.map(drop));
        }
        while let Some(part) = self.parts.front_mut() {
            match part.advance(pace)? {
                // The object was received, passed on, and then left on a communicator that was dropped.
                Err(Error::Discarded { .. }) => part.acknowledge(),
                // One object is at most one failure in the report of `close`, and a part tells its size best.
                Err(error) if error != Error::Cancelled && !self.was_discarded && self.failed.is_none() => {
                    self.head.acknowledge();
                    (self.outcome, self.failed) = (Some(Err(error)), self.parts.pop_front());
                    continue;
                }
                Err(_) => part.acknowledge(),
                Ok(_) => {}
            }
            self.parts.pop_front();
        }
        Some(self.outcome.clone()?.map(|()| self.status).map_err(Failure::from))
    }

    fn cancel(&mut self) {
        self.head.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.head.acknowledge();
        self.failed.iter_mut().for_each(Step::acknowledge);
        Yield::Nothing
    }
}

impl Receiving {
    pub(crate) fn start(comms: &Arc<Comms>, source: Source, tag: Tag) -> Receiving {
        let head = Step::new(comms.user.irecv_vec(source, tag));
        Receiving { comms: comms.clone(), head, status: None, awaited: VecDeque::new(), arrived: Vec::new() }
    }

    fn open(&mut self, head: Completed<Vec<u8>>) -> Result<(), Failure> {
        let status = head.status;
        let tags = match status.source {
            NULL_RANK => Some(0..0),
            _ => head.buffer.first_chunk().and_then(|header| part_tags(header, status.bytes)),
        };
        self.arrived.push(Unread::new(&self.comms.user, head));
        let receive = |tag| Step::new(self.comms.companion.irecv_vec(status.source, tag));
        self.awaited = tags.ok_or(Failure::NotAnObject(status))?.map(receive).collect();
        self.status = Some(without_header(status));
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
                    self.arrived.push(Unread::new(&self.comms.companion, done));
                }
                Err(error) => return Some(Err(error.into())),
            }
            self.awaited.pop_front();
        }
        Some(Ok(*status))
    }

    fn cancel(&mut self) {
        self.head.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.head.acknowledge();
        let mut arrived = self.arrived.drain(..).map(Unread::read);
        let inline = arrived.next().filter(|head| head.len() > HEADER_BYTES);
        let parts = arrived.map(|part| Memory::new(part, 0));
        Yield::Pickle(inline.map(|head| Memory::new(head, HEADER_BYTES)).into_iter().chain(parts).collect())
    }
}

impl LargeObject {
    /// `None` unless the message that begins with `header` is the head of one.
    pub(crate) fn behind(header: Option<&[u8; HEADER_BYTES]>, head: ringway::Status) -> Option<LargeObject> {
        let part_tags = part_tags(header?, head.bytes)?;
        (!part_tags.is_empty() || head.bytes >= LARGE_BYTES)
            .then_some(LargeObject { source: head.source, part_tags })
    }

    /// Lets its send end. A receive with no room discards its message, and none of the payload travels.
    pub(crate) fn discard(self, comms: &Comms) {
        for tag in self.part_tags {
            Flight::new(Single::new(comms.companion.irecv(self.source, tag, Vec::<u8>::new()))).poll();
        }
    }
}

/// The tags of an object's parts, or `None` if a message of `len_bytes` with this header is no head.
fn part_tags(header: &[u8; HEADER_BYTES], len_bytes: u64) -> Option<Range<u64>> {
    let [MARK, first, count] = *header.as_chunks().0 else { return None };
    let (first, count) = (u64::from_le_bytes(first), u64::from_le_bytes(count));
    let lacks_pickle = len_bytes == HEADER_BYTES as u64;
    (u64::from(lacks_pickle)..=MAX_PARTS as u64).contains(&count).then_some(first..first.checked_add(count)?)
}

/// The null rank's message has none.
fn without_header(status: ringway::Status) -> Status {
    Status { bytes: status.bytes.saturating_sub(HEADER_BYTES as u64), ..status.into() }
}
