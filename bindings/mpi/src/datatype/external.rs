//! Packing in `external32`: big-endian, with a `long` in four bytes, a `wchar_t` in two, and a `long double` as a quad.

use rustc_apfloat::ieee::{Quad, X87DoubleExtended};
use rustc_apfloat::{Float, FloatConvert};

use super::Datatype;
use super::layout::multiply;
use super::memory::{Buffer, Bytes};
use super::packing::advance;
use super::scalar::{Class, Format, Scalar};
use crate::arguments::{CountOut, ListOut, Text, count};
use crate::errors::Result;
use crate::handles::Ref;

pub(crate) fn pack_external(
    name: Text,
    from: Buffer,
    packed: ListOut<u8>,
    room: i64,
    position: CountOut,
) -> Result<()> {
    let mut window = advance(packed, room, position, external_len(name, &from)?)?.iter();
    let mut native = vec![0; from.len_bytes()];
    from.pack(Bytes::of(&raw mut native[..]));
    let mut native = native.iter().copied();
    each_number(&from, |scalar| {
        let bits = encode(scalar, little_endian(native.by_ref().take(scalar.bytes)))?;
        bits.to_be_bytes()[16 - scalar.external_bytes..]
            .iter()
            .zip(&mut window)
            .for_each(|(&byte, out)| out.set(byte));
        Ok(())
    })
}

pub(crate) fn unpack_external(
    name: Text,
    packed: ListOut<u8>,
    len: i64,
    position: CountOut,
    into: Buffer,
) -> Result<()> {
    let mut window = advance(packed, len, position, external_len(name, &into)?)?.iter();
    let mut native = Vec::with_capacity(into.len_bytes());
    each_number(&into, |scalar| {
        let bits = window
            .by_ref()
            .take(scalar.external_bytes)
            .fold(0, |bits, byte| bits << 8 | u128::from(byte.get()));
        native.extend(&decode(scalar, bits).to_le_bytes()[..scalar.bytes]);
        Ok(())
    })?;
    into.unpack(Bytes::of(&native[..]));
    Ok(())
}

pub(crate) fn pack_external_size(
    name: Text,
    copies: i64,
    datatype: Ref<Datatype>,
    size: CountOut,
) -> Result<()> {
    check(name)?;
    size.set(multiply(count(copies)? as i64, datatype.layout.external_bytes())?);
    Ok(())
}

fn check(name: Text) -> Result<()> {
    ensure!(
        name == c"external32",
        ERR_UNSUPPORTED_DATAREP,
        "the only representation is \"external32\", not {name:?}"
    );
    Ok(())
}

fn external_len(name: Text, buffer: &Buffer) -> Result<usize> {
    check(name).map(|()| buffer.count() * buffer.layout().external_bytes() as usize)
}

/// A complex number counts as two.
fn each_number(buffer: &Buffer, mut visit: impl FnMut(Scalar) -> Result<()>) -> Result<()> {
    buffer.layout().each_scalar(buffer.count() as i64, &mut |scalar, count| {
        (0..count * scalar.bytes / scalar.part().bytes).try_for_each(|_| visit(scalar.part()))
    })
}

fn little_endian(bytes: impl Iterator<Item = u8>) -> u128 {
    bytes.zip((0..).step_by(8)).map(|(byte, shift)| u128::from(byte) << shift).sum()
}

fn encode(scalar: Scalar, bits: u128) -> Result<u128> {
    if scalar.class == Class::Real(Format::Extended) {
        let quad: Quad = X87DoubleExtended::from_bits(bits % (1 << 80)).convert(&mut false).value;
        return Ok(quad.to_bits());
    }
    let fits = widen(scalar, bits, scalar.external_bytes) == widen(scalar, bits, scalar.bytes);
    ensure!(
        fits,
        ERR_CONVERSION,
        "{bits:#x} does not fit the {} bytes that external32 gives it",
        scalar.external_bytes
    );
    Ok(bits)
}

fn decode(scalar: Scalar, bits: u128) -> u128 {
    if scalar.class == Class::Real(Format::Extended) {
        let extended: X87DoubleExtended = Quad::from_bits(bits).convert(&mut false).value;
        return extended.to_bits();
    }
    widen(scalar, bits, scalar.external_bytes)
}

/// The number in the low `bytes`.
fn widen(scalar: Scalar, bits: u128, bytes: usize) -> u128 {
    let shift = 128 - 8 * bytes;
    if scalar.class == Class::Signed {
        ((bits << shift) as i128 >> shift) as u128
    } else {
        bits << shift >> shift
    }
}
