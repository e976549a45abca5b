//! The bytes on a lane: frames, and the headers of the chunks that carry long payloads.
//!
//! A frame is one byte for its kind, then its fields in order, little-endian.

use bytes::{Buf, BufMut};

use crate::collective::{CallId, Notice, Signature};
use crate::{Advice, Class, Context, Envelope, Rank, RequestId, Subject, Violation};

/// No frame is longer than this, its payload aside.
pub const MAX_FRAME_BYTES: usize = 64;

/// The length of an encoded [`Chunk`].
pub const CHUNK_HEADER_BYTES: usize = 21;

/// The kind of `Eager` in the table of frames.
const EAGER_KIND: u8 = 1;

/// Declares each frame's kind and fields once, for the type, the encoder and the decoder.
macro_rules! frames {
    ($($(#[$doc:meta])* $kind:literal $name:ident $({ $($field:ident: $type:ty),* })?,)*) => {
        /// One unit of the protocol. A lane delivers its frames in order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "each frame's text covers its fields")]
        pub enum Frame {
            $($(#[$doc])* $name $({ $($field: $type),* })?,)*
        }

        impl Frame {
            /// Appends the frame, without its payload.
            #[inline(always)]
            pub fn encode(&self, out: &mut impl BufMut) {
                match self {
                    $(Frame::$name $({ $($field),* })? => {
                        out.put_u8($kind);
                        $($($field.put(out);)*)?
                    })*
                }
            }

            #[inline(never)]
            fn get(input: &mut &[u8]) -> Result<Frame, Stop> {
                match input.try_get_u8()? {
                    $($kind => Ok(Frame::$name $({ $($field: Field::get(input)?),* })?),)*
                    _ => Err(Stop::Invalid("a frame of unknown kind")),
                }
            }
        }
    };
}

frames! {
    /// A whole message. Its payload follows.
    1 Eager { envelope: Envelope },
    /// A message whose payload waits at the sender.
    2 Announce { id: RequestId, envelope: Envelope },
    /// The message is matched, and its payload may be sent as far as this offset.
    3 Clear { id: RequestId, up_to_bytes: u64 },
    /// The message is matched, but its payload is not wanted.
    4 Skip { id: RequestId },
    /// The whole payload of a message follows, instead of going in chunks. At least some of it has been cleared.
    5 Data { id: RequestId, len_bytes: u64 },
    /// The receiver has read the whole of a payload that came in lent pages.
    6 Read { id: RequestId },
    /// The send had not ended when `Read` came, so the pages held the right bytes.
    7 Confirm { id: RequestId },
    /// The sender would like to take back an announced message. If that is too late, its payload is asked for.
    8 Revoke { id: RequestId },
    /// Answers `Revoke`: the message was not matched, and is forgotten.
    9 Revoked { id: RequestId },
    /// More credit, unasked.
    10 Grant { class: Class, credit_bytes: u64 },
    /// The next message has this much payload, and the sender cannot pay for it.
    11 Want { class: Class, payload_bytes: u64 },
    /// Answers `Want` with more credit, and with what to do about that message.
    12 Supply { class: Class, credit_bytes: u64, advice: Advice },
    /// Asks for all unspent credit beyond this.
    13 Recall { class: Class, keep_bytes: u64 },
    /// Answers `Recall`, or gives back what was supplied for a message that has been cancelled.
    14 Return { class: Class, credit_bytes: u64 },
    /// The sender holds messages for lack of credit. Repeated when it cancels one of them.
    15 Held { class: Class },
    /// It holds none any more.
    16 Drained { class: Class },
    /// The receiver wants a held message that fits this subject.
    17 Seek { subject: Subject },
    /// It no longer does.
    18 Forget { subject: Subject },
    /// It wants none of the subjects that it has named.
    19 ForgetAll { class: Class },
    /// The earliest held message that fits a sought subject, after `epoch` frames of `Seek`. If it `follows`, it is
    /// the earliest only once the offer before it has been accepted.
    20 Offer { id: RequestId, envelope: Envelope, epoch: u64, follows: bool },
    /// Answers `Offer`. An accepted message goes on as if it had been announced.
    21 Answer { class: Class, accepted: bool },
    /// Asks for a sign of life.
    22 Ping,
    /// A sign of life.
    23 Pong,
    /// This rank went away without closing.
    24 Lost { rank: Rank },
    /// The sender, which is closing, has left the ring to this rank. All between the two have closed, or were
    /// reported lost.
    25 HandedOver { rank: Rank },
    /// The sender matches no more messages, and has none to send but those that it holds.
    26 Closing,
    /// The sender's last frame, heartbeats aside.
    27 Closed,
    /// News of a collective.
    28 Notice { call: CallId, notice: Notice },
    /// A word between the two ends of a lane, which the endpoint does not interpret.
    29 Lane { word: u8 },
    /// These ranks have called close.
    31 HaveClosed { first: Rank, last: Rank },
    /// Asks for all the closes that the receiver knows of.
    32 Inquire,
    /// Ends the answer to `Inquire`. The sender will pass on what it was told before that.
    33 Informed,
    /// The sender is closing, and holds no message that fits this subject.
    34 NoneLeft { subject: Subject },
    /// Some of the held messages are in this context.
    35 HeldIn { context: Context },
    /// The receiver has dropped this context's communicator.
    36 Dropped { context: Context },
    /// Answers `Dropped`: one of the held messages was thrown away.
    37 Discarded,
    /// The announced message was thrown away unmatched, since its communicator is dropped.
    38 Discard { id: RequestId },
    /// The receiver will not read this rest of a lent chunk, and wants it copied.
    39 Resend { id: RequestId, offset_bytes: u64, len_bytes: u32 },
    /// Means nothing. It follows a packet that may have been lost, so that TCP notices.
    40 Nudge,
    /// One byte that means nothing, and only moves what follows it.
    41 Pad,
}

impl Frame {
    /// Takes one frame from the front of `input`, or nothing if it ends too soon.
    #[inline(always)]
    pub fn decode(input: &mut &[u8]) -> Result<Option<Frame>, Violation> {
        // Only the commonest kind is decoded inline, so that its fields can stay in registers.
        let (frame, rest) = if let [EAGER_KIND, rest @ ..] = *input {
            let mut rest = rest;
            (Envelope::get(&mut rest).map(|envelope| Frame::Eager { envelope }), rest)
        } else {
            let mut rest = *input;
            (Frame::get(&mut rest), rest)
        };
        match frame {
            Ok(frame) => {
                *input = rest;
                Ok(Some(frame))
            }
            Err(Stop::Short) => Ok(None),
            Err(Stop::Invalid(what)) => Err(Violation(what)),
        }
    }

    /// How many bytes of payload follow the frame.
    #[inline(always)]
    pub fn payload_bytes(&self) -> u64 {
        match self {
            Frame::Eager { envelope } => envelope.len_bytes,
            Frame::Data { len_bytes, .. } => *len_bytes,
            _ => 0,
        }
    }
}

/// The header of one piece of a cleared payload. Chunks may overtake each other, and frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The send that it belongs to.
    pub id: RequestId,
    /// Where it starts in the payload.
    pub offset_bytes: u64,
    /// How many bytes follow.
    pub len_bytes: u32,
    /// The sender's pages are lent, to the kernel or the receiver, and may be read until the receiver has these bytes.
    pub lent: bool,
}

impl Chunk {
    /// The header's bytes. The first is 0 or 1.
    pub fn encode(&self) -> [u8; CHUNK_HEADER_BYTES] {
        let mut header = [0; CHUNK_HEADER_BYTES];
        let out = &mut &mut header[..];
        self.lent.put(out);
        self.id.put(out);
        self.offset_bytes.put(out);
        self.len_bytes.put(out);
        header
    }

    /// Reads a header. The endpoint checks its range.
    pub fn decode(header: &[u8; CHUNK_HEADER_BYTES]) -> Result<Chunk, Violation> {
        fn get(input: &mut &[u8]) -> Result<Chunk, Stop> {
            Ok(Chunk {
                lent: Field::get(input)?,
                id: Field::get(input)?,
                offset_bytes: Field::get(input)?,
                len_bytes: Field::get(input)?,
            })
        }
        get(&mut &header[..]).map_err(|_| Violation("a malformed chunk header"))
    }
}

const UNKNOWN_CLASS: Stop = Stop::Invalid("a class of unknown kind");

/// Why decoding stopped.
pub(crate) enum Stop {
    /// The input ends too soon.
    Short,
    Invalid(&'static str),
}

impl From<bytes::TryGetError> for Stop {
    fn from(_: bytes::TryGetError) -> Stop {
        Stop::Short
    }
}

pub(crate) trait Field: Sized {
    fn put(&self, out: &mut impl BufMut);
    fn get(input: &mut &[u8]) -> Result<Self, Stop>;
}

impl Field for u8 {
    fn put(&self, out: &mut impl BufMut) {
        out.put_u8(*self);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        Ok(input.try_get_u8()?)
    }
}

impl Field for u32 {
    fn put(&self, out: &mut impl BufMut) {
        out.put_u32_le(*self);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        Ok(input.try_get_u32_le()?)
    }
}

impl Field for u64 {
    #[inline(always)]
    fn put(&self, out: &mut impl BufMut) {
        out.put_u64_le(*self);
    }
    #[inline(always)]
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        let (bytes, rest) = input.split_first_chunk().ok_or(Stop::Short)?;
        *input = rest;
        Ok(u64::from_le_bytes(*bytes))
    }
}

impl Field for u128 {
    fn put(&self, out: &mut impl BufMut) {
        out.put_u128_le(*self);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        Ok(input.try_get_u128_le()?)
    }
}

impl Field for bool {
    fn put(&self, out: &mut impl BufMut) {
        out.put_u8(u8::from(*self));
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        match input.try_get_u8()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Stop::Invalid("a flag that is neither 0 nor 1")),
        }
    }
}

impl Field for Class {
    fn put(&self, out: &mut impl BufMut) {
        out.put_u8(*self as u8);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        Class::from_number(input.try_get_u8()?.into()).ok_or(UNKNOWN_CLASS)
    }
}

impl Field for RequestId {
    fn put(&self, out: &mut impl BufMut) {
        self.0.put(out);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        u64::get(input).map(RequestId)
    }
}

impl Field for Advice {
    fn put(&self, out: &mut impl BufMut) {
        out.put_u8(*self as u8);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        let advice = [Advice::Send, Advice::Announce, Advice::Hold].get(usize::from(input.try_get_u8()?));
        advice.copied().ok_or(Stop::Invalid("advice of unknown kind"))
    }
}

impl Field for Context {
    fn put(&self, out: &mut impl BufMut) {
        self.0.put(out);
    }
    #[inline(always)]
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        let context = u64::get(input)?;
        Class::from_number(context & Class::MASK).map(|_| Context(context)).ok_or(UNKNOWN_CLASS)
    }
}

impl Field for Subject {
    fn put(&self, out: &mut impl BufMut) {
        self.context.0.put(out);
        self.tag.is_some().put(out);
        if let Some(tag) = self.tag {
            tag.put(out);
        }
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        let context = Context::get(input)?;
        let tag = if bool::get(input)? { Some(Field::get(input)?) } else { None };
        Ok(Subject { context, tag })
    }
}

impl Field for Envelope {
    #[inline(always)]
    fn put(&self, out: &mut impl BufMut) {
        out.put_slice([self.context.0, self.tag, self.len_bytes].map(u64::to_le_bytes).as_flattened());
        if self.context.class() == Class::Collective {
            out.put_u128_le(self.signature.0);
        }
    }
    #[inline(always)]
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        let context = Context::get(input)?;
        let (tag, len_bytes) = (Field::get(input)?, Field::get(input)?);
        let signature = match context.class() {
            Class::Collective => Signature(input.try_get_u128_le()?),
            _ => Signature::NONE,
        };
        Ok(Envelope { context, tag, len_bytes, signature })
    }
}
