//! `MPI_Pack` and its kin. Packed data is the values in order with nothing between them, as in a message.

use std::cell::Cell;
use std::ptr;

use super::Datatype;
use super::layout::multiply;
use super::memory::{Buffer, Bytes};
use crate::arguments::{CountOut, ListOut, count};
use crate::comm::Comm;
use crate::errors::Result;
use crate::handles::Ref;

pub(crate) fn pack(
    from: Buffer,
    packed: ListOut<u8>,
    room: i64,
    position: CountOut,
    _: Ref<Comm>,
) -> Result<()> {
    advance(packed, room, position, from.len_bytes()).map(|window| from.pack(bytes_of(window)))
}

pub(crate) fn unpack(
    packed: ListOut<u8>,
    len: i64,
    position: CountOut,
    into: Buffer,
    _: Ref<Comm>,
) -> Result<()> {
    advance(packed, len, position, into.len_bytes()).map(|window| into.unpack(bytes_of(window)))
}

pub(crate) fn pack_size(copies: i64, datatype: Ref<Datatype>, _: Ref<Comm>, size: CountOut) -> Result<()> {
    size.set(multiply(count(copies)? as i64, datatype.layout.size_bytes())?);
    Ok(())
}

/// Gives the next `len` bytes of a packed buffer, and moves the position past them.
pub(super) fn advance(
    packed: ListOut<u8>,
    room: i64,
    position: CountOut,
    len: usize,
) -> Result<&'static [Cell<u8>]> {
    let start = position.get();
    ensure!((0..=room).contains(&start), ERR_ARG, "position {start} is not in a buffer of {room} bytes");
    ensure!(
        len as i64 <= room - start,
        ERR_TRUNCATE,
        "{len} bytes from position {start} on do not fit in {room}"
    );
    let window = &packed.first(start as usize + len)?[start as usize..];
    position.set(start + len as i64);
    Ok(window)
}

fn bytes_of(window: &[Cell<u8>]) -> Bytes {
    Bytes::of(ptr::from_ref(window) as *const [u8])
}
