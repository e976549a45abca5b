//! The collectives that borrow their buffers, and return when this rank's part is over.

use bytemuck::Pod;
use ringway_protocol::collective::{ElementType, Op, Pattern};

use crate::api::buffer::{bytes_of, bytes_of_mut};
use crate::raw::{Collective, Operand};
use crate::{Comm, Result};

/// # Collectives
///
/// Every rank must make the same calls in the same order, with the same root, operation, element type and
/// length. A rank that receives from one that differs gets [`Error::Mismatch`](crate::Error::Mismatch), and one
/// that depends on a lost member gets [`Error::PeerLost`](crate::Error::PeerLost). After an error the output's
/// contents are unspecified.
///
/// Blocks lie in rank order with no gaps. Counts are in elements, one for each rank.
impl Comm {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run_collective::<u8>(Pattern::Barrier, &[], &mut [])
    }

    /// Copies the root's `data` into every other rank's.
    pub fn broadcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.run_collective(Pattern::Broadcast { root }, &[], data)
    }

    /// Puts every rank's `input` into the root's `output`. The other ranks' `output` is not used.
    pub fn gather<T: Pod>(&self, root: usize, input: &[T], output: &mut [T]) -> Result<()> {
        self.run_collective(Pattern::Gather { root }, input, output)
    }

    /// [`gather`](Self::gather) with `counts[r]` elements from rank `r`. Only the root's `counts` is used.
    pub fn gatherv<T: Pod>(
        &self,
        root: usize,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.run_collective(Pattern::Gatherv { root, counts }, input, output)
    }

    /// Gives each rank's `output` its block of the root's `input`. The other ranks' `input` is not used.
    pub fn scatter<T: Pod>(&self, root: usize, input: &[T], output: &mut [T]) -> Result<()> {
        self.run_collective(Pattern::Scatter { root }, input, output)
    }

    /// [`scatter`](Self::scatter) with `counts[r]` elements for rank `r`. Only the root's `counts` is used.
    pub fn scatterv<T: Pod>(
        &self,
        root: usize,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
    ) -> Result<()> {
        self.run_collective(Pattern::Scatterv { root, counts }, input, output)
    }

    /// Puts every rank's `input` into every rank's `output`.
    pub fn allgather<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run_collective(Pattern::Allgather, input, output)
    }

    /// [`allgather`](Self::allgather) with `counts[r]` elements from rank `r`. All ranks give the same `counts`.
    pub fn allgatherv<T: Pod>(&self, input: &[T], output: &mut [T], counts: &[usize]) -> Result<()> {
        self.run_collective(Pattern::Allgatherv { counts }, input, output)
    }

    /// Makes block `j` of rank `i`'s `input` block `i` of rank `j`'s `output`.
    pub fn alltoall<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run_collective(Pattern::Alltoall, input, output)
    }

    /// [`alltoall`](Self::alltoall) with `input_counts[r]` elements for rank `r`, and `output_counts[r]` from it.
    pub fn alltoallv<T: Pod>(
        &self,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        self.run_collective(Pattern::Alltoallv { input_counts, output_counts }, input, output)
    }

    /// Combines all ranks' `data`, element by element, into the root's. The other ranks' is left as it was.
    pub fn reduce<T: Pod>(&self, root: usize, data: &mut [T], op: Op) -> Result<()> {
        self.run_collective(Pattern::Reduce { root, op }, &[], data)
    }

    /// Combines all ranks' `data`, element by element, into every rank's. `T` is an integer or a float.
    ///
    /// A float result has the same bits on every rank, and on every run with this length and this many ranks.
    /// It is rounded to nearest and keeps denormals, whatever floating-point mode the caller is in.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let mut ranks = [1u64];
    /// world.allreduce(&mut ranks, ringway::Op::Sum)?;
    /// assert_eq!(ranks[0], world.size() as u64);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn allreduce<T: Pod>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.run_collective(Pattern::Allreduce { op }, &[], data)
    }

    /// Combines all ranks' `input`, element by element, and gives each rank's `output` its block of the result.
    pub fn reduce_scatter<T: Pod>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.run_collective(Pattern::ReduceScatter { op }, input, output)
    }

    #[inline]
    fn run_collective<T: Pod>(&self, pattern: Pattern<'_>, input: &[T], output: &mut [T]) -> Result<()> {
        let element = ElementType::of::<T>();
        let [input, output] =
            [bytes_of(input), bytes_of_mut(output)].map(|memory| Operand::new(memory, element));
        // SAFETY: both slices are borrowed for the call, the output mutably.
        unsafe { self.raw.collective(&Collective::new(pattern, input, output)) }.map(drop)
    }
}
