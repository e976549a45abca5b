//! The form of a [`Pattern`] that the queues compare and hash.

use std::hash::{Hash, Hasher};

use crate::{Arrival, Context, Pattern, Rank, Subject};

/// How many combinations of wildcards there are.
pub(super) const KINDS: usize = 4;

const ANY_TAG: usize = 1;
const ANY_SOURCE: usize = 2;

/// Three plain words, where a pattern has two options to unpack. A wildcard's field is zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    tag: u64,
    /// The source, above two bits for the kind.
    source_and_kind: u64,
    context: Context,
}

impl Key {
    #[inline(always)]
    pub(super) fn new(Pattern { source, subject: Subject { context, tag } }: Pattern) -> Key {
        let kind = ANY_SOURCE * usize::from(source.is_none()) + ANY_TAG * usize::from(tag.is_none());
        Key {
            tag: tag.unwrap_or(0),
            source_and_kind: u64::from(source.unwrap_or(0)) << 2 | kind as u64,
            context,
        }
    }

    /// The key of this kind that a message fits. Kind 0 has no wildcard.
    #[inline(always)]
    pub(super) fn of(arrival: &Arrival, kind: usize) -> Key {
        Key::with_wildcards(arrival.source, arrival.envelope.context, arrival.envelope.tag, kind)
    }

    /// All the keys that a message fits, by kind.
    #[inline(always)]
    pub(super) fn all_of(arrival: &Arrival) -> [Key; KINDS] {
        [Key::of(arrival, 0), Key::of(arrival, 1), Key::of(arrival, 2), Key::of(arrival, 3)]
    }

    /// The key that all messages fit which have this one's sender and context.
    pub(super) fn stream_of(arrival: &Arrival) -> Key {
        Key::of(arrival, ANY_TAG)
    }

    /// The key that every message in a context fits.
    pub(super) fn any_in(context: Context) -> Key {
        Key::with_wildcards(0, context, 0, ANY_SOURCE | ANY_TAG)
    }

    /// Which combination of wildcards it has.
    #[inline(always)]
    pub(super) fn kind(self) -> usize {
        self.source_and_kind as usize % KINDS
    }

    #[inline(always)]
    pub(super) fn context(self) -> Context {
        self.context
    }

    #[inline]
    pub(super) fn pattern(self) -> Pattern {
        let source = (self.kind() & ANY_SOURCE == 0).then_some((self.source_and_kind >> 2) as Rank);
        Pattern {
            source,
            subject: Subject { context: self.context, tag: (self.kind() & ANY_TAG == 0).then_some(self.tag) },
        }
    }

    #[inline(always)]
    fn with_wildcards(source: Rank, context: Context, tag: u64, kind: usize) -> Key {
        let subject = Subject { context, tag: (kind & ANY_TAG == 0).then_some(tag) };
        Key::new(Pattern { source: (kind & ANY_SOURCE == 0).then_some(source), subject })
    }
}

/// Two words take the hasher one multiplication.
impl Hash for Key {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.context.0 ^ self.source_and_kind.rotate_left(30));
        hasher.write_u64(self.tag);
    }
}
