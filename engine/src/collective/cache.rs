//! Keeps a few tasks that have ended, so that a repeated call is neither planned again nor allocates.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ringway_protocol::collective::{Call, SavedCall, Tuning};

use super::task::{Binding, PlanError, Task};

/// How many tasks are kept. The one that has been unused for longest makes way.
const CAPACITY: usize = 16;

/// A task that holds more memory is freed. Its data takes far longer to move than it takes to plan.
const LARGEST_TASK_BYTES: usize = 128 << 10;

/// The idle tasks of one engine. They serve every communicator whose ranks lie on hosts in the same way.
///
/// It has a lock of its own because calls are planned with the engine's lock free. That one may be held while this one
/// is taken, but not the other way round.
#[derive(Clone, Default)]
pub(crate) struct TaskCache(Arc<Mutex<VecDeque<Box<Task>>>>);

impl TaskCache {
    /// A task for this call, ready to start. `tuning` must be the same every time.
    pub(crate) fn task(
        &self,
        call: &Call<'_>,
        tuning: &Tuning,
        binding: Binding,
    ) -> Result<Box<Task>, PlanError> {
        let idle = {
            let mut tasks = self.lock();
            SavedCall::find(tasks.iter().map(|task| task.planned_for()), call)
                .and_then(|place| tasks.remove(place))
        };
        let mut task = idle.map_or_else(|| Task::plan(call, tuning), Ok)?;
        task.bind(call, binding, self.clone());
        Ok(task)
    }

    /// Takes a task that has ended. Returns a task that is not kept, to be dropped with the engine's lock free.
    pub(super) fn keep(&self, task: Box<Task>) -> Option<Box<Task>> {
        if task.heap_bytes() > LARGEST_TASK_BYTES {
            return Some(task);
        }
        let mut tasks = self.lock();
        let evicted = if tasks.len() == CAPACITY { tasks.pop_back() } else { None };
        tasks.push_front(task);
        evicted
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Box<Task>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
