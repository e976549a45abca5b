//! The part of a call that all ranks must agree on, packed into the 128 bits that each of its messages
//! carries.

use std::fmt;

use super::layout::{Blocks, Layout};
use super::{Call, Dtype, ElementType, Op, OperandOrder, Pattern};

/// A call's collective, element type, operation, root and length. Ranks agree when theirs are equal.
///
/// Any bits are a valid signature, since a peer supplies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Every envelope has one, and would be padded to its alignment.
#[repr(Rust, packed(8))]
pub struct Signature(pub u128);

impl Signature {
    /// That of a message outside any collective.
    pub const NONE: Signature = Signature(0);
}

/// What a signature's length field holds.
enum Length {
    /// Nothing: the collective moves no user data.
    NoData,
    /// Nothing: only a sender and its receiver know a length, so each message is checked on arrival.
    PerPair,
    Total,
    PerRank,
    /// A digest of every rank's length.
    Digest,
}

/// Name and length field of each collective, at the place that [`Pattern::code`] gives.
const COLLECTIVES: [(&str, Length); 17] = [
    ("barrier", Length::NoData),
    ("broadcast", Length::Total),
    ("gather", Length::PerRank),
    ("gatherv", Length::PerPair),
    ("scatter", Length::PerRank),
    ("scatterv", Length::PerPair),
    ("allgather", Length::PerRank),
    ("allgatherv", Length::Digest),
    ("alltoall", Length::PerRank),
    ("alltoallv", Length::PerPair),
    ("reduce", Length::Total),
    ("allreduce", Length::Total),
    ("reduce_scatter", Length::PerRank),
    ("split", Length::NoData),
    ("reduce_scatterv", Length::Digest),
    ("scan", Length::Total),
    ("exscan", Length::Total),
];

/// Some of a signature's bits.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

/// It holds any length up to 16 PiB.
const LENGTH: Field = Field { shift: 0, bits: 54 };
const ROOT: Field = LENGTH.next(24);
const OP: Field = ROOT.next(3);
const ELEMENT: Field = OP.next(Dtype::CODE_BITS);
/// Set if the caller supplies the reducer. `OP` then holds its order, and `ELEMENT` the size of its elements.
const REDUCER: Field = ELEMENT.next(1);
const COLLECTIVE: Field = REDUCER.next(5);
const _: () = assert!(COLLECTIVE.shift + COLLECTIVE.bits <= u128::BITS);

impl Field {
    const fn next(self, bits: u32) -> Field {
        Field { shift: self.shift + self.bits, bits }
    }

    /// All ones, which stands for no root or no operation.
    fn max(self) -> u64 {
        (1 << self.bits) - 1
    }

    fn pack(self, value: u64) -> u128 {
        u128::from(value & self.max()) << self.shift
    }

    fn unpack(self, signature: Signature) -> u64 {
        (signature.0 >> self.shift) as u64 & self.max()
    }
}

impl Pattern<'_> {
    /// The name by which errors call it, such as `reduce_scatter`.
    pub fn name(&self) -> &'static str {
        COLLECTIVES[usize::from(self.code())].0
    }

    fn code(&self) -> u8 {
        match self {
            Self::Barrier => 0,
            Self::Broadcast { .. } => 1,
            Self::Gather { .. } => 2,
            Self::Gatherv { .. } => 3,
            Self::Scatter { .. } => 4,
            Self::Scatterv { .. } => 5,
            Self::Allgather => 6,
            Self::Allgatherv { .. } => 7,
            Self::Alltoall => 8,
            Self::Alltoallv { .. } => 9,
            Self::Reduce { .. } => 10,
            Self::Allreduce { .. } => 11,
            Self::ReduceScatter { .. } => 12,
            Self::Split => 13,
            Self::ReduceScatterv { .. } => 14,
            Self::Scan { .. } => 15,
            Self::Exscan { .. } => 16,
        }
    }
}

impl Call<'_> {
    pub(super) fn signature(&self, Layout { input, output }: &Layout) -> Signature {
        let digest_of =
            |blocks: &Blocks| digest(blocks.iter().flat_map(|block| (block.len as u64).to_le_bytes()));
        let length = match self.pattern {
            Pattern::Barrier
            | Pattern::Split
            | Pattern::Gatherv { .. }
            | Pattern::Scatterv { .. }
            | Pattern::Alltoallv { .. } => 0,
            Pattern::Allgatherv { .. } => digest_of(output),
            Pattern::ReduceScatterv { .. } => digest_of(input),
            Pattern::Broadcast { .. } | Pattern::Scatter { .. } => output.of(self.rank).len as u64,
            Pattern::Gather { .. }
            | Pattern::Allgather
            | Pattern::Alltoall
            | Pattern::Reduce { .. }
            | Pattern::Allreduce { .. }
            | Pattern::ReduceScatter { .. }
            | Pattern::Scan { .. }
            | Pattern::Exscan { .. } => input.of(self.rank).len as u64,
        };
        let operation = match self.reducer {
            Some(order) => {
                REDUCER.pack(1) | OP.pack(order as u64) | ELEMENT.pack(self.element.size_bytes() as u64)
            }
            None => {
                let op = Op::ALL.iter().position(|&op| Some(op) == self.pattern.op());
                OP.pack(op.map_or(OP.max(), |code| code as u64)) | ELEMENT.pack(self.element.code())
            }
        };
        Signature(
            LENGTH.pack(length)
                | ROOT.pack(self.pattern.root().map_or(ROOT.max(), |root| root as u64))
                | operation
                | COLLECTIVE.pack(self.pattern.code().into()),
        )
    }
}

/// FNV-1a. It guards against mistakes, not against a hostile member.
pub(super) fn digest(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (has_reducer, op, element) =
            (REDUCER.unpack(*self) == 1, OP.unpack(*self), ELEMENT.unpack(*self));
        let element = if has_reducer {
            Some(ElementType::Other(element as usize))
        } else {
            ElementType::from_code(element)
        };
        let (Some((name, meaning)), Some(element)) =
            (COLLECTIVES.get(COLLECTIVE.unpack(*self) as usize), element)
        else {
            return write!(f, "an unknown collective ({:#x})", { self.0 });
        };
        let length = LENGTH.unpack(*self);
        let amount = match length.checked_div(element.size_bytes() as u64) {
            Some(count) => format!("{count} x {element}"),
            None => format!("{length} bytes of {element}"),
        };
        match meaning {
            Length::NoData => return f.write_str(name),
            Length::PerPair => write!(f, "{name}({element}"),
            Length::Total => write!(f, "{name}({amount}"),
            Length::PerRank => write!(f, "{name}({amount} per rank"),
            Length::Digest => write!(f, "{name}({element}, counts with digest {length:x}"),
        }?;
        if has_reducer {
            f.write_str(if op == OperandOrder::Any as u64 {
                ", a reducer that commutes"
            } else {
                ", a reducer in rank order"
            })?;
        } else if let Some(op) = Op::ALL.get(op as usize) {
            write!(f, ", {op}")?;
        }
        match ROOT.unpack(*self) {
            root if root == ROOT.max() => f.write_str(")"),
            root => write!(f, ", root {root})"),
        }
    }
}
