//! Error codes, the calling thread's last error, and the guard that keeps panics out of C.

use std::any::Any;
use std::borrow::Cow;
use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringway::Error;
use ringway::raw::IdError;

use self::ringway_code::*;
use crate::arguments::RINGWAY_NO_RANK;

/// What a call or a request came to. Later versions may add codes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum ringway_code {
    /// Success.
    RINGWAY_OK = 0,
    /// An argument is wrong. Nothing was sent or received.
    RINGWAY_ERROR_ARGUMENT = 1,
    /// A handle is null, stale or of another kind, or its request is held by a queue or another wait.
    RINGWAY_ERROR_HANDLE = 2,
    /// A setting is wrong.
    RINGWAY_ERROR_CONFIG = 3,
    /// The job could not be joined.
    RINGWAY_ERROR_STARTUP = 4,
    /// A peer went away without closing. Other peers are not affected.
    RINGWAY_ERROR_PEER_LOST = 5,
    /// A peer has closed, so it takes and sends no more messages.
    RINGWAY_ERROR_PEER_CLOSED = 6,
    /// One side lacks the resources for a connection. A later request tries again.
    RINGWAY_ERROR_NO_CONNECTION = 7,
    /// A receive or probe takes any source, and every other rank is gone.
    RINGWAY_ERROR_NO_PEERS = 8,
    /// A message was longer than its buffer. It is consumed, and the status has its true length.
    RINGWAY_ERROR_TRUNCATED = 9,
    /// The ranks of a collective did not make the same call.
    RINGWAY_ERROR_MISMATCH = 10,
    /// A cancel won.
    RINGWAY_ERROR_CANCELLED = 11,
    /// The time was up. Every request is still in flight, unharmed.
    RINGWAY_ERROR_TIMEOUT = 12,
    /// There is no request to wait for.
    RINGWAY_ERROR_EMPTY = 13,
    /// This rank has closed.
    RINGWAY_ERROR_CLOSED = 14,
    /// The handle was inherited through fork().
    RINGWAY_ERROR_FORKED = 15,
    /// Closing found sends that had failed with nobody told.
    RINGWAY_ERROR_UNDELIVERED = 16,
    /// The operating system refused something.
    RINGWAY_ERROR_SYSTEM = 17,
    /// A bug in Ringway. Please report its message.
    RINGWAY_ERROR_INTERNAL = 18,
}

/// Why this thread's last failed call failed, in UTF-8. It is never null, and holds until the thread's next
/// failure.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_error_message() -> *const c_char {
    MESSAGE.with(|message| message.get().cast())
}

/// The peer that this thread's last failure names, as a rank of the communicator used, or RINGWAY_NO_RANK.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_error_rank() -> c_int {
    RANK.get()
}

/// A code's name, such as "RINGWAY_ERROR_PEER_LOST", or "unknown". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_error_name(code: c_int) -> *const c_char {
    let known = NAMES.iter().find(|(known, _)| *known as c_int == code);
    known.map_or(c"unknown", |(_, name)| name).as_ptr()
}

const NAMES: [(ringway_code, &CStr); 19] = [
    (RINGWAY_OK, c"RINGWAY_OK"),
    (RINGWAY_ERROR_ARGUMENT, c"RINGWAY_ERROR_ARGUMENT"),
    (RINGWAY_ERROR_HANDLE, c"RINGWAY_ERROR_HANDLE"),
    (RINGWAY_ERROR_CONFIG, c"RINGWAY_ERROR_CONFIG"),
    (RINGWAY_ERROR_STARTUP, c"RINGWAY_ERROR_STARTUP"),
    (RINGWAY_ERROR_PEER_LOST, c"RINGWAY_ERROR_PEER_LOST"),
    (RINGWAY_ERROR_PEER_CLOSED, c"RINGWAY_ERROR_PEER_CLOSED"),
    (RINGWAY_ERROR_NO_CONNECTION, c"RINGWAY_ERROR_NO_CONNECTION"),
    (RINGWAY_ERROR_NO_PEERS, c"RINGWAY_ERROR_NO_PEERS"),
    (RINGWAY_ERROR_TRUNCATED, c"RINGWAY_ERROR_TRUNCATED"),
    (RINGWAY_ERROR_MISMATCH, c"RINGWAY_ERROR_MISMATCH"),
    (RINGWAY_ERROR_CANCELLED, c"RINGWAY_ERROR_CANCELLED"),
    (RINGWAY_ERROR_TIMEOUT, c"RINGWAY_ERROR_TIMEOUT"),
    (RINGWAY_ERROR_EMPTY, c"RINGWAY_ERROR_EMPTY"),
    (RINGWAY_ERROR_CLOSED, c"RINGWAY_ERROR_CLOSED"),
    (RINGWAY_ERROR_FORKED, c"RINGWAY_ERROR_FORKED"),
    (RINGWAY_ERROR_UNDELIVERED, c"RINGWAY_ERROR_UNDELIVERED"),
    (RINGWAY_ERROR_SYSTEM, c"RINGWAY_ERROR_SYSTEM"),
    (RINGWAY_ERROR_INTERNAL, c"RINGWAY_ERROR_INTERNAL"),
];

const MESSAGE_BYTES: usize = 2048;

// Neither has a destructor, so both still work in an `atexit` handler.
thread_local! {
    static MESSAGE: UnsafeCell<[u8; MESSAGE_BYTES]> = const { UnsafeCell::new([0; MESSAGE_BYTES]) };
    static RANK: Cell<c_int> = const { Cell::new(RINGWAY_NO_RANK) };
}

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// An error on its way to C.
pub(crate) struct Failure {
    pub(crate) code: ringway_code,
    pub(crate) rank: c_int,
    message: Cow<'static, str>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(code: ringway_code, message: impl Display) -> Failure {
        Failure { code, rank: RINGWAY_NO_RANK, message: message.to_string().into() }
    }

    pub(crate) fn argument(message: impl Display) -> Failure {
        Failure::new(RINGWAY_ERROR_ARGUMENT, message)
    }

    /// This allocates nothing, since a program that polls meets it all the time.
    pub(crate) fn timeout() -> Failure {
        let message = "the time is up, and no request has ended".into();
        Failure { code: RINGWAY_ERROR_TIMEOUT, rank: RINGWAY_NO_RANK, message }
    }

    fn panic(payload: &(dyn Any + Send)) -> Failure {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        Failure::new(RINGWAY_ERROR_INTERNAL, format!("a bug in Ringway: {}", text.unwrap_or("a panic")))
    }

    /// Makes this the calling thread's last error.
    #[cold]
    fn record(self) -> ringway_code {
        let longest = self.message.len().min(MESSAGE_BYTES - 1);
        let len = (0..=longest).rfind(|&len| self.message.is_char_boundary(len)).unwrap_or(0);
        MESSAGE.with(|buffer| {
            // SAFETY: the buffer is this thread's, and this is the only reference to it.
            let buffer = unsafe { &mut *buffer.get() };
            buffer[..len].copy_from_slice(&self.message.as_bytes()[..len]);
            buffer[len] = 0;
        });
        RANK.set(self.rank);
        self.code
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Failure {
        let (code, rank) = match error {
            Error::Config(_) => (RINGWAY_ERROR_CONFIG, None),
            Error::Startup(_) => (RINGWAY_ERROR_STARTUP, None),
            Error::InvalidArgument(_) => (RINGWAY_ERROR_ARGUMENT, None),
            Error::PeerLost { rank, .. } => (RINGWAY_ERROR_PEER_LOST, Some(rank)),
            Error::PeerClosed { rank, .. } | Error::Discarded { rank, .. } => {
                (RINGWAY_ERROR_PEER_CLOSED, Some(rank))
            }
            Error::NoConnection { rank, .. } => (RINGWAY_ERROR_NO_CONNECTION, Some(rank)),
            Error::NoPeers => (RINGWAY_ERROR_NO_PEERS, None),
            // The engine's message suggests a Rust call, which is no help here.
            Error::Truncated { rank, tag, length, capacity, .. } => {
                let message = format!(
                    "the message from rank {rank} with tag {tag} has {length} bytes, \
                     but the buffer has {capacity}"
                );
                return Failure {
                    code: RINGWAY_ERROR_TRUNCATED,
                    rank: rank as c_int,
                    message: message.into(),
                };
            }
            Error::Mismatch(_) => (RINGWAY_ERROR_MISMATCH, None),
            Error::Cancelled => (RINGWAY_ERROR_CANCELLED, None),
            Error::Closed => (RINGWAY_ERROR_CLOSED, None),
            Error::Forked => (RINGWAY_ERROR_FORKED, None),
            Error::Undelivered { .. } => (RINGWAY_ERROR_UNDELIVERED, None),
            Error::System { .. } => (RINGWAY_ERROR_SYSTEM, None),
            _ => (RINGWAY_ERROR_INTERNAL, None),
        };
        Failure { rank: rank.map_or(RINGWAY_NO_RANK, |rank| rank as c_int), ..Failure::new(code, error) }
    }
}

impl From<IdError> for Failure {
    #[cold]
    fn from(error: IdError) -> Failure {
        match error {
            IdError::Forked => Error::Forked.into(),
            IdError::Stale => {
                Failure::new(RINGWAY_ERROR_HANDLE, "the request handle is stale, or never was one")
            }
            _ => Failure::new(RINGWAY_ERROR_HANDLE, error),
        }
    }
}

impl From<ringway::ConfigError> for Failure {
    fn from(error: ringway::ConfigError) -> Failure {
        Error::from(error).into()
    }
}

/// Runs the body of an exported function.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> ringway_code {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => RINGWAY_OK,
        Ok(Err(failure)) => failure.record(),
        Err(payload) => Failure::panic(&*payload).record(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message() -> String {
        // SAFETY: it is terminated, and nothing fails on this thread meanwhile.
        unsafe { CStr::from_ptr(ringway_error_message()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("plain")), RINGWAY_ERROR_INTERNAL);
        assert_eq!(message(), "a bug in Ringway: plain");
        assert_eq!(guard(|| panic!("{}", message().len())), RINGWAY_ERROR_INTERNAL);
        assert_eq!(message(), "a bug in Ringway: 23");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        guard(|| Err(Failure::argument("é".repeat(MESSAGE_BYTES))));
        assert_eq!(message(), "é".repeat(MESSAGE_BYTES / 2 - 1));
    }

    #[test]
    fn every_code_has_its_own_name() {
        for (number, (code, name)) in NAMES.into_iter().enumerate() {
            assert_eq!((code as usize, format!("{code:?}").as_str()), (number, name.to_str().unwrap()));
        }
    }
}
