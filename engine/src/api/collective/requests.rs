//! The collectives that own their buffers, and advance in the background.

use ringway_protocol::collective::{ElementType, Op, Pattern};

use crate::api::request::Handling;
use crate::raw::{Collective, Operand};
use crate::{Comm, RecvBuffer, Request, SendBuffer};

/// # Collectives as requests
///
/// Each starts the collective of the same name without the `i`, and may meet either form on other ranks. It
/// advances with no call from the application, reductions included. One with two buffers gives them back as
/// `(input, output)`. Its [`Status`](crate::Status) holds this rank, the number of earlier collectives on the
/// communicator as the tag, and the output's length.
///
/// Other ranks depend on a collective, so [`cancel`](Request::cancel) never wins, and one whose request is
/// dropped carries on.
impl Comm {
    /// Starts a [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Request<()> {
        // SAFETY: it names no memory.
        unsafe { self.start_on((), Pattern::Barrier, |_| [Operand::empty(ElementType::U8); 2]) }
    }

    /// Starts a [`broadcast`](Self::broadcast). It never writes to the root's buffer.
    pub fn ibroadcast<B: RecvBuffer>(&self, root: usize, data: B) -> Request<B> {
        self.start_in_place(Pattern::Broadcast { root }, data)
    }

    /// Starts a [`gather`](Self::gather).
    pub fn igather<I: SendBuffer, O: RecvBuffer>(&self, root: usize, input: I, output: O) -> Request<(I, O)> {
        self.start_collective(Pattern::Gather { root }, input, output)
    }

    /// Starts a [`gatherv`](Self::gatherv).
    pub fn igatherv<I: SendBuffer, O: RecvBuffer>(
        &self,
        root: usize,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Request<(I, O)> {
        self.start_collective(Pattern::Gatherv { root, counts }, input, output)
    }

    /// Starts a [`scatter`](Self::scatter).
    pub fn iscatter<I: SendBuffer, O: RecvBuffer>(
        &self,
        root: usize,
        input: I,
        output: O,
    ) -> Request<(I, O)> {
        self.start_collective(Pattern::Scatter { root }, input, output)
    }

    /// Starts a [`scatterv`](Self::scatterv).
    pub fn iscatterv<I: SendBuffer, O: RecvBuffer>(
        &self,
        root: usize,
        input: I,
        counts: &[usize],
        output: O,
    ) -> Request<(I, O)> {
        self.start_collective(Pattern::Scatterv { root, counts }, input, output)
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn iallgather<I: SendBuffer, O: RecvBuffer>(&self, input: I, output: O) -> Request<(I, O)> {
        self.start_collective(Pattern::Allgather, input, output)
    }

    /// Starts an [`allgatherv`](Self::allgatherv).
    pub fn iallgatherv<I: SendBuffer, O: RecvBuffer>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Request<(I, O)> {
        self.start_collective(Pattern::Allgatherv { counts }, input, output)
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn ialltoall<I: SendBuffer, O: RecvBuffer>(&self, input: I, output: O) -> Request<(I, O)> {
        self.start_collective(Pattern::Alltoall, input, output)
    }

    /// Starts an [`alltoallv`](Self::alltoallv).
    pub fn ialltoallv<I: SendBuffer, O: RecvBuffer>(
        &self,
        input: I,
        input_counts: &[usize],
        output: O,
        output_counts: &[usize],
    ) -> Request<(I, O)> {
        self.start_collective(Pattern::Alltoallv { input_counts, output_counts }, input, output)
    }

    /// Starts a [`reduce`](Self::reduce). It writes only to the root's buffer.
    pub fn ireduce<B: RecvBuffer>(&self, root: usize, data: B, op: Op) -> Request<B> {
        self.start_in_place(Pattern::Reduce { root, op }, data)
    }

    /// Starts an [`allreduce`](Self::allreduce).
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let pending = world.iallreduce(vec![0.5f32; 1 << 20], ringway::Op::Sum);
    /// // Compute here: the reduction runs meanwhile.
    /// let sums = pending.wait()?.buffer;
    /// assert_eq!(sums[0], 0.5 * world.size() as f32);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn iallreduce<B: RecvBuffer>(&self, data: B, op: Op) -> Request<B> {
        self.start_in_place(Pattern::Allreduce { op }, data)
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    pub fn ireduce_scatter<I: SendBuffer, O: RecvBuffer>(
        &self,
        input: I,
        output: O,
        op: Op,
    ) -> Request<(I, O)> {
        self.start_collective(Pattern::ReduceScatter { op }, input, output)
    }

    fn start_in_place<B: RecvBuffer>(&self, pattern: Pattern<'_>, data: B) -> Request<B> {
        // SAFETY: a `RecvBuffer`'s memory lives as long as it does.
        unsafe { self.start_on(data, pattern, |data| [Operand::empty(data.element_type()), writing(data)]) }
    }

    fn start_collective<I: SendBuffer, O: RecvBuffer>(
        &self,
        pattern: Pattern<'_>,
        input: I,
        output: O,
    ) -> Request<(I, O)> {
        // SAFETY: each buffer's memory lives as long as it does.
        unsafe {
            self.start_on((input, output), pattern, |(input, output)| [reading(input), writing(output)])
        }
    }

    /// # Safety
    /// The input and the output that `operands` names must live as long as `buffer`, wherever that moves.
    unsafe fn start_on<B: Send + 'static>(
        &self,
        buffer: B,
        pattern: Pattern<'_>,
        operands: impl FnOnce(&mut B) -> [Operand; 2],
    ) -> Request<B> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            Request::post(&self.raw, buffer, Handling::owned(), |buffer| {
                let [input, output] = operands(buffer);
                self.raw.icollective(&Collective::new(pattern, input, output))
            })
        }
    }
}

fn reading(buffer: &impl SendBuffer) -> Operand {
    let element = buffer.element_type();
    Operand::new(buffer.memory(), element)
}

fn writing(buffer: &mut impl RecvBuffer) -> Operand {
    // The type comes first: any later use of the buffer would invalidate the pointer to its memory.
    let element = buffer.element_type();
    Operand::new(buffer.memory_mut(), element)
}
