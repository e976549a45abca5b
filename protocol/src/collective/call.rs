//! One rank's call of a collective, and the checks on its arguments.

use super::{ElementType, Op};

/// One rank's call of a collective.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// Which collective.
    pub pattern: Pattern<'a>,
    /// The caller's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// What the buffers hold.
    pub element: ElementType,
    /// The length of the buffer that is only read. Collectives that work in place have none.
    pub input_bytes: usize,
    /// The length of the buffer that takes the result.
    pub output_bytes: usize,
}

/// A collective and its arguments other than buffers. Counts are in elements, one per rank.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "`ringway::Comm` documents these, under the same names")]
pub enum Pattern<'a> {
    Barrier,
    Broadcast { root: usize },
    Gather { root: usize },
    Gatherv { root: usize, counts: &'a [usize] },
    Scatter { root: usize },
    Scatterv { root: usize, counts: &'a [usize] },
    Allgather,
    Allgatherv { counts: &'a [usize] },
    Alltoall,
    Alltoallv { input_counts: &'a [usize], output_counts: &'a [usize] },
    Reduce { root: usize, op: Op },
    Allreduce { op: Op },
    ReduceScatter { op: Op },
    Split,
}

/// Why a call's arguments cannot be right, whatever the other ranks pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The root is no member.
    #[error("root {root} is not one of the communicator's ranks, 0 to {}", size - 1)]
    Root {
        /// The root asked for.
        root: usize,
        /// The number of ranks.
        size: usize,
    },
    /// The operation is not defined on the type.
    #[error("{op} is not defined on {element}")]
    Op {
        /// The operation asked for.
        op: Op,
        /// What the buffers hold.
        element: ElementType,
    },
    /// There is not one count per rank.
    #[error("{counts} counts were given for {size} ranks")]
    Counts {
        /// How many there are.
        counts: usize,
        /// The number of ranks.
        size: usize,
    },
    /// A buffer cannot be cut into equal parts of whole elements.
    #[error("the {buffer} holds {len_bytes} bytes, which is not a multiple of {parts} x {element}")]
    Indivisible {
        /// Which buffer.
        buffer: &'static str,
        /// Its length.
        len_bytes: usize,
        /// The number of parts.
        parts: usize,
        /// What it holds.
        element: ElementType,
    },
    /// A buffer's length does not follow from the other arguments.
    #[error("the {buffer} holds {len} elements, but {rule} is {needed}")]
    Length {
        /// Which buffer.
        buffer: &'static str,
        /// Its length, in elements.
        len: usize,
        /// Where the right length comes from.
        rule: &'static str,
        /// The right length, in elements.
        needed: u128,
    },
}

impl Pattern<'_> {
    /// The root, if the collective has one.
    pub fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root }
            | Self::Gather { root }
            | Self::Gatherv { root, .. }
            | Self::Scatter { root }
            | Self::Scatterv { root, .. }
            | Self::Reduce { root, .. } => Some(root),
            _ => None,
        }
    }

    /// The operation, if the collective is a reduction.
    pub fn op(&self) -> Option<Op> {
        match *self {
            Self::Reduce { op, .. } | Self::Allreduce { op } | Self::ReduceScatter { op } => Some(op),
            _ => None,
        }
    }
}

impl Call<'_> {
    pub(super) fn check(&self) -> Result<(), CallError> {
        let Self { pattern, rank, size, element, .. } = *self;
        assert!(rank < size);
        if let Some(root) = pattern.root().filter(|&root| root >= size) {
            return Err(CallError::Root { root, size });
        }
        if let Some(op) = pattern.op().filter(|&op| element.reduced_as(op).is_none()) {
            return Err(CallError::Op { op, element });
        }
        let input = self.measure("input", self.input_bytes)?;
        let output = self.measure("output", self.output_bytes)?;
        let off_root = pattern.root().is_some_and(|root| root != rank);
        match pattern {
            Pattern::Barrier
            | Pattern::Broadcast { .. }
            | Pattern::Reduce { .. }
            | Pattern::Allreduce { .. } => Ok(()),
            _ if off_root => Ok(()),
            Pattern::Gather { .. } | Pattern::Allgather | Pattern::Split => {
                output.is("the input's length times the number of ranks", input.len as u128 * size as u128)
            }
            Pattern::Scatter { .. } | Pattern::ReduceScatter { .. } => {
                input.is("the output's length times the number of ranks", output.len as u128 * size as u128)
            }
            Pattern::Gatherv { counts, .. } | Pattern::Allgatherv { counts } => {
                output.is("the sum of the counts", self.total(counts)?)?;
                input.is("this rank's count", counts[rank] as u128)
            }
            Pattern::Scatterv { counts, .. } => {
                input.is("the sum of the counts", self.total(counts)?)?;
                output.is("this rank's count", counts[rank] as u128)
            }
            Pattern::Alltoall if !input.len.is_multiple_of(size) => Err(CallError::Indivisible {
                buffer: "input",
                len_bytes: self.input_bytes,
                parts: size,
                element,
            }),
            Pattern::Alltoall => output.is("the input's length", input.len as u128),
            Pattern::Alltoallv { input_counts, output_counts } => {
                input.is("the sum of the input counts", self.total(input_counts)?)?;
                output.is("the sum of the output counts", self.total(output_counts)?)?;
                Measured { buffer: "output's part from this rank", len: output_counts[rank] }
                    .is("the count that it sends to itself", input_counts[rank] as u128)
            }
        }
    }

    fn measure(&self, buffer: &'static str, len_bytes: usize) -> Result<Measured, CallError> {
        let element_bytes = self.element.size_bytes().max(1);
        if !len_bytes.is_multiple_of(element_bytes) {
            return Err(CallError::Indivisible { buffer, len_bytes, parts: 1, element: self.element });
        }
        Ok(Measured { buffer, len: len_bytes / element_bytes })
    }

    fn total(&self, counts: &[usize]) -> Result<u128, CallError> {
        if counts.len() != self.size {
            return Err(CallError::Counts { counts: counts.len(), size: self.size });
        }
        Ok(counts.iter().map(|&count| count as u128).sum())
    }
}

/// A buffer's name and its length in elements.
struct Measured {
    buffer: &'static str,
    len: usize,
}

impl Measured {
    fn is(&self, rule: &'static str, needed: u128) -> Result<(), CallError> {
        if self.len as u128 == needed {
            return Ok(());
        }
        Err(CallError::Length { buffer: self.buffer, len: self.len, rule, needed })
    }
}
