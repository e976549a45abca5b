//! Runs through a schedule, letting out each step as soon as it is safe to start.

use std::mem::discriminant;

use super::{Schedule, Step};

/// A place in a schedule, and the steps that have started but not finished.
///
/// No step that it lets out writes memory that another unfinished step uses. The executor's safety
/// rests on that, and not on each algorithm being right.
#[derive(Debug)]
pub struct Cursor {
    schedule: Schedule,
    next: usize,
    running: Vec<StepId>,
}

/// A step's place in its schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepId(usize);

impl Cursor {
    /// A cursor before the first step.
    pub fn new(schedule: Schedule) -> Self {
        Self { schedule, next: 0, running: Vec::new() }
    }

    /// Starts the next step, unless it must wait for a running one. Never gives [`Step::AwaitReceives`].
    pub fn poll_step(&mut self) -> Option<(StepId, Step)> {
        loop {
            let step = *self.schedule.steps.get(self.next)?;
            if self.must_wait(&step) {
                return None;
            }
            let id = StepId(self.next);
            self.next += 1;
            if step != Step::AwaitReceives {
                self.running.push(id);
                return Some((id, step));
            }
        }
    }

    /// Records that a running step has finished.
    pub fn handle_finished(&mut self, id: StepId) {
        let place = self.running.iter().position(|&running| running == id).expect("the step is running");
        self.running.swap_remove(place);
    }

    /// Whether no step is running. If [`poll_step`](Self::poll_step) then gives none, all have finished.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Whether any receive has not finished, started or not.
    pub fn has_receives_left(&self) -> bool {
        self.remaining().any(|step| matches!(step, Step::Receive { .. }))
    }

    /// Lifts the limit on the number of transfers in flight.
    pub fn widen(&mut self) {
        self.schedule.window = usize::MAX;
    }

    /// The step with this id.
    pub fn step(&self, id: StepId) -> Step {
        self.schedule.steps[id.0]
    }

    /// The ranks at the other end of the running steps, each once.
    pub fn awaited_peers(&self) -> Vec<usize> {
        distinct_peers(self.running())
    }

    /// The ranks at the other end of the steps that have not finished, started or not, each once.
    pub fn remaining_peers(&self) -> Vec<usize> {
        distinct_peers(self.remaining())
    }

    fn remaining(&self) -> impl Iterator<Item = &Step> {
        self.running().chain(&self.schedule.steps[self.next..])
    }

    fn running(&self) -> impl Iterator<Item = &Step> {
        self.running.iter().map(|id| &self.schedule.steps[id.0])
    }

    fn must_wait(&self, step: &Step) -> bool {
        if *step == Step::AwaitReceives {
            return self.running().any(|running| matches!(running, Step::Receive { .. }));
        }
        let alike = self.running().filter(|running| discriminant(*running) == discriminant(step)).count();
        // Local steps go one at a time: they share one thread anyway.
        let window = if step.peer().is_some() { self.schedule.window } else { 1 };
        alike >= window || self.running().any(|running| running.conflicts_with(step))
    }
}

fn distinct_peers<'a>(steps: impl Iterator<Item = &'a Step>) -> Vec<usize> {
    let mut peers: Vec<usize> = steps.filter_map(Step::peer).collect();
    peers.sort_unstable();
    peers.dedup();
    peers
}
