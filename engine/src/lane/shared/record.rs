//! What the records of a ring hold. A *head* says what follows, and has as much of its payload as fits behind it. The
//! rest comes in records of the kind [`MORE`], with nothing between them.

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut};
use ringway_protocol::{CHUNK_HEADER_BYTES, Chunk, Envelope, Frame, MAX_FRAME_BYTES, Violation};
use ringway_transport::Region;

use super::ring::{Record, SURE_BODY_BYTES};

/// The commonest frame is stored as whole words, which are quicker to write and read than its encoding.
pub(super) const EAGER: u8 = 5;
pub(super) const FRAME: u8 = 0;
pub(super) const MORE: u8 = 1;
const CHUNK: u8 = 2;
const PRIVATE_LOAN: u8 = 3;
const POOL_LOAN: u8 = 4;

/// No head is longer.
pub(super) const HEAD_BYTES: usize = MAX_FRAME_BYTES;
const _: () = assert!(HEAD_BYTES <= SURE_BODY_BYTES);

const MALFORMED: Violation = Violation("a malformed record in its ring");

#[derive(Clone, Copy)]
pub(super) enum Head {
    Frame(Frame),
    Chunk(Chunk),
    /// A chunk whose bytes stay where they are, for the receiver to fetch.
    Loan(Chunk, Origin),
}

/// Where lent bytes begin.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// In the sender's own memory.
    Private { address: u64 },
    /// In the block that lies between these two offsets in the file of its pool.
    Pool { block: [u64; 2], offset_bytes: u64 },
}

/// Fills memory that is shared, and so may never become a slice.
struct Filler(Region);

impl Head {
    /// Gives the record's kind, and the head's length.
    ///
    /// # Safety
    /// The room must be a record's body, with space for any head.
    pub(super) unsafe fn write(&self, room: Region) -> (u8, usize) {
        let mut out = Filler(room);
        let kind = match self {
            // SAFETY: the caller vouches for the room.
            Head::Frame(frame) => return unsafe { write_frame(frame, room) },
            Head::Chunk(chunk) => {
                out.put_slice(&chunk.encode());
                CHUNK
            }
            &Head::Loan(chunk, origin) => {
                out.put_slice(&chunk.encode());
                let (kind, words) = match origin {
                    Origin::Private { address } => (PRIVATE_LOAN, [address, 0, 0]),
                    Origin::Pool { block: [start, end], offset_bytes } => {
                        (POOL_LOAN, [offset_bytes, start, end])
                    }
                };
                words.into_iter().for_each(|word| out.put_u64_le(word));
                kind
            }
        };
        (kind, room.len() - out.0.len())
    }
}

/// [`Head::write`] for a frame.
///
/// # Safety
/// As for that.
#[inline(always)]
pub(super) unsafe fn write_frame(frame: &Frame, room: Region) -> (u8, usize) {
    if let Frame::Eager { envelope } = frame {
        let (mut count, words) = (0, room.address().cast::<u64>());
        envelope.write_words(|word| {
            // SAFETY: a body is aligned, and the caller vouches for the space.
            unsafe { words.add(count).write_volatile(word) };
            count += 1;
        });
        return (EAGER, count * size_of::<u64>());
    }
    let mut out = Filler(room);
    frame.encode(&mut out);
    (FRAME, room.len() - out.0.len())
}

/// The frame in a record of the kind [`EAGER`], and the bytes behind it.
///
/// # Safety
/// The record must come from a ring that is mapped.
#[inline(always)]
pub(super) unsafe fn read_eager(Record { body, .. }: Record) -> Result<(Frame, Region), Violation> {
    let (mut count, words) = (0, body.address().cast::<u64>());
    let envelope = Envelope::read_words(|| {
        count += 1;
        // SAFETY: a body is aligned, and the ring has `SURE_BODY_BYTES` there.
        unsafe { words.add(count - 1).read_volatile() }
    });
    match envelope {
        Some(envelope) if count * size_of::<u64>() <= body.len() => {
            Ok((Frame::Eager { envelope }, body.after(count * size_of::<u64>())))
        }
        _ => Err(MALFORMED),
    }
}

/// The same for the kind [`FRAME`].
///
/// # Safety
/// As for [`read_eager`].
pub(super) unsafe fn read_frame(record: Record) -> Result<(Frame, Region), Violation> {
    // SAFETY: the caller vouches for the record.
    unsafe { read_head(record, |input| Frame::decode(input)?.ok_or(MALFORMED)) }
}

/// The same for a record of any other kind but [`MORE`]. It gives a chunk, and its origin if it is lent.
///
/// # Safety
/// As for [`read_eager`].
pub(super) unsafe fn read_chunk(record: Record) -> Result<((Chunk, Option<Origin>), Region), Violation> {
    let decode = |input: &mut &[u8]| {
        let header = input.split_off(..CHUNK_HEADER_BYTES).and_then(|header| header.try_into().ok());
        let chunk = Chunk::decode(header.ok_or(MALFORMED)?)?;
        let mut word = || input.try_get_u64_le().map_err(|_| MALFORMED);
        let origin = match record.kind {
            CHUNK if !chunk.lent => None,
            PRIVATE_LOAN if chunk.lent => Some(Origin::Private { address: [word()?, word()?, word()?][0] }),
            POOL_LOAN if chunk.lent => {
                Some(Origin::Pool { offset_bytes: word()?, block: [word()?, word()?] })
            }
            _ => return Err(MALFORMED),
        };
        Ok((chunk, origin))
    };
    // SAFETY: the caller vouches for the record.
    unsafe { read_head(record, decode) }
}

/// Decodes a private copy, so that the peer cannot change a field after it has been checked.
#[inline(always)]
unsafe fn read_head<T>(
    Record { body, .. }: Record,
    decode: impl FnOnce(&mut &[u8]) -> Result<T, Violation>,
) -> Result<(T, Region), Violation> {
    let mut words = [0u64; HEAD_BYTES / 8];
    for (index, word) in words.iter_mut().enumerate().take(body.len().div_ceil(size_of::<u64>())) {
        // SAFETY: a body is aligned, and the ring has `SURE_BODY_BYTES` there.
        *word = unsafe { body.address().cast::<u64>().add(index).read_volatile() };
    }
    let head = &bytemuck::bytes_of(&words)[..body.len().min(HEAD_BYTES)];
    let mut input = head;
    let value = decode(&mut input)?;
    Ok((value, body.after(head.len() - input.len())))
}

// SAFETY: it gives out only the room that is left, and whoever makes one vouches for that.
unsafe impl BufMut for Filler {
    fn remaining_mut(&self) -> usize {
        self.0.len()
    }

    unsafe fn advance_mut(&mut self, len_bytes: usize) {
        self.0 = self.0.after(len_bytes);
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        unreachable!("heads are written by `put_slice`")
    }

    #[inline(always)]
    fn put_slice(&mut self, bytes: &[u8]) {
        // SAFETY: the room is writable, and the call checks its length.
        unsafe { self.0.copy_from(Region::reading(bytes)) };
        self.0 = self.0.after(bytes.len());
    }
}
