//! Keeps messages in order when a receive is replaced by a new one like it.
//!
//! In `request = comm.irecv_object()` Python posts the new receive before it drops the old. The new one may by
//! then have the second message, and the first would reach the application after it. So receives with the same
//! arguments stand in a line, and none is bound to its operation until it is first used. An operation whose
//! request is dropped moves up to the next in line, and it is the last one's that goes back to the engine.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use ringway::{Source, Tag};

use crate::flight::{Flight, lock};

/// The lines of one communicator.
#[derive(Clone, Default)]
pub(crate) struct Lines(Arc<Mutex<HashMap<Key, Weak<Line>>>>);

/// A request's place in its line.
pub(crate) struct Place {
    line: Arc<Line>,
    number: u64,
}

/// What a receive gives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Bytes,
    Object,
    Claim,
}

type Key = (Kind, Source, Tag);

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
    flights: VecDeque<Arc<Flight>>,
    next_number: u64,
    /// No message may move past a receive that is in use, and that the engine would give it to.
    last_bound: u64,
}

impl Lines {
    pub(crate) fn join(&self, key: Key, flight: Arc<Flight>) -> Place {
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
        waiting.flights.push_back(flight);
        drop(waiting);
        Place { line, number }
    }
}

impl Place {
    /// Takes its flight out of the line, for a request that is being used. It is called once, or else `leave` is.
    pub(crate) fn bind(&self) -> Arc<Flight> {
        let mut waiting = lock(&self.line.waiting);
        waiting.last_bound = waiting.last_bound.max(self.number);
        waiting.remove(self.number)
    }

    /// The same, for a request that is dropped unused.
    pub(crate) fn leave(&self) -> Arc<Flight> {
        lock(&self.line.waiting).remove(self.number)
    }

    /// Offers a flight that was not withdrawn to those behind, and returns the flight that is then left over.
    pub(crate) fn hand_on(&self, flight: Arc<Flight>) -> Arc<Flight> {
        let mut waiting = lock(&self.line.waiting);
        if waiting.last_bound > self.number {
            return flight;
        }
        let index = waiting.numbers.partition_point(|&number| number < self.number);
        waiting.flights.insert(index, flight);
        waiting.flights.pop_back().expect("one was just added")
    }
}

impl Waiting {
    fn remove(&mut self, number: u64) -> Arc<Flight> {
        let index = self.numbers.binary_search(&number).expect("a place leaves its line once");
        self.numbers.remove(index);
        self.flights.remove(index).expect("each place has a flight")
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        lock(&self.lines.0).remove(&self.key);
    }
}
