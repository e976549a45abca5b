//! Keeps a few tasks that have ended, so that a repeated call is neither planned again nor allocates.

use ringway_protocol::collective::{Call, SavedCall};

use super::Task;

/// How many tasks are kept. The one that has been unused for longest makes way.
const CAPACITY: usize = 16;

/// A task that holds more memory is freed. Its data takes far longer to move than it takes to plan.
const LARGEST_TASK_BYTES: usize = 128 << 10;

/// The idle tasks of one engine, the latest last. They serve every communicator whose ranks lie on hosts in the same way.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "a task is large, and moves in and out for each call")]
pub(super) struct TaskCache(Vec<Box<Task>>);

impl TaskCache {
    #[inline]
    pub(super) fn take(&mut self, call: &Call<'_>) -> Option<Box<Task>> {
        match SavedCall::find(self.0.iter().rev().map(|task| task.planned_for()), call)? {
            0 => self.0.pop(),
            age => Some(self.0.remove(self.0.len() - 1 - age)),
        }
    }

    /// Takes a task that has ended. Returns a task that is not kept, to be dropped with the engine's lock free.
    #[inline]
    pub(super) fn keep(&mut self, task: Box<Task>) -> Option<Box<Task>> {
        if task.heap_bytes() > LARGEST_TASK_BYTES {
            return Some(task);
        }
        self.0.push(task);
        (self.0.len() > CAPACITY).then(|| self.0.remove(0))
    }
}
