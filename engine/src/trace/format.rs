//! The numbers in a trace file, for programs that read one.
//!
//! `docs/trace-format.md` describes the header and the blocks. A later release may add kinds of record, and
//! fields at the end of a record, without raising [`VERSION`], so a reader skips what it does not know.

/// The number at the end of a file's first line.
pub const VERSION: u32 = 1;

/// A record's first byte holds its [`Kind`] in this many low bits, and its number of fields in the rest.
pub const KIND_BITS: u32 = 5;

/// In the flags of a [`Kind::Receive`]: it takes a message from any source.
pub const ANY_SOURCE: u64 = 1;
/// In the flags of a [`Kind::Receive`]: it takes a message with any tag.
pub const ANY_TAG: u64 = 2;
/// In the flags of a [`Kind::Receive`]: it is a probe.
pub const PROBE: u64 = 4;

/// Defines an enum with fixed numbers, and the way back from a number.
macro_rules! numbered {
    ($(#[$doc:meta])+ $name:ident { $($(#[$variant_doc:meta])+ $variant:ident = $number:literal,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])+ $variant = $number,)+
        }

        impl $name {
            /// What a number in a file stands for, or `None` if this release does not know it.
            pub fn from_number(number: u64) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

numbered! {
    /// What a record reports. Each kind lists its fields in order.
    Kind {
        /// A send is posted: request, destination, context, tag, bytes.
        Send = 1,
        /// A receive or a probe is posted: request, source, context, tag, flags.
        Receive = 2,
        /// A send's envelope is queued for its peer: request, number, [`Manner`].
        Departed = 3,
        /// An envelope has been read: source, number, context, tag, bytes, [`Manner`].
        Arrived = 4,
        /// A receive or a matched probe takes a message: request, source, number.
        Matched = 5,
        /// The program first waits for, or tests, a request that is not done: request.
        Awaited = 6,
        /// A request is done: request, [`Outcome`].
        Done = 7,
        /// The lane to a peer opens: peer, and 1 if it is shared memory. Without that field it is TCP.
        LinkOpened = 8,
        /// A control frame that both ends time is sent: peer, number.
        BeaconSent = 9,
        /// A control frame that both ends time is read: peer, number.
        BeaconHeard = 10,
        /// TCP has sent segments again: peer, segments.
        Retransmits = 11,
        /// The rank is alive.
        Alive = 12,
        /// The engine has stopped, and nothing follows.
        Closed = 13,
    }
}

numbered! {
    /// How an envelope travels.
    Manner {
        /// With its payload.
        Eager = 0,
        /// Alone, as the start of a rendezvous.
        Announced = 1,
        /// For a send that is held for lack of credit. It may be offered again, under a new number.
        Offered = 2,
    }
}

numbered! {
    /// How a request ended.
    Outcome {
        /// It succeeded.
        Succeeded = 0,
        /// It was cancelled.
        Cancelled = 1,
        /// This rank closed.
        Closed = 2,
        /// The peer closed.
        PeerClosed = 3,
        /// The peer was lost.
        PeerLost = 4,
        /// The message was longer than the receive's buffer.
        Truncated = 5,
        /// It failed in any other way.
        Failed = 6,
    }
}
