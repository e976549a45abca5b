//! What a collective's buffers hold, and how a reduction combines two of those values.
//!
//! The `ringway` crate re-exports [`Op`], [`ElementType`] and [`Dtype`]. Unlike the rest of this crate, their public
//! methods and traits are part of its interface, and must keep working in later releases.

use std::any::TypeId;
use std::fmt;

use super::Dtype;

/// The type of a buffer's elements. All ranks of a collective must use the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// `u8`, and untyped bytes.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `u128`.
    U128,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `i128`.
    I128,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// IEEE 754's half precision: `f16` of the `half` crate.
    F16,
    /// bfloat16: `bf16` of the `half` crate.
    BF16,
    /// Other plain data, of this many bytes each. It travels as bytes, and no [`Op`] is defined on it.
    Other(usize),
    /// A type of NumPy's arrays that is none of the numbers above.
    Dtype(Dtype),
}

/// How a reduction combines the ranks' elements.
///
/// Integer arithmetic wraps. With floats, a NaN on any rank gives NaN, and `-0.0` is less than `0.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Addition.
    Sum,
    /// Multiplication.
    Product,
    /// The least value.
    Min,
    /// The greatest value.
    Max,
    /// Bitwise and, for integers.
    BitAnd,
    /// Bitwise or, for integers.
    BitOr,
    /// Bitwise exclusive or, for integers.
    BitXor,
}

impl ElementType {
    /// The numeric types. A type's place in this list is its code on the wire.
    const NUMBERS: [Self; 14] = [
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
        Self::U128,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::I128,
        Self::F32,
        Self::F64,
        Self::F16,
        Self::BF16,
    ];

    /// The element type of a `[T]`. `usize` and `isize` count as the integers of their width.
    #[inline]
    pub fn of<T: 'static>() -> Self {
        // Each comparison is of constants, so none is left at run time.
        macro_rules! first_equal {
            ($($number:ty => $element:expr),*) => {
                $(if TypeId::of::<T>() == TypeId::of::<$number>() { $element } else)* { Self::Other(size_of::<T>()) }
            };
        }
        let wide = size_of::<usize>() == 8;
        first_equal! {
            u8 => Self::U8, u16 => Self::U16, u32 => Self::U32, u64 => Self::U64, u128 => Self::U128,
            i8 => Self::I8, i16 => Self::I16, i32 => Self::I32, i64 => Self::I64, i128 => Self::I128,
            usize => if wide { Self::U64 } else { Self::U32 }, isize => if wide { Self::I64 } else { Self::I32 },
            f32 => Self::F32, f64 => Self::F64, half::f16 => Self::F16, half::bf16 => Self::BF16
        }
    }

    /// The size of one element.
    pub fn size_bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
            Self::U128 | Self::I128 => 16,
            Self::Other(size_bytes) => size_bytes,
            Self::Dtype(dtype) => dtype.size_bytes(),
        }
    }

    /// The numbers on which a reduction works, or `None` if `op` is not defined on this type.
    ///
    /// That is the type itself for a number. A sum of complex numbers works on their parts, and booleans are bytes.
    pub fn reduced_as(self, op: Op) -> Option<Self> {
        match self {
            Self::Other(_) => None,
            Self::Dtype(dtype) => dtype.reduced_as(op),
            Self::F16 | Self::BF16 | Self::F32 | Self::F64
                if matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor) =>
            {
                None
            }
            number => Some(number),
        }
    }

    /// Its name on the wire. Records travel as bytes, whose code is 0.
    pub(super) fn code(self) -> u64 {
        match self {
            Self::Dtype(dtype) => dtype.code(),
            _ => Self::NUMBERS.iter().position(|&number| number == self).unwrap_or(0) as u64,
        }
    }

    pub(super) fn from_code(code: u64) -> Option<Self> {
        let number = usize::try_from(code).ok().and_then(|code| Self::NUMBERS.get(code).copied());
        number.or_else(|| Dtype::from_code(code).map(Self::Dtype))
    }
}

impl Op {
    /// Every operation. An operation's place in this list is its code on the wire.
    pub(super) const ALL: [Self; 7] =
        [Self::Sum, Self::Product, Self::Min, Self::Max, Self::BitAnd, Self::BitOr, Self::BitXor];
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = self.size_bytes().saturating_mul(8);
        match self {
            Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::U128 => write!(f, "u{bits}"),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::I128 => write!(f, "i{bits}"),
            Self::F16 | Self::F32 | Self::F64 => write!(f, "f{bits}"),
            Self::BF16 => f.write_str("bf16"),
            Self::Other(size_bytes) => write!(f, "{size_bytes}-byte records"),
            Self::Dtype(dtype) => dtype.fmt(f),
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::BitAnd => "bitwise and",
            Self::BitOr => "bitwise or",
            Self::BitXor => "bitwise xor",
        })
    }
}
