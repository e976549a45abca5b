//! A collective's copies and reductions, in a form that can be performed with the lock free.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use ringway_protocol::collective::{CallId, ElementType, Op, StepId};
use ringway_transport::Region;

use super::float_mode::with_default_float_mode;
use super::{Performer, Reducer, kernel};

/// A longer step runs with the engine's lock free.
const LOCKED_STEP_BYTES: usize = 16 << 10;

/// A longer step goes to a progress thread, so that starting a collective never takes long. For a
/// shorter one, waking that thread would cost as much as the step.
const THIS_THREAD_STEP_BYTES: usize = 128 << 10;

/// A running step. Its task keeps the memory, and no other step writes it, until the step is reported done.
pub(crate) struct LocalStep {
    call: CallId,
    id: StepId,
    source: Region,
    target: Region,
    operation: Operation,
    has_panicked: bool,
}

/// What a step does to its target.
#[derive(Clone)]
pub(super) enum Operation {
    Copy,
    BuiltIn(Op, ElementType),
    /// The task has a clone that outlives this one, so dropping a step never runs the caller's code.
    Supplied(Reducer),
}

impl Operation {
    /// The thread that should apply it to so many bytes, or `None` if that is short enough to do at once, under the lock.
    #[inline]
    pub(super) fn performer(&self, len_bytes: usize) -> Option<Performer> {
        match (self, len_bytes) {
            (Operation::Supplied(reducer), _) if reducer.needs_caller() => Some(Performer::Caller),
            (Operation::Copy | Operation::BuiltIn(..), ..=LOCKED_STEP_BYTES) => None,
            (_, ..=THIS_THREAD_STEP_BYTES) => Some(Performer::ThisThread),
            _ => Some(Performer::ProgressThread),
        }
    }

    /// Returns false if a reducer has panicked.
    ///
    /// # Safety
    /// The source must be initialised and the target writable, and nothing else may write the one or use the other. Unless
    /// it is a copy, the target must be initialised and apart from the source.
    #[inline]
    pub(super) unsafe fn apply(&self, source: Region, target: Region) -> bool {
        assert_eq!(source.len(), target.len());
        // SAFETY: the caller vouches for all this, unless it is a copy.
        let operands = || unsafe {
            (
                from_raw_parts(source.address(), source.len()),
                from_raw_parts_mut(target.address(), target.len()),
            )
        };
        match self {
            // SAFETY: the caller vouches for both, and this copy lets them overlap.
            Operation::Copy => unsafe { target.copy_from(source) },
            &Operation::BuiltIn(op, element) => {
                let (source, target) = operands();
                combine(op, element, source, target);
            }
            Operation::Supplied(reducer) => {
                let (source, target) = operands();
                return reducer.apply(source, target);
            }
        }
        true
    }
}

/// Sets each element of `target` to itself combined with the same element of `source`, exactly as a reduction does.
///
/// # Panics
/// If their lengths differ, or if `op` is not [defined](ElementType::reduced_as) on the elements.
pub fn combine(op: Op, element: ElementType, source: &[u8], target: &mut [u8]) {
    let element = element.reduced_as(op).expect("the operation is defined on the elements");
    assert_eq!(source.len(), target.len());
    with_default_float_mode(|| kernel::combine(op, element, source, target));
}

impl LocalStep {
    /// # Safety
    /// As for [`Operation::apply`], until the step has been performed.
    pub(super) unsafe fn new(
        call: CallId,
        id: StepId,
        [source, target]: [Region; 2],
        operation: Operation,
    ) -> Self {
        Self { call, id, source, target, operation, has_panicked: false }
    }

    /// It never unwinds.
    pub(crate) fn perform(&mut self) {
        // SAFETY: `new` requires what this does.
        self.has_panicked = !unsafe { self.operation.apply(self.source, self.target) };
    }

    pub(super) fn call(&self) -> CallId {
        self.call
    }

    /// Its place in the schedule, and whether its reducer panicked.
    pub(super) fn finish(self) -> (StepId, bool) {
        (self.id, self.has_panicked)
    }
}
