//! What can go wrong, in words that name the cause.

use std::fmt;

use crate::{ConfigError, StartupError};

/// A result whose error is Ringway's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed. Ranks are those of the communicator that was used.
///
/// `Debug` gives the same message as `Display`, since that is what an error returned from `main` shows.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),

    /// The job could not be joined.
    #[error(transparent)]
    Startup(#[from] StartupError),

    /// An argument is wrong. Nothing was sent or received.
    #[error("{0}")]
    InvalidArgument(String),

    /// A peer went away without closing. Other peers are not affected.
    #[error("rank {rank} is lost: {reason}")]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        rank: usize,
        /// How that was found out.
        reason: String,
    },

    /// A peer has closed, so it takes and sends no more messages.
    #[error("rank {rank} has closed")]
    #[non_exhaustive]
    PeerClosed {
        /// The peer.
        rank: usize,
    },

    /// A synchronous send can never be matched: its receiver has dropped the communicator.
    #[error("rank {rank} has dropped this communicator, so nothing there can receive the message")]
    #[non_exhaustive]
    Discarded {
        /// The peer.
        rank: usize,
    },

    /// One side lacks the resources for a connection. A later request tries again.
    #[error("no connection with rank {rank}: {reason}")]
    #[non_exhaustive]
    NoConnection {
        /// The peer.
        rank: usize,
        /// What is lacking, and the remedy.
        reason: String,
    },

    /// A receive or probe takes any source, and every other rank is gone.
    #[error("no message can come: every other rank has closed or is lost")]
    NoPeers,

    /// A message was longer than its receive's buffer. It is consumed, and the buffer is unchanged.
    #[error(
        "the message from rank {rank} with tag {tag} has {length} bytes, but the buffer has {capacity}{}",
        if *.capacity == 0 { ": a receive fills a Vec up to its length, not its capacity" } else { "" }
    )]
    #[non_exhaustive]
    Truncated {
        /// The sender.
        rank: usize,
        /// The message's tag.
        tag: u64,
        /// The message's true length in bytes.
        length: u64,
        /// The buffer's length in bytes.
        capacity: u64,
    },

    /// The ranks of a collective did not make the same call. The text says how they differ.
    #[error("the ranks of a collective disagree: {0}")]
    Mismatch(String),

    /// The [`Reducer`](crate::raw::Reducer) that a rank gave to a collective panicked.
    #[error("the reducer of rank {rank} panicked in a collective")]
    #[non_exhaustive]
    ReducerPanicked {
        /// That rank, which may be this one.
        rank: usize,
    },

    /// A cancel won.
    #[error("the request was cancelled")]
    Cancelled,

    /// This rank's engine has closed.
    #[error("the engine is closed")]
    Closed,

    /// The handle was inherited through `fork`.
    #[error("this handle belongs to the parent process: a forked child must start an engine of its own")]
    Forked,

    /// [`Engine::close`](crate::Engine::close) found sends, or collectives with something left to send, that
    /// had failed with nobody told. Or it ended before all that had been sent was known to have arrived.
    #[error("{}", Shortfall(*.count, .messages, .unconfirmed))]
    #[non_exhaustive]
    Undelivered {
        /// How many there were.
        count: u64,
        /// The first hundred.
        messages: Vec<UndeliveredMessage>,
        /// The ranks, in the whole job, that may not have messages whose sends had succeeded: the close timed out
        /// before they confirmed them, or they were lost during it with such messages still on the way.
        unconfirmed: Vec<usize>,
    },

    /// The operating system refused something that the engine needs.
    #[error("cannot {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// What was tried.
        action: String,
        /// The system's answer.
        reason: String,
    },
}

/// A message that did not reach its receiver. One stands for all those of a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UndeliveredMessage {
    /// The receiver's rank in the whole job.
    pub dest: usize,
    /// Whether it was part of a collective.
    pub collective: bool,
    /// The message's tag, or how many collectives its communicator had started before its own.
    pub tag: u64,
    /// The message's length.
    pub bytes: u64,
    /// Why its send failed.
    pub error: Error,
}

impl Error {
    pub(crate) fn system(action: impl Into<String>, reason: impl fmt::Display) -> Error {
        Error::System { action: action.into(), reason: reason.to_string() }
    }
}

macro_rules! debug_as_message {
    ($($error:ty),*) => {$(
        impl fmt::Debug for $error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}

debug_as_message!(Error, ConfigError, StartupError);

/// The fields of [`Error::Undelivered`].
struct Shortfall<'a>(u64, &'a [UndeliveredMessage], &'a [usize]);

impl fmt::Display for Shortfall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 3;
        let Shortfall(count, messages, unconfirmed) = *self;
        if count > 0 {
            write!(f, "{count} message(s) not delivered: ")?;
        }
        for (index, message) in messages.iter().take(SHOWN).enumerate() {
            let UndeliveredMessage { dest, collective, tag, bytes, error } = message;
            let label = if *collective { "of collective" } else { "with tag" };
            let separator = if index == 0 { "" } else { "; " };
            write!(f, "{separator}{bytes} bytes {label} {tag} to rank {dest} ({error})")?;
        }
        if messages.len() > SHOWN {
            f.write_str("; ...")?;
        }
        let [first, others @ ..] = unconfirmed else { return Ok(()) };
        write!(
            f,
            "{}messages that were sent may not have reached rank {first}",
            if count > 0 { "; also, " } else { "" }
        )?;
        if !others.is_empty() {
            write!(f, " and {} more", others.len())?;
        }
        f.write_str(", since the close timed out or lost the connection first")
    }
}
