//! A collective's copies and reductions, in a form that any thread can perform with the lock free.

use ringway_protocol::collective::{CallId, ElementType, Op, StepId};
use ringway_transport::Region;

use super::float_mode::with_default_float_mode;
use super::kernel;

/// A running step. Its task keeps the memory, and no other step writes it, until the step is reported done.
pub(crate) struct LocalStep {
    pub(super) call: CallId,
    pub(super) id: StepId,
    pub(super) source: Region,
    pub(super) target: Region,
    /// A step without one copies.
    pub(super) reduction: Option<(Op, ElementType)>,
}

impl LocalStep {
    pub(super) fn len_bytes(&self) -> usize {
        self.source.len()
    }

    pub(crate) fn perform(&mut self) {
        let Some((op, element)) = self.reduction else {
            // SAFETY: the task keeps both, and schedules never write to the input.
            return unsafe { self.target.copy_from(self.source) };
        };
        // SAFETY: as above. The two do not overlap, no other step uses the target, and a schedule reads scratch
        // memory only where it has written it.
        let (source, target) = unsafe {
            let source = std::slice::from_raw_parts(self.source.address(), self.source.len());
            (source, std::slice::from_raw_parts_mut(self.target.address(), self.target.len()))
        };
        with_default_float_mode(|| kernel::combine(op, element, source, target));
    }
}
