//! Errors on their way to the application. [`codes`] gives them numbers, and [`handlers`] delivers them.

/// An error of this class, with a formatted message.
macro_rules! error {
    ($class:ident, $($message:tt)*) => {
        $crate::errors::Error::formatted($crate::abi::$class, format_args!($($message)*))
    };
}

/// Returns such an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        if !$condition {
            return Err(error!($($error)*));
        }
    };
}

pub(crate) mod codes;
pub(crate) mod handlers;

use std::fmt;

use crate::abi;
use crate::comm::Comm;
use crate::handles::{Handle, Held};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub(crate) struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    /// A class, or with no message any code.
    code: i32,
    message: Option<String>,
    /// The communicator whose handler gets it, if the call names none.
    comm: Option<Handle>,
    /// Keeps that valid, if the application has freed it.
    _kept: Option<Held<Comm>>,
    /// Another rank has gone, so the first cause is there.
    is_consequence: bool,
}

impl Error {
    #[cold]
    pub(crate) fn new(class: i32, message: String) -> Error {
        Error(Box::new(Details {
            code: class,
            message: Some(message),
            comm: None,
            _kept: None,
            is_consequence: false,
        }))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(class: i32, message: fmt::Arguments<'_>) -> Error {
        Error::new(class, message.to_string())
    }

    /// Passes on what a callback of the application's has returned.
    pub(crate) fn check(code: i32) -> Result<()> {
        match code {
            abi::SUCCESS => Ok(()),
            _ => Err(Error(Box::new(Details {
                code,
                message: None,
                comm: None,
                _kept: None,
                is_consequence: false,
            }))),
        }
    }

    pub(crate) fn on(mut self, comm: Handle) -> Error {
        self.0.comm = Some(comm);
        self
    }

    pub(crate) fn keeping(mut self, comm: Option<Held<Comm>>) -> Error {
        self.0._kept = comm;
        self
    }

    /// The error of a call in which some requests have failed, of which this is the first.
    pub(crate) fn in_status(mut self) -> Error {
        (self.0.message, self.0.code) = (Some(self.to_string()), abi::ERR_IN_STATUS);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.message {
            Some(message) => f.write_str(message),
            None => f.write_str(&codes::describe(self.0.code)),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<ringway::Error> for Error {
    #[cold]
    fn from(error: ringway::Error) -> Error {
        use ringway::Error::*;
        let mut converted = match error {
            // The engine's own words give advice that is for Rust.
            Truncated { rank, tag, length, capacity, .. } => error!(
                ERR_TRUNCATE,
                "the message from rank {rank} with tag {tag} has {length} bytes, but the buffer has room for {capacity}"
            ),
            InvalidArgument(_) => error!(ERR_ARG, "{error}"),
            Mismatch(_) => error!(ERR_NOT_SAME, "{error}"),
            PeerLost { .. } => error!(ERR_PROC_ABORTED, "{error}"),
            _ => error!(ERR_OTHER, "{error}"),
        };
        converted.0.is_consequence = matches!(error, PeerLost { .. } | PeerClosed { .. } | NoPeers);
        converted
    }
}

impl From<ringway::raw::IdError> for Error {
    #[cold]
    fn from(error: ringway::raw::IdError) -> Error {
        match error {
            ringway::raw::IdError::Forked => ringway::Error::from(error).into(),
            _ => error!(ERR_REQUEST, "the request is given twice, or another thread is completing it"),
        }
    }
}
