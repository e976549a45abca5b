//! The sending half of one shared lane: its ring, and what waits for room in it.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::sync::Arc;

use ringway_protocol::{Advice, Chunk, Class, Frame, Rank};
use ringway_transport::{Handle, Region};

use super::doorbell::Priority;
use super::link::{DOORBELL, Link};
use super::record::{self, HEAD_BYTES, Head};
use super::ring::RingWriter;
use super::stores::Stores;
use crate::requests::Pin;

/// Both sides copy anything longer with the engine's lock free. It is written in pieces, so that the reader can start on it.
pub(super) const LOCKED_COPY_BYTES: usize = 8 << 10;

/// A payload is cut into this many pieces, if their length is then between that and this. More pieces gained a lone message
/// nothing, and cost a stream up to a third of its speed.
const PIECES: usize = 2;
const LONGEST_PIECE_BYTES: usize = 64 << 10;

pub(crate) struct Lane {
    /// It is away while a thread writes with the lock free.
    ring: Option<RingWriter>,
    stores: Stores,
    link: Arc<Link>,
    queue: VecDeque<Item>,
    /// The ring is full, and the reader will say when it is not.
    is_blocked: bool,
    /// The endpoint may have chunks for it.
    has_chunks: bool,
    /// The socket is ended once the queue is written.
    hangs_up: bool,
    has_passed_pool: bool,
    /// By class: the peer sends nothing until our next grant.
    awaits_grant: [bool; Class::ALL.len()],
    /// Frames that the peer has called for since its ring was last written.
    unread_answers: u64,
}

/// A head and its payload, on their way into the ring.
pub(super) struct Item {
    /// Taken once it is written.
    head: Option<Head>,
    rest: Region,
    piece_bytes: usize,
    priority: Priority,
    /// The file of our pool, if the peer needs that first.
    pool_file: Option<Handle>,
    pin: Option<Pin>,
    chunk: Option<Chunk>,
}

/// One item, and the ring, while a thread writes with the lock free.
pub(crate) struct Copy {
    link: Arc<Link>,
    ring: RingWriter,
    stores: Stores,
    item: Item,
}

impl Lane {
    /// The ring must be that of the link.
    pub(super) fn new(link: Arc<Link>, ring: RingWriter) -> Lane {
        Lane {
            ring: Some(ring),
            stores: Stores::default(),
            link,
            queue: VecDeque::new(),
            is_blocked: false,
            has_chunks: false,
            hangs_up: false,
            has_passed_pool: false,
            awaits_grant: [true; Class::ALL.len()],
            unread_answers: 0,
        }
    }

    #[inline]
    pub(super) fn link(&self) -> &Arc<Link> {
        &self.link
    }

    pub(crate) fn mapped_bytes(&self) -> usize {
        self.link.mapped_bytes()
    }

    pub(crate) fn unread_answers(&self) -> u64 {
        self.unread_answers
    }

    /// It must be asked once for each frame, in order.
    #[inline(always)]
    fn priority_of(&mut self, frame: &Frame) -> Priority {
        match *frame {
            Frame::Eager { .. } => Priority::Eager,
            Frame::Pong => Priority::Quiet,
            Frame::Grant { class, .. } if !std::mem::take(&mut self.awaits_grant[class as usize]) => {
                Priority::Quiet
            }
            Frame::Supply { class, advice: Advice::Hold, .. } => {
                self.awaits_grant[class as usize] = true;
                Priority::Urgent
            }
            _ => Priority::Urgent,
        }
    }

    /// Writes a frame and its payload as one record, if they are short, fit, and are next. If so, it gives the priority to
    /// notify the peer with.
    ///
    /// # Safety
    /// The payload must be readable.
    #[inline(always)]
    pub(super) unsafe fn write_whole(&mut self, frame: &Frame, payload: Region) -> Option<Priority> {
        let ring =
            self.ring.as_mut().filter(|_| self.queue.is_empty() && payload.len() <= LOCKED_COPY_BYTES)?;
        let room = ring.reserve_exactly(HEAD_BYTES + payload.len())?;
        // SAFETY: the link keeps the ring, and the caller vouches for the payload.
        let (kind, head_bytes) = unsafe { record::write_frame(frame, room) };
        // SAFETY: likewise.
        unsafe { room.after(head_bytes).copy_forward(payload) };
        ring.commit(kind, head_bytes + payload.len());
        ring.write_ahead(head_bytes + payload.len());
        Some(self.priority_of(frame))
    }

    /// Queues a frame, and returns whether that makes the lane due for a write.
    pub(super) fn push_frame(&mut self, frame: Frame, send: Option<Pin>, is_answer: bool) -> bool {
        let priority = self.priority_of(&frame);
        self.unread_answers += u64::from(is_answer);
        let payload =
            send.as_ref().map_or(Region::EMPTY, |pin| pin.memory().first(frame.payload_bytes() as usize));
        self.push(Item { priority, ..Item::new(Head::Frame(frame), payload, send) })
    }

    /// The same for a chunk, which is lent or else has this payload.
    pub(super) fn push_chunk(
        &mut self,
        head: Head,
        payload: Region,
        send: Pin,
        pool_file: Option<Handle>,
    ) -> bool {
        let (Head::Chunk(chunk) | Head::Loan(chunk, _)) = head else { unreachable!("a frame is no chunk") };
        let pool_file = pool_file.filter(|_| !std::mem::replace(&mut self.has_passed_pool, true));
        self.push(Item { chunk: Some(chunk), pool_file, ..Item::new(head, payload, Some(send)) })
    }

    pub(super) fn set_has_chunks(&mut self, has_chunks: bool) {
        self.has_chunks = has_chunks;
    }

    /// Whether it has chunks, and nothing before them.
    pub(super) fn wants_chunk(&self) -> bool {
        self.has_chunks && self.queue.is_empty() && self.ring.is_some()
    }

    pub(super) fn is_due(&self) -> bool {
        !self.queue.is_empty() && !self.is_blocked && self.ring.is_some()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Looks whether the reader has made room.
    pub(super) fn check_room(&mut self) {
        self.is_blocked = self.is_blocked && !self.ring.as_mut().is_some_and(RingWriter::has_room);
    }

    pub(super) fn begin_copy(&mut self) -> Option<Copy> {
        let ring = self.is_due().then(|| self.ring.take())??;
        self.unread_answers = self.unread_answers.min(self.queue.len() as u64 - 1);
        Some(Copy { link: self.link.clone(), ring, stores: self.stores, item: self.queue.pop_front()? })
    }

    /// Takes the ring back, and gives the item if it is written whole.
    pub(super) fn end_copy(&mut self, Copy { ring, stores, item, .. }: Copy) -> Option<Item> {
        (self.ring, self.stores) = (Some(ring), stores);
        if item.is_written() {
            self.end_socket_if_due();
            return Some(item);
        }
        self.queue.push_front(item);
        // Another thread may have taken the news of room while the ring was away.
        self.is_blocked = true;
        self.check_room();
        None
    }

    pub(crate) fn hang_up(&mut self) {
        self.hangs_up = true;
        self.end_socket_if_due();
    }

    /// Ends the lane now, and gives what will never be written.
    pub(super) fn close(self) -> impl Iterator<Item = Item> {
        self.link.end();
        self.queue.into_iter()
    }

    fn push(&mut self, item: Item) -> bool {
        self.queue.push_back(item);
        self.queue.len() == 1 && self.is_due()
    }

    fn end_socket_if_due(&self) {
        if self.hangs_up && self.queue.is_empty() && self.ring.is_some() {
            self.link.socket().shutdown(Shutdown::Write);
        }
    }
}

impl Item {
    fn new(head: Head, payload: Region, pin: Option<Pin>) -> Item {
        let piece_bytes = payload.len().div_ceil(PIECES).clamp(LOCKED_COPY_BYTES, LONGEST_PIECE_BYTES);
        let (priority, pool_file, chunk) = (Priority::Urgent, None, None);
        Item { head: Some(head), rest: payload, piece_bytes, priority, pool_file, pin, chunk }
    }

    pub(super) fn is_written(&self) -> bool {
        self.head.is_none() && self.rest.is_empty()
    }

    /// The pin on its send if it has one, and its chunk if it is one. A frame that has a pin is its send's last.
    pub(super) fn into_send(self) -> Option<(Pin, Option<Chunk>)> {
        Some((self.pin?, self.chunk))
    }
}

impl Copy {
    pub(super) fn peer(&self) -> Rank {
        self.link.peer()
    }

    pub(super) fn into_item(self) -> Item {
        self.item
    }

    /// Writes until the item is in the ring, or the ring is full.
    pub(super) fn perform(&mut self) {
        let Copy { link, ring, stores, item } = self;
        if let Some(file) = item.pool_file.take() {
            // If this fails, the peer hands the loan back.
            let _ = link.sharing().pass(link.socket().handle(), &[DOORBELL], &[file]);
        }
        while !item.is_written() {
            let piece_bytes = item.rest.len().min(item.piece_bytes).min(ring.longest_body_bytes());
            let Some(room) = ring.reserve(piece_bytes + if item.head.is_some() { HEAD_BYTES } else { 0 })
            else {
                if ring.await_room() {
                    continue;
                }
                return link.notify_and_wake(Priority::Urgent);
            };
            // SAFETY: the link keeps the ring, and the pin the payload.
            let (kind, left, piece) = unsafe {
                let (kind, head_bytes) = item.head.take().map_or((record::MORE, 0), |head| head.write(room));
                let left = room.after(head_bytes);
                let piece = item.rest.first(piece_bytes.min(left.len()));
                stores.write(left, piece);
                (kind, left.after(piece.len()), piece)
            };
            item.rest = item.rest.after(piece.len());
            ring.commit(kind, room.len() - left.len());
            // Notifying waits for the copy to reach the cache, and the reader is awake after the first piece.
            if kind != record::MORE || item.is_written() {
                link.notify_and_wake(item.priority);
            }
        }
    }
}
