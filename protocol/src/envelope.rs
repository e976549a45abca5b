//! What a message says about itself, and what a receive asks for.

use crate::collective::Signature;
use crate::{Class, Rank};

/// Names a request to the endpoint. A send's id also names its message on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// A space in which messages match. The lowest two bits are its [`Class`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Context(pub u64);

/// How a communicator was made from its parent.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Descent {
    /// After this many other duplicates of the parent.
    Dup { number: u64 },
    /// As the parent's one companion, for a language binding's own messages.
    Companion,
    /// By the parent's collective of this number, for the ranks that gave this color.
    Split { number: u64, color: u64 },
    /// From a list of ranks with this [`digest`], after this many others were made from the same list.
    Members { digest: u64, number: u64 },
}

/// A hash of some words that every rank computes alike.
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for word in words {
        hasher.update(&word.to_le_bytes());
    }
    u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

impl Context {
    /// The context of the communicator that holds every rank.
    pub const WORLD: Context = Context(0);

    /// The context of a communicator made from this one's. Every member works it out alone, and 62 bits of hash
    /// keep it apart from all others.
    ///
    /// Successive duplicates get consecutive contexts, so that one range can record any number of them as dropped.
    /// So do their companions, and successive communicators of one list of ranks.
    pub fn child(self, descent: Descent) -> Context {
        let (words, steps) = match descent {
            Descent::Dup { number } => ([self.0, 0, 0, 0], number),
            Descent::Companion => return Context(self.0 ^ 1 << 63),
            Descent::Split { number, color } => ([self.0, 1, number, color], 0),
            Descent::Members { digest, number } => ([self.0, 2, digest, 0], number),
        };
        let first = digest(words) & !Class::MASK;
        Context(first.wrapping_add(steps << Class::BITS))
    }

    /// Whether its communicator can be dropped, as all but the world can.
    pub(crate) fn is_derived(self) -> bool {
        self.0 & !Class::MASK != Context::WORLD.0
    }

    /// The context of this communicator's collectives.
    pub fn for_collectives(self) -> Context {
        Context(self.0 & !Class::MASK | Class::Collective as u64)
    }

    /// The class of this context's messages.
    #[inline]
    pub fn class(self) -> Class {
        // Bits that name no class come neither from `child` nor from the decoder.
        Class::from_number(self.0 & Class::MASK).unwrap_or(Class::User)
    }
}

/// Everything about a message but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Where it matches.
    pub context: Context,
    /// The sender's tag.
    pub tag: u64,
    /// The payload's length.
    pub len_bytes: u64,
    /// Describes the collective call that sent it. It is not transmitted in [`Class::User`].
    pub signature: Signature,
}

/// An envelope with the rank that sent it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The sender.
    pub source: Rank,
    /// Its place among all the messages that have reached this rank.
    pub number: u64,
    /// What it sent.
    pub envelope: Envelope,
}

/// The part of a [`Pattern`] that a sender can test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Subject {
    /// The context, which has no wildcard.
    pub context: Context,
    /// The tag, or any.
    pub tag: Option<u64>,
}

/// The messages that a receive or a probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pattern {
    /// The sender, or any.
    pub source: Option<Rank>,
    /// The context and tag.
    pub subject: Subject,
}

impl Envelope {
    /// The envelope of one of the application's own messages.
    #[inline]
    pub fn new(context: Context, tag: u64, len_bytes: u64) -> Envelope {
        Envelope { context, tag, len_bytes, signature: Signature::NONE }
    }

    /// Gives its fields as at most five words, for a lane that stores words.
    #[inline(always)]
    pub fn write_words(&self, mut write: impl FnMut(u64)) {
        write(self.context.0);
        write(self.tag);
        write(self.len_bytes);
        if self.context.class() == Class::Collective {
            write(self.signature.0 as u64);
            write((self.signature.0 >> 64) as u64);
        }
    }

    /// Undoes [`write_words`](Self::write_words), unless the context has no class.
    #[inline(always)]
    pub fn read_words(mut read: impl FnMut() -> u64) -> Option<Envelope> {
        let (context, tag, len_bytes) = (read(), read(), read());
        let signature = match Class::from_number(context & Class::MASK)? {
            Class::Collective => Signature(u128::from(read()) | u128::from(read()) << 64),
            Class::User => Signature::NONE,
        };
        Some(Envelope { context: Context(context), tag, len_bytes, signature })
    }

    /// The two subjects that this message fits: with its tag, then with any.
    #[inline]
    pub(crate) fn subjects(&self) -> [Subject; 2] {
        [Some(self.tag), None].map(|tag| Subject { context: self.context, tag })
    }
}

impl Arrival {
    /// Describes a message that has no place in this rank's order: one that it sends, or has only been offered.
    #[inline]
    pub fn unnumbered(source: Rank, envelope: Envelope) -> Arrival {
        Arrival { source, number: 0, envelope }
    }
}

impl Pattern {
    pub(crate) fn admits(&self, peer: Rank) -> bool {
        self.source.is_none_or(|source| source == peer)
    }
}
