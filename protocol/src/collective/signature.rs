//! The part of a call that all ranks must agree on, packed into the 128 bits that each of its messages
//! carries.

use std::fmt;

use super::{Call, ElementType, Op, Pattern};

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
const COLLECTIVES: [(&str, Length); 14] = [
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
];

const ROOT_SHIFT: u32 = 64;
const OP_SHIFT: u32 = 96;
const ELEMENT_SHIFT: u32 = 104;
const COLLECTIVE_SHIFT: u32 = 112;
const NO_ROOT: u32 = u32::MAX;
const NO_OP: u8 = u8::MAX;

impl Pattern<'_> {
    /// The name of the method that makes this call.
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
        }
    }
}

impl Call<'_> {
    /// This call's signature.
    pub fn signature(&self) -> Signature {
        let length = match self.pattern {
            Pattern::Barrier
            | Pattern::Split
            | Pattern::Gatherv { .. }
            | Pattern::Scatterv { .. }
            | Pattern::Alltoallv { .. } => 0,
            Pattern::Gather { .. } | Pattern::Allgather => self.input_bytes as u64,
            Pattern::Alltoall => (self.input_bytes / self.size) as u64,
            Pattern::Allgatherv { counts } => digest(counts, self.element.size_bytes()),
            Pattern::Broadcast { .. }
            | Pattern::Scatter { .. }
            | Pattern::Reduce { .. }
            | Pattern::Allreduce { .. }
            | Pattern::ReduceScatter { .. } => self.output_bytes as u64,
        };
        let root = self.pattern.root().map_or(NO_ROOT, |root| root as u32);
        let op =
            Op::ALL.iter().position(|&op| Some(op) == self.pattern.op()).map_or(NO_OP, |code| code as u8);
        // Records travel as bytes, whose code is 0.
        let element = ElementType::NUMBERS.iter().position(|&number| number == self.element).unwrap_or(0);
        Signature(
            u128::from(length)
                | u128::from(root) << ROOT_SHIFT
                | u128::from(op) << OP_SHIFT
                | (element as u128) << ELEMENT_SHIFT
                | u128::from(self.pattern.code()) << COLLECTIVE_SHIFT,
        )
    }
}

/// FNV-1a over the lengths in bytes. It guards against mistakes, not against a hostile member.
fn digest(counts: &[usize], element_bytes: usize) -> u64 {
    let bytes = counts.iter().flat_map(|&count| (count.wrapping_mul(element_bytes) as u64).to_le_bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = |shift: u32| usize::from((self.0 >> shift) as u8);
        let (Some((name, meaning)), Some(element)) =
            (COLLECTIVES.get(code(COLLECTIVE_SHIFT)), ElementType::NUMBERS.get(code(ELEMENT_SHIFT)))
        else {
            return write!(f, "an unknown collective ({:#x})", { self.0 });
        };
        let length = self.0 as u64;
        let count = length / element.size_bytes() as u64;
        match meaning {
            Length::NoData => return f.write_str(name),
            Length::PerPair => write!(f, "{name}({element}"),
            Length::Total => write!(f, "{name}({count} x {element}"),
            Length::PerRank => write!(f, "{name}({count} x {element} per rank"),
            Length::Digest => write!(f, "{name}({element}, counts with digest {length:x}"),
        }?;
        if let Some(op) = Op::ALL.get(code(OP_SHIFT)) {
            write!(f, ", {op}")?;
        }
        match (self.0 >> ROOT_SHIFT) as u32 {
            NO_ROOT => f.write_str(")"),
            root => write!(f, ", root {root})"),
        }
    }
}
