//! Collectives: from a caller's arguments to a task for the executor.

mod blocking;
mod derive;
mod requests;

use ringway_protocol::collective::{Call, ElementType, Op, Pattern};
use ringway_transport::Region;

pub use self::derive::Split;
use super::group::Group;
use super::pool::is_untyped;
use crate::runtime::{Posting, Task};
use crate::{Error, Result};

/// One buffer of a call.
#[derive(Clone, Copy)]
struct Operand {
    memory: Region,
    element: ElementType,
}

impl Operand {
    fn emptied(self) -> Operand {
        Operand { memory: Region::EMPTY, ..self }
    }

    fn overlaps(self, other: Operand) -> bool {
        let [one, other] = [self.memory, other.memory].map(|memory| {
            let start = memory.address().addr();
            start..start + memory.len()
        });
        one.start.max(other.start) < one.end.min(other.end)
    }
}

impl Group {
    /// What to post for a collective. One that is refused still takes its place in the order of calls.
    fn collective(&self, pattern: Pattern<'_>, input: Operand, output: Operand) -> Result<Posting> {
        let core = self.core()?;
        self.task(pattern, input, output).map(Posting::Collective).inspect_err(|_| {
            core.with(|state| {
                state.with_collectives(|all, host| all.refuse(self.context.for_collectives(), host))
            });
        })
    }

    fn task(&self, pattern: Pattern<'_>, input: Operand, output: Operand) -> Result<Box<Task>> {
        let refuse = |reason: String| Error::InvalidArgument(format!("{}: {reason}", pattern.name()));
        let (input, output) = match pattern {
            Pattern::Gather { root } | Pattern::Gatherv { root, .. } if root != self.rank => {
                (input, input.emptied())
            }
            Pattern::Scatter { root } | Pattern::Scatterv { root, .. } if root != self.rank => {
                (output.emptied(), output)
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
            rank: self.rank,
            size: self.size,
            element: input.element,
            input_bytes: input.memory.len(),
            output_bytes: output.memory.len(),
        };
        let schedule =
            call.plan(&self.core()?.tuning.thresholds).map_err(|error| refuse(error.to_string()))?;
        let buffers = [input.memory, output.memory];
        Task::new(&call, schedule, self.context.for_collectives(), self.job_ranks(), buffers)
            .map_err(|error| Error::system(format!("allocate scratch memory for {}", pattern.name()), error))
    }
}

/// Whether the result depends on where one element ends and the next begins.
fn is_arithmetic(pattern: Pattern<'_>) -> bool {
    match pattern {
        Pattern::Reduce { op, .. } | Pattern::Allreduce { op } | Pattern::ReduceScatter { op } => {
            !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor)
        }
        _ => false,
    }
}
