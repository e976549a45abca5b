//! Presents the application's buffers to one of the engine's collectives, which needs each block in one piece.

use smallvec::SmallVec;

use crate::datatype::memory::{Buffer, Bytes};
use crate::errors::Result;
use crate::plan::{CollectiveStep, Plan, Step};

/// The plan of such a collective, while its buffers are being laid out.
#[derive(Default)]
pub(super) struct Staged {
    plan: Plan,
    /// What is to be unpacked afterwards.
    results: SmallVec<[(Bytes, Buffer); 1]>,
}

/// Blocks as the engine takes them, in bytes.
#[derive(Default)]
pub(super) struct Blocks {
    pub(super) memory: Bytes,
    pub(super) counts: Vec<usize>,
    pub(super) displacements: Option<Vec<usize>>,
}

/// What a collective does with a buffer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Reads,
    Writes,
    Both,
}

impl Blocks {
    /// The block of this rank, or all of them if they have no displacements.
    pub(super) fn of(&self, rank: usize) -> Bytes {
        match &self.displacements {
            Some(_) if self.counts[rank] == 0 => Bytes::EMPTY,
            Some(starts) => self.memory.part(starts[rank], self.counts[rank]),
            None => self.memory,
        }
    }
}

impl Staged {
    #[inline]
    pub(super) fn buffer(&mut self, buffer: Buffer, access: Access) -> Result<Bytes> {
        if let Some(bytes) = buffer.as_bytes() {
            return Ok(bytes);
        }
        self.plan.stage(buffer.len_bytes()).inspect(|&bytes| self.link(buffer, bytes, access))
    }

    /// For an input that the result will overwrite.
    pub(super) fn copy_of(&mut self, buffer: &Buffer) -> Result<Bytes> {
        self.plan.copy_of(buffer)
    }

    /// `access` is given each block's number. They stay where they are unless one needs packing, or two that are written
    /// overlap. MPI forbids that, but other libraries allow it.
    pub(super) fn blocks(&mut self, blocks: Vec<Buffer>, access: impl Fn(usize) -> Access) -> Result<Blocks> {
        let counts: Vec<usize> = blocks.iter().map(Buffer::len_bytes).collect();
        if let Some(pieces) = blocks.iter().map(Buffer::as_bytes).collect::<Option<Vec<_>>>() {
            let (memory, displacements) = Bytes::around(&pieces);
            if access(0) == Access::Reads || are_apart(&displacements, &counts) {
                return Ok(Blocks { memory, counts, displacements: Some(displacements) });
            }
        }
        let memory = self.plan.stage(counts.iter().fold(0, |sum: usize, &len| sum.saturating_add(len)))?;
        let mut start = 0;
        for (number, block) in blocks.into_iter().enumerate() {
            self.link(block, memory.part(start, counts[number]), access(number));
            start += counts[number];
        }
        Ok(Blocks { memory, counts, displacements: None })
    }

    #[inline]
    pub(super) fn around(mut self, collective: Box<CollectiveStep>) -> Plan {
        self.plan.push(Step::Collective(collective));
        if !self.results.is_empty() {
            self.plan.push(Step::Fence);
            self.results.into_iter().for_each(|(bytes, buffer)| self.plan.push(Step::Unpack(bytes, buffer)));
        }
        self.plan
    }

    fn link(&mut self, buffer: Buffer, bytes: Bytes, access: Access) {
        if access != Access::Writes {
            self.plan.push(Step::Pack(buffer.clone(), bytes));
        }
        if access != Access::Reads {
            self.results.push((bytes, buffer));
        }
    }
}

fn are_apart(starts: &[usize], lens: &[usize]) -> bool {
    let mut blocks: SmallVec<[_; 16]> = starts.iter().zip(lens).filter(|&(_, &len)| len > 0).collect();
    blocks.sort_unstable();
    blocks.windows(2).all(|pair| pair[0].0 + pair[0].1 <= *pair[1].0)
}
