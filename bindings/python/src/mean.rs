//! The operation "avg": a sum, which each rank that gets it then divides.

use half::{bf16, f16};
use ringway::{ElementType, Op};

/// The division of one type's sums.
#[derive(Clone, Copy)]
pub(crate) struct Mean {
    number: ElementType,
    ranks: usize,
}

impl Mean {
    /// `None` unless the elements are floats, or pairs of them.
    pub(crate) fn new(element: ElementType, ranks: usize) -> Option<Mean> {
        let number = element.reduced_as(Op::Sum)?;
        matches!(number, ElementType::F16 | ElementType::BF16 | ElementType::F32 | ElementType::F64)
            .then_some(Mean { number, ranks })
    }

    pub(crate) fn divide(self, sums: &mut [u8]) {
        macro_rules! each {
            ($float:ty, $divide:expr) => {
                for sum in sums.as_chunks_mut().0 {
                    *sum = <$float>::to_ne_bytes($divide(<$float>::from_ne_bytes(*sum)));
                }
            };
        }
        let ranks = self.ranks as f32;
        match self.number {
            ElementType::F16 => each!(f16, |sum: f16| f16::from_f32(sum.to_f32() / ranks)),
            ElementType::BF16 => each!(bf16, |sum: bf16| bf16::from_f32(sum.to_f32() / ranks)),
            ElementType::F32 => each!(f32, |sum| sum / ranks),
            _ => each!(f64, |sum| sum / self.ranks as f64),
        }
    }
}
