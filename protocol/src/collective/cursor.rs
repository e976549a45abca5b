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
    /// The most sends, and the most receives, that may be running.
    window: usize,
    /// The running sends. After [`widen`](Self::widen) there may be very many.
    sends: Vec<StepId>,
    /// The running receives and local steps.
    writers: Vec<StepId>,
    /// For each running step, its index in one of those two lists.
    places: Vec<usize>,
}

/// A step's place in its schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId(u32);

impl StepId {
    /// It is below [`Cursor::step_count`].
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Cursor {
    /// A cursor before the first step.
    pub fn new(schedule: Schedule) -> Self {
        assert!(u32::try_from(schedule.steps.len()).is_ok(), "so many steps would not fit in memory");
        let (window, places) = (schedule.window, vec![0; schedule.steps.len()]);
        Self { schedule, next: 0, window, sends: Vec::new(), writers: Vec::new(), places }
    }

    /// Goes back to before the first step. No step may be running.
    #[inline]
    pub fn rewind(&mut self) {
        assert!(self.is_idle());
        (self.next, self.window) = (0, self.schedule.window);
    }

    /// The most memory that it takes, however many steps run at once.
    pub fn heap_bytes(&self) -> usize {
        self.schedule.steps.capacity() * (size_of::<Step>() + size_of::<usize>() + 2 * size_of::<StepId>())
    }

    /// Starts the next step, unless it must wait for a running one. Never gives [`Step::AwaitReceives`].
    #[inline]
    pub fn poll_step(&mut self) -> Option<(StepId, &Step)> {
        loop {
            let step = self.schedule.steps.get(self.next)?;
            if !self.is_idle() && self.must_wait(step) {
                return None;
            }
            let id = StepId(self.next as u32);
            self.next += 1;
            let running = match step {
                Step::AwaitReceives => continue,
                Step::Send { .. } => &mut self.sends,
                _ => &mut self.writers,
            };
            self.places[id.index()] = running.len();
            running.push(id);
            return Some((id, step));
        }
    }

    /// Records that a running step has finished.
    #[inline(always)]
    pub fn handle_finished(&mut self, id: StepId) {
        let running =
            if matches!(self.step(id), Step::Send { .. }) { &mut self.sends } else { &mut self.writers };
        let place = self.places[id.index()];
        assert_eq!(running.swap_remove(place), id, "the step is not running");
        if let Some(moved) = running.get(place) {
            self.places[moved.index()] = place;
        }
    }

    /// Whether no step is running. If [`poll_step`](Self::poll_step) then gives none, all have finished.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.writers.is_empty()
    }

    /// Whether any receive has not finished, started or not.
    pub fn has_receives_left(&self) -> bool {
        self.remaining().any(|step| matches!(step, Step::Receive { .. }))
    }

    /// The steps that have not started.
    pub fn unstarted(&self) -> &[Step] {
        &self.schedule.steps[self.next..]
    }

    /// Lifts the limit on the number of transfers in flight.
    pub fn widen(&mut self) {
        self.window = usize::MAX;
    }

    /// The step with this id.
    #[inline]
    pub fn step(&self, id: StepId) -> &Step {
        &self.schedule.steps[id.index()]
    }

    /// How many steps the schedule has.
    pub fn step_count(&self) -> usize {
        self.schedule.steps.len()
    }

    /// The steps that are running.
    pub fn running_ids(&self) -> impl Iterator<Item = StepId> {
        self.writers.iter().chain(&self.sends).copied()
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
        self.running().chain(self.unstarted())
    }

    fn running(&self) -> impl Iterator<Item = &Step> {
        self.running_ids().map(|id| &self.schedule.steps[id.index()])
    }

    fn must_wait(&self, step: &Step) -> bool {
        let mut writers = self.writers.iter().map(|id| &self.schedule.steps[id.index()]);
        match step {
            Step::AwaitReceives => writers.any(|writer| matches!(writer, Step::Receive { .. })),
            // Sends only read, so they never conflict with each other.
            Step::Send { .. } => {
                self.sends.len() >= self.window || writers.any(|writer| writer.conflicts_with(step))
            }
            _ => {
                let alike = writers.filter(|writer| discriminant(*writer) == discriminant(step)).count();
                // Local steps go one at a time: they share one thread anyway.
                let window = if step.peer().is_some() { self.window } else { 1 };
                alike >= window || self.running().any(|running| running.conflicts_with(step))
            }
        }
    }
}

fn distinct_peers<'a>(steps: impl Iterator<Item = &'a Step>) -> Vec<usize> {
    let mut peers: Vec<usize> = steps.filter_map(Step::peer).collect();
    peers.sort_unstable();
    peers.dedup();
    peers
}
