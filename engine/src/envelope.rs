//! What a receive asks for, and what it learns.

/// Stands for "no neighbour" as a destination or a source, as `MPI_PROC_NULL` does.
///
/// A send, receive, probe or claim with it succeeds at once and touches no buffer. Its [`Status`] has this as
/// the source, a tag of 0 and no bytes.
///
/// ```
/// # let engine = ringway::Engine::start(ringway::Config::default())?;
/// # let world = engine.world();
/// use ringway::NULL_RANK;
///
/// let left = world.rank().checked_sub(1).unwrap_or(NULL_RANK);
/// let right = if world.rank() + 1 < world.size() { world.rank() + 1 } else { NULL_RANK };
/// let mut halo = [0.0f64];
/// let status = world.sendrecv(right, 1, &[1.5f64], left, 1, &mut halo)?;
/// assert_eq!((status.source, status.bytes, halo), (NULL_RANK, 0, [0.0]));
/// # engine.close()?;
/// # Ok::<(), ringway::Error>(())
/// ```
// Far from both ends, so that `rank - 1` on rank 0 is still an error when it wraps around.
pub const NULL_RANK: usize = usize::MAX / 2;

/// The senders that a receive or a probe accepts. A plain rank converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// Any member of the communicator. Such a receive also hears of lost members: each fails one.
    Any,
    /// This rank, or [`NULL_RANK`].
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

impl Status {
    /// How anything with [`NULL_RANK`] ends.
    pub(crate) const NULL: Status = Status { source: NULL_RANK, tag: 0, bytes: 0 };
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
