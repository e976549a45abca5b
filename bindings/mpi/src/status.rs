//! Statuses. The two words that are the library's own hold the length in bytes, and whether the request was cancelled, as
//! MPICH's do: its wrappers for Fortran copy them.

use std::cell::Cell;

use crate::abi::{ANY_SOURCE, ANY_TAG, PROC_NULL, STATUS_IGNORE, SUCCESS, Status, UNDEFINED};
use crate::arguments::{Address, CountOut, FromC, ListOut, Out, count};
use crate::datatype::Datatype;
use crate::errors::{Error, Result};
use crate::handles::Ref;

/// What a status says, but for its error.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Outcome {
    source: i32,
    tag: i32,
    len_bytes: u64,
    is_cancelled: bool,
}

/// How a request has ended.
#[derive(Clone)]
pub(crate) struct Ended {
    pub(crate) outcome: Outcome,
    pub(crate) error: Option<Error>,
}

/// A status, or an array of them, that may be ignored.
#[derive(Clone, Copy)]
pub(crate) struct StatusOut(Option<ListOut<Status>>);

impl Outcome {
    /// That of a request which is null or inactive.
    pub(crate) const EMPTY: Outcome =
        Outcome { source: ANY_SOURCE, tag: ANY_TAG, len_bytes: 0, is_cancelled: false };

    pub(crate) const CANCELLED: Outcome = Outcome { is_cancelled: true, ..Outcome::EMPTY };

    /// Writes all but the error.
    #[inline]
    pub(crate) fn write(self, status: &Cell<Status>) {
        let mut new = Status { source: self.source, tag: self.tag, ..status.get() };
        new.internal[0] = self.len_bytes as u32;
        new.internal[1] = ((self.len_bytes >> 32) as u32) << 1 | u32::from(self.is_cancelled);
        status.set(new);
    }
}

impl From<ringway::Status> for Outcome {
    #[inline]
    fn from(status: ringway::Status) -> Outcome {
        match status.source {
            ringway::NULL_RANK => Outcome { source: PROC_NULL, ..Outcome::EMPTY },
            source => Outcome {
                source: source as i32,
                tag: status.tag as i32,
                len_bytes: status.bytes,
                is_cancelled: false,
            },
        }
    }
}

impl From<Status> for Outcome {
    fn from(Status { source, tag, internal, .. }: Status) -> Outcome {
        let len_bytes = u64::from(internal[1] >> 1) << 32 | u64::from(internal[0]);
        Outcome { source, tag, len_bytes, is_cancelled: internal[1] & 1 == 1 }
    }
}

impl Ended {
    pub(crate) const EMPTY: Ended = Ended { outcome: Outcome::EMPTY, error: None };

    /// Reports it from a call that has one status.
    #[inline(always)]
    pub(crate) fn report(self, status: StatusOut) -> Result<()> {
        status.write(self.outcome)?;
        self.error.map_or(Ok(()), Err)
    }

    #[cold]
    fn failed(error: ringway::Error) -> Ended {
        let outcome = match error {
            ringway::Error::Cancelled => return Ended { outcome: Outcome::CANCELLED, error: None },
            ringway::Error::Truncated { rank, tag, .. } => {
                Outcome { source: rank as i32, tag: tag as i32, ..Outcome::EMPTY }
            }
            _ => Outcome::EMPTY,
        };
        Ended { outcome, error: Some(error.into()) }
    }
}

impl From<ringway::Result<ringway::Status>> for Ended {
    #[inline(always)]
    fn from(result: ringway::Result<ringway::Status>) -> Ended {
        result.map_or_else(Ended::failed, |status| Ended { outcome: status.into(), error: None })
    }
}

impl StatusOut {
    pub(crate) const IGNORE: StatusOut = StatusOut(None);

    /// Its first statuses, or none if it is ignored.
    #[inline]
    pub(crate) fn first(self, len: usize) -> Result<&'static [Cell<Status>]> {
        self.0.map_or(Ok(&[]), |list| list.first(len))
    }

    #[inline(always)]
    pub(crate) fn write(self, outcome: Outcome) -> Result<()> {
        self.first(1).map(|statuses| statuses.iter().for_each(|status| outcome.write(status)))
    }

    /// Writes the empty status, whose error is defined too.
    pub(crate) fn write_empty(self) -> Result<()> {
        self.first(1)?.iter().for_each(|status| status.set(Status { error: SUCCESS, ..status.get() }));
        self.write(Outcome::EMPTY)
    }
}

impl FromC<*mut Status> for StatusOut {
    #[inline(always)]
    unsafe fn from_c(pointer: *mut Status) -> Result<StatusOut> {
        // SAFETY: the caller vouches for it.
        (Address::of(pointer) != STATUS_IGNORE)
            .then(|| unsafe { FromC::from_c(pointer) })
            .transpose()
            .map(StatusOut)
    }
}

pub(crate) fn get_count(status: Out<Status>, datatype: Ref<Datatype>, out: CountOut) -> Result<()> {
    let (len_bytes, size_bytes) =
        (Outcome::from(status.get()).len_bytes as i64, datatype.layout().size_bytes());
    out.set(match len_bytes.checked_rem(size_bytes) {
        Some(0) => len_bytes / size_bytes,
        None if len_bytes == 0 => 0,
        _ => UNDEFINED.into(),
    });
    Ok(())
}

pub(crate) fn get_elements(status: Out<Status>, datatype: Ref<Datatype>, out: CountOut) -> Result<()> {
    out.set(
        datatype
            .layout()
            .elements_in(Outcome::from(status.get()).len_bytes as i64)
            .unwrap_or(UNDEFINED.into()),
    );
    Ok(())
}

pub(crate) fn status_set_elements(status: Out<Status>, datatype: Ref<Datatype>, elements: i64) -> Result<()> {
    let len_bytes = datatype.layout().bytes_of(count(elements)? as i64);
    let len_bytes =
        len_bytes.ok_or_else(|| error!(ERR_COUNT, "no message of this datatype has {elements} elements"))?;
    Outcome { len_bytes: len_bytes as u64, ..status.get().into() }.write(status);
    Ok(())
}

pub(crate) fn status_set_cancelled(status: Out<Status>, is_cancelled: bool) -> Result<()> {
    Outcome { is_cancelled, ..status.get().into() }.write(status);
    Ok(())
}

pub(crate) fn test_cancelled(status: Out<Status>, flag: Out<i32>) -> Result<()> {
    flag.set(Outcome::from(status.get()).is_cancelled.into());
    Ok(())
}

macro_rules! accessors {
    ($($field:ident: $get:ident, $set:ident;)*) => {$(
        pub(crate) fn $get(status: Out<Status>, out: Out<i32>) -> Result<()> {
            out.set(status.get().$field);
            Ok(())
        }

        pub(crate) fn $set(status: Out<Status>, $field: i32) -> Result<()> {
            status.set(Status { $field, ..status.get() });
            Ok(())
        }
    )*};
}

accessors! {
    source: status_get_source, status_set_source;
    tag: status_get_tag, status_set_tag;
    error: status_get_error, status_set_error;
}

/// Fortran's statuses are laid out as C's.
#[cfg(mpich)]
pub(crate) fn copy(from: Out<Status>, to: Out<Status>) -> Result<()> {
    to.set(from.get());
    Ok(())
}
