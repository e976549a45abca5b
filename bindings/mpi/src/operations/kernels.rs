//! The predefined operations. Most are the engine's own, and the rest are here.

use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

use half::{bf16, f16};
use ringway::raw::Reducer;
use ringway::{ElementType, Op};
use rustc_apfloat::Float;
use rustc_apfloat::ieee::{Quad, X87DoubleExtended};

use super::Reduction;
use crate::abi::*;
use crate::datatype::scalar::{Class, Element, Format, Scalar};
use crate::handles::Handle;

/// A floating-point number in memory.
trait Real: Copy + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
}

/// One that Rust has no type for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Soft<F>(F);

/// Gives a generic function for the type that has this format.
macro_rules! for_format {
    ($format:expr, $function:ident) => {
        match $format {
            Format::Half => $function::<f16>,
            Format::Brain => $function::<bf16>,
            Format::Single => $function::<f32>,
            Format::Double => $function::<f64>,
            Format::Extended => $function::<Soft<X87DoubleExtended>>,
            Format::Quad => $function::<Soft<Quad>>,
        }
    };
}

/// `None` if MPI does not define the operation on these elements.
pub(super) fn find(operation: Handle, element: Element) -> Option<Reduction> {
    use Class::*;
    let scalar = match (element, operation) {
        (Element::Pair(value, index), MINLOC) => return Some(locate(Ordering::Less, value, index)),
        (Element::Pair(value, index), MAXLOC) => return Some(locate(Ordering::Greater, value, index)),
        (Element::Pair(..), _) => return None,
        (Element::One(scalar), _) => scalar,
    };
    let op = match (operation, scalar.class) {
        (SUM, Signed | Unsigned | Real(_) | Complex(_)) => Op::Sum,
        (PROD, Signed | Unsigned | Real(_)) => Op::Product,
        (MIN, Signed | Unsigned | Real(_)) => Op::Min,
        (MAX, Signed | Unsigned | Real(_)) => Op::Max,
        (BAND, Signed | Unsigned | Byte) => Op::BitAnd,
        (BOR, Signed | Unsigned | Byte) => Op::BitOr,
        (BXOR, Signed | Unsigned | Byte) => Op::BitXor,
        (LAND, Signed | Unsigned | Logical) => return Some(logical(scalar, |left, right| left & right)),
        (LOR, Signed | Unsigned | Logical) => return Some(logical(scalar, |left, right| left | right)),
        (LXOR, Signed | Unsigned | Logical) => return Some(logical(scalar, |left, right| left ^ right)),
        (PROD, Complex(format)) => return Some(each(scalar.bytes, for_format!(format, multiply_complex))),
        _ => return None,
    };
    let (part, width) = (scalar.part(), scalar.bytes.ilog2() as usize);
    let element = match part.class {
        Real(Format::Half) => ElementType::F16,
        Real(Format::Brain) => ElementType::BF16,
        Real(Format::Single) => ElementType::F32,
        Real(Format::Double) => ElementType::F64,
        Real(format) => {
            let combine = for_format!(format, combine_real);
            return Some(each(part.bytes, move |left, right| combine(op, left, right)));
        }
        Signed => {
            [ElementType::I8, ElementType::I16, ElementType::I32, ElementType::I64, ElementType::I128][width]
        }
        _ => {
            [ElementType::U8, ElementType::U16, ElementType::U32, ElementType::U64, ElementType::U128][width]
        }
    };
    Some(Reduction::Native(op, element))
}

/// From a function of one element.
fn each(bytes: usize, combine: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static) -> Reduction {
    let all = move |left: &[u8], right: &mut [u8]| {
        left.chunks_exact(bytes)
            .zip(right.chunks_exact_mut(bytes))
            .for_each(|(left, right)| combine(left, right));
    };
    Reduction::Function(Reducer::new(bytes, true, all).on_any_thread())
}

fn logical(scalar: Scalar, combine: impl Fn(bool, bool) -> bool + Send + Sync + 'static) -> Reduction {
    let is_true = |bytes: &[u8]| bytes.iter().any(|&byte| byte != 0);
    each(scalar.bytes, move |left, right| {
        let result = combine(is_true(left), is_true(right));
        right.fill(0);
        right[0] = result.into();
    })
}

/// Of equal values, the lower index wins.
fn locate(wanted: Ordering, value: Scalar, index: Scalar) -> Reduction {
    let (values, indices, cut) = (comparison(value), comparison(index), value.bytes);
    each(value.bytes + index.bytes, move |left, right| {
        let is_earlier = || indices(&left[cut..], &right[cut..]) == Some(Ordering::Less);
        let wins = match values(&left[..cut], &right[..cut]) {
            Some(Ordering::Equal) => is_earlier(),
            Some(order) => order == wanted,
            // A NaN wins, as it does in a minimum or a maximum.
            None => {
                let [left, right] = [left, &*right].map(|pair| values(&pair[..cut], &pair[..cut]).is_none());
                left && (!right || is_earlier())
            }
        };
        if wins {
            right.copy_from_slice(left);
        }
    })
}

fn comparison(scalar: Scalar) -> fn(&[u8], &[u8]) -> Option<Ordering> {
    fn reals<T: Real>(left: &[u8], right: &[u8]) -> Option<Ordering> {
        T::read(left).partial_cmp(&T::read(right))
    }
    fn unsigned(left: &[u8], right: &[u8]) -> Option<Ordering> {
        left.iter().rev().partial_cmp(right.iter().rev())
    }
    match scalar.class {
        Class::Real(format) => for_format!(format, reals),
        Class::Signed => |left, right| {
            let is_positive = |bytes: &[u8]| bytes[bytes.len() - 1] < 0x80;
            Some(is_positive(left).cmp(&is_positive(right)).then(unsigned(left, right)?))
        },
        _ => unsigned,
    }
}

fn combine_real<T: Real>(op: Op, left: &[u8], right: &mut [u8]) {
    let (a, b) = (T::read(left), T::read(right));
    let result = match (op, a.partial_cmp(&b)) {
        (Op::Product, _) => a * b,
        (Op::Sum, _) | (_, None) => a + b,
        (Op::Min, Some(Ordering::Less)) | (Op::Max, Some(Ordering::Greater)) => a,
        _ => b,
    };
    result.write(right);
}

fn multiply_complex<T: Real>(left: &[u8], right: &mut [u8]) {
    let ((real, imaginary), (left_real, left_imaginary)) =
        (right.split_at_mut(left.len() / 2), left.split_at(left.len() / 2));
    let [a, b, c, d] = [left_real, left_imaginary, real, imaginary].map(T::read);
    (a * c - b * d).write(real);
    (a * d + b * c).write(imaginary);
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Real for $type {
            fn read(bytes: &[u8]) -> $type {
                <$type>::from_le_bytes(bytes.try_into().expect("it has the type's size"))
            }

            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}

reals!(f16, bf16, f32, f64);

impl<F: Float> Real for Soft<F> {
    fn read(bytes: &[u8]) -> Soft<F> {
        let bits = u128::from_le_bytes(bytes.try_into().expect("it has the type's size"));
        Soft(F::from_bits(bits & u128::MAX >> (128 - F::BITS)))
    }

    fn write(self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.0.to_bits().to_le_bytes());
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        impl<F: Float> $trait for Soft<F> {
            type Output = Soft<F>;

            fn $method(self, other: Soft<F>) -> Soft<F> {
                Soft(self.0.$method(other.0).value)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul);
