//! What a receive asks for, and what it learns.

/// The senders that a receive or a probe accepts. A plain rank converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// Any member of the communicator. Such a receive also hears of lost members: each fails one.
    Any,
    /// This rank.
    Rank(usize),
}

/// The tags that a receive or a probe accepts. A plain tag converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tag {
    /// Any tag.
    Any,
    /// This tag.
    Is(u64),
}

/// Describes a message that was sent, received or probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the communicator.
    pub source: usize,
    /// The message's tag.
    pub tag: u64,
    /// The message's length, which may be less than the buffer's.
    pub bytes: u64,
}

impl From<usize> for Source {
    fn from(rank: usize) -> Source {
        Source::Rank(rank)
    }
}

impl From<u64> for Tag {
    fn from(tag: u64) -> Tag {
        Tag::Is(tag)
    }
}
