//! A collective's copies and reductions, in a form that can be performed with the lock free.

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

impl LocalStep {
    /// # Safety
    /// Until the step has been performed, the source must be initialised and the target writable, and no other step may
    /// write the one or use the other. Unless it is a copy, the target must be initialised and apart from the source.
    pub(super) unsafe fn new(
        call: CallId,
        id: StepId,
        [source, target]: [Region; 2],
        operation: Operation,
    ) -> Self {
        assert_eq!(source.len(), target.len());
        Self { call, id, source, target, operation, has_panicked: false }
    }

    /// It never unwinds.
    pub(crate) fn perform(&mut self) {
        let (source, target, len) = (self.source.address(), self.target.address(), self.source.len());
        // SAFETY: `new` requires all this of a step that is no copy.
        let operands = || unsafe {
            (std::slice::from_raw_parts(source, len), std::slice::from_raw_parts_mut(target, len))
        };
        match &self.operation {
            // SAFETY: `new` requires both to be valid, and this copy lets them overlap.
            Operation::Copy => unsafe { std::ptr::copy(source, target, len) },
            &Operation::BuiltIn(op, element) => {
                let (source, target) = operands();
                with_default_float_mode(|| kernel::combine(op, element, source, target));
            }
            Operation::Supplied(reducer) => {
                let (source, target) = operands();
                self.has_panicked = !reducer.apply(source, target);
            }
        }
    }

    /// The thread that should perform it, or `None` if it is short enough to perform at once, under the lock.
    pub(super) fn performer(&self) -> Option<Performer> {
        match self.source.len() {
            _ if matches!(self.operation, Operation::Supplied(_)) => Some(Performer::Caller),
            ..=LOCKED_STEP_BYTES => None,
            len if len <= THIS_THREAD_STEP_BYTES => Some(Performer::ThisThread),
            _ => Some(Performer::ProgressThread),
        }
    }

    pub(super) fn call(&self) -> CallId {
        self.call
    }

    /// Its place in the schedule, and whether its reducer panicked.
    pub(super) fn finish(self) -> (StepId, bool) {
        (self.id, self.has_panicked)
    }
}
