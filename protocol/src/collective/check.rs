//! Checks a call's arguments, and works out from them where each block lies.

use super::layout::{Blocks, Layout};
use super::{Buffer, Call, ElementType, Op, Pattern, Span};

/// Why a call's arguments cannot be right, whatever the other ranks pass. Lengths and places are in elements.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum CallError {
    #[error("root {root} is not one of the communicator's ranks, 0 to {}", size - 1)]
    Root { root: usize, size: usize },
    #[error("{op} is not defined on {element}")]
    Op { op: Op, element: ElementType },
    #[error("a reducer was given, but this collective combines nothing")]
    NeedlessReducer,
    #[error("the reducer's elements have a size of 0 bytes")]
    EmptyElement,
    #[error("{len} {list} were given for {size} ranks")]
    ListLength { list: &'static str, len: usize, size: usize },
    #[error("displacements were given for the {buffer}, but this call takes none there")]
    NeedlessDisplacements { buffer: &'static str },
    #[error("the {buffer} holds {len_bytes} bytes, which is not a multiple of {parts} x {element}")]
    Indivisible { buffer: &'static str, len_bytes: usize, parts: usize, element: ElementType },
    #[error("the {buffer} holds {len} elements, but {rule} is {needed}")]
    Length { buffer: &'static str, len: usize, rule: &'static str, needed: u128 },
    #[error("the call is in place, so the {buffer} must be empty, or be exactly {part}")]
    NotInPlace { buffer: &'static str, part: &'static str },
    #[error("the block of rank {rank} is elements {start}..{end} of the {buffer}, which holds only {len}")]
    OutOfRange { buffer: &'static str, rank: usize, start: usize, end: u128, len: usize },
    #[error("the blocks of ranks {} and {} overlap in the output", ranks[0], ranks[1])]
    BlocksOverlap { ranks: [usize; 2] },
    #[error("the input and the output overlap")]
    BuffersOverlap,
}

/// One of the caller's buffers.
#[derive(Clone, Copy)]
struct Argument<'a> {
    name: &'static str,
    span: Span,
    /// In elements.
    len: usize,
    displacements: Option<&'a [usize]>,
}

impl<'a> Call<'a> {
    pub(super) fn check(&self) -> Result<Layout, CallError> {
        let Self { pattern, rank, size, in_place, .. } = *self;
        assert!(rank < size);
        if let Some(root) = pattern.root().filter(|&root| root >= size) {
            return Err(CallError::Root { root, size });
        }
        self.check_operation()?;
        let [input, output] = self.arguments()?;
        let (own_input, own_output) = (Blocks::Single(input.span), Blocks::Single(output.span));
        let unused = || Blocks::Single(output.span.slice(0..0));
        let is_off_root = pattern.root().is_some_and(|root| root != rank);
        let counts = match pattern {
            Pattern::Gatherv { counts, .. }
            | Pattern::Scatterv { counts, .. }
            | Pattern::Allgatherv { counts }
            | Pattern::ReduceScatterv { counts, .. } => Some(counts),
            _ => None,
        };
        let (input, output) = match pattern {
            Pattern::Barrier => (unused(), unused()),
            Pattern::Broadcast { .. } => (unused(), own_output),

            Pattern::Reduce { .. }
            | Pattern::Allreduce { .. }
            | Pattern::Scan { .. }
            | Pattern::Exscan { .. } => {
                if in_place || input.len == 0 {
                    input.require_in_place(output.span, "the output")?;
                    return Ok(Layout { input: own_output.clone(), output: own_output });
                }
                if is_off_root || matches!(pattern, Pattern::Exscan { .. }) && rank == 0 {
                    (own_input, unused())
                } else {
                    output.require_len("the input's length", input.len as u128)?;
                    (own_input, own_output)
                }
            }

            Pattern::Gather { .. } | Pattern::Gatherv { .. } if is_off_root => (own_input, unused()),
            Pattern::Gather { .. }
            | Pattern::Gatherv { .. }
            | Pattern::Allgather
            | Pattern::Allgatherv { .. }
            | Pattern::Split => {
                let rule = "the input's length times the number of ranks";
                let (own, blocks) = self.own_and_all(input, output, counts, rule)?;
                (Blocks::Single(own), blocks)
            }

            Pattern::Scatter { .. } | Pattern::Scatterv { .. } if is_off_root => (unused(), own_output),
            Pattern::ReduceScatter { .. } | Pattern::ReduceScatterv { .. } if in_place && input.len == 0 => {
                let blocks = self.blocks(output, counts, "the sum of the counts")?;
                let result = output.span.slice(0..blocks.of(rank).len);
                return Ok(Layout { input: blocks, output: Blocks::Single(result) });
            }
            Pattern::Scatter { .. }
            | Pattern::Scatterv { .. }
            | Pattern::ReduceScatter { .. }
            | Pattern::ReduceScatterv { .. } => {
                let rule = "the output's length times the number of ranks";
                let (own, blocks) = self.own_and_all(output, input, counts, rule)?;
                (blocks, Blocks::Single(own))
            }

            Pattern::Alltoall => self.exchanged(input, output, [None; 2])?,
            Pattern::Alltoallv { input_counts, output_counts } => {
                self.exchanged(input, output, [Some(input_counts), Some(output_counts)])?
            }
        };
        let layout = Layout { input, output };
        self.check_overlaps(&layout)?;
        Ok(layout)
    }

    /// The size of an element, or 1 if they have none.
    pub(super) fn unit_bytes(&self) -> usize {
        self.element.size_bytes().max(1)
    }

    fn check_operation(&self) -> Result<(), CallError> {
        let element = self.element;
        match (self.pattern.op(), self.reducer) {
            (Some(op), None) if element.reduced_as(op).is_none() => Err(CallError::Op { op, element }),
            (Some(_), Some(_)) if element.size_bytes() == 0 => Err(CallError::EmptyElement),
            (None, Some(_)) => Err(CallError::NeedlessReducer),
            _ => Ok(()),
        }
    }

    fn arguments(&self) -> Result<[Argument<'a>; 2], CallError> {
        let (input_has_counts, output_has_counts) = match self.pattern {
            Pattern::Gatherv { .. } | Pattern::Allgatherv { .. } => (false, true),
            Pattern::Scatterv { .. } => (true, false),
            Pattern::ReduceScatterv { .. } => (!self.in_place, false),
            Pattern::Alltoallv { .. } => (!self.in_place, true),
            _ => (false, false),
        };
        let argument = |name, span: Span, displacements: Option<&'a [usize]>, has_counts: bool| {
            if displacements.is_some() && !has_counts {
                return Err(CallError::NeedlessDisplacements { buffer: name });
            }
            let argument = Argument { name, span, len: span.len / self.unit_bytes(), displacements };
            self.require_divisible(argument, 1).map(|()| argument)
        };
        let (buffer, offset) =
            self.input_offset.map_or((Buffer::Input, 0), |offset| (Buffer::Output, offset));
        let input = Span { buffer, start: offset.max(0).unsigned_abs(), len: self.input_bytes };
        let output =
            Span { buffer: Buffer::Output, start: offset.min(0).unsigned_abs(), len: self.output_bytes };
        Ok([
            argument("input", input, self.input_displacements, input_has_counts)?,
            argument("output", output, self.output_displacements, output_has_counts)?,
        ])
    }

    /// For a collective in which one buffer holds this rank's block, and the other holds every rank's.
    fn own_and_all(
        &self,
        own: Argument<'_>,
        all: Argument<'_>,
        counts: Option<&[usize]>,
        rule: &'static str,
    ) -> Result<(Span, Blocks), CallError> {
        if counts.is_none() && !self.in_place {
            all.require_len(rule, own.len as u128 * self.size as u128)?;
        }
        let blocks = self.blocks(all, counts, "the sum of the counts")?;
        if self.in_place {
            // A reduce-scatter writes its own block, and may do so only if that is given as its output.
            if self.pattern.op().is_some() {
                own.require_len("this rank's count", (blocks.of(self.rank).len / self.unit_bytes()) as u128)?;
            }
            own.require_in_place(blocks.of(self.rank), "this rank's block of the other buffer")?;
            return Ok((blocks.of(self.rank), blocks));
        }
        own.require_len("this rank's count", (blocks.of(self.rank).len / self.unit_bytes()) as u128)?;
        Ok((own.span, blocks))
    }

    /// The blocks that an alltoall sends, and those that it receives.
    fn exchanged(
        &self,
        input: Argument<'_>,
        output: Argument<'_>,
        [input_counts, output_counts]: [Option<&[usize]>; 2],
    ) -> Result<(Blocks, Blocks), CallError> {
        let received = || self.blocks(output, output_counts, "the sum of the output counts");
        if self.in_place {
            input.require_in_place(output.span, "the output")?;
            return received().map(|blocks| (blocks.clone(), blocks));
        }
        let sent = self.blocks(input, input_counts, "the sum of the input counts")?;
        if output_counts.is_none() {
            output.require_len("the input's length", input.len as u128)?;
        }
        let received = received()?;
        let [needed, len] = [&sent, &received].map(|blocks| blocks.of(self.rank).len / self.unit_bytes());
        Argument { name: "output's part from this rank", len, ..output }
            .require_len("the count that it sends to itself", needed as u128)?;
        Ok((sent, received))
    }

    /// Cuts a buffer into a block for each rank. With no counts they are equal.
    fn blocks(
        &self,
        all: Argument<'_>,
        counts: Option<&[usize]>,
        rule: &'static str,
    ) -> Result<Blocks, CallError> {
        let (size, unit_bytes) = (self.size, self.unit_bytes());
        let Some(counts) = counts else {
            self.require_divisible(all, size)?;
            return Ok(Blocks::Even { whole: all.span, size, unit_bytes });
        };
        self.require_one_per_rank("counts", counts)?;
        let Some(displacements) = all.displacements else {
            all.require_len(rule, counts.iter().map(|&count| count as u128).sum())?;
            return Ok(Blocks::packed(all.span, counts.iter().map(|count| count * unit_bytes)));
        };
        self.require_one_per_rank("displacements", displacements)?;
        let block = |rank: usize| {
            // An empty block lies nowhere, so its displacement may be anything.
            let start = if counts[rank] == 0 { 0 } else { displacements[rank] };
            let end = start as u128 + counts[rank] as u128;
            if end > all.len as u128 {
                return Err(CallError::OutOfRange { buffer: all.name, rank, start, end, len: all.len });
            }
            Ok(all.span.slice(start * unit_bytes..end as usize * unit_bytes))
        };
        (0..size).map(block).collect::<Result<_, _>>().map(Blocks::Listed)
    }

    /// No byte may be in two blocks of the output, or in a block of each buffer unless the call is in place.
    fn check_overlaps(&self, Layout { input, output }: &Layout) -> Result<(), CallError> {
        if self.output_displacements.is_none() && self.input_offset.is_none() {
            return Ok(());
        }
        let mut written: Vec<(usize, Span)> =
            output.iter().enumerate().filter(|(_, block)| block.len > 0).collect();
        written.sort_unstable_by_key(|&(rank, block)| (block.start, rank));
        if let Some(pair) = written.windows(2).find(|pair| pair[0].1.overlaps(pair[1].1)) {
            return Err(CallError::BlocksOverlap { ranks: [pair[0].0, pair[1].0] });
        }
        if self.input_offset.is_none() || self.in_place {
            return Ok(());
        }
        for read in input.iter() {
            let next = written.partition_point(|(_, block)| block.start + block.len <= read.start);
            if written.get(next).is_some_and(|(_, block)| block.overlaps(read)) {
                return Err(CallError::BuffersOverlap);
            }
        }
        Ok(())
    }

    fn require_divisible(
        &self,
        Argument { name, span, .. }: Argument<'_>,
        parts: usize,
    ) -> Result<(), CallError> {
        if (span.len as u128).is_multiple_of(parts as u128 * self.unit_bytes() as u128) {
            return Ok(());
        }
        Err(CallError::Indivisible { buffer: name, len_bytes: span.len, parts, element: self.element })
    }

    fn require_one_per_rank(&self, list: &'static str, values: &[usize]) -> Result<(), CallError> {
        if values.len() == self.size {
            return Ok(());
        }
        Err(CallError::ListLength { list, len: values.len(), size: self.size })
    }
}

impl Argument<'_> {
    fn require_len(&self, rule: &'static str, needed: u128) -> Result<(), CallError> {
        if self.len as u128 == needed {
            return Ok(());
        }
        Err(CallError::Length { buffer: self.name, len: self.len, rule, needed })
    }

    /// A call in place takes this buffer to be `implied`. The caller may say so, or leave it empty.
    fn require_in_place(&self, implied: Span, part: &'static str) -> Result<(), CallError> {
        if self.len == 0 || self.span == implied {
            return Ok(());
        }
        Err(CallError::NotInPlace { buffer: self.name, part })
    }
}
