//! Carries a pickle and its out-of-band buffers as one message, with no copy of any large part.
//!
//! A head travels under the user's tag, so objects match in order like other messages. It consists of a header and
//! the pickle, unless the pickle is large and is the first part. The parts travel on the communicator's companion,
//! where no receive of the user's can take them, each with a tag that its sender never uses again.
//!
//! Where there are parts, all the sends are synchronous. So nothing has left before the head is matched, and a
//! cancel can take everything back.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ringway::raw::{Comm, SendMode};
use ringway::{Error, NULL_RANK, Result, Source, Tag};

use crate::buffer::{Input, Output};
use crate::error::Failure;
use crate::memory::Memory;
use crate::operation::{Ending, Kind, Operation, WhenDropped};
use crate::posted::Posted;
use crate::status::Status;
use crate::task::Task;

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

/// An object whose head was taken by a receive of some other kind.
pub(crate) struct LargeObject {
    head: ringway::Status,
    part_tags: Range<u64>,
}

impl Comms {
    pub(crate) fn new(user: Comm) -> Result<Arc<Comms>> {
        Ok(Arc::new(Comms { companion: user.companion()?, user }))
    }

    /// `inline` is the pickle, or empty if that is the first of `parts`.
    pub(crate) fn send_object(
        &self,
        dest: usize,
        tag: u64,
        inline: &[u8],
        parts: Vec<Input>,
    ) -> Result<Operation> {
        let count = parts.len() as u64;
        let first_tag = NEXT_TAG.fetch_add(count, Ordering::Relaxed);
        let head = Input::from([&MARK, &first_tag.to_le_bytes(), &count.to_le_bytes(), inline].concat());
        if parts.is_empty() || dest == NULL_RANK {
            let posted = Posted::send(&self.user, dest, tag, head, SendMode::Standard)?;
            return Ok(Operation::new(posted, Kind::SmallObject));
        }
        let len_bytes = inline.len() + parts.iter().map(Input::len_bytes).sum::<usize>();
        let status = Status { source: self.user.rank(), tag, bytes: len_bytes as u64 };
        Operation::in_steps(&self.user, WhenDropped::CarryOn, || {
            let head = Posted::send(&self.user, dest, tag, head, SendMode::Synchronous)?;
            let mut sends = Vec::with_capacity(parts.len());
            for (part, tag) in parts.into_iter().zip(first_tag..) {
                let send = Posted::send(&self.companion, dest, tag, part, SendMode::Synchronous);
                sends.push(send.inspect_err(|_| sends.iter().chain([&head]).for_each(Posted::cancel))?);
            }
            Ok((head.id(), finish_sending(status, head, sends)))
        })
    }

    pub(crate) fn receive_object(self: &Arc<Self>, source: Source, tag: Tag) -> Result<Operation> {
        Operation::in_steps(&self.user, WhenDropped::PassOn, || {
            let head = Posted::receive_head(self, source, tag)?;
            let (comms, id, mut untaken) = (self.clone(), head.id(), vec![head]);
            Ok((id, async move { Ending { result: comms.receive_parts(&mut untaken).await, untaken } }))
        })
    }

    /// `receives` has the receive of the head, and gets those of the parts. None of them is taken, so if the operation
    /// is dropped, they all pass their messages on to the next receive.
    async fn receive_parts(&self, receives: &mut Vec<Posted>) -> Result<Status, Failure> {
        let head = receives[0].done().await?;
        let tags = match head.source {
            NULL_RANK => 0..0,
            _ => (receives[0].peek_message().and_then(|(head, header)| part_tags(head, header?)))
                .ok_or(Failure::NotAnObject(head))?,
        };
        let parts = LargeObject { head, part_tags: tags }.hold(self)?;
        receives.extend(parts);
        let mut result = Ok(without_header(head));
        for receive in &receives[1..] {
            let part = receive.done().await;
            result = result.and_then(|so_far| Ok(Status { bytes: so_far.bytes + part?.bytes, ..so_far }));
        }
        result
    }
}

impl LargeObject {
    /// `None` unless this receive has succeeded, and its message is the head of one.
    pub(crate) fn received_by(receive: &Posted) -> Option<LargeObject> {
        receive.peek_message().and_then(|(head, header)| LargeObject::with_head(head, header))
    }

    /// `None` unless a message that starts with these bytes is the head of one.
    fn with_head(head: ringway::Status, header: Option<[u8; HEADER_BYTES]>) -> Option<LargeObject> {
        let part_tags = part_tags(head, header?)?;
        (!part_tags.is_empty() || head.bytes >= LARGE_BYTES).then_some(LargeObject { head, part_tags })
    }

    /// Posts the receives of its parts, which lets its send end. If they are dropped with that of the head, the object goes
    /// to the next receive.
    pub(crate) fn hold(self, comms: &Comms) -> Result<Vec<Posted>> {
        let source = self.head.source.into();
        self.part_tags.map(|tag| Posted::receive_to_fit(&comms.companion, source, tag.into())).collect()
    }

    /// Lets its send end, and gives the failure of the receive that met it.
    pub(crate) fn discard(&self, comms: &Comms) -> Failure {
        for tag in self.part_tags.clone() {
            // A receive with no room discards its message, and none of the payload travels.
            let receive =
                Posted::receive(&comms.companion, self.head.source.into(), tag.into(), Output::empty());
            Task::spawn(async move { receive?.done().await });
        }
        Failure::LargeObject(self.head)
    }
}

/// A hook for a message that is thrown away after its send has ended. If it is the head of an object, the sender would not take
/// the parts back, so they are thrown away too.
pub(crate) fn discarding_parts(comms: Weak<Comms>) -> impl FnOnce(ringway::Status, &[u8]) + Send {
    move |status, message| {
        let object = LargeObject::with_head(status, message.first_chunk().copied());
        if let Some((object, comms)) = object.zip(comms.upgrade()) {
            object.discard(&comms);
        }
    }
}

/// The pickle and its out-of-band buffers, from the messages of the head and the parts.
pub(crate) fn pickle_of(messages: Vec<Vec<u8>>) -> Vec<Memory> {
    let mut messages = messages.into_iter();
    let inline =
        messages.next().filter(|head| head.len() > HEADER_BYTES).map(|head| Memory::new(head, HEADER_BYTES));
    inline.into_iter().chain(messages.map(|part| Memory::new(part, 0))).collect()
}

/// The status of an object, from that of its head. The null rank's message has no header.
pub(crate) fn without_header(head: ringway::Status) -> Status {
    Status { bytes: head.bytes.saturating_sub(HEADER_BYTES as u64), ..head.into() }
}

/// At most one send that has failed is left untaken, so that `close` reports an object only once.
async fn finish_sending(status: Status, head: Posted, parts: Vec<Posted>) -> Ending {
    let error = head.done().await.err();
    // A buffer that is too short discards the head unread, and so does a dropped communicator. That is no failure,
    // since the caller did not ask for a synchronous send. But nobody will receive the parts.
    let was_discarded =
        matches!(error, Some(Error::Discarded { .. })) || head.peek().is_some_and(|seen| seen.was_discarded);
    if was_discarded || error.is_some() {
        parts.iter().for_each(Posted::cancel);
    }
    let mut ending = Ending { result: Ok(status), untaken: Vec::new() };
    match error {
        Some(error) if !was_discarded => ending = Ending { result: Err(error.into()), untaken: vec![head] },
        _ => drop(head.take()),
    }
    let mut heeds_parts = !was_discarded;
    for part in parts {
        match part.done().await {
            // A part is discarded if the object was received, passed on, and left on a communicator that was dropped.
            Err(error) if heeds_parts && !matches!(error, Error::Cancelled | Error::Discarded { .. }) => {
                // `close` then reports this part and not the head, whose length says nothing of the object's.
                ending.untaken.pop().map(Posted::take);
                (ending, heeds_parts) = (Ending { result: Err(error.into()), untaken: vec![part] }, false);
            }
            _ => drop(part.take()),
        }
    }
    ending
}

/// If a message with this header is the head of an object: the tags of the parts.
fn part_tags(head: ringway::Status, header: [u8; HEADER_BYTES]) -> Option<Range<u64>> {
    let [MARK, first, count] = *header.as_chunks().0 else { return None };
    let (first, count) = (u64::from_le_bytes(first), u64::from_le_bytes(count));
    let lacks_pickle = head.bytes == HEADER_BYTES as u64;
    let is_valid = (u64::from(lacks_pickle)..=MAX_PARTS as u64).contains(&count);
    is_valid.then_some(first..first.checked_add(count)?)
}
