//! Collectives: from a caller's arguments to a task for the executor.

use ringway_protocol::collective::{Call, ElementType, Op, Pattern};
use ringway_transport::Region;

use super::{Comm, Reducer, RequestId, region};
use crate::api::is_untyped;
use crate::collective::{Binding, PlanError, Task, input_offset};
use crate::core::Posting;
use crate::requests::Product;
use crate::runtime::Locked;
use crate::{Error, Result, Status};

/// One rank's call of a collective.
///
/// Ranks must agree on the pattern, the element type and the lengths. Each chooses its displacements, and whether it
/// works [in place](Self::in_place), for itself. If ranks describe the data of a collective that combines nothing in
/// different types, as MPI allows, they all give it as [`ElementType::U8`] and count in bytes.
///
/// ```
/// use ringway::ElementType;
/// use ringway::raw::{Collective, Operand, Pattern};
/// use std::ptr::from_mut;
///
/// # let engine = ringway::Engine::start(ringway::Config::default())?;
/// # let world = engine.world();
/// // Each rank has one byte, and they are gathered into every other place of the table.
/// let (rank, size) = (world.rank(), world.size());
/// let counts = vec![1; size];
/// let displacements: Vec<usize> = (0..size).map(|rank| 2 * rank).collect();
/// let mut table = vec![b'-'; 2 * size];
/// table[2 * rank] = b'x';
///
/// let output = Operand::new(from_mut(&mut table[..]), ElementType::U8);
/// let allgather = Collective::new(Pattern::Allgatherv { counts: &counts }, Operand::empty(ElementType::U8), output)
///     .with_output_displacements(&displacements)
///     .in_place();
/// // SAFETY: the table outlives the call, and nothing else touches it meanwhile.
/// unsafe { world.as_raw().collective(&allgather)? };
/// assert_eq!(table, b"x-".repeat(size));
/// # engine.close()?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    pattern: Pattern<'a>,
    input: Operand,
    output: Operand,
    input_displacements: Option<&'a [usize]>,
    output_displacements: Option<&'a [usize]>,
    in_place: bool,
    reducer: Option<&'a Reducer>,
}

/// One buffer of a collective.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    memory: Region,
    element: ElementType,
}

impl<'a> Collective<'a> {
    /// The collective that [`Comm`](crate::Comm) has under the pattern's name. One that has a single buffer there, such
    /// as `allreduce`, works in `output`, and its `input` is [empty](Operand::empty).
    ///
    /// A reduce, an allreduce or a scan may also have an input as long as its output, which it leaves as it was. The
    /// output is then not used on a rank that gets no result, and may be empty there.
    pub fn new(pattern: Pattern<'a>, input: Operand, output: Operand) -> Collective<'a> {
        Collective {
            pattern,
            input,
            output,
            input_displacements: None,
            output_displacements: None,
            in_place: false,
            reducer: None,
        }
    }

    /// Says where each rank's block begins in the input of a `Scatterv`, an `Alltoallv` or a `ReduceScatterv`, in
    /// elements. The last two take none when they work [in place](Self::in_place).
    ///
    /// Blocks may lie in any order, and may overlap. The gaps between them are never touched. A block that ends beyond
    /// the buffer is refused, but an empty one may have any displacement.
    #[must_use]
    pub fn with_input_displacements(self, displacements: &'a [usize]) -> Collective<'a> {
        Collective { input_displacements: Some(displacements), ..self }
    }

    /// [The same](Self::with_input_displacements) for the output of a `Gatherv`, an `Allgatherv` or an `Alltoallv`.
    /// These blocks are refused if they overlap each other or a block of the input, which may lie in their gaps.
    #[must_use]
    pub fn with_output_displacements(self, displacements: &'a [usize]) -> Collective<'a> {
        Collective { output_displacements: Some(displacements), ..self }
    }

    /// Has one buffer serve as both, as `MPI_IN_PLACE` does. Without this, buffers that overlap are refused.
    ///
    /// | pattern, with or without counts | the buffer | what it holds |
    /// |---|---|---|
    /// | gather, allgather | output | This rank's input is already in its block. |
    /// | scatter | input | The root's block stays where it is. |
    /// | alltoall | output | Each block is sent, and replaced by the one received. The input counts are not used. |
    /// | reduce, allreduce, scans | output | The input is replaced by the result. |
    /// | reduce-scatter | output | All of the input. The result goes to its start, and the rest is then unspecified. |
    ///
    /// The other operand is [empty](Operand::empty), or is exactly the memory that it stands for, such as an
    /// allgather's input that lies in this rank's block of the output. A reduce-scatter may also be given its whole
    /// input, with this rank's block of that as the output. It then writes only that block.
    ///
    /// It has no effect on a gather or a scatter except at the root, nor on a barrier or a broadcast.
    #[must_use]
    pub fn in_place(self) -> Collective<'a> {
        Collective { in_place: true, ..self }
    }

    /// Has a reduction or a scan combine elements with `reducer`, in the place of the pattern's `op`. The operands' own
    /// element types are not used either: counts and displacements are in the reducer's elements. All ranks must give
    /// one with the same element size, and agree on whether it commutes.
    ///
    /// The collective can combine only while one of the application's threads waits or tests on this engine, for any
    /// request. A [hook](super::Requests::add_hook) alone does not drive it.
    ///
    /// ```
    /// use ringway::raw::{Collective, Operand, Pattern, Reducer};
    /// use ringway::{ElementType, Op};
    /// use std::ptr::from_mut;
    ///
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// // Each rank gets the last byte that is not zero among the ranks up to itself.
    /// let latest = Reducer::new(1, false, |left, right| {
    ///     right.iter_mut().zip(left).filter(|(right, _)| **right == 0).for_each(|(right, left)| *right = *left);
    /// });
    /// let mut data = [if world.rank() == 0 { 7 } else { 0 }];
    /// let output = Operand::new(from_mut(&mut data[..]), ElementType::U8);
    /// let scan = Collective::new(Pattern::Scan { op: Op::Sum }, Operand::empty(ElementType::U8), output);
    /// // SAFETY: the array outlives the call, and nothing else touches it meanwhile.
    /// unsafe { world.as_raw().collective(&scan.with_reducer(&latest))? };
    /// assert_eq!(data, [7]);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn with_reducer(self, reducer: &'a Reducer) -> Collective<'a> {
        Collective { reducer: Some(reducer), ..self }
    }

    /// The input and the output, with an empty one in the place of any that this rank does not use.
    #[inline(always)]
    fn operands_at(&self, rank: usize) -> [Operand; 2] {
        let Collective { pattern, input, output, .. } = *self;
        let is_off_root = pattern.root().is_some_and(|root| root != rank);
        let only_input = [input, Operand::empty(input.element)];
        match pattern {
            Pattern::Gather { .. } | Pattern::Gatherv { .. } if is_off_root => only_input,
            Pattern::Scatter { .. } | Pattern::Scatterv { .. } if is_off_root => {
                [Operand::empty(output.element), output]
            }
            Pattern::Reduce { .. } if is_off_root && !input.memory.is_empty() && !self.in_place => only_input,
            Pattern::Exscan { .. } if rank == 0 && !input.memory.is_empty() && !self.in_place => only_input,
            _ => [input, output],
        }
    }

    /// What the operands hold, or why that cannot be told.
    #[inline(always)]
    fn element(&self, [input, output]: [Operand; 2]) -> Result<ElementType, String> {
        if let Some(reducer) = self.reducer {
            return Ok(ElementType::Other(reducer.element_bytes()));
        }
        if input.element != output.element {
            return Err(format!(
                "the input holds {}, but the output holds {}",
                input.element, output.element
            ));
        }
        if is_arithmetic(self.pattern)
            && input.element == ElementType::U8
            && (is_untyped(input.memory) || is_untyped(output.memory))
        {
            return Err(
                "the bytes of an Engine::buffer have no type: make it with buffer_of::<f32>, or with \
                        buffer_of::<u8> if each byte is a number"
                    .into(),
            );
        }
        Ok(input.element)
    }
}

impl Operand {
    /// Memory that holds these elements. It need not be aligned.
    pub fn new(memory: *const [u8], element: ElementType) -> Operand {
        Operand { memory: region(memory), element }
    }

    /// No memory.
    pub fn empty(element: ElementType) -> Operand {
        Operand { memory: Region::EMPTY, element }
    }
}

impl Comm {
    /// Starts a collective. One that is refused still takes its place in the order of calls, so that the ranks which
    /// wait for it fail too. The counts and displacements are not needed once this returns.
    ///
    /// # Safety
    /// See [the module](super#safety). The input is as a send's memory, and the output as a receive's. Besides:
    ///
    /// - Whatever part of the output serves as input is initialised. That includes a broadcast's at the root.
    /// - With displacements, these promises cover only the blocks. The caller may use the gaps meanwhile.
    /// - If the operands overlap, each one's pointer is valid for the memory of both.
    pub unsafe fn icollective(&self, collective: &Collective<'_>) -> Result<RequestId> {
        // SAFETY: the caller vouches for the memory.
        let post = |task, posting: &mut Posting<'_>| unsafe { posting.collective(task, Product::Nothing) };
        self.start_with(|core| self.plan(core, collective), post)
    }

    /// Starts a collective, and waits for it.
    ///
    /// # Safety
    /// As for [`icollective`](Self::icollective), during the call.
    pub unsafe fn collective(&self, collective: &Collective<'_>) -> Result<Status> {
        // SAFETY: the caller vouches for the memory, and the request is done before this returns.
        let post = |task, posting: &mut Posting<'_>| unsafe { posting.collective(task, Product::Nothing) };
        self.run_with(|core| self.plan(core, collective), post)
    }

    /// Takes the place of a collective whose arguments the caller has refused itself. The ranks that wait for this one
    /// then fail, and its next collective is not mistaken for the refused one.
    pub fn refuse_collective(&self) {
        if let Ok(runtime) = self.requests().runtime()
            && !self.group().is_inter()
        {
            runtime.lock().refuse_collective(self.group().context().for_collectives());
        }
    }

    /// Gives a task that is ready to start. It may give up the lock for a while.
    #[inline(always)]
    pub(super) fn plan(&self, core: &mut Locked<'_>, collective: &Collective<'_>) -> Result<Box<Task>> {
        if self.group().is_inter() {
            return Err(Error::InvalidArgument("an intercommunicator has no collectives".into()));
        }
        self.task(core, collective)
            .inspect_err(|_| core.refuse_collective(self.group().context().for_collectives()))
    }

    #[inline(always)]
    fn task(&self, core: &mut Locked<'_>, collective: &Collective<'_>) -> Result<Box<Task>> {
        let &Collective { pattern, input_displacements, output_displacements, in_place, reducer, .. } =
            collective;
        let refuse = |reason: String| Error::InvalidArgument(format!("{}: {reason}", pattern.name()));
        let group = self.group();
        let operands = collective.operands_at(self.rank());
        let element = collective.element(operands).map_err(refuse)?;
        let buffers = operands.map(|operand| operand.memory);
        let call = Call {
            hosts: group.hosts(),
            input_displacements,
            output_displacements,
            in_place,
            input_offset: input_offset(buffers),
            reducer: reducer.map(Reducer::order),
            ..Call::new(pattern, self.rank(), self.size(), element, buffers.map(Region::len))
        };
        let mut task = match core.take_idle_task(&call) {
            Some(task) => task,
            None => plan_anew(core, &call)?,
        };
        let context = group.context().for_collectives();
        task.bind(&call, Binding { context, members: group.job_ranks(), buffers, reducer: reducer.cloned() });
        Ok(task)
    }
}

/// It gives up the lock meanwhile.
#[inline(never)]
fn plan_anew(core: &mut Locked<'_>, call: &Call<'_>) -> Result<Box<Task>> {
    core.unlock();
    let name = call.pattern.name();
    let task = Task::plan(call, &core.runtime().tuning().thresholds);
    core.relock();
    task.map_err(|error| match error {
        PlanError::Arguments(error) => Error::InvalidArgument(format!("{name}: {error}")),
        PlanError::Scratch(error) => Error::system(format!("allocate scratch memory for {name}"), error),
    })
}

/// Whether the result depends on where one element ends and the next begins.
fn is_arithmetic(pattern: Pattern<'_>) -> bool {
    pattern.op().is_some_and(|op| !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor))
}
