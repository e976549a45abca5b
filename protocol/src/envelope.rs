//! What a message says about itself, and what a receive asks for.

use std::hash::{Hash, Hasher};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    /// The sender, or any.
    pub source: Option<Rank>,
    /// The context and tag.
    pub subject: Subject,
}

/// Hashes two words, where the derived implementation would hash five.
impl Hash for Pattern {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let source =
            self.source.map_or(0, |rank| u64::from(rank) + 1) << 1 | u64::from(self.subject.tag.is_none());
        hasher.write_u64(self.subject.context.0 ^ source.rotate_left(30));
        hasher.write_u64(self.subject.tag.unwrap_or(0));
    }
}

impl Envelope {
    /// The envelope of one of the application's own messages.
    #[inline]
    pub fn new(context: Context, tag: u64, len_bytes: u64) -> Envelope {
        Envelope { context, tag, len_bytes, signature: Signature::NONE }
    }

    /// The two subjects that this message fits: with its tag, then with any.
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

    /// The pattern that all its sender's messages in its context fit.
    pub(crate) fn stream(&self) -> Pattern {
        Pattern { source: Some(self.source), subject: Subject { context: self.envelope.context, tag: None } }
    }

    /// The pattern of this [`kind`](Pattern::kind) that the message fits.
    #[inline]
    pub(crate) fn pattern(&self, kind: usize) -> Pattern {
        let Envelope { context, tag, .. } = self.envelope;
        let subject = Subject { context, tag: (kind & 1 == 0).then_some(tag) };
        Pattern { source: (kind & 2 == 0).then_some(self.source), subject }
    }

    /// All four that it fits.
    #[inline]
    pub(crate) fn patterns(&self) -> [Pattern; 4] {
        std::array::from_fn(|kind| self.pattern(kind))
    }
}

impl Pattern {
    /// The pattern that every message in a context fits.
    pub(crate) fn any_in(context: Context) -> Pattern {
        Pattern { source: None, subject: Subject { context, tag: None } }
    }

    /// Which of the four combinations of wildcards this is.
    #[inline]
    pub(crate) fn kind(&self) -> usize {
        2 * usize::from(self.source.is_none()) + usize::from(self.subject.tag.is_none())
    }

    pub(crate) fn admits(&self, peer: Rank) -> bool {
        self.source.is_none_or(|source| source == peer)
    }
}
