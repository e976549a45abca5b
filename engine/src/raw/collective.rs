//! Collectives: from a caller's arguments to a task for the executor.

use ringway_protocol::collective::{Call, ElementType, Op, Pattern};
use ringway_transport::Region;

use super::{Comm, RequestId, region};
use crate::api::is_untyped;
use crate::collective::Task;
use crate::core::Posting;
use crate::requests::Product;
use crate::{Error, Result, Status};

/// One rank's call of a collective.
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    pattern: Pattern<'a>,
    input: Operand,
    output: Operand,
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
    pub fn new(pattern: Pattern<'a>, input: Operand, output: Operand) -> Collective<'a> {
        Collective { pattern, input, output }
    }
}

impl Operand {
    /// Memory that holds these elements.
    pub fn new(memory: *const [u8], element: ElementType) -> Operand {
        Operand { memory: region(memory), element }
    }

    /// No memory.
    pub fn empty(element: ElementType) -> Operand {
        Operand { memory: Region::EMPTY, element }
    }

    fn overlaps(self, other: Operand) -> bool {
        let [one, other] = [self.memory, other.memory].map(|memory| {
            let start = memory.address().addr();
            start..start + memory.len()
        });
        one.start.max(other.start) < one.end.min(other.end)
    }
}

impl Comm {
    /// Starts a collective. One that is refused still takes its place in the order of calls, so that the ranks which
    /// wait for it fail too.
    ///
    /// # Safety
    /// See [the module](super#safety). The input is as a send's memory, and the output as a receive's.
    pub unsafe fn icollective(&self, collective: &Collective<'_>) -> Result<RequestId> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.start_seldom(Posting::Collective(self.plan(collective)?, Product::Nothing)) }
    }

    /// Starts a collective, and waits for it.
    ///
    /// # Safety
    /// As for [`icollective`](Self::icollective), during the call.
    pub unsafe fn collective(&self, collective: &Collective<'_>) -> Result<Status> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.run_seldom(Posting::Collective(self.plan(collective)?, Product::Nothing)) }
    }

    pub(super) fn plan(&self, collective: &Collective<'_>) -> Result<Box<Task>> {
        let runtime = self.requests().runtime()?;
        if self.group().is_inter() {
            return Err(Error::InvalidArgument("an intercommunicator has no collectives".into()));
        }
        self.task(collective)
            .inspect_err(|_| runtime.lock().refuse_collective(self.group().context().for_collectives()))
    }

    fn task(&self, &Collective { pattern, input, output }: &Collective<'_>) -> Result<Box<Task>> {
        let refuse = |reason: String| Error::InvalidArgument(format!("{}: {reason}", pattern.name()));
        let (input, output) = match pattern {
            Pattern::Gather { root } | Pattern::Gatherv { root, .. } if root != self.rank() => {
                (input, Operand::empty(input.element))
            }
            Pattern::Scatter { root } | Pattern::Scatterv { root, .. } if root != self.rank() => {
                (Operand::empty(output.element), output)
            }
            _ => (input, output),
        };
        if input.element != output.element {
            return Err(refuse(format!(
                "the input holds {}, but the output holds {}",
                input.element, output.element
            )));
        }
        if input.overlaps(output) {
            return Err(refuse("the input and the output overlap".into()));
        }
        if is_arithmetic(pattern)
            && input.element == ElementType::U8
            && (is_untyped(input.memory) || is_untyped(output.memory))
        {
            return Err(refuse(
                "the bytes of an Engine::buffer have no type: make it with buffer_of::<f32>, or with \
                 buffer_of::<u8> if each byte is a number"
                    .into(),
            ));
        }
        let call = Call {
            pattern,
            rank: self.rank(),
            size: self.size(),
            element: input.element,
            input_bytes: input.memory.len(),
            output_bytes: output.memory.len(),
        };
        let thresholds = &self.requests().runtime()?.tuning().thresholds;
        let schedule = call.plan(thresholds).map_err(|error| refuse(error.to_string()))?;
        let (group, buffers) = (self.group(), [input.memory, output.memory]);
        Task::new(&call, schedule, group.context().for_collectives(), group.job_ranks(), buffers)
            .map_err(|error| Error::system(format!("allocate scratch memory for {}", pattern.name()), error))
    }
}

/// Whether the result depends on where one element ends and the next begins.
fn is_arithmetic(pattern: Pattern<'_>) -> bool {
    pattern.op().is_some_and(|op| !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor))
}
