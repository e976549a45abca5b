//! What a buffer's elements are, for collectives, whose ranks must agree on that.

use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use ringway::{Dtype, ElementType};

use crate::export::Export;

/// A type that the buffer's format names with one code.
#[derive(Clone, Copy)]
pub(crate) struct Scalar {
    /// The letter that NumPy's array interface has for it.
    pub(crate) kind: u8,
    big_endian: bool,
}

const NATIVE_IS_BIG: bool = cfg!(target_endian = "big");

pub(crate) fn element_type(owner: &Bound<'_, PyAny>, buffer: &Export) -> PyResult<ElementType> {
    let size_bytes = buffer.item_bytes();
    let dtype = match Scalar::of(buffer) {
        None if buffer.format() == b"E" => return Ok(ElementType::BF16),
        Some(scalar) => match scalar.number(size_bytes) {
            Some(number) => return Ok(number),
            None => Dtype::new(scalar.kind, scalar.big_endian, size_bytes, ""),
        },
        None => match numpy_dtype(owner) {
            // That of the package ml_dtypes, which has no format.
            Some(dtype) if dtype.getattr("name")?.eq("bfloat16")? => return Ok(ElementType::BF16),
            Some(dtype) => describe(&dtype, size_bytes)?,
            None => Dtype::new(b'V', false, size_bytes, &String::from_utf8_lossy(buffer.format())),
        },
    };
    Ok(ElementType::Dtype(dtype))
}

impl Scalar {
    pub(crate) fn of(buffer: &Export) -> Option<Scalar> {
        let (big_endian, code) = match buffer.format() {
            [b'>' | b'!', code @ ..] => (true, code),
            [b'<', code @ ..] => (false, code),
            [b'@' | b'=' | b'^', code @ ..] | code => (NATIVE_IS_BIG, code),
        };
        let kind = match code {
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => b'u',
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => b'i',
            [b'e' | b'f' | b'd' | b'g'] => b'f',
            [b'Z', b'f' | b'd' | b'g'] | [b'F' | b'D' | b'G'] => b'c',
            [b'?'] => b'b',
            [len @ .., b's'] if len.iter().all(u8::is_ascii_digit) => b'S',
            [len @ .., b'u' | b'w'] if len.iter().all(u8::is_ascii_digit) => b'U',
            _ => return None,
        };
        Some(Scalar { kind, big_endian })
    }

    pub(crate) fn is_native(self) -> bool {
        self.big_endian == NATIVE_IS_BIG
    }

    /// The type that Rust and C have for it.
    fn number(self, size_bytes: usize) -> Option<ElementType> {
        Some(match (self.kind, size_bytes) {
            (b'u', 1) => ElementType::U8,
            (b'i', 1) => ElementType::I8,
            _ if !self.is_native() => return None,
            (b'u', 2) => ElementType::U16,
            (b'u', 4) => ElementType::U32,
            (b'u', 8) => ElementType::U64,
            (b'i', 2) => ElementType::I16,
            (b'i', 4) => ElementType::I32,
            (b'i', 8) => ElementType::I64,
            (b'f', 2) => ElementType::F16,
            (b'f', 4) => ElementType::F32,
            (b'f', 8) => ElementType::F64,
            _ => return None,
        })
    }
}

fn numpy_dtype<'py>(owner: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let array =
        if owner.is_instance_of::<PyMemoryView>() { owner.getattr("obj").ok()? } else { owner.clone() };
    array.getattr("dtype").ok().filter(|dtype| dtype.hasattr("names").unwrap_or(false))
}

/// A buffer has no format for dates. Its format for records varies with how the array happens to be aligned.
fn describe(dtype: &Bound<'_, PyAny>, size_bytes: usize) -> PyResult<Dtype> {
    let type_string: String = dtype.getattr("str")?.extract()?;
    if let [order, kind @ (b'm' | b'M'), ..] = *type_string.as_bytes() {
        let unit = type_string.split(['[', ']']).nth(1).unwrap_or_default();
        return Ok(Dtype::new(kind, order == b'>', size_bytes, unit));
    }
    // Fields that overlap or are out of order have no `descr`, and an extension's type has only a name.
    let has_fields = !dtype.getattr("names")?.is_none();
    let fields = dtype.getattr("descr").ok().filter(|_| has_fields);
    Ok(Dtype::new(b'V', false, size_bytes, fields.as_ref().unwrap_or(dtype).str()?.to_str()?))
}
