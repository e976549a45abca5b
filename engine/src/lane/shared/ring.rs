//! A ring of records in shared memory, with one writer and one reader.
//!
//! A record begins on a cache line, with a word that holds its number, kind and length. That word is written last, so the
//! reader polls the very line that brings a short message. A record that begins near the end runs on into a few spare
//! bytes, and the next begins at the start.
//!
//! Each side keeps its own position. Whatever the other writes can spoil the records, but lead to no access outside the
//! ring.

use std::sync::atomic::{AtomicU64, Ordering};

use ringway_protocol::Violation;
use ringway_transport::Region;

use super::board::APART_BYTES;
use super::doorbell::Room;

pub(super) const LINE_BYTES: usize = 64;
const HEADER_BYTES: usize = 8;
const SPARE_BYTES: usize = 2 * LINE_BYTES;

/// Wherever a record begins, it may have a body this long.
pub(super) const SURE_BODY_BYTES: usize = LINE_BYTES + SPARE_BYTES - HEADER_BYTES;

/// How far ahead each side fetches lines while records are short. Further ahead, they take lines from each other.
const WRITE_AHEAD_BYTES: usize = 4 * LINE_BYTES;
const READ_AHEAD_BYTES: usize = 2 * LINE_BYTES;

/// Before the records lie a word for each side of [`Room`].
const WORDS_BYTES: usize = 2 * APART_BYTES;

/// The shortest and the longest capacity. A header has 24 bits for a length.
pub(super) const CAPACITIES: std::ops::RangeInclusive<usize> = 1 << 10..=1 << 24;

pub(super) struct RingWriter {
    cursor: Cursor,
    /// The position up to which the reader is known to have made room.
    limit: u64,
    /// How many bytes lie before both that and the end of the ring.
    free_bytes: usize,
}

pub(super) struct RingReader {
    cursor: Cursor,
    /// The position that the writer has been told.
    freed: u64,
    /// It is told again after so many bytes.
    batch_bytes: u64,
}

/// A record that has been written, and not consumed.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub(super) kind: u8,
    /// The writer may still change these bytes.
    pub(super) body: Region,
}

/// The place of the next record.
struct Cursor {
    memory: Region,
    capacity: usize,
    /// From the next record to the end of the ring.
    rest: Region,
    /// How many bytes lie before it, over all laps.
    position: u64,
    number: u32,
}

/// The memory that a ring of this capacity takes.
pub(super) fn ring_bytes(capacity: usize) -> usize {
    WORDS_BYTES + capacity.next_multiple_of(APART_BYTES) + SPARE_BYTES
}

impl RingWriter {
    /// # Safety
    /// The memory must be aligned to a line, and stay mapped for as long as this is used.
    pub(super) unsafe fn new(memory: Region, capacity: usize) -> RingWriter {
        RingWriter { cursor: Cursor::new(memory, capacity), limit: capacity as u64, free_bytes: capacity }
    }

    /// The longest body that a record may have.
    #[inline]
    pub(super) fn longest_body_bytes(&self) -> usize {
        self.cursor.capacity / 4
    }

    /// Room for the next record's body, unless the ring is too full. At the end of the ring it may be shorter than wanted,
    /// down to [`SURE_BODY_BYTES`].
    #[inline(never)]
    pub(super) fn reserve(&mut self, wanted_bytes: usize) -> Option<Region> {
        let body = self.cursor.body(wanted_bytes.min(self.cursor.longest_body_bytes()));
        let end = self.cursor.position + self.cursor.stride(body.len()) as u64;
        let fits = end <= self.limit || end <= self.update_limit();
        self.free_bytes = self.cursor.rest.len().min((self.limit - self.cursor.position) as usize);
        fits.then_some(body)
    }

    /// The same, but it gives nothing if the body would be shorter.
    #[inline(always)]
    pub(super) fn reserve_exactly(&mut self, len_bytes: usize) -> Option<Region> {
        let fits = HEADER_BYTES + len_bytes <= self.free_bytes || self.reserve(len_bytes)?.len() == len_bytes;
        fits.then(|| self.cursor.body(len_bytes))
    }

    /// Publishes a record whose body has been written to the start of what was reserved.
    #[inline(always)]
    pub(super) fn commit(&mut self, kind: u8, body_bytes: usize) {
        let (header, number) = (self.cursor.header(), self.cursor.number);
        self.free_bytes = self.free_bytes.saturating_sub(self.cursor.advance(body_bytes));
        // SAFETY: both lie in the ring.
        let [header, next] = [header, self.cursor.header()].map(|word| unsafe { AtomicU64::from_ptr(word) });
        // The reader looks there next, where a payload of the last lap may by chance look like a header. Clearing the word
        // every time would cost a second cache line.
        if next.load(Ordering::Relaxed) as u32 == self.cursor.number {
            next.store((!self.cursor.number).into(), Ordering::Relaxed);
        }
        header
            .store(u64::from(number) | u64::from(kind) << 32 | (body_bytes as u64) << 40, Ordering::Release);
    }

    /// Starts to take the lines of a later record from the reader's core, if that is as long as this one. Otherwise each
    /// short record would wait for them.
    #[inline(always)]
    pub(super) fn write_ahead(&self, body_bytes: usize) {
        let lines = (0..HEADER_BYTES + body_bytes).step_by(LINE_BYTES);
        lines.for_each(|offset| {
            self.cursor.rest.prefetch_to_write(WRITE_AHEAD_BYTES.max(body_bytes) + offset)
        });
    }

    /// Asks to be notified once half of the ring is free. Returns whether it is already.
    pub(super) fn await_room(&mut self) -> bool {
        self.cursor.room().wait_for(self.cursor.position.saturating_sub(self.cursor.capacity as u64 / 2));
        self.has_room()
    }

    /// Whether half of the ring is free.
    pub(super) fn has_room(&mut self) -> bool {
        self.update_limit() >= self.cursor.position + self.cursor.capacity as u64 / 2
    }

    #[inline(never)]
    fn update_limit(&mut self) -> u64 {
        let freed = self.cursor.room().freed().min(self.cursor.position);
        self.limit = self.limit.max(freed + self.cursor.capacity as u64);
        self.limit
    }
}

impl RingReader {
    /// # Safety
    /// As for [`RingWriter::new`].
    pub(super) unsafe fn new(memory: Region, capacity: usize) -> RingReader {
        RingReader { cursor: Cursor::new(memory, capacity), freed: 0, batch_bytes: capacity as u64 / 8 }
    }

    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        self.header() as u32 == self.cursor.number
    }

    #[inline(always)]
    pub(super) fn peek(&self) -> Result<Option<Record>, Violation> {
        let header = self.header();
        if header as u32 != self.cursor.number {
            return Ok(None);
        }
        let body_bytes = (header >> 40) as usize;
        if body_bytes > self.cursor.longest_body_bytes() {
            return Err(Violation("a record that is longer than its ring"));
        }
        Ok(Some(Record { kind: (header >> 32) as u8, body: self.cursor.body(body_bytes) }))
    }

    /// For a reader that is behind the writer: starts to fetch a later line.
    #[inline(always)]
    pub(super) fn read_ahead(&self) {
        self.cursor.rest.prefetch_to_read(READ_AHEAD_BYTES);
    }

    /// Gives up the record that `peek` gave. Returns whether the writer must be notified that it has room.
    #[inline(always)]
    pub(super) fn consume(&mut self, record: Record) -> bool {
        self.cursor.advance(record.body.len());
        let position = self.cursor.position;
        position - self.freed >= self.batch_bytes
            && self.cursor.room().free(std::mem::replace(&mut self.freed, position), position)
    }

    #[inline]
    pub(super) fn position(&self) -> u64 {
        self.cursor.position
    }

    /// No record that has been written so far begins at this position or later.
    #[inline]
    pub(super) fn horizon(&self) -> u64 {
        self.cursor.position + self.cursor.capacity as u64
    }

    #[inline(always)]
    fn header(&self) -> u64 {
        // SAFETY: it lies in the ring.
        unsafe { AtomicU64::from_ptr(self.cursor.header()) }.load(Ordering::Acquire)
    }
}

impl Cursor {
    fn new(memory: Region, capacity: usize) -> Cursor {
        assert!(CAPACITIES.contains(&capacity) && capacity.is_multiple_of(LINE_BYTES));
        let memory = memory.first(ring_bytes(capacity));
        Cursor { memory, capacity, rest: memory.after(WORDS_BYTES).first(capacity), position: 0, number: 1 }
    }

    #[inline(always)]
    fn header(&self) -> *mut u64 {
        self.rest.address().cast()
    }

    /// It must be no longer than the longest.
    #[inline(always)]
    fn body(&self, len_bytes: usize) -> Region {
        Region::at(self.header().wrapping_add(1).cast(), len_bytes)
    }

    #[inline(always)]
    fn longest_body_bytes(&self) -> usize {
        self.rest.len() + SPARE_BYTES - HEADER_BYTES
    }

    #[inline(always)]
    fn stride(&self, body_bytes: usize) -> usize {
        ((HEADER_BYTES + body_bytes + LINE_BYTES - 1) & !(LINE_BYTES - 1)).min(self.rest.len())
    }

    /// Gives the stride.
    #[inline(always)]
    fn advance(&mut self, body_bytes: usize) -> usize {
        let stride = self.stride(body_bytes);
        self.position += stride as u64;
        self.rest = self.rest.after(stride);
        if self.rest.is_empty() {
            self.rest = self.memory.after(WORDS_BYTES).first(self.capacity);
        }
        self.number = self.number.wrapping_add(1);
        stride
    }

    #[inline(always)]
    fn room(&self) -> Room<'_> {
        let words = self.memory.address();
        // SAFETY: both words lie in the ring's memory. Any bits make a word, and every access to them is atomic.
        unsafe { Room { freed: &*words.cast(), awaited: &*words.add(APART_BYTES).cast() } }
    }
}

#[cfg(all(test, not(feature = "model-check")))]
mod tests;
