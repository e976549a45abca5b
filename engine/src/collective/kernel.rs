//! The arithmetic of reductions, as loops that the compiler vectorises.
//!
//! Every operation is commutative to the last bit, NaNs and signed zeros included. That is what lets two
//! ranks combine the same values in either order and still agree.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ringway_protocol::collective::{ElementType, Op};

/// Sets each element of `target` to itself combined with the same element of `source`. Neither needs
/// to be aligned.
pub(super) fn combine(op: Op, element: ElementType, source: &[u8], target: &mut [u8]) {
    assert_eq!(source.len(), target.len());
    match element {
        ElementType::F16 => return combine_halves::<f16>(op, source, target),
        ElementType::BF16 => return combine_halves::<bf16>(op, source, target),
        _ => {}
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: this CPU has AVX2, which is all that the function requires.
        return unsafe { combine_with_avx2(op, element, source, target) };
    }
    combine_portably(op, element, source, target);
}

/// Widens 16-bit floats to `f32` a batch at a time, combines those, and rounds back to nearest. An `f32` has more than
/// twice their precision, so rounding twice gives the same result as rounding once.
fn combine_halves<T: Pod>(op: Op, source: &[u8], target: &mut [u8])
where
    [T]: HalfFloatSliceExt,
{
    const BATCH: usize = 256;
    let (mut narrow, mut left, mut right) = ([T::zeroed(); BATCH], [0f32; BATCH], [0f32; BATCH]);
    for (source, target) in source.chunks(size_of_val(&narrow)).zip(target.chunks_mut(size_of_val(&narrow))) {
        let len = source.len() / size_of::<T>();
        let (narrow, left, right) = (&mut narrow[..len], &mut left[..len], &mut right[..len]);
        for (bytes, wide) in [(source, &mut *left), (target, &mut *right)] {
            cast_slice_mut(narrow).copy_from_slice(bytes);
            narrow.convert_to_f32_slice(wide);
        }
        combine(op, ElementType::F32, cast_slice(left), cast_slice_mut(right));
        narrow.convert_from_f32_slice(right);
        target.copy_from_slice(cast_slice(narrow));
    }
}

/// The same loops with wider vectors, and with the 64-bit comparisons that baseline x86-64 lacks.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn combine_with_avx2(op: Op, element: ElementType, source: &[u8], target: &mut [u8]) {
    combine_portably(op, element, source, target);
}

/// Inlined so that each caller compiles it for its own instruction set.
#[inline(always)]
fn combine_portably(op: Op, element: ElementType, source: &[u8], target: &mut [u8]) {
    macro_rules! each {
        ($number:ty, |$a:ident, $b:ident| $result:expr) => {
            for (target, source) in target.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
                let ($a, $b) = (<$number>::from_ne_bytes(*target), <$number>::from_ne_bytes(*source));
                *target = <$number>::to_ne_bytes($result);
            }
        };
    }
    macro_rules! integers {
        ($integer:ty) => {
            match op {
                Op::Sum => each!($integer, |a, b| a.wrapping_add(b)),
                Op::Product => each!($integer, |a, b| a.wrapping_mul(b)),
                Op::Min => each!($integer, |a, b| a.min(b)),
                Op::Max => each!($integer, |a, b| a.max(b)),
                Op::BitAnd => each!($integer, |a, b| a & b),
                Op::BitOr => each!($integer, |a, b| a | b),
                Op::BitXor => each!($integer, |a, b| a ^ b),
                _ => unreachable!("no kernel for {op}"),
            }
        };
    }
    macro_rules! floats {
        ($float:ty) => {{
            // Hardware keeps the payload of one operand's NaN, so its choice depends on their order.
            let settle =
                |is_nan: bool, bits| <$float>::from_bits(if is_nan { <$float>::NAN.to_bits() } else { bits });
            let arithmetic = |result: $float| settle(result.is_nan(), result.to_bits());
            // The two picks differ only for zeros of both signs, and the sign bit then decides.
            let least = |a: $float, b: $float| (if a < b { a } else { b }).to_bits();
            let greatest = |a: $float, b: $float| (if a > b { a } else { b }).to_bits();
            match op {
                Op::Sum => each!($float, |a, b| arithmetic(a + b)),
                Op::Product => each!($float, |a, b| arithmetic(a * b)),
                Op::Min => each!($float, |a, b| settle(a.is_nan() | b.is_nan(), least(a, b) | least(b, a))),
                Op::Max => {
                    each!($float, |a, b| settle(a.is_nan() | b.is_nan(), greatest(a, b) & greatest(b, a)))
                }
                _ => unreachable!("planning refuses {op} on floats"),
            }
        }};
    }
    match element {
        ElementType::U8 => integers!(u8),
        ElementType::U16 => integers!(u16),
        ElementType::U32 => integers!(u32),
        ElementType::U64 => integers!(u64),
        ElementType::U128 => integers!(u128),
        ElementType::I8 => integers!(i8),
        ElementType::I16 => integers!(i16),
        ElementType::I32 => integers!(i32),
        ElementType::I64 => integers!(i64),
        ElementType::I128 => integers!(i128),
        ElementType::F32 => floats!(f32),
        ElementType::F64 => floats!(f64),
        _ => unreachable!("planning refuses to reduce {element}"),
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::pod_read_unaligned;
    use proptest::prelude::*;

    use super::*;

    /// Combines at an odd address, and checks that both instruction sets and both orders agree to the bit.
    fn combined<T: Pod>(op: Op, left: &[T], right: &[T]) -> Vec<T> {
        type Kernel = fn(Op, ElementType, &[u8], &mut [u8]);
        let run = |kernel: Kernel, source: &[T], target: &[T]| {
            let mut shifted = [&[0], cast_slice::<T, u8>(target)].concat();
            kernel(op, ElementType::of::<T>(), cast_slice(source), &mut shifted[1..]);
            shifted.split_off(1)
        };
        let result = run(combine, left, right);
        assert_eq!(result, run(combine, right, left));
        if !matches!(ElementType::of::<T>(), ElementType::F16 | ElementType::BF16) {
            assert_eq!(result, run(combine_portably, left, right));
        }
        result.chunks(size_of::<T>()).map(pod_read_unaligned).collect()
    }

    macro_rules! check_integers {
        ($pairs:expr, $($integer:ty),*) => {$({
            let (left, right): (Vec<_>, Vec<_>) = $pairs.iter().map(|&(a, b)| (a as $integer, b as $integer)).unzip();
            let check = |op, plain: fn($integer, $integer) -> $integer| {
                let expected: Vec<_> = left.iter().zip(&right).map(|(&a, &b)| plain(a, b)).collect();
                assert_eq!(combined(op, &left, &right), expected);
            };
            check(Op::Sum, <$integer>::wrapping_add);
            check(Op::Product, <$integer>::wrapping_mul);
            check(Op::Min, Ord::min);
            check(Op::Max, Ord::max);
            check(Op::BitAnd, std::ops::BitAnd::bitand);
            check(Op::BitOr, std::ops::BitOr::bitor);
            check(Op::BitXor, std::ops::BitXor::bitxor);
        })*};
    }

    macro_rules! check_floats {
        ($float:ty) => {{
            let odd_nan = <$float>::from_bits((-<$float>::NAN).to_bits() | 5);
            let infinity = <$float>::INFINITY;
            let values = [0.0, -0.0, 1.5, -2.25, <$float>::MAX, infinity, -infinity, <$float>::NAN, odd_nan];
            let (left, right): (Vec<_>, Vec<_>) = values.iter().flat_map(|&a| values.map(|b| (a, b))).unzip();
            let check = |op, plain: fn($float, $float) -> $float| {
                for ((&a, &b), result) in left.iter().zip(&right).zip(combined(op, &left, &right)) {
                    let is_nan = a.is_nan() || b.is_nan() || plain(a, b).is_nan();
                    let expected = if is_nan { <$float>::NAN } else { plain(a, b) };
                    assert_eq!(result.to_bits(), expected.to_bits(), "{op} of {a} and {b}");
                }
            };
            check(Op::Sum, |a, b| a + b);
            check(Op::Product, |a, b| a * b);
            check(Op::Min, |a, b| std::cmp::min_by(a, b, <$float>::total_cmp));
            check(Op::Max, |a, b| std::cmp::max_by(a, b, <$float>::total_cmp));
        }};
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn integers_combine_as_scalars_do_and_wrap(pairs: Vec<(i64, i64)>) {
            check_integers!(pairs, u8, u16, u32, u64, u128, usize, i8, i16, i32, i128, isize);
        }
    }

    #[test]
    fn floats_commute_to_the_bit_and_keep_nans() {
        check_floats!(f32);
        check_floats!(f64);
    }

    macro_rules! check_halves {
        ($half:ty) => {{
            // Every value meets a scattered one, and each kind of special value meets every other.
            let special = [
                <$half>::ZERO,
                <$half>::NEG_ZERO,
                <$half>::MAX,
                <$half>::INFINITY,
                <$half>::NEG_INFINITY,
                -<$half>::NAN,
            ];
            let scattered =
                (0..=u16::MAX).map(|bits| [bits, bits.wrapping_mul(40_503)].map(<$half>::from_bits).into());
            let (left, right): (Vec<$half>, Vec<$half>) =
                scattered.chain(special.iter().flat_map(|&a| special.map(|b| (a, b)))).unzip();
            let check = |op, plain: fn(f64, f64) -> f64| {
                for ((&a, &b), result) in left.iter().zip(&right).zip(combined(op, &left, &right)) {
                    let exact = plain(a.to_f64(), b.to_f64());
                    let is_nan = a.is_nan() || b.is_nan() || exact.is_nan();
                    let expected = if is_nan { <$half>::NAN } else { <$half>::from_f64(exact) };
                    assert_eq!(result.to_bits(), expected.to_bits(), "{op} of {a} and {b}");
                }
            };
            check(Op::Sum, |a, b| a + b);
            check(Op::Product, |a, b| a * b);
            check(Op::Min, |a, b| std::cmp::min_by(a, b, f64::total_cmp));
            check(Op::Max, |a, b| std::cmp::max_by(a, b, f64::total_cmp));
        }};
    }

    #[test]
    fn halves_round_to_nearest_and_commute_to_the_bit() {
        check_halves!(f16);
        check_halves!(bf16);
    }
}
