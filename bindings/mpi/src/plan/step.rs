//! The steps of a plan, and how each is given to the engine.

use std::sync::{Arc, Mutex};

use ringway::raw::{self, Collective, Operand, Pattern, RequestId, SendMode};
use ringway::{ElementType, NULL_RANK, Source, Status, Tag};

use crate::comm::Comm;
use crate::datatype::memory::{Buffer, Bytes};
use crate::errors::Result;
use crate::lock;
use crate::operations::Reduction;
use crate::p2p::buffered::BufferedSend;

pub(crate) enum Step {
    Pack(Buffer, Bytes),
    Unpack(Bytes, Buffer),
    Send(Destination, Bytes, SendMode),
    /// It copies the data into the attached buffer, and is then over. It is its plan's only step.
    Buffered(Destination, Buffer, Arc<Comm>),
    /// With a buffer, what has arrived is then unpacked into that.
    Receive(Origin, Bytes, Option<Buffer>),
    Collective(Box<CollectiveStep>),
    /// The end of a stage.
    Fence,
}

pub(crate) struct Destination {
    pub(crate) comm: raw::Comm,
    pub(crate) rank: usize,
    pub(crate) tag: u64,
}

pub(crate) enum Origin {
    Matching(raw::Comm, Source, Tag),
    /// What a matched probe has found, until it is received.
    Claimed(Mutex<Option<raw::Message>>),
}

/// One of the engine's collectives. Each array has what belongs to the input, and then what belongs to the output.
pub(crate) struct CollectiveStep {
    comm: raw::Comm,
    /// Its counts are left empty here.
    pattern: Pattern<'static>,
    buffers: [Bytes; 2],
    counts: [Vec<usize>; 2],
    displacements: [Option<Vec<usize>>; 2],
    is_in_place: bool,
    reduction: Option<Reduction>,
}

impl Step {
    /// Does it, or posts it if it is a transfer. The plan must then be kept until that request is done.
    #[inline]
    pub(super) fn begin(&self) -> Result<Option<RequestId>> {
        // SAFETY: the application vouches for its buffers, and the caller keeps the plan's own.
        let posted = unsafe {
            match self {
                Step::Pack(buffer, packed) => {
                    buffer.pack(*packed);
                    return Ok(None);
                }
                Step::Unpack(packed, buffer) => {
                    buffer.unpack(*packed);
                    return Ok(None);
                }
                Step::Buffered(to, buffer, comm) => {
                    return BufferedSend::start(to, buffer, comm).map(|_| None);
                }
                Step::Fence => return Ok(None),
                Step::Send(to, bytes, mode) => to.comm.isend(to.rank, to.tag, bytes.pointer(), *mode),
                Step::Receive(Origin::Matching(comm, source, tag), bytes, _) => {
                    comm.irecv(*source, *tag, bytes.pointer())
                }
                Step::Receive(Origin::Claimed(message), bytes, _) => {
                    let message = lock(message).take();
                    message.expect("such a plan runs once").irecv(bytes.pointer())
                }
                Step::Collective(step) => step.with(|collective| step.comm.icollective(collective)),
            }
        };
        Ok(Some(posted?))
    }

    /// Follows the success of its request.
    pub(super) fn end(&self, status: Status) {
        if let Step::Receive(_, packed, Some(buffer)) = self {
            buffer.unpack(packed.part(0, status.bytes as usize));
        }
    }

    /// Whether the end of its request leaves nothing to do.
    pub(super) fn ends_by_itself(&self) -> bool {
        !matches!(self, Step::Receive(.., Some(_)))
    }
}

impl Destination {
    pub(crate) fn is_nobody(&self) -> bool {
        self.rank == NULL_RANK
    }
}

impl CollectiveStep {
    /// Without a reduction it counts in bytes.
    pub(crate) fn new(
        comm: raw::Comm,
        pattern: Pattern<'static>,
        buffers: [Bytes; 2],
    ) -> Box<CollectiveStep> {
        let (counts, displacements) = Default::default();
        Box::new(CollectiveStep {
            comm,
            pattern,
            buffers,
            counts,
            displacements,
            is_in_place: false,
            reduction: None,
        })
    }

    pub(crate) fn with_blocks(
        mut self: Box<Self>,
        counts: [Vec<usize>; 2],
        displacements: [Option<Vec<usize>>; 2],
    ) -> Box<Self> {
        (self.counts, self.displacements) = (counts, displacements);
        self
    }

    pub(crate) fn in_place_if(mut self: Box<Self>, is_in_place: bool) -> Box<Self> {
        self.is_in_place = is_in_place;
        self
    }

    pub(crate) fn reducing(mut self: Box<Self>, reduction: Reduction) -> Box<Self> {
        self.reduction = Some(reduction);
        self
    }

    /// Performs it, and waits.
    pub(super) fn run(&self) -> ringway::Result<Status> {
        // SAFETY: the application vouches for its buffers, and the plan's own outlive this borrow.
        self.with(|collective| unsafe { self.comm.collective(collective) })
    }

    #[inline]
    fn with<T>(&self, post: impl FnOnce(&Collective<'_>) -> T) -> T {
        let [input_counts, output_counts] = self.counts.each_ref().map(Vec::as_slice);
        let pattern = match self.pattern {
            Pattern::Allgatherv { .. } => Pattern::Allgatherv { counts: output_counts },
            Pattern::Alltoallv { .. } => Pattern::Alltoallv { input_counts, output_counts },
            Pattern::ReduceScatterv { op, .. } => Pattern::ReduceScatterv { op, counts: input_counts },
            plain => plain,
        };
        let element =
            if let Some(Reduction::Native(_, element)) = self.reduction { element } else { ElementType::U8 };
        let [input, output] = self.buffers.map(|bytes| Operand::new(bytes.pointer(), element));
        let mut collective = Collective::new(pattern, input, output);
        if let Some(displacements) = &self.displacements[0] {
            collective = collective.with_input_displacements(displacements);
        }
        if let Some(displacements) = &self.displacements[1] {
            collective = collective.with_output_displacements(displacements);
        }
        if let Some(Reduction::Function(reducer)) = &self.reduction {
            collective = collective.with_reducer(reducer);
        }
        post(&if self.is_in_place { collective.in_place() } else { collective })
    }
}
