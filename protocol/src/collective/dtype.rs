//! The element types of Python's arrays that Rust and C have no name for. Ranks compare them by a short code,
//! from which an error can still name both.

use std::fmt;

use super::signature::digest;
use super::{ElementType, Op};

/// A type in the terms of NumPy's array interface: a kind, a byte order and a size.
///
/// A language binding uses it for elements that [`ElementType`] has no other name for, so that ranks which hold
/// different ones get an error that names both. Booleans can be reduced by anything but a sum, and complex numbers in
/// this machine's byte order by a sum. The rest can only be moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dtype {
    kind: u8,
    big_endian: bool,
    /// What tells types of one kind apart: a record's digest, the unit of a date or duration, or else the size.
    detail: u64,
    size_bytes: usize,
}

/// The letters of the kinds. A kind's code is its place here, counted from 1.
const KINDS: &[u8] = b"biufcmMSUV";

/// The units of dates and durations. A detail holds a place in this list, and above it the unit's multiple.
const UNITS: [&str; 14] = ["", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];
const UNIT_BITS: u32 = 4;

const DETAIL_BITS: u32 = 36;
const DETAIL_MASK: u64 = (1 << DETAIL_BITS) - 1;

impl Dtype {
    /// The width of [`code`](Self::code).
    pub(super) const CODE_BITS: u32 = DETAIL_BITS + 5;

    /// `kind` is the array interface's letter, such as `b'c'` for complex numbers. `detail` is the unit of a date
    /// or a duration, such as `10ms`, or a text that tells a record's fields. A kind or a unit that is not known
    /// makes a record.
    pub fn new(kind: u8, big_endian: bool, size_bytes: usize, detail: &str) -> Dtype {
        let known = match kind {
            b'm' | b'M' => encode_unit(detail),
            b'V' => None,
            _ => KINDS.contains(&kind).then_some(size_bytes as u64),
        };
        let (kind, detail) = match known {
            Some(detail) => (kind, detail),
            None => (b'V', digest(format!("{kind} {big_endian} {size_bytes} {detail}").bytes())),
        };
        // Bytes have no order, and a record's is in its fields.
        let big_endian = big_endian && size_bytes > 1 && !b"SV".contains(&kind);
        Dtype { kind, big_endian, detail: detail & DETAIL_MASK, size_bytes }
    }

    /// The numbers that a reduction combines in its place, if `op` means the same on them.
    pub(super) fn reduced_as(self, op: Op) -> Option<ElementType> {
        let is_native = self.big_endian == cfg!(target_endian = "big");
        match (self.kind, self.size_bytes, op) {
            (b'b', 1, op) if op != Op::Sum => Some(ElementType::U8),
            (b'c', 8, Op::Sum) if is_native => Some(ElementType::F32),
            (b'c', 16, Op::Sum) if is_native => Some(ElementType::F64),
            _ => None,
        }
    }

    pub(super) fn size_bytes(self) -> usize {
        self.size_bytes
    }

    /// It is never below 2³⁶, which leaves the low codes to the numeric types.
    pub(super) fn code(self) -> u64 {
        let kind = KINDS.iter().position(|&kind| kind == self.kind).expect("`new` checks the kind") + 1;
        ((kind as u64) << 1 | u64::from(self.big_endian)) << DETAIL_BITS | self.detail
    }

    /// A code does not hold the size of a record, which comes back as 0.
    pub(super) fn from_code(code: u64) -> Option<Dtype> {
        let kind = *KINDS.get(((code >> (DETAIL_BITS + 1)) as usize).checked_sub(1)?)?;
        let detail = code & DETAIL_MASK;
        let size_bytes = match kind {
            b'V' => 0,
            b'm' | b'M' => 8,
            _ => usize::try_from(detail).ok()?,
        };
        Some(Dtype { kind, big_endian: code >> DETAIL_BITS & 1 == 1, detail, size_bytes })
    }
}

/// NumPy's name for it, and then its type string, which shows the byte order.
impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Dtype { kind, big_endian, detail, size_bytes } = *self;
        let (letter, bits, order) = (char::from(kind), detail * 8, if big_endian { '>' } else { '<' });
        if big_endian {
            f.write_str("big-endian ")?;
        }
        let number = match kind {
            b'b' => return f.write_str("bool"),
            b'V' => return write!(f, "records with digest {detail:09x}"),
            b'S' => return write!(f, "bytes '|S{size_bytes}'"),
            b'U' => return write!(f, "str '{order}U{}'", size_bytes / 4),
            b'm' | b'M' => {
                let name = if kind == b'M' { "datetime64" } else { "timedelta64" };
                let unit = describe_unit(detail);
                return write!(f, "{name}{unit} '{order}{letter}8{unit}'");
            }
            b'i' => "int",
            b'u' => "uint",
            b'f' => "float",
            _ => "complex",
        };
        write!(f, "{number}{bits} '{order}{letter}{size_bytes}'")
    }
}

fn encode_unit(text: &str) -> Option<u64> {
    let unit = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let multiple = match &text[..text.len() - unit.len()] {
        "" => 1,
        digits => digits.parse::<u32>().ok()?,
    };
    Some(u64::from(multiple) << UNIT_BITS | UNITS.iter().position(|&known| known == unit)? as u64)
}

fn describe_unit(detail: u64) -> String {
    match (detail >> UNIT_BITS, UNITS.get(detail as usize % (1 << UNIT_BITS))) {
        (_, None | Some(&"")) => String::new(),
        (1, Some(unit)) => format!("[{unit}]"),
        (multiple, Some(unit)) => format!("[{multiple}{unit}]"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_enough_to_name_the_type() {
        for (dtype, name) in [
            (Dtype::new(b'c', true, 8, ""), "big-endian complex64 '>c8'"),
            (Dtype::new(b'f', false, 2, ""), "float16 '<f2'"),
            (Dtype::new(b'b', true, 1, ""), "bool"),
            (Dtype::new(b'S', true, 5, ""), "bytes '|S5'"),
            (Dtype::new(b'U', false, 20, ""), "str '<U5'"),
            (Dtype::new(b'M', false, 8, "ns"), "datetime64[ns] '<M8[ns]'"),
            (Dtype::new(b'm', false, 8, "25s"), "timedelta64[25s] '<m8[25s]'"),
            (Dtype::new(b'm', false, 8, ""), "timedelta64 '<m8'"),
        ] {
            assert_eq!(Dtype::from_code(dtype.code()), Some(dtype));
            assert_eq!(dtype.to_string(), name);
        }
    }
}
