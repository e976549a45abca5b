//! The public words for handling requests by their ids.

use std::any::Any;

use crate::Error;

/// Anything that a request owns for its caller. See [`Requests::attach`](crate::raw::Requests::attach).
pub type Attachment = Box<dyn Any + Send>;

/// Why a request's id was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IdError {
    /// The request has been taken or detached, or never was one.
    #[error("the request's id is stale, or never was one")]
    Stale,
    /// Another wait is about to take the request, or it is [reserved](crate::raw::Requests::reserve).
    #[error("the request is held by a queue or another wait")]
    Reserved,
    /// The engine belongs to the parent of this process.
    #[error("{}", Error::Forked)]
    Forked,
}

/// What becomes of the message of a receive that is [detached](crate::raw::Requests::detach) after its match. That of
/// a claim always passes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unread {
    /// It counts as received. This suits memory that the program can see.
    Stays,
    /// It takes its old place in the order, and the next receive that it fits gets a copy. The memory must then stay
    /// valid and unchanged until what the request owns is dropped. Other kinds of request ignore this.
    PassesOn,
}

impl From<IdError> for Error {
    fn from(error: IdError) -> Error {
        match error {
            IdError::Forked => Error::Forked,
            _ => Error::InvalidArgument(error.to_string()),
        }
    }
}
