//! Keeps messages in order when a receive is replaced by a new one like it.
//!
//! In `request = comm.irecv_object()` Python posts the new receive before it drops the old. The new one may by
//! then have the second message, and the first would reach the application after it. So requests with the same
//! arguments stand in a line, and none is bound to an operation until it is first used. When a request is dropped,
//! each one behind it gets the operation of the one before, and it is the last operation that is abandoned.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use ringway::{Source, Tag};

use crate::lock;
use crate::operation::Operation;

/// The lines of one communicator. They are locked only under the GIL.
#[derive(Clone, Default)]
pub(crate) struct Lines(Arc<Mutex<HashMap<Key, Weak<Line>>>>);

/// A request's place in its line.
pub(crate) struct Place {
    line: Arc<Line>,
    number: u64,
}

/// What a receive gives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Gives {
    Bytes,
    Object,
    Message,
}

pub(crate) type Key = (Gives, Source, Tag);

struct Line {
    lines: Lines,
    key: Key,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// The places that are not bound yet, in the order posted.
    numbers: VecDeque<u64>,
    /// One for each of those, in the order in which they match.
    operations: VecDeque<Operation>,
    next_number: u64,
    /// The latest place that is bound. If an earlier request is dropped, its message cannot move along the line past
    /// this one, so it goes back to the engine.
    last_bound: u64,
}

impl Lines {
    pub(crate) fn join(&self, key: Key, operation: Operation) -> Place {
        let mut lines = lock(&self.0);
        let line = lines.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let line = Arc::new(Line { lines: self.clone(), key, waiting: Mutex::default() });
            lines.insert(key, Arc::downgrade(&line));
            line
        });
        let mut waiting = lock(&line.waiting);
        let number = waiting.next_number;
        waiting.next_number += 1;
        waiting.numbers.push_back(number);
        waiting.operations.push_back(operation);
        drop(waiting);
        Place { line, number }
    }
}

impl Place {
    /// Takes its operation out of the line, for a request that is used for the first time.
    pub(crate) fn bind(&self) -> Operation {
        let mut waiting = lock(&self.line.waiting);
        waiting.last_bound = waiting.last_bound.max(self.number);
        waiting.remove(self.number)
    }

    /// For a request that is dropped with its outcome unreported. `bound` is what `bind` gave, if it was called.
    pub(crate) fn leave(self, bound: Option<Operation>) {
        let mut waiting = lock(&self.line.waiting);
        let mut operation = bound.unwrap_or_else(|| waiting.remove(self.number));
        operation.cancel();
        // A failure is handed on as a message is: it may be the only news of a lost rank.
        if !operation.is_cancelled() && waiting.last_bound <= self.number {
            let index = waiting.numbers.partition_point(|&number| number < self.number);
            waiting.operations.insert(index, operation);
            operation = waiting.operations.pop_back().expect("one was just added");
        }
        operation.abandon();
    }
}

impl Waiting {
    fn remove(&mut self, number: u64) -> Operation {
        let index = self.numbers.binary_search(&number).expect("a place leaves its line once");
        self.numbers.remove(index);
        self.operations.remove(index).expect("each place has an operation")
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        lock(&self.lines.0).remove(&self.key);
    }
}
